"""uvicorn's HTTP/1.1, with bounds on what a connection can take outside a request, and less work for each request."""

import asyncio
from collections.abc import Iterable

from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HEAD_BYTES = 64 << 10


class Protocol(HttpToolsProtocol):
    """One timer watches a connection for its whole life, where uvicorn would start and cancel one for each request."""

    _stray_bytes = 0  # read since a head ended or a piece of a body came: headers, or trailers

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._active_at = self.loop.time()
        self._close_if_silent()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        cycle, self._active_at = self.cycle, self.loop.time()
        self._stray_bytes += len(data)
        super().data_received(data)
        if self.cycle is not cycle:
            self._stray_bytes = 0
        elif self._stray_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are past {MAX_HEAD_BYTES} bytes.")

    def on_body(self, body: bytes) -> None:
        self._stray_bytes = 0
        if not self.cycle.response_complete:
            super().on_body(body)
        elif not self.flow.read_paused:  # read without pause, a flood of refused bodies would hold up the probes
            self.flow.pause_reading()
            self.loop.call_soon(self.flow.resume_reading)

    def on_response_complete(self) -> None:
        self._active_at = self.loop.time()
        if self.pipeline:
            super().on_response_complete()
        elif self.flow.read_paused and not self.transport.is_closing():
            self.flow.resume_reading()

    def _close_if_silent(self) -> None:
        """It aborts, as `close` waits for the last bytes to leave, which a client that never reads does not allow."""
        if self.cycle is not None and not self.cycle.response_complete and not self.transport.is_closing():
            self._active_at = self.loop.time()
        remaining = self._active_at + self.timeout_keep_alive - self.loop.time()
        if remaining > 0:
            self._timer = self.loop.call_later(remaining, self._close_if_silent)
        else:
            self.transport.abort()


def send_at_once(
    send: Send, headers: list[tuple[bytes, bytes]], body: Iterable[bytes | bytearray | memoryview]
) -> bool:
    """A whole 200 in one write, unless the connection needs care. The headers must be valid, and give the length.

    `send` itself checks each header and writes the head and the body apart, which costs a fifth of a one-row request.
    """
    cycle: RequestResponseCycle = send.__self__  # type: ignore[attr-defined]
    if cycle.disconnected or cycle.flow.write_paused or not cycle.keep_alive:
        return False
    head = b"\r\n".join(map(b": ".join, cycle.default_headers + headers))
    cycle.transport.write(b"".join([b"HTTP/1.1 200 OK\r\n", head, b"\r\n\r\n", *body]))
    cycle.response_started = cycle.response_complete = True
    cycle.on_response()
    return True

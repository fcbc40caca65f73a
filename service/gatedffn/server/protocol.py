"""uvicorn's HTTP/1.1, with bounds on what a connection can take outside a request, and less work for each request."""

import asyncio
from collections.abc import Iterable
from typing import Any

from starlette.types import Receive, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HEAD_BYTES = 64 << 10
MAX_PIPELINED = 128


class Protocol(HttpToolsProtocol):
    """One timer watches a connection for its whole life, where uvicorn would start and cancel one for each request."""

    _stray_bytes = 0  # read since a head ended or a piece of a body came: headers, or trailers
    _running: RequestResponseCycle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._active_at = self.loop.time()
        self._close_if_silent()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._timer.cancel()
        if self._running:  # uvicorn tells only the newest of pipelined requests
            self._running.disconnected = True
            self._running.message_event.set()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._active_at = self.loop.time()

    def data_received(self, data: bytes) -> None:
        cycle, self._active_at = self.cycle, self.loop.time()
        self._stray_bytes += len(data)
        super().data_received(data)
        if self.cycle is not cycle:
            self._stray_bytes = 0
            if len(self.pipeline) > MAX_PIPELINED:
                self.transport.abort()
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

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        """Shutdown waits for the connection, so the task needs no callback to say that it is done."""
        self._running, self._task = cycle, self.loop.create_task(cycle.run_asgi(app))

    def _close_if_silent(self) -> None:
        """It aborts, as `close` waits for the last bytes to leave, which a client that never reads does not allow."""
        is_open = self._running and not self._running.response_complete and not self.transport.is_closing()
        if is_open and not self.flow.write_paused:
            self._active_at = self.loop.time()
        remaining = self._active_at + self.timeout_keep_alive - self.loop.time()
        if remaining > 0:
            self._timer = self.loop.call_later(remaining, self._close_if_silent)
        else:
            self.transport.abort()


def receive_at_once(receive: Receive) -> bytearray | None:
    """The rest of the body, uncopied, if it has all come. `receive` then has only a hang-up left to tell."""
    cycle: RequestResponseCycle = receive.__self__  # type: ignore[attr-defined]
    if cycle.more_body or cycle.disconnected:
        return None
    cycle.message_event.clear()
    body, cycle.body = cycle.body, bytearray()
    return body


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

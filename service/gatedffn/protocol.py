"""uvicorn's HTTP/1.1, with bounds on what a connection can take outside a request, and fewer packets."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10
LINGER_SECONDS = 10


class Transport:
    """uvicorn writes an answer's head and its body apart. The second system call, and the client's second wake-up, cost
    a tenth of a one-row request, so this holds the head of a 200 until the next write or the end of the answer."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head or not data.startswith(b"HTTP/1.1 200 "):
            data, self._head = self._head + data, b""
            self._transport.write(data)
        else:
            self._head = data

    def flush(self) -> None:
        if self._head:
            self.write(b"")

    def close(self) -> None:
        """A transport closes only once its buffer is empty, which a client that has stopped reading never allows."""
        if not self.is_closing():
            self.flush()
            if self._transport.get_write_buffer_size():
                asyncio.get_running_loop().call_later(LINGER_SECONDS, self._transport.abort)
            self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Protocol(HttpToolsProtocol):
    transport: Any
    _head_bytes: int | None = None  # None unless a request's line and headers are being read

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = Transport(transport)
        self._close_if_silent()

    def data_received(self, data: bytes) -> None:
        began_earlier = self._head_bytes is not None  # otherwise `data` may start with the end of the last body
        super().data_received(data)
        if self._head_bytes is None:
            if self.cycle is not None and self.cycle.response_complete:
                # This is the rest of a refused body. Read without pause, a flood of those would hold up the probes.
                self.flow.pause_reading()
                self.loop.call_soon(self.flow.resume_reading)
        elif not self.transport.is_closing():
            self._head_bytes += len(data) * began_earlier
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The request's headers are past {MAX_HEAD_BYTES} bytes.")
            elif self.cycle is None or self.cycle.response_complete:
                self._close_if_silent()

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        self.transport.flush()  # the answer to HEAD has no body
        super().on_response_complete()

    def _close_if_silent(self) -> None:
        """uvicorn starts this timer only after an answer."""
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

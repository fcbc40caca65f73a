"""uvicorn's HTTP/1.1, with limits on what a connection can take outside a request, and with upgrades declined."""

import asyncio
import fcntl
import termios
from array import array
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gatedffn import metrics
from gatedffn.errors import StalledError

MAX_HEAD_BYTES = 64 << 10
MAX_PIPELINED = 128


class Protocol(HttpToolsProtocol):
    """The worker calls `close_if_silent` on every connection, in place of uvicorn's timer for each request."""

    row: metrics.Row
    _stray_bytes = 0  # read since a head ended or a piece of a body came: headers, or trailers
    _unread = 0  # bytes of a response that the client had not taken, at the last look
    _running: RequestResponseCycle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.active_at = self.loop.time()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.row[metrics.CLOSED_CONNECTIONS] += 1
        if self._running:  # uvicorn tells only the newest of pipelined requests
            self._running.disconnected = True
            self._running.message_event.set()

    def data_received(self, data: bytes) -> None:
        cycle, self.active_at = self.cycle, self.loop.time()
        self._stray_bytes += len(data)
        while data and len(self.pipeline) <= MAX_PIPELINED:
            data = self._parse(data)
        if len(self.pipeline) > MAX_PIPELINED:
            self.transport.abort()
        elif self.cycle is not cycle:
            self._stray_bytes = 0
        elif self._stray_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are past {MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._stray_bytes = 0
        if not self.cycle.response_complete:
            super().on_body(body)
        elif not self.flow.read_paused:  # read without pause, a flood of refused bodies would hold up the probes
            self.flow.pause_reading()
            self.loop.call_soon(self.flow.resume_reading)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self.active_at = self.loop.time()
        if self.pipeline:
            super().on_response_complete()
        elif self.flow.read_paused and not self.transport.is_closing():
            self.flow.resume_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.active_at, self._unread = self.loop.time(), 0

    @property
    def is_idle(self) -> bool:
        return not self._running or self._running.response_complete

    def close_if_silent(self, keep_alive_seconds: float, stall_seconds: float) -> None:
        """It aborts, as `close` waits for the last bytes to leave, which a client that never reads does not allow."""
        now, unsent = self.loop.time(), self.transport.get_write_buffer_size()
        if unsent:
            # A socket buffers megabytes, and is writable only once a third is free, so a slow reader shows only here.
            queued = array("i", [0])
            fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, queued)
            if unsent + queued[0] != self._unread:
                self.active_at, self._unread = now, unsent + queued[0]
            elif now - self.active_at > stall_seconds:
                self.row[metrics.ERRORS + StalledError.status] += 1
                self.transport.abort()
        elif self.is_idle and now - self.active_at > keep_alive_seconds:
            self.transport.abort()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        """Shutdown waits for the connection, so the task needs no callback to say that it is done."""
        self._running, self._task = cycle, self.loop.create_task(cycle.run_asgi(app))

    def _parse(self, data: bytes) -> bytes:
        """Returns what is left to parse.

        The parser skips the body of a request that offers an upgrade, as Java's client and `curl --http2` do. So that
        request is parsed again without the offer, which RFC 9110 lets a server ignore.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            if method != b"CONNECT":
                headers = (b"%b: %b\r\n" % each for each in self.headers if each[0] != b"upgrade")
                self.parser = httptools.HttpRequestParser(self)
                return b"".join(
                    [b"%b %b HTTP/%b\r\n" % (method, self.url, version), *headers, b"\r\n", data[upgrade.args[0] :]]
                )
            self.send_400_response("This server is not a proxy.")
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        return b""

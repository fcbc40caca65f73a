"""HTTP/1.1 with as little work as can be: ready-made bytes out, and httptools reading what comes back.

A general client spends more time on a request than the server does, and so would measure itself.
"""

import asyncio
from typing import cast

import httptools
import httpx

from gatedffn.client.connection import Connection


def frame(connection: Connection, target: str, body: bytes) -> bytes:
    """A whole POST, as `connection` would send it."""
    headers = {"host": connection.url.netloc.decode(), **connection.headers, "content-length": len(body)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST {connection.prefix.decode()}{target} HTTP/1.1\r\n{lines}\r\n".encode() + body


class Link(asyncio.Protocol):
    """One connection, which carries one request at a time."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._answer: asyncio.Future[tuple[int, bytes]] | None = None

    def exchange(self, message: bytes) -> asyncio.Future[tuple[int, bytes]]:
        """The answer's status and body."""
        self._answer = asyncio.Future()
        self.transport.write(message)
        return self._answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail("an answer that is not HTTP")
            self.transport.abort()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result((self._parser.get_status_code(), b"".join(self._chunks)))
        self._chunks.clear()
        if not self._parser.should_keep_alive():
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("a dropped connection")

    def _fail(self, cause: str) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(ConnectionError(cause))


class Links:
    """As many connections to one server as there are requests in flight."""

    def __init__(self, url: httpx.URL) -> None:
        self._host = url.raw_host.decode()
        self._tls = httpx.create_ssl_context() if url.scheme == "https" else None
        self._port = url.port or (443 if self._tls else 80)
        self._idle: list[Link] = []

    async def take(self) -> Link:
        while self._idle:
            if not (link := self._idle.pop()).transport.is_closing():
                return link
        _, link = await asyncio.get_running_loop().create_connection(Link, self._host, self._port, ssl=self._tls)
        return link

    def give_back(self, link: Link) -> None:
        self._idle.append(link)

    def close(self) -> None:
        for link in self._idle:
            link.transport.abort()

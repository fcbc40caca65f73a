"""HTTP/1.1 as bytes, with no I/O: requests are formatted here, and httptools parses responses.

A general HTTP library spends more CPU on a small request than the server does.
"""

import os
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple
from urllib.parse import quote as escape
from urllib.parse import urlsplit

import httptools

from gatedffn.codecs import Buffer, binary
from gatedffn.errors import SetupError, quote

Body = list[Buffer] | BinaryIO

CHUNK_BYTES = 1 << 20  # the most that is written at once, so that a timeout bounds a stall and not a whole upload
JOINED_BYTES = 64 << 10  # a body up to this size is copied, to share one write with its headers
CONNECT_SECONDS = 5
KEEP_ALIVE_SECONDS = 30  # an older idle connection may be one that a firewall has forgotten
DEFAULT_PORTS = {"http": 80, "https": 443}
NO_SECRETS = "the URL must not hold a password, a query or a fragment; the key goes in GATEDFFN_API_KEY"


class ConnectError(ConnectionError):
    """No connection was made, so the server has not seen the request."""

    @classmethod
    def of(cls, cause: OSError) -> "ConnectError":
        """asyncio's messages leave out what the system said."""
        number = isinstance(cause, ConnectionError) and cause.errno
        return cls(os.strerror(number) if number else cause.strerror or str(cause) or "timed out")


@dataclass(slots=True)
class Request:
    method: str
    target: str  # the path and query, without the server's prefix
    body: Body = field(default_factory=list)
    media_type: str = binary.MEDIA_TYPE
    pause: float = 0  # seconds to wait before sending it


class Response(NamedTuple):
    status: int
    headers: dict[bytes, bytes]  # by lower-case name
    body: bytearray  # so that the arrays that view it are writable


class Address:
    """Where a server is, and the headers that every request to it carries."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        """`api_key` defaults to GATEDFFN_API_KEY."""
        self.url = url.strip()
        if re.search(r"[?#]|//[^/]*@", self.url):
            raise SetupError(NO_SECRETS)
        try:
            parts = urlsplit(self.url)
            self.host = (parts.hostname or "").encode("idna").decode()
            self.port = parts.port or DEFAULT_PORTS[parts.scheme]
            if parts.scheme not in DEFAULT_PORTS or parts.port == 0 or not re.fullmatch(r"[\w.:%-]+", self.host):
                raise ValueError
        except (KeyError, ValueError):
            malformed = f"the URL is {quote(url)}, but must be like http://127.0.0.1:8000"
            raise SetupError(NO_SECRETS if "@" in url else malformed) from None  # a password may hold a slash
        self.tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._prefix = escape(parts.path.rstrip("/"), safe="/%:@!$&'()*+,;=")
        host = f"[{self.host}]" if ":" in self.host else self.host
        self._headers = f"host: {host}{f':{parts.port}' if parts.port else ''}\r\n{_authorization(api_key)}"

    def format(self, request: Request) -> Iterator[Buffer]:
        """The request's bytes, a write at a time."""
        body = request.body
        if not isinstance(body, list):
            yield self._head(request, length := body.seek(0, os.SEEK_END))
            body.seek(0)
            yield from (body.read(min(CHUNK_BYTES, length - start)) for start in range(0, length, CHUNK_BYTES))
        elif (length := sum(map(len, body))) <= JOINED_BYTES:
            yield b"".join([self._head(request, length), *body])
        else:
            yield self._head(request, length)
            for piece in body:
                yield from (memoryview(piece)[at : at + CHUNK_BYTES] for at in range(0, len(piece), CHUNK_BYTES))

    def _head(self, request: Request, length: int) -> bytes:
        return (
            f"{request.method} {self._prefix}{request.target} HTTP/1.1\r\n{self._headers}"
            f"content-type: {request.media_type}\r\ncontent-length: {length}\r\n\r\n"
        ).encode()


class ResponseParser:
    """Parses the responses of one connection. The `on_` methods are httptools' callbacks."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._headers: dict[bytes, bytes] = {}
        self._body = bytearray()
        self._response: Response | None = None
        self.keep_alive = False  # after the last response

    def feed(self, data: Buffer) -> Response | None:
        """The response that `data` completes, if any. Empty data is the end of the stream."""
        if not data:
            return self._end_of_stream()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:  # httptools wraps whatever a callback raises, even Ctrl-C
            raise error.__context__ or error from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise ConnectionError("a response that is not HTTP") from None
        response, self._response = self._response, None
        return response

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_body(self, chunk: bytes) -> None:
        self._body += chunk

    def on_message_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:  # an interim response, such as 100 Continue, is skipped
            self._response = Response(status, self._headers, self._body)
            self.keep_alive = self._parser.should_keep_alive()
        self._headers, self._body = {}, bytearray()

    def _end_of_stream(self) -> Response:
        """A body whose length was not given ends here."""
        if not self._body or b"content-length" in self._headers or b"transfer-encoding" in self._headers:
            raise ConnectionError("a dropped connection")
        self.keep_alive = False
        return Response(self._parser.get_status_code(), self._headers, self._body)


def _authorization(api_key: str | None) -> str:
    key = (os.environ.get("GATEDFFN_API_KEY", "") if api_key is None else api_key).strip()
    if not (key.isascii() and key.isprintable()):
        raise SetupError("the API key must be printable ASCII on one line")
    return f"authorization: Bearer {key}\r\n" if key else ""

"""The client's way to a server: requests, their retries, and answers turned back into errors."""

import os
import random
import time
from collections.abc import Iterator, Sequence
from email.utils import parsedate_to_datetime
from typing import BinaryIO, cast

import httpx
import msgspec

from gatedffn.codecs import Buffer, binary
from gatedffn.errors import GatedFFNError, SetupError, UnreachableError, error_for, quote

Body = Sequence[Buffer] | BinaryIO

BAD_GATEWAY = 502
PASSING = (429, BAD_GATEWAY, 503)
CONNECT_SECONDS = 5
FIRST_PAUSE_SECONDS = 0.02
LONGEST_PAUSE_SECONDS = 2
SEND_BYTES = 256 << 10  # httpcore copies what is left of a piece after each partial write


class Refusal(msgspec.Struct):
    detail: str


class Connection:
    """Calls httpx's transport itself: an `httpx.Client` would add cookies, redirects and a log line to each request."""

    def __init__(
        self, url: str, api_key: str | None, timeout: float, retries: int, media_type: str = binary.MEDIA_TYPE
    ) -> None:
        self.url = _parse_url(url)
        self.timeout = timeout
        self.retries = retries
        self.prefix = self.url.raw_path.rstrip(b"/")
        self.headers = {"content-type": media_type, **_authorization(api_key)}
        self._timeouts = httpx.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS)).as_dict()
        self._transport = httpx.HTTPTransport(limits=httpx.Limits(keepalive_expiry=30))

    def request(self, method: str, target: str, body: Body = (), *, retry: bool = True) -> bytearray:
        """A successful answer's body. Every request is safe to repeat, so those that fail for a passing cause are."""
        gives_up_at, attempt, may_be_done = time.monotonic() + self.timeout, 0, False
        while True:
            error: GatedFFNError
            try:
                response, answer = self._exchange(method, target, body)
            except httpx.TransportError as cause:
                error = UnreachableError(f"no answer from {self.url}: {str(cause) or type(cause).__name__}")
                error.__cause__ = cause
                asked_pause = 0.0
                may_be_done |= not isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
            else:
                status = response.status_code
                if response.is_success or (method == "DELETE" and status == 404 and may_be_done):
                    return answer
                error = self._error(response, answer)
                if status not in PASSING:
                    raise error
                asked_pause = _retry_after(response)
                may_be_done |= status == BAD_GATEWAY
            backoff = min(FIRST_PAUSE_SECONDS * 2**attempt, LONGEST_PAUSE_SECONDS)
            pause = asked_pause + backoff * random.uniform(0.5, 1)  # so that those refused together return apart
            if not retry or attempt >= self.retries or time.monotonic() + pause > gives_up_at:
                raise error
            time.sleep(pause)
            attempt += 1

    def close(self) -> None:
        self._transport.close()

    def _exchange(self, method: str, target: str, body: Body) -> tuple[httpx.Response, bytearray]:
        content: bytes | Iterator[bytes] | BinaryIO
        headers = self.headers
        if not isinstance(body, Sequence):
            body.seek(0)
            content = body
        elif (length := sum(map(len, body))) <= SEND_BYTES:
            content = b"".join(body)
        else:
            content, headers = _slices(body), {**headers, "content-length": str(length)}
        extensions = {"target": self.prefix + target.encode(), "timeout": self._timeouts}
        request = httpx.Request(method, self.url, headers=headers, content=content, extensions=extensions)
        response = self._transport.handle_request(request)
        answer = bytearray()  # so that the arrays that view it are writable
        try:
            for chunk in cast(httpx.SyncByteStream, response.stream):
                answer += chunk
        finally:
            response.close()
        return response, answer

    def _error(self, response: httpx.Response, answer: bytearray) -> GatedFFNError:
        status = response.status_code
        try:
            detail = msgspec.json.decode(answer, type=Refusal).detail
        except (msgspec.DecodeError, UnicodeDecodeError):  # a proxy's own page
            detail = f"{self.url} answered {status} {response.reason_phrase}"
        return UnreachableError(detail) if status == BAD_GATEWAY else error_for(status)(detail)


def _parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL as error:
        raise SetupError(f"the URL is malformed: {error}") from None
    if url.userinfo or url.query or url.fragment:
        raise SetupError("the URL must not hold a password, a query or a fragment; the key goes in GATEDFFN_API_KEY")
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 1 << 16:
        raise SetupError(f"the URL is {quote(text)}, but must be like http://127.0.0.1:8000")
    return url


def _authorization(api_key: str | None) -> dict[str, str]:
    """The header for this key, or for GATEDFFN_API_KEY."""
    key = (os.environ.get("GATEDFFN_API_KEY", "") if api_key is None else api_key).strip()
    if not (key.isascii() and key.isprintable()):
        raise SetupError("the API key must be printable ASCII on one line")
    return {"authorization": f"Bearer {key}"} if key else {}


def _slices(pieces: Sequence[Buffer]) -> Iterator[bytes]:
    for piece in pieces:
        for start in range(0, len(piece), SEND_BYTES):
            yield bytes(piece[start : start + SEND_BYTES])


def _retry_after(response: httpx.Response) -> float:
    """The header is whole seconds, or a date."""
    value = response.headers.get("retry-after", "0")
    try:
        return float(value) if value.isdecimal() else max(0, parsedate_to_datetime(value).timestamp() - time.time())
    except ValueError:
        return 0

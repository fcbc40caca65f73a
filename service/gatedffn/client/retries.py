"""What a response means: a body to read, an error to raise, or a reason to send the request again."""

import random
import time
from collections.abc import Generator
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from http.client import responses as reasons
from typing import TypeVar

import msgspec

from gatedffn.client.http import ConnectError, Request, Response
from gatedffn.errors import GatedFFNError, UnreachableError, error_for

T = TypeVar("T")

Call = Generator[Request, Response | OSError, T]
"""A call without its I/O. It yields requests, is sent the response or the error for each, and returns T."""

BAD_GATEWAY = 502
RETRIED = (429, BAD_GATEWAY, 503)
FIRST_PAUSE_SECONDS = 0.02
LONGEST_PAUSE_SECONDS = 2


class ErrorBody(msgspec.Struct):
    detail: str


@dataclass(frozen=True)
class RetryPolicy:
    url: str  # for messages
    timeout: float
    retries: int

    def fetch(self, request: Request) -> Call[bytearray]:
        """The body of a successful response. Every request is safe to repeat, so transient failures are retried."""
        gives_up_at, attempt, may_be_done = time.monotonic() + self.timeout, 0, False
        while True:
            outcome = yield request
            error: GatedFFNError
            if isinstance(outcome, OSError):
                error = UnreachableError(f"no response from {self.url}: {str(outcome) or 'timed out'}")
                error.__cause__ = outcome
                asked_pause = 0.0
                may_be_done |= not isinstance(outcome, ConnectError)
            elif outcome.status < 300 or (request.method == "DELETE" and outcome.status == 404 and may_be_done):
                return outcome.body
            else:
                error = self._error(outcome)
                if outcome.status not in RETRIED:
                    raise error
                asked_pause = _retry_after(outcome)
                may_be_done |= outcome.status == BAD_GATEWAY
            backoff = min(FIRST_PAUSE_SECONDS * 2 ** min(attempt, 16), LONGEST_PAUSE_SECONDS)
            pause = asked_pause + backoff * random.uniform(0.5, 1)  # jitter, so that clients do not retry in step
            if attempt >= self.retries or time.monotonic() + pause > gives_up_at:
                raise error
            request, attempt = replace(request, pause=pause), attempt + 1

    def _error(self, response: Response) -> GatedFFNError:
        status = response.status
        try:
            detail = msgspec.json.decode(response.body, type=ErrorBody).detail
        except (msgspec.DecodeError, UnicodeDecodeError):  # a proxy's own page
            detail = f"{self.url} responded with {status} {reasons.get(status, '')}".rstrip()
        return UnreachableError(detail) if status == BAD_GATEWAY else error_for(status)(detail)


def _retry_after(response: Response) -> float:
    """The header is whole seconds, or a date."""
    value = response.headers.get(b"retry-after", b"0").decode("latin-1").strip()
    try:
        return float(value) if value.isdecimal() else max(0, parsedate_to_datetime(value).timestamp() - time.time())
    except ValueError:
        return 0

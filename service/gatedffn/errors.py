"""One tree of errors. The server raises and sends them; the client raises them again."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import ClassVar


class GatedFFNError(Exception):
    """The message is written for the person who can put it right."""


class SetupError(GatedFFNError):
    """A flag, a source or the machine keeps a command from starting."""


class UnreachableError(GatedFFNError):
    """No response came from the server: the connection failed or timed out, or a proxy could not reach it."""


class OffloadError(GatedFFNError):
    """The servers' modules cannot stand in for a model's FFNs, or an offloaded model cannot do what was asked."""


class APIError(GatedFFNError):
    """A response other than success: `{"code": …, "detail": …}` under an HTTP status."""

    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal"

    @property
    def detail(self) -> str:
        return str(self)


class UndecodableError(APIError):
    """The body cannot be decoded."""

    status, code = 400, "undecodable"


class UnauthorizedError(APIError):
    """The API key is missing or wrong."""

    status, code = 401, "unauthorized"


class ForbiddenError(APIError):
    """A write to a server that lacks a store or a key; or with no key, a Host or Origin that is not this machine."""

    status, code = 403, "forbidden"


class NotFoundError(APIError):
    """There is no such module, variant or activation."""

    status, code = 404, "not_found"


class MethodNotAllowedError(APIError):
    """The path does not take this method."""

    status, code = 405, "method_not_allowed"


class StalledError(APIError):
    """The body stopped arriving."""

    status, code = 408, "stalled"


class ConflictError(APIError):
    """The name belongs to a module from the command line."""

    status, code = 409, "conflict"


class WrongWeightsError(APIError):
    """The module's digest is not the one that the request named."""

    status, code = 412, "wrong_weights"


class TooLargeError(APIError):
    """The body, or the memory or arithmetic that it implies, is past a limit."""

    status, code = 413, "too_large"


class InvalidError(APIError):
    """The request was decoded, but a shape, field or value is wrong."""

    status, code = 422, "invalid"


class OverloadedError(APIError):
    """The server is full. Try again after `Retry-After` seconds."""

    status, code = 429, "overloaded"


class UnavailableError(APIError):
    """The server is loading or draining, or its device has failed."""

    status, code = 503, "unavailable"


class DeadlineError(APIError):
    """The deadline in `X-Timeout-Ms` passed."""

    status, code = 504, "deadline"


class StorageError(APIError):
    """The store could not be written. The module is as it was."""

    status, code = 507, "storage"


class HungUpError(APIError):
    """The client has gone. Nobody is left to read this; it is for the metrics and the log."""

    status, code = 499, "hung_up"


def error_for(status: int) -> type[APIError]:
    return next((kind for kind in APIError.__subclasses__() if kind.status == status), APIError)


def quote(text: str, limit: int = 80) -> str:
    """A user's text, short and escaped, for a message."""
    return repr(text if len(text) <= limit else text[:limit] + "…")


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known ones, if any are close."""
    close = get_close_matches(name[:200], known)
    return f"; did you mean {' or '.join(close)}?" if close else ""

"""What every request with a body passes through: the key, the deadline, errors, metrics and the log."""

import asyncio
import hmac
import itertools
import logging
import math
import re
import secrets
from time import perf_counter

from fastapi.routing import APIRoute
from starlette.types import Scope

from gatedffn.codecs import text
from gatedffn.errors import (
    APIError,
    InvalidError,
    NotFoundError,
    OverloadedError,
    StalledError,
    UnauthorizedError,
    UnavailableError,
    quote,
)
from gatedffn.server.exchange import JSON_HEADER, Answer, Exchange
from gatedffn.server.service import Service
from gatedffn_kernels import InputError, UnknownNameError

log = logging.getLogger(__name__)

REQUEST_ID = re.compile(rb"[\w.:/=+-]{1,128}")
RETRY = (b"retry-after", b"1")
ERROR_HEADERS = {
    UnauthorizedError: [(b"www-authenticate", b"Bearer")],
    OverloadedError: [RETRY],
    UnavailableError: [RETRY],
    StalledError: [(b"connection", b"close")],
}


def check_key(key: bytes | None, authorization: bytes) -> None:
    if key is not None:
        scheme, _, given = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), key):
            fault = "wrong" if authorization else "missing"
            raise UnauthorizedError(f"the API key is {fault}; send it as 'Authorization: Bearer KEY'")


class Gate:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._open: set[Exchange] = set()
        self._id_format = secrets.token_hex(6).encode() + b"-%x"
        self._numbers = itertools.count()
        self._drain_ends = math.inf

    async def serve(self, route: APIRoute, parameters: tuple[str, ...], exchange: Exchange) -> None:
        service, scope = self.service, exchange.scope
        request_id = exchange.headers.get(b"x-request-id")
        if request_id is None or not REQUEST_ID.fullmatch(request_id):
            request_id = self._id_format % next(self._numbers)
        scope["request_id"] = request_id
        self._open.add(exchange)
        try:
            check_key(service.api_key, exchange.headers.get(b"authorization", b""))
            service.check_ready()
            if timeout := exchange.headers.get(b"x-timeout-ms"):
                exchange.set_deadline(_milliseconds(timeout))
            answer = await route.endpoint(exchange, *parameters)
        except asyncio.CancelledError:
            answer = self.refusal(scope, exchange.abandoned or UnavailableError("the server has stopped"))
        except Exception as error:
            answer = self.refusal(scope, error)

        timing = b"queue;dur=%.3f, compute;dur=%.3f" % (1e3 * exchange.queue_seconds, 1e3 * exchange.compute_seconds)
        answer.headers.extend(((b"x-request-id", request_id), (b"server-timing", timing)))
        try:
            await exchange.send(answer)
        except asyncio.CancelledError:  # the client stopped reading; uvicorn closes the connection
            service.metrics.refusals[StalledError.code] += 1
        finally:
            exchange.release()
            self._open.remove(exchange)
            self.record(scope, route.path_format, answer.status, perf_counter() - exchange.began)

    def refusal(self, scope: Scope, error: Exception) -> Answer:
        if isinstance(error, InputError):
            error = (NotFoundError if isinstance(error, UnknownNameError) else InvalidError)(str(error))
        elif not isinstance(error, APIError):
            request_id = scope.get("request_id", b"").decode()
            log.error("request %s failed", request_id, exc_info=error, extra={"fields": {"request_id": request_id}})
            error = APIError(f"the server failed; its log has the cause, under request {request_id}")
        self.service.metrics.refusals[error.code] += 1
        # The Open Inference Protocol has its own shape for an error.
        is_oip = scope["path"].startswith("/v2")
        detail = error.detail.encode(errors="backslashreplace").decode()  # JSON can bring in half a surrogate pair
        fields = {"error": detail} if is_oip else {"code": error.code, "detail": detail}
        headers = [JSON_HEADER, *ERROR_HEADERS.get(type(error), ())]
        return Answer(error.status, headers, [text.encode(fields)])

    def record(self, scope: Scope, route: str, status: int, seconds: float) -> None:
        metrics = self.service.metrics
        metrics.requests[route, status] += 1
        metrics.request_seconds[route].observe(seconds)
        if self.service.settings.access_log:
            request_id, method, path = scope.get("request_id", b"-").decode(), scope["method"], scope["path"][:200]
            fields = {"request_id": request_id, "method": method, "path": path, "status": status, "seconds": seconds}
            log.info("%s %r %d %.2f ms %s", method, path, status, 1e3 * seconds, request_id, extra={"fields": fields})

    def sweep(self) -> None:
        """Look over the open requests. Most are gone between two sweeps, and so never pay for a timer or a watcher."""
        settings, now = self.service.settings, perf_counter()
        if self.service.draining:
            self._drain_ends = min(self._drain_ends, now + settings.drain_seconds)
        for exchange in self._open:
            if now > self._drain_ends:
                exchange.abandon(UnavailableError("the server stopped before this request was done"))
            elif now > exchange.stalls_at:
                exchange.abandon(StalledError(f"the body all but stood still for {settings.stall_seconds:g} s"))
            elif exchange.computing and exchange.watcher is None:
                exchange.watcher = asyncio.create_task(exchange.watch_for_hang_up())

    def is_drained(self) -> bool:
        return not self._open or perf_counter() > self._drain_ends


def _milliseconds(header: bytes) -> float:
    try:
        milliseconds = float(header)
    except ValueError:
        milliseconds = math.nan
    if not 0 <= milliseconds < math.inf:
        raise InvalidError(f"X-Timeout-Ms is {quote(header.decode('latin-1'))}, but must be a number of milliseconds")
    return milliseconds

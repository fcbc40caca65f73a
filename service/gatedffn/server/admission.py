"""The middleware that every request passes through: its id, its deadline, errors, metrics and the log."""

import asyncio
import itertools
import logging
import math
import re
import secrets
from collections.abc import Sequence
from time import monotonic

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from gatedffn import metrics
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
from gatedffn.server.exchange import JSON_HEADER, Exchange, RawResponse
from gatedffn_kernels.errors import InputError, UnknownNameError

log = logging.getLogger(__name__)

REQUEST_ID = re.compile(rb"[\w.:/=+-]{1,128}")
RETRY = (b"retry-after", b"1")
ERROR_HEADERS = {
    UnauthorizedError.status: [(b"www-authenticate", b"Bearer")],
    OverloadedError.status: [RETRY],
    UnavailableError.status: [RETRY],
    StalledError.status: [(b"connection", b"close")],
}
NOT_STARTED = {"code": UnavailableError.code, "detail": "the app's lifespan has not run, so it has no engine"}


class Admission:
    def __init__(self, app: ASGIApp, routes: Sequence[str]) -> None:
        """`routes` label the metrics. The last stands for every other path."""
        self._app = app
        self._routes = {path: index for index, path in enumerate(routes)}
        self._id_format = secrets.token_hex(6).encode() + b"-%x"
        self._numbers = itertools.count()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if (worker := scope["app"].worker) is None:
            return await JSONResponse(NOT_STARTED, UnavailableError.status)(scope, receive, send)
        exchange = scope["gatedffn.exchange"] = Exchange(worker, scope, receive, send)
        given_id = exchange.headers.get(b"x-request-id")
        is_fit = given_id and REQUEST_ID.fullmatch(given_id)
        exchange.request_id = given_id if given_id and is_fit else self._id_format % next(self._numbers)
        if scope["path"].endswith("/") and _route_path(scope) != "/" and not _ends_in_escaped_slash(scope):
            scope["path"] = scope["path"][:-1]
        worker.open.add(exchange)
        try:
            if timeout := exchange.headers.get(b"x-timeout-ms"):
                exchange.set_deadline(_milliseconds(timeout))
            await self._app(scope, receive, exchange.send)
        except asyncio.CancelledError:
            if not exchange.abandoned or exchange.task.uncancel():  # the ASGI server has cancelled it
                raise
            await _respond_with_error(exchange, exchange.abandoned)
        except Exception as error:
            if exchange.status:
                raise
            await _respond_with_error(exchange, error)
        finally:
            worker.open.remove(exchange)
            del scope["gatedffn.exchange"]  # so that no cycle keeps the tensors until the next collection
            exchange.release()
            self._record(exchange)

    def _record(self, exchange: Exchange) -> None:
        scope, row, status = exchange.scope, exchange.worker.row, exchange.status
        route = self._routes.get(getattr(scope.get("route"), "path_format", ""), len(self._routes) - 1)
        seconds = monotonic() - exchange.began
        row[metrics.REQUESTS[route] + status] += 1
        metrics.REQUEST_SECONDS[route].observe(row, seconds)
        if exchange.worker.settings.access_log:
            request_id, method, path = exchange.request_id.decode(), scope["method"], scope["path"][:200]
            fields = {"request_id": request_id, "method": method, "path": path, "status": status, "seconds": seconds}
            log.info("%s %r %d %.2f ms %s", method, path, status, 1e3 * seconds, request_id, extra={"fields": fields})


async def _respond_with_error(exchange: Exchange, error: Exception) -> None:
    if isinstance(error, InputError):
        error = (NotFoundError if isinstance(error, UnknownNameError) else InvalidError)(str(error))
    elif not isinstance(error, APIError):
        request_id = exchange.request_id.decode()
        log.error("request %s failed", request_id, exc_info=error, extra={"fields": {"request_id": request_id}})
        error = APIError(f"the server failed; its log has the cause, under request {request_id}")
    exchange.worker.row[metrics.ERRORS + error.status] += 1
    detail = error.detail.encode(errors="backslashreplace").decode()  # JSON can bring in half a surrogate pair
    # The Open Inference Protocol has its own shape for an error.
    is_oip = _route_path(exchange.scope).startswith("/v2")
    fields = {"error": detail} if is_oip else {"code": error.code, "detail": detail}
    headers = [JSON_HEADER, *ERROR_HEADERS.get(error.status, ()), *exchange.error_headers]
    await exchange.respond(RawResponse(error.status, headers, [text.encode(fields)]))


def _route_path(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def _ends_in_escaped_slash(scope: Scope) -> bool:
    return (scope.get("raw_path") or b"").lower().endswith(b"%2f")


def _milliseconds(header: bytes) -> float:
    try:
        milliseconds = float(header)
    except ValueError:
        milliseconds = math.nan
    if not 0 <= milliseconds < math.inf:
        raise InvalidError(f"X-Timeout-Ms is {quote(header.decode('latin-1'))}, but must be a number of milliseconds")
    return milliseconds

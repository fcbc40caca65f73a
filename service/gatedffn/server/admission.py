"""The middleware that every request passes through: its id, access, its deadline, errors, metrics and the log."""

import asyncio
import itertools
import logging
import math
import re
import secrets
from time import monotonic

from starlette._utils import get_route_path
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from gatedffn import metrics
from gatedffn.codecs import text
from gatedffn.errors import (
    APIError,
    InvalidError,
    MethodNotAllowedError,
    NotFoundError,
    OverloadedError,
    StalledError,
    UnauthorizedError,
    UnavailableError,
    error_for,
    quote,
)
from gatedffn.server.access import admit
from gatedffn.server.exchange import JSON_HEADER, Exchange
from gatedffn.server.routing import RouteTable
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
    def __init__(self, app: ASGIApp, routes: RouteTable) -> None:
        self._app, self._routes = app, routes
        self._ids = map((secrets.token_hex(6).encode() + b"-%x").__mod__, itertools.count())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if (worker := scope["app"].worker) is None:
            return await JSONResponse(NOT_STARTED, UnavailableError.status)(scope, receive, send)
        path = get_route_path(scope)
        if path.endswith("/") and path != "/" and not (scope.get("raw_path") or b"").lower().endswith(b"%2f"):
            path, scope["path"] = path[:-1], scope["path"][:-1]
        label, endpoint, parameters = self._routes.find(scope["method"], path)
        exchange = Exchange(worker, scope, receive, send)
        given_id = exchange.headers.get(b"x-request-id")
        exchange.request_id = given_id if given_id and REQUEST_ID.fullmatch(given_id) else next(self._ids)
        worker.open.add(exchange)
        try:
            if endpoint:
                admit(exchange)
                if timeout := exchange.headers.get(b"x-timeout-ms"):
                    exchange.set_deadline(_milliseconds(timeout))
                await exchange.respond(*await endpoint(exchange, *parameters))
            else:
                await self._app({**scope, "gatedffn.exchange": exchange}, receive, exchange.send)
        except asyncio.CancelledError:
            if not exchange.abandoned or exchange.task.uncancel():  # the ASGI server has cancelled it
                raise
            await self._respond_with_error(exchange, path, exchange.abandoned)
        except Exception as error:
            if exchange.status:
                raise
            await self._respond_with_error(exchange, path, error)
        finally:
            worker.open.remove(exchange)
            exchange.release()
            seconds = monotonic() - exchange.began
            worker.row[metrics.REQUESTS[label] + exchange.status] += 1
            metrics.REQUEST_SECONDS[label].observe(worker.row, seconds)
            if worker.settings.access_log:
                _log_access(exchange, seconds)

    async def _respond_with_error(self, exchange: Exchange, path: str, error: Exception) -> None:
        headers = [JSON_HEADER]
        if isinstance(error, HTTPException):  # the router's 404 or 405
            hint = "/docs lists what there is"
            if error.status_code == MethodNotAllowedError.status:
                allowed = ", ".join(self._routes.methods(path)) or "GET"  # a static file
                headers.append((b"allow", allowed.encode()))
                hint = f"use {allowed}"
            error = error_for(error.status_code)(f"there is no {exchange.scope['method'][:16]} {quote(path)}; {hint}")
        elif isinstance(error, InputError):
            error = (NotFoundError if isinstance(error, UnknownNameError) else InvalidError)(str(error))
        elif not isinstance(error, APIError):
            request_id = exchange.request_id.decode()
            log.error("request %s failed", request_id, exc_info=error, extra={"fields": {"request_id": request_id}})
            error = APIError(f"the server failed; its log has the cause, under request {request_id}")
        exchange.worker.row[metrics.ERRORS + error.status] += 1
        detail = error.detail.encode(errors="backslashreplace").decode()  # JSON can bring in half a surrogate pair
        # The Open Inference Protocol has its own shape for an error.
        fields = {"error": detail} if path.startswith("/v2") else {"code": error.code, "detail": detail}
        await exchange.respond(error.status, headers + ERROR_HEADERS.get(error.status, []), [text.encode(fields)])


def _log_access(exchange: Exchange, seconds: float) -> None:
    request_id, status = exchange.request_id.decode(), exchange.status
    method, path = exchange.scope["method"], exchange.scope["path"][:200]
    fields = {"request_id": request_id, "method": method, "path": path, "status": status, "seconds": seconds}
    log.info("%s %r %d %.2f ms %s", method, path, status, 1e3 * seconds, request_id, extra={"fields": fields})


def _milliseconds(header: bytes) -> float:
    try:
        milliseconds = float(header)
    except ValueError:
        milliseconds = math.nan
    if not 0 <= milliseconds < math.inf:
        raise InvalidError(f"X-Timeout-Ms is {quote(header.decode('latin-1'))}, but must be a number of milliseconds")
    return milliseconds

"""How a request gets from FastAPI's router to an endpoint."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.types import Receive, Scope, Send

from gatedffn.server.access import check_access
from gatedffn.server.exchange import Exchange
from gatedffn.server.worker import Worker

BEARER = Depends(HTTPBearer(auto_error=False, description="GATEDFFN_API_KEY, if the server has one."))


class GuardedRoute(APIRoute):
    """It needs access, and a server that is ready.

    An endpoint that takes a body is given the `Exchange` and the path's parameters, and returns a `RawResponse`.
    FastAPI describes such a route, but would buffer its body unbounded and validate every number as a Python object.
    """

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope["gatedffn.exchange"]
        method = scope["method"]
        is_served = method in (self.methods or ())
        if is_served or method == "HEAD":  # which FastAPI answers as a GET
            check_access(exchange)
            exchange.worker.check_ready()
        if is_served and method in ("POST", "PUT"):
            await exchange.respond(await self.endpoint(exchange, **scope["path_params"]))
        else:
            await super().handle(scope, receive, send)


def new_router(tag: str, *, prefix: str = "", public: bool = False) -> APIRouter:
    """A public route needs no key, so it must name no module."""
    return APIRouter(
        prefix=prefix,
        tags=[tag],
        route_class=APIRoute if public else GuardedRoute,
        dependencies=[] if public else [BEARER],
        generate_unique_id_function=lambda route: route.name,
    )


async def _worker(request: Request) -> Worker:
    worker: Worker = request.app.worker
    return worker


ThisWorker = Annotated[Worker, Depends(_worker)]

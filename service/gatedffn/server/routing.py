"""Declaring routes, and finding the one for a request."""

from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Depends, Request
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from gatedffn.server.access import admit
from gatedffn.server.exchange import RawResponse
from gatedffn.server.worker import Worker

BEARER = Depends(HTTPBearer(auto_error=False, description="GATEDFFN_API_KEY, if the server has one."))


async def _guard(request: Request, _: Annotated[object, BEARER]) -> None:
    admit(request.scope["gatedffn.exchange"])


def new_router(tag: str, *, prefix: str = "", public: bool = False) -> APIRouter:
    """A public route needs no key, so it must name no module. The others also need a server that is ready."""
    dependencies = [] if public else [Depends(_guard)]
    return APIRouter(prefix=prefix, tags=[tag], dependencies=dependencies, generate_unique_id_function=lambda r: r.name)


class Match(NamedTuple):
    label: int  # for the metrics
    # An endpoint that takes a body is admitted, and called with the `Exchange` and the path's parameters. FastAPI
    # describes it, but would buffer its body unbounded, and validate every number as a Python object.
    endpoint: Callable[..., Awaitable[RawResponse]] | None = None
    parameters: tuple[str, ...] = ()


class RouteTable:
    def __init__(self, routes: Sequence[APIRoute]) -> None:
        self.labels = (*dict.fromkeys(route.path_format for route in routes), "other")
        self.find = lru_cache(maxsize=1024)(self._find)
        self._routes = routes

    def methods(self, path: str) -> list[str]:
        return sorted(
            {method for route in self._routes if route.path_regex.match(path) for method in route.methods or ()}
        )

    def _find(self, method: str, path: str) -> Match:
        served_as = "GET" if method == "HEAD" else method
        for route in self._routes:
            if served_as in (route.methods or ()) and (found := route.path_regex.match(path)):
                endpoint = route.endpoint if method in ("POST", "PUT") else None
                return Match(self.labels.index(route.path_format), endpoint, found.groups())
        return Match(len(self.labels) - 1)


async def _worker(request: Request) -> Worker:
    worker: Worker = request.app.worker
    return worker


ThisWorker = Annotated[Worker, Depends(_worker)]

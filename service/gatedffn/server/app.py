"""The FastAPI application: its routes, and the short way in for those that carry a body."""

from functools import lru_cache
from time import perf_counter

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from gatedffn import __version__
from gatedffn.errors import APIError, error_for, quote
from gatedffn.server.admission import Gate
from gatedffn.server.exchange import Exchange
from gatedffn.server.routes import activations, ffn, health, modules, oip, pages
from gatedffn.server.service import Service

ROUTERS = (ffn.router, activations.router, modules.router, health.router, oip.router, pages.router)
ROUTES = tuple(route for router in ROUTERS for route in router.routes if isinstance(route, APIRoute))
DESCRIPTION = """Transformer feed-forward blocks, resident on a device: y = [f(x·w_gate) ⊙ (x·w_up)]·w_down.

A body is a set of named tensors, in JSON or safetensors. The answer comes in the request's encoding."""


class App(FastAPI):
    """FastAPI describes every route. Those that carry a body are called directly, through the gate: its middleware and
    dependency injection would cost more than a small layer's arithmetic."""

    def __init__(self, service: Service) -> None:
        super().__init__(
            title="gatedffn",
            version=__version__,
            description=DESCRIPTION,
            servers=[{"url": "./"}],  # beside the OpenAPI file, so that /docs works behind a proxy's prefix
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            generate_unique_id_function=lambda route: route.name,
            exception_handlers={APIError: self._refuse, HTTPException: self._refuse},
        )
        self.service = service
        self.gate = Gate(service)
        for router in ROUTERS:
            self.include_router(router)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await super().__call__(scope, receive, send)
        elif found := _route_with_body(scope["method"], scope["path"]):
            await self.gate.serve(*found, Exchange(self.service, scope, receive, send))
        else:
            await self._serve_plain(scope, receive, send)

    async def _serve_plain(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = perf_counter()

        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path_format", "other")
                self.gate.record(scope, route, message["status"], perf_counter() - began)
            await send(message)

        await super().__call__(scope, receive, count_and_send)

    async def _refuse(self, request: Request, error: Exception) -> Response:
        headers = {}
        if isinstance(error, HTTPException):
            hint = "/docs lists what there is"
            if error.status_code == 405:
                headers["allow"] = _allowed_methods(request.scope["path"])
                hint = f"use {headers['allow']}"
            what = f"{request.method[:16]} {quote(request.scope['path'])}"
            error = error_for(error.status_code)(f"there is no {what}; {hint}")
        answer = self.gate.refusal(request.scope, error)
        headers |= {name.decode(): value.decode() for name, value in answer.headers}
        return Response(b"".join(answer.pieces), answer.status, headers)


def _allowed_methods(path: str) -> str:
    methods = {method for route in ROUTES if route.path_regex.match(path) for method in route.methods or ()}
    return ", ".join(sorted(methods)) or "GET"  # a static file


@lru_cache(maxsize=256)
def _route_with_body(method: str, path: str) -> tuple[APIRoute, tuple[str, ...]] | None:
    """The route, and the parameters in its path."""
    if method in ("POST", "PUT"):
        for route in ROUTES:
            if method in (route.methods or ()) and (match := route.path_regex.match(path)):
                return route, match.groups()
    return None

"""The FastAPI application."""

from typing import NoReturn

from fastapi import FastAPI, Request
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import Lifespan

from gatedffn import __version__
from gatedffn.errors import error_for, quote
from gatedffn.server.admission import Admission
from gatedffn.server.routes import activations, ffn, health, modules, oip, pages
from gatedffn.server.worker import Worker

# The router tries each route in turn, so those that compute come first.
ROUTERS = (ffn.router, oip.router, activations.router, modules.router, health.router, oip.probes, pages.router)
ROUTES = [route for router in ROUTERS for route in router.routes]
API_ROUTES = [route for route in ROUTES if isinstance(route, APIRoute)]
DESCRIPTION = """Transformer feed-forward blocks, resident on a device: y = [f(x·w_gate) ⊙ (x·w_up)]·w_down.

A body is a set of named tensors, in JSON or safetensors. The response comes in the request's encoding."""


class App(FastAPI):
    worker: Worker | None = None  # set on the event loop that serves the app
    route_labels = (*dict.fromkeys(route.path_format for route in API_ROUTES), "other")

    def __init__(self, lifespan: "Lifespan[App] | None" = None) -> None:
        super().__init__(
            title="gatedffn",
            version=__version__,
            description=DESCRIPTION,
            servers=[{"url": "./"}],  # beside the OpenAPI file, so that /docs works behind a proxy's prefix
            openapi_url=None,  # routes/pages.py serves it, and /docs
            redirect_slashes=False,
            exception_handlers={HTTPException: _no_such_route},
            lifespan=lifespan,
            telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        )
        self.router.routes[:0] = ROUTES
        self.add_middleware(Admission, routes=self.route_labels)


async def _no_such_route(request: Request, error: HTTPException) -> NoReturn:
    """Turns the router's 404 and 405 into errors of our own, for `Admission` to send."""
    path, hint = request.scope["path"].removeprefix(request.scope.get("root_path", "")), "/docs lists what there is"
    if error.status_code == 405:
        methods = {method for route in API_ROUTES if route.path_regex.match(path) for method in route.methods or ()}
        allowed = ", ".join(sorted(methods)) or "GET"  # a static file
        request.scope["gatedffn.exchange"].error_headers = [(b"allow", allowed.encode())]
        hint = f"use {allowed}"
    raise error_for(error.status_code)(f"there is no {request.method[:16]} {quote(path)}; {hint}")

"""The FastAPI application."""

from fastapi import FastAPI
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Lifespan

from gatedffn import __version__
from gatedffn.server.admission import Admission
from gatedffn.server.routes import activations, ffn, health, modules, oip, pages
from gatedffn.server.routing import RouteTable
from gatedffn.server.worker import Worker

ROUTERS = (ffn.router, activations.router, modules.router, health.router, oip.probes, oip.router, pages.router)
ROUTES = [route for router in ROUTERS for route in router.routes]
DESCRIPTION = """Transformer feed-forward blocks, resident on a device: y = [f(x·w_gate) ⊙ (x·w_up)]·w_down.

A body is a set of named tensors, in JSON or safetensors. The response comes in the request's encoding."""


class App(FastAPI):
    worker: Worker | None = None  # set on the event loop that serves the app
    route_table = RouteTable([route for route in ROUTES if isinstance(route, APIRoute)])

    def __init__(self, lifespan: "Lifespan[App] | None" = None) -> None:
        super().__init__(
            title="gatedffn",
            version=__version__,
            description=DESCRIPTION,
            servers=[{"url": "./"}],  # beside the OpenAPI file, so that /docs works behind a proxy's prefix
            openapi_url=None,  # routes/pages.py serves it, and /docs
            redirect_slashes=False,
            lifespan=lifespan,
            telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        )
        self.router.routes += ROUTES

    def build_middleware_stack(self) -> ASGIApp:
        """`Admission` turns every error into a response, so it takes the place of FastAPI's middleware for that."""
        app: ASGIApp = Admission(AsyncExitStackMiddleware(self.router), self.route_table)
        for middleware, arguments, options in reversed(self.user_middleware):
            app = middleware(app, *arguments, **options)
        return app

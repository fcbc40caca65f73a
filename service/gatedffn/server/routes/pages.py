"""The pages for people: the explorer at `/` and the API reference at `/docs`. Nothing comes from another host."""

from contextlib import suppress

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

from gatedffn.errors import APIError
from gatedffn.server.access import check_access
from gatedffn.server.examples import with_examples
from gatedffn.server.routing import ThisWorker

PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # or a browser would mix the files of two versions after an upgrade
}


class PageFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(PAGE_HEADERS)
        return response


static_files = PageFiles(packages=[("gatedffn.server", "static")])

router = APIRouter(include_in_schema=False)
router.mount("/static", static_files)
router.mount("/swagger", StaticFiles(packages=[("fastapi_swagger", "resources")]))


@router.get("/")
async def explorer(request: Request) -> Response:
    return await static_files.get_response("explorer.html", request.scope)


@router.get("/docs")
async def reference(request: Request) -> Response:
    if request.scope.get("raw_path", b"").endswith(b"/"):  # its links are relative
        return RedirectResponse("../docs")
    response = await static_files.get_response("reference.html", request.scope)
    del response.headers["content-security-policy"]  # Swagger UI needs inline styles and images
    return response


@router.get("/openapi.json")
async def openapi_file(request: Request, worker: ThisWorker) -> Response:
    """It needs no key, so its examples name the resident modules only to a caller who may list them."""
    modules = []
    with suppress(APIError):
        check_access(request.scope["gatedffn.exchange"])
        modules = list(worker.catalog.modules.values())
    return JSONResponse(with_examples(request.app.openapi(), modules), headers={"cache-control": "no-store"})

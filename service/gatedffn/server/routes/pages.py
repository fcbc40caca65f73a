"""The pages for people: the explorer at `/` and the API reference at `/docs`. Nothing comes from another host."""

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

EXPLORER_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # or a browser would mix the files of two versions after an upgrade
}


class ExplorerFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(EXPLORER_HEADERS)
        return response


explorer_files = ExplorerFiles(packages=[("gatedffn.server", "static")])

router = APIRouter(include_in_schema=False)
router.mount("/static", explorer_files)
router.mount("/swagger", StaticFiles(packages=[("fastapi_swagger", "resources")]))


@router.get("/")
async def explorer(request: Request) -> Response:
    return await explorer_files.get_response("explorer.html", request.scope)


@router.get("/docs")
async def reference(request: Request) -> Response:
    if request.scope.get("raw_path", b"").endswith(b"/"):  # its links are relative
        return RedirectResponse("../docs")
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="gatedffn API",
        swagger_js_url="swagger/swagger-ui-bundle.js",
        swagger_css_url="swagger/swagger-ui.css",
        swagger_favicon_url="swagger/favicon-32x32.png",
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
    )

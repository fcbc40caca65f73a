"""The pages for people: the API reference at `/docs`. Nothing on them comes from another host."""

from fastapi import APIRouter
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

router = APIRouter(include_in_schema=False)
router.mount("/swagger", StaticFiles(packages=[("fastapi_swagger", "resources")]))


@router.get("/docs")
async def reference() -> HTMLResponse:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="gatedffn API",
        swagger_js_url="swagger/swagger-ui-bundle.js",
        swagger_css_url="swagger/swagger-ui.css",
        swagger_favicon_url="swagger/favicon-32x32.png",
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
    )

"""Serves the playground and the OpenAPI page. Neither loads anything from another host."""

from importlib.resources import files

from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse
from starlette.staticfiles import StaticFiles

# `frame-ancestors` prevents clickjacking, which could trick a user into running a request.
_CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"


def add_pages(app: FastAPI) -> None:
    """Add the pages to `app`. Their links are relative, so they work behind a path prefix."""

    @app.get("/", include_in_schema=False)
    async def get_playground_page() -> Response:
        page = files("opserve_service").joinpath("playground/index.html").read_bytes()
        return HTMLResponse(page, headers={"content-security-policy": _CONTENT_SECURITY_POLICY})

    @app.get("/docs", include_in_schema=False)
    async def get_docs_page() -> Response:
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title="opserve",
            swagger_js_url="static/swagger/swagger-ui-bundle.js",
            swagger_css_url="static/swagger/swagger-ui.css",
            swagger_favicon_url="data:,",
            swagger_ui_parameters={"validatorUrl": None, "filter": True},
        )

    app.mount("/static/swagger", StaticFiles(packages=[("fastapi_swagger", "resources")]))
    app.mount("/static", StaticFiles(packages=[("opserve_service", "playground")]))

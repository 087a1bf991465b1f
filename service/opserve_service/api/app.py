"""Assembles the application from its routes, with one format for every error."""

from collections.abc import Iterable
from importlib.metadata import version

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import BaseRoute, Mount, Route
from starlette.types import ASGIApp

from opserve_core.errors import Error, format_unknown_name, format_value
from opserve_core.protocol.schemas import Failure
from opserve_service.api import graphs, run, system, tensors
from opserve_service.api.openapi import OpenApiApp
from opserve_service.api.pages import add_pages
from opserve_service.api.v2 import routes as inference
from opserve_service.http.middleware import DispatchMiddleware
from opserve_service.http.responses import (
    exception_to_response,
    make_error_response,
    make_internal_error_response,
)
from opserve_service.service import Service


def create_app(service: Service) -> ASGIApp:
    """Return the ASGI application that serves `service`."""
    tables = run.table, tensors.table, graphs.table, system.table, inference.table
    routes = [route for table in tables for route in table.routes]
    app = OpenApiApp(
        routes,
        title="opserve",
        summary="Tensor ops, gradients and vmap over HTTP",
        version=version("opserve"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": Failure}, "5XX": {"model": Failure}},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    add_pages(app)
    for error_type in (Error, HTTPException):
        app.add_exception_handler(error_type, _handle_exception)
    app.add_exception_handler(Exception, lambda *_: make_internal_error_response())
    return DispatchMiddleware(service, app, routes)


async def _handle_exception(request: Request, error: Exception) -> Response:
    """Return the response for an `error` of FastAPI's router, or of a handler that it called."""
    path = request.scope["path"]
    match error:
        case HTTPException(status_code=404):
            document = await request.app.document.get_document()
            message = format_unknown_name("route", path, document["paths"])
            return make_error_response(404, "unknown_route", message)
        case HTTPException(status_code=405):
            # The router's own header has the methods of only the first route that matches.
            methods = ", ".join(_list_allowed_methods(request.app.routes, path))
            message = f"{request.method} {format_value(path)}: the allowed methods are {methods}"
            return make_error_response(405, "method_not_allowed", message, {"allow": methods})
        case HTTPException():
            message = f"{request.method} {format_value(path)}: {error.detail}"
            code = error.detail.lower().replace(" ", "_")
            return make_error_response(error.status_code, code, message, error.headers)
    return exception_to_response(error)


def _list_allowed_methods(routes: Iterable[BaseRoute], path: str) -> list[str]:
    """Return the methods of all `routes` that match `path`, sorted."""
    methods: set[str] = set()
    for route in routes:
        if isinstance(route, Route | Mount) and route.path_regex.match(path):
            # Every mount serves static files.
            methods.update(["GET"] if isinstance(route, Mount) else route.methods or ())
    if "GET" in methods:  # FastAPI serves HEAD wherever there is a GET route.
        methods.add("HEAD")
    return sorted(methods)

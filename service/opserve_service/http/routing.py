"""Declares each route once, for direct dispatch, admission control and the OpenAPI document."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from starlette.convertors import PathConvertor, register_url_convertor

type Handler = Callable[..., Awaitable[Any]]


class _RemainingPathConvertor(PathConvertor):
    # Starlette's `path` convertor drops a trailing newline, which would change the name.
    regex = "(?s:.*)"


register_url_convertor("rest", _RemainingPathConvertor())
# Matches the whole rest of the path, so that an invalid name is rejected as a name, not as a route.
NAME_PARAMETER = "{name:rest}"


@dataclass(frozen=True)
class Route:
    """Requests with `method` to `path`, and the `handler` that serves them.

    A route with `is_direct` may take much time or memory. The middleware counts it against the
    queue limit and calls `handler` itself, with the `RequestContext` and then the path parameters
    as strings; it must return a `Response`. FastAPI dispatches the other routes, and documents all.

    `request_model` documents a body that `handler` reads itself. `fastapi_options` are keyword
    arguments of `FastAPI.add_api_route`.
    """

    method: str
    path: str
    handler: Handler
    is_direct: bool
    request_model: type[BaseModel] | None
    fastapi_options: Mapping[str, Any]


class RouteTable:
    """Collects `routes` under a path `prefix`, with a default OpenAPI `tag`."""

    def __init__(self, tag: str, prefix: str = "") -> None:
        self._tag, self._prefix = tag, prefix
        self.routes: list[Route] = []

    def add_route[H: Handler](
        self,
        method: str,
        path: str,
        *,
        is_direct: bool = False,
        request_model: type[BaseModel] | None = None,
        **fastapi_options: Any,
    ) -> Callable[[H], H]:
        """Return a decorator that declares a `Route` with these fields for its function."""

        def register_handler(handler: H) -> H:
            options = {"tags": [self._tag], **fastapi_options}
            route = Route(method, self._prefix + path, handler, is_direct, request_model, options)
            self.routes.append(route)
            return handler

        return register_handler

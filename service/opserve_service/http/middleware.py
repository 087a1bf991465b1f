"""The outermost ASGI layer: request ids, authentication, admission control, logs and metrics.

It calls the handlers of direct routes itself, because FastAPI's routing and dependency injection
take longer than all the rest of a small call.
"""

import asyncio
import itertools
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from fastapi import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opserve_core.errors import RequestError, UnavailableError, format_value
from opserve_core.protocol.options import RELEASE_HEADER, REQUEST_ID_HEADER
from opserve_service import logs
from opserve_service.http.admission import AdmissionControl
from opserve_service.http.auth import authenticate_request
from opserve_service.http.context import RequestContext
from opserve_service.http.responses import exception_to_response
from opserve_service.http.routing import Handler, Route
from opserve_service.owner_threads import request_owner
from opserve_service.service import Service

_REQUEST_ID_PATTERN = re.compile(r"[A-Za-z0-9_.:=-]{1,128}")
_REQUEST_ID_HEADER_BYTES = REQUEST_ID_HEADER.encode()
_MAX_LOGGED_PATH_LENGTH = 300


class _DirectRoute(NamedTuple):
    """A direct route with its path compiled. `label` names it in the metrics."""

    pattern: re.Pattern[str]
    label: str
    handler: Handler


class DispatchMiddleware:
    """Serves those of `routes` that are direct, and forwards every other request to `app`."""

    def __init__(self, service: Service, app: ASGIApp, routes: Iterable[Route]) -> None:
        self._service, self._app = service, app
        self._admission = AdmissionControl(service.queue_share, service.keys.owners)
        self._direct_routes = defaultdict[str, list[_DirectRoute]](list)
        for route in routes:
            if route.is_direct:
                pattern, path_format, _ = compile_path(route.path)
                direct_route = _DirectRoute(pattern, f"{route.method} {path_format}", route.handler)
                self._direct_routes[route.method].append(direct_route)
        self._request_ids = map(f"{secrets.token_hex(6)}-{{:x}}".format, itertools.count())
        self._logs_requests = service.settings.log_level == "info"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext(self._service, scope, receive)
        request_id = context.get_header(REQUEST_ID_HEADER)
        if not (request_id and _REQUEST_ID_PATTERN.fullmatch(request_id)):
            request_id = next(self._request_ids)
        logs.request_id.set(request_id)
        try:
            if response := await self._dispatch_request(context, scope):
                id_header = self._record_response(context, scope, response.status_code)
                response.raw_headers.append(id_header)
                await response(scope, receive, send)
            else:
                await self._forward_to_app(context, scope, send)
        finally:
            if context.is_admitted:
                self._admission.release_slot(context.owner_store.owner)

    async def _dispatch_request(self, context: RequestContext, scope: Scope) -> Response | None:
        """Return the response of a direct route or an error, or None to forward the request."""
        try:
            _begin_request(context, scope)
            for pattern, label, handler in self._direct_routes.get(scope["method"], ()):
                if match := pattern.fullmatch(scope["path"]):
                    context.route_label = label
                    owner = context.owner_store.owner
                    needs_pacing, context.is_admitted = self._admission.acquire_slot(owner), True
                    if needs_pacing:
                        await self._admission.pace_queued(owner)
                    response: Response = await handler(context, *match.groups())
                    return response
            await self._admission.pace_unqueued(scope.get("owner"))
        except Exception as error:
            response = exception_to_response(error)
            # The frames reference the request's memory, often in a cycle with the error itself.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            await context.drain_body(scope)
            return response
        except asyncio.CancelledError:
            shutdown_error = UnavailableError("stopping", "the service is shutting down")
            return exception_to_response(shutdown_error)
        return None

    async def _forward_to_app(self, context: RequestContext, scope: Scope, send: Send) -> None:
        """Let FastAPI serve the request, and record its response."""

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                route: Any = scope.get("route")
                if scope["method"] in (getattr(route, "methods", None) or ()):
                    context.route_label = f"{scope['method']} {route.path_format}"
                id_header = self._record_response(context, scope, message["status"])
                message["headers"] = [*message["headers"], id_header]
            await send(message)

        scope["request_context"] = context
        await self._app(scope, context.receive, send_and_record)

    def _record_response(
        self, context: RequestContext, scope: Scope, status: int
    ) -> tuple[bytes, bytes]:
        """Add a response with `status` to the metrics and the log. Return its request id header."""
        duration_ms = 1e3 * (time.perf_counter() - context.start_time)
        request_id = logs.request_id.get() or ""
        self._service.metrics.record_response(context.route_label, status, duration_ms)
        if self._logs_requests and (status >= 400 or "/health/" not in context.route_label):
            fields = {
                "request_id": request_id,
                "method": scope["method"],
                "path": scope["path"][:_MAX_LOGGED_PATH_LENGTH],
                "status": status,
                "ms": round(duration_ms, 3),
                "client": scope["client"] and scope["client"][0],
                "owner": scope.get("owner"),
            }
            logs.write_record("info", "request", fields)
        return _REQUEST_ID_HEADER_BYTES, request_id.encode()


def _begin_request(context: RequestContext, scope: Scope) -> None:
    """Authenticate the request, release the leases that it lists, and reject a query string.

    Leases are released first, because a client does not resend those of a rejected request.
    `scope["owner"]` and `request_owner` are set if the request has an owner.
    """
    if owner := authenticate_request(context, scope["path"]):
        scope["owner"] = owner
        request_owner.set(owner)
        context.owner_store = context.service.store.owner_stores[owner]
        if released_refs := context.get_header(RELEASE_HEADER):
            refs = released_refs.replace(" ", "").split(",")
            context.owner_store.leased_tensors.release_leases(refs)
    if scope["query_string"] and scope["path"].startswith("/v1/"):
        query = format_value(scope["query_string"].decode("latin-1"))
        raise RequestError(
            "invalid_request",
            f"the query {query} is not read: no route takes query parameters; "
            "options and attrs go in the request's JSON body",
        )

"""The state of one HTTP request: its headers, its body channel and its owner."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from typing import Annotated

from fastapi import Depends, Request
from starlette.types import Receive, Scope

from opserve_core.errors import RequestError, format_value
from opserve_service.service import Service
from opserve_service.store.owners import OwnerStore

_DRAIN_TIMEOUT_SECONDS = 2
_MAX_LENGTH_DIGITS = 20


class RequestContext:
    """One request to `service`, from its ASGI `scope` and `receive` channel."""

    # The data that the request's API key may access. It is unset only on a public path.
    owner_store: OwnerStore
    # Whether the request holds a slot of `Service.queue_share`.
    is_admitted = False

    def __init__(self, service: Service, scope: Scope, receive: Receive) -> None:
        self.service, self.receive = service, receive
        self.has_more_body = True
        self.route_label = "other"
        self.start_time = time.perf_counter()
        self._headers = dict(scope["headers"])
        if len(self._headers) < len(scope["headers"]):
            self._headers = _join_repeated_headers(scope["headers"])

    def get_header(self, name: str) -> str | None:
        """Return the header `name`, which must be lowercase, or None if it is absent."""
        value = self._headers.get(name.encode())
        return None if value is None else value.decode("latin-1")

    def get_header_names(self) -> tuple[bytes, ...]:
        """Return the distinct names of the request's headers, in lowercase."""
        return tuple(self._headers)

    def get_length_header(self, name: str) -> int | None:
        """Return the header `name` as a byte count, or None if it is absent."""
        if (value := self._headers.get(name.encode())) is None:
            return None
        if not (value.isdigit() and len(value) <= _MAX_LENGTH_DIGITS):
            text = format_value(self.get_header(name))
            raise RequestError("body_length", f"{name.title()} is {text}, not a count of bytes")
        return int(value)

    async def read_chunk(self) -> bytes:
        """Return the next bytes of the body, still compressed if it is, or `b""` at its end."""
        while self.has_more_body:
            message = await self.receive()
            if message["type"] == "http.disconnect":
                raise make_disconnect_error()
            self.has_more_body = message.get("more_body", False)
            if chunk := message.get("body"):
                return bytes(chunk)
        return b""

    async def drain_body(self, scope: Scope) -> None:
        """Discard the rest of the body if the connection of `scope` closes after the response.

        Closing a socket that has unread data resets it, and the client would lose the response.
        """
        connection_header = (self.get_header("connection") or "").lower()
        will_close = "close" in connection_header or scope["http_version"] == "1.0"
        if self.has_more_body and will_close and not self.get_header("expect"):
            with contextlib.suppress(TimeoutError, RequestError):
                async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                    while await self.read_chunk():
                        pass


def make_disconnect_error() -> RequestError:
    """Return the error that ends a request whose client has disconnected."""
    return RequestError("disconnected", "the connection closed before the response was sent")


def _join_repeated_headers(headers: Iterable[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    values_by_name: dict[bytes, list[bytes]] = {}
    for name, value in headers:
        values_by_name.setdefault(name, []).append(value)
    return {name: b", ".join(values) for name, values in values_by_name.items()}


async def _get_request_context(request: Request) -> RequestContext:
    context: RequestContext = request.scope["request_context"]
    return context


# The annotation of the first parameter of a route handler.
RequestContextDependency = Annotated[RequestContext, Depends(_get_request_context)]

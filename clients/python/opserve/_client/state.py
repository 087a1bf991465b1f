"""The state that a client shares with those derived from it: credentials, transport and leases."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

from opserve._client.encoding import RequestBody
from opserve._client.leases import MAX_RELEASES_PER_REQUEST, LeaseManager
from opserve._client.ref import Ref
from opserve._transport.base import MAX_IDLE_CONNECTIONS
from opserve._transport.messages import ProgressCallback, Request, StreamingResponse
from opserve._transport.retry import RetryState
from opserve._transport.selection import create_transport
from opserve_core.dtypes import DType
from opserve_core.errors import RequestError, UnavailableError, format_value
from opserve_core.lru import LRUCache
from opserve_core.protocol.framing import BINARY_MEDIA_TYPE, JSON_LENGTH_HEADER, JSON_MEDIA_TYPE
from opserve_core.protocol.json_values import parse_array
from opserve_core.protocol.options import KEEP_ID_HEADER, LEASE_HEADER, RELEASE_HEADER

if TYPE_CHECKING:
    import asyncio

DEFAULT_URL = "http://127.0.0.1:8000"
_MAX_GRAPH_HASHES = 256
# API keys by URL, for the private services that `opserve.local()` started in this process.
local_service_keys: dict[str, str] = {}


class RequestSpec(NamedTuple):
    """A request, and the function that decodes the result from its response's JSON and headers.

    `live_references` holds the request's Refs, so that none is freed before the response arrives.
    A health check reports the current state, so it is never retried. With `keeps_tensors`, the
    response has the refs of new leases.
    """

    method: str
    path: str
    decode: Callable[[Any, Mapping[str, str]], Any] = lambda document, _: document
    body: RequestBody | None = None
    live_references: object = None
    is_health_check: bool = False
    keeps_tensors: bool = False


class ClientState:
    """The connection to one service. Each of `response_hooks` gets every request and response."""

    def __init__(self, url: str | None, api_key: str | None) -> None:
        self.url = (url or os.environ.get("OPSERVE_URL") or DEFAULT_URL).strip().rstrip("/")
        if "://" not in self.url:
            self.url = f"http://{self.url}"
        self._is_private, self._has_responded = self.url in local_service_keys, False
        self.api_key = (
            api_key or local_service_keys.get(self.url) or os.environ.get("OPSERVE_API_KEY")
        )
        headers = _build_auth_headers(self.api_key or "")
        self._create_transport = partial(create_transport, _parse_url(self.url), headers)
        self.is_closed = False
        self.on_progress: ProgressCallback | None = None
        self.response_hooks: list[Callable[[Request, StreamingResponse], None]] = []
        self._thread_state = threading.local()
        self.exit_stack = contextlib.ExitStack()
        self._create_process_state()
        weakref.finalize(self, self.exit_stack.close)
        _client_states.add(self)

    def _create_process_state(self) -> None:
        """Create the members that a forked child cannot share with its parent."""
        self.transport = self._create_transport()
        self.leases = LeaseManager(self.transport)
        self.graph_hashes: LRUCache[bytes, str] = LRUCache(_MAX_GRAPH_HASHES)
        self.exit_stack.callback(self.transport.close)
        self.exit_stack.callback(self.leases.close)

    def reset_after_fork(self) -> None:
        """Detach a forked child from the parent's sockets, kept tensors and private service.

        Inherited Refs queue their releases in the old lease manager, which the child never sends.
        """
        self.exit_stack.pop_all()
        self._create_process_state()

    def get_concurrency_limiter(self) -> "asyncio.Semaphore":
        """Return the semaphore that stops a large `gather` from filling the service's queue."""
        import asyncio

        loop, thread_state = asyncio.get_running_loop(), self._thread_state
        if getattr(thread_state, "loop", None) is not loop:
            thread_state.loop, thread_state.limiter = loop, asyncio.Semaphore(MAX_IDLE_CONNECTIONS)
        limiter: asyncio.Semaphore = thread_state.limiter
        return limiter

    def build_request(self, spec: RequestSpec, binary: bool) -> Request:
        """Return the HTTP request for `spec`, which accepts a binary response if `binary`.

        A request with a body also carries pending lease releases.
        """
        if self.is_closed:
            raise UnavailableError("closed", f"the client of {self.url} has been closed")
        headers, body = {"accept": BINARY_MEDIA_TYPE if binary else JSON_MEDIA_TYPE}, spec.body
        if not body:
            return Request(spec.method, spec.path, headers, on_progress=self.on_progress)
        buffers: list[bytes | memoryview] = [body.header, *body.payload]
        content_length = sum(map(len, buffers))
        headers["content-length"] = str(content_length)
        headers["content-type"] = BINARY_MEDIA_TYPE if body.payload else JSON_MEDIA_TYPE
        if body.payload:
            headers[JSON_LENGTH_HEADER] = str(len(body.header))
        if spec.keeps_tensors:
            headers[KEEP_ID_HEADER] = self.leases.create_keep_id()
        if releases := self.leases.take_pending_releases(MAX_RELEASES_PER_REQUEST):
            headers[RELEASE_HEADER] = ",".join(releases)
        return Request(spec.method, spec.path, headers, buffers, content_length, self.on_progress)

    def get_retry_delay(
        self, request: Request, outcome: StreamingResponse | BaseException, retries: RetryState
    ) -> float | None:
        """Return the seconds to wait before retrying `request`, or None if `outcome` is final.

        If `outcome` is an exception and there will be no retry, raise it or an `Error`.
        """
        if isinstance(outcome, StreamingResponse):
            self._has_responded = True
            for hook in self.response_hooks:
                hook(request, outcome)
            if outcome.status != 200:  # It may come from a proxy that lost the actual response.
                self.abandon_request(request)
            return retries.get_response_delay(request, outcome)
        self.abandon_request(request)
        if not isinstance(outcome, OSError):
            raise outcome
        # Nothing restarts a private service, so it gets only the short timeout.
        has_responded = self._has_responded and not self._is_private
        return retries.get_connection_error_delay(outcome, self.url, has_responded=has_responded)

    def abandon_request(self, request: Request) -> None:
        """Release the tensors that the failed `request` may have kept, and resend its releases."""
        for header in (KEEP_ID_HEADER, RELEASE_HEADER):
            if names := request.headers.get(header):
                self.leases.queue_releases(names.split(","))

    def decode_response(
        self, spec: RequestSpec, request: Request, response: StreamingResponse, retries: RetryState
    ) -> Any:
        """Return the result of `spec` from the final `response` to `request`, or raise."""
        if spec.method == "DELETE" and retries.may_have_executed and response.status == 404:
            return None  # An earlier attempt may have deleted it.
        try:
            return spec.decode(response.decode_body(self.url + spec.path), response.headers)
        except BaseException:
            self.abandon_request(request)
            raise

    def decode_tensor(self, tensor: Any, headers: Mapping[str, str]) -> Any:
        """Return a response's `tensor` as an array, or as a leased Ref if the service kept it."""
        if not isinstance(tensor, dict):
            return tensor
        dtype, shape = DType(tensor["dtype"]), tuple(tensor["shape"])
        data = parse_array(tensor["data"], dtype, shape) if "data" in tensor else None
        if "ref" not in tensor:
            return data
        self.leases.add_lease(tensor["ref"], float(headers[LEASE_HEADER]))
        on_release = self.leases.pending_releases.append
        return Ref(tensor["ref"], dtype.numpy, shape, data, on_release, self)


def _parse_url(url: str) -> SplitResult:
    """Split `url`, raising `RequestError` unless it is a valid base URL of a service."""
    try:
        components = urlsplit(url)
        if components.scheme not in ("http", "https") or not components.hostname:
            raise ValueError("it needs http:// or https://, and a host")
        if components.port == 0:
            raise ValueError("the port must be from 1 to 65535")
        has_invalid_character = not url.isprintable() or " " in components.netloc
        if has_invalid_character or components.query or components.fragment:
            raise ValueError("it may have only a host, a port and a path")
        components.hostname.encode("idna")
    except ValueError as error:
        raise RequestError("invalid_url", f"{format_value(url)} is not a URL: {error}") from None
    return components


def _build_auth_headers(api_key: str) -> dict[str, str]:
    api_key = api_key.strip()  # A key read from a file ends in a newline.
    if not (api_key.isascii() and api_key.isprintable()):
        # The message omits the key, because errors are written to logs.
        raise RequestError("invalid_api_key", "an API key may hold only printable ASCII characters")
    return {"authorization": f"Bearer {api_key}"} if api_key else {}


def _reset_states_after_fork() -> None:
    for state in _client_states:
        state.reset_after_fork()


_client_states: weakref.WeakSet[ClientState] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_states_after_fork)

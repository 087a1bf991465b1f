"""The transport for TLS and proxies, built on httpx."""

import asyncio
import contextlib
import functools
import importlib
import os
import re
import socket
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from typing import Any

import httpx

from opserve._transport.base import (
    CONNECT_TIMEOUT,
    IDLE_TIMEOUT,
    MAX_IDLE_CONNECTIONS,
    ConnectError,
    enable_tcp_keepalive,
)
from opserve._transport.deadline import get_remaining_seconds, run_in_daemon_thread
from opserve._transport.messages import Request, StreamingResponse
from opserve._transport.proxies import ProxySetting
from opserve_core.errors import RequestError

# An event loop's client, and the suspended generator that closes it when it is finalized.
_LoopClient = tuple[httpx.AsyncClient, AsyncGenerator[httpx.AsyncClient]]


class HttpxTransport:
    """Sends requests with `headers` to `url`, through `proxy` unless that is None."""

    def __init__(self, url: str, headers: Mapping[str, str], proxy: ProxySetting | None) -> None:
        self._url = url
        self._error_suffix = f" (through the proxy in {proxy.variable})" if proxy else ""
        self._client_options: dict[str, Any] = {
            "headers": headers,
            "timeout": httpx.Timeout(None, connect=CONNECT_TIMEOUT),
            "limits": httpx.Limits(
                max_keepalive_connections=MAX_IDLE_CONNECTIONS, keepalive_expiry=IDLE_TIMEOUT
            ),
            "verify": httpx.create_ssl_context(),  # Reads SSL_CERT_FILE even without `trust_env`.
            "trust_env": False,
            "proxy": proxy and _parse_proxy(proxy),
        }
        self._blocking_client = httpx.Client(**self._client_options)
        self._loop_clients: dict[asyncio.AbstractEventLoop, _LoopClient] = {}

    def send(self, request: Request, deadline: float | None = None) -> StreamingResponse:
        if deadline is not None:
            return self._send_before(request, deadline)
        arguments = self._build_arguments(request, map(bytes, request.iter_chunks()))
        with (
            self._translate_errors(),
            self._blocking_client.stream(
                **arguments, extensions={"trace": _configure_connection}
            ) as httpx_response,
        ):
            response = _start_response(request, httpx_response)
            for chunk in httpx_response.iter_bytes():
                response.feed(chunk)
        return response

    async def asend(self, request: Request) -> StreamingResponse:
        async def iter_chunks() -> AsyncIterator[bytes]:
            for chunk in request.iter_chunks():
                yield bytes(chunk)

        new_streams: list[Any] = []

        async def trace_connection(event: str, info: Mapping[str, Any]) -> None:
            if stream := _configure_connection(event, info):
                new_streams.append(stream)
            elif event.endswith(".start_tls.failed") and new_streams:
                await new_streams.pop().aclose()  # httpcore leaks it if the task was cancelled.

        client = await self._get_loop_client()
        arguments = self._build_arguments(request, iter_chunks())
        with self._translate_errors():
            async with client.stream(
                **arguments, extensions={"trace": trace_connection}
            ) as httpx_response:
                response = _start_response(request, httpx_response)
                async for chunk in httpx_response.aiter_bytes():
                    response.feed(chunk)
        return response

    def close(self) -> None:
        self._blocking_client.close()
        self._loop_clients.clear()  # Each event loop finalizes its generator.

    async def aclose(self) -> None:
        if loop_client := self._loop_clients.pop(asyncio.get_running_loop(), None):
            await loop_client[1].aclose()

    def _send_before(self, request: Request, deadline: float) -> StreamingResponse:
        """Send `request` in the background event loop, and cancel it at `deadline`.

        The timeouts of httpx restart at each read or write, so they cannot bound a request.
        """
        timeout, loop = get_remaining_seconds(deadline), _get_background_loop(os.getpid())
        future = asyncio.run_coroutine_threadsafe(self.asend(request), loop)
        try:
            return future.result(timeout)
        finally:
            future.cancel()

    async def _get_loop_client(self) -> httpx.AsyncClient:
        """Return the running event loop's client. A connection works in only one loop."""
        loop = asyncio.get_running_loop()
        if loop_client := self._loop_clients.get(loop):
            return loop_client[0]
        for other_loop in list(self._loop_clients):
            if other_loop.is_closed():
                self._loop_clients.pop(other_loop, None)
        generator = _open_async_client(self._client_options)
        client = await anext(generator)
        self._loop_clients[loop] = client, generator
        return client

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise the errors of httpx as `ConnectionError`, as the `Transport` interface requires."""
        try:
            yield
        except (httpx.RequestError, httpx.InvalidURL) as error:
            is_unsent = isinstance(
                error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError
            )
            error_class = ConnectError if is_unsent else ConnectionError
            raise error_class(f"{str(error) or repr(error)}{self._error_suffix}") from error

    def _build_arguments(
        self, request: Request, chunks: Iterator[bytes] | AsyncIterator[bytes]
    ) -> dict[str, Any]:
        """Return the arguments of httpx's `stream` for `request`, whose body `chunks` yields."""
        return {
            "method": request.method,
            "url": self._url + request.path,
            "headers": request.headers,
            "content": chunks if request.body_buffers else None,
        }


def _start_response(request: Request, httpx_response: httpx.Response) -> StreamingResponse:
    response = StreamingResponse(request.on_progress)
    response.headers.update(httpx_response.headers)
    response.start_body(httpx_response.status_code)
    return response


def _parse_proxy(setting: ProxySetting) -> httpx.Proxy:
    """Return the proxy of `setting`, or raise `RequestError` if httpx cannot use it."""
    problem = "is not an http, https or socks5 URL with a valid host and port"
    try:
        proxy = httpx.Proxy(setting.url)
        if proxy.url.scheme.startswith("socks"):
            importlib.import_module("socksio")
        is_valid_host = re.fullmatch(rb"[\w.:-]+", proxy.url.raw_host.decode().encode("idna"))
        if is_valid_host and (proxy.url.port is None or 0 < proxy.url.port < 1 << 16):
            return proxy
    except ImportError:
        problem = "is a SOCKS proxy, which needs the package httpx[socks]"
    except (ValueError, httpx.InvalidURL):
        pass
    message = f"{setting.variable} {problem}; to bypass it, add the service's host to NO_PROXY"
    raise RequestError("invalid_proxy", message)


def _configure_connection(event: str, info: Mapping[str, Any]) -> Any:
    """If httpcore's trace `event` reports a new TCP stream, enable keepalive and return the stream.

    The `socket_options` of httpx do not apply to a connection to a proxy.
    """
    if not event.endswith(".connect_tcp.complete"):
        return None
    enable_tcp_keepalive(info["return_value"].get_extra_info("socket"))
    return info["return_value"]


async def _open_async_client(options: Mapping[str, Any]) -> AsyncGenerator[httpx.AsyncClient]:
    """Yield a client with `options`. `asyncio.run` closes it before it closes the event loop."""
    async with httpx.AsyncClient(**options) as client:
        yield client


class _BackgroundLoop(asyncio.SelectorEventLoop):
    """A loop without an executor, which would delay interpreter exit and reject work during it."""

    async def getaddrinfo(self, *args: Any, **kwargs: Any) -> Any:
        resolve = functools.partial(socket.getaddrinfo, *args, **kwargs)
        return await asyncio.wrap_future(run_in_daemon_thread(resolve))


@functools.cache
def _get_background_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Return an event loop in a daemon thread. `process_id` gives a forked child its own."""
    loop = _BackgroundLoop()
    threading.Thread(target=loop.run_forever, name=f"opserve-{process_id}", daemon=True).start()
    return loop

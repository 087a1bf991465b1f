"""The only module that depends on the internals of uvicorn and of its httptools protocol.

`UvicornServer` hooks into startup and the periodic tick, and `HttpConnection` adds limits to a
connection. Two fast paths bypass ASGI, through which each byte of a request body is copied five
times, and a response takes two system calls and may wake its client twice. Where a fast path does
not apply, its caller falls back to ASGI.
"""

import asyncio
import contextlib
import fcntl
import logging
import socket
import sys
import termios
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, cast

import httptools
import orjson
import uvicorn
from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from opserve_core.errors import Error
from opserve_core.protocol.framing import CHUNK_BYTES, ScatterWriter
from opserve_service.http.connection_limit import select_excess_connections
from opserve_service.http.context import RequestContext, make_disconnect_error
from opserve_service.service import Service

logger = logging.getLogger(__name__)

MAX_HEADER_BYTES = 1 << 16
# A client that sends less than this within the stall timeout has stalled. Counting any byte as
# progress would let a very slow client hold memory indefinitely.
_MIN_PROGRESS_BYTES = 1 << 12
# The interval between checks for stalled connections. uvicorn ticks ten times a second.
_STALL_CHECK_TICKS = 5
# A client that has closed only its sending side cannot be told from one that has disconnected until
# a response is written. This is how long the first may wait, and the second may occupy a worker.
_HALF_CLOSE_SECONDS = 1
# How long a reset may take to arrive. A half-closed connection may stay open for this long.
_RESET_TIMEOUT_SECONDS = 0.5
_DISCARD_BUFFER = memoryview(bytearray(CHUNK_BYTES))
_MAX_READ_BYTES = 8 * CHUNK_BYTES


class UvicornServer(uvicorn.Server):
    """Runs the components of `service` while it serves, and aborts stalled connections.

    `config.http` must be `HttpConnection`. `on_listening` receives the server's URL once it accepts
    connections.
    """

    def __init__(
        self,
        config: uvicorn.Config,
        service: Service,
        on_listening: Callable[[str], Awaitable[None]],
    ) -> None:
        super().__init__(config)
        self._service, self._on_listening = service, on_listening

    def stop_immediately(self) -> None:
        """Shut down without waiting for running requests. Any thread may call this."""
        self.config.timeout_graceful_shutdown = 0
        self.should_exit = True

    async def _serve(self, sockets: list[socket.socket] | None = None) -> None:
        # With an ASGI lifespan instead, a startup error would reach the operator as a traceback.
        async with self._service.run_components():
            await super()._serve(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            host, port, *_ = self.servers[0].sockets[0].getsockname()
            scheme = "https" if self.config.ssl else "http"
            authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            await self._on_listening(f"{scheme}://{authority}")

    async def on_tick(self, counter: int) -> bool:
        if counter % _STALL_CHECK_TICKS == 0:
            for connection in list(self.server_state.connections):
                assert isinstance(connection, HttpConnection)
                connection.abort_if_stalled(self._service.settings.stall_seconds)
        return await super().on_tick(counter)


class _Progress(NamedTuple):
    """The counters of a connection at the event loop's `time`."""

    time: float
    received_bytes: int
    unsent_bytes: int


class HttpConnection(HttpToolsProtocol):
    """Limits request headers, handles stalled and half-closed clients, and ignores HTTP upgrades.

    Java's client requests an upgrade. The parser stops after the headers of such a request, so they
    are replayed without `Upgrade` to a new parser, which continues with the body.
    """

    received_bytes = 0
    # The size so far of the headers that are being read, or None while a body is being read.
    _header_bytes: int | None = 0
    _last_progress: _Progress | None = None
    # The request that was started last. `cycle` is a later one if requests are pipelined.
    _active_cycle: RequestResponseCycle | None = None
    # Set from the end of the client's input onward.
    _half_close_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.accept_time = time.monotonic()
        for connection in select_excess_connections(cast(set[HttpConnection], self.connections)):
            self.connections.remove(connection)
            connection.transport.abort()

    @property
    def owner(self) -> str | None:
        return cast(dict[str, Any], self.cycle.scope).get("owner") if self.cycle else None

    @property
    def is_half_closed(self) -> bool:
        return self._half_close_timer is not None

    @property
    def is_idle(self) -> bool:
        return not self.cycle or self.cycle.response_complete

    def data_received(self, data: bytes | memoryview) -> None:
        self.received_bytes += len(data)
        previous_cycle, was_in_headers = self.cycle, self._header_bytes is not None
        super().data_received(data)
        if was_in_headers and self.cycle is previous_cycle and self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
                message = f"the request line and headers exceed {MAX_HEADER_BYTES:,} bytes"
                self._close_with_error(431, "too_large", message)

    def eof_received(self) -> bool:  # type: ignore[override]
        """Return whether to keep the connection open, to respond to a complete request."""
        cycle = self._active_cycle
        # The event loop's TLS transport closes at the end of input regardless.
        if cycle is None or cycle.response_complete or cycle.more_body or self.scheme == "https":
            return False
        if self._half_close_timer is None:
            self._restart_half_close_timer()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        if self._half_close_timer:
            self._half_close_timer.cancel()
        # uvicorn notifies only the last of the pipelined requests.
        if (cycle := self._active_cycle) and not cycle.response_complete:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        if self._half_close_timer:
            if self.pipeline:
                self._restart_half_close_timer()
            else:
                self.transport.close()
        super().on_response_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._active_cycle = cycle
        super()._start_asgi_task(cycle, app)

    def _restart_half_close_timer(self) -> None:
        if self._half_close_timer:
            self._half_close_timer.cancel()
        self._half_close_timer = self.loop.call_later(_HALF_CLOSE_SECONDS, self._close_if_working)

    def _close_if_working(self) -> None:
        """Close a half-closed connection, unless a response is being sent on it.

        Sending fails if the client has disconnected, and stalls if it does not read.
        """
        assert self._active_cycle
        if self._active_cycle.response_started or self.transport.get_write_buffer_size():
            self._restart_half_close_timer()
        else:
            self.transport.close()

    def _close_with_error(self, status: int, code: str, message: str) -> None:
        """Send a JSON error with `status`, `code` and `message`, and close the connection."""
        body = orjson.dumps({"error": message, "code": code})
        headers = [
            *self.server_state.default_headers,
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(body)),
            (b"connection", b"close"),
        ]
        self.transport.write(_format_response_head(status, headers) + body)
        self.transport.close()

    def on_headers_complete(self) -> None:
        if not self._is_upgrade_request():
            self._header_bytes = None
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._is_upgrade_request():
            self.end_message()
            super().on_message_complete()

    def end_message(self) -> None:
        """Reset the header limit and the stall timer, once a whole request has been read."""
        self._header_bytes, self._last_progress = 0, None

    def resume_writing(self) -> None:
        self._last_progress = None
        super().resume_writing()

    def abort_if_stalled(self, timeout_seconds: float) -> None:
        """Abort the connection if its client has made no progress for `timeout_seconds`."""
        now, unsent_bytes = asyncio.get_running_loop().time(), self._count_unsent_bytes()
        last = self._last_progress
        if (
            last is None
            or unsent_bytes != last.unsent_bytes
            or self.received_bytes - last.received_bytes >= _MIN_PROGRESS_BYTES
            or not (unsent_bytes or self._is_waiting_for_request())
        ):
            self._last_progress = _Progress(now, self.received_bytes, unsent_bytes)
        elif now - last.time >= timeout_seconds:
            logger.info("Dropping a connection that has stalled for %g s", timeout_seconds)
            self.transport.abort()

    def _count_unsent_bytes(self) -> int:
        """Return the bytes in the transport's buffer and, if there are any, in the kernel's.

        A slow client may take minutes to drain the kernel's buffer, and that is progress too.
        """
        if not (unsent_bytes := self.transport.get_write_buffer_size()):
            return 0
        with contextlib.suppress(OSError, ValueError, AttributeError):  # Only Linux reports it.
            descriptor = self.transport.get_extra_info("socket").fileno()
            queue_size = fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))
            unsent_bytes += int.from_bytes(queue_size, sys.byteorder)
        return unsent_bytes

    def _is_waiting_for_request(self) -> bool:
        """Return whether the client should be sending headers or a body.

        uvicorn's keep-alive timer handles an idle connection, unless it has never been used.
        """
        if self.flow.read_paused or self.timeout_keep_alive_task:
            return False
        if self.cycle is None or self.cycle.response_complete:
            return True
        return self.cycle.more_body and not self.cycle.waiting_for_100_continue

    def _is_upgrade_request(self) -> bool:
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"

    def _unsupported_upgrade_warning(self) -> None:
        """Replay the headers without `Upgrade`. uvicorn calls this when the parser has stopped."""
        if self._is_upgrade_request():
            version = self.parser.get_http_version().encode()
            request_line = b"%b %b HTTP/%b\r\n" % (self.parser.get_method(), self.url, version)
            lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.data_received(b"".join([request_line, *lines, b"\r\n"]))


def _format_response_head(status: int, headers: Sequence[tuple[bytes, bytes]]) -> bytes:
    """Return the status line of `status`, `headers`, and the empty line that ends them."""
    return b"".join([STATUS_LINE[status], *[b"%b: %b\r\n" % header for header in headers], b"\r\n"])


def start_coalesced_response(
    send: Send, status: int, headers: Sequence[tuple[bytes, bytes]], content_length: int
) -> bytes:
    """Mark the response of `send` as started, and return its status line and `headers`.

    The caller sends them as body bytes, before the `content_length` bytes of the real body. Return
    `b""` if this does not apply; the caller must then send ASGI's start message.
    """
    cycle = getattr(send, "__self__", None)
    if (
        type(cycle) is not RequestResponseCycle
        or not cycle.keep_alive
        or cycle.scope["method"] == "HEAD"
    ):
        return b""
    header_bytes = _format_response_head(status, (*cycle.default_headers, *headers))
    cycle.response_started, cycle.waiting_for_100_continue = True, False
    cycle.chunked_encoding = False
    cycle.expected_content_length = len(header_bytes) + content_length
    return header_bytes


def is_client_disconnected(context: RequestContext) -> bool:
    """Return whether the connection of `context` is closed. ASGI's `receive` would block."""
    cycle = getattr(context.receive, "__self__", None)
    return isinstance(cycle, RequestResponseCycle) and cycle.transport.is_closing()


def call_if_undelivered(context: RequestContext, callback: Callable[[], None]) -> None:
    """Call `callback` if the client of `context` has ended its input and then rejects the response.

    A closed socket differs from a half-closed one only by the reset that the response triggers.
    """
    cycle = getattr(context.receive, "__self__", None)
    if not isinstance(cycle, RequestResponseCycle):
        return
    if not cast(HttpConnection, cycle.transport.get_protocol()).is_half_closed:
        return
    # The transport closes its descriptor after the response, which would discard the error.
    duplicate = socket.socket(fileno=socket.dup(cycle.transport.get_extra_info("socket").fileno()))

    def check_for_reset() -> None:
        with duplicate:
            if duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                callback()

    asyncio.get_running_loop().call_later(_RESET_TIMEOUT_SECONDS, check_for_reset)


async def read_body_directly(
    context: RequestContext,
    writer: ScatterWriter,
    remaining_bytes: int,
    on_received: Callable[[int], None],
) -> None:
    """Read the last `remaining_bytes` of the body from the socket into the buffers of `writer`.

    Those must have exactly that much space. Read nothing if the remainder is small or the
    connection uses TLS; `context.has_more_body` then stays true. `on_received` is called with the
    size of each read, and may raise `Error` to reject the request.
    """
    cycle = getattr(context.receive, "__self__", None)
    if not isinstance(cycle, RequestResponseCycle) or cycle.scope["scheme"] != "http":
        return
    socket_bytes = remaining_bytes - len(cycle.body)
    if socket_bytes < CHUNK_BYTES or cycle.disconnected or cycle.waiting_for_100_continue:
        return
    on_received(len(cycle.body))
    writer.write(memoryview(cycle.body))
    reader = _DirectBodyReader(context, cycle, writer, socket_bytes, on_received)
    try:
        await reader.completion
    finally:
        reader.writer = None  # Its buffers may be reallocated from now on.


class _DirectBodyReader(asyncio.BufferedProtocol):
    """Replaces the protocol of `cycle` until it has read `remaining_bytes` into `writer`.

    If the request ends first, the rest of the body is discarded, so the connection can be reused.
    """

    def __init__(
        self,
        context: RequestContext,
        cycle: RequestResponseCycle,
        writer: ScatterWriter,
        remaining_bytes: int,
        on_received: Callable[[int], None],
    ) -> None:
        self._on_received = on_received
        self.writer: ScatterWriter | None = writer
        self.completion: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._context, self._cycle, self._remaining_bytes = context, cycle, remaining_bytes
        self._connection: Any = cycle.transport.get_protocol()
        cycle.body = bytearray()
        self._switch_protocol(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        buffer = (self.writer and self.writer.current_buffer) or _DISCARD_BUFFER
        return buffer[: min(self._remaining_bytes, _MAX_READ_BYTES)]

    def buffer_updated(self, nbytes: int) -> None:
        self._remaining_bytes -= nbytes
        self._connection.received_bytes += nbytes
        if self.writer and not self.completion.done():
            self.writer.advance(nbytes)
            try:
                self._on_received(nbytes)
            except Error as error:
                self.writer = None
                self.completion.set_exception(error)
        if not self._remaining_bytes:
            # The previous parser still expects the bytes that bypassed it.
            self._connection.parser = httptools.HttpRequestParser(self._connection)
            self._connection.end_message()
            self._cycle.more_body = self._context.has_more_body = False
            self._switch_protocol(self._connection)
            if self.completion.done():
                self._cycle.message_event.set()  # A rejected request may be draining its body.
            else:
                self.completion.set_result(None)

    def connection_lost(self, error: Exception | None) -> None:
        self._connection.connection_lost(error)
        if not self.completion.done():
            self.completion.set_exception(make_disconnect_error())

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()

    def _switch_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        # A transport checks whether its protocol is buffered only when it starts reading.
        self._cycle.flow.pause_reading()
        self._cycle.transport.set_protocol(protocol)
        self._cycle.flow.resume_reading()

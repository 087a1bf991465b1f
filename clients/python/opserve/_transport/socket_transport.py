"""HTTP/1.1 over plain sockets, with a connection pool and no copies of large bodies.

httpx would more than double the latency of a small call, and copies a large body twice.
"""

import contextlib
import socket
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self
from urllib.parse import SplitResult, quote

import httptools

from opserve._transport.base import (
    CONNECT_TIMEOUT,
    IDLE_TIMEOUT,
    MAX_IDLE_CONNECTIONS,
    ConnectError,
    enable_tcp_keepalive,
)
from opserve._transport.deadline import get_remaining_seconds, run_in_daemon_thread
from opserve._transport.messages import Request, StreamingResponse

_READ_BUFFER_BYTES = 1 << 16
# A server may respond and close the connection before it has read the whole request.
_IGNORE_EARLY_CLOSE = contextlib.suppress(BrokenPipeError, ConnectionResetError)


@dataclass
class _PooledConnection:
    """A keep-alive socket. `idle_since` is None until it first returns to the pool."""

    socket: socket.socket
    read_buffer: memoryview = field(
        default_factory=lambda: memoryview(bytearray(_READ_BUFFER_BYTES))
    )
    idle_since: float | None = None

    def is_stale(self) -> bool:
        """Return whether the server has closed or written to this idle connection."""
        timeout = self.socket.gettimeout()
        self.socket.setblocking(False)
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        finally:
            self.socket.settimeout(timeout)
        return True

    def __del__(self) -> None:
        self.socket.close()


class SocketTransport:
    """Sends from the memory of the input arrays, and receives into that of the output arrays."""

    def __init__(self, url: SplitResult, headers: Mapping[str, str]) -> None:
        self._address, self._path_prefix = (url.hostname, url.port or 80), quote(url.path, "/%")
        self._common_headers = _format_headers({"host": url.netloc, **headers})
        self._blocking_pool: list[_PooledConnection] = []
        # Keyed by event loop, because on Windows a socket belongs to the first loop that uses it.
        self._async_pools = weakref.WeakKeyDictionary[object, list[_PooledConnection]]()

    def send(self, request: Request, deadline: float | None = None) -> StreamingResponse:
        pool = self._blocking_pool
        while True:
            connection = _pop_idle_connection(pool, request) or self._connect_before(deadline)
            with _ResponseReader(connection, request, pool) as reader:
                with _IGNORE_EARLY_CLOSE:
                    for chunk in request.iter_chunks(self._encode_headers(request)):
                        if deadline is not None:
                            connection.socket.settimeout(get_remaining_seconds(deadline))
                        connection.socket.sendall(chunk)
                while buffer := reader.get_buffer():
                    if deadline is not None:
                        connection.socket.settimeout(get_remaining_seconds(deadline))
                    reader.process_bytes(connection.socket.recv_into(buffer))
                if deadline is not None:
                    connection.socket.settimeout(None)
                return reader.response

    async def asend(self, request: Request) -> StreamingResponse:
        import asyncio  # Imported here so that blocking clients do not load it.

        loop = asyncio.get_running_loop()
        pool = self._async_pools.setdefault(loop, [])
        while True:
            connection = _pop_idle_connection(pool, request) or await self._aconnect()
            with _ResponseReader(connection, request, pool) as reader:
                with _IGNORE_EARLY_CLOSE:
                    for chunk in request.iter_chunks(self._encode_headers(request)):
                        await loop.sock_sendall(connection.socket, chunk)
                while buffer := reader.get_buffer():
                    reader.process_bytes(await loop.sock_recv_into(connection.socket, buffer))
                return reader.response

    def close(self) -> None:
        self._blocking_pool.clear()
        self._async_pools.clear()

    async def aclose(self) -> None:
        self.close()

    def _encode_headers(self, request: Request) -> bytes:
        request_line = f"{request.method} {self._path_prefix}{request.path} HTTP/1.1\r\n"
        headers = _format_headers(request.headers)
        return f"{request_line}{self._common_headers}{headers}\r\n".encode()

    def _connect_before(self, deadline: float | None) -> _PooledConnection:
        """Return a new blocking connection, or raise `TimeoutError` at `deadline`."""
        if deadline is None:
            return self._connect()
        # A socket's timeout does not cover name resolution, and restarts for each address.
        return run_in_daemon_thread(self._connect).result(get_remaining_seconds(deadline))

    async def _aconnect(self) -> _PooledConnection:
        import asyncio

        future = run_in_daemon_thread(partial(self._connect, blocking=False))
        return await asyncio.wrap_future(future)

    def _connect(self, *, blocking: bool = True) -> _PooledConnection:
        try:
            connection = _PooledConnection(socket.create_connection(self._address, CONNECT_TIMEOUT))
        except OSError as error:
            raise ConnectError(str(error)) from error
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        enable_tcp_keepalive(connection.socket)
        connection.socket.setblocking(blocking)
        return connection


def _pop_idle_connection(
    pool: list[_PooledConnection], request: Request
) -> _PooledConnection | None:
    """Remove and return the most recently used connection of `pool`, if `request` can use it."""
    try:
        connection = pool.pop()
    except IndexError:
        return None
    # If a DELETE fails after it is sent, a 404 for its retry counts as success. So only a DELETE
    # spends system calls on ruling out a connection that was already closed.
    if request.method == "DELETE" and connection.is_stale():
        return None
    return connection if time.monotonic() - (connection.idle_since or 0) < IDLE_TIMEOUT else None


def _format_headers(headers: Mapping[str, str]) -> str:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()])


class _ResponseReader:
    """Parses one response, and then returns the connection to its pool or closes it.

    As a context manager, it suppresses the error of a connection that the server closed while it
    was idle, so that the caller can try another. It raises that of a DELETE, whose retry must know
    that there was an earlier attempt. The `on_*` methods are callbacks of httptools.
    """

    def __init__(
        self, connection: _PooledConnection, request: Request, pool: list[_PooledConnection]
    ) -> None:
        self.response = StreamingResponse(request.on_progress)
        self._connection, self._pool = connection, pool
        self._can_resend = connection.idle_since is not None and request.method != "DELETE"
        self._parser: Any = httptools.HttpResponseParser(self)
        self._remaining_bytes: int | None = None
        self._is_complete = self._is_reusable = self._is_direct_read = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        self._parser = None  # The reference cycle would keep the output arrays alive.
        if error is None and self._is_reusable and len(self._pool) < MAX_IDLE_CONNECTIONS:
            self._connection.idle_since = time.monotonic()
            self._pool.append(self._connection)
        else:
            self._connection.socket.close()
        return error is not None and self._can_resend and isinstance(error, ConnectionError)

    def get_buffer(self) -> memoryview | None:
        """Return the buffer to receive into next, or None once the response is complete."""
        if self._is_complete:
            return None
        buffer = self.response.get_direct_buffer() if self._remaining_bytes else None
        self._is_direct_read = buffer is not None
        return buffer[: self._remaining_bytes] if buffer else self._connection.read_buffer

    def process_bytes(self, byte_count: int) -> None:
        """Process the first `byte_count` bytes of that buffer. A count of 0 means end of stream."""
        if not byte_count:
            is_delimited = (
                self._remaining_bytes is not None or "transfer-encoding" in self.response.headers
            )
            if is_delimited or not self.response.status:
                raise ConnectionResetError("the server closed the connection")
            self._is_complete = True
        elif self._is_direct_read and self._remaining_bytes:
            self.response.advance(byte_count)
            self._remaining_bytes -= byte_count
            self._is_complete = not self._remaining_bytes
        else:
            self._can_resend = False
            try:
                self._parser.feed_data(self._connection.read_buffer[:byte_count])
            except httptools.HttpParserCallbackError as error:
                raise (error.__context__ or error) from None
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                raise ConnectionError("the response is not valid HTTP") from None
            self._is_complete |= self._remaining_bytes == 0

    def on_header(self, name: bytes, value: bytes) -> None:
        self.response.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            content_length = self.response.headers.get("content-length")
            self._remaining_bytes = None if content_length is None else int(content_length)
            self._is_reusable = self._parser.should_keep_alive()
            self.response.start_body(status)

    def on_body(self, chunk: bytes) -> None:
        self.response.feed(chunk)
        if self._remaining_bytes:
            self._remaining_bytes -= len(chunk)

    def on_message_complete(self) -> None:
        self._is_complete = bool(self.response.status)

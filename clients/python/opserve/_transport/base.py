"""The interface of a transport, and the connection limits that all transports share."""

import socket
from typing import Protocol

from opserve._transport.messages import Request, StreamingResponse

# In seconds. There is no read timeout: only a call's deadline limits the wait for a response.
CONNECT_TIMEOUT = 10
IDLE_TIMEOUT = 30
MAX_IDLE_CONNECTIONS = 64
# These detect, within 60 seconds, a host that becomes unreachable during a call.
_TCP_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class ConnectError(ConnectionError):
    """No connection was established, so the service received no part of the request."""


class Transport(Protocol):
    """Sends a request and reads its whole response. Raises `OSError` if there is no response.

    `send` gives up at `deadline`, a value of `time.monotonic`. To bound `asend`, cancel it. `asend`
    may run in any number of event loops.
    """

    def send(self, request: Request, deadline: float | None = None) -> StreamingResponse: ...

    async def asend(self, request: Request) -> StreamingResponse: ...

    def close(self) -> None: ...

    async def aclose(self) -> None: ...


def enable_tcp_keepalive(tcp_socket: socket.socket) -> None:
    """Make `tcp_socket` probe its peer while it is idle."""
    tcp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_KEEPALIVE_OPTIONS.items():
        if hasattr(socket, name):
            tcp_socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

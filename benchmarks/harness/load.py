"""Load generators with negligible client cost: many HTTP connections, and raw TCP."""

import contextlib
import multiprocessing
import selectors
import socket
import time
from collections.abc import Callable, Iterator

import httptools
import numpy as np

from benchmarks.workloads.workload import Array


class _LoadConnection:
    """A connection to `address` that resends `request` whenever a response is complete."""

    def __init__(self, address: str, request: bytes) -> None:
        host, port = address.split(":")
        self.socket, self.request = socket.create_connection((host, int(port))), request
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.parser, self.response_count = httptools.HttpResponseParser(self), 0
        self.socket.sendall(request)

    def on_message_complete(self) -> None:
        if self.parser.get_status_code() != 200:
            raise SystemExit(f"a response had status {self.parser.get_status_code()}")
        self.response_count += 1
        self.socket.sendall(self.request)


def measure_request_rate(address: str, request: bytes, connections: int, seconds: float) -> float:
    """Return the responses per second when `connections` clients repeat `request` for `seconds`."""
    clients = [_LoadConnection(address, request) for _ in range(connections)]
    with selectors.DefaultSelector() as selector:
        for client in clients:
            selector.register(client.socket, selectors.EVENT_READ, client)
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            for key, _ in selector.select(1):
                key.data.parser.feed_data(key.data.socket.recv(1 << 16))
    for client in clients:
        client.socket.close()
    return sum(client.response_count for client in clients) / elapsed


def _serve_tcp(listener: socket.socket, nbytes: int) -> None:
    """Accept one connection, and send `nbytes` for every `2 * nbytes` received."""
    buffer = bytearray(2 * nbytes)
    with listener.accept()[0] as connection:
        while connection.recv_into(buffer, 0, socket.MSG_WAITALL):
            connection.sendall(memoryview(buffer)[:nbytes])


@contextlib.contextmanager
def start_tcp_baseline(a: Array, b: Array) -> Iterator[Callable[[], object]]:
    """Yield a call that sends `a` and `b` to another process and receives `a.nbytes` bytes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("spawn").Process(
            target=_serve_tcp, args=(listener, a.nbytes)
        )
        process.start()
        with socket.create_connection(listener.getsockname()) as connection:

            def call() -> None:
                connection.sendall(a.data)
                connection.sendall(b.data)
                connection.recv_into(np.empty_like(a).data, 0, socket.MSG_WAITALL)

            yield call
        process.join()

"""Starts low-priority processes that call functions for this one, and exit when it disconnects.

A new interpreter takes a third of a second to import the compiler, and a worker must not fork once
it has threads or a CUDA context. So it forks a server first, which forks each process on request.
`multiprocessing`'s fork server starts as a new interpreter, and its processes outlive their parent.
"""

import contextlib
import importlib
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from opserve_core.errors import Error

# A process exits once it has waited this long for a call.
IDLE_TIMEOUT_SECONDS = 4
# On a busy core a process gets a quarter of the time. With much less, one owner's running kernels
# would starve another's compilation.
_NICENESS_INCREMENT = 5


class ForkServer:
    """Forks processes that have imported `module_names`. Create it before any thread starts."""

    def __init__(self, module_names: Sequence[str]) -> None:
        self._module_names = module_names
        self._socket, server_socket = socket.socketpair()
        with server_socket:
            pid = _fork_process(partial(_serve_forks, server_socket.fileno(), module_names))
        self._process: psutil.Process | subprocess.Popen[bytes] = psutil.Process(pid)

    def start_process(self) -> Connection:
        """Return the connection to a new process, without waiting for it to start.

        The process answers each function that it receives with its result or an `Error`. Closing
        the connection kills it, even during a call.
        """
        parent_socket, child_socket = socket.socketpair()
        with parent_socket, child_socket:
            try:
                socket.send_fds(self._socket, [b"\0"], [child_socket.fileno()])
            except ConnectionError:
                self._restart_server()
                socket.send_fds(self._socket, [b"\0"], [child_socket.fileno()])
            return Connection(parent_socket.detach())

    def _restart_server(self) -> None:
        """Replace a server that has died with a new interpreter, because forking is unsafe now."""
        self._process.wait()
        self._socket.close()
        self._socket, server_socket = socket.socketpair()
        with server_socket:
            descriptor = server_socket.fileno()
            command = [sys.executable, "-P", "-m", __name__, str(descriptor), *self._module_names]
            self._process = subprocess.Popen(command, pass_fds=[descriptor])


def _fork_process(main: Callable[[], None]) -> int:
    """Call `main` in a child process that then exits, and return its process id."""
    if pid := os.fork():
        return pid
    try:
        main()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _close_other_descriptors(descriptor: int) -> None:
    """Close all but `descriptor` and the standard streams, so that peers see the parent exit."""
    for other_descriptor in [int(path.name) for path in Path("/dev/fd").iterdir()]:
        if other_descriptor > 2 and other_descriptor != descriptor:
            with contextlib.suppress(OSError):  # One was the directory's own.
                os.close(other_descriptor)


def _serve_forks(descriptor: int, module_names: Sequence[str]) -> None:
    """Fork a process for each socket that arrives on the socket `descriptor`, until it closes."""
    _close_other_descriptors(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The operating system reaps the children.
    os.nice(_NICENESS_INCREMENT)
    for name in module_names:
        with contextlib.suppress(ImportError):  # The parent reports a missing package.
            importlib.import_module(name)
    with socket.socket(fileno=descriptor) as server_socket:
        while descriptors := socket.recv_fds(server_socket, 1, 1)[1]:
            with contextlib.suppress(OSError):  # The parent then finds the connection closed.
                _fork_process(partial(_serve_calls, descriptors[0]))
            os.close(descriptors[0])


def _serve_calls(descriptor: int) -> None:
    """Call each function that arrives on the socket `descriptor`, and send back its result."""
    _close_other_descriptors(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)
    with contextlib.suppress(OSError):  # If memory runs out, Linux kills this process first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    connection, calls = Connection(descriptor), queue.SimpleQueue[bytes]()
    threading.Thread(target=_receive_calls, args=(connection, calls), daemon=True).start()
    with contextlib.suppress(queue.Empty, ConnectionError):
        while True:
            connection.send(_call_function(calls.get(timeout=IDLE_TIMEOUT_SECONDS)))


def _receive_calls(connection: Connection, calls: queue.SimpleQueue[bytes]) -> None:
    """Move messages from `connection` to `calls`. When it closes, kill this process group."""
    try:
        while True:
            calls.put(connection.recv_bytes())
    finally:
        os.killpg(0, signal.SIGKILL)


def _call_function(pickled_function: bytes) -> object:
    """Return the result of `pickled_function`, or an `Error` that describes its exception."""
    try:
        return pickle.loads(pickled_function)()
    except Exception as error:
        traceback.print_exc()
        return Error("worker_failed", f"a kernel of this request did not compile: {error!r}")


if __name__ == "__main__":
    _serve_forks(int(sys.argv[1]), sys.argv[2:])

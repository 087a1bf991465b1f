"""Shares compile processes among owners, and kills a compilation that no caller waits for."""

import contextlib
import time
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from opserve_core.errors import Error
from opserve_kernels.runtime.fork_server import IDLE_TIMEOUT_SECONDS, ForkServer

# llvmlite leaks over 50 KiB for each module that it optimizes, and a new process costs about 10 ms.
MAX_COMPILATIONS_PER_PROCESS = 64
# The processes that owners share. With fewer, a long compilation delays its owner's short ones;
# with more, they take more memory and CPU time from running kernels.
SHARED_PROCESS_COUNT = 2


@dataclass
class _Process:
    """A compile process. `idle_since` is when its last compilation ended."""

    connection: Connection
    compilation_count: int = 0
    idle_since: float = 0


@dataclass(eq=False)
class _Compilation:
    """A call of `build_binary`. `owners` has an entry for each caller that waits for `result`."""

    build_binary: Callable[[], bytes]
    owners: list[Hashable] = field(default_factory=list)
    result: bytes | Error | None = None


class CompilePool:
    """Runs compilations in processes of `fork_server`, in order of arrival.

    A compilation is queued only while `SHARED_PROCESS_COUNT` processes are busy and each of its
    owners already has one. The pool has no thread: its callers poll it.
    """

    def __init__(self, fork_server: ForkServer) -> None:
        self._fork_server = fork_server
        self._compilations: dict[Hashable, _Compilation] = {}
        self._busy_processes: dict[_Compilation, _Process] = {}
        self._idle_processes: list[_Process] = []

    @contextlib.contextmanager
    def submit(
        self, key: Hashable, build_binary: Callable[[], bytes], owner: Hashable
    ) -> Generator[_Compilation]:
        """Run the picklable `build_binary` for `owner` during the `with` block.

        Callers with the same `key` share one compilation, which is killed when the last one leaves.
        """
        compilation = self._compilations.setdefault(key, _Compilation(build_binary))
        compilation.owners.append(owner)
        try:
            self._start_compilations()
            yield compilation
        finally:
            compilation.owners.remove(owner)
            if not compilation.owners:
                del self._compilations[key]
                if process := self._busy_processes.pop(compilation, None):
                    process.connection.close()
            self._start_compilations()

    def poll_binary(self, compilation: _Compilation) -> bytes | None:
        """Return the binary of `compilation`, or None if it has not ended. Raise if it failed."""
        process = self._busy_processes.get(compilation)
        if process and process.connection.poll():
            self._receive_result(compilation)
        if isinstance(compilation.result, Error):
            raise compilation.result
        return compilation.result

    def _start_compilations(self) -> None:
        """Start each queued compilation that is entitled to a process."""
        busy_processes = self._busy_processes
        served_owners = {owner for compilation in busy_processes for owner in compilation.owners}
        for compilation in self._compilations.values():
            is_queued = compilation.result is None and compilation not in busy_processes
            has_free_process = len(busy_processes) < SHARED_PROCESS_COUNT
            if is_queued and (has_free_process or not served_owners.issuperset(compilation.owners)):
                served_owners.update(compilation.owners)
                self._start_compilation(compilation)

    def _start_compilation(self, compilation: _Compilation) -> None:
        try:
            process = self._busy_processes[compilation] = self._acquire_process()
        except OSError as error:
            compilation.result = Error("worker_failed", f"no compile process could start: {error}")
            return
        with contextlib.suppress(OSError):  # The next poll reports a process that has died.
            process.connection.send(compilation.build_binary)

    def _acquire_process(self) -> _Process:
        """Return an idle process that is neither dead nor about to exit, or else a new one."""
        while self._idle_processes:
            process = self._idle_processes.pop()
            is_recent = time.monotonic() - process.idle_since < IDLE_TIMEOUT_SECONDS / 2
            if is_recent and not process.connection.poll():
                return process
            process.connection.close()
        return _Process(self._fork_server.start_process())

    def _receive_result(self, compilation: _Compilation) -> None:
        """Set the result of `compilation`, whose process has answered or died, and release that."""
        process = self._busy_processes.pop(compilation)
        try:
            compilation.result = process.connection.recv()
        except (EOFError, OSError):
            message = "the process that compiled this request's kernel crashed or ran out of memory"
            compilation.result = Error("worker_failed", message)
        process.compilation_count += 1
        process.idle_since = time.monotonic()
        has_failed = isinstance(compilation.result, Error)
        if has_failed or process.compilation_count == MAX_COMPILATIONS_PER_PROCESS:
            process.connection.close()
        else:
            self._idle_processes.append(process)

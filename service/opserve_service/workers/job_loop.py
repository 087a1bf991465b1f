"""The main loop of a worker process. Jobs run in time slices, so a long one blocks no other."""

import contextlib
import ctypes
import gc
import logging
import mmap
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opserve_core.errors import Error
from opserve_kernels.runtime.kernel_cache import KernelLoader
from opserve_kernels.schedule.program import Program
from opserve_service import logs
from opserve_service.workers.messages import (
    CancelJob,
    FreeBlocks,
    JobResult,
    LoadProgram,
    Message,
    MessageDecoder,
    RunJob,
    StartupFailed,
    UnloadProgram,
    WorkerReady,
    encode_message,
)
from opserve_service.workers.run_queue import RunQueue

# Results of jobs up to this short are sent together, which saves a system call and a wake-up each.
_MAX_BATCHED_JOB_SECONDS = 1e-4
# An idle worker spins this long for the next job, because a wake-up takes a third of a small call.
_SPIN_WAIT_SECONDS = 1e-3
# How often a job polls for its kernel, and how often a thread releases the GIL.
_POLL_INTERVAL_SECONDS = 5e-4
_RECEIVE_BYTES = 1 << 16


class WorkerBackend:
    """Runs programs on one device, inside a worker process."""

    device_info: WorkerReady
    loader: KernelLoader[Any, Any]

    def load_program(self, program: Program[Any]) -> Any:
        """Return the executable for `program` that `run_executable` takes."""
        raise NotImplementedError

    def run_executable(self, executable: Any, buffers: Any) -> Iterator[None]:
        """Run `executable` on `buffers`, as `RunJob` describes, yielding after each time slice."""
        raise NotImplementedError

    def free_blocks(self, keys: Sequence[int]) -> None:
        """Free the device memory that is stored under `keys`."""
        raise NotImplementedError

    def convert_error(self, error: Exception) -> Error:
        """Return the `Error` to report for a job that raised `error`; raise if it is fatal."""
        if isinstance(error, Error):
            return error
        logging.error("A job failed", exc_info=error)
        return Error("worker_failed", f"the worker failed: {error!r}")


@dataclass
class _Job:
    """A running job. Each step of `time_slices` runs it up to its next yield point."""

    time_slices: Iterator[None]
    owner: str | None
    compile_seconds: float = 0
    compute_seconds: float = 0
    # When the job began to wait for the compiler, if that is how its last time slice ended.
    waiting_since: float | None = None


class _JobLoop:
    """Receives messages on `connection`, and runs their jobs round-robin on `backend`."""

    def __init__(self, connection: socket.socket, backend: WorkerBackend) -> None:
        self._connection, self._backend = connection, backend
        self._executables: dict[int | None, Any] = {None: None}
        self._jobs: dict[int, _Job] = {}
        self._run_queue = RunQueue()
        self._send_buffer = bytearray()

    def run_until_closed(self) -> None:
        decoder = MessageDecoder()
        while True:
            flags = socket.MSG_DONTWAIT if self._jobs else 0
            try:
                if not (data := self._connection.recv(_RECEIVE_BYTES, flags)):
                    return
            except BlockingIOError:
                data = b""
            for message in decoder.feed(data):
                self._handle_message(message)
            for owner in self._run_queue.list_owners():
                self._flush_results()
                for job_id in self._run_queue.iterate_turn(owner):
                    self._run_time_slice(job_id)
            self._flush_results()
            if self._jobs and all(job.waiting_since for job in self._jobs.values()):
                select.select([self._connection], [], [], _POLL_INTERVAL_SECONDS)
            elif not self._jobs:
                self._spin_wait()

    def _spin_wait(self) -> None:
        """Return when a message arrives, or after `_SPIN_WAIT_SECONDS`."""
        deadline, sockets = time.perf_counter() + _SPIN_WAIT_SECONDS, [self._connection]
        while time.perf_counter() < deadline and not select.select(sockets, [], [], 0)[0]:
            os.sched_yield()

    def _handle_message(self, message: Message) -> None:
        match message:
            case RunJob(job_id, program_id, buffers, owner):
                executable = self._executables[program_id]
                self._jobs[job_id] = _Job(self._backend.run_executable(executable, buffers), owner)
                self._run_queue.add_job(owner, job_id)
            case LoadProgram(program_id, program):
                self._executables[program_id] = self._backend.load_program(program)
            case UnloadProgram(program_id):
                del self._executables[program_id]
            case FreeBlocks(keys):
                self._backend.free_blocks(keys)
            case CancelJob(job_id) if job_id in self._jobs:
                self._finish_job(job_id, None)

    def _run_time_slice(self, job_id: int) -> None:
        """Advance `job_id` by one time slice, and count the time as compilation or computation."""
        job, loader = self._jobs[job_id], self._backend.loader
        if job.compute_seconds > _MAX_BATCHED_JOB_SECONDS:
            self._flush_results()  # Finished jobs must not wait for another slice of a long one.
        loader.owner = job.owner
        initial_load_seconds, initial_wait_count = loader.blocking_seconds, loader.wait_count
        start = time.perf_counter()
        job.compile_seconds += start - (job.waiting_since or start)
        job_error = None
        try:
            is_done = next(job.time_slices, True)
        except Exception as error:
            is_done, job_error = True, self._backend.convert_error(error)
        is_waiting = loader.wait_count > initial_wait_count
        if is_waiting and job.waiting_since:
            job.waiting_since = start
            return
        load_seconds, end = loader.blocking_seconds - initial_load_seconds, time.perf_counter()
        job.compute_seconds += end - start - load_seconds
        job.compile_seconds += load_seconds
        job.waiting_since = end if is_waiting else None
        if is_done:
            self._finish_job(job_id, job_error)
        if job.compute_seconds + job.compile_seconds > _MAX_BATCHED_JOB_SECONDS:
            self._flush_results()

    def _finish_job(self, job_id: int, error: Error | None) -> None:
        job = self._jobs.pop(job_id)
        self._run_queue.remove_job(job.owner, job_id)
        result = JobResult(job_id, job.compile_seconds, job.compute_seconds, error)
        self._send_buffer += encode_message(result)

    def _flush_results(self) -> None:
        if self._send_buffer:
            self._connection.sendall(self._send_buffer)
            self._send_buffer.clear()


def run_worker_process(
    create_backend: Callable[[int, Path, int], WorkerBackend | StartupFailed],
) -> None:
    """Serve jobs until the parent process exits, with the arguments that `Supervisor` passes.

    `create_backend` receives the arena's address, the cache directory, and the thread count or
    GPU index.
    """
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.setswitchinterval(_POLL_INTERVAL_SECONDS)
    socket_descriptor, arena_descriptor, cache_dir, device_argument = sys.argv[1:]
    arena = mmap.mmap(int(arena_descriptor), 0)
    arena_address = ctypes.addressof(ctypes.c_char.from_buffer(arena))
    backend = create_backend(arena_address, Path(cache_dir), int(device_argument))
    with (
        logs.configure_logging("warning"),
        socket.socket(fileno=int(socket_descriptor)) as connection,
        contextlib.suppress(ConnectionError),
    ):
        if isinstance(backend, StartupFailed):
            connection.sendall(encode_message(backend))
            return
        connection.sendall(encode_message(backend.device_info))
        gc.freeze()
        _JobLoop(connection, backend).run_until_closed()


def _exit_with_parent() -> None:
    """Exit when the parent's end of standard input closes, even while a kernel is running."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)

"""Starts a worker process, sends it jobs, monitors it, and restarts it when it fails."""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import psutil

from opserve_core.errors import Error
from opserve_core.lru import LRUCache
from opserve_service.memory.arena import Arena
from opserve_service.settings import Settings
from opserve_service.workers.messages import (
    CancelJob,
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
from opserve_service.workers.serialization import SerializedProgram, get_program_cache_bytes

logger = logging.getLogger(__name__)

MAX_LOADED_PROGRAMS = 1024
# Ops are pure and inputs are never overwritten, so a job can be retried after a crash. After this
# many crashes, a job that ran alone fails; any other is retried in isolation, to find the cause.
MAX_CRASH_COUNT = 2
# The delay before another attempt to start a worker that failed to start.
_RESTART_DELAY_SECONDS = 1
# A worker is restarted if it does not stop a cancelled job in this time, or hangs for half of it.
_CANCEL_TIMEOUT_SECONDS = 1.6
_POLL_INTERVAL_SECONDS = 0.1


@dataclass
class _Job:
    """A job that has not finished.

    `retained_blocks` keeps its memory allocated while the worker may access it, even if the caller
    has been cancelled.
    """

    program: SerializedProgram | None
    buffers: object
    retained_blocks: object
    owner: str | None
    future: asyncio.Future[JobResult]
    crash_count: int = 0
    is_sent: bool = False


class Supervisor:
    """Keeps one process of the Python `module` running, and retries its jobs after a crash.

    `device_argument` is the process's last argument: a thread count or a GPU index. `generation`
    counts the processes that have exited.
    """

    def __init__(
        self,
        module: str,
        device_argument: int,
        settings: Settings,
        arena: Arena,
        cancel_timeout_seconds: float = _CANCEL_TIMEOUT_SECONDS,
    ) -> None:
        self._module, self._arguments = module, (settings.cache_dir, device_argument)
        self._arena, self._cancel_timeout_seconds = arena, cancel_timeout_seconds
        self.device_info = WorkerReady("")
        self.generation = 0
        self._job_id_counter = itertools.count()
        self._jobs: dict[int, _Job] = {}
        self._isolated_job_ids: list[int] = []
        # The cache holds a reference to each loaded program, so that its `id` is not reused.
        max_bytes = get_program_cache_bytes(settings)
        self._loaded_programs = LRUCache[int, SerializedProgram](
            MAX_LOADED_PROGRAMS,
            max_weight=max_bytes,
            get_weight=lambda program: min(program.nbytes, max_bytes),
            on_evict=lambda program_id, _: self.send_message(UnloadProgram(program_id)),
        )
        self._transport: asyncio.Transport | None = None
        self._send_buffer: list[bytes] = []
        self._first_start: asyncio.Future[None]
        self._prestarted_process: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def prestart_process(self) -> None:
        """Spawn the first process now, so that its imports overlap with those of this process."""
        self._prestarted_process = self._spawn_process()

    @property
    def is_ready(self) -> bool:
        return self._transport is not None

    @contextlib.asynccontextmanager
    async def run_in_background(self) -> AsyncIterator[None]:
        """Supervise the process during the `with` block. Raise `OSError` if it cannot start."""
        self._first_start = asyncio.get_running_loop().create_future()
        restart_task = asyncio.create_task(self._run_restart_loop())
        try:
            await self._first_start
            yield
        finally:
            restart_task.cancel()
            await asyncio.wait([restart_task])

    async def run_job(
        self,
        program: SerializedProgram | None,
        buffers: object,
        retained_blocks: object,
        owner: str | None,
    ) -> JobResult:
        """Run `program` on `buffers` for `owner`, as `RunJob` describes. Cancellation stops it.

        A reference to `retained_blocks` is held until the worker has finished with them.
        """
        job_id, future = next(self._job_id_counter), asyncio.get_running_loop().create_future()
        job = self._jobs[job_id] = _Job(program, buffers, retained_blocks, owner, future)
        if self._transport and not self._isolated_job_ids:
            self._submit_job(job_id, job)
        try:
            result = await job.future
        except asyncio.CancelledError:
            if job.is_sent:
                self.send_message(CancelJob(job_id))
                future.get_loop().call_later(
                    self._cancel_timeout_seconds, self._enforce_cancellation, job_id
                )
            elif job_id in self._jobs:
                self._finish_job(JobResult(job_id))
            raise
        if result.error:
            raise result.error
        return result

    def send_message(self, message: Message) -> None:
        """Send `message`, or discard it if no process is ready.

        While several jobs are active, the messages of one event loop iteration are sent together.
        """
        if not self._transport:
            return
        self._send_buffer.append(encode_message(message))
        if len(self._jobs) <= 1:
            self._flush_messages()
        elif len(self._send_buffer) == 1:
            asyncio.get_running_loop().call_soon(self._flush_messages)

    def _flush_messages(self) -> None:
        if self._send_buffer and self._transport and not self._transport.is_closing():
            self._transport.write(b"".join(self._send_buffer))
        self._send_buffer.clear()

    def _enforce_cancellation(self, job_id: int) -> None:
        """Restart the process if the cancelled job `job_id` is still running."""
        if job_id in self._jobs and self._transport:
            logger.warning("The worker did not stop a cancelled request")
            for job in self._jobs.values():
                if job.is_sent:
                    job.crash_count -= 1  # This restart must not count as a crash.
            self._transport.abort()

    def _submit_pending_jobs(self) -> None:
        """Submit all unsent jobs or, while there are isolated jobs, only the first of those."""
        if not self.is_ready:
            return
        for job_id in self._isolated_job_ids[:1] or self._jobs:
            if not self._jobs[job_id].is_sent:
                self._submit_job(job_id, self._jobs[job_id])

    def _submit_job(self, job_id: int, job: _Job) -> None:
        job.is_sent = True
        program_id = None if job.program is None else self._load_program(job.program)
        self.send_message(RunJob(job_id, program_id, job.buffers, job.owner))

    def _load_program(self, program: SerializedProgram) -> int:
        """Return the id of `program`, first sending it unless the process has loaded it."""
        program_id = id(program)
        if self._loaded_programs.get(program_id) is None:
            self.send_message(LoadProgram(program_id, program))
            self._loaded_programs.put(program_id, program)
        return program_id

    def _finish_job(self, result: JobResult) -> None:
        future = self._jobs.pop(result.job_id).future
        if not future.done():
            future.set_result(result)
        if result.job_id in self._isolated_job_ids:
            self._isolated_job_ids.remove(result.job_id)
            self._submit_pending_jobs()

    async def _run_restart_loop(self) -> None:
        """Run one process after another until cancelled, unless the first fails to start."""
        while True:
            try:
                await self._run_process()
            except OSError as error:
                if not self._first_start.done():
                    return self._first_start.set_exception(error)
                logger.error("The worker could not start: %s", error)
                await asyncio.sleep(_RESTART_DELAY_SECONDS)
            self._record_crash()

    def _record_crash(self) -> None:
        """Count a crash for each running job, and fail or isolate those at `MAX_CRASH_COUNT`."""
        for job_id in [job_id for job_id, job in self._jobs.items() if job.future.done()]:
            del self._jobs[job_id]
        sent_jobs = {job_id: job for job_id, job in self._jobs.items() if job.is_sent}
        for job_id, job in sent_jobs.items():
            job.is_sent, job.crash_count = False, job.crash_count + 1
            if job.crash_count >= MAX_CRASH_COUNT and len(sent_jobs) == 1:
                message = f"the worker died {job.crash_count} times while it ran this request"
                self._finish_job(JobResult(job_id, error=Error("worker_failed", message)))
        self._isolated_job_ids = [
            job_id for job_id, job in self._jobs.items() if job.crash_count >= MAX_CRASH_COUNT
        ]

    async def _run_process(self) -> None:
        """Run one process until it exits or hangs. Raise `OSError` if it never became ready."""
        process, parent_socket = self._prestarted_process or self._spawn_process()
        self._prestarted_process = None
        loop, protocol = asyncio.get_running_loop(), _WorkerProtocol(self._handle_message)
        with process, parent_socket:
            try:
                transport, _ = await loop.create_unix_connection(
                    lambda: protocol, sock=parent_socket
                )
                with contextlib.closing(transport):
                    await self._monitor_process(protocol, psutil.Process(process.pid))
            finally:
                was_ready, self._transport = self.is_ready, None
                self._loaded_programs.clear()
                self._send_buffer.clear()
                self.generation += 1
                process.kill()
                await asyncio.to_thread(process.wait)  # A GPU driver can delay the exit by seconds.
        if not was_ready:
            raise ChildProcessError(f"the worker exited with status {process.returncode}")
        logger.warning("The worker exited with status %s; restarting it", process.returncode)

    async def _monitor_process(self, protocol: "_WorkerProtocol", process: psutil.Process) -> None:
        """Return when `protocol` closes or `process` hangs.

        A process hangs if it is stopped, or has jobs but never wakes up. One that waits for a
        compile process wakes up to poll it. The timeout is counted in polls rather than seconds,
        because the whole machine may have been suspended.
        """
        idle_poll_count, previous_progress = 0, None
        while idle_poll_count * _POLL_INTERVAL_SECONDS < self._cancel_timeout_seconds / 2:
            if (await asyncio.wait([protocol.closed], timeout=_POLL_INTERVAL_SECONDS))[0]:
                return protocol.closed.result()
            with contextlib.suppress(psutil.Error):
                status = process.status()
                progress = protocol.read_count, process.cpu_times(), process.num_ctx_switches()
                is_blocked = self.is_ready and self._jobs and status == psutil.STATUS_SLEEPING
                is_stopped = status == psutil.STATUS_STOPPED
                is_idle = (is_blocked or is_stopped) and progress == previous_progress
                idle_poll_count = idle_poll_count + 1 if is_idle else 0
                previous_progress = progress
        return logger.warning("The worker is unresponsive")

    def _spawn_process(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        """Start a process, and return it with this process's end of its socket pair."""
        parent_socket, child_socket = socket.socketpair()
        descriptors = child_socket.fileno(), self._arena.descriptor
        arguments = *descriptors, *self._arguments
        with child_socket:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", self._module, *map(str, arguments)],
                stdin=subprocess.PIPE,  # It closes when this process exits, even in a crash.
                pass_fds=descriptors,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Only the API process gets Ctrl-C, and it drains first.
            )
        return process, parent_socket

    def _handle_message(self, protocol: "_WorkerProtocol", message: Message) -> None:
        if isinstance(message, JobResult):
            self._finish_job(message)
        elif isinstance(message, WorkerReady):
            self._transport, self.device_info = protocol.transport, message
            self._submit_pending_jobs()
            if not self._first_start.done():
                self._first_start.set_result(None)
        elif isinstance(message, StartupFailed):
            protocol.closed.set_exception(ChildProcessError(message.reason))


class _WorkerProtocol(asyncio.Protocol):
    """Passes each message from a worker process to `handle_message`, until `closed` is done."""

    transport: asyncio.Transport

    def __init__(self, handle_message: Callable[["_WorkerProtocol", Message], None]) -> None:
        self._handle_message, self._decoder = handle_message, MessageDecoder()
        self.read_count = 0
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.read_count += 1
        for message in self._decoder.feed(data):
            if not self.closed.done():
                self._handle_message(self, message)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

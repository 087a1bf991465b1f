"""A work-stealing thread pool, whose threads claim chunks in compiled code, without the GIL."""

import contextlib
import ctypes
import itertools
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from opserve_core.dtypes import DType
from opserve_kernels.cost_model import CPU
from opserve_kernels.cpu.builder import I64, FunctionBuilder, Pointer, Value, Variable
from opserve_kernels.cpu.jit import JitCompiler, LoadedFunction
from opserve_kernels.cpu.target import Target
from opserve_kernels.cpu.task import KernelTask

# The words of one task in the task table. Chunk indices continue from one task to the next.
_TASK_FIELDS = _FUNCTION, _ARGUMENT_TABLE, _START_CHUNK, _STOP_CHUNK, _FLAG_INDEX = range(5)
# Each counter has a cache line of its own, which avoids false sharing.
_CACHE_LINE_WORDS = 8
# Calls of `sched_yield`, about 1 to 2 ms in total, for which a worker spin-waits after a job before
# it sleeps. That costs idle CPU time, but waking takes as long as a kernel on a million elements.
_SPIN_COUNT = 2000
# A batch with fewer time slices than this stores them in a list, which is faster to run again.
_MAX_PRECOMPUTED_SLICES = 64

WordArray = ctypes.Array[ctypes.c_uint64]


@dataclass(frozen=True)
class TaskBatch:
    """Loaded tasks that run in order. Each starts after all earlier chunks have finished.

    `time_slices` holds the ranges of chunks between yield points. `keep_alive` references the
    objects whose addresses are in `task_table`.
    """

    task_table: WordArray
    time_slices: Iterable[tuple[int, int]]
    thread_count: int
    keep_alive: object

    @classmethod
    def from_calls(
        cls, tasks: Sequence[KernelTask], functions: Sequence[LoadedFunction]
    ) -> "TaskBatch":
        """Return the batch that runs each of `tasks` with the matching entry of `functions`."""
        stops = list(itertools.accumulate(task.chunk_count for task in tasks))
        words: list[int] = []
        for task, function, stop in zip(tasks, functions, stops, strict=True):
            words += function.address, task.argument_table.ctypes.data
            words += stop - task.chunk_count, stop, task.flag_index
        thread_count = max(task.thread_count for task in tasks)
        time_slices: Iterable[tuple[int, int]] = _LazyTimeSlices(tasks, stops[-1])
        first_slices = list(itertools.islice(time_slices, _MAX_PRECOMPUTED_SLICES))
        if len(first_slices) < _MAX_PRECOMPUTED_SLICES:
            time_slices = first_slices
        return cls(make_word_array(words), time_slices, thread_count, (tasks, functions))


@dataclass(frozen=True)
class _LazyTimeSlices:
    """Computes time slices on demand. Listing those of an hour-long job would stall the process."""

    tasks: Sequence[KernelTask]
    chunk_count: int

    def __iter__(self) -> Iterator[tuple[int, int]]:
        yield_points = _iterate_yield_points(self.tasks)
        return itertools.pairwise(itertools.chain([0], yield_points, [self.chunk_count]))


def _iterate_yield_points(tasks: Sequence[KernelTask]) -> Iterator[int]:
    """Yield the index of the first chunk of each time slice of `tasks`, except the first slice."""
    task_start, budget = 0, CPU.time_slice_cost
    for task in tasks:
        chunk_cost, assigned = max(task.chunk_cost, 1), 0
        while assigned < task.chunk_count:
            if budget < chunk_cost and (task_start or assigned):
                yield task_start + assigned
                budget = CPU.time_slice_cost
            chunks_per_thread = max(budget // chunk_cost, 1)
            count = min(chunks_per_thread * task.thread_count, task.chunk_count - assigned)
            assigned += count
            budget -= -(-count // task.thread_count) * chunk_cost
        task_start += task.chunk_count


def make_word_array(values: Sequence[int]) -> WordArray:
    """Return `values` as a C array of 64-bit words."""
    return (ctypes.c_uint64 * len(values))(*values)


class ThreadPool:
    """Runs jobs on `thread_count` threads: the calling thread, which has index 0, and workers."""

    def __init__(self, compiler: JitCompiler, thread_count: int) -> None:
        self.thread_count = thread_count
        self._driver = compiler.load(_generate_driver_source(compiler.target))
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5, *[ctypes.c_int64] * 5)
        self._run_driver = signature(self._driver.address)
        self._latest_job_id, self._job_ids = make_word_array([0]), itertools.count(1)
        self._job_queues = [
            queue.SimpleQueue[Callable[[int], None]]() for _ in range(1, thread_count)
        ]
        worker_threads = [
            threading.Thread(target=self._run_worker, args=(index, job_queue), daemon=True)
            for index, job_queue in enumerate(self._job_queues, 1)
        ]
        for thread in worker_threads:
            thread.start()
        self._update_affinity = (
            _AffinityManager(worker_threads).exclude_current_cpu
            if _AffinityManager.is_supported()
            else lambda: None
        )

    def run_chunks(
        self, batch: TaskBatch, base_addresses: WordArray, flags: WordArray, start: int, stop: int
    ) -> None:
        """Run the chunks of `batch` from `start` to `stop`, and wait for them to finish.

        Kernels find their buffers through `base_addresses`, and report NaNs in `flags`. A worker
        that wakes after this returns finds no chunk to claim, and accesses no buffer.
        """
        thread_count = batch.thread_count
        counters = (ctypes.c_uint64 * (_CACHE_LINE_WORDS * (1 + thread_count)))(start)
        job_id = 0
        if thread_count > 1:
            job_id = next(self._job_ids)
            self._update_affinity()
        pointers = batch.task_table, base_addresses, flags, counters, self._latest_job_id
        job = partial(self._run_driver, *pointers, job_id, start, stop, thread_count)
        for job_queue in self._job_queues[: thread_count - 1]:
            job_queue.put(job)
        job(0)

    def run_parallel(self, functions: Sequence[Callable[[], object]]) -> None:
        """Call each of `functions` on its own thread, wait for all, and raise the first error.

        The functions should release the GIL. There must be at most `thread_count` of them.
        """
        outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

        def run_function(thread_index: int) -> None:
            try:
                functions[thread_index]()
                outcomes.put(None)
            except Exception as error:
                outcomes.put(error)

        for job_queue in self._job_queues[: len(functions) - 1]:
            job_queue.put(run_function)
        self._latest_job_id[0] = next(self._job_ids)
        run_function(0)
        if errors := [error for _ in functions if (error := outcomes.get())]:
            raise errors[0]

    @staticmethod
    def _run_worker(
        thread_index: int, job_queue: "queue.SimpleQueue[Callable[[int], None]]"
    ) -> None:
        while True:
            job_queue.get()(thread_index)


class _AffinityManager:
    """Keeps `worker_threads` off the calling thread's CPU.

    Linux often wakes the calling thread on a CPU where a worker is spin-waiting, and takes half a
    millisecond to migrate one of them.
    """

    def __init__(self, worker_threads: Sequence[threading.Thread]) -> None:
        self._worker_threads = worker_threads
        self._allowed_cpus, self._excluded_cpu = os.sched_getaffinity(0), -1
        self._get_current_cpu = ctypes.PyDLL(None).sched_getcpu

    @staticmethod
    def is_supported() -> bool:
        return hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1

    def exclude_current_cpu(self) -> None:
        if (cpu := self._get_current_cpu()) != self._excluded_cpu:
            self._excluded_cpu = cpu
            with contextlib.suppress(OSError):  # the container's CPU set has changed
                for thread in self._worker_threads:
                    os.sched_setaffinity(thread.native_id or 0, self._allowed_cpus - {cpu})


def _generate_driver_source(target: Target) -> str:
    """Return the LLVM IR, for `target`, of the function that every thread runs for a job.

    Each task's chunks are divided into one shard for each thread. A thread runs its own shard, then
    steals from the others. It always starts with the same shard, whose data is in its cache.

    The first counter is the number of finished chunks, which is the barrier between tasks. Each
    further counter is the next unclaimed chunk of one shard. Thread 0 publishes the job's id, which
    ends the spin-wait of the workers that are still in an earlier job.
    """
    builder = FunctionBuilder(target)
    pointer_names = "%tasks", "%bases", "%flags", "%counters", "%latest_job_id"
    task_table, _, flags, counters, latest_job_id = (
        Pointer(builder, name, I64) for name in pointer_names
    )
    integer_names = "%job_id", "%start", "%stop", "%threads", "%thread"
    integers = [Value(builder, name, I64) for name in integer_names]
    job_id, start, stop, thread_count, thread_index = integers
    finished_count = counters

    def load_atomic(counter: Pointer) -> Value:
        return builder.emit_value(f"load atomic i64, ptr {counter.name} acquire, align 8", I64)

    def increment_atomic(counter: Pointer) -> None:
        builder.emit_assignment(f"atomicrmw add ptr {counter.name}, i64 1 acq_rel")

    def compare_and_swap(counter: Pointer, expected: Value, new: Value) -> Value:
        instruction = f"cmpxchg ptr {counter.name}, {expected}, {new} acq_rel acquire"
        result = builder.emit_assignment(instruction)
        return builder.emit_value(f"extractvalue {{i64, i1}} {result}, 1", DType.BOOL)

    def run_shard(task: Pointer, counter: Pointer, shard_start: Value, shard_stop: Value) -> None:
        observed = Variable(load_atomic(counter))
        with builder.emit_while(lambda: observed.get().max(shard_start) < shard_stop):
            chunk = observed.get().max(shard_start)
            with builder.emit_if(compare_and_swap(counter, observed.get(), chunk + 1)):
                function = builder.emit_pointer(task[_FUNCTION], I64).name
                table = builder.emit_pointer(task[_ARGUMENT_TABLE], I64).name
                args = f"ptr {table}, ptr %bases, {chunk - task[_START_CHUNK]}, {thread_index}"
                with builder.emit_if(builder.emit_value(f"call i1 {function}({args})", DType.BOOL)):
                    increment_atomic(flags + task[_FLAG_INDEX])
                # This locked instruction is also the fence for the chunk's non-temporal stores.
                increment_atomic(finished_count)
            observed.set(load_atomic(counter))

    with builder.emit_if(thread_index.equals(0) & (job_id > 0)):
        builder.emit_statement(f"store atomic {job_id}, ptr {latest_job_id.name} release, align 8")

    task_offset, next_chunk = Variable(builder.constant(0)), Variable(start)
    with builder.emit_while(lambda: next_chunk.get() < stop):
        with builder.emit_while(
            lambda: task_table[task_offset.get() + _STOP_CHUNK] <= next_chunk.get()
        ):
            task_offset.set(task_offset.get() + len(_TASK_FIELDS))
        task, task_start = task_table + task_offset.get(), next_chunk.get()
        task_stop = task[_STOP_CHUNK].min(stop)
        with builder.emit_for(thread_index, thread_index + thread_count) as iteration:
            shard = iteration % thread_count
            shard_bounds = (
                task_stop - (task_stop - task_start) * (thread_count - index) // thread_count
                for index in (shard, shard + 1)
            )
            run_shard(task, counters + (shard + 1) * _CACHE_LINE_WORDS, *shard_bounds)
        with builder.emit_while(lambda: load_atomic(finished_count) < task_stop):
            builder.emit_assignment("call i32 @sched_yield()")
        next_chunk.set(task_stop)

    spins = Variable(thread_index.min(1) * _SPIN_COUNT)  # thread 0 returns at once
    with builder.emit_while(lambda: (spins.get() > 0) & (load_atomic(latest_job_id) <= job_id)):
        builder.emit_assignment("call i32 @sched_yield()")
        spins.set(spins.get() - 1)
    builder.emit_statement("ret void")
    parameters = ", ".join([*(f"ptr {name}" for name in pointer_names), *map(str, integers)])
    return "declare i32 @sched_yield()\n" + builder.format_function(f"void @run({parameters})")

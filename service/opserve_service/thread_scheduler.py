"""Runs CPU-bound Python on threads, fairly among owners and apart from the threads that do I/O.

Every runnable thread delays the event loop each time that it needs the GIL, so few run at once. A
task belongs to a group: its owner's tasks of one `Workload`. It starts in one of the group's slots.
If it calls `yield_time_slice` after its first time slice, it frees that slot and joins the run
queue, of which one task runs at a time: round-robin among the groups, and then within each.
"""

import asyncio
import contextvars
import enum
import gc
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol

# A longer slice saves thread switches, and delays an owner's new task behind its earlier ones.
_TIME_SLICE_SECONDS = 0.01
# Also the interval at which each blocked thread checks for an overrun.
_MAX_OVERRUN_SECONDS = 0.25
# A full garbage collection holds the GIL while it traverses every node of the graphs in progress,
# so it is this many times rarer while the run queue has tasks.
_FULL_COLLECTION_FACTOR = 1000


class Workload(enum.Enum):
    """A kind of task, which never waits for the slots of another kind."""

    PLANNING = enum.auto()
    CONVERSION = enum.auto()  # Parsing and serialization.


type _Group = tuple[str, Workload]

# A conversion may never yield, so a second slot keeps a long one from blocking the others.
_SLOT_COUNTS = {Workload.PLANNING: 1, Workload.CONVERSION: 2}


class ThreadRunner(Protocol):
    """`ThreadScheduler.run_task`, bound to one owner and one workload."""

    def __call__[T](self, function: Callable[[], T], /) -> Awaitable[T]: ...


@dataclass(eq=False)
class _Task:
    """One call on a thread. `release_slot` frees its slot, from any thread."""

    group: _Group
    run_queue: "_RunQueue"
    release_slot: Callable[[], object]
    slice_end_time: float = 0
    is_queued: bool = False
    is_canceled: bool = False
    resume_event: threading.Event = field(default_factory=threading.Event)


class _RunQueue:
    """The long tasks, of which one runs while the others' threads are blocked.

    A task that overruns its slice continues beside the queue, and delays only its group's tasks.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: _Task | None = None
        self._overrunning: dict[_Group, _Task] = {}
        self._waiting: dict[_Group, deque[_Task]] = {}  # In the order in which the groups run next.
        self._idle_gc_thresholds = gc.get_threshold()

    def wait_for_slice(self, task: _Task) -> None:
        """End the time slice of `task`, if it has one, and block until its next one."""
        with self._lock:
            if self._is_empty():
                self._idle_gc_thresholds = young, middle, full = gc.get_threshold()
                gc.set_threshold(young, middle, full * _FULL_COLLECTION_FACTOR)
            task.resume_event.clear()
            self._waiting.setdefault(task.group, deque()).append(task)
            self._end_slice(task)
        while not task.resume_event.wait(_MAX_OVERRUN_SECONDS):
            with self._lock:
                running = self._running
                if running and time.monotonic() > running.slice_end_time + _MAX_OVERRUN_SECONDS:
                    self._overrunning[running.group] = running
                    self._resume_next_task()

    def remove_task(self, task: _Task) -> None:
        """End the last time slice of `task`, which has finished."""
        with self._lock:
            self._end_slice(task)
            if self._is_empty():
                gc.set_threshold(*self._idle_gc_thresholds)

    def prioritize_task(self, task: _Task) -> None:
        """Make `task` the next one of its group, if it is waiting."""
        with self._lock:
            if task in (tasks := self._waiting.get(task.group, deque())):
                tasks.remove(task)
                tasks.appendleft(task)

    def _is_empty(self) -> bool:
        return not (self._running or self._overrunning or self._waiting)

    def _end_slice(self, task: _Task) -> None:
        if self._overrunning.get(task.group) is task:
            del self._overrunning[task.group]
        if self._running is task and task.group in self._waiting:
            self._waiting[task.group] = self._waiting.pop(task.group)
        if self._running in (None, task):
            self._resume_next_task()

    def _resume_next_task(self) -> None:
        self._running = None
        for group, tasks in self._waiting.items():
            if group not in self._overrunning:
                self._running = task = tasks.popleft()
                if not tasks:
                    del self._waiting[group]
                task.slice_end_time = time.monotonic() + _TIME_SLICE_SECONDS
                task.resume_event.set()
                return


_current_task = contextvars.ContextVar[_Task | None]("current_task", default=None)


class ThreadScheduler:
    """Runs functions on threads, so that no owner's tasks delay the start of another's."""

    def __init__(self) -> None:
        # The slots limit the running threads, and admission control limits the blocked ones.
        self._executor = ThreadPoolExecutor(sys.maxsize, "opserve-task")
        self._slots: dict[_Group, asyncio.Semaphore] = {}
        self._run_queue = _RunQueue()

    async def run_task[T](self, owner: str, workload: Workload, function: Callable[[], T]) -> T:
        """Return the result of `function`, which runs on a thread as a `workload` of `owner`.

        Cancellation returns at once, and stops `function` at its next `yield_time_slice`.
        """
        if (group := (owner, workload)) not in self._slots:
            self._slots[group] = asyncio.Semaphore(_SLOT_COUNTS[workload])
        loop, slots = asyncio.get_running_loop(), self._slots[group]
        task = _Task(group, self._run_queue, lambda: loop.call_soon_threadsafe(slots.release))
        await slots.acquire()
        future = self._executor.submit(
            contextvars.copy_context().run, _run_on_thread, task, function
        )
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            task.is_canceled = True
            self._run_queue.prioritize_task(task)
            if future.cancel():
                slots.release()
            raise
        finally:
            del future  # Its exception's traceback refers to this frame, which would be a cycle.


def _run_on_thread[T](task: _Task, function: Callable[[], T]) -> T:
    _current_task.set(task)
    task.slice_end_time = time.monotonic() + _TIME_SLICE_SECONDS
    try:
        return function()
    finally:
        if task.is_queued:
            task.run_queue.remove_task(task)
        else:
            task.release_slot()


def yield_time_slice(*, is_cancelable: bool = True) -> None:
    """Let other tasks run if the time slice of this thread's task has ended. Otherwise do nothing.

    With `is_cancelable`, raise `CancelledError` if the task has been canceled.
    """
    if (task := _current_task.get()) is None:
        return
    if time.monotonic() > task.slice_end_time:
        if not task.is_queued:
            task.is_queued = True
            task.release_slot()
        task.run_queue.wait_for_slice(task)
    if is_cancelable and task.is_canceled:
        raise asyncio.CancelledError

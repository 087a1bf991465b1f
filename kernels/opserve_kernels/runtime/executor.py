"""Runs a program on either back end: sequences, conditionals, loops and row tiles.

A run is a generator. At each yield point its caller may run another program or abandon this one.
`K` is a back end's kernel task, and `F` its frame.
"""

import abc
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol

from opserve_kernels.schedule.extern_calls import ExternTask
from opserve_kernels.schedule.memory_planning import BufferLocation
from opserve_kernels.schedule.program import IfTask, Program, RowTileTask, Task, WhileTask


class Frame(Protocol):
    """The state of one run of a program: its base addresses and its NaN flags."""

    addresses: Sequence[int]

    def read_flag(self, index: int) -> bool:
        """Return whether a task launched so far has set the NaN flag at `index`."""

    def clear_flags(self, indices: range) -> None:
        """Reset the NaN flags at `indices`."""

    def read_bool(self, address: int) -> bool:
        """Return the bool at `address`, once the tasks launched so far have finished."""

    def synchronize(self) -> None:
        """Wait until the tasks launched so far have finished."""


# Runs loaded tasks on a frame, and produces their yield points.
type Runner[F] = Callable[[F], Iterable[None]]


class Runtime[K, F: Frame](abc.ABC):
    """Loads and launches the tasks of one device."""

    @abc.abstractmethod
    def create_frame(self, addresses: Sequence[int], flag_count: int) -> F:
        """Return the frame of a run on the base `addresses`, with `flag_count` cleared flags."""

    @abc.abstractmethod
    def load_kernels(self, tasks: Sequence[K]) -> Generator[None, None, Runner[F]]:
        """Return the runner of the consecutive kernel `tasks`, yielding while they compile."""

    @abc.abstractmethod
    def load_extern(self, task: ExternTask) -> Runner[F]:
        """Return the runner of the library call `task`."""

    def load_row_tiles(self, task: RowTileTask[K]) -> Runner[F] | None:
        """Return a runner of all tiles of `task`, or None if the executor is to iterate them."""
        return None


class Executable[K, F: Frame]:
    """`program`, ready to run on `runtime`. A region's kernels are compiled when it first runs."""

    def __init__(self, runtime: Runtime[K, F], program: Program[K]) -> None:
        self.program, self._runtime = program, runtime
        self._region = _LazyRegion(runtime, program.tasks)

    def run(self, addresses: Sequence[int]) -> Iterator[None]:
        """Run on the base `addresses`, yielding after each time slice. Runs may be interleaved."""
        frame = self._runtime.create_frame(addresses, self.program.flag_count)
        yield from self._region.run(frame)
        frame.synchronize()


class _LazyRegion[K, F: Frame]:
    """A sequence of tasks that is loaded when it first runs, without the regions nested in it."""

    def __init__(self, runtime: Runtime[K, F], tasks: Sequence[Task[K]]) -> None:
        self._runtime, self._tasks = runtime, tasks
        self._runners: list[Runner[F]] | None = None

    def run(self, frame: F) -> Iterator[None]:
        if self._runners is None:
            self._runners = yield from self._load_tasks()
        for runner in self._runners:
            yield from runner(frame)

    def _load_tasks(self) -> Generator[None, None, list[Runner[F]]]:
        runtime, runners = self._runtime, list[Runner[F]]()
        for _, group in itertools.groupby(self._tasks, type):
            kernel_tasks: list[K] = []
            for task in group:
                if isinstance(task, ExternTask):
                    runners.append(runtime.load_extern(task))
                elif isinstance(task, IfTask):
                    runners.append(_load_if(runtime, task))
                elif isinstance(task, WhileTask):
                    runners.append(partial(_run_while, task, _LazyRegion(runtime, task.body)))
                elif isinstance(task, RowTileTask):
                    runners.append(
                        runtime.load_row_tiles(task)
                        or partial(_run_row_tiles, task, Executable(runtime, task.program))
                    )
                else:
                    kernel_tasks.append(task)
            if kernel_tasks:
                runners.append((yield from runtime.load_kernels(kernel_tasks)))
        return runners


def _load_if[K, F: Frame](runtime: Runtime[K, F], task: IfTask[K]) -> Runner[F]:
    predicate, then_region = task.predicate, _LazyRegion(runtime, task.then_tasks)
    else_region = _LazyRegion(runtime, task.else_tasks) if task.else_tasks else None

    def run_if(frame: F) -> Iterable[None]:
        # Not a generator, so that a skipped fallback costs only the test of its flag.
        if isinstance(predicate, int):
            is_taken = frame.read_flag(predicate)
        else:
            is_taken = _read_predicate(frame, predicate)
        if is_taken:
            return then_region.run(frame)
        return else_region.run(frame) if else_region else ()

    return run_if


def _run_while[K, F: Frame](
    task: WhileTask[K], body: _LazyRegion[K, F], frame: F
) -> Iterator[None]:
    """Yield after each iteration, so that an endless loop of small kernels can be canceled."""
    while _read_predicate(frame, task.predicate):
        if task.flag_indices:
            frame.clear_flags(task.flag_indices)
        yield from body.run(frame)
        yield


def _run_row_tiles[K, F: Frame](
    task: RowTileTask[K], tile: Executable[K, F], frame: F
) -> Iterator[None]:
    for addresses in task.iterate_tile_addresses(frame.addresses):
        yield from tile.run(addresses)
        yield


def _read_predicate(frame: Frame, predicate: BufferLocation) -> bool:
    return frame.read_bool(frame.addresses[predicate.base_index] + predicate.byte_offset)

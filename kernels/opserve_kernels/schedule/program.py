"""Builds a program: the steps of a plan as a back end's tasks, with every buffer located.

`K` is a back end's kernel task throughout.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from opserve_core.ir.budget import consume_budget, iterate_with_budget
from opserve_kernels.allocator import align_size
from opserve_kernels.cost_model import DeviceModel
from opserve_kernels.loop_ir.loops import Buffer, Loop
from opserve_kernels.loop_ir.plan import (
    ExternCall,
    If,
    NanFlag,
    Plan,
    Region,
    Step,
    While,
    get_nan_flag,
    iterate_operations,
)
from opserve_kernels.schedule.compile_cost import check_compile_cost
from opserve_kernels.schedule.extern_calls import ExternTask, make_extern_task
from opserve_kernels.schedule.memory_planning import (
    BufferLocation,
    BufferLocator,
    BufferUse,
    RepeatedUses,
    plan_memory,
)
from opserve_kernels.schedule.row_tiling import RowTiler, RowTiles, TileView

# The flag index of a kernel that reports no NaN. The flags that are tested follow it.
NO_FLAG = 0
# Estimates for the planning budget: a task, and each word of its arguments.
_TASK_BYTES, _ARGUMENT_BYTES = 2048, 64


@dataclass(frozen=True)
class IfTask[K]:
    """Runs `then_tasks` or `else_tasks`. `predicate` is a NaN flag's index or a bool's location."""

    predicate: int | BufferLocation
    then_tasks: tuple["Task[K]", ...]
    else_tasks: tuple["Task[K]", ...]


@dataclass(frozen=True)
class WhileTask[K]:
    """Runs `body` while the bool at `predicate` is true, clearing `flag_indices` each time."""

    predicate: BufferLocation
    body: tuple["Task[K]", ...]
    flag_indices: range


@dataclass(frozen=True)
class RowTileTask[K]:
    """Runs `program` once for each of `tile_count` row tiles.

    `views` has one (base index, byte offset, bytes per tile) for each base address of `program`.
    The last is its workspace, which advances per thread instead if `is_cache_resident`.
    """

    program: "Program[K]"
    views: tuple[tuple[int, int, int], ...]
    tile_count: int
    is_cache_resident: bool

    def iterate_tile_addresses(self, addresses: Sequence[int]) -> Iterator[list[int]]:
        """Yield the base addresses of each tile, given the enclosing program's `addresses`."""
        for tile in range(self.tile_count):
            yield [addresses[base] + offset + tile * step for base, offset, step in self.views]


type Task[K] = K | ExternTask | RowTileTask[K] | IfTask[K] | WhileTask[K]


@dataclass(frozen=True)
class Program[K]:
    """Runs `tasks` on these base addresses: each input's, each output's, and the workspace's."""

    tasks: tuple[Task[K], ...]
    flag_count: int
    workspace_bytes: int


def iterate_tasks[K](tasks: Iterable[Task[K]]) -> Iterator[Task[K]]:
    """Yield `tasks` in order, each followed by the tasks that are nested in it."""
    for task in tasks:
        yield task
        nested_tasks: Iterable[Task[K]] = ()
        if isinstance(task, IfTask):
            nested_tasks = task.then_tasks + task.else_tasks
        elif isinstance(task, WhileTask):
            nested_tasks = task.body
        elif isinstance(task, RowTileTask):
            nested_tasks = task.program.tasks
        yield from iterate_tasks(nested_tasks)


class KernelLaunch(Protocol):
    """A kernel that a scheduler has chosen, with the loop that it runs."""

    @property
    def loop(self) -> Loop: ...


@dataclass(frozen=True)
class Backend[L: KernelLaunch, K]:
    """How a back end turns loops into tasks.

    `schedulers` maps a class of combiner (`NoneType` for an elementwise loop) to the function that
    returns the launches of such a loop. `make_kernel_task` takes a launch, a locator, and the index
    of the flag to set on a NaN. `thread_count` threads may each run a cache-resident row tile.
    """

    device: DeviceModel
    schedulers: Mapping[type, Callable[[Loop], Sequence[L | ExternCall]]]
    make_kernel_task: Callable[[L, BufferLocator, int], K]
    thread_count: int = 1

    def schedule_loop(self, loop: Loop) -> Sequence[L | ExternCall]:
        """Return the launches and extern calls that run `loop`, in order."""
        for combiner_class, schedule in self.schedulers.items():
            if isinstance(loop.body.combiner, combiner_class):
                return schedule(loop)
        raise NotImplementedError(f"no scheduler for the combiner {loop.body.combiner}")


def assemble_program[L: KernelLaunch, K](plan: Plan, backend: Backend[L, K]) -> Program[K]:
    """Return the program that runs `plan` on `backend`: row-tiled, scheduled and memory-planned."""
    check_compile_cost(plan)
    assembler = _Assembler(backend, RowTiler(plan, backend.device))
    return assembler.link_program(plan.inputs + plan.outputs, assembler.schedule_region(plan.steps))


@dataclass(frozen=True)
class _UnlinkedTask[K]:
    """A task that `link` creates once its buffers have locations. `loop` is a kernel's loop."""

    uses: Sequence[BufferUse]
    link: Callable[[BufferLocator], Task[K]]
    loop: Loop | None = None


class _Assembler[L: KernelLaunch, K]:
    """Assembles one program, or the program of a row tile, and numbers its NaN flags."""

    def __init__(self, backend: Backend[L, K], tiler: RowTiler) -> None:
        self._backend, self._tiler = backend, tiler
        self._flag_indices: dict[NanFlag, int] = {}
        self._flag_count = NO_FLAG + 1

    def link_program(
        self, external_buffers: Sequence[Buffer], tasks: Sequence[_UnlinkedTask[K]]
    ) -> Program[K]:
        """Return the program of `tasks`, whose first base addresses are `external_buffers`."""
        locations, workspace_bytes = plan_memory(external_buffers, _collect_uses(tasks))
        return Program(_link_tasks(tasks, locations.__getitem__), self._flag_count, workspace_bytes)

    def schedule_region(self, steps: Region) -> list[_UnlinkedTask[K]]:
        """Return the tasks that run `steps`, in row tiles where that helps."""
        return self._schedule_steps(self._tiler.tile_region(steps))

    def _schedule_steps(self, steps: Iterable[Step | RowTiles]) -> list[_UnlinkedTask[K]]:
        tasks: list[_UnlinkedTask[K]] = []
        for step in steps:
            match step:
                case Loop():
                    tasks += self._schedule_loop(step)
                case ExternCall():
                    tasks.append(self._schedule_extern_call(step))
                case If():
                    tasks.append(self._schedule_if(step))
                case While():
                    tasks.append(self._schedule_while(step))
                case RowTiles():
                    tasks += self._schedule_row_tiles(step)
        return tasks

    def _schedule_loop(self, loop: Loop) -> Iterator[_UnlinkedTask[K]]:
        flag_index = NO_FLAG
        if flag := get_nan_flag(loop):
            self._flag_indices[flag] = flag_index = self._flag_count
            self._flag_count += 1
        for launch in self._backend.schedule_loop(loop):
            if isinstance(launch, ExternCall):
                yield self._schedule_extern_call(launch)
            else:
                yield self._schedule_launch(launch, flag_index)

    def _schedule_launch(self, launch: L, flag_index: int) -> _UnlinkedTask[K]:
        loop, make_task = launch.loop, self._backend.make_kernel_task
        consume_budget(_TASK_BYTES + _ARGUMENT_BYTES * len(loop.accesses) * (len(loop.axes) + 2))
        flag_index = flag_index if loop.body.reports_nan else NO_FLAG
        return _UnlinkedTask(
            [loop.buffers], lambda locate: make_task(launch, locate, flag_index), loop
        )

    def _schedule_extern_call(self, call: ExternCall) -> _UnlinkedTask[K]:
        consume_budget(_TASK_BYTES)
        return _UnlinkedTask([call.buffers], partial(make_extern_task, call))

    def _schedule_if(self, step: If) -> _UnlinkedTask[K]:
        predicate: int | Buffer
        if isinstance(step.predicate, NanFlag):
            # A fallback is row-tiled only together with the loop that reports its flag.
            predicate = self._flag_indices[step.predicate]
            then_tasks = self._schedule_steps(step.then_steps)
        else:
            predicate, then_tasks = step.predicate, self.schedule_region(step.then_steps)
        else_tasks = self.schedule_region(step.else_steps)

        def link(locate: BufferLocator) -> IfTask[K]:
            return IfTask(
                locate(predicate) if isinstance(predicate, Buffer) else predicate,
                _link_tasks(then_tasks, locate),
                _link_tasks(else_tasks, locate),
            )

        predicate_use = [predicate] if isinstance(predicate, Buffer) else []
        return _UnlinkedTask([predicate_use, *_collect_uses(then_tasks + else_tasks)], link)

    def _schedule_while(self, step: While) -> _UnlinkedTask[K]:
        first_flag_index = self._flag_count
        body = self.schedule_region(step.body)
        flag_indices = range(first_flag_index, self._flag_count)

        def link(locate: BufferLocator) -> WhileTask[K]:
            return WhileTask(locate(step.predicate), _link_tasks(body, locate), flag_indices)

        return _UnlinkedTask([RepeatedUses([[step.predicate], *_collect_uses(body)])], link)

    def _schedule_row_tiles(self, tiles: RowTiles) -> Iterator[_UnlinkedTask[K]]:
        """Yield the tile-invariant tasks, such as packing a shared operand, and then the tiles."""
        assembler, views = _Assembler(self._backend, self._tiler), dict(tiles.views)
        plan_buffers = {
            buffer for operation in iterate_operations(tiles.steps) for buffer in operation.buffers
        }
        tile_tasks = []
        for task in assembler._schedule_steps(tiles.steps):
            if task.loop and _is_tile_invariant(task.loop, views, plan_buffers):
                views |= {buffer: TileView(buffer, 0, 0) for buffer in task.loop.written_buffers}
                yield _hoist_task(
                    task, {buffer: views[buffer].buffer for buffer in task.loop.buffers}
                )
            else:
                tile_tasks.append(task)
        program = assembler.link_program(tuple(views), tile_tasks)

        workspace_bytes = align_size(program.workspace_bytes)
        if tiles.is_cache_resident:
            thread_count = min(self._backend.thread_count, tiles.tile_count)
            workspace = TileView(Buffer(workspace_bytes * thread_count), 0, workspace_bytes)
        else:
            workspace = TileView(Buffer(workspace_bytes), 0, 0)
        all_views = [*views.values(), workspace]

        def link(locate: BufferLocator) -> RowTileTask[K]:
            located = ((locate(view.buffer), view) for view in all_views)
            linked = tuple(
                (base, offset + view.start, view.step) for (base, offset), view in located
            )
            return RowTileTask(program, linked, tiles.tile_count, tiles.is_cache_resident)

        yield _UnlinkedTask([[view.buffer for view in all_views]], link)


def _is_tile_invariant(
    loop: Loop, views: Mapping[Buffer, TileView], plan_buffers: set[Buffer]
) -> bool:
    """Return whether `loop` fills a scheduler's own buffer from operands that all tiles share."""
    written = loop.written_buffers
    sources = [buffer for buffer in loop.buffers if buffer not in written]
    is_shared = all(buffer in views and not views[buffer].step for buffer in sources)
    return bool(sources) and is_shared and plan_buffers.isdisjoint(written)


def _hoist_task[K](task: _UnlinkedTask[K], outer: Mapping[Buffer, Buffer]) -> _UnlinkedTask[K]:
    """Return a tile's `task` for the enclosing program, whose buffers `outer` maps to."""
    return _UnlinkedTask(
        [list(outer.values())], lambda locate: task.link(lambda buffer: locate(outer[buffer]))
    )


def _collect_uses[K](tasks: Iterable[_UnlinkedTask[K]]) -> list[BufferUse]:
    return [use for task in tasks for use in task.uses]


def _link_tasks[K](tasks: Iterable[_UnlinkedTask[K]], locate: BufferLocator) -> tuple[Task[K], ...]:
    return tuple(task.link(locate) for task in iterate_with_budget(tasks))

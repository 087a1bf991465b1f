"""Row tiling: runs a group of adjacent loops, whose rows are independent, one tile at a time.

All loops of a group run on one tile of rows before the next tile starts. A softmax then finds its
row in the cache, and a nearest-neighbor search never stores all the distances. A reduction across
the rows may join a group: each tile stores a partial result, and a final loop combines those.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from opserve_core.ir.budget import iterate_with_budget
from opserve_core.primitives.broadcast import Reduce
from opserve_kernels.cost_model import DeviceModel
from opserve_kernels.loop_ir.loops import Access, Axis, Buffer, Loop, count_iterations, merge_axes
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
    iterate_steps,
)

# A group is tried from every step, so this bounds the planning time for each step.
_MAX_GROUP_OPERATIONS = 64
# A working set of up to this many thread caches stays in some level of cache without tiling.
_MAX_UNTILED_CACHES = 8


@dataclass(frozen=True)
class TileView:
    """A tile's view of `buffer`: it starts at byte `start` and advances `step` bytes per tile."""

    buffer: Buffer
    start: int
    step: int


@dataclass(frozen=True)
class RowTiles:
    """Runs `steps` once for each of `tile_count` tiles.

    `views` maps the buffers of `steps` that are parts of outer buffers; the others are private to a
    tile. If `is_cache_resident`, one thread runs a whole tile. Otherwise all threads share each.
    """

    steps: Region
    views: Mapping[Buffer, TileView]
    tile_count: int
    is_cache_resident: bool


class RowTiler:
    """Finds the steps of `plan` that benefit from row tiling on `device`."""

    def __init__(self, plan: Plan, device: DeviceModel) -> None:
        self._plan, self._device = plan, device

    def tile_region(self, steps: Region) -> Iterator[Step | RowTiles]:
        """Yield `steps`, a region of the plan, with each group that benefits replaced by tiles.

        The regions that are nested in a yielded step are left as they are.
        """
        start = 0
        while start < len(steps):
            candidates = steps[start : start + _MAX_GROUP_OPERATIONS]
            tiled_steps, step_count = self._tile_prefix(candidates)
            yield from tiled_steps
            start += step_count

    def _tile_prefix(self, steps: Region) -> tuple[Sequence[Step | RowTiles], int]:
        """Return the replacement for a prefix of `steps`, and the length of that prefix."""
        row_count = self._get_row_count(steps[0])
        for allows_cross_row in (True, False) if row_count > 1 else ():
            group = _TileGroup(row_count, self._device, allows_cross_row)
            group.extend(steps)
            if len(group.steps) > 1 and (tiles := list(group.build_tiles(self._use_counts))):
                return tiles, len(group.steps)
            if not group.cross_row_reductions:
                break
        return steps[:1], 1

    def _get_row_count(self, step: Step) -> int:
        """Return the size of the outermost axis of `step`, or 0 if it cannot start a group."""
        if isinstance(step, If | While) or step.iteration_count < self._device.min_tiled_iterations:
            return 0
        return step.parallel_axes[0].size if step.parallel_axes else 0

    @functools.cached_property
    def _use_counts(self) -> Counter[Buffer | NanFlag]:
        return _count_uses(self._plan.steps) + Counter(self._plan.outputs)


class _TileGroup:
    """Adjacent steps that share an outermost axis of `row_count` rows, and keep rows independent.

    In `steps` the rows are the first parallel axis, or the first reduction axis for the steps whose
    indices are in `cross_row_reductions`. The only control flow in a group is its NaN fallbacks.
    """

    def __init__(self, row_count: int, device: DeviceModel, allows_cross_row: bool) -> None:
        self.steps: list[Loop | ExternCall | If] = []
        self.cross_row_reductions: dict[int, Loop] = {}
        self._row_count, self._device, self._allows_cross_row = row_count, device, allows_cross_row
        self._operation_count = 0
        self._nan_flags: set[NanFlag] = set()
        self._written: set[Buffer] = set()
        # Buffers that are read before the group writes them.
        self._live_in: set[Buffer] = set()
        # Buffers of which a row may access more than its own part.
        self._shared: set[Buffer] = set()
        # Results of cross-row reductions, which exist only after the last tile.
        self._incomplete: set[Buffer] = set()

    def extend(self, steps: Iterable[Step]) -> None:
        """Add the longest prefix of `steps` that can join the group."""
        for step in iterate_with_budget(steps):
            added: Loop | ExternCall | If | None = None
            if isinstance(step, If):
                added = self._add_fallback(step)
            elif not isinstance(step, While):
                added = self._add_row_wise(step) or self._add_cross_row(step)
            if added is None:
                return
            self.steps.append(added)

    def _add_fallback(self, step: If) -> If | None:
        # If this fails partway, the group has a flag that is used outside it, and is discarded.
        if step.predicate not in self._nan_flags or step.else_steps:
            return None
        operations = []
        for nested in step.then_steps:
            if isinstance(nested, If | While) or not (operation := self._add_row_wise(nested)):
                return None
            operations.append(operation)
        return If(step.predicate, tuple(operations))

    def _add_row_wise(self, operation: Loop | ExternCall) -> Loop | ExternCall | None:
        axes = self._split_rows(operation.parallel_axes)
        if not (axes and self._record_accesses(operation, axes[0], set(operation.written_buffers))):
            return None
        if flag := get_nan_flag(operation):
            self._nan_flags.add(flag)
        return replace(operation, parallel_axes=axes)

    def _add_cross_row(self, loop: Loop | ExternCall) -> Loop | None:
        if not (self._allows_cross_row and isinstance(loop, Loop)):
            return None
        axes = self._split_rows(loop.reduction_axes)
        is_splittable = isinstance(loop.body.combiner, Reduce) and not loop.body.reports_nan
        saves_memory = any(
            buffer.nbytes > self._device.max_temporary_bytes for buffer in self._written
        )
        if not (
            axes and is_splittable and saves_memory and self._record_accesses(loop, axes[0], set())
        ):
            return None
        self._incomplete.update(loop.written_buffers)
        self.cross_row_reductions[len(self.steps)] = loop = replace(loop, reduction_axes=axes)
        return loop

    def _split_rows(self, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        """Return `axes` with the rows split off the first one, or () if they do not divide it."""
        if not axes or axes[0].size % self._row_count:
            return ()
        row_length, strides = axes[0].size // self._row_count, axes[0].strides
        row_axis = Axis(self._row_count, tuple(stride * row_length for stride in strides))
        return row_axis, Axis(row_length, strides), *axes[1:]

    def _record_accesses(
        self, operation: Loop | ExternCall, row_axis: Axis, written: set[Buffer]
    ) -> bool:
        """Record the buffers of `operation` and return True, if the rows remain independent."""
        shared = set()
        for access, (buffer, _) in enumerate(operation.accesses):
            if buffer is None:
                if row_axis.strides[access]:  # The row index would restart at 0 in each tile.
                    return False
            elif not _is_partitioned_by_rows(operation, row_axis, access):
                shared.add(buffer)
        if (
            (written | self._written) & (shared | self._shared)
            or not self._incomplete.isdisjoint(operation.buffers)
            or self._operation_count == _MAX_GROUP_OPERATIONS
        ):
            return False
        self._operation_count += 1
        self._live_in |= set(map(operation.get_buffer, operation.read_accesses)) - self._written
        self._written |= written
        self._shared |= shared
        return True

    def build_tiles(self, plan_use_counts: Counter[Buffer | NanFlag]) -> Iterator[Loop | RowTiles]:
        """Yield the steps that replace the group, or nothing if tiling is impossible or useless.

        `plan_use_counts` counts the uses of each buffer and flag in the whole plan.
        """
        use_counts = _count_uses(self.steps)
        # A tile has its own flags, so a NaN that it reports must also be recomputed in it.
        if any(use_counts[flag] < plan_use_counts[flag] for flag in self._nan_flags):
            return
        private = {
            buffer for buffer in self._written if use_counts[buffer] == plan_use_counts[buffer]
        }
        if not (choice := self._choose_tile_rows(private)):
            return
        tile_rows, is_cache_resident = choice
        if tile_rows > self._device.min_tile_rows:  # Keeps the start of each tile aligned.
            tile_rows -= tile_rows % self._device.min_tile_rows
        full_tile_count, remainder = divmod(self._row_count, tile_rows)
        stages = {
            index: loop.split_reduction(full_tile_count + bool(remainder))
            for index, loop in self.cross_row_reductions.items()
        }
        for first_tile, tile_count, rows in (
            (0, full_tile_count, tile_rows),
            (full_tile_count, 1, remainder),
        ):
            if rows:
                rewriter = _TileRewriter(self._row_count, private, first_tile * tile_rows, rows)
                steps = tuple(
                    rewriter.rewrite_partial_reduction(loop, stages[index][0], first_tile)
                    if (loop := self.cross_row_reductions.get(index))
                    else rewriter.rewrite_step(step)
                    for index, step in enumerate(self.steps)
                )
                yield RowTiles(steps, rewriter.views, tile_count, is_cache_resident)
        yield from (_drop_accesses(final_loop, private) for _, final_loop in stages.values())

    def _choose_tile_rows(self, private: set[Buffer]) -> tuple[int, bool] | None:
        """Return the rows in a tile and whether it is cache-resident, or None if tiling is useless.

        NaN fallbacks rarely run, so they do not count. `private` buffers are used by no other step.
        """
        device, row_count = self._device, self._row_count
        operations = [step for step in self.steps if not isinstance(step, If)]
        all_uses = (buffer for operation in operations for buffer in operation.buffers)
        uses = [buffer for buffer in all_uses if buffer not in self._shared]
        working_set_bytes = sum(buffer.nbytes for buffer in set(uses))
        reused_bytes = sum(buffer.nbytes for buffer in uses) - working_set_bytes
        shared_bytes = sum(buffer.nbytes for buffer in self._shared)

        has_reduction = any(len(step.axes) > len(step.parallel_axes) for step in operations)
        is_contraction = has_reduction and shared_bytes * row_count > 4 * working_set_bytes
        tile_rows = device.thread_cache_bytes * row_count // max(working_set_bytes, 1)
        if (
            tile_rows >= (device.min_tile_rows if is_contraction else 1)
            and shared_bytes <= device.thread_cache_bytes
            and working_set_bytes > _MAX_UNTILED_CACHES * device.thread_cache_bytes
            and 4 * reused_bytes > working_set_bytes
            and self._can_run_on_one_thread()
        ):
            return tile_rows, True

        temporary_bytes = max((buffer.nbytes for buffer in private.intersection(uses)), default=0)
        if temporary_bytes <= device.max_temporary_bytes:
            return None
        tile_rows = device.max_temporary_bytes // 2 * row_count // temporary_bytes
        tile_rows = max(tile_rows, device.min_tile_rows)
        return (tile_rows, False) if tile_rows < row_count else None

    def _can_run_on_one_thread(self) -> bool:
        """Return whether compiled code can run a whole tile, without returning to Python.

        It runs all tiles again after a fallback is first compiled, which would repeat an update in
        place.
        """
        has_extern_call = any(isinstance(step, ExternCall) for step in iterate_steps(self.steps))
        is_repeatable = not self._nan_flags or self._live_in.isdisjoint(self._written)
        return is_repeatable and not (has_extern_call or self.cross_row_reductions)


class _TileRewriter:
    """Rewrites the steps of a group for tiles of `tile_rows` rows, the first at row `first_row`."""

    def __init__(
        self, row_count: int, private: set[Buffer], first_row: int, tile_rows: int
    ) -> None:
        self.views: dict[Buffer, TileView] = {}
        self._row_count, self._private = row_count, private
        self._first_row, self._tile_rows = first_row, tile_rows
        self._tile_buffers: dict[tuple[Buffer, int], Buffer] = {}

    def rewrite_step(self, step: Loop | ExternCall | If) -> Step:
        """Return `step`, whose rows are its first parallel axis, restricted to one tile."""
        if isinstance(step, If):
            assert isinstance(step.predicate, NanFlag)
            buffer = step.predicate.buffer
            flag = NanFlag(self._get_tile_buffer(buffer, buffer.nbytes // self._row_count))
            return If(flag, tuple(map(self.rewrite_step, iterate_operations(step.then_steps))))
        accesses = self._rewrite_accesses(step, step.parallel_axes[0])
        step = replace(step, parallel_axes=self._resize_rows(step.parallel_axes), accesses=accesses)
        return replace(step, in_row_tile=True) if isinstance(step, Loop) else step

    def rewrite_partial_reduction(self, loop: Loop, first_stage: Loop, first_tile: int) -> Loop:
        """Return `first_stage` of the cross-row reduction `loop`, restricted to one tile.

        Each tile stores its own partial results, starting with those at index `first_tile`.
        """
        accesses = self._rewrite_accesses(loop, loop.reduction_axes[0])
        nbytes = count_iterations(loop.parallel_axes) * first_stage.get_itemsize(len(accesses))
        partials = Buffer(nbytes)
        self.views[partials] = TileView(first_stage.get_buffer(-1), first_tile * nbytes, nbytes)
        return replace(
            first_stage,
            reduction_axes=self._resize_rows(first_stage.reduction_axes),
            accesses=(*accesses, Access(partials, 0)),
            in_row_tile=True,
        )

    def _rewrite_accesses(self, operation: Loop | ExternCall, row_axis: Axis) -> tuple[Access, ...]:
        """Return the accesses of `operation`, on the tile's buffers."""
        accesses = list(operation.accesses)
        for index, (buffer, offset) in enumerate(accesses):
            if buffer:
                row_bytes = row_axis.strides[index] * operation.get_itemsize(index)
                accesses[index] = Access(self._get_tile_buffer(buffer, row_bytes), offset)
        return tuple(accesses)

    def _get_tile_buffer(self, buffer: Buffer, row_bytes: int) -> Buffer:
        """Return the tile's buffer for `buffer`, whose rows are `row_bytes` apart."""
        if (tile_buffer := self._tile_buffers.get((buffer, row_bytes))) is None:
            if buffer in self._private:
                tile_buffer = Buffer(self._tile_rows * abs(row_bytes))
            else:  # It keeps the outer size, which decides whether its stores are non-temporal.
                tile_buffer = Buffer(buffer.nbytes)
                start, step = self._first_row * row_bytes, self._tile_rows * row_bytes
                self.views[tile_buffer] = TileView(buffer, start, step)
            self._tile_buffers[buffer, row_bytes] = tile_buffer
        return tile_buffer

    def _resize_rows(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return merge_axes([axes[0]._replace(size=self._tile_rows), *axes[1:]])


def _count_uses(steps: Iterable[Step]) -> Counter[Buffer | NanFlag]:
    """Return how many of `steps` and their nested steps use each buffer and each NaN flag."""
    use_counts = Counter[Buffer | NanFlag]()
    for step in iterate_with_budget(iterate_steps(steps)):
        if isinstance(step, If | While):
            use_counts[step.predicate] += 1
        else:
            use_counts.update(step.buffers)
            if flag := get_nan_flag(step):
                use_counts[flag] += 1
    return use_counts


def _drop_accesses(loop: Loop, unread: set[Buffer]) -> Loop:
    """Return `loop` without its references to the `unread` buffers, so that they get no memory."""
    accesses = (Access(None, 0) if access.buffer in unread else access for access in loop.accesses)
    return replace(loop, accesses=tuple(accesses))


def _is_partitioned_by_rows(operation: Loop | ExternCall, row_axis: Axis, access: int) -> bool:
    """Return whether the strides of `row_axis` span exactly the whole buffer of `access`.

    Each row then stays within its own part; otherwise the first or last would be out of bounds.
    """
    span_bytes = row_axis.size * row_axis.strides[access] * operation.get_itemsize(access)
    return span_bytes == operation.get_buffer(access).nbytes

"""The kernel that runs a whole program on one row tile, so that a tile is one thread's chunk.

It interprets an argument table: a header, then the words of each view, then those of each task.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opserve_core.dtypes import Array, DType
from opserve_kernels.cpu.builder import I64, FunctionBuilder, Pointer, Value
from opserve_kernels.cpu.kernel import KERNEL_SIGNATURE
from opserve_kernels.cpu.target import Target
from opserve_kernels.cpu.task import KernelTask
from opserve_kernels.schedule.program import NO_FLAG, IfTask, RowTileTask, iterate_tasks

_HEADER = _VIEW_COUNT, _FLAG_COUNT, _TASK_COUNT = range(3)
_VIEW = _BASE_INDEX, _BYTE_OFFSET, _STEP = range(3)
_TASK = _FUNCTION, _ARGUMENTS, _CHUNK_COUNT, _REPORTED_FLAG, _GUARD_FLAG = range(5)


def list_guarded_tasks(tiles: RowTileTask[KernelTask]) -> list[tuple[KernelTask, int]]:
    """Return the kernel tasks of a cache-resident tile, each with the NaN flag that guards it.

    A task outside the NaN fallbacks has `NO_FLAG`.
    """
    guarded_tasks = []
    for outer_task in tiles.program.tasks:
        guard = outer_task.predicate if isinstance(outer_task, IfTask) else NO_FLAG
        assert isinstance(guard, int)
        nested_tasks = iterate_tasks([outer_task])
        guarded_tasks += [(task, guard) for task in nested_tasks if isinstance(task, KernelTask)]
    return guarded_tasks


def build_row_tile_table(
    tiles: RowTileTask[KernelTask], function_addresses: Sequence[int]
) -> Array:
    """Return the argument table of `RowTileKernel` for `tiles`.

    `function_addresses` has the kernel of each of `list_guarded_tasks`, or 0 if it is not loaded.
    """
    words = [len(tiles.views), tiles.program.flag_count, len(function_addresses)]
    words += [word for view in tiles.views for word in view]
    for (task, guard), address in zip(list_guarded_tasks(tiles), function_addresses, strict=True):
        words += [
            address,
            task.argument_table.ctypes.data,
            task.chunk_count,
            task.flag_index,
            guard,
        ]
    return np.array([word % 2**64 for word in words], np.uint64)


@dataclass(frozen=True)
class RowTileKernel:
    """Runs each task of a tile in order, with the tile's own base addresses and flags."""

    def generate_source(self, target: Target) -> str:
        """Return the LLVM IR. It stops and returns true if a task's kernel is not loaded."""
        builder = FunctionBuilder(target)
        table, outer_bases = Pointer(builder, "%table", I64), Pointer(builder, "%bases", I64)
        tile, thread = Value(builder, "%chunk", I64), Value(builder, "%thread", I64)
        view_count, flag_count, task_count = (table[word] for word in _HEADER)
        bases, flags = (
            Pointer(builder, builder.emit_assignment(f"alloca i64, {count}"), I64)
            for count in (view_count, flag_count)
        )
        with builder.emit_for(0, flag_count) as index:
            (flags + index).store(index.equals(NO_FLAG).to(I64))  # An unguarded task always runs.
        with builder.emit_for(0, view_count) as index:
            view = table + (index * len(_VIEW) + len(_HEADER))
            step_count = (index + 1 < view_count).select(tile, thread)  # The last is the workspace.
            address = outer_bases[view[_BASE_INDEX]] + view[_BYTE_OFFSET] + step_count * view[_STEP]
            (bases + index).store(address)
        with builder.emit_for(0, task_count) as index:
            task = table + (view_count * len(_VIEW) + index * len(_TASK) + len(_HEADER))
            with builder.emit_if(flags[task[_GUARD_FLAG]].not_equal(0)):
                with builder.emit_if(task[_FUNCTION].equals(0)):
                    builder.emit_return(builder.constant(True, DType.BOOL))
                function, arguments = (
                    builder.emit_pointer(task[word], I64).name for word in (_FUNCTION, _ARGUMENTS)
                )
                with builder.emit_for(0, task[_CHUNK_COUNT]) as chunk:
                    call = f"call i1 {function}(ptr {arguments}, ptr {bases.name}, {chunk}, i64 0)"
                    with builder.emit_if(builder.emit_value(call, DType.BOOL)):
                        (flags + task[_REPORTED_FLAG]).store(builder.constant(1))
        builder.emit_statement("ret i1 false")
        return builder.format_function(KERNEL_SIGNATURE)

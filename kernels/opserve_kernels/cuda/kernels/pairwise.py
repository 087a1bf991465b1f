"""Schedules the pairwise reduction kernel, and generates the code for `pairwise.cu`.

A reduction is pairwise if each operand is broadcast over the rows or the columns of its output, or
over its terms, as in `cdist`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from opserve_kernels.cost_model import GPU, estimate_cost
from opserve_kernels.cuda.builder import CudaValue, FunctionBuilder
from opserve_kernels.cuda.codegen import (
    POSITION_PARAMETERS,
    CudaEmitter,
    generate_reduction_definitions,
    generate_struct,
    get_struct_fields,
)
from opserve_kernels.cuda.kernel import (
    MAX_UNROLLED_COST,
    Kernel,
    Launch,
    ceil_divide,
)
from opserve_kernels.cuda.kernels.reduce import split_launch
from opserve_kernels.loop_ir.instructions import UNMASKED_LOAD, Body
from opserve_kernels.loop_ir.loops import Axis, Loop, count_iterations
from opserve_kernels.scalar.combiners import ACCUMULATION_BLOCK, ReductionCombiner

# A block's threads form a square with this side. With fewer rows or columns, most would be idle.
_BLOCK_SIDE = 16
# The tiles fit in shared memory if the operands of one row and one column take at most this.
_MAX_STAGED_BYTES = 40
# The side of a thread's square of outputs, for a cheap and for an expensive term. A larger square
# would spill registers.
_THREAD_TILE, _EXPENSIVE_THREAD_TILE = 4, 2
# Each thread computes many outputs, so fewer than `SATURATING_THREADS` saturate the GPU.
_SATURATING_TILE_THREADS = 1 << 16


class _OperandGroups(NamedTuple):
    """The accesses that are constant along a row, along a column, and over all terms."""

    row: tuple[int, ...]
    column: tuple[int, ...]
    invariant: tuple[int, ...]


def schedule_pairwise(loop: Loop) -> list[Launch] | None:
    """Return the launches for the reduction `loop`, or None unless it is pairwise and large."""
    body = loop.body
    if (
        loop.iteration_count < GPU.min_specialized_iterations
        or not loop.parallel_axes
        or not loop.reduction_axes
        or body.predicate is not None
    ):
        return None
    term_instructions = body.get_dependencies(body.operand)
    if any(
        instruction.opcode == "index"
        or (instruction.opcode == "load" and instruction.args != UNMASKED_LOAD)
        for instruction in term_instructions
    ):
        return None
    *outer_axes, columns = loop.parallel_axes
    for rows in reversed(outer_axes):
        fills_block = min(rows.size, columns.size) >= _BLOCK_SIDE
        if fills_block and (groups := _group_operands(loop, rows, columns)):
            break
    else:
        return None

    batch_axes = [axis for axis in outer_axes if axis is not rows]
    is_expensive = estimate_cost(term_instructions) > MAX_UNROLLED_COST
    thread_tile = _EXPENSIVE_THREAD_TILE if is_expensive else _THREAD_TILE
    term_strides = loop.reduction_axes[-1].strides
    kernel = PairwiseKernel(
        body,
        groups,
        thread_tile,
        rows_are_contiguous=any(term_strides[access] == 1 for access in groups.row),
        columns_are_contiguous=any(term_strides[access] == 1 for access in groups.column),
    )
    row_tile_count = ceil_divide(rows.size, _BLOCK_SIDE * thread_tile)
    column_tile_count = ceil_divide(columns.size, _BLOCK_SIDE * thread_tile)
    launch = Launch(
        kernel,
        loop,
        count_iterations(batch_axes) * row_tile_count * column_tile_count,
        {"parallel": batch_axes, "rows": [rows], "columns": [columns]},
        {"row_tile_count": row_tile_count, "column_tile_count": column_tile_count},
    )
    return split_launch(launch, threads_per_output=1, saturating_threads=_SATURATING_TILE_THREADS)


def _group_operands(loop: Loop, rows: Axis, columns: Axis) -> _OperandGroups | None:
    """Group the loads of `loop`'s term. Return None if one has no group, or there are too many."""
    loads = loop.body.operand_loads
    invariant = [i for i in loads if not any(axis.strides[i] for axis in loop.reduction_axes)]
    row = [i for i in loads if i not in invariant and not columns.strides[i]]
    column = [i for i in loads if i not in invariant + row and not rows.strides[i]]
    is_complete = len(invariant + row + column) == len(loads)
    fits = 8 * len(row + column) <= _MAX_STAGED_BYTES and len(invariant) <= 2
    if not (is_complete and fits):
        return None
    return _OperandGroups(tuple(row), tuple(column), tuple(invariant))


@dataclass(frozen=True)
class PairwiseKernel(Kernel):
    """Accumulates `thread_tile` x `thread_tile` outputs in each thread.

    Rows or columns are contiguous if one of their operands has adjacent terms in memory.
    """

    operand_groups: _OperandGroups
    thread_tile: int
    rows_are_contiguous: bool
    columns_are_contiguous: bool
    template = "kernels/pairwise.cu"

    def get_constants(self) -> Mapping[str, int]:
        is_unrolled = self.thread_tile == _THREAD_TILE and _uses_few_registers(self.body)
        return {
            "BLOCK_SIDE": _BLOCK_SIDE,
            "DEPTH": ACCUMULATION_BLOCK,
            "ACCUMULATION_BLOCK": ReductionCombiner(self.body).block_length,
            "UNROLL": ACCUMULATION_BLOCK if is_unrolled else 2,
            "ROWS": self.thread_tile,
            "COLUMNS": self.thread_tile,
            "ROWS_ARE_CONTIGUOUS": self.rows_are_contiguous,
            "COLUMNS_ARE_CONTIGUOUS": self.columns_are_contiguous,
        }

    def generate_definitions(self) -> Iterator[str]:
        body, loads = self.body, self.body.operand_loads
        yield from generate_reduction_definitions(body)

        # `accumulate_term` loads nothing: it takes each group's operands as a struct.
        term_builder = FunctionBuilder()
        term_emitter, term_parameters = CudaEmitter(term_builder, body), []
        for group, accesses in self.operand_groups._asdict().items():
            struct_name = f"{group.title()}Operands"
            dtypes = [loads[access].dtype.compute_dtype for access in accesses]
            yield generate_struct(struct_name, dtypes)

            builder = FunctionBuilder()
            emitter = CudaEmitter(builder, body)
            operands = [emitter.emit_load(access, loads[access].dtype) for access in accesses]
            signature = f"{struct_name} load_{group}_operands({POSITION_PARAMETERS})"
            yield builder.format_returning_function(signature, *operands)

            load_indices = (body.instructions.index(loads[access]) for access in accesses)
            fields = get_struct_fields(term_builder, group, dtypes)
            term_emitter.emitted_values.update(zip(load_indices, fields, strict=True))
            term_parameters.append(f"const {struct_name}& {group}")

        combiner = ReductionCombiner(body)
        partial = CudaValue(term_builder, "partial", combiner.dtype)
        parameters = ", ".join(["const ArgumentTable& args", *term_parameters, "State partial"])
        yield term_builder.format_returning_function(
            f"State accumulate_term({parameters})",
            _emit_accumulation(combiner, partial, term_emitter),
        )


def _uses_few_registers(body: Body) -> bool:
    """Return whether the term of `body` has at most 3 loads and no 64-bit value."""
    return len(body.operand_loads) <= 3 and all(
        instruction.dtype.itemsize <= 4 for instruction in body.get_dependencies(body.operand)
    )


def _emit_accumulation(
    combiner: ReductionCombiner, partial: CudaValue, emitter: CudaEmitter
) -> CudaValue:
    """Return `partial` combined with the term of `emitter`'s body.

    A float sum of `where(c, x, 0)` skips the zero, and so takes one predicated instruction.
    """
    instructions = emitter.body.instructions
    term = instructions[emitter.body.operand]
    if combiner.is_compensated and term.opcode == "where":
        condition, *branches = (arg for arg in term.args if arg is not None)
        zero_branches = {
            i
            for i in branches
            if instructions[i].opcode == "literal" and not any(instructions[i].bits)
        }
        if zero_branches:
            sums = (partial if i in zero_branches else partial + emitter[i] for i in branches)
            return emitter[condition].select(*sums)
    return combiner.accumulate(partial, emitter)

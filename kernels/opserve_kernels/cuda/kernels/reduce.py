"""Schedules the general reduction kernel, and generates the code for `reduce.cu`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from opserve_kernels.cuda.builder import CudaValue, FunctionBuilder
from opserve_kernels.cuda.codegen import (
    POSITION_PARAMETERS,
    CudaEmitter,
    generate_reduction_definitions,
)
from opserve_kernels.cuda.kernel import (
    BLOCK_THREADS,
    SATURATING_THREADS,
    WARP_THREADS,
    Kernel,
    Launch,
    ceil_divide,
    round_up_to_power_of_two,
)
from opserve_kernels.loop_ir.loops import Axis, Loop, count_iterations
from opserve_kernels.scalar.combiners import ACCUMULATION_BLOCK, ReductionCombiner

_UNROLL_FACTOR = 16
# Bounds the time that one block takes.
_MAX_TERMS_PER_THREAD = 1 << 16


def schedule_reduction(loop: Loop) -> list[Launch]:
    """Return the launches for the reduction `loop`.

    Adjacent threads run along the axis on which the largest operand has the smallest stride, so
    that its loads coalesce. An output gets as many threads as it takes to saturate the GPU.
    """
    axes = loop.parallel_axes + loop.reduction_axes
    largest_access = max(
        loop.body.operand_loads,
        key=lambda access: count_iterations([axis for axis in axes if axis.strides[access]]),
        default=0,
    )

    def get_stride(axis: Axis) -> float:
        return abs(axis.strides[largest_access]) or math.inf

    reduction_axes = tuple(sorted(loop.reduction_axes, key=get_stride, reverse=True))
    loop = replace(loop, reduction_axes=reduction_axes)
    output_count = count_iterations(loop.parallel_axes)
    term_count = count_iterations(reduction_axes)
    min_stride = min(map(get_stride, reduction_axes), default=math.inf)
    is_inner_reduction = not loop.parallel_axes or min_stride < get_stride(loop.parallel_axes[-1])
    if is_inner_reduction:
        min_threads, max_threads = WARP_THREADS, BLOCK_THREADS
    else:
        min_threads = 1
        max_threads = BLOCK_THREADS // round_up_to_power_of_two(output_count, WARP_THREADS)
    preferred_threads = min(max(SATURATING_THREADS // output_count, min_threads), term_count // 4)
    threads_per_output = round_up_to_power_of_two(preferred_threads, max_threads)
    launch = Launch(
        ReductionKernel(loop.body),
        loop,
        ceil_divide(output_count, BLOCK_THREADS // threads_per_output),
        {"parallel": loop.parallel_axes},
        {"threads_per_output": threads_per_output, "is_inner_reduction": is_inner_reduction},
    )
    return split_launch(launch, threads_per_output)


def split_launch(
    launch: Launch, threads_per_output: int, saturating_threads: int = SATURATING_THREADS
) -> list[Launch]:
    """Add the reduction axes to `launch`, and split its terms over more blocks if necessary.

    They are split if it has fewer than `saturating_threads` threads, or too many terms for each of
    its `threads_per_output`. Further launches then reduce the partial results.
    """
    loop, term_count = launch.loop, count_iterations(launch.loop.reduction_axes)
    granularity = ACCUMULATION_BLOCK * threads_per_output
    splits_to_saturate = min(
        saturating_threads // (BLOCK_THREADS * launch.block_count), term_count // (4 * granularity)
    )
    min_splits = ceil_divide(term_count, _MAX_TERMS_PER_THREAD * threads_per_output)
    preferred_splits = max(splits_to_saturate, min_splits)
    terms_per_split = ceil_divide(term_count, preferred_splits * granularity) * granularity
    split_count = ceil_divide(term_count, terms_per_split)
    parameters = {
        **launch.parameters,
        "terms_per_split": terms_per_split,
        "split_count": split_count,
    }
    if split_count == 1:
        axis_groups = {**launch.axis_groups, "reduction": loop.reduction_axes}
        return [replace(launch, axis_groups=axis_groups, parameters=parameters)]
    partial_loop, final_loop = loop.split_reduction(split_count)
    # Each axis of the partial loop has one more stride, for the buffer of partial results.
    partial_axes = dict(zip(map(id, loop.parallel_axes), partial_loop.parallel_axes, strict=True))
    axis_groups = {
        group: [partial_axes[id(axis)] for axis in axes]
        for group, axes in launch.axis_groups.items()
    }
    partial_launch = Launch(
        replace(launch.kernel, body=partial_loop.body),
        partial_loop,
        launch.block_count * split_count,
        {**axis_groups, "reduction": partial_loop.reduction_axes},
        parameters,
        extra_strides={len(loop.accesses): count_iterations(loop.parallel_axes)},
    )
    return [partial_launch, *schedule_reduction(final_loop)]


@dataclass(frozen=True)
class ReductionKernel(Kernel):
    """Computes any reduction. The number of threads per output is a run-time parameter."""

    template = "kernels/reduce.cu"

    def get_constants(self) -> Mapping[str, int]:
        unroll_factor = 1 if self.is_expensive else _UNROLL_FACTOR
        return {
            "ACCUMULATION_BLOCK": ACCUMULATION_BLOCK,
            "UNROLL": unroll_factor,
            "TAIL_UNROLL": min(unroll_factor, 4),
        }

    def generate_definitions(self) -> Iterator[str]:
        body, combiner = self.body, ReductionCombiner(self.body)
        yield from generate_reduction_definitions(body)

        builder = FunctionBuilder()
        partial = CudaValue(builder, "partial", combiner.dtype)
        accumulated = combiner.accumulate(partial, CudaEmitter(builder, body))
        signature = f"State accumulate_term({POSITION_PARAMETERS}, State partial)"
        yield builder.format_returning_function(signature, accumulated)

        builder = FunctionBuilder()
        predicate = "true" if body.predicate is None else CudaEmitter(builder, body)[body.predicate]
        signature = f"bool evaluate_predicate({POSITION_PARAMETERS})"
        yield builder.format_returning_function(signature, predicate)

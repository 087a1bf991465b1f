"""The cost model: opcode costs, and the cache sizes and thresholds of each kind of device.

Every value is a constant, never a measurement of the host, so a request always gets the same
schedule and the same bits. The tile sizes of a single kernel are defined in its module.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from opserve_core.thresholds import MAX_TEMPORARY_BYTES, MIN_SPECIALIZED_ITERATIONS
from opserve_kernels.loop_ir.instructions import Instruction
from opserve_kernels.loop_ir.loops import Loop
from opserve_kernels.loop_ir.plan import (
    ExternCall,
    ExternFunction,
    If,
    NanFlag,
    Plan,
    iterate_operations,
)
from opserve_kernels.scalar.transcendental import TRANSCENDENTAL_OPS

EXPENSIVE_OPS = frozenset(
    {"floor_divide", "pow", "general_power", "remainder", *TRANSCENDENTAL_OPS}
)
# In units of a basic instruction, such as an addition.
_EXPENSIVE_OP_COST = 25

# The estimates in seconds choose between workers. Only a large error leads to a wrong choice.
ACTOR_CALL_SECONDS = 1e-3
GPU_EQUIVALENT_THREADS = 100
_COST_PER_THREAD_SECOND = 1e11
_NETWORK_BYTES_PER_SECOND = 1e9


@dataclass(frozen=True, kw_only=True)
class DeviceModel:
    """The cache sizes and thresholds by which passes and schedulers decide for one device."""

    # The bytes that one thread can access and keep in its private cache; 0 if it has none.
    thread_cache_bytes: int
    # A loop that accesses more bytes evicts its own results from the cache, so it uses non-temporal
    # stores, which save up to half of the memory traffic. 0 if the back end has none.
    last_level_cache_bytes: int
    # The work between yield points. Less lowers the latency of other requests, and more lowers the
    # overhead of returning to Python.
    time_slice_cost: int
    # Loops with fewer iterations use the general kernel variant.
    min_specialized_iterations: int = MIN_SPECIALIZED_ITERATIONS
    # A row with fewer elements does not fill a vector.
    short_row_length: int = 32

    # Longer loop bodies save passes over memory, but compile more slowly and spill registers.
    max_fused_instructions: int = 96
    # The same limit for a value computed only from broadcasts, which costs far more to store.
    max_broadcast_instructions: int = 200
    # Up to this many instructions, computing a value in two loops is cheaper than storing it.
    max_recomputed_instructions: int = 24
    # More independent roots in one loop are more streams than the hardware prefetcher follows.
    max_horizontal_fusion: int = 8

    # A loop with fewer iterations is too small to start a sequence of row-tiled loops.
    min_tiled_iterations: int = 48 << 10
    # A contraction reads its shared operand once for each row tile, which this many rows amortize.
    min_tile_rows: int = 16
    # A larger temporary buffer is computed in row tiles of about half this size.
    max_temporary_bytes: int = MAX_TEMPORARY_BYTES
    # A matrix product with a shorter side is memory-bound, so fusion outperforms a library call.
    min_extern_matmul_side: int = 32


# The thread cache is the L2. A time slice is 2 to 4 ms per thread, in units of `estimate_cost`.
CPU = DeviceModel(
    thread_cache_bytes=384 << 10, last_level_cache_bytes=32 << 20, time_slice_cost=1 << 26
)
# A time slice is at most some tens of milliseconds, in loop iterations.
GPU = DeviceModel(thread_cache_bytes=0, last_level_cache_bytes=0, time_slice_cost=1 << 33)


def estimate_cost(instructions: Iterable[Instruction]) -> int:
    """Return the cost of running `instructions` on one element, in basic instructions."""
    return sum(
        _EXPENSIVE_OP_COST if instruction.opcode in EXPENSIVE_OPS else 1
        for instruction in instructions
    )


def estimate_extern_cost(call: ExternCall) -> int:
    """Return the cost of `call`, in iterations of a simple loop."""
    if call.function is ExternFunction.SORT:
        return call.iteration_count * call.core_axes[0].size.bit_length()
    return call.iteration_count


def estimate_compute_seconds(plan: Plan) -> float:
    """Return the time that one CPU thread takes to run `plan`.

    NaN fallbacks rarely run, so they are left out. Any other nested region is counted once.
    """
    usual_steps = (
        step
        for step in plan.steps
        if not (isinstance(step, If) and isinstance(step.predicate, NanFlag))
    )
    total_cost = sum(
        operation.iteration_count
        * (estimate_cost(operation.body.instructions) if isinstance(operation, Loop) else 1)
        for operation in iterate_operations(usual_steps)
    )
    return total_cost / _COST_PER_THREAD_SECOND


def estimate_transfer_seconds(nbytes: int) -> float:
    """Return the time that `nbytes` take to move between two nodes."""
    return nbytes / _NETWORK_BYTES_PER_SECOND

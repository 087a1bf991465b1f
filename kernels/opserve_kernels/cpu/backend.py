"""Builds the CPU's program for a plan, without loading LLVM."""

from functools import partial
from types import NoneType

import numpy as np

from opserve_core.primitives.broadcast import Reduce
from opserve_core.primitives.cumulative import PrefixScan
from opserve_core.primitives.indexing import ScatterAdd
from opserve_kernels.cost_model import CPU, estimate_cost
from opserve_kernels.cpu.kernel import Launch
from opserve_kernels.cpu.kernels.elementwise import schedule_elementwise
from opserve_kernels.cpu.kernels.prefix_scan import schedule_prefix_scan
from opserve_kernels.cpu.kernels.reduce import ReduceKernel
from opserve_kernels.cpu.kernels.reduce_schedule import schedule_reduction
from opserve_kernels.cpu.kernels.scatter import schedule_scatter
from opserve_kernels.cpu.task import KernelTask
from opserve_kernels.loop_ir.plan import Plan
from opserve_kernels.schedule.memory_planning import BufferLocator
from opserve_kernels.schedule.program import Backend, Program, assemble_program

# Fewer iterations are done in the time that a thread takes to wake up.
_MIN_ITERATIONS_PER_THREAD = 1 << 17
# The cost per iteration, in basic instructions, of streaming through memory and of running a
# sequential combiner.
_MEMORY_COST, _SEQUENTIAL_COMBINER_COST = 16, 64


def build_program(plan: Plan, thread_count: int) -> Program[KernelTask]:
    """Return the program that runs `plan` on `thread_count` threads, which changes no result."""
    schedulers = {
        NoneType: schedule_elementwise,
        Reduce: schedule_reduction,
        PrefixScan: schedule_prefix_scan,
        ScatterAdd: lambda loop: schedule_scatter(loop, thread_count),
    }
    make_kernel_task = partial(_make_kernel_task, thread_count)
    return assemble_program(plan, Backend(CPU, schedulers, make_kernel_task, thread_count))


def _make_kernel_task(
    max_threads: int, launch: Launch, locate: BufferLocator, flag_index: int
) -> KernelTask:
    iteration_count, chunk_count = launch.loop.iteration_count, launch.nest.chunk_count
    useful_threads = max(iteration_count // _MIN_ITERATIONS_PER_THREAD, 1)
    return KernelTask(
        launch.kernel,
        np.array(launch.nest.build_argument_table(locate), np.uint64),
        chunk_count,
        thread_count=min(max_threads, chunk_count, useful_threads),
        flag_index=flag_index,
        chunk_cost=_estimate_iteration_cost(launch) * iteration_count // chunk_count,
    )


def _estimate_iteration_cost(launch: Launch) -> int:
    """Return the cost of one iteration of `launch`, including its memory traffic."""
    body, kernel = launch.loop.body, launch.kernel
    if isinstance(kernel, ReduceKernel):
        memory_cost = _MEMORY_COST if kernel.tile_rows == 1 else 0
        return estimate_cost(body.get_dependencies(body.operand)) + memory_cost
    overhead = _SEQUENTIAL_COMBINER_COST if body.combiner else _MEMORY_COST
    return estimate_cost(body.instructions) + overhead

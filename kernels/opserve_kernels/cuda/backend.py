"""Builds the GPU's program for a plan, without importing CuPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import NoneType

import numpy as np

from opserve_core.dtypes import Array
from opserve_core.primitives.broadcast import Reduce
from opserve_core.primitives.cumulative import PrefixScan
from opserve_core.primitives.indexing import ScatterAdd
from opserve_kernels.cost_model import GPU
from opserve_kernels.cuda.kernel import KernelVariant, Launch
from opserve_kernels.cuda.kernels.elementwise import schedule_elementwise
from opserve_kernels.cuda.kernels.pairwise import schedule_pairwise
from opserve_kernels.cuda.kernels.prefix_scan import schedule_prefix_scan
from opserve_kernels.cuda.kernels.reduce import schedule_reduction
from opserve_kernels.cuda.kernels.scatter import schedule_scatter
from opserve_kernels.loop_ir.loops import Loop
from opserve_kernels.loop_ir.plan import ExternCall, Plan
from opserve_kernels.schedule.extern_calls import match_matmul
from opserve_kernels.schedule.memory_planning import BufferLocator
from opserve_kernels.schedule.program import Backend, Program, assemble_program


@dataclass(frozen=True)
class KernelTask:
    """Runs `block_count` blocks of `variant`, which together cover `iteration_count` iterations.

    The pointers in `argument_table` are offsets from the base addresses at `base_indices`.
    """

    variant: KernelVariant
    argument_table: Array
    base_indices: Array
    block_count: int
    iteration_count: int


def build_program(plan: Plan) -> Program[KernelTask]:
    """Return the program that runs `plan` on any GPU."""
    schedulers = {
        NoneType: schedule_elementwise,
        Reduce: _schedule_any_reduction,
        PrefixScan: schedule_prefix_scan,
        ScatterAdd: schedule_scatter,
    }
    return assemble_program(plan, Backend(GPU, schedulers, _make_kernel_task))


def _schedule_any_reduction(loop: Loop) -> Sequence[Launch | ExternCall]:
    """Schedule `loop` with the first that applies: cuBLAS, the pairwise or the general kernel."""
    if steps := match_matmul(loop, GPU):
        launches: list[Launch | ExternCall] = []
        for step in steps:
            launches += schedule_elementwise(step) if isinstance(step, Loop) else [step]
        return launches
    return schedule_pairwise(loop) or schedule_reduction(loop)


def _make_kernel_task(launch: Launch, locate: BufferLocator, flag_index: int) -> KernelTask:
    words, base_indices = launch.build_argument_table(locate, flag_index)
    return KernelTask(
        launch.variant,
        np.array(words, np.uint64),
        np.array(base_indices),
        launch.block_count,
        launch.loop.iteration_count,
    )

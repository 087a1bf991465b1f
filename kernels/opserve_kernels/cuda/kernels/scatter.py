"""Schedules the deterministic scatter-add kernel, and generates the code for `scatter.cu`."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opserve_core.dtypes import DType
from opserve_kernels.cuda.builder import FunctionBuilder, get_cuda_type
from opserve_kernels.cuda.codegen import POSITION_PARAMETERS, CudaEmitter
from opserve_kernels.cuda.kernel import BLOCK_THREADS, Kernel, Launch, ceil_divide
from opserve_kernels.loop_ir.loops import Axis, Buffer, Loop, count_iterations


class _Phase(enum.IntEnum):
    """The launches of one scatter, in order. `scatter.cu` describes each."""

    CLEAR = 0
    FIND_EXPONENT = 1
    ACCUMULATE = 2
    STORE = 3


def schedule_scatter(loop: Loop) -> list[Launch]:
    """Return a launch for each phase of `loop`, with one thread per term or per output."""
    kernel, output_access = ScatterKernel(loop.body), loop.body.stores[0].access
    output_count = count_iterations(loop.parallel_axes) * loop.scatter_length
    loop = loop.append_access(Buffer(output_count * 8 * (kernel.limb_count + 1)))
    ((term_count, strides),) = loop.reduction_axes
    output_stride = strides[output_access]
    # A term's output depends on its target index, and not on its own index along this axis.
    term_axis = Axis(term_count, (*strides[:output_access], 0, *strides[output_access + 1 :]))
    outer_axis_count = sum(
        axis.strides[output_access] >= output_stride * loop.scatter_length
        for axis in loop.parallel_axes
    )
    axes = list(loop.parallel_axes)
    axes.insert(outer_axis_count, term_axis)
    parameters = {
        "output_count": output_count,
        "output_stride": output_stride,
        "limb_bits": 62 - term_count.bit_length(),
    }

    def make_launch(phase: _Phase) -> Launch:
        is_per_output = phase in (_Phase.CLEAR, _Phase.STORE)
        thread_count = output_count if is_per_output else loop.iteration_count
        block_count = ceil_divide(thread_count, BLOCK_THREADS)
        return Launch(kernel, loop, block_count, {"parallel": axes}, {**parameters, "phase": phase})

    return [
        make_launch(phase)
        for phase in _Phase
        if phase is not _Phase.FIND_EXPONENT or kernel.term_dtype.is_float
    ]


@dataclass(frozen=True)
class ScatterKernel(Kernel):
    """Adds terms in fixed point. The phase is a run-time parameter, so it is compiled once."""

    template = "kernels/scatter.cu"

    @property
    def term_dtype(self) -> DType:
        return self.body.instructions[self.body.operand].dtype

    @property
    def limb_count(self) -> int:
        """The number of 64-bit words in an output's fixed-point sum."""
        return 1 + self.term_dtype.itemsize // 4 if self.term_dtype.is_float else 1

    def get_constants(self) -> Mapping[str, int]:
        return {
            **_Phase.__members__,
            "OUTPUT_ACCESS": self.body.stores[0].access,
            "IS_FLOAT": self.term_dtype.is_float,
            "LIMB_COUNT": self.limb_count,
        }

    def generate_definitions(self) -> Iterator[str]:
        yield f"using Term = {get_cuda_type(self.term_dtype)};"
        for declaration, index in (
            ("Term compute_term", self.body.operand),
            ("i64 compute_target_index", self.body.second_operand),
        ):
            builder = FunctionBuilder()
            result = CudaEmitter(builder, self.body)[index]
            yield builder.format_returning_function(f"{declaration}({POSITION_PARAMETERS})", result)

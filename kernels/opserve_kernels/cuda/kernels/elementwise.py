"""Schedules the elementwise kernel, and generates the code for `elementwise.cu`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opserve_core.dtypes import DType
from opserve_kernels.cost_model import GPU
from opserve_kernels.cuda.builder import FunctionBuilder, get_cuda_type
from opserve_kernels.cuda.codegen import POSITION_PARAMETERS, CudaEmitter, format_pointer
from opserve_kernels.cuda.kernel import (
    BLOCK_THREADS,
    Kernel,
    Launch,
    ceil_divide,
)
from opserve_kernels.loop_ir.instructions import UNMASKED_LOAD
from opserve_kernels.loop_ir.loops import Axis, Loop, count_iterations
from opserve_kernels.scalar.arithmetic import get_storage_dtype

# The widest load instruction.
_MAX_VECTOR_BYTES = 16
# More lanes only make the code longer.
_MAX_LANES = 8
# The items of one thread, if they are vectors and if they are single elements.
_VECTORS_PER_THREAD, _SCALARS_PER_THREAD = 1, 8


def schedule_elementwise(loop: Loop) -> list[Launch]:
    """Return the launch for `loop`, vectorized if it is large and all its stores are aligned."""
    body, axes = loop.body, loop.parallel_axes
    load_dtypes = {
        instruction.slot: instruction.dtype
        for instruction in body.get_dependencies(*(index for _, index in body.stores))
        if instruction.opcode == "load" and instruction.args == UNMASKED_LOAD
    }
    store_dtypes = {access: body.instructions[index].dtype for access, index in body.stores}
    max_itemsize = max(dtype.itemsize for dtype in (load_dtypes | store_dtypes).values())
    lanes = min(_MAX_VECTOR_BYTES // max_itemsize, _MAX_LANES)
    is_large = loop.iteration_count >= GPU.min_specialized_iterations
    if is_large and all(_is_aligned(loop, access, lanes) for access in store_dtypes):
        vector_loads = tuple(
            (access, dtype)
            for access, dtype in load_dtypes.items()
            if _is_aligned(loop, access, lanes)
        )
        kernel = ElementwiseKernel(body, lanes, vector_loads)
        size, lane_strides = axes[-1]
        axes = (*axes[:-1], Axis(size // lanes, tuple(lanes * stride for stride in lane_strides)))
    else:
        kernel, lane_strides = ElementwiseKernel(body, 1, ()), ()
    block_count = ceil_divide(count_iterations(axes), BLOCK_THREADS * kernel.items_per_thread)
    extra_strides = dict(enumerate(lane_strides))
    return [Launch(kernel, loop, block_count, {"parallel": axes}, extra_strides=extra_strides)]


def _is_aligned(loop: Loop, access: int, lanes: int) -> bool:
    """Return whether `access` consists of contiguous, aligned vectors of `lanes` elements."""
    *outer_axes, inner_axis = loop.parallel_axes
    outer_strides = (axis.strides[access] for axis in outer_axes)
    offsets = [inner_axis.size, loop.accesses[access].offset, *outer_strides]
    return inner_axis.strides[access] == 1 and not any(offset % lanes for offset in offsets)


@dataclass(frozen=True)
class ElementwiseKernel(Kernel):
    """Stores vectors of `lanes` elements.

    `vector_loads` has the access and dtype of each operand that is also loaded as vectors.
    """

    lanes: int
    vector_loads: tuple[tuple[int, DType], ...]
    template = "kernels/elementwise.cu"

    @property
    def items_per_thread(self) -> int:
        if self.is_expensive:
            return 1
        return _VECTORS_PER_THREAD if self.lanes > 1 else _SCALARS_PER_THREAD

    def get_constants(self) -> Mapping[str, int]:
        return {"ITEMS": self.items_per_thread}

    def generate_definitions(self) -> Iterator[str]:
        body, vector_accesses = self.body, dict(self.vector_loads)
        stores = [(access, body.instructions[index].dtype) for access, index in body.stores]
        fields = " ".join(f"{self._format_type(dtype)} vector{access};" for access, dtype in stores)
        yield f"struct Results {{ {fields} }};"

        builder = FunctionBuilder()
        for access, dtype in self.vector_loads:
            source = self._format_lvalue(access, dtype)
            builder.emit_statement(f"const auto vector{access} = {source};")
        results_by_lane = [
            CudaEmitter(builder, body, lane=lane, vector_accesses=vector_accesses).emit_results()
            for lane in range(self.lanes)
        ]
        vectors = (
            "{{" + ", ".join(map(str, elements)) + "}}"
            for elements in zip(*results_by_lane, strict=True)
        )
        signature = f"Results compute_results({POSITION_PARAMETERS})"
        yield builder.format_returning_function(signature, *vectors)

        builder = FunctionBuilder()
        for access, dtype in stores:
            destination = self._format_lvalue(access, dtype)
            builder.emit_statement(f"{destination} = results.vector{access};")
        signature = f"void store_results({POSITION_PARAMETERS}, const Results& results)"
        yield builder.format_function(signature)

    def _format_type(self, dtype: DType) -> str:
        """Return the C++ type of a vector of `dtype`."""
        return f"Vector<{get_cuda_type(get_storage_dtype(dtype))}, {self.lanes}>"

    def _format_lvalue(self, access: int, dtype: DType) -> str:
        """Return the expression for the vector of `access` at `position`."""
        address = f"{format_pointer(access, dtype)} + position.offset[{access}]"
        return f"*({self._format_type(dtype)}*)({address})"

"""Generates the device functions that the CUDA templates call, from a loop's body."""

from collections.abc import Container, Iterator, Mapping, Sequence

from opserve_core.dtypes import DType, Number
from opserve_kernels.cuda.builder import CudaValue, FunctionBuilder, get_cuda_type
from opserve_kernels.loop_ir.instructions import Body
from opserve_kernels.scalar.arithmetic import from_storage, get_storage_dtype, to_storage
from opserve_kernels.scalar.combiners import ReductionCombiner
from opserve_kernels.scalar.emitter import BodyEmitter

# The first parameters of every generated function that accesses memory.
POSITION_PARAMETERS = "const ArgumentTable& args, const Position& position"


class CudaEmitter(BodyEmitter[CudaValue]):
    """Emits `body` into `builder`, at the function's `position` or at one `lane` of a vector there.

    `combiner_results` has the result of a reduction or scan, by opcode. Each of `vector_accesses`
    has already been loaded into the variable `vector{access}`.
    """

    def __init__(
        self,
        builder: FunctionBuilder,
        body: Body,
        combiner_results: Mapping[str, CudaValue] | None = None,
        lane: int = 0,
        vector_accesses: Container[int] = (),
    ) -> None:
        super().__init__(body, combiner_results or {})
        self._builder, self._lane, self._vector_accesses = builder, lane, vector_accesses

    def emit_load(
        self,
        access: int,
        dtype: DType,
        mask: CudaValue | None = None,
        indirect_offset: CudaValue | None = None,
    ) -> CudaValue:
        if access in self._vector_accesses:
            element = f"vector{access}.lane[{self._lane}]"
        else:
            offset = self.emit_index(access)
            if indirect_offset:
                offset += indirect_offset
            element = f"{format_pointer(access, dtype)}[{offset}]"
        expression = f"{mask} ? {element} : 0" if mask else element
        return from_storage(self._builder.emit_value(expression, get_storage_dtype(dtype)), dtype)

    def emit_index(self, access: int) -> CudaValue:
        lane_offset = f" + {self._lane} * args.extra_strides[{access}]" if self._lane else ""
        return self._builder.emit_value(f"position.offset[{access}]{lane_offset}", DType.INT64)

    def emit_scalar(self, slot: int, dtype: DType) -> CudaValue:
        bits = self._builder.emit_value(f"args.scalars[{slot}]", DType(f"uint{8 * dtype.itemsize}"))
        return from_storage(bits.reinterpret(get_storage_dtype(dtype)), dtype)

    def emit_constant(self, number: Number, dtype: DType) -> CudaValue:
        return self._builder.make_constant(number, dtype)

    def emit_results(self) -> list[CudaValue]:
        """Return the value of each store in its storage dtype, and set the NaN flag if required."""
        body = self.body
        if body.reports_nan:
            is_nan = self[body.stores[0].instruction].is_nan()
            self._builder.emit_statement(f"if ({is_nan}) atomicOr(args.nan_flag, 1u);")
        return [to_storage(self[index], body.instructions[index].dtype) for _, index in body.stores]


def format_pointer(access: int, dtype: DType) -> str:
    """Return the expression for the pointer of `access`, whose elements are of `dtype`."""
    return f"(({get_cuda_type(get_storage_dtype(dtype))}*)args.pointers[{access}])"


def generate_struct(name: str, dtypes: Sequence[DType], alignment: int = 0) -> str:
    """Return the source of a struct `name`, with a field for each of `dtypes`."""
    fields = " ".join(f"{get_cuda_type(dtype)} field{i};" for i, dtype in enumerate(dtypes))
    alignment_specifier = f"alignas({alignment}) " if alignment else ""
    return f"struct {alignment_specifier}{name} {{ {fields} }};"


def get_struct_fields(
    builder: FunctionBuilder, variable: str, dtypes: Sequence[DType]
) -> list[CudaValue]:
    """Return the fields of `variable`, whose type is the `generate_struct` of `dtypes`."""
    return [CudaValue(builder, f"{variable}.field{i}", dtype) for i, dtype in enumerate(dtypes)]


def generate_epilogue(
    builder: FunctionBuilder, body: Body, combiner_results: Mapping[str, CudaValue]
) -> str:
    """Return the source of `store_results`, which computes and stores the outputs of `body`.

    `combiner_results` are values in `builder`, derived from the function's `state` parameter.
    """
    results = CudaEmitter(builder, body, combiner_results).emit_results()
    for (access, index), result in zip(body.stores, results, strict=True):
        pointer = format_pointer(access, body.instructions[index].dtype)
        builder.emit_statement(f"{pointer}[position.offset[{access}]] = {result};")
    return builder.format_function(f"void store_results({POSITION_PARAMETERS}, State state)")


def generate_reduction_definitions(body: Body) -> Iterator[str]:
    """Yield the definitions that both reduction templates use, except `accumulate_term`."""
    combiner = ReductionCombiner(body)
    dtype = combiner.dtype
    yield f"using State = {get_cuda_type(dtype)};"

    builder = FunctionBuilder()
    identity = builder.make_constant(combiner.identity, dtype)
    yield builder.format_returning_function("State get_identity()", identity)

    builder = FunctionBuilder()
    combined = combiner.combine(*(CudaValue(builder, name, dtype) for name in "ab"))
    yield builder.format_returning_function("State combine_states(State a, State b)", combined)

    builder = FunctionBuilder()
    total, partial = combiner.flush_block(
        *(builder.emit_value(name, dtype) for name in ("total", "partial"))
    )
    builder.emit_statement(f"total = {total}; partial = {partial};")
    yield builder.format_function("void flush_partial(State& total, State& partial)")

    builder = FunctionBuilder()
    yield generate_epilogue(builder, body, {"combiner_result": CudaValue(builder, "state", dtype)})

"""Builds scalar CUDA C++ in SSA form: one `const` variable for each operation."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from opserve_core.dtypes import DType, Number, cast_scalar
from opserve_kernels.scalar.value import Value

_COMPARISON_OPERATORS = ("<", "<=", ">", ">=", "==", "!=")
# The LLVM intrinsics whose CUDA function has another name.
_CUDA_FUNCTION_NAMES = {"fmuladd": "fma"}


def get_cuda_type(dtype: DType) -> str:
    """Return the C++ type of `dtype`, as `common.cuh` names it."""
    if dtype is DType.BOOL:
        return "bool"
    return "u16" if dtype is DType.FLOAT16 else f"{dtype[0]}{8 * dtype.itemsize}"


@dataclass(frozen=True, eq=False)
class CudaValue(Value):
    """A C++ variable or constant `expression`. Operations on it append statements to `builder`."""

    builder: "FunctionBuilder"
    expression: str
    dtype: DType

    def __str__(self) -> str:
        return self.expression

    def apply_operator(self, symbol: str, other: "CudaValue | Number") -> "CudaValue":
        other = self._to_value(other)
        if symbol in _COMPARISON_OPERATORS:
            return self.builder.emit_value(f"{self} {symbol} {other}", DType.BOOL)
        if self.dtype.is_float and symbol == "%":
            return self.call("fmod", other)
        if not self.dtype.is_float and symbol in ("+", "-", "*", "<<"):
            # In C++ only unsigned integers wrap around, and narrow ones are promoted to signed.
            unsigned_type = "u64" if self.dtype.itemsize == 8 else "u32"
            return self._emit_like(f"{unsigned_type}({self}) {symbol} {unsigned_type}({other})")
        return self._emit_like(f"{self} {symbol} {other}")

    def __neg__(self) -> "CudaValue":
        return self._emit_like(f"-{self}") if self.dtype.is_float else self.constant_like(0) - self

    def constant_like(self, number: Number) -> "CudaValue":
        return self.builder.make_constant(number, self.dtype)

    def call(self, function: str, *others: "CudaValue | Number") -> "CudaValue":
        name = _CUDA_FUNCTION_NAMES.get(function, function) + "f" * (self.dtype is DType.FLOAT32)
        arguments = ", ".join(str(self._to_value(argument)) for argument in (self, *others))
        return self._emit_like(f"{name}({arguments})")

    def min(self, other: "CudaValue | Number") -> "CudaValue":
        other = self._to_value(other)
        return self._select_extremum(other, self < other, "|")

    def max(self, other: "CudaValue | Number") -> "CudaValue":
        other = self._to_value(other)
        return self._select_extremum(other, self > other, "&")

    def _select_extremum(
        self, other: "CudaValue", is_extremum: "CudaValue", tie_operator: str
    ) -> "CudaValue":
        """Return this value where `is_extremum` or it is NaN, and otherwise `other`.

        Equal floats are combined by the bitwise `tie_operator`, which orders -0.0 before 0.0.
        """
        if not self.dtype.is_float:
            return is_extremum.select(self, other)
        tied = self.to_bits().apply_operator(tie_operator, other.to_bits()).reinterpret(self.dtype)
        return (is_extremum | self.is_nan()).select(self, self.equals(other).select(tied, other))

    def select(self, if_true: "CudaValue | Number", if_false: "CudaValue | Number") -> "CudaValue":
        typed = if_true if isinstance(if_true, CudaValue) else if_false
        assert isinstance(typed, CudaValue)
        return typed._emit_like(
            f"{self} ? {typed._to_value(if_true)} : {typed._to_value(if_false)}"
        )

    def select_unlikely(
        self, condition: "CudaValue", fallback: Callable[[], "CudaValue"]
    ) -> "CudaValue":
        result = self.builder.emit_value(self.expression, self.dtype, mutable=True)
        self.builder.emit_statement(f"if ({condition}) {{")
        self.builder.emit_statement(f"{result} = {fallback()}; }}")
        return result

    def to(self, dtype: DType) -> "CudaValue":
        if DType.FLOAT16 in (dtype, self.dtype):
            return self.builder.emit_value(f"to_{dtype}({self})", dtype)
        if dtype is DType.BOOL:
            return self.not_equal(0)
        if dtype.is_float or not self.dtype.is_float:
            return self.truncate(dtype)
        min_value, max_value = dtype.bounds
        is_in_range = (self > float(min_value)) & (self < float(max_value + 1))
        saturated = (self > 0).select(self.builder.make_constant(max_value, dtype), min_value)
        return is_in_range.select(
            is_in_range.select(self, 0).truncate(dtype), self.is_nan().select(0, saturated)
        )

    def truncate(self, dtype: DType) -> "CudaValue":
        return self.builder.emit_value(self.expression, dtype)

    def reinterpret(self, dtype: DType) -> "CudaValue":
        return self.builder.emit_value(f"bit_cast<{get_cuda_type(dtype)}>({self})", dtype)

    def _to_value(self, other: "CudaValue | Number") -> "CudaValue":
        return other if isinstance(other, CudaValue) else self.constant_like(other)

    def _emit_like(self, expression: str) -> "CudaValue":
        """Emit `expression` as a variable with this value's dtype."""
        return self.builder.emit_value(expression, self.dtype)


class FunctionBuilder:
    """Collects the statements of one device function."""

    def __init__(self) -> None:
        self._variable_ids = itertools.count()
        self._statements: list[str] = []

    def emit_statement(self, statement: str) -> None:
        self._statements.append(statement)

    def emit_value(self, expression: str, dtype: DType, *, mutable: bool = False) -> CudaValue:
        """Declare a variable that holds `expression` converted to `dtype`, and return it."""
        name, cuda_type = f"v{next(self._variable_ids)}", get_cuda_type(dtype)
        qualifier = "" if mutable else "const "
        self.emit_statement(f"{qualifier}{cuda_type} {name} = {cuda_type}({expression});")
        return CudaValue(self, name, dtype)

    def make_constant(self, number: Number, dtype: DType) -> CudaValue:
        """Return `number` as a `dtype` constant. A float is written as its bits, even NaN."""
        cuda_type = get_cuda_type(dtype)
        if not dtype.is_float:
            return CudaValue(self, f"{cuda_type}({int(number) % 2**64}ull)", dtype)
        bits = int.from_bytes(cast_scalar(number, dtype).tobytes(), "little")
        expression = f"bit_cast<{cuda_type}>(u{8 * dtype.itemsize}({bits:#x}ull))"
        return CudaValue(self, expression, dtype)

    def format_function(self, signature: str) -> str:
        """Return the source of a device function with `signature` and the statements so far."""
        return "\n    ".join([f"DEVICE {signature} {{", *self._statements]) + "\n}"

    def format_returning_function(self, signature: str, *results: object) -> str:
        """Emit a return of `results`, as a braced initializer, and return the function's source."""
        self.emit_statement(f"return {{{', '.join(map(str, results))}}};")
        return self.format_function(signature)

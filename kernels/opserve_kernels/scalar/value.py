"""The abstract SSA value that both backends implement."""

from collections.abc import Callable
from typing import Self, TypeVar

from opserve_core.dtypes import DType, Number

V = TypeVar("V", bound="Value")


class Value:
    """An SSA value in a kernel under construction. Its operators and methods emit instructions.

    The operands of an operation share one dtype, to which Python scalars are converted. Integer
    arithmetic wraps on overflow, and `//` and `%` truncate toward zero, as in C.
    """

    dtype: DType

    def __add__(self, other: Self | Number) -> Self:
        return self.apply_operator("+", other)

    def __sub__(self, other: Self | Number) -> Self:
        return self.apply_operator("-", other)

    def __mul__(self, other: Self | Number) -> Self:
        return self.apply_operator("*", other)

    def __truediv__(self, other: Self | Number) -> Self:
        return self.apply_operator("/", other)

    def __floordiv__(self, other: Self | Number) -> Self:
        return self.apply_operator("/", other)

    def __mod__(self, other: Self | Number) -> Self:
        return self.apply_operator("%", other)

    def __and__(self, other: Self | Number) -> Self:
        return self.apply_operator("&", other)

    def __or__(self, other: Self | Number) -> Self:
        return self.apply_operator("|", other)

    def __xor__(self, other: Self | Number) -> Self:
        return self.apply_operator("^", other)

    def __lshift__(self, other: Self | Number) -> Self:
        return self.apply_operator("<<", other)

    def __rshift__(self, other: Self | Number) -> Self:
        return self.apply_operator(">>", other)

    def __lt__(self, other: Self | Number) -> Self:
        return self.apply_operator("<", other)

    def __le__(self, other: Self | Number) -> Self:
        return self.apply_operator("<=", other)

    def __gt__(self, other: Self | Number) -> Self:
        return self.apply_operator(">", other)

    def __ge__(self, other: Self | Number) -> Self:
        return self.apply_operator(">=", other)

    def equals(self, other: Self | Number) -> Self:
        return self.apply_operator("==", other)

    def not_equal(self, other: Self | Number) -> Self:
        return self.apply_operator("!=", other)

    def __invert__(self) -> Self:
        return self ^ (True if self.dtype is DType.BOOL else -1)

    def abs(self) -> Self:
        return self.call("fabs")

    def is_nan(self) -> Self:
        return self.not_equal(self)

    def to_bits(self) -> Self:
        """Reinterpret this value as a signed integer of the same width."""
        return self.reinterpret(DType(f"int{8 * self.dtype.itemsize}"))

    def __neg__(self) -> Self:
        raise NotImplementedError

    def apply_operator(self, symbol: str, other: Self | Number) -> Self:
        """Apply the binary C operator `symbol` to this value and `other`."""
        raise NotImplementedError

    def constant_like(self, number: Number) -> Self:
        """Return `number` as a constant of this value's type."""
        raise NotImplementedError

    def call(self, function: str, *others: Self | Number) -> Self:
        """Call the floating-point LLVM intrinsic named `function` on this value and `others`."""
        raise NotImplementedError

    def min(self, other: Self | Number) -> Self:
        """Return the minimum of this value and `other`. NaN propagates, and -0 is less than +0."""
        raise NotImplementedError

    def max(self, other: Self | Number) -> Self:
        """Return the maximum of this value and `other`. NaN propagates, and -0 is less than +0."""
        raise NotImplementedError

    def select(self, if_true: Self | Number, if_false: Self | Number) -> Self:
        """Return `if_true` where this condition holds and `if_false` elsewhere."""
        raise NotImplementedError

    def select_unlikely(self, condition: Self, fallback: Callable[[], Self]) -> Self:
        """Return `fallback()` where `condition` holds and this value elsewhere.

        `fallback` is emitted behind a branch, so it costs nothing while `condition` is false.
        """
        raise NotImplementedError

    def to(self, dtype: DType) -> Self:
        """Convert to `dtype` with one rounding. Float to integer saturates, and maps NaN to 0."""
        raise NotImplementedError

    def truncate(self, dtype: DType) -> Self:
        """Convert a float to the integer `dtype` without saturating. It must be in range."""
        raise NotImplementedError

    def reinterpret(self, dtype: DType) -> Self:
        """Return the same bits as a value of `dtype`."""
        raise NotImplementedError

    @property
    def has_float16_conversion(self) -> bool:
        """Whether the target has instructions with which `to` converts to and from float16."""
        return True

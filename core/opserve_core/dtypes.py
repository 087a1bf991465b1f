"""Element types, type promotion, and range checks of scalars."""

import enum
import math
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from opserve_core.errors import RequestError, format_unknown_name, format_value

Number = int | float | bool
Array = NDArray[Any]

# float64 represents every integer up to this magnitude.
MAX_EXACT_INTEGER = 2.0**53
_FLOAT32_MIN = float(np.finfo(np.float32).smallest_normal)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class DTypeKind(enum.IntEnum):
    """The category of a dtype. Promotion selects the operand with the greater kind."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2


class DType(enum.StrEnum):
    """The type of a tensor's elements."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    def __init__(self, name: str) -> None:
        self.numpy: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
        self.itemsize = self.numpy.itemsize
        self.is_float = "float" in name
        self.is_signed = name.startswith("int")
        non_float_kind = DTypeKind.INTEGER if "int" in name else DTypeKind.BOOL
        self.kind = DTypeKind.FLOAT if self.is_float else non_float_kind

    @classmethod
    def _missing_(cls, name: object) -> "DType | None":
        """Match `name` case-insensitively, and accept abbreviations such as FP32 and BF16."""
        key = str(name).upper()
        return cls.__members__.get("BFLOAT16" if key == "BF16" else key.replace("FP", "FLOAT"))

    @classmethod
    def from_name(cls, name: str) -> "DType":
        """Return the dtype called `name`. Raise `RequestError` if there is none."""
        try:
            return cls(name)
        except ValueError:
            message = format_unknown_name("dtype", name, map(str, cls))
            raise RequestError("unknown_dtype", message) from None

    @classmethod
    def from_array(cls, array: Any) -> "DType":
        """Return the dtype of `array`, which may be any object with a NumPy `dtype` attribute."""
        return _DTYPE_BY_NUMPY_DTYPE.get(array.dtype) or cls.from_name(array.dtype.name)

    @classmethod
    def from_scalar(cls, value: Number) -> "DType":
        """Return the default dtype of the Python scalar `value`."""
        if isinstance(value, bool):
            return cls.BOOL
        return cls.INT64 if isinstance(value, int) else cls.FLOAT64

    @property
    def compute_dtype(self) -> "DType":
        """The dtype that arithmetic uses: float32 for the half-precision types."""
        return DType.FLOAT32 if self.is_float and self.itemsize == 2 else self

    @property
    def bounds(self) -> tuple[Number, Number]:
        """The minimum and maximum values."""
        if self.is_float:
            return -math.inf, math.inf
        if self is DType.BOOL:
            return False, True
        limits = np.iinfo(self.numpy)
        return limits.min, limits.max


_DTYPE_BY_NUMPY_DTYPE = {dtype.numpy: dtype for dtype in DType}


def promote_types(*dtypes: DType) -> DType:
    """Return the common dtype of `dtypes`. Raise `RequestError` if there is none."""
    return reduce(_promote_pair, dtypes)


def _promote_pair(a: DType, b: DType) -> DType:
    if a.kind != b.kind:
        return a if a.kind > b.kind else b
    if {a, b} == {DType.FLOAT16, DType.BFLOAT16}:
        return DType.FLOAT32
    if a.is_signed == b.is_signed:
        return a if a.itemsize >= b.itemsize else b
    signed, unsigned = (a, b) if a.is_signed else (b, a)
    if unsigned is DType.UINT64:
        raise RequestError(
            "dtype_mismatch", f"no dtype holds both {a} and {b}; convert one of them first"
        )
    return DType(f"int{8 * max(signed.itemsize, 2 * unsigned.itemsize)}")


def round_floats(values: Array, dtype: DType) -> Array:
    """Round the float64 `values` once to the floating `dtype`. Overflow produces infinity."""
    with np.errstate(all="ignore"):
        if dtype is DType.BFLOAT16:
            # ml_dtypes converts through float32, which would round twice.
            ulp = np.ldexp(1.0, np.maximum(np.frexp(values)[1], -125) - 8)
            values = np.rint(values / ulp) * ulp
        return np.asarray(values, dtype.numpy)


def exceeds_float32(value: Number) -> bool:
    """Return whether `value` is finite and nonzero, but outside the normal range of float32."""
    return 0 < abs(value) < _FLOAT32_MIN or _FLOAT32_MAX < abs(value) < math.inf


def cast_scalar(value: Number, dtype: DType) -> Array:
    """Return `value` as a 0-d array of `dtype`: exact for an integer dtype, rounded for a float.

    Raise `RequestError` if `dtype` cannot represent `value`.
    """
    try:
        if dtype.is_float:
            rounded = round_floats(np.array(float(value)), dtype)
            if math.isinf(rounded) == math.isinf(value):
                return rounded
        elif dtype.bounds[0] <= value <= dtype.bounds[1] and value == int(value):
            return np.array(int(value), dtype.numpy)
    except OverflowError:
        pass
    raise RequestError("value_out_of_range", f"{format_value(value)} does not fit in {dtype}")


def check_exact_integer(value: Number, dtype: DType) -> None:
    """Reject a float `value` for an integer `dtype` if parsing may already have rounded it."""
    if isinstance(value, float) and not dtype.is_float and MAX_EXACT_INTEGER <= abs(value) < 2**64:
        raise RequestError(
            "invalid_data", f"{value} may have been rounded; write it as an integer literal"
        )

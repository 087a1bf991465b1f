"""The dtypes, the groups of them that the op table uses, and the promotion rules."""

from functools import reduce

import ml_dtypes
import numpy as np

BOOL = np.dtype(bool)
I8, I16, I32, I64 = SIGNED = tuple(np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = UNSIGNED = tuple(np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
F16, BF16 = HALF_FLOATS = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)

INTEGERS = SIGNED + UNSIGNED
FLOATS = (*HALF_FLOATS, F32, F64)
NUMERIC = (*INTEGERS, *FLOATS)
ALL = (BOOL, *INTEGERS, *FLOATS)


def is_tensor(value):
    """Return whether `value` is an array rather than a Python scalar."""
    return isinstance(value, np.ndarray)


def is_floating(value):
    return is_tensor(value) and value.dtype in FLOATS


def get_promoted_dtype(inputs):
    """Return the common dtype of `inputs`. A Python scalar affects it only if of a higher kind."""
    dtype = reduce(_promote_pair, [x.dtype for x in inputs if is_tensor(x)])
    scalar_types = {type(x) for x in inputs if not is_tensor(x)}
    if float in scalar_types and dtype not in FLOATS:
        return F64
    return I64 if int in scalar_types and dtype == BOOL else dtype


def _promote_pair(a, b):
    if (a in FLOATS) != (b in FLOATS):
        return a if a in FLOATS else b
    return F32 if {a, b} == set(HALF_FLOATS) else np.promote_types(a, b)


def upcast_to_float64(value):
    """Return a floating-point array as float64, and any other `value` unchanged."""
    return value.astype(F64) if is_floating(value) else value


def round_to_dtype(value, dtype):
    with np.errstate(over="ignore"):
        return np.asarray(value).astype(dtype)

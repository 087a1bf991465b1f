"""Bitwise and logical ops."""

import numpy as np

from tests.ops.support.dtypes import ALL, BOOL, F32, I32, INTEGERS
from tests.ops.support.rows import Op
from tests.ops.support.samples import ErrorCase, Sample
from tests.ops.table.common import (
    BINARY,
    BINARY_BOOL_ERRORS,
    BINARY_ERRORS,
    SHAPE_ERRORS,
    UNARY,
    map_tensor,
    zero_even_elements,
)

BITWISE_DTYPES = (BOOL, *INTEGERS)
INTEGER_BINARY = (*BINARY[:5], Sample(3, (19,)))
BITWISE_ERRORS = (*BINARY_ERRORS[:4], ErrorCase("float32", np.ones(2, F32), np.ones(2, F32)))
SHIFT_ERRORS = (
    *BITWISE_ERRORS,
    *BINARY_BOOL_ERRORS,
    ErrorCase("negative", np.ones(2, I32), np.array([1, -1], I32)),
    ErrorCase("negative", np.ones(2, I32), -1),
)


def _limit_shift_counts(x, count):
    """Make `count` small and non-negative. Some counts still exceed the bit width."""
    return x, map_tensor(count, lambda count: count % (8 * count.itemsize + 3))


ROWS = (
    *(
        Op(name, BITWISE_DTYPES, INTEGER_BINARY, getattr(np, name), BITWISE_ERRORS)
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor")
    ),
    Op(
        "bitwise_invert", BITWISE_DTYPES, UNARY, np.invert, (ErrorCase("float32", np.ones(2, F32)),)
    ),
    Op(
        "bitwise_left_shift",
        INTEGERS,
        INTEGER_BINARY,
        np.left_shift,
        SHIFT_ERRORS,
        domain=_limit_shift_counts,
    ),
    Op(
        "bitwise_right_shift",
        INTEGERS,
        INTEGER_BINARY,
        np.right_shift,
        SHIFT_ERRORS,
        domain=_limit_shift_counts,
    ),
    *(
        Op(name, ALL, BINARY, getattr(np, name), SHAPE_ERRORS, domain=zero_even_elements)
        for name in ("logical_and", "logical_or", "logical_xor")
    ),
    Op("logical_not", ALL, UNARY, np.logical_not, domain=zero_even_elements),
)

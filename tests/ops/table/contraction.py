"""Matrix products and other tensor contractions."""

import numpy as np

from tests.ops.support.comparison import SUM
from tests.ops.support.dtypes import NUMERIC
from tests.ops.support.rows import Op
from tests.ops.support.samples import ErrorCase, Sample
from tests.ops.table.common import BINARY_BOOL_ERRORS

MATMUL = (
    Sample((3, 5), (5, 19)),
    Sample((2, 1, 3, 5), (3, 5, 4)),
    Sample((5,), (2, 5, 4)),
    Sample((3, 5), (5,)),
    Sample((5,), (5,)),
    Sample((3, 0), (0, 4)),
)
MATMUL_ERRORS = (
    ErrorCase("(4, 3)", (3, 5), (4, 3)),
    ErrorCase("multiply", (), (3,)),
    *BINARY_BOOL_ERRORS,
)

TENSORDOT = (
    Sample((4, 3, 5), (3, 5, 2)),
    Sample((3, 4, 5), (5, 2, 3), axes=[[0, -1], [2, 0]]),
    Sample((3,), (4,), axes=0),
    Sample((3, 0), (0, 4), axes=1),
)
TENSORDOT_ERRORS = (
    ErrorCase("match", (2, 3), (1, 3)),
    ErrorCase("2 axes", (3,), (3,)),
    ErrorCase("twice", (3, 3), (3, 3), axes=[[0, 0], [0, 1]]),
)
VECDOT = (Sample((3, 19), (19,)), Sample((2, 5, 1), (5, 3), axis=-2), Sample((2, 0), (0,)))
VECDOT_ERRORS = (
    ErrorCase("differs", (3,), (1,)),
    ErrorCase("axis", (2, 3), (3,), axis=-2),
    *BINARY_BOOL_ERRORS,
)
EINSUM = (
    Sample((3, 5), (19, 5), subscripts="ij,kj->ki"),
    Sample((2, 3, 3), subscripts="...ii->i..."),
    Sample((2, 3), (3, 4), (4, 2), subscripts="ij,jk,ki"),
    Sample((3, 0), (0,), subscripts="ij,j"),
)
EINSUM_ERRORS = (
    ErrorCase("form", (3,), subscripts="i->i->i"),
    ErrorCase("2 inputs", (3,), subscripts="i,i"),
    ErrorCase("2-d", (3, 3), subscripts="i"),
    ErrorCase("once", (3,), subscripts="i->ii"),
    ErrorCase("once", (3,), subscripts="i->j"),
    ErrorCase("differ", (3, 1), subscripts="ii"),
    ErrorCase("axis j", (3, 4), (5,), subscripts="ij,j"),
)


def _vecdot(x1, x2, axis=-1):
    return (x1 * x2).sum(axis, x1.dtype)


def _einsum(*operands, subscripts):
    return np.einsum(subscripts, *operands)


ROWS = (
    Op("matmul", NUMERIC, MATMUL, np.matmul, MATMUL_ERRORS, SUM, exhaustive=True),
    Op("tensordot", NUMERIC, TENSORDOT, np.tensordot, TENSORDOT_ERRORS, SUM),
    Op("vecdot", NUMERIC, VECDOT, _vecdot, VECDOT_ERRORS, SUM),
    Op("einsum", NUMERIC, EINSUM, _einsum, EINSUM_ERRORS, SUM, arity=(1, None)),
)

"""Concatenation, stacking and unstacking."""

import numpy as np

from tests.ops.support.dtypes import ALL
from tests.ops.support.rows import Op
from tests.ops.support.samples import ErrorCase, Sample
from tests.ops.table.common import AXIS_ERRORS

CONCAT = (
    Sample((3, 19), (2, 19)),
    Sample((2, 3), (2, 0), (2, 1), axis=-1),
    Sample((2, 3), (), axis=None),
    Sample((0, 3)),
)
CONCAT_ERRORS = (ErrorCase("(2, 4)", (2, 3), (2, 4)), ErrorCase("axis", (), ()), *AXIS_ERRORS)
STACK = (Sample((3, 19), (3, 19)), Sample((), (), ()), Sample((2, 3), axis=-1), Sample((0,), (0,)))
STACK_ERRORS = (ErrorCase("differ", (2,), (3,)), ErrorCase("axis", (2,), (2,), axis=2))
UNSTACK = (Sample((3, 19)), Sample((3, 2, 4), axis=-2), Sample((2,)), Sample((2, 0)))

ROWS = (
    Op(
        "concat",
        ALL,
        CONCAT,
        lambda *xs, axis=0: np.concatenate(xs, axis),
        CONCAT_ERRORS,
        arity=(1, None),
    ),
    Op("stack", ALL, STACK, lambda *xs, axis=0: np.stack(xs, axis), STACK_ERRORS, arity=(1, None)),
    Op("unstack", ALL, UNSTACK, lambda x, axis=0: tuple(np.moveaxis(x, axis, 0)), AXIS_ERRORS),
)

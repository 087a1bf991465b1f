"""Elementwise comparisons and `where`."""

import numpy as np

from tests.ops.support.dtypes import ALL, I8, U8, U64, is_floating
from tests.ops.support.rows import Op
from tests.ops.support.samples import ErrorCase, Sample, make_mask
from tests.ops.table.common import BINARY, BINARY_ERRORS, map_tensor

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
WHERE = (
    Sample(make_mask(3, 19), (3, 19), (19,)),
    Sample(make_mask(4, 1), (2, 1, 3), ()),
    Sample(make_mask(19), 0.3, (19,)),
    Sample(make_mask(), (), 1),
    Sample(make_mask(2, 0), (2, 1), ()),
)
WHERE_ERRORS = (
    ErrorCase("broadcast", make_mask(2), (3,), (3,)),
    ErrorCase("uint64", make_mask(2), np.ones(2, U64), np.ones(2, I8)),
    ErrorCase("256", make_mask(2), np.ones(2, U8), 256),
)


def _introduce_ties(*inputs):
    return [
        map_tensor(x, lambda x: np.round(x) if is_floating(x) else np.where(x % 2, x, 1))
        for x in inputs
    ]


ROWS = (
    *(
        Op(name, ALL, BINARY, getattr(np, name), BINARY_ERRORS, domain=_introduce_ties)
        for name in COMPARISONS
    ),
    Op("where", ALL, WHERE, np.where, WHERE_ERRORS, selector_indices=(0,)),
)

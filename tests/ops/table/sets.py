"""Unique values and set membership."""

import numpy as np

from tests.ops.support.dtypes import ALL, is_floating
from tests.ops.support.rows import Op
from tests.ops.support.samples import DynamicShapeSample, Sample
from tests.ops.table.common import BINARY_ERRORS, map_tensor

UNIQUE = (DynamicShapeSample((3, 19)), DynamicShapeSample(()), DynamicShapeSample((2, 0)))
ISIN = (
    Sample((3, 19), (5,)),
    Sample((5,), (2, 3), invert=True),
    Sample((3,), (0,)),
    Sample((0,), 1),
)


def _make_unique_reference(*result_indices):
    """Return a reference that selects `result_indices` from the outputs of `np.unique`.

    Those are the values, first indices, inverse indices and counts.
    """

    def compute_reference(x):
        results = list(np.unique(x.ravel(), True, True, True, equal_nan=False))
        results[0], results[2] = x.ravel()[results[1]], results[2].reshape(x.shape)
        return tuple(results[index] for index in result_indices)

    return compute_reference


def _introduce_duplicates(x):
    """Make integers repeat. Floats stay distinct: the unique count is discontinuous at a tie."""
    return [map_tensor(x, lambda x: x if is_floating(x) else x // 2 * (x % 2))]


def _introduce_overlap(*inputs):
    return [map_tensor(x, lambda x: np.round(3 * x) if is_floating(x) else x % 11) for x in inputs]


ROWS = (
    Op("unique_all", ALL, UNIQUE, _make_unique_reference(0, 1, 2, 3), domain=_introduce_duplicates),
    Op("unique_counts", ALL, UNIQUE, _make_unique_reference(0, 3), domain=_introduce_duplicates),
    Op("unique_inverse", ALL, UNIQUE, _make_unique_reference(0, 2), domain=_introduce_duplicates),
    Op("unique_values", ALL, UNIQUE, _make_unique_reference(0), domain=_introduce_duplicates),
    Op("isin", ALL, ISIN, np.isin, BINARY_ERRORS[2:3], domain=_introduce_overlap),
)

"""Gather and scatter ops."""

import numpy as np

from tests.ops.support.comparison import SUM
from tests.ops.support.dtypes import ALL, F32, NUMERIC
from tests.ops.support.rows import Op
from tests.ops.support.samples import ErrorCase, Sample, make_indices, make_mask

TAKE = (
    Sample((3, 5), make_indices(5, 19), axis=1),
    Sample((4, 3, 2), make_indices(3, 2, 5), axis=-2),
    Sample((19,), make_indices(19)),
    Sample((0, 3), make_indices(3, 2), axis=1),
    Sample((0,), make_indices(1, 0)),
)
TAKE_ERRORS = (
    ErrorCase("axis", (2, 3), make_indices(2, 2)),
    ErrorCase("integers", (3,), np.ones(2, F32)),
    ErrorCase("integers", (3,), make_mask(3)),
    ErrorCase("length 0", (0,), make_indices(1, 1)),
)
TAKE_ALONG_AXIS = (
    Sample((3, 5), make_indices(5, 3, 19)),
    Sample((4, 1, 2), make_indices(4, 3, 5, 1), axis=0),
    Sample((3, 5), make_indices(5, 3, 0)),
    Sample((0, 5), make_indices(5, 1, 2)),
)
TAKE_ALONG_AXIS_ERRORS = (
    ErrorCase("as many axes", (2, 3), make_indices(3, 2)),
    ErrorCase("broadcast", (2, 3), make_indices(3, 4, 3)),
    ErrorCase("axis 1 is out of range", (3,), make_indices(3, 2), axis=1),
)
SCATTER = (
    Sample((3, 5), make_indices(5, 3, 19), (3, 19)),
    Sample((4, 3), make_indices(4, 7, 1), (3,), axis=0),
    Sample((5,), make_indices(5, 19), 1),
    Sample((5,), make_indices(5, 1), (4,)),
    Sample((3, 5), make_indices(5, 3, 0), ()),
)
SCATTER_ERRORS = (
    ErrorCase("as many axes", (2, 3), make_indices(3, 2), ()),
    ErrorCase("broadcast", (3,), make_indices(3, 2), (4,)),
    ErrorCase("updates", (3,), make_indices(3, 2), (4, 2)),
    ErrorCase("bool", make_mask(3), make_indices(3, 2), make_mask(2)),
)


def _take_along_axis(x, indices, axis=-1):
    return np.take_along_axis(x, indices, axis)


def _scatter_add(x, indices, updates, axis=-1):
    result = x.copy()
    shape = list(x.shape)
    shape[axis] = np.broadcast_shapes(indices.shape, updates.shape)[axis]
    coordinates = list(np.indices(shape))
    coordinates[axis] = np.broadcast_to(indices, shape)
    np.add.at(result, tuple(coordinates), updates)
    return result


ROWS = (
    Op("take", ALL, TAKE, np.take, TAKE_ERRORS, selector_indices=(1,)),
    Op(
        "take_along_axis",
        ALL,
        TAKE_ALONG_AXIS,
        _take_along_axis,
        TAKE_ALONG_AXIS_ERRORS,
        selector_indices=(1,),
    ),
    Op("scatter_add", NUMERIC, SCATTER, _scatter_add, SCATTER_ERRORS, SUM, selector_indices=(1,)),
)

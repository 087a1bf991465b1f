"""Ops that change a tensor's shape, element order or dtype."""

import numpy as np

from tests.ops.support.dtypes import ALL, F64
from tests.ops.support.rows import Op
from tests.ops.support.samples import DynamicShapeSample, ErrorCase, Sample, make_indices
from tests.ops.table.common import REDUCTION_ERRORS, SHAPE_ERRORS, UNARY, as_axes

RESHAPE = (
    Sample((3, 20), shape=[4, -1]),
    Sample((3, 20), shape=[3, 4, 1, 5]),
    Sample((), shape=[1, 1]),
    Sample((2, 0), shape=[0, 7]),
)
RESHAPE_ERRORS = (
    ErrorCase("6 elements", (2, 3), shape=4),
    ErrorCase("-1", (2, 3), shape=[-1, -1]),
)
ASTYPE = (Sample((3, 19), dtype="float32"), Sample((), dtype="bool"), Sample((0,), dtype="int8"))
EXPAND = (
    Sample((3, 19), axis=1),
    Sample((3,), axis=[-1, 0]),
    Sample((), axis=0),
    Sample((0,), axis=1),
)
SQUEEZE = (Sample((3, 1, 19), axis=1), Sample((1, 1), axis=[0, -1]), Sample((0, 1), axis=1))
PERMUTE = (Sample((3, 4, 5), axes=[2, 0, -2]), Sample((), axes=[]), Sample((2, 0), axes=[1, 0]))
PERMUTE_ERRORS = (
    ErrorCase("each axis", (2, 3), axes=[0]),
    ErrorCase("twice", (2, 3), axes=[0, 0]),
)
MOVEAXIS = (
    Sample((3, 4, 5), source=0, destination=-1),
    Sample((2, 3, 4), source=[0, 2], destination=[1, 0]),
    Sample((2, 0), source=1, destination=0),
)
MOVEAXIS_ERRORS = (ErrorCase("as many", (2, 3), source=[0, 1], destination=0),)
TRANSPOSE = (Sample((2, 3, 19)), Sample((2, 0)))
BROADCAST = (Sample((3, 1), shape=[2, 3, 19]), Sample((), shape=[]), Sample((1,), shape=[2, 0]))
BROADCAST_ERRORS = (
    ErrorCase("shape (3,) does not broadcast to (1,)", (3,), shape=[1]),
    ErrorCase("-1", (1,), shape=[-1]),
)
BROADCAST_ARRAYS = (Sample((3, 1), (19,)), Sample((), (2, 1), (0,)), Sample((3,)))
FLIP = (Sample((3, 19)), Sample((2, 3, 4), axis=[0, -2]), *UNARY[1:])
ROLL = (
    Sample((3, 19), shift=-23, axis=1),
    Sample((3, 4), shift=5),
    Sample((3, 4), shift=[1, 2, -4], axis=[0, 1, 0]),
    Sample((), shift=1),
    Sample((2, 0), shift=1, axis=[0, 1]),
)
ROLL_ERRORS = (
    ErrorCase("shift", (2, 3), shift=[1, 2, 3], axis=[0, 1]),
    ErrorCase("axis", (2,), shift=1, axis=1),
)
TILE = (
    Sample((3, 5), repetitions=[2, 1, 4]),
    Sample((3, 5), repetitions=[2]),
    Sample((), repetitions=[]),
    Sample((3,), repetitions=[0]),
)
REPEAT = (
    Sample((3, 5), repeats=4, axis=1),
    Sample((2, 3), repeats=2),
    DynamicShapeSample((5, 3), make_indices(4, 5, min_index=0), axis=0),
    Sample((), repeats=3),
    Sample((3,), repeats=0),
)
REPEAT_ERRORS = (
    ErrorCase("repeats", (3,)),
    ErrorCase("-1", (3,), repeats=-1),
    ErrorCase("negative", (2,), np.array([3, -1])),
    ErrorCase("repeats", (3,), np.array([1, 2])),
    ErrorCase("integers", (3,), repeats=1.5),
)


def _astype(x, dtype):
    return x.astype(F64 if "float" in dtype else dtype)


def _accept_axis_list(function):
    return lambda x, axis=None: function(x, as_axes(axis))


ROWS = (
    Op("astype", ALL, ASTYPE, _astype, (ErrorCase("dtype", (2,), dtype="complex64"),)),
    Op("reshape", ALL, RESHAPE, lambda x, shape: x.reshape(shape), RESHAPE_ERRORS),
    Op(
        "expand_dims",
        ALL,
        EXPAND,
        _accept_axis_list(np.expand_dims),
        (ErrorCase("axis", (2,), axis=2),),
    ),
    Op(
        "squeeze",
        ALL,
        SQUEEZE,
        _accept_axis_list(np.squeeze),
        (ErrorCase("length 1", (2, 1), axis=0),),
    ),
    Op("permute_dims", ALL, PERMUTE, np.transpose, PERMUTE_ERRORS),
    Op("moveaxis", ALL, MOVEAXIS, np.moveaxis, MOVEAXIS_ERRORS),
    Op("matrix_transpose", ALL, TRANSPOSE, lambda x: x.swapaxes(-1, -2), (ErrorCase("1-d", (3,)),)),
    Op("broadcast_to", ALL, BROADCAST, np.broadcast_to, BROADCAST_ERRORS),
    Op(
        "broadcast_arrays",
        ALL,
        BROADCAST_ARRAYS,
        lambda *xs: tuple(np.broadcast_arrays(*xs)),
        SHAPE_ERRORS,
        arity=(0, None),
        promotes_dtypes=False,
    ),
    Op("flip", ALL, FLIP, _accept_axis_list(np.flip), REDUCTION_ERRORS),
    Op("roll", ALL, ROLL, np.roll, ROLL_ERRORS),
    Op(
        "tile",
        ALL,
        TILE,
        lambda x, repetitions: np.tile(x, repetitions),
        (ErrorCase("-1", (2,), repetitions=[-1]),),
    ),
    Op("repeat", ALL, REPEAT, np.repeat, REPEAT_ERRORS, selector_indices=(1,), arity=(1, 2)),
)

"""Python's `x[key]` and `x[key] = value`."""

import numpy as np

from tests.ops.support.dtypes import ALL, F32, I32
from tests.ops.support.rows import Op
from tests.ops.support.samples import DynamicShapeSample, ErrorCase, Sample, make_indices, make_mask

FULL_SLICE = [None, None, None]
GETITEM = (
    Sample((3, 19), make_indices(3, 4), key=["tensor", [None, 2, -2]]),
    Sample((3, 4, 5), key=[-1, None, "...", [1, None, 3]]),
    Sample(
        (3, 4, 5), make_indices(3, 2, 1), make_indices(5, 3), key=["tensor", FULL_SLICE, "tensor"]
    ),
    Sample((3, 4, 5), make_indices(5, 2), key=[FULL_SLICE, 1, "tensor"]),
    DynamicShapeSample((3, 4, 2), make_mask(3, 4), key=["tensor"]),
    Sample((), key=[]),
    Sample((3, 4), key=[[2, 1, None]]),
)
SETITEM = (
    Sample((3, 19), (8,), make_indices(3, 4), key=["tensor", [None, 2, -2]]),
    Sample((3, 4, 5), (4, 1), key=[-1, "...", [1, None, 3]]),
    Sample(
        (3, 4, 5),
        (2, 3, 4),
        make_indices(3, 2, 1),
        make_indices(5, 3),
        key=["tensor", FULL_SLICE, "tensor"],
    ),
    Sample((3, 4), (), make_mask(3), key=["tensor"]),
    DynamicShapeSample((5, 4), (4,), make_mask(5), key=["tensor"]),
    Sample((), 1, key=[]),
    Sample((3, 4), (4,), key=[[2, 1, None]]),
)
SETITEM_ERRORS = (
    ErrorCase("value", (3, 4), (3,), key=[0]),
    ErrorCase("float", np.ones(2, I32), 1.5, key=[0]),
)


def _make_key_error_cases(*value):
    return (
        ErrorCase("out of range", (3,), *value, key=[3]),
        ErrorCase("out of range", (3,), *value, key=[-4]),
        ErrorCase("too many", (3,), *value, key=[0, 0]),
        ErrorCase("step", (3,), *value, key=[[None, None, 0]]),
        ErrorCase("at most one", (3,), *value, key=["...", "..."]),
        ErrorCase("each index tensor", (3,), *value, key=["tensor"]),
        ErrorCase("mask", (3,), *value, make_mask(4), key=["tensor"]),
        ErrorCase("integers", (3,), *value, np.ones(2, F32), key=["tensor"]),
    )


def _decode_key(key, tensors):
    tensors = iter(tensors)

    def decode_entry(entry):
        if isinstance(entry, list):
            return slice(*entry)
        return next(tensors) if entry == "tensor" else ... if entry == "..." else entry

    return tuple(map(decode_entry, key))


def _getitem(x, *tensors, key):
    return x[_decode_key(key, tensors)]


def _setitem(x, value, *tensors, key):
    result = x.copy()
    result[_decode_key(key, tensors)] = value
    return result


ROWS = (
    Op(
        "getitem",
        ALL,
        GETITEM,
        _getitem,
        _make_key_error_cases(),
        selector_indices=(1, 2),
        arity=(1, None),
    ),
    Op(
        "setitem",
        ALL,
        SETITEM,
        _setitem,
        _make_key_error_cases(()) + SETITEM_ERRORS,
        selector_indices=(2, 3),
        arity=(2, None),
        promotes_dtypes=False,
    ),
)

"""Samples, error cases, domains and reference helpers that several op families share."""

import numpy as np

from tests.ops.support.dtypes import (
    BOOL,
    F64,
    I8,
    I64,
    U8,
    U64,
    is_floating,
    is_tensor,
    upcast_to_float64,
)
from tests.ops.support.samples import ErrorCase, Sample

BINARY = (
    Sample((3, 19), (19,)),
    Sample((2, 1, 3), (4, 1)),
    Sample((), ()),
    Sample((2, 0), (2, 1)),
    Sample((19,), 1),
    Sample(0.3, (19,)),
)
BINARY_ERRORS = (
    ErrorCase("(2, 3)", (2, 3), (4,)),
    ErrorCase("(0,)", (0,), (5,)),
    ErrorCase("uint64", np.ones(2, U64), np.ones(2, I8)),
    ErrorCase("256", np.ones(2, U8), 256),
    ErrorCase("-1", -1, np.ones(2, U8)),
)

SHAPE_ERRORS = BINARY_ERRORS[:2]
UNARY = (Sample((3, 19)), Sample(()), Sample((2, 0)))
UNARY_BOOL_ERRORS = (ErrorCase("bool", np.ones(2, BOOL)),)
BINARY_BOOL_ERRORS = (ErrorCase("bool", np.ones(2, BOOL), np.ones(2, BOOL)),)
AXIS_ERRORS = (ErrorCase("axis", (2, 3), axis=2), ErrorCase("axis", (0, 3), axis=-3))

REDUCTION = (
    Sample((3, 19), axis=1),
    Sample((4, 3, 5), axis=[0, -1], keepdims=True),
    Sample((3, 19)),
    Sample(()),
    Sample((0, 3), axis=1),
)
REDUCTION_ERRORS = (*AXIS_ERRORS, ErrorCase("twice", (2, 3), axis=[1, -1]))


def as_axes(axis):
    return tuple(axis) if isinstance(axis, list) else axis


def compute_sum(x, axis=None, keepdims=False, dtype=None):
    return np.sum(x, as_axes(axis), "float64" if "float" in str(dtype) else dtype, None, keepdims)


def widen_to_float64(x):
    """Return `x` as float64, unless it is a long double."""
    return x if is_tensor(x) and x.dtype == np.longdouble else np.asarray(x, F64)


def with_float64_inputs(function):
    """Return `function` with its inputs, including integers, converted to at least float64."""
    return lambda *inputs, **attrs: function(*map(widen_to_float64, inputs), **attrs)


def map_tensor(x, function):
    """Return `function(x)` in the dtype of `x`. A Python scalar is returned unchanged."""
    return np.asarray(function(upcast_to_float64(x))).astype(x.dtype) if is_tensor(x) else x


def make_positive(*inputs):
    return [map_tensor(x, lambda x: abs(x) + 0.5 if is_floating(x) else x % 5 + 1) for x in inputs]


def shift_from_zero(*inputs):
    def shift(x):
        return x + np.copysign(0.5, x) if is_floating(x) else np.where(x == 0, 1, x)

    return [map_tensor(x, shift) for x in inputs]


def map_to_unit_range(x):
    return [map_tensor(x, lambda x: x / 5 if is_floating(x) else x % 2)]


def zero_even_elements(*inputs):
    return [map_tensor(x, lambda x: np.where(x.astype(I64) % 2, x, 0)) for x in inputs]

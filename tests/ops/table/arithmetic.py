"""Elementwise arithmetic."""

import numpy as np

from tests.ops.support import references
from tests.ops.support.comparison import MATH
from tests.ops.support.dtypes import ALL, I8, I32, NUMERIC, is_floating
from tests.ops.support.rows import Op
from tests.ops.support.samples import ErrorCase, Sample
from tests.ops.table.common import (
    BINARY,
    BINARY_BOOL_ERRORS,
    BINARY_ERRORS,
    SHAPE_ERRORS,
    UNARY,
    UNARY_BOOL_ERRORS,
    make_positive,
    map_tensor,
    shift_from_zero,
    with_float64_inputs,
)

ZERO_DIVISOR_ERRORS = (
    ErrorCase("by 0", np.ones(2, I32), np.array([1, 0], I32)),
    ErrorCase("by 0", np.ones(2, I8), 0),
)
DIVISION_ERRORS = BINARY_ERRORS[:4] + BINARY_BOOL_ERRORS + ZERO_DIVISOR_ERRORS
POWER = (*BINARY, Sample((19,), 3), Sample((19,), -0.5))
POWER_ERRORS = (
    *SHAPE_ERRORS,
    *BINARY_BOOL_ERRORS,
    ErrorCase("-2", np.ones(2, I32), np.array([1, -2], I32)),
    ErrorCase("-2", np.ones(2, I32), -2),
)
CLIP = (
    Sample((3, 19), (19,), (3, 1)),
    Sample((19,), min=-1, max=2),
    Sample((19,), (19,), min=-1),
    Sample((19,), (), given=["max"]),
    Sample(()),
    Sample((2, 0), (2, 1)),
)


def _map_to_division_domain(a, b):
    """Make `b` nonzero. Move floats off the sampler's grid, where `b` could divide `a`."""
    (b,) = shift_from_zero(b)
    return a, map_tensor(b, lambda b: b * 0.6180339 if is_floating(b) else b)


def _map_to_power_domain(a, b):
    return *make_positive(a), map_tensor(b, lambda b: b if is_floating(b) else b % 9)


def _clip(x, *bounds, given=("min", "max"), **attrs):
    attrs |= zip([name for name in given if name not in attrs], bounds, strict=False)
    x = np.maximum(x, attrs.get("min", x))
    return np.minimum(x, attrs.get("max", x))


def _identity(x):
    return x


ROWS = (
    Op("add", ALL, BINARY, np.add, BINARY_ERRORS, exhaustive=True),
    Op("minimum", ALL, BINARY, references.minimum, BINARY_ERRORS, exhaustive=True),
    Op("maximum", ALL, BINARY, references.maximum, BINARY_ERRORS),
    Op("subtract", NUMERIC, BINARY, np.subtract, BINARY_ERRORS + BINARY_BOOL_ERRORS),
    Op("multiply", ALL, BINARY, np.multiply, BINARY_ERRORS),
    Op("divide", ALL, BINARY, np.divide, SHAPE_ERRORS, domain=shift_from_zero),
    Op(
        "floor_divide",
        NUMERIC,
        BINARY,
        np.floor_divide,
        DIVISION_ERRORS,
        domain=_map_to_division_domain,
        has_zero_derivatives=True,
    ),
    Op("remainder", NUMERIC, BINARY, np.remainder, DIVISION_ERRORS, domain=_map_to_division_domain),
    Op("pow", NUMERIC, POWER, np.power, POWER_ERRORS, MATH, _map_to_power_domain),
    Op("negative", NUMERIC, UNARY, np.negative, UNARY_BOOL_ERRORS),
    Op("positive", NUMERIC, UNARY, _identity, UNARY_BOOL_ERRORS),
    Op("abs", ALL, UNARY, np.abs),
    Op("sign", NUMERIC, UNARY, np.sign, UNARY_BOOL_ERRORS, has_zero_derivatives=True),
    Op("square", ALL, UNARY, lambda x: x * x),
    Op("reciprocal", ALL, UNARY, with_float64_inputs(np.reciprocal), domain=shift_from_zero),
    Op(
        "clip",
        NUMERIC,
        CLIP,
        _clip,
        SHAPE_ERRORS + UNARY_BOOL_ERRORS,
        arity=(1, 3),
        promotes_dtypes=False,
    ),
    Op("real", ALL, UNARY, _identity),
    Op("conj", ALL, UNARY, _identity),
    Op("imag", ALL, UNARY, np.zeros_like, has_zero_derivatives=True),
    Op("stop_gradient", ALL, UNARY, _identity, has_zero_derivatives=True),
)

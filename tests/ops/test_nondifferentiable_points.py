"""Derivatives at non-differentiable points and at extreme magnitudes.

A naive formula returns NaN or 0 at these inputs.
"""

import math
from functools import partial
from math import inf, nan

import numpy as np
import pytest

import opserve
from tests.ops.support.comparison import EQUAL, Tolerance, assert_matches
from tests.ops.support.dtypes import BF16, F32
from tests.ops.test_accuracy import get_op_and_attrs

TOLERANCE = Tolerance(ulps=8)
EXTREME_INPUTS = [-inf, -3e38, -1e20, -2000, 2000, 1e20, 3e38, inf]
UNIT_STEP = [0, 0, 0, 0, 1, 1, 1, 1]
SMOOTH_RELUS = ["softplus", "silu", "gelu", "tanh_gelu"]


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("relu", [-1, -0.0, 0, 1e-40, inf], [0, 0, 0, 1, 1]),
        ("abs", [-inf, -1e-40, -0.0, 0, 2], [-1, -1, 0, 0, 1]),
        ("leaky_relu", [-1, 0, 1], [0.01, 0.01, 1]),
        ("sigmoid", [-inf, -100, 0, 100, inf], [0, math.exp(-100), 0.25, math.exp(-100), 0]),
        ("tanh", [-40, 0, 40, inf], [4 * math.exp(-80), 1, 4 * math.exp(-80), 0]),
        ("expm1", [-80, 0], [math.exp(-80), 1]),
        ("asinh", [-1e30, 0], [1e-30, 1]),
        ("acosh", [1, 1e30], [inf, 1e-30]),
        ("erf", EXTREME_INPUTS, [0] * 8),
        *((name, [*EXTREME_INPUTS, 0, nan], [*UNIT_STEP, 0.5, nan]) for name in SMOOTH_RELUS),
    ],
)
def test_unary_derivatives(client, tile_row, name, x, expected):
    op, attrs = get_op_and_attrs(name)
    points = tile_row(x, F32)
    actual = client.grad(op, points, sens=np.ones_like(points), **attrs)
    assert_matches(actual, tile_row(expected, F32), TOLERANCE)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("hypot", [(0, 0, 0, 0), (3e30, -4e30, 0.6, -0.8), (3e-30, 4e-30, 0.6, 0.8)]),
        ("atan2", [(0, 0, 0, 0), (3e30, 4e30, 1.6e-31, -1.2e-31), (0, 1e-30, 1e30, 0)]),
        ("logaddexp", [(2, 2, 0.5, 0.5), (-inf, -inf, 0.5, 0.5), (-inf, 0, 0, 1), (inf, 9, 1, 0)]),
        ("logaddexp", [(1e30, 1e30, 0.5, 0.5), (-80, 0, math.exp(-80), 1)]),
        ("pow", [(0, 0, 0, 0), (0, 1, 1, 0), (0, 2, 0, 0), (0, 0.5, inf, 0), (-2, 3, 12, nan)]),
        ("pow", [(2, 0, 0, math.log(2)), (2.0**-140, 0, 0, -140 * math.log(2))]),
        ("remainder", [(7, 2, 1, -3), (-7, 2, 1, 4)]),
    ],
)
def test_binary_derivatives(mode_client, tile_row, name, rows):
    a, b, expected_da, expected_db = (tile_row(column, F32) for column in zip(*rows, strict=True))
    assert_matches(
        mode_client.grad(name, a, b, sens=np.ones_like(a)), (expected_da, expected_db), TOLERANCE
    )


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_clip_propagates_gradient_to_x_at_bounds(mode_client, tile_row, dtype):
    x, low, high = (tile_row(row, dtype) for row in ([-1, -0.0, 1, 2, 3], [0] * 5, [2] * 5))
    expected = [inf, 0, 0, 0, 0], [0, inf, inf, inf, 0], [0, 0, 0, 0, inf]
    expected_dlow, expected_dx, expected_dhigh = (tile_row(row, dtype) for row in expected)
    gradients = mode_client.grad("clip", x, low, high, sens=np.full_like(x, inf))
    assert_matches(gradients, (expected_dx, expected_dlow, expected_dhigh), EQUAL)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (opserve.softplus, [0, -100, *EXTREME_INPUTS], [0.25, math.exp(-100)] + [0] * 8),
        (opserve.sigmoid, [0, -100, *EXTREME_INPUTS], [0, math.exp(-100)] + [0] * 8),
        (opserve.silu, [0, *EXTREME_INPUTS], [0.5] + [0] * 8),
        (opserve.gelu, [0, *EXTREME_INPUTS], [math.sqrt(2 / math.pi)] + [0] * 8),
        (
            partial(opserve.gelu, approximate="tanh"),
            [0, *EXTREME_INPUTS],
            [math.sqrt(2 / math.pi)] + [0] * 8,
        ),
        (lambda x: opserve.logaddexp(x, 0.0), [0, -1e30, 1e30], [0.25, 0, 0]),
        (lambda x: x ** np.array([0, 1, 2, 3], x.dtype), [0, 0, 0, 0], [0, 0, 2, 0]),
        (opserve.relu, [0, 1], [0, 0]),
    ],
    ids=["softplus", "sigmoid", "silu", "gelu", "tanh_gelu", "logaddexp", "pow", "relu"],
)
def test_second_derivatives(client, function, x, expected):
    x, derivative = np.array(x, F32), opserve.grad(function)
    with client:
        for actual in (
            opserve.grad(derivative)(x),
            opserve.jvp(derivative, (x,), (np.ones_like(x),))[1],
        ):
            assert_matches(np.asarray(actual), np.array(expected, F32), TOLERANCE)

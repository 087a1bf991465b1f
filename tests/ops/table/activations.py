"""Elementwise activation functions."""

import math

import numpy as np

from tests.ops.support.comparison import MATH, SUM
from tests.ops.support.dtypes import ALL, F64, NUMERIC
from tests.ops.support.rows import Op
from tests.ops.support.samples import ErrorCase, Sample
from tests.ops.table.common import (
    UNARY,
    UNARY_BOOL_ERRORS,
    with_float64_inputs,
)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _leaky_relu(x, negative_slope=0.01):
    return np.where(x > 0, x, negative_slope * x)


def _gelu(x, approximate="none"):
    if approximate == "tanh":
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * np.vectorize(math.erfc, [F64])(-x / math.sqrt(2)) / 2


LEAKY_RELU = (*UNARY, Sample((19,), negative_slope=-1.5))
GELU = (*UNARY, Sample((19,), approximate="tanh"))

ROWS = (
    Op("relu", NUMERIC, UNARY, lambda x: np.maximum(x, 0), UNARY_BOOL_ERRORS),
    Op("leaky_relu", ALL, LEAKY_RELU, with_float64_inputs(_leaky_relu), tolerance=MATH),
    Op("sigmoid", ALL, UNARY, with_float64_inputs(_sigmoid), tolerance=MATH),
    Op("silu", ALL, UNARY, with_float64_inputs(lambda x: x * _sigmoid(x)), tolerance=MATH),
    Op("softplus", ALL, UNARY, with_float64_inputs(lambda x: np.logaddexp(x, 0)), tolerance=MATH),
    Op(
        "gelu",
        ALL,
        GELU,
        with_float64_inputs(_gelu),
        (ErrorCase("approximate", (2,), approximate="x"),),
        SUM,
    ),
)

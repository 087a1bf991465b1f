"""Roots, exponentials, logarithms and trigonometry."""

import math

import numpy as np

from tests.ops.support.comparison import MATH, SUM
from tests.ops.support.dtypes import ALL, F64
from tests.ops.support.rows import Op
from tests.ops.table.common import (
    BINARY,
    SHAPE_ERRORS,
    UNARY,
    make_positive,
    map_tensor,
    map_to_unit_range,
    shift_from_zero,
    with_float64_inputs,
)


def _make_row(name, reference=None, samples=UNARY, **fields):
    error_cases = SHAPE_ERRORS if samples is BINARY else ()
    reference = with_float64_inputs(reference or getattr(np, name))
    return Op(name, ALL, samples, reference, error_cases, **{"tolerance": MATH, **fields})


def _map_above_one(x):
    return [map_tensor(*make_positive(x), lambda x: x + 1)]


ROWS = (
    *(_make_row(name) for name in ("exp", "expm1", "sin", "cos", "sinh", "cosh", "tanh")),
    *(_make_row(name, domain=make_positive) for name in ("sqrt", "log", "log1p", "log2", "log10")),
    _make_row("rsqrt", lambda x: 1 / np.sqrt(x), domain=make_positive),
    _make_row("tan", domain=map_to_unit_range),
    _make_row("asin", np.arcsin, domain=map_to_unit_range),
    _make_row("acos", np.arccos, domain=map_to_unit_range),
    _make_row("atan", np.arctan),
    _make_row("asinh", np.arcsinh),
    _make_row("acosh", np.arccosh, domain=_map_above_one),
    _make_row("atanh", np.arctanh, domain=map_to_unit_range),
    _make_row("erf", np.vectorize(math.erf, [F64])),
    _make_row("atan2", np.arctan2, BINARY, domain=shift_from_zero),
    _make_row("hypot", samples=BINARY, domain=shift_from_zero),
    _make_row("logaddexp", samples=BINARY, tolerance=SUM),
)

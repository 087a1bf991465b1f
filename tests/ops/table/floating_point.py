"""Rounding, classification and manipulation of floating-point values."""

from math import inf, nan

import numpy as np

from tests.ops.support.dtypes import ALL, is_floating
from tests.ops.support.rows import Op
from tests.ops.table.common import BINARY, SHAPE_ERRORS, UNARY, map_tensor, with_float64_inputs


def _make_rounding_reference(function):
    return lambda x: function(x) if x.dtype.kind == "f" else x


def _insert_special_values(x):
    def insert(x):
        special_values = np.resize([nan, inf, -inf, -0.0, 0.0, 1, 1], x.shape)
        return np.where(special_values == 1, x, special_values) if is_floating(x) else x

    return [map_tensor(x, insert)]


def _nextafter(a, b):
    return np.nextafter(a, b) if is_floating(a) else with_float64_inputs(np.nextafter)(a, b)


ROWS = (
    *(
        Op(name, ALL, UNARY, _make_rounding_reference(getattr(np, name)), has_zero_derivatives=True)
        for name in ("floor", "ceil", "trunc", "round")
    ),
    *(
        Op(name, ALL, UNARY, with_float64_inputs(getattr(np, name)), domain=_insert_special_values)
        for name in ("isnan", "isinf", "isfinite", "signbit")
    ),
    Op("copysign", ALL, BINARY, with_float64_inputs(np.copysign), SHAPE_ERRORS),
    Op("nextafter", ALL, BINARY, _nextafter, SHAPE_ERRORS, upcasts_floats=False),
)

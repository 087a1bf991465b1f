"""Prefix scans and discrete differences along an axis."""

import numpy as np

from tests.ops.support import references
from tests.ops.support.comparison import PRODUCT, SUM
from tests.ops.support.dtypes import ALL
from tests.ops.support.rows import Op
from tests.ops.support.samples import ErrorCase, Sample
from tests.ops.table.common import AXIS_ERRORS, with_float64_inputs

SCAN = (
    Sample((3, 19), axis=1),
    Sample((4, 3, 5), axis=-2),
    Sample((19,)),
    Sample((0, 3), axis=0),
)
SCAN_ERRORS = (
    ErrorCase("axis", (2, 3)),
    ErrorCase("axis", (2, 3), axis=2),
    ErrorCase("axis", (2, 3), axis=-3),
    ErrorCase("axis", (2, 3), axis=0.5),
    ErrorCase("axis", (0, 3), axis=2),
    ErrorCase("axis", (), axis=0),
)

CUMULATIVE = (
    *SCAN,
    Sample((2, 3), axis=0, include_initial=True),
    Sample((0,), include_initial=True),
)
LOGCUMSUMEXP = (Sample((3, 19)), *SCAN[1:], Sample((2, 0)))
DIFF = (
    Sample((3, 19)),
    Sample((4, 3), (1, 3), (2, 3), axis=0, n=2),
    Sample((3, 4), (3, 2), given=["append"]),
    Sample((19,), prepend=1),
    Sample((3,), n=0),
    Sample((3, 2), n=5),
    Sample((0, 3)),
)
DIFF_ERRORS = (*AXIS_ERRORS, ErrorCase("-1", (3,), n=-1), ErrorCase("shape", (2, 3), (3, 3)))


def _make_scan_reference(function, identity):
    def compute_reference(x, axis=0, include_initial=False):
        widths = [(int(include_initial and a == axis % x.ndim), 0) for a in range(x.ndim)]
        return np.pad(function(x, axis), widths, constant_values=identity)

    return compute_reference


def _logcumsumexp(x, axis=-1):
    return np.logaddexp.accumulate(x, axis)


def _diff(x, *boundaries, given=("prepend", "append"), **attrs):
    boundaries = {
        name: np.asarray(attrs.pop(name), x.dtype) for name in given if name in attrs
    } | dict(zip(given, boundaries, strict=False))
    return np.diff(x, **boundaries, **attrs)


ROWS = (
    Op("cummin", ALL, SCAN, references.cummin, SCAN_ERRORS, exhaustive=True),
    Op("cummax", ALL, SCAN, references.cummax, SCAN_ERRORS),
    Op("cumulative_sum", ALL, CUMULATIVE, _make_scan_reference(np.cumsum, 0), SCAN_ERRORS, SUM),
    Op(
        "cumulative_prod",
        ALL,
        CUMULATIVE,
        _make_scan_reference(np.cumprod, 1),
        SCAN_ERRORS,
        PRODUCT,
    ),
    Op("logcumsumexp", ALL, LOGCUMSUMEXP, with_float64_inputs(_logcumsumexp), SCAN_ERRORS[1:], SUM),
    Op("diff", ALL, DIFF, _diff, DIFF_ERRORS, SUM, arity=(1, 3)),
)

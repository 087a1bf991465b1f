"""Reductions."""

import numpy as np

from tests.ops.support.comparison import PRODUCT, SUM
from tests.ops.support.dtypes import ALL
from tests.ops.support.rows import Op
from tests.ops.support.samples import ErrorCase, Sample
from tests.ops.table.common import (
    REDUCTION,
    REDUCTION_ERRORS,
    as_axes,
    compute_sum,
    with_float64_inputs,
)

WITH_EMPTY_AXIS = (*REDUCTION, Sample((0, 3), axis=0))
SUM_AND_PROD = (*WITH_EMPTY_AXIS, Sample((3, 4), axis=[]), Sample((3, 4), axis=0, dtype="float64"))
VARIANCE = (*REDUCTION, Sample((4, 3), axis=0, correction=1.5))
EXTREMUM_ERRORS = (
    *REDUCTION_ERRORS,
    ErrorCase("empty", (0, 3), axis=0),
    ErrorCase("empty", (0,)),
)


def _accept_axis_list(function):
    return lambda x, axis=None, **attrs: function(x, axis=as_axes(axis), **attrs)


def _mean(x, **attrs):
    return compute_sum(x, **attrs) / compute_sum(np.ones(x.shape), **attrs)


def _var(x, axis=None, correction=0, keepdims=False):
    squares = (x - _mean(x, axis=axis, keepdims=True)) ** 2
    return compute_sum(squares, axis, keepdims) / (
        compute_sum(np.ones(x.shape), axis, keepdims) - correction
    )


def _std(x, **attrs):
    return np.sqrt(_var(x, **attrs))


def _count_nonzero(x, **attrs):
    return compute_sum(x != 0, **attrs)


def _make_skewed_domain(truth_value):
    """Return a domain in which most rows contain only elements with `truth_value`."""

    def map_to_domain(x):
        is_exception = np.arange(x.size).reshape(x.shape) % 41 == 1
        return [
            np.where(is_exception == truth_value, np.zeros_like(x), x + (x == 0)).astype(x.dtype)
        ]

    return map_to_domain


ROWS = (
    Op("sum", ALL, SUM_AND_PROD, compute_sum, REDUCTION_ERRORS, SUM, exhaustive=True),
    Op("prod", ALL, SUM_AND_PROD, _accept_axis_list(np.prod), REDUCTION_ERRORS, PRODUCT),
    Op("mean", ALL, REDUCTION, with_float64_inputs(_mean), REDUCTION_ERRORS, SUM),
    Op("var", ALL, VARIANCE, with_float64_inputs(_var), REDUCTION_ERRORS, SUM),
    Op("std", ALL, VARIANCE, with_float64_inputs(_std), REDUCTION_ERRORS, SUM),
    Op("max", ALL, REDUCTION, _accept_axis_list(np.max), EXTREMUM_ERRORS),
    Op("min", ALL, REDUCTION, _accept_axis_list(np.min), EXTREMUM_ERRORS),
    Op(
        "any",
        ALL,
        WITH_EMPTY_AXIS,
        _accept_axis_list(np.any),
        REDUCTION_ERRORS,
        domain=_make_skewed_domain(False),
    ),
    Op(
        "all",
        ALL,
        WITH_EMPTY_AXIS,
        _accept_axis_list(np.all),
        REDUCTION_ERRORS,
        domain=_make_skewed_domain(True),
    ),
    Op(
        "count_nonzero",
        ALL,
        WITH_EMPTY_AXIS,
        _count_nonzero,
        REDUCTION_ERRORS,
        domain=_make_skewed_domain(True),
    ),
)

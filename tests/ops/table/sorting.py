"""Sorting and searching."""

import numpy as np

from tests.ops.support.dtypes import ALL, upcast_to_float64
from tests.ops.support.rows import Op
from tests.ops.support.samples import DynamicShapeSample, ErrorCase, Sample, make_indices
from tests.ops.table.common import AXIS_ERRORS, zero_even_elements

SORT = (Sample((3, 19)), Sample((5, 3), axis=0, descending=True), Sample((2, 0)), Sample((0, 2)))
SORT_ERRORS = (*AXIS_ERRORS, ErrorCase("axis", ()))
TOPK = (
    Sample((3, 19), k=4),
    Sample((5, 3), k=5, axis=0, largest=False),
    Sample((100,), k=2),
    Sample((3,), k=0),
    Sample((0, 3), k=1),
)
TOPK_ERRORS = (
    ErrorCase("k is 4", (3,), k=4),
    ErrorCase("k is -1", (3,), k=-1),
    ErrorCase("axis", (), k=1),
)
ARG_EXTREMUM = (
    Sample((3, 19), axis=1),
    Sample((4, 3), keepdims=True),
    Sample(()),
    Sample((0, 3), axis=1),
)
ARG_EXTREMUM_ERRORS = (*AXIS_ERRORS, ErrorCase("empty", (0, 3)), ErrorCase("empty", (3, 0), axis=1))
SEARCH = (
    Sample((19,), (3, 5)),
    Sample((8,), (5,), make_indices(8, 8), side="right"),
    Sample((5,), 1),
    Sample((0,), (3,)),
    Sample((3,), (0,)),
)
SEARCH_ERRORS = (
    ErrorCase("1-d", (2, 3), (3,)),
    ErrorCase("sorter", (3,), (3,), make_indices(3, 2)),
    ErrorCase("side", (3,), (3,), side="up"),
)
NONZERO = (
    DynamicShapeSample((3, 19)),
    DynamicShapeSample((2, 3, 4)),
    DynamicShapeSample((19,)),
    DynamicShapeSample((2, 0)),
)


def _argsort(x, axis=-1, descending=False):
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(_argsort(np.flip(x, axis), axis), axis)


def _sort(x, axis=-1, descending=False):
    return np.take_along_axis(x, _argsort(x, axis, descending), axis)


def _topk(x, k, axis=-1, largest=True):
    indices = _argsort(x, axis, largest).take(np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def _searchsorted(x1, x2, sorter=None, side="left"):
    return np.searchsorted(x1, x2, side, sorter)


def _sort_first_input(x1, x2, *sorter):
    order = np.argsort(upcast_to_float64(x1))
    return (x1, x2, order) if sorter else (np.take_along_axis(x1, order, -1), x2)


ROWS = (
    Op("sort", ALL, SORT, _sort, SORT_ERRORS),
    Op("argsort", ALL, SORT, _argsort, SORT_ERRORS),
    Op("topk", ALL, TOPK, _topk, TOPK_ERRORS),
    Op("argmax", ALL, ARG_EXTREMUM, np.argmax, ARG_EXTREMUM_ERRORS),
    Op("argmin", ALL, ARG_EXTREMUM, np.argmin, ARG_EXTREMUM_ERRORS),
    Op(
        "searchsorted",
        ALL,
        SEARCH,
        _searchsorted,
        SEARCH_ERRORS,
        domain=_sort_first_input,
        selector_indices=(2,),
        arity=(2, 3),
    ),
    Op("nonzero", ALL, NONZERO, np.nonzero, (ErrorCase("0-d", ()),), domain=zero_even_elements),
)

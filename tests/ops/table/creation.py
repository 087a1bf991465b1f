"""Ops that create a tensor from attrs or from another tensor's shape."""

from math import inf

import numpy as np

from tests.ops.support.comparison import MATH
from tests.ops.support.dtypes import ALL, F32, F64, I32, INTEGERS, U8
from tests.ops.support.rows import Op
from tests.ops.support.samples import ErrorCase, Sample
from tests.ops.table.common import map_tensor


def _make_nullary_row(name, samples, reference, error_cases):
    """Return the row of an op without inputs, whose `samples` select the dtypes through attrs."""
    return Op(name, (F64,), samples, reference, error_cases, MATH)


def _make_fill_samples(**fill_attrs):
    return (
        Sample(shape=[3, 19], **fill_attrs),
        Sample(shape=[], dtype="int8", **fill_attrs),
        Sample(shape=19, dtype="bfloat16", **fill_attrs),
        Sample(shape=[2, 0], dtype="uint64", **fill_attrs),
    )


def _make_like_row(name, reference, error_cases=(), **fill_attrs):
    samples = (
        Sample((3, 19), **fill_attrs),
        Sample((), dtype="float16", **fill_attrs),
        Sample((19,), dtype="uint8", **fill_attrs),
        Sample((2, 0), **fill_attrs),
    )
    return Op(name, ALL, samples, reference, error_cases, has_zero_derivatives=True)


def _arange(start, stop=None, step=1, dtype=None):
    return np.arange(*((0, start) if stop is None else (start, stop)), step, dtype=dtype)


def _eye(n_rows, n_cols=None, k=0, dtype=None):
    return np.eye(n_rows, n_cols, k, dtype)


def _one_hot(indices, num_classes, dtype="int64"):
    return np.eye(num_classes, dtype=dtype)[indices]


def _map_to_class_indices(x):
    return [map_tensor(x, lambda x: x % 5 if x.dtype.kind == "u" else x % 10 - 5)]


CREATION_ERRORS = (
    ErrorCase("-1", shape=[2, -1]),
    ErrorCase("shape"),
    ErrorCase("dtype", shape=2, dtype="x"),
)
FULL = (
    *_make_fill_samples(fill_value=7),
    Sample(shape=2, fill_value=True),
    Sample(shape=2, fill_value=-0.5),
)
FULL_ERRORS = (
    ErrorCase("300", shape=2, fill_value=300, dtype="uint8"),
    ErrorCase("1.5", shape=2, fill_value=1.5, dtype="int32"),
    ErrorCase("fill_value", shape=2),
)
ARANGE = (
    Sample(start=19),
    Sample(start=100, stop=-100, step=-7, dtype="int8"),
    Sample(start=0.5, stop=5, step=0.25),
    Sample(start=1, stop=20, dtype="float16"),
    Sample(start=3, stop=1),
)
ARANGE_ERRORS = (
    ErrorCase("step", start=1, stop=2, step=0),
    ErrorCase("finite", start=inf),
    ErrorCase("299", start=300, dtype="uint8"),
)
LINSPACE = (
    Sample(start=1, stop=2.5, num=19),
    Sample(start=7, stop=1, num=5, endpoint=False, dtype="float32"),
    *(Sample(start=1, stop=2, num=num) for num in (0, 1)),
)
EYE = (
    Sample(n_rows=3),
    Sample(n_rows=3, n_cols=19, k=2, dtype="bool"),
    Sample(n_rows=4, n_cols=3, k=-9, dtype="int16"),
    Sample(n_rows=2, n_cols=0),
)
TRIANGLE = (Sample((3, 19)), Sample((2, 4, 3), k=-1), Sample((3, 4), k=9), Sample((2, 0)))
MESHGRID = (
    Sample((3,), (19,)),
    Sample((2,), (3,), (4,), indexing="ij"),
    Sample((3,)),
    Sample((3,), (0,)),
)
ONE_HOT = (
    Sample((3, 19), num_classes=5),
    Sample((), num_classes=19, dtype="float16"),
    Sample((2, 0), num_classes=0, dtype="bool"),
)
ONE_HOT_ERRORS = (
    ErrorCase("integers", np.ones(2, F32), num_classes=3),
    ErrorCase("-1", np.ones(2, I32), num_classes=-1),
)

ROWS = (
    _make_nullary_row("full", FULL, np.full, FULL_ERRORS),
    _make_nullary_row("zeros", _make_fill_samples(), np.zeros, CREATION_ERRORS),
    _make_nullary_row("ones", _make_fill_samples(), np.ones, CREATION_ERRORS),
    _make_nullary_row("empty", _make_fill_samples(), np.zeros, CREATION_ERRORS),
    _make_nullary_row("arange", ARANGE, _arange, ARANGE_ERRORS),
    _make_nullary_row(
        "linspace", LINSPACE, np.linspace, (ErrorCase("num", start=0, stop=1, num=-1),)
    ),
    _make_nullary_row("eye", EYE, _eye, (ErrorCase("-1", n_rows=-1),)),
    _make_like_row(
        "full_like", np.full_like, (ErrorCase("300", np.ones(2, U8), fill_value=300),), fill_value=1
    ),
    _make_like_row("zeros_like", np.zeros_like),
    _make_like_row("ones_like", np.ones_like),
    _make_like_row("empty_like", np.zeros_like),
    Op("tril", ALL, TRIANGLE, np.tril, (ErrorCase("(3,)", (3,)),)),
    Op("triu", ALL, TRIANGLE, np.triu, (ErrorCase("(3,)", (3,)),)),
    Op(
        "meshgrid",
        ALL,
        MESHGRID,
        lambda *xs, **attrs: tuple(np.meshgrid(*xs, **attrs)),
        (ErrorCase("1-d", (2, 3)),),
        arity=(0, None),
        promotes_dtypes=False,
    ),
    Op("one_hot", INTEGERS, ONE_HOT, _one_hot, ONE_HOT_ERRORS, domain=_map_to_class_indices),
)

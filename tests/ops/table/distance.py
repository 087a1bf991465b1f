"""Pairwise distances between rows."""

from math import inf, nan

import numpy as np

from tests.ops.support import references
from tests.ops.support.comparison import DISTANCE, SUM
from tests.ops.support.dtypes import ALL, FLOATS
from tests.ops.support.rows import Op
from tests.ops.support.samples import ErrorCase, Sample

CDIST = (
    Sample((3, 5), (4, 5)),
    Sample((2, 1, 3, 5), (3, 4, 5), p=3),
    *(Sample((3, 5), (4, 5), p=p) for p in (0, 0.5, 1, 2.5, inf)),
    Sample((0, 5), (4, 5)),
    Sample((3, 0), (4, 0)),
)
CDIST_ERRORS = (
    ErrorCase("(4, 6)", (3, 5), (4, 6)),
    ErrorCase("(4, 1)", (3, 5), (4, 1)),
    ErrorCase("(5,)", (5,), (4, 5)),
    ErrorCase("broadcast", (2, 3, 5), (3, 4, 5)),
    ErrorCase("-0.5", (3, 5), (4, 5), p=-0.5),
    ErrorCase("nan", (3, 5), (4, 5), p=nan),
)

CDIST_GRAD = (
    Sample((3, 4), (3, 5), (4, 5), (3, 4)),
    Sample((2, 3, 3, 4), (2, 1, 3, 5), (3, 4, 5), (2, 3, 3, 4), p=3),
    *(Sample((3, 4), (3, 5), (4, 5), (3, 4), p=p) for p in (0, 0.5, 1, 2.5)),
    Sample((3, 0), (3, 5), (0, 5), (3, 0)),
)
CDIST_GRAD_ERRORS = (
    ErrorCase("(4, 3)", (4, 3), (3, 5), (4, 5), (3, 4)),
    ErrorCase("(1, 4)", (3, 4), (3, 5), (4, 5), (1, 4)),
    ErrorCase("(4, 6)", (3, 4), (3, 5), (4, 6), (3, 4)),
    ErrorCase("-0.5", (3, 4), (3, 5), (4, 5), (3, 4), p=-0.5),
)


PDIST = (Sample((4, 5)), Sample((2, 7, 3), p=1), Sample((1, 5)), Sample((0, 5)), Sample((3, 0)))
PDIST_ERRORS = (ErrorCase("(5,)", (5,)), ErrorCase("-0.5", (3, 5), p=-0.5))


def _make_dist_positive(grad, x1, x2, dist):
    return grad, x1, x2, (np.abs(dist) + 1).astype(dist.dtype)


def _pdist(x, p=2):
    return references.cdist(x, x, p)[..., *np.triu_indices(x.shape[-2], 1)]


ROWS = (
    Op("cdist", ALL, CDIST, references.cdist, CDIST_ERRORS, DISTANCE, exhaustive=True),
    Op(
        "cdist_grad",
        FLOATS,
        CDIST_GRAD,
        references.cdist_grad,
        CDIST_GRAD_ERRORS,
        SUM,
        _make_dist_positive,
    ),
    Op("pdist", ALL, PDIST, _pdist, PDIST_ERRORS, DISTANCE),
)

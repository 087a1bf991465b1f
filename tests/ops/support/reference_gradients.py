"""Closed-form gradients, for non-differentiable points and for large inputs.

Finite differences cannot check either.
"""

import numpy as np

from tests.ops.support import references
from tests.ops.support.dtypes import round_to_dtype, upcast_to_float64
from tests.ops.support.references import sum_to


def compute_expected_gradients(name, inputs, sens, **attrs):
    """Return each input's gradient, computed in float64 and rounded to that input's dtype."""
    with np.errstate(all="ignore"):
        gradients = _RULES[name](upcast_to_float64(sens), *map(upcast_to_float64, inputs), **attrs)
    return tuple(round_to_dtype(g, x.dtype) for g, x in zip(gradients, inputs, strict=True))


def _differentiate_add(sens, a, b):
    return sum_to(sens, a.shape), sum_to(sens, b.shape)


def _make_extremum_rule(is_unselected):
    def differentiate(sens, a, b):
        cotangent = np.where(a == b, sens / 2, sens)
        return [
            sum_to(np.where(is_unselected(x, y), 0, cotangent), x.shape)
            for x, y in ((a, b), (b, a))
        ]

    return differentiate


def _make_scan_rule(reference):
    def differentiate(sens, x, axis=0):
        _, indices = reference(x, axis)
        return [
            _scatter_to_sources(sens, np.take_along_axis(_make_element_ids(x), indices, axis), x)
        ]

    return differentiate


def _differentiate_pad(sens, x, paddings, mode="constant", value=0):
    return [_scatter_to_sources(sens, references.pad(_make_element_ids(x), paddings, mode), x)]


def _make_element_ids(x):
    """Return an id for each element of `x`. Ids start at 1, so that 0 can mean no element."""
    return np.arange(1, x.size + 1).reshape(x.shape)


def _scatter_to_sources(sens, source_ids, x):
    return np.bincount(source_ids.ravel(), sens.ravel(), x.size + 1)[1:].reshape(x.shape)


def _differentiate_cdist(sens, x1, x2, p=2):
    dist = references.cdist(x1, x2, p)
    return (
        references.cdist_grad(sens, x1, x2, dist, p),
        references.cdist_grad(sens.swapaxes(-1, -2), x2, x1, dist.swapaxes(-1, -2), p),
    )


_RULES = {
    "add": _differentiate_add,
    "minimum": _make_extremum_rule(np.greater),
    "maximum": _make_extremum_rule(np.less),
    "cummin": _make_scan_rule(references.cummin),
    "cummax": _make_scan_rule(references.cummax),
    "pad": _differentiate_pad,
    "cdist": _differentiate_cdist,
}

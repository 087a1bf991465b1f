"""Distance gradients whose intermediate values leave the dtype's range."""

from decimal import Decimal
from itertools import product

import numpy as np
import pytest

from tests.ops.support.dtypes import F32, F64


def compute_exact_gradient(x1, x2, weight, p):
    """Return `weight` times the gradient for `x1` of its distance to the vector `x2`."""
    gaps = [Decimal(float(a)) - Decimal(float(b)) for a, b in zip(x1, x2, strict=True)]
    p = Decimal(p)
    distance = sum(abs(gap) ** p for gap in gaps) ** (1 / p)
    slopes = [(abs(gap) / distance) ** (p - 1) for gap in gaps]
    weight = Decimal(float(weight))
    return [float(weight * slope.copy_sign(gap)) for slope, gap in zip(slopes, gaps, strict=True)]


def make_extreme_pairs(dtype):
    """Return arrays of first vectors, second vectors and cotangents, near both ends of `dtype`."""
    info = np.finfo(dtype)
    large, small = float(info.max) / 4, float(info.tiny)
    scales = [4 * float(info.smallest_subnormal), small, small**0.5, 1, large**0.5, large]
    pairs = [([3 * a, 2.5 * b], [-3 * a, -2 * b]) for a, b in product(scales, repeat=2)]
    cases = [(*pair, weight) for pair in pairs for weight in (small, 1, 3.5 * large)]
    return [np.array(column, dtype) for column in zip(*cases, strict=True)]


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("p", [0.5, 1.5, 2, 3])
@pytest.mark.parametrize("row_count", [1, 2])
def test_cdist_gradient_matches_exact_arithmetic(client, dtype, p, row_count):
    x1, x2, weights = make_extreme_pairs(dtype)
    sens = np.zeros((len(weights), row_count, row_count), dtype)
    sens[:, 0, 0] = weights
    rows1, rows2 = (np.repeat(x[:, None], row_count, axis=1) for x in (x1, x2))
    gradients = client.grad("cdist", rows1, rows2, sens=sens, p=p)
    with np.errstate(over="ignore"):
        expected = np.array(
            [compute_exact_gradient(*case, p) for case in zip(x1, x2, weights, strict=True)], dtype
        )
    info = np.finfo(dtype)
    atol = 16 * info.smallest_subnormal
    if p > 2 and row_count > 1:
        # A sum over pairs drops a term whose power of the difference underflows.
        atol = np.maximum(atol, atol * weights[:, None])
    for gradient, sign in zip(gradients, (1, -1), strict=True):
        is_close = np.isclose(gradient[:, 0], sign * expected, 16 * info.eps, atol)
        assert is_close.all(), (x1[~is_close.all(1)], weights[~is_close.all(1)])


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_pdist_gradient_and_cdist_grad_accept_overflowing_difference(client, dtype):
    large = np.finfo(dtype).max
    x = np.array([[large, 0], [-large, 0]], dtype)
    assert client.grad("pdist", x).tolist() == [[1, 0], [-1, 0]]
    weight, distance = np.ones((1, 1), dtype), np.full((1, 1), large)
    assert client.run("cdist_grad", weight, x[:1], x[1:], distance).tolist() == [[2, 0]]

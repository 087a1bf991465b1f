"""Products, accumulations and differences whose intermediate values leave the dtype's range."""

from fractions import Fraction
from itertools import accumulate
from math import inf, nan, prod
from operator import mul

import numpy as np
import pytest

from tests.ops.support.comparison import EQUAL, assert_matches
from tests.ops.support.dtypes import F32, F64

parametrize_dtypes = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


def round_fractions(values, dtype):
    """Round the exact `values`, a nested list, to `dtype`."""

    def round_fraction(value):
        return float(value) if abs(value) < 2**1024 else inf if value > 0 else -inf

    with np.errstate(over="ignore"):
        return np.vectorize(round_fraction, [float])(np.array(values, object)).astype(dtype)


def to_fractions(x):
    return [[Fraction(float(value)) for value in row] for row in x]


def make_extreme_rows(rng, dtype):
    """Return positive rows whose partial products leave float64's range and return, and others."""
    limit = np.finfo(dtype).maxexp - 4
    excursion = np.repeat([limit, -limit], 10)
    exponents = [excursion, -excursion, excursion * 0, np.abs(excursion), -np.abs(excursion)]
    exponents += [rng.permutation(excursion) for _ in range(8)]
    exponents += [rng.integers(-limit, limit, 20) for _ in range(8)]
    rows = np.ldexp(rng.uniform(1, 2, (len(exponents), 20)), exponents).astype(dtype)
    rows[-2:, 7] = 0
    return rows


def assert_close(actual, expected):
    info = np.finfo(actual.dtype)
    expected = round_fractions(expected, actual.dtype)
    np.testing.assert_allclose(actual, expected, 16 * info.eps, 16 * info.smallest_subnormal)


def differentiate_product(row, index):
    return prod(row[:index]) * prod(row[index + 1 :])


@parametrize_dtypes
def test_prod_and_gradient_match_exact_arithmetic(client, rng, dtype):
    x = make_extreme_rows(rng, dtype)
    sens = rng.permutation(x[:, 0])
    value, gradient = client.value_and_grad("prod", x, sens=sens, axis=1)
    rows, (weights,) = to_fractions(x), to_fractions([sens])
    assert_close(value, [prod(row) for row in rows])
    expected = [
        [weight * differentiate_product(row, i) for i in range(len(row))]
        for weight, row in zip(weights, rows, strict=True)
    ]
    assert_close(gradient, expected)


@parametrize_dtypes
@pytest.mark.parametrize("axis", [0, 1])
def test_cumulative_prod_and_derivatives_match_exact_arithmetic(client, rng, dtype, axis):
    def orient(rows):
        return rows if axis else rows.T

    x = make_extreme_rows(rng, dtype)
    seeds = np.concatenate([np.ones_like(x[:8]), rng.permuted(x[8:], axis=1)])
    value, gradient = client.value_and_grad(
        "cumulative_prod", orient(x), sens=orient(seeds), axis=axis
    )
    _, tangent = client.jvp("cumulative_prod", orient(x), tangents=(orient(seeds),), axis=axis)
    for index, (row, seed) in enumerate(zip(to_fractions(x), to_fractions(seeds), strict=True)):
        jacobian = np.zeros((len(row), len(row)), object)
        for i, j in zip(*np.tril_indices(len(row)), strict=True):
            jacobian[i, j] = differentiate_product(row[: i + 1], j)
        assert_close(orient(value)[index], list(accumulate(row, mul)))
        assert_close(orient(gradient)[index], np.array(seed) @ jacobian)
        assert_close(orient(tangent)[index], jacobian @ np.array(seed))


def test_cumulative_prod_recovers_from_gradual_underflow(client):
    x = np.repeat([0.5, -2.0], 3000)
    assert client.run("cumulative_prod", x)[-3:].tolist() == [0.25, -0.5, 1]


def test_prod_gradient_is_product_of_other_elements_at_infinity(client):
    assert_matches(client.grad("prod", np.array([inf, 0, 3])), np.array([0, inf, nan]), EQUAL)


@parametrize_dtypes
def test_cumulative_sum_and_gradient_recover_from_overflow(client, tile_row, dtype):
    large = 2.0 ** (np.finfo(dtype).maxexp - 1)
    x = tile_row([large, large, -large, -large], dtype)
    value, gradient = client.value_and_grad("cumulative_sum", x, sens=x)
    assert_matches(value, tile_row([large, inf, large, 0], dtype), EQUAL)
    assert_matches(gradient, tile_row([0, -large, -inf, -large], dtype), EQUAL)


@pytest.mark.parametrize("dtype", [np.float16, F32, F64])
def test_second_difference_and_gradient_recover_from_overflow(client, dtype):
    unit = 2.0 ** (np.finfo(dtype).maxexp - 2)
    x = np.array([-3 * unit, 1.5 * unit, 3 * unit], dtype)
    assert client.run("diff", x, n=2).tolist() == [-3 * unit]
    assert client.grad("diff", np.zeros(5, dtype), sens=x, n=2)[2] == -3 * unit


@parametrize_dtypes
def test_scatter_add_recovers_from_overflow(client, dtype):
    large = np.finfo(dtype).max
    x, updates = np.array([[-large, 1], [large, large]], dtype)
    assert client.run("scatter_add", x, np.array([0, 0]), updates).tolist() == [large, 1]

"""Edge cases of cdist's gradient, and of cdist_grad, which takes the distances as an input."""

from math import inf

import numpy as np
import pytest

from tests.ops.support.checks import check_gradients, check_values
from tests.ops.support.comparison import DISTANCE, EQUAL, SUM, assert_matches
from tests.ops.support.dtypes import F32, F64, HALF_FLOATS, round_to_dtype
from tests.ops.support.samples import make_random_sampler, make_small_integer_sampler
from tests.ops.table import OPS_BY_NAME

EXTREME_EXPONENTS = [(F32, 120), (F32, -70), (F32, -120), (F64, 1000), (F64, -530), (F64, -1000)]


@pytest.fixture(params=[(3, 4, 5), (67, 131, 35)], ids=["small", "large"])
def make_points(request, rng):
    """A factory of `(sens, x1, x2)`, with ties, zero differences and one pair of equal rows."""
    n, m, d = request.param

    def make_operands(dtype, exponent=0):
        x1, x2 = (
            np.ldexp(make_small_integer_sampler(rng)((row_count, d), dtype), exponent)
            for row_count in (n, m)
        )
        x1[-1] = x2[1]
        return make_random_sampler(rng)((n, m), dtype), x1, x2

    return make_operands


@pytest.fixture
def make_batch(tile_row):
    """A factory of batches of identical single-row matrices."""
    return lambda row, dtype=F32: tile_row(row, dtype).reshape(-1, 1, len(row))


@pytest.mark.parametrize("p", [0, 0.5, 1, 1.5, 2, 3, inf])
def test_zero_distances_and_differences_contribute_zero(mode_client, make_points, p):
    sens, x1, x2 = make_points(F32)
    check_gradients(mode_client, "cdist", x1, x2, sens=sens, p=p, tolerance=SUM)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, inf])
def test_tangent_is_zero_at_zero_distance(client, make_batch, p):
    x = make_batch([1, 2, 3])
    _, tangent = client.jvp("cdist", x, x, tangents=(x, -x), p=p)
    assert_matches(tangent, make_batch([0]), EQUAL)


def test_infinity_norm_splits_cotangent_among_tied_maxima(mode_client, make_batch):
    x1, x2, expected = (
        make_batch([6, -4, 6, 2, 6]),
        make_batch([1] * 5),
        make_batch([2, -2, 2, 0, 2]),
    )
    gradients = mode_client.grad("cdist", x1, x2, sens=make_batch([8]), p=inf)
    assert_matches(gradients, (expected, -expected), EQUAL)


@pytest.mark.parametrize("dtype", [*HALF_FLOATS, F32], ids=str)
def test_infinity_norm_selects_maximum_when_distance_is_rounded(client, make_batch, dtype):
    x1, x2, expected = (make_batch(row, dtype) for row in ([1000, 1], [0.001, 0], [1, 0]))
    assert_matches(client.grad("cdist", x1, x2, p=inf), (expected, -expected), EQUAL)


@pytest.mark.parametrize("p", [1.5, 2, 3])
@pytest.mark.parametrize(("dtype", "exponent"), EXTREME_EXPONENTS, ids=str)
class TestExtremeScales:
    def test_gradient_matches_reference(self, client, make_points, dtype, exponent, p):
        sens, x1, x2 = make_points(dtype, exponent - 2)
        check_gradients(client, "cdist", x1, x2, sens=sens, p=p, tolerance=SUM)

    def test_cdist_grad_matches_reference(self, client, make_points, dtype, exponent, p):
        sens, x1, x2 = make_points(dtype, exponent - 2)
        (dist,) = OPS_BY_NAME["cdist"].compute_expected([x1, x2], {"p": p})
        check_values(client, "cdist_grad", sens, x1, x2, dist, p=p)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_euclidean_gradient_at_subnormal_distance(client, make_batch, dtype):
    x1 = make_batch([5, -12], dtype) * np.finfo(dtype).smallest_subnormal
    expected = make_batch([5 / 13, -12 / 13], dtype)
    assert_matches(client.grad("cdist", x1, np.zeros_like(x1)), (expected, -expected), DISTANCE)


@pytest.mark.parametrize(("scale", "sens"), [(1e-15, 1e30), (1e15, 1e-30), (1e15, 1e30)])
def test_extreme_cotangent_causes_no_intermediate_overflow_or_underflow(
    client, make_batch, scale, sens
):
    x1, expected = (
        make_batch([5 * scale, -12 * scale]),
        make_batch([5 / 13 * sens, -12 / 13 * sens]),
    )
    gradients = client.grad("cdist", x1, np.zeros_like(x1), sens=make_batch([sens]))
    assert_matches(gradients, (expected, -expected), DISTANCE)


def test_gradient_when_large_p_overflows_powers(client, make_points):
    sens, x1, x2 = make_points(F32, 10)
    check_gradients(client, "cdist", x1, x2, sens=sens, p=20, tolerance=SUM)


def test_gradient_for_near_duplicates_with_large_offset(client, make_points):
    sens, x1, x2 = make_points(F32, -8)
    check_gradients(client, "cdist", x1 + 2**14, x2 + 2**14, sens=sens, tolerance=SUM)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, inf])
def test_cdist_grad_uses_supplied_dist_and_skips_its_zeros(mode_client, rng, make_points, p):
    grad, x1, x2 = make_points(F32)
    dist = round_to_dtype(rng.integers(0, 10, grad.shape), F32)
    dist[0, 0], grad[0, 0] = 0, inf
    check_values(mode_client, "cdist_grad", grad, x1, x2, dist, p=p)


def test_infinity_norm_cdist_grad_has_nonzero_derivative_only_for_grad(client, make_batch):
    inputs = make_batch([3]), make_batch([5, -5, 9]), make_batch([0, 0, 0]), make_batch([5])
    gradients = client.grad("cdist_grad", *inputs, sens=make_batch([8, 2, 1]), p=inf)
    assert_matches(gradients, (make_batch([3]), *map(np.zeros_like, inputs[1:])), EQUAL)


@pytest.mark.parametrize(
    ("dtype", "difference", "p", "expected"),
    [
        (np.float32, [3e38, 3e38], 2, [0.5**0.5] * 2),
        (np.float64, [1.7e308, 1.7e308], 3, [0.5 ** (2 / 3)] * 2),
        (np.float32, [1e-45, 1e-45], 2, [0.5**0.5] * 2),
        (np.float64, [5e-324, 5e-324], 2, [0.5**0.5] * 2),
        (np.float32, [3, 3, 1], 1e8, [0.5, 0.5, 0]),
        (np.float64, [3, 3, 1], 1e18, [0.5, 0.5, 0]),
        (np.float64, [1e-300, 1e300], 0.5, [1e300, 1]),
    ],
)
def test_gradient_when_distance_overflows_or_loses_precision(
    mode_client, dtype, difference, p, expected
):
    x = np.array([difference], dtype)
    da, db = mode_client.grad("cdist", x, np.zeros_like(x), p=p)
    np.testing.assert_allclose([da[0], -db[0]], [expected] * 2, rtol=1e-6)


def test_distance_equals_only_nonzero_difference_for_very_small_p(client):
    assert client.run("cdist", np.array([[0, 7.3]]), np.zeros((1, 2)), p=1e-18) == 7.3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("p", [0.9, 1.25, 1.5, 2])
def test_p_norm_gradient_at_subnormal_distance(client, dtype, p):
    x = np.full((1, 2), np.finfo(dtype).smallest_subnormal)
    actual = client.grad("cdist", x, np.zeros((2, 2), dtype), p=p, wrt=0)
    np.testing.assert_allclose(actual, 2 * 2 ** (1 / p - 1), rtol=1e-6)

"""Accuracy and edge cases of cdist's values."""

from math import inf, nan

import numpy as np
import pytest

from tests.ops.support.checks import check_values
from tests.ops.support.comparison import DISTANCE, Tolerance, assert_matches
from tests.ops.support.dtypes import BF16, F16, F32, F64, HALF_FLOATS, I64, U64
from tests.ops.support.samples import make_random_sampler

parametrize_sizes = pytest.mark.parametrize(
    ("n", "m", "d"), [(3, 4, 5), (131, 197, 35)], ids=["small", "large"]
)
parametrize_norms = pytest.mark.parametrize("p", [1, 2, 2.5, 3, inf])
parametrize_precisions = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


@parametrize_norms
@parametrize_precisions
class TestWithin16Ulps:
    def test_many_features(self, client, rng, p, dtype):
        sampler, d = make_random_sampler(rng), 2**17 + 5
        x1, x2 = sampler((2, d), dtype), sampler((3, d), dtype)
        # Equal terms always round in the same direction: the worst case for a sequential sum.
        x1[0], x2[0] = 0.1, 0
        check_values(client, "cdist", x1, x2, p=p)

    @parametrize_sizes
    def test_near_duplicates_with_large_offset(self, client, rng, p, dtype, n, m, d):
        centers = rng.uniform(-1e4, 1e4, (2, d)).astype(dtype)
        x1, x2 = (centers[np.arange(row_count) % 2] for row_count in (n, m))
        x1 += np.spacing(x1) * rng.integers(-3, 4, x1.shape).astype(dtype)
        x1[-1] = x2[0]
        check_values(client, "cdist", x1, x2, p=p)

    @parametrize_sizes
    def test_powers_that_overflow_or_underflow(self, client, rng, p, dtype, n, m, d):
        info = np.finfo(dtype)
        exponents = [info.maxexp - 12, info.minexp - 8, info.minexp // 2 - 8, info.minexp // 3, 0]
        x1, x2 = (
            np.ldexp(
                rng.standard_normal((row_count, d)), np.resize(exponents, (row_count, 1))
            ).astype(dtype)
            for row_count in (n, m)
        )
        check_values(client, "cdist", x1, x2, p=p)

    @parametrize_sizes
    def test_one_extreme_pair_among_typical_pairs(self, client, rng, p, dtype, n, m, d):
        x1, x2 = make_random_sampler(rng)((n, d), dtype), make_random_sampler(rng)((m, d), dtype)
        x1[-1], x2[-2] = np.finfo(dtype).smallest_subnormal, 0
        x1[0, -1] = np.finfo(dtype).max / 2
        check_values(client, "cdist", x1, x2, p=p)


@parametrize_sizes
@parametrize_precisions
@pytest.mark.parametrize("p", [1.001, 17, 300.5, 1e6])
def test_error_is_within_16_ulps_for_any_p_above_one(client, rng, p, dtype, n, m, d):
    x1, x2 = (rng.uniform(-50, 50, (row_count, d)).astype(dtype) for row_count in (n, m))
    check_values(client, "cdist", x1, x2, p=p)


@parametrize_sizes
@pytest.mark.parametrize("p", [0, 2])
@pytest.mark.parametrize(("dtype", "origin"), [(I64, -(2**62)), (U64, 2**64 - 9)], ids=str)
def test_differences_of_large_integers_are_exact(client, rng, dtype, origin, p, n, m, d):
    x1, x2 = (rng.integers(origin, origin + 9, (row_count, d), dtype) for row_count in (n, m))
    check_values(client, "cdist", x1, x2, p=p)


@parametrize_sizes
@pytest.mark.parametrize(("dtype", "scale"), [(F16, 1e3), (F16, 1e-6), (BF16, 1e30), (BF16, 1e-30)])
def test_half_distance_whose_square_is_out_of_range(client, rng, dtype, scale, n, m, d):
    x1, x2 = ((scale * rng.standard_normal((row_count, d))).astype(dtype) for row_count in (n, m))
    check_values(client, "cdist", x1, x2, tolerance=Tolerance(ulps=1))


@pytest.mark.parametrize("dtype", HALF_FLOATS, ids=str)
def test_half_types_accumulate_in_wider_dtype(client, dtype):
    x1, x2 = np.ones((2, 2**18), dtype), np.zeros((3, 2**18), dtype)
    assert_matches(client.run("cdist", x1, x2), np.full((2, 3), 2**9, dtype))


def test_p_zero_counts_differing_coordinates(client, tile_row):
    x1, x2 = tile_row([0.0, 2.0**-149, 4, 1e38, inf], F32), tile_row([-0.0, 0, 4, -3e38, 1], F32)
    expected = np.full((1, 1), 3 * x1.size // 5, F32)
    assert_matches(client.run("cdist", x1[None], x2[None], p=0), expected)


@parametrize_sizes
@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, inf])
def test_nan_propagates_only_to_pairs_that_contain_it(client, rng, p, n, m, d):
    x1, x2 = make_random_sampler(rng)((n, d), F32), make_random_sampler(rng)((m, d), F32)
    x1[0, 0] = x1[-1, -1] = x2[1, d // 2] = nan
    x2[2, 1] = inf
    check_values(client, "cdist", x1, x2, p=p)


@parametrize_norms
def test_infinite_difference_returns_inf_and_equal_infinities_return_nan(client, tile_row, p):
    x1, x2 = np.array([[2, -inf]], F32), tile_row([5, 5, 5, -inf, 5, inf], F32).reshape(-1, 2)
    assert_matches(client.run("cdist", x1, x2, p=p), tile_row([inf, nan, inf], F32)[None], DISTANCE)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, inf])
@pytest.mark.parametrize("d", [0, 35])
def test_equal_or_empty_rows_have_zero_distance(client, p, d):
    x = np.full((19, d), 1234.567, F32)
    assert_matches(client.run("cdist", x, x, p=p), np.zeros((19, 19), F32))


@pytest.mark.parametrize("p", [1.5, 2, 3])
def test_large_input_distinguishes_equal_from_nearly_equal_rows(client, p):
    x = np.random.default_rng(0).standard_normal((200, 3), np.float32)
    x[:2] = [[1, 0, 1e-36], [1, 0, 3e-36]]
    actual = client.run("cdist", x, x, p=p)
    assert not actual.diagonal().any()
    np.testing.assert_allclose(actual[0, 1], 2e-36, rtol=1e-6)

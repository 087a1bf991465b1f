"""Edge cases of reductions and prefix scans: accuracy, zeros, ties, NaN and infinities."""

from math import inf, nan

import numpy as np
import pytest

from tests.ops.support.checks import check_values
from tests.ops.support.comparison import EQUAL, SUM, Tolerance, assert_matches
from tests.ops.support.dtypes import F32, F64, HALF_FLOATS, I8, U64, round_to_dtype
from tests.ops.support.samples import make_small_integer_sampler

LONG_AXIS_LENGTH = 2**19 + 7
PAIRWISE = Tolerance(ulps=32)
# A short row, a row that is split across threads, and many rows along each axis of a matrix.
LAYOUTS = [((7,), 0), ((LONG_AXIS_LENGTH,), 0), ((67, 4099), 1), ((4099, 67), 0)]
parametrize_layouts = pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)


def view_as_rows(x, axis):
    """Return a view of `x` with one row for each 1-d slice along `axis`."""
    return np.atleast_2d(np.moveaxis(x, axis, -1))


def insert_at_random(rng, x, axis, value):
    """Write `value` into the slices of `x` along `axis`: twice, once, not at all, and so on."""
    for row_index, row in enumerate(view_as_rows(x, axis)):
        row[rng.choice(row.size, 2 - row_index % 3, replace=False)] = value
    return x


class TestAccuracy:
    def test_cumulative_sum_of_ones_exceeds_float32_integer_range(self, client):
        actual = client.run("cumulative_sum", np.ones(2**25, I8), dtype="float32")
        assert_matches(actual[3::4], np.arange(4, 2**25 + 1, 4).astype(F32))

    @parametrize_layouts
    def test_float32_cumulative_sum_has_bounded_error(self, mode_client, shape, axis):
        x = np.full(shape, 0.1, F32)
        expected = np.cumsum(x, axis, F64).astype(F32)
        assert_matches(mode_client.run("cumulative_sum", x, axis=axis), expected, PAIRWISE)
        gradient = mode_client.grad("cumulative_sum", x, sens=x, axis=axis)
        assert_matches(gradient, np.flip(expected, axis), PAIRWISE)

    @parametrize_layouts
    def test_float64_cumulative_sum_has_bounded_error(self, client, shape, axis):
        x = np.full(shape, 0.1)
        expected = np.cumsum(np.ones(shape), axis) * 0.1
        assert_matches(client.run("cumulative_sum", x, axis=axis), expected, PAIRWISE)

    @parametrize_layouts
    def test_cumulative_sum_propagates_infinities(self, client, rng, shape, axis):
        x = insert_at_random(
            rng,
            insert_at_random(rng, make_small_integer_sampler(rng)(shape, F64), axis, inf),
            axis,
            -inf,
        )
        check_values(client, "cumulative_sum", x, axis=axis, tolerance=EQUAL)

    @pytest.mark.parametrize("dtype", HALF_FLOATS, ids=str)
    def test_half_types_are_rounded_once(self, client, dtype):
        x = np.full(3001, 3 * 2.0**-6, dtype)
        check_values(client, "cumulative_sum", x, tolerance=EQUAL)
        check_values(client, "scatter_add", x[:2], np.zeros(x.shape, I8), x, tolerance=EQUAL)

    def test_scatter_add_of_ones_exceeds_float32_integer_range(self, client):
        actual = client.run("scatter_add", np.zeros(2, F32), np.ones(2**25, I8), 1)
        assert_matches(actual, np.array([0, 2**25], F32))

    @pytest.mark.parametrize("dtype", [F32, F64], ids=str)
    @pytest.mark.parametrize(
        ("count", "length"), [(1000, 3), (LONG_AXIS_LENGTH, 3), (LONG_AXIS_LENGTH, 2**16)]
    )
    def test_scatter_add_has_bounded_error(self, client, rng, dtype, count, length):
        indices, updates = rng.integers(0, 3, count), np.full(count, 0.1, dtype)
        expected = round_to_dtype(np.bincount(indices, minlength=length) * float(updates[0]), dtype)
        zeros = np.zeros(length, dtype)
        assert_matches(client.run("scatter_add", zeros, indices, updates), expected, PAIRWISE)
        assert_matches(client.grad("take", zeros, indices, sens=updates), expected, PAIRWISE)

    @parametrize_layouts
    def test_variance_is_accurate_with_large_mean(self, client, rng, shape, axis):
        x = (rng.standard_normal(shape) + 1e6).astype(F32)
        check_values(client, "var", x, axis=axis)
        check_values(client, "layer_norm", x, axis=axis)

    def test_std_of_equal_elements_has_zero_value_and_gradient(self, mode_client):
        x = np.tile(np.linspace(0.1, 1, 10, dtype=F32)[:, None], 7)
        actual = mode_client.value_and_grad("std", x, axis=1)
        assert_matches(actual, (np.zeros(10, F32), np.zeros_like(x)), EQUAL)


@parametrize_layouts
class TestProductsWithZeros:
    @pytest.fixture
    def x(self, rng, shape, axis):
        x = rng.choice(np.array([-1, 1], F32), shape)
        return insert_at_random(rng, insert_at_random(rng, x, axis, 3), axis, 0)

    def test_prod_gradient_is_exclusive_product(self, mode_client, x, axis):
        is_zero = x == 0
        nonzero_factors = np.where(is_zero, 1, x)
        has_other_zero = is_zero.sum(axis, keepdims=True) > is_zero
        expected = np.where(
            has_other_zero, 0, nonzero_factors.prod(axis, keepdims=True) / nonzero_factors
        )
        assert_matches(mode_client.grad("prod", x, axis=axis), expected, EQUAL)

    def test_cumulative_prod_gradient_is_exact(self, mode_client, rng, x, axis):
        sens, expected = make_small_integer_sampler(rng)(x.shape, F32), np.zeros_like(x)
        for row, weights, gradient in zip(
            *(view_as_rows(y, axis) for y in (x, sens, expected)), strict=True
        ):
            first_zero, second_zero, *_ = *np.flatnonzero(row == 0), row.size, row.size
            suffix_sums = np.cumsum((weights * np.cumprod(row))[::-1])[::-1]
            gradient[:first_zero] = suffix_sums[:first_zero] / row[:first_zero]
            if first_zero < row.size:
                terms = weights * np.cumprod(np.where(row == 0, 1, row))
                gradient[first_zero] = terms[first_zero:second_zero].sum()
        assert_matches(
            mode_client.grad("cumulative_prod", x, sens=sens, axis=axis), expected, EQUAL
        )

    @pytest.mark.parametrize("dtype", [F32, F64], ids=str)
    @pytest.mark.parametrize("name", ["prod", "cumulative_prod"])
    def test_zero_times_overflowing_factors_is_zero(self, client, shape, axis, name, dtype):
        x = np.full(shape, 1e30, dtype)
        view_as_rows(x, axis)[:, 0] = 0
        check_values(client, name, x, axis=axis)

    def test_large_and_small_factors_cancel(self, client, shape, axis):
        x = np.full(shape, 2.0**100, F32)
        view_as_rows(x, axis)[:, ::2] = 2.0**-100
        assert_matches(client.run("prod", x, axis=axis), np.asarray(x.take(0, axis)))


@parametrize_layouts
class TestExtrema:
    @pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin"])
    def test_nan_propagates_and_ties_return_first_index(self, client, rng, shape, axis, name):
        x = make_small_integer_sampler(rng)(shape, F32)
        check_values(client, name, x, axis=axis)
        check_values(client, name, np.copysign(0, x), axis=axis, tolerance=EQUAL)
        check_values(client, name, np.full_like(x, -inf if "max" in name else inf), axis=axis)
        check_values(client, name, insert_at_random(rng, x, axis, nan), axis=axis)

    def test_64_bit_integers_compare_exactly(self, client, rng, shape, axis):
        x = np.iinfo(U64).max - rng.integers(0, 50, shape, U64)
        check_values(client, "argmin", x, axis=axis)
        check_values(client, "max", x, axis=axis)

    def test_gradient_is_split_equally_among_ties(self, mode_client, rng, shape, axis):
        x = np.minimum(
            make_small_integer_sampler(rng)(shape, F32),
            rng.choice(np.array([-0.0, 0.0], F32), shape),
        )
        is_tied = x == x.max(axis, keepdims=True)
        expected = (is_tied / is_tied.sum(axis, keepdims=True)).astype(F32)
        assert_matches(mode_client.grad("max", x, axis=axis), expected, Tolerance(ulps=1))
        assert_matches(mode_client.grad("min", -x, axis=axis), expected, Tolerance(ulps=1))


@parametrize_layouts
class TestNegativeInfinity:
    def test_fully_masked_row(self, mode_client, shape, axis):
        x = np.full(shape, -inf, F32)
        assert np.isnan(mode_client.run("softmax", x, axis=axis)).all()
        assert_matches(mode_client.run("logsumexp", x, axis=axis), np.asarray(x.max(axis)))
        assert_matches(mode_client.run("logcumsumexp", x, axis=axis), x)

    @pytest.mark.parametrize("name", ["softmax", "logsumexp", "logcumsumexp"])
    def test_masked_elements_do_not_contribute(self, client, rng, shape, axis, name):
        x = (rng.standard_normal(shape) * 3 + 500).astype(F32)
        view_as_rows(x, axis)[:, : shape[axis] // 2] = -inf
        check_values(client, name, x, axis=axis, tolerance=SUM)
        sens = None if name == "logsumexp" else (rng.random(shape) * np.isfinite(x)).astype(F32)
        gradient = client.grad(name, x, sens=sens, axis=axis)
        assert np.isfinite(gradient).all()
        assert not gradient[np.isinf(x)].any()


@pytest.mark.parametrize("name", ["logsumexp", "logcumsumexp"])
def test_log_sum_exp_propagates_infinity_and_nan(mode_client, name):
    x = np.array([[0, inf, inf, 1], [-inf, inf, 0, nan], [nan, 0, inf, -inf]], F32)
    check_values(mode_client, name, x)


@pytest.mark.parametrize("name", ["mean", "var", "std"])
def test_statistic_over_empty_axis_is_nan(mode_client, name):
    assert_matches(mode_client.run(name, np.ones((0, 2), F32), axis=0), np.full(2, nan, F32))


@pytest.mark.parametrize(
    ("dtype", "eps"), [(HALF_FLOATS[0], 2.0**-23), (F32, 2.0**-23), (F64, 2.0**-52)]
)
def test_rms_norm_default_eps_depends_on_dtype(client, dtype, eps):
    x = np.full(3, 2.0**-12, dtype)
    expected = np.full(3, 2.0**-12 / np.sqrt(2.0**-24 + eps)).astype(dtype)
    assert_matches(client.run("rms_norm", x), expected, Tolerance(ulps=4))


@pytest.mark.parametrize("op", ["prod", "cumulative_prod"])
def test_gradient_is_finite_with_zeros_and_overflowing_factors(client, op):
    gradient = client.grad(op, np.float32([0, 0, *[1e30] * 18]))
    assert gradient.tolist() == [op == "cumulative_prod", *[0] * 19]


def test_prod_is_accurate_when_partial_products_would_underflow(client):
    np.testing.assert_allclose(client.run("prod", [1e-200, 1e200, 1e-123, 1e123]), 1, rtol=1e-15)
    value, gradient = client.value_and_grad("prod", [1e-160, 1e160, 1e-162])
    np.testing.assert_allclose([value, *gradient[::2]], [1e-162, 0.01, 1], rtol=1e-15)

"""Checks that every sum inside a gradient is as accurate as pairwise summation."""

import numpy as np
import pytest

from tests.ops.support.comparison import Tolerance, assert_matches
from tests.ops.support.dtypes import F32, HALF_FLOATS, I8, round_to_dtype

# A sequential float32 sum of ones stops increasing at 2**24.
LARGE_TERM_COUNT = 2**25
PAIRWISE = Tolerance(ulps=32)


def make_broadcast_case(name, get_shape, gradient_shape):
    def compute_gradient(client, count, dtype, term):
        # int8 keeps the request small, and minimum always selects the zeros over its ones.
        ones, zeros = np.ones(get_shape(count), I8), np.zeros(gradient_shape, dtype)
        return client.grad(name, ones, zeros, sens=make_cotangent(ones.shape, dtype, term))

    return compute_gradient


def compute_cummin_gradient(client, count, dtype, term):
    x = np.ones(count, dtype)
    x[0] = 0
    return client.grad("cummin", x, sens=make_cotangent(count, dtype, term))[:1]


def compute_columnwise_cummax_gradient(client, count, dtype, term):
    x = np.zeros((count, 2), dtype)
    x[0] = 1
    return client.grad("cummax", x, sens=make_cotangent(x.shape, dtype, term), axis=0)[0]


def make_pad_case(mode):
    def compute_gradient(client, count, dtype, term):
        x, sens = np.ones(1, dtype), make_cotangent(count, dtype, term)
        return client.grad("pad", x, sens=sens, paddings=[[0, count - 1]], mode=mode)

    return compute_gradient


def make_cdist_case(input_index):
    def compute_gradient(client, count, dtype, term):
        inputs, shape = [np.zeros((count, 1), dtype)] * 2, [count, count]
        inputs[input_index], shape[input_index] = np.ones((1, 1), dtype), 1
        return client.grad(
            "cdist", *inputs, sens=make_cotangent(shape, dtype, term), wrt=input_index
        )

    return compute_gradient


def make_cotangent(shape, dtype, term):
    return None if term == 1 else np.full(shape, term, dtype)


# Each returns a gradient in which every element is the sum of `count` copies of `term`.
SUMS = {
    "add-all": make_broadcast_case("add", lambda n: (n,), ()),
    "add-columns": make_broadcast_case("add", lambda n: (n, 2), (2,)),
    "minimum-rows": make_broadcast_case("minimum", lambda n: (2, n), (2, 1)),
    "minimum-middle": make_broadcast_case("minimum", lambda n: (2, n, 2), (2, 1, 2)),
    "cummin": compute_cummin_gradient,
    "cummax-columns": compute_columnwise_cummax_gradient,
    "pad-edge": make_pad_case("edge"),
    "pad-wrap": make_pad_case("wrap"),
    "cdist-x1": make_cdist_case(0),
    "cdist-x2": make_cdist_case(1),
}


@pytest.mark.parametrize("name", ["add-all", "add-columns", "minimum-rows", "cummin", "pad-edge"])
def test_sum_of_ones_exceeds_float32_integer_range(client, name):
    actual = SUMS[name](client, LARGE_TERM_COUNT, F32, 1)
    assert_matches(actual, np.full(actual.shape, LARGE_TERM_COUNT, F32))


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("count", [1000, 2**20 + 7])
def test_rounding_error_is_bounded(mode_client, name, count):
    term = float(np.float32(0.1))
    actual = SUMS[name](mode_client, count, F32, term)
    assert_matches(actual, np.full(actual.shape, count * term, F32), PAIRWISE)


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("dtype", HALF_FLOATS, ids=str)
def test_half_types_accumulate_in_wider_dtype_and_round_once(client, name, dtype):
    term = 3 * 2.0**-6
    for count in (3001, 2**18 + 1001):
        actual = SUMS[name](client, count, dtype, term)
        assert_matches(actual, round_to_dtype(np.full(actual.shape, count * term), dtype))


def test_gradient_of_python_float_is_not_rounded_to_half_precision(mode_client):
    assert mode_client.grad("add", np.zeros(100_001, np.float16), 1.5, wrt=1) == 100_001


def test_tied_cotangents_are_halved_before_rounding(mode_client):
    x, sens = np.zeros(100, np.float16), np.full(100, 2.0**-24, np.float16)
    assert mode_client.grad("minimum", x, x[:1], sens=sens, wrt=1) == 50 * 2.0**-24


@pytest.mark.parametrize("first_term", [1.0, 2 - 2.0**-16])
def test_distance_error_is_bounded_when_all_additions_round_in_one_direction(client, first_term):
    x = np.full((64, 64), 2.0**-24 * 0.99, F32)
    x[:, 0] = first_term
    expected = np.full((64, 64), x[0].sum(dtype=float), F32)
    assert_matches(client.run("cdist", x, 0 * x, p=1), expected, Tolerance(ulps=16))

"""Type promotion, Python scalars, and the limits of each dtype's range."""

from math import inf, nan

import ml_dtypes
import numpy as np
import pytest

from tests.ops.support.checks import check_values
from tests.ops.support.comparison import assert_matches
from tests.ops.support.dtypes import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    FLOATS,
    HALF_FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTEGERS,
    U8,
    U16,
    U32,
    U64,
)


@pytest.mark.parametrize(
    ("a", "b", "expected_dtype"),
    [
        (I8, I64, I64),
        (U8, U64, U64),
        (U8, I16, I16),
        (U16, I8, I32),
        (U32, I16, I64),
        (BOOL, U8, U8),
        (I64, F16, F16),
        (U64, BF16, BF16),
        (BF16, F16, F32),
        (BF16, F64, F64),
    ],
    ids=str,
)
def test_promotion_is_commutative(client, a, b, expected_dtype):
    x, y = np.ones(3, a), np.ones(3, b)
    assert_matches(client.run("add", x, y), np.full(3, 2, expected_dtype))
    assert_matches(client.run("add", y, x), np.full(3, 2, expected_dtype))


def test_0d_tensor_takes_part_in_promotion(mode_client):
    assert_matches(mode_client.run("add", np.ones(3, F16), np.ones((), F64)), np.full(3, 2, F64))


@pytest.mark.parametrize(
    ("dtype", "scalar", "expected", "expected_dtype"),
    [
        (U8, 255, 0, U8),
        (I8, -128, -127, I8),
        (I64, 2**62, 2**62 + 1, I64),
        (U64, 2**64 - 2, 2**64 - 1, U64),
        (F16, 2, 3, F16),
        (BF16, 0.5, 1.5, BF16),
        (F64, 0.1, 1.1, F64),
        (I8, 0.1, 1.1, F64),
        (I8, 2.0, 3, F64),
        (BOOL, 2, 3, I64),
        (BOOL, True, True, BOOL),
    ],
    ids=str,
)
def test_python_scalar_promotes_only_to_higher_kind(
    mode_client, dtype, scalar, expected, expected_dtype
):
    assert_matches(
        mode_client.run("add", np.ones(3, dtype), scalar), np.full(3, expected, expected_dtype)
    )


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_overflow_wraps(client, tile_row, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    actual = client.run("add", tile_row([high, high, high - 2], dtype), tile_row([1, 3, 1], dtype))
    assert_matches(actual, tile_row([low, low + 2, high - 1], dtype))


@pytest.mark.parametrize("dtype", [I64, U64], ids=str)
@pytest.mark.parametrize("name", ["minimum", "maximum"])
def test_adjacent_64_bit_integers_compare_exactly(client, tile_row, name, dtype):
    max_value = np.iinfo(dtype).max
    check_values(
        client,
        name,
        tile_row([max_value, max_value - 2, 0], dtype),
        tile_row([max_value - 1] * 3, dtype),
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [("add", [0, 1, 1, 1]), ("maximum", [0, 1, 1, 1]), ("minimum", [0, 0, 0, 1])],
)
def test_bool_operands_use_logical_or_and_logical_and(client, tile_row, name, expected):
    actual = client.run(name, tile_row([0, 0, 1, 1], BOOL), tile_row([0, 1, 0, 1], BOOL))
    assert_matches(actual, tile_row(expected, BOOL))
    assert_matches(actual.view(U8), tile_row(expected, U8))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_add_preserves_subnormals_signed_zeros_and_non_finite_values(client, tile_row, dtype):
    info = ml_dtypes.finfo(dtype)
    min_subnormal, max_value = float(info.smallest_subnormal), float(info.max)
    a = tile_row([min_subnormal, 3 * min_subnormal, -0.0, -0.0, max_value, inf, nan], dtype)
    b = tile_row([min_subnormal, -2 * min_subnormal, -0.0, 0.0, max_value, -inf, 1], dtype)
    expected = tile_row([2 * min_subnormal, min_subnormal, -0.0, 0.0, inf, nan, nan], dtype)
    assert_matches(client.run("add", a, b), expected)


@pytest.mark.parametrize("dtype", HALF_FLOATS, ids=str)
def test_add_rounds_every_half_value_to_nearest_even(client, rng, dtype):
    all_values = np.arange(2**16, dtype=U16).view(dtype)
    with np.errstate(invalid="ignore"):
        for other in (np.roll(all_values, 1), rng.permutation(all_values)):
            check_values(client, "add", all_values, other)

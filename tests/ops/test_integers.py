"""Integer division, powers and shifts in every width, against Python's integers."""

import itertools
import operator

import numpy as np
import pytest

import opserve
from tests.ops.support.comparison import assert_matches
from tests.ops.support.dtypes import I8, I32, I64, INTEGERS, U8, U64

REFERENCES = {
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": lambda a, b: pow(a, b, 2**64),
    "bitwise_left_shift": lambda a, b: a << min(b, 64),
    "bitwise_right_shift": lambda a, b: a >> min(b, 64),
}
DIVISIONS = ("floor_divide", "remainder")
ERROR_CASES = [
    *((name, 0, "division_by_zero") for name in DIVISIONS),
    ("pow", -1, "negative_power"),
    ("bitwise_left_shift", -1, "negative_shift"),
    ("bitwise_right_shift", -128, "negative_shift"),
]


def get_edge_values(dtype):
    info = np.iinfo(dtype)
    near_powers_of_two = [
        2**bit + step for bit in (1, 3, 4, 5, 6, 7, 15, 24, 31, 52, 53, 63) for step in (-1, 0, 1)
    ]
    return [
        x
        for x in (0, info.max, *near_powers_of_two, *(-x for x in near_powers_of_two))
        if info.min <= x <= info.max
    ]


def wrap_to_dtype(values, dtype):
    return np.array([value % 2**64 for value in values], U64).astype(dtype)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("name", REFERENCES)
def test_results_are_exact_and_wrap(client, rng, name, dtype):
    random_values = np.frombuffer(rng.bytes(4000 * dtype.itemsize), dtype)
    random_values = random_values >> rng.integers(0, 8 * dtype.itemsize, random_values.size).astype(
        dtype
    )
    rows = [
        *itertools.product(get_edge_values(dtype), repeat=2),
        *random_values.reshape(-1, 2).tolist(),
    ]
    rows += itertools.product(range(40), range(8))  # full vectors with no slow-path lane
    rows = [(a, b) for a, b in rows if (b != 0 if name in DIVISIONS else b >= 0)]
    a, b = (wrap_to_dtype(column, dtype) for column in zip(*rows, strict=True))
    expected = wrap_to_dtype(itertools.starmap(REFERENCES[name], rows), dtype)
    assert_matches(client.run(name, a, b), expected)


@pytest.mark.parametrize("dtype", [I8, I32, I64], ids=str)
def test_minimum_integer_divided_by_minus_one_wraps(mode_client, tile_row, dtype):
    min_value = np.iinfo(dtype).min
    x = tile_row([min_value, 7], dtype)
    assert_matches(mode_client.run("floor_divide", x, -1), tile_row([min_value, -7], dtype))
    assert_matches(mode_client.run("remainder", x, -1), tile_row([0, 0], dtype))
    assert_matches(mode_client.run("abs", x), x)


@pytest.mark.parametrize(("name", "invalid_value", "code"), ERROR_CASES)
def test_single_invalid_element_is_rejected(client, tile_row, name, invalid_value, code):
    for dtype in (I8, I64, U8) if invalid_value == 0 else (I8, I64):
        x = tile_row([5, 6, 7], dtype)
        with_one_invalid = x.copy()
        with_one_invalid[-1] = invalid_value
        for operand in (with_one_invalid, np.array(invalid_value, dtype), invalid_value):
            with pytest.raises(opserve.RequestError) as exc_info:
                client.run(name, x, operand)
            assert exc_info.value.code == code


@pytest.mark.parametrize("name", REFERENCES)
def test_empty_and_0d_operands(mode_client, name):
    large, empty = np.array(2**53 + 1, I64), np.empty((0, 3), I64)
    expected = wrap_to_dtype([REFERENCES[name](2**53 + 1, 3)], I64).reshape(())
    for three in (3, np.array(3, I64)):
        assert_matches(mode_client.run(name, large, three), expected)
        assert_matches(mode_client.run(name, empty, three), empty)
    assert_matches(mode_client.run(name, large, empty), empty)

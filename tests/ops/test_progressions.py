"""`linspace` and `arange` near the ends of each dtype's range."""

import itertools
from fractions import Fraction
from math import inf, nan

import numpy as np
import pytest

from tests.ops.support.checks import assert_rejected
from tests.ops.support.comparison import Tolerance, assert_matches
from tests.ops.support.dtypes import I8, I64, U64


def compute_exact_linspace(start, stop, num, endpoint=True):
    step = (Fraction(stop) - Fraction(start)) / max(num - endpoint, 1)
    return [Fraction(start) + index * step for index in range(num)]


@pytest.mark.parametrize("endpoint", [True, False])
@pytest.mark.parametrize("dtype", [I8, I64, U64], ids=str)
def test_integer_linspace_is_exact(client, dtype, endpoint):
    info = np.iinfo(dtype)
    ends = [info.min, info.min + 3, 0, 5, info.max - 7, info.max]
    for start, stop, num in itertools.product(ends, ends, (1, 2, 19)):
        expected = np.array([*map(int, compute_exact_linspace(start, stop, num, endpoint))], dtype)
        attrs = {"num": num, "endpoint": endpoint, "dtype": dtype.name}
        assert_matches(client.run("linspace", start=start, stop=stop, **attrs), expected)


def test_integer_linspace_truncates_fractional_ends(client):
    actual = client.run("linspace", start=-2.5, stop=2.5, num=3, dtype="int8")
    assert_matches(actual, np.array([-2, 0, 2], I8))


@pytest.mark.parametrize(
    "fragment,start,stop,dtype",
    [
        ("finite", 0, inf, "int64"),
        ("finite", nan, 1, "float64"),
        ("300", 0, 300, "uint8"),
        ("100000", 0, 1e5, "float16"),
        ("integers", 0.5, 2**60, "int64"),
    ],
)
def test_linspace_rejects_unrepresentable_ends(client, fragment, start, stop, dtype):
    with assert_rejected("linspace", fragment):
        client.run("linspace", start=start, stop=stop, num=3, dtype=dtype)


@pytest.mark.parametrize("start,stop", [(-1.7e308, 1.6e308), (1e308, 1.7e308), (0, 3e-323)])
def test_float_linspace_at_ends_of_range(client, start, stop):
    expected = np.array([*map(float, compute_exact_linspace(start, stop, 20))])
    actual = client.run("linspace", start=start, stop=stop, num=20)
    assert_matches(actual, expected, Tolerance(ulps=32 if start < 0 else 1))


@pytest.mark.parametrize(
    "start,stop,step,expected",
    [
        (-3 * 2.0**1022, 3.5 * 2.0**1022, 2.0**1023, np.array([-3, -1, 1, 3]) * 2.0**1022),
        (0.0, 1e-300, 1e300, np.zeros(1)),
        (2**60 + 1, 2**60 + 4, 2.0, np.array([2**60 + 1, 2**60 + 3])),
    ],
)
def test_arange_at_ends_of_range(client, start, stop, step, expected):
    actual = client.run("arange", start=start, stop=stop, step=step, dtype=expected.dtype.name)
    assert_matches(actual, expected)

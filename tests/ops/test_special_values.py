"""Signed zeros, infinities and NaN, as specified by the array API standard and IEEE 754."""

import itertools
from math import inf, nan

import ml_dtypes
import numpy as np
import pytest

from tests.ops.support.comparison import Tolerance, assert_matches
from tests.ops.support.dtypes import BF16, F16, F32, F64, FLOATS, round_to_dtype
from tests.ops.support.math_references import BINARY, UNARY
from tests.ops.test_accuracy import evaluate_reference, get_op_and_attrs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
EXACT_OPS = ("floor", "ceil", "trunc", "round", "abs", "negative", "sign", "reciprocal", "square")
CLASSIFICATION_OPS = ("isnan", "isinf", "isfinite", "signbit")


def get_edge_values(dtype):
    info = ml_dtypes.finfo(dtype)
    magnitudes = [
        0.0,
        0.5,
        1.0,
        2.0,
        2.5,
        3.0,
        float(info.smallest_subnormal),
        float(info.max),
        inf,
    ]
    return [nan, *magnitudes, *(-magnitude for magnitude in magnitudes)]


def make_operands(rng, rows, dtype):
    """Return operands with all `rows` adjacent, then with each row isolated among typical lanes."""
    rows = np.array(rows).reshape(len(rows), -1)
    sparse = rng.uniform(1.1, 1.9, (len(rows) * 17, rows.shape[1]))
    sparse[::17] = rows
    return np.vstack([rows, sparse]).T.astype(dtype, order="C")


def assert_matches_reference(client, name, operands):
    op, attrs = get_op_and_attrs(name)
    actual, unrounded = client.run(op, *operands, **attrs), evaluate_reference(name, *operands)
    expected = round_to_dtype(unrounded, actual.dtype)
    assert_matches(actual, expected, Tolerance(ulps=4))
    is_exact = (unrounded == 0) | ((abs(unrounded) == 1) & np.isin(abs(operands[0]), [0, 1, inf]))
    assert_matches(actual[is_exact], expected[is_exact])
    np.testing.assert_array_equal(
        np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0])
    )


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("name", UNARY)
def test_unary_functions(client, rng, name, dtype):
    assert_matches_reference(client, name, make_operands(rng, get_edge_values(dtype), dtype))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("name", BINARY)
def test_binary_functions(client, rng, name, dtype):
    rows = list(itertools.product(get_edge_values(dtype), repeat=2))
    assert_matches_reference(client, name, make_operands(rng, rows, dtype))


def test_exact_functions_match_numpy(client, rng):
    (x,) = make_operands(rng, get_edge_values(BF16), BF16)
    for name in EXACT_OPS + CLASSIFICATION_OPS:
        expected = getattr(np, name)(x.astype(F64))
        assert_matches(
            client.run(name, x),
            expected if name in CLASSIFICATION_OPS else round_to_dtype(expected, BF16),
        )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_copysign_and_nextafter(client, rng, dtype):
    a, b = make_operands(rng, list(itertools.product(get_edge_values(dtype), repeat=2)), dtype)
    assert_matches(client.run("copysign", a, b), np.copysign(a, b))
    assert_matches(client.run("nextafter", a, b), np.where(a == b, b, np.nextafter(a, b)))


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_pow_with_python_scalar_exponent(client, rng, dtype):
    (x,) = make_operands(rng, get_edge_values(dtype), dtype)
    for exponent in (0, 1, 2, 3, -1, 0.5):
        expected = round_to_dtype(np.pow(x.astype(F64), np.full(x.shape, exponent)), dtype)
        actual = client.run("pow", x, exponent)
        assert_matches(actual, expected, Tolerance(ulps=2))
        assert_matches(actual[expected == 0], expected[expected == 0])

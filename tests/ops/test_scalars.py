"""A Python scalar is not rounded to a tensor's dtype before it enters an op."""

from math import inf

import numpy as np
import pytest

import opserve
from tests.ops.support.comparison import Tolerance, assert_matches
from tests.ops.support.dtypes import BF16, F16, F32, F64

ONE_ULP = Tolerance(ulps=1)


@pytest.mark.parametrize(
    "name,dtype,element,scalar",
    [
        ("multiply", F16, 0.001, 1e5),
        ("multiply", F16, 0.001, 100_000),
        ("multiply", F16, 60_000, 1e-9),
        ("multiply", F16, 0, 1e300),
        ("divide", F16, 60_000, 1e6),
        ("add", F16, -60_000, 1e5),
        ("subtract", F16, 60_000, 1e5),
        ("subtract", BF16, 1, 1.001),
        ("pow", BF16, 1e30, 1.001),
        ("remainder", F16, -60_000, 1e5),
        ("floor_divide", F16, 1000, 0.1251),
        ("atan2", F16, 60_000, 1e5),
        ("multiply", F32, 1e-30, 1e50),
        ("multiply", F32, 1e-30, 10**50),
        ("multiply", BF16, 1e30, 1e-50),
        ("divide", F32, 1e-30, 1e-42),
        ("add", F32, -3e38, 5e38),
    ],
)
def test_arithmetic_uses_unrounded_scalar(mode_client, name, dtype, element, scalar):
    x = np.full(19, element, dtype)
    expected = getattr(np, name)(x.astype(F64), float(scalar)).astype(dtype)
    assert_matches(mode_client.run(name, x, scalar), expected, ONE_ULP)


@pytest.mark.parametrize("dtype,scale", [(F16, 1e5), (F32, 1e40)])
def test_gradients_use_unrounded_scalar(client, dtype, scale):
    x = np.full(2, -(2.0**-10), dtype)
    expected = (x.astype(F64) * scale).astype(dtype)
    assert_matches(client.grad("multiply", x, scale, sens=x), expected, ONE_ULP)
    actual = client.value_and_grad("leaky_relu", x, sens=x, negative_slope=scale)
    assert_matches(actual, (expected, expected), ONE_ULP)


@pytest.mark.parametrize("name", ["multiply", "maximum"])
def test_gradient_of_scalar_is_not_rounded_to_float16(client, name):
    x = np.ones(100_000, F16)
    assert_matches(client.grad(name, x, 2.0, sens=x, wrt=1), np.array(1e5))


@pytest.mark.parametrize("dtype,large", [(F16, 1e9), (F16, 10**9), (BF16, 1e50), (F32, 1e50)])
@pytest.mark.parametrize("name", ["equal", "less", "greater"])
def test_comparison_keeps_scalar_finite_and_nonzero(client, name, dtype, large):
    x = np.array([-inf, -1, 0, 1, inf], dtype)
    for scalar in (large, -large, 1 / large, -1 / large):
        assert_matches(client.run(name, x, scalar), getattr(np, name)(x.astype(F64), scalar))


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_element_ties_with_scalar_that_it_was_rounded_from(client, dtype):
    x, ones = np.full(2, 0.1, dtype), np.ones(2, dtype)
    assert client.run("equal", x, 0.1).all()
    assert_matches(client.grad("clip", x, sens=ones, min=0.1, max=0.1), ones)


def test_clip_accepts_bounds_beyond_dtype(client):
    x = np.array([-60_000, 60_000], F16)
    assert_matches(client.run("clip", x, min=-100_000, max=1e300), x)


@pytest.mark.parametrize("dtype,scale", [(F16, 1e5), (F32, 1e40)])
def test_operators_and_jit_use_unrounded_scalar(client, dtype, scale):
    values = np.full(2, 2.0**-10, dtype)
    expected = (values.astype(F64) * scale).astype(dtype)
    with client:
        x = opserve.asarray(values)
        multiply = opserve.jit(lambda x, factor: x * factor)
        multiply(x, 2.0)
        assert_matches(np.asarray(multiply(x, scale)), expected, ONE_ULP)
        x *= scale
        assert_matches(np.asarray(x), expected, ONE_ULP)

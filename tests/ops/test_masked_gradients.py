"""An unselected branch has a gradient of exactly zero, even where its derivative is not finite."""

from math import e, log, nan

import numpy as np
import pytest

import opserve as xp
from opserve_kernels.loop_ir.printer import format_plan
from tests.ops.support.comparison import EQUAL, Tolerance, assert_matches
from tests.ops.support.dtypes import BF16, F16, F32, F64
from tests.ops.support.samples import MODES
from tests.support.programs import compile_plan, describe_array

TOLERANCE = Tolerance(ulps=8)


@pytest.fixture(params=MODES)
def mode(request, client):
    with client, xp.context(mode=request.param):
        yield request.param


def compute_masked_sqrt(x):
    return xp.where(x > 0, xp.sqrt(x), 0)


def use_root_twice(x):
    root = xp.sqrt(x)
    return xp.where(x > 0, root, 0) + xp.where(x > 1, 2 * root, 0)


def use_root_in_both_branches(x):
    root = xp.sqrt(x)
    return xp.where(x > 0, xp.where(x > 1, root, -root), 0)


def assert_gradient(function, x, expected, dtype=F64, tolerance=TOLERANCE):
    actual = xp.grad(function)(np.array(x, dtype))
    assert_matches(np.asarray(actual), np.array(expected, dtype), tolerance)


# For each elementwise function, its inputs and its derivatives there.
ELEMENTWISE_CASES = {
    "sqrt": (compute_masked_sqrt, [-1, 0, 4, nan], [0, 0, 0.25, 0]),
    "chain": (lambda x: xp.where(x > 0, xp.log(x) * xp.sqrt(x) / x, 0), [-1, 0, 1], [0, 0, 1]),
    "both_branches": (
        lambda x: xp.where(x > 0, xp.sqrt(x), xp.sqrt(-x)),
        [-4, 4],
        [-0.25, 0.25],
    ),
    "two_consumers": (use_root_twice, [-1, 0, 1, 4], [0, 0, 0.5, 0.75]),
    "nested": (use_root_in_both_branches, [-1, 0, 1, 4], [0, 0, -0.5, 0.25]),
    "unmasked_term": (lambda x: compute_masked_sqrt(x) + x, [-1, 4], [1, 1.25]),
    "sinc": (lambda x: xp.where(x != 0, xp.sin(x) / x, 1), [0, np.pi], [0, -1 / np.pi]),
    "overflow": (lambda x: xp.where(x < 9, xp.exp(x), x), [1, 1000], [e, 1]),
    "cast": (
        lambda x: xp.where(x > 0, xp.astype(xp.sqrt(x), "float32"), 0),
        [-1, 4],
        [0, 0.25],
    ),
    "maximum": (lambda x: xp.maximum(xp.sqrt(x), 1), [0, 1, 4], [0, 0.25, 0.25]),
    "minimum": (lambda x: xp.minimum(2, 1 / x), [0, 1], [0, -1]),
    "clip": (lambda x: xp.clip(xp.log(x), -1, 1), [0, 1, 9], [0, 1, 0]),
    "clip_bound": (lambda x: xp.clip(x + 1, min=xp.sqrt(x)), [0], [1]),
    "relu": (lambda x: xp.relu(xp.log(x)), [0, 2], [0, 0.5]),
}


@pytest.mark.parametrize("name", ELEMENTWISE_CASES)
def test_grad_and_jvp_are_zero_through_an_unselected_branch(mode, name):
    function, x, expected = ELEMENTWISE_CASES[name]
    assert_gradient(function, x, expected)
    _, tangent = xp.jvp(function, (np.array(x, F64),), (np.ones(len(x)),))
    np.testing.assert_allclose(tangent, expected, rtol=1e-14)


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_narrow_dtypes_keep_the_zero(mode, dtype):
    assert_gradient(use_root_twice, [-1, 0, 4], [0, 0, 0.75], dtype, EQUAL)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 0 * xp.sqrt(x),
        lambda x: xp.where(x >= 0, 0 * xp.sqrt(x), 0),
        lambda x: 0 * xp.where(x >= 0, xp.sqrt(x), 0),
        lambda x: (lambda root: xp.where(x > 0, root, 0) + 0 * root)(xp.sqrt(x)),
        lambda x: xp.where(np.array([True, False]), np.zeros(2) * xp.sqrt(x), 0),
    ],
)
def test_any_other_zero_times_an_infinite_derivative_is_nan(mode, function):
    assert_gradient(function, [0], [nan])


def test_a_zero_cotangent_is_not_a_mask(mode):
    function = xp.value_and_grad(lambda x: xp.where(x >= 0, xp.sqrt(x), 0))
    _, gradient = function(np.array([-1.0, 0]), sens=np.zeros(2))
    np.testing.assert_array_equal(gradient, [0, nan])


def test_a_broadcast_operand_sums_only_selected_elements(mode):
    x = np.array([[0, 2, -1], [-1, 3, 0.0]])
    assert_gradient(lambda w: xp.where(x > 0, w * xp.log(x), 0), 2, log(6))
    assert_gradient(lambda w: xp.where(x > 0, xp.sqrt(w) * x, 0), [0, 4, -1], [0, 1.25, 0])
    assert_gradient(lambda w: xp.where(x > 0, xp.sqrt(w), 0), [[1], [4]], [[0.5], [0.25]])
    assert_gradient(lambda w: xp.where(x[:0] > 0, xp.sqrt(w), 0), [0, 4, -1], [0, 0, 0])


@pytest.mark.parametrize(
    ("view", "use_counts"),
    [
        (lambda x: x.T, 1),
        (lambda x: xp.reshape(x, (4, 2)), 1),
        (lambda x: xp.flip(x, axis=1), 1),
        (lambda x: x[:, ::2], [1, 0, 1, 0]),
        (lambda x: xp.concat([x, x]), 2),
        (lambda x: xp.stack([x[:, column] for column in range(4)]), 1),
        (lambda x: xp.pad(x, [[1, 0], [0, 2]]), 1),
    ],
)
def test_the_mask_passes_through_views(mode, view, use_counts):
    assert_gradient(
        lambda x: xp.where(view(x) > 0, view(xp.sqrt(x)), 0),
        [[-1, 0, 4, 1], [1, -4, 0, 16]],
        np.multiply([[0, 0, 0.25, 0.5], [0.5, 0, 0, 0.125]], use_counts),
    )


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize(
    ("normalize", "expected_at_zero"),
    [
        (lambda x, norm: x / xp.maximum(norm, 0.125), 8),
        (lambda x, norm: x / xp.clip(norm, min=0.125), 8),
        (lambda x, norm: xp.where(norm > 0, x / norm, 0), 0),
    ],
)
def test_a_clamped_norm_has_a_finite_gradient_at_zero(mode, normalize, expected_at_zero, keepdims):
    def normalize_rows(x):
        norm = xp.sqrt(xp.sum(x * x, axis=1, keepdims=keepdims))
        return normalize(x, norm if keepdims else norm[:, None])

    assert_gradient(normalize_rows, [[0, 0], [0, 2]], [[expected_at_zero] * 2, [0.5, 0]])


def test_transforms_of_the_gradient_keep_the_zero(mode):
    x, gradient = np.array([-1.0, 0, 4]), xp.grad(use_root_twice)
    np.testing.assert_array_equal(xp.vmap(gradient)(x), [0, 0, 0.75])
    np.testing.assert_array_equal(xp.grad(xp.vmap(use_root_twice))(x), [0, 0, 0.75])
    second_derivatives = [
        xp.grad(gradient)(x),
        xp.jvp(gradient, (x,), (np.ones(3),))[1],
        xp.grad(lambda v: xp.jvp(use_root_twice, (v,), (np.ones(3),))[1])(x),
    ]
    np.testing.assert_array_equal(second_derivatives, [[0, 0, -3 / 32]] * 3)
    np.testing.assert_array_equal(xp.grad(xp.grad(gradient))(x), [0, 0, 9 / 256])


def test_a_clamped_norm_has_a_finite_second_derivative_at_zero(mode):
    def sum_squares(x):
        return xp.sum(xp.square(x / xp.maximum(xp.sqrt(xp.sum(x * x)), 0.5)))

    assert_gradient(xp.grad(sum_squares), [0, 0], [8, 8])


@pytest.mark.parametrize(
    ("function", "select_count"),
    [
        (lambda ops, x, bias, mask: ops.where(mask, ops.add(ops.matmul(x, x), bias), x), 2),
        (lambda ops, x, bias, mask: ops.where(mask, ops.negative(x), ops.subtract(x, bias)), 3),
        # One for the selection, and one after the whole chain.
        (lambda ops, x, bias, mask: ops.where(mask, ops.log(ops.sqrt(ops.exp(x))), mask), 2),
    ],
)
def test_only_a_chain_that_may_be_infinite_adds_a_select(function, select_count):
    inputs = describe_array(64, 64), describe_array(64), describe_array(64, 64, dtype=bool)
    plan_text = format_plan(compile_plan(function, *inputs, kind="grad"))
    assert plan_text.count("= where ") == select_count
    assert "combiner=Max" not in plan_text

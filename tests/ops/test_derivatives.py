"""Each op's first and second derivatives, forward and reverse, against finite differences."""

import numpy as np
import pytest

from tests.ops.support import finite_differences
from tests.ops.support.comparison import EQUAL, as_tuple, assert_matches
from tests.ops.support.dtypes import BF16, F16, F32, F64, I8
from tests.ops.support.finite_differences import (
    DERIVATIVE,
    SECOND_DERIVATIVE,
    filter_floating,
    get_floating_indices,
)
from tests.ops.support.rows import (
    WHOLE_TABLE,
    get_supported_dtype_pairs,
    parametrize_rotating,
    sample_choices,
)
from tests.ops.support.samples import make_distinct_sampler, make_random_sampler, sample_like
from tests.ops.table import DIFFERENTIABLE

EXHAUSTIVE_OPS = [op for op in DIFFERENTIABLE if op.exhaustive or WHOLE_TABLE]
DIRECTIONS = ("grad", "jvp")
LOWER_PRECISIONS, MIXED_DTYPES = (F32, F16, BF16), ((F16, F32), (I8, F32))


class EvaluationPoint:
    """Inputs at which `op` is smooth, with checks of its derivatives there."""

    def __init__(self, op, rng, *dtypes, sample=None):
        sample = sample or op.samples[0]
        self.op, self.attrs, self.sampler = op, sample.attrs, make_random_sampler(rng)
        self.inputs = op.make_inputs(sample, make_distinct_sampler(rng), *dtypes)
        self.outputs = op.compute_expected(self.inputs, self.attrs)
        self.sens = tuple(sample_like(self.sampler, filter_floating(self.outputs)))

    def call_op(self, method, **fields):
        return as_tuple(method(self.op.name, *self.inputs, **fields, **self.attrs))

    def get_wrt_indices(self, wrt):
        return get_floating_indices(self.inputs) if wrt is None else np.atleast_1d(wrt).tolist()

    def estimate_gradients(self, wrt=None):
        wrt = self.get_wrt_indices(wrt)
        return finite_differences.compute_gradients(
            self.op, self.inputs, self.attrs, self.sens, wrt
        )

    def check_outputs_and_derivatives(self, actual, expected_derivatives):
        assert_matches(actual[: len(self.outputs)], self.outputs, self.op.tolerance)
        assert_matches(actual[len(self.outputs) :], expected_derivatives, DERIVATIVE)

    def check_grad(self, client, wrt=None):
        actual = self.call_op(client.grad, sens=self.sens, wrt=wrt)
        assert_matches(actual, self.estimate_gradients(wrt), DERIVATIVE)

    def check_jvp(self, client, wrt=None):
        wrt_indices = self.get_wrt_indices(wrt)
        tangents = tuple(sample_like(self.sampler, [self.inputs[i] for i in wrt_indices]))
        expected_tangents = finite_differences.compute_output_tangents(
            self.op, self.inputs, self.attrs, tangents, wrt_indices
        )
        self.check_outputs_and_derivatives(
            self.call_op(client.jvp, tangents=tangents, wrt=wrt), expected_tangents
        )

    def check_first_derivatives(self, direction, client, wrt=None):
        (self.check_grad if direction == "grad" else self.check_jvp)(client, wrt)

    def build_gradient_graph(self):
        """Return a graph that maps the inputs and the cotangents to the gradients."""

        def make_graph(inputs, op, attrs, output_count):
            outputs = [f"y{i}" for i in range(output_count)]
            node = {"op": op, "inputs": inputs, "attrs": attrs, "outputs": outputs}
            return {"inputs": inputs, "nodes": [node], "outputs": outputs}

        names = [f"x{i}" for i in range(len(self.inputs) + len(self.sens))]
        wrt = self.get_wrt_indices(None)
        forward_graph = make_graph(
            names[: len(self.inputs)], self.op.name, self.attrs, len(self.outputs)
        )
        return make_graph(names, "grad", {"graph": forward_graph, "wrt": wrt}, len(wrt))

    def check_second_derivatives(self, direction, client):
        """Differentiate the gradient graph in `direction`, and compare with finite differences.

        The cotangents vary too, so that even a linear op's transpose is differentiated.
        """
        op, inputs, attrs, wrt = self.op, self.inputs, self.attrs, self.get_wrt_indices(None)
        arguments = (self.build_gradient_graph(), *inputs, *self.sens)
        directions = sample_like(self.sampler, filter_floating(inputs))
        hessian_products = finite_differences.compute_hessian_vector_product(
            op, inputs, attrs, self.sens, directions, wrt
        )
        if direction == "grad":
            actual = client.grad(*arguments, sens=tuple(directions))
            expected = hessian_products + finite_differences.compute_output_tangents(
                op, inputs, attrs, directions, wrt
            )
        else:
            sens_tangents = sample_like(self.sampler, self.sens)
            actual = client.jvp(*arguments, tangents=(*directions, *sens_tangents))[len(wrt) :]
            sens_term = finite_differences.compute_gradients(op, inputs, attrs, sens_tangents, wrt)
            expected = tuple(
                np.asarray(a + b) for a, b in zip(hessian_products, sens_term, strict=True)
            )
        assert_matches(actual, expected, SECOND_DERIVATIVE)


def pair_with_directions(op, choices):
    """Return `(choice, direction)` pairs, with both directions if `op` is exhaustive.

    Otherwise the direction changes after every two `choices`, so that each runs in both modes.
    """
    return [
        (x, direction)
        for index, x in enumerate(choices)
        for direction in sample_choices(op, DIRECTIONS[::-1] if index // 2 % 2 else DIRECTIONS)
    ]


def get_other_differentiable_samples(op):
    return [sample for sample in op.samples[1:] if op.has_derivatives(sample)]


@parametrize_rotating("direction", DIFFERENTIABLE, lambda op: DIRECTIONS)
def test_derivatives_match_finite_differences(mode_client, rng, op, direction):
    EvaluationPoint(op, rng, F64).check_first_derivatives(direction, mode_client)


@parametrize_rotating(
    "sample,direction",
    DIFFERENTIABLE,
    lambda op: pair_with_directions(op, get_other_differentiable_samples(op)),
)
def test_derivatives_match_on_every_sample(mode_client, rng, op, sample, direction):
    EvaluationPoint(op, rng, F64, sample=sample).check_first_derivatives(direction, mode_client)


@parametrize_rotating("direction", DIFFERENTIABLE, lambda op: sample_choices(op, DIRECTIONS))
def test_second_derivatives_match_finite_differences(mode_client, rng, op, direction):
    EvaluationPoint(op, rng, F64).check_second_derivatives(direction, mode_client)


@parametrize_rotating(
    "dtype,direction",
    DIFFERENTIABLE,
    lambda op: pair_with_directions(op, sample_choices(op, LOWER_PRECISIONS)),
)
def test_lower_precisions_agree_with_float64(mode_client, rng, op, dtype, direction):
    EvaluationPoint(op, rng, dtype).check_first_derivatives(direction, mode_client)


@parametrize_rotating(
    "dtypes,direction",
    DIFFERENTIABLE,
    lambda op: pair_with_directions(
        op, sample_choices(op, get_supported_dtype_pairs(op, MIXED_DTYPES))
    ),
)
def test_derivatives_preserve_mixed_dtypes_and_skip_integer_inputs(
    mode_client, rng, op, dtypes, direction
):
    EvaluationPoint(op, rng, *dtypes).check_first_derivatives(direction, mode_client)


@parametrize_rotating("direction", EXHAUSTIVE_OPS, lambda op: DIRECTIONS)
def test_wrt_selects_inputs_in_listed_order(mode_client, rng, op, direction):
    point = EvaluationPoint(op, rng, F64)
    reversed_indices = point.get_wrt_indices(None)[::-1]
    point.check_first_derivatives(direction, mode_client, wrt=reversed_indices[0])
    point.check_first_derivatives(direction, mode_client, wrt=reversed_indices)


@pytest.mark.parametrize("op", EXHAUSTIVE_OPS, ids=str)
def test_value_and_grad_returns_outputs_then_gradients(mode_client, rng, op):
    point = EvaluationPoint(op, rng, F64)
    actual = point.call_op(mode_client.value_and_grad, sens=point.sens)
    point.check_outputs_and_derivatives(actual, point.estimate_gradients())


@pytest.mark.parametrize("op", EXHAUSTIVE_OPS, ids=str)
def test_sens_defaults_to_ones(mode_client, rng, op):
    point = EvaluationPoint(op, rng, F64)
    point.sens = tuple(map(np.ones_like, point.sens))
    assert_matches(point.call_op(mode_client.grad), point.estimate_gradients(), DERIVATIVE)


def test_sens_is_cast_to_output_dtype_before_summation(mode_client):
    sens = np.array([1 + 2.0**-20, -1])
    gradient = mode_client.grad("add", np.zeros(2, F16), np.zeros((), F16), sens=sens, wrt=1)
    assert_matches(gradient, np.zeros((), F16), EQUAL)

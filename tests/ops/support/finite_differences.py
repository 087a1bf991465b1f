"""Derivatives of a row's reference, by central differences in float64."""

import numpy as np

from tests.ops.support.comparison import Tolerance
from tests.ops.support.dtypes import F64, is_floating, round_to_dtype, upcast_to_float64

# Balances truncation error against cancellation error: both stay well below `reference_rtol`.
STEP = 2.0**-20
DERIVATIVE = Tolerance(ulps=64, scales_with_largest=True, reference_rtol=1e-6)
# A nested difference divides the inner difference's error by this step, so the step is larger.
OUTER_STEP = 2.0**-13
SECOND_DERIVATIVE = Tolerance(ulps=64, scales_with_largest=True, reference_rtol=1e-4)


def filter_floating(values):
    return [x for x in values if is_floating(x)]


def get_floating_indices(inputs):
    return [index for index, x in enumerate(inputs) if is_floating(x)]


def compute_gradients(op, inputs, attrs, sens, wrt):
    """Return the gradient of each input in `wrt` for the cotangents `sens`, element by element."""
    results = []
    for input_index in wrt:
        x = inputs[input_index]
        gradient = np.zeros(x.shape)
        for element_index in np.ndindex(x.shape):
            direction = np.zeros(x.shape)
            direction[element_index] = 1
            derivatives = _compute_directional_derivatives(
                op, inputs, attrs, {input_index: direction}
            )
            gradient[element_index] = sum(
                np.sum(s * upcast_to_float64(g)) for s, g in zip(derivatives, sens, strict=True)
            )
        results.append(round_to_dtype(gradient, x.dtype))
    return tuple(results)


def compute_output_tangents(op, inputs, attrs, tangents, wrt):
    """Return the tangent of each floating-point output, for `tangents` of the inputs in `wrt`."""
    derivatives = _compute_directional_derivatives(
        op, inputs, attrs, dict(zip(wrt, map(upcast_to_float64, tangents), strict=True))
    )
    outputs = filter_floating(op.compute_expected(inputs, attrs))
    return tuple(round_to_dtype(s, y.dtype) for s, y in zip(derivatives, outputs, strict=True))


def compute_hessian_vector_product(op, inputs, attrs, sens, tangents, wrt):
    """Return the Hessian of the outputs' sum weighted by `sens`, multiplied by `tangents`."""
    directions = dict(zip(wrt, tangents, strict=True))
    after, before = (
        compute_gradients(op, _perturb_inputs(op, inputs, directions, step), attrs, sens, wrt)
        for step in (OUTER_STEP, -OUTER_STEP)
    )
    return tuple(np.asarray((a - b) / (2 * OUTER_STEP)) for a, b in zip(after, before, strict=True))


def _perturb_inputs(op, inputs, directions, step):
    """Return `inputs + step * directions` in float64. `directions` is keyed by input index."""
    return [
        x
        if op.is_selector(i, x)
        else np.asarray(round_to_dtype(x, F64) + step * directions.get(i, 0))
        for i, x in enumerate(inputs)
    ]


def _compute_directional_derivatives(op, inputs, attrs, directions):
    def evaluate_at(step):
        perturbed = _perturb_inputs(op, inputs, directions, 0 if op.has_zero_derivatives else step)
        return filter_floating(op.evaluate_reference(perturbed, attrs))

    return [
        (a - b) / (2 * STEP) for a, b in zip(evaluate_at(STEP), evaluate_at(-STEP), strict=True)
    ]

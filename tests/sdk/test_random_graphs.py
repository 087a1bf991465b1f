"""Seeded random programs, compared with NumPy. Central differences check the gradients."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opserve

SHAPES = [(3, 3), (3, 1), (3,)]
STEP_COUNT = 10


def make_op_pair(function):
    return function, function


# Binary ops on (3, 3) operands, each as a pair of variants: for tensors and for NumPy arrays.
OPS = [
    make_op_pair(operator.add),
    make_op_pair(operator.sub),
    make_op_pair(operator.mul),
    make_op_pair(lambda a, b: a / (b * b + 1)),
    make_op_pair(lambda a, b: a @ b.T / 3),
    make_op_pair(lambda a, b: a - b.mean(axis=0)),
    make_op_pair(lambda a, b: -a * b.sum(axis=1, keepdims=True) / 3),
    make_op_pair(lambda a, b: a.T.reshape(9).reshape(3, 3) * (b > 0.1)),
    (opserve.minimum, np.minimum),
    (opserve.maximum, np.maximum),
    (lambda a, _: a.cummin(axis=0)[0], lambda a, _: np.minimum.accumulate(a, 0)),
    (lambda a, _: a.cummax(axis=1)[0], lambda a, _: np.maximum.accumulate(a, 1)),
    (
        lambda a, _: a.pad([(1, -1), (-2, 2)], mode="reflect"),
        lambda a, _: np.pad(a, [(1, 0), (0, 2)], mode="reflect")[:3, 2:],
    ),
    (
        lambda a, b: opserve.cdist(a, b + 1),
        lambda a, b: np.linalg.norm(a[:, None] - (b + 1), axis=-1),
    ),
]


def make_random_program(rng):
    """Each step reads a recent value and any earlier one, so some are shared and some are dead."""
    steps = [
        (OPS[rng.integers(len(OPS))], -rng.integers(1, 3), rng.integers(3 + i))
        for i in range(STEP_COUNT)
    ]

    def run(variant, x, column, row):
        values = [x, x * column, x - row]
        for op, a, b in steps:
            values.append(op[variant](values[a], values[b]))
        return values[-1], values[-2]

    return lambda *inputs: run(0, *inputs), lambda *inputs: run(1, *inputs)


def compute_central_differences(function, inputs, input_index, step=1e-6):
    gradient = np.empty_like(inputs[input_index])
    for index in np.ndindex(gradient.shape):
        above, below = [x.copy() for x in inputs], [x.copy() for x in inputs]
        above[input_index][index] += step
        below[input_index][index] -= step
        gradient[index] = (function(*above) - function(*below)) / (2 * step)
    return gradient


@pytest.mark.parametrize("seed", range(12))
def test_both_modes_agree_with_numpy_in_values_and_gradients(mode, seed):
    rng = np.random.default_rng(seed)
    program, reference = make_random_program(rng)
    inputs = [rng.normal(size=shape) for shape in SHAPES]
    sens = tuple(rng.normal(size=(2, 3, 3)))
    cell = opserve.nn.Cell()
    cell.construct = program

    assert_allclose(cell(*inputs), reference(*inputs), rtol=1e-10, atol=1e-12)
    for input_index, actual in enumerate(opserve.grad(cell, (0, 1, 2))(*inputs, sens=sens)):
        expected = compute_central_differences(
            lambda *xs: np.vdot(reference(*xs), sens), inputs, input_index
        )
        assert_allclose(actual.numpy(), expected, rtol=1e-5, atol=1e-6, strict=True)

"""Gradients of gathers from a broadcast input, which scatter into a single copy of it."""

import numpy as np
import pytest

import opserve


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("source_shape", [(1, 5, 6), (4, 1, 6), (1, 5, 1), (1, 1, 1)], ids=str)
def test_gradient_sums_cotangents_of_all_copies(client, rng, source_shape, axis):
    shape, result_shape = (4, 5, 6), [4, 5, 6]
    result_shape[axis] = 2
    indices = rng.integers(0, shape[axis], (*result_shape[:2], 1 if axis < 2 else 2))
    weights = rng.integers(-9, 9, result_shape).astype(float)

    def compute_loss(x, indices):
        gathered = opserve.take_along_axis(opserve.broadcast_to(x, shape), indices, axis=axis)
        return opserve.sum(gathered * weights)

    coordinates = list(np.indices(result_shape))
    coordinates[axis] = np.broadcast_to(indices, result_shape)
    expected = np.zeros(source_shape)
    np.add.at(
        expected, tuple(i % n for i, n in zip(coordinates, source_shape, strict=True)), weights
    )
    with client.options():
        gradient = opserve.jit(opserve.grad(compute_loss))
        x = opserve.zeros(source_shape)
        np.testing.assert_array_equal(gradient(x, opserve.asarray(indices)), expected)
        with pytest.raises(opserve.Error, match="out of range"):
            np.asarray(gradient(x, opserve.asarray(indices + 6)))

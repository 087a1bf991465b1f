"""Bounds checks: an index outside `[-n, n - 1]` is rejected in every kind of call."""

import numpy as np
import pytest

from tests.ops.support.checks import assert_rejected, check_values
from tests.ops.support.dtypes import F32, I8, I64, U8, U64
from tests.ops.support.rows import require_nonempty

AXIS_LENGTH = 5
X = np.arange(AXIS_LENGTH, dtype=F32)

# Each returns the inputs and attrs of a call that applies `indices` to an axis of AXIS_LENGTH.
CALLS = {
    "take": lambda indices: ([X, indices], {}),
    "take_along_axis": lambda indices: ([X, indices], {}),
    "scatter_add": lambda indices: ([X, indices, np.ones(indices.shape, F32)], {}),
    "getitem": lambda indices: ([X, indices], {"key": ["tensor"]}),
    "setitem": lambda indices: ([X, np.ones(indices.shape, F32), indices], {"key": ["tensor"]}),
    "cross_entropy": lambda indices: ([np.tile(X, (indices.size, 1)), indices], {}),
    "one_hot": lambda indices: ([indices], {"num_classes": AXIS_LENGTH}),
}


def make_indices_containing(value, dtype=I64, count=3):
    indices = np.zeros(count, dtype)
    indices[-2] = value
    return indices


@pytest.mark.parametrize("name", CALLS)
class TestEachOp:
    @pytest.mark.parametrize("count", [3, 2**18 + 1], ids=["small", "large"])
    def test_out_of_range_index_is_rejected_and_boundary_indices_are_accepted(
        self, mode_client, name, count
    ):
        for value in (AXIS_LENGTH, -AXIS_LENGTH - 1, 2**32, 2**63 - 1, -(2**63)):
            inputs, attrs = CALLS[name](make_indices_containing(value, count=count))
            with assert_rejected(name, "out of range"):
                mode_client.run(name, *inputs, **attrs)
        for value in (AXIS_LENGTH - 1, -AXIS_LENGTH):
            inputs, attrs = CALLS[name](make_indices_containing(value, count=count))
            check_values(mode_client, name, *inputs, **attrs)

    @pytest.mark.parametrize("dtype", [U8, U64], ids=str)
    def test_unsigned_index_is_not_interpreted_as_negative(self, client, name, dtype):
        inputs, attrs = CALLS[name](make_indices_containing(np.iinfo(dtype).max, dtype))
        with assert_rejected(name, "out of range"):
            client.run(name, *inputs, **attrs)

    def test_out_of_range_index_in_one_batch_element_is_rejected(self, client, name):
        (valid_inputs, attrs), (invalid_inputs, _) = (
            CALLS[name](make_indices_containing(0)),
            CALLS[name](make_indices_containing(AXIS_LENGTH)),
        )
        with assert_rejected(name, f"index {AXIS_LENGTH} is out of range"):
            client.vmap().run(
                name, *map(np.stack, zip(valid_inputs, invalid_inputs, strict=True)), **attrs
            )


@pytest.mark.parametrize("name", [name for name in CALLS if name != "one_hot"])
def test_out_of_range_index_is_rejected_by_grad_and_jvp(mode_client, name):
    inputs, attrs = CALLS[name](make_indices_containing(AXIS_LENGTH))
    for wrt in require_nonempty(i for i, x in enumerate(inputs) if x.dtype == F32):
        with assert_rejected(name, "out of range"):
            mode_client.grad(name, *inputs, wrt=wrt, **attrs)
        with assert_rejected(name, "out of range"):
            mode_client.jvp(name, *inputs, tangents=inputs[wrt], wrt=wrt, **attrs)


def test_out_of_range_one_hot_index_is_rejected_by_grad_and_jvp(mode_client):
    # one_hot has no floating-point input, so this differentiates a graph that uses its output.
    nodes = [
        {
            "op": "one_hot",
            "inputs": ["indices"],
            "attrs": {"num_classes": AXIS_LENGTH},
            "outputs": ["mask"],
        },
        {"op": "multiply", "inputs": ["x", "mask"], "outputs": ["y"]},
    ]
    graph = {"inputs": ["x", "indices"], "nodes": nodes, "outputs": ["y"]}
    indices = make_indices_containing(AXIS_LENGTH)
    with assert_rejected("one_hot", "out of range"):
        mode_client.grad(graph, X, indices, wrt=0)
    with assert_rejected("one_hot", "out of range"):
        mode_client.jvp(graph, X, indices, tangents=X, wrt=0)


def test_out_of_range_sorter_index_is_rejected(mode_client):
    with assert_rejected("searchsorted", "out of range"):
        mode_client.run(
            "searchsorted", X, X, make_indices_containing(AXIS_LENGTH, count=AXIS_LENGTH)
        )


@pytest.mark.parametrize("name", ["take", "take_along_axis"])
def test_out_of_range_index_is_rejected_when_output_is_empty(mode_client, name):
    with assert_rejected(name, "out of range"):
        mode_client.run(
            name, np.ones((0, AXIS_LENGTH), F32), make_indices_containing(AXIS_LENGTH)[None], axis=1
        )


def test_negative_int8_index_on_axis_longer_than_int8_range(mode_client):
    check_values(mode_client, "take", np.arange(1000), np.array([-128, -1, 127], I8))


@pytest.mark.parametrize("axis", [0, 1])
def test_large_gathers_and_scatters_match_reference(client, rng, axis):
    x = rng.integers(-9, 9, (515, 517)).astype(F32)
    indices = rng.integers(-515, 515, x.shape)
    check_values(client, "take", x, indices[0], axis=axis)
    check_values(client, "take_along_axis", x, indices, axis=axis)
    check_values(client, "scatter_add", x, indices, x, axis=axis)

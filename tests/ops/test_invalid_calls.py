"""Checks that an invalid call is rejected as a client error whose message states the cause."""

import numpy as np
import pytest

from tests.ops.support.checks import assert_rejected, check_values
from tests.ops.support.dtypes import F32, I32
from tests.ops.support.rows import make_op_params, require_nonempty
from tests.ops.support.samples import make_random_sampler
from tests.ops.table import OPS

X = np.ones((2, 3), F32)
ANY_ARITY = (0, None)


@pytest.mark.parametrize(("op", "error_case"), make_op_params(OPS, lambda op: op.error_cases))
def test_invalid_call_is_rejected_with_cause(mode_client, rng, op, error_case):
    inputs = error_case.make_inputs(make_random_sampler(rng), op.dtypes[-1:])
    with assert_rejected(op.name, error_case.fragment):
        mode_client.run(op.name, *inputs, **error_case.attrs)


@pytest.fixture
def valid_inputs(rng, op):
    return op.make_inputs(op.samples[0], make_random_sampler(rng), op.dtypes[-1])


@pytest.mark.parametrize("op", OPS, ids=str)
def test_unknown_attr_is_rejected(client, op, valid_inputs):
    with assert_rejected(op.name, "color"):
        client.run(op.name, *valid_inputs, **op.samples[0].attrs, color=1)


@pytest.mark.parametrize("op", [op for op in OPS if op.arity != ANY_ARITY], ids=str)
def test_invalid_input_count_is_rejected(client, op, valid_inputs):
    min_count, max_count = op.arity or (len(valid_inputs), len(valid_inputs))
    too_few = [min_count - 1] if min_count > 0 else []
    too_many = [] if max_count is None else [max_count + 1]
    for input_count in require_nonempty(too_few + too_many):
        inputs = (valid_inputs + [X] * input_count)[:input_count]
        with assert_rejected(op.name, "input"):
            client.run(op.name, *inputs, **op.samples[0].attrs)


@pytest.mark.parametrize("input_count", [0, 1, 5])
@pytest.mark.parametrize("op", require_nonempty(op for op in OPS if op.arity == ANY_ARITY), ids=str)
def test_op_without_arity_limits_accepts_any_input_count(client, op, input_count):
    check_values(client, op.name, *[np.arange(2, dtype=F32)] * input_count)


@pytest.mark.parametrize(
    ("fragment", "inputs", "fields"),
    [
        pytest.param("float", [X.astype(I32)] * 2, {}, id="no-floating-input"),
        pytest.param("wrt", [X, X], {"wrt": [2]}, id="wrt-out-of-range"),
        pytest.param("int32", [X, X.astype(I32)], {"wrt": [1]}, id="wrt-integer-input"),
        pytest.param("sens", [X, X], {"sens": [X[0]]}, id="sens-shape"),
        pytest.param("sens", [X, X], {"sens": [X, X]}, id="sens-count"),
        pytest.param("tangent", [X, X], {"kind": "jvp", "tangents": [X]}, id="tangent-count"),
        pytest.param("tangent", [X, X], {"kind": "jvp", "tangents": [X, X[0]]}, id="tangent-shape"),
    ],
)
def test_invalid_derivative_request_is_rejected(mode_client, fragment, inputs, fields):
    with assert_rejected("add", fragment):
        mode_client.call("add", inputs, **{"kind": "grad", **fields})


@pytest.mark.parametrize(
    ("fragment", "in_axes", "out_axes"),
    [
        pytest.param("in_axes", 2, 0, id="in-axis-out-of-range"),
        pytest.param("in_axes", [0], 0, id="in-axes-count"),
        pytest.param("in_axes", [None, None], 0, id="no-mapped-input"),
        pytest.param("out_axes", 0, 2, id="out-axis-out-of-range"),
        pytest.param("2 in inputs[0] and 3 in inputs[1]", [0, 1], 0, id="batch-sizes-differ"),
    ],
)
def test_invalid_vmap_is_rejected(mode_client, fragment, in_axes, out_axes):
    with assert_rejected("add", fragment):
        mode_client.vmap(in_axes, out_axes).run("add", X, X)

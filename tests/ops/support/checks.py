"""Assertions that run one call and compare the result with a reference."""

from contextlib import contextmanager

import pytest

import opserve
from tests.ops.support.comparison import EQUAL, assert_matches
from tests.ops.support.reference_gradients import compute_expected_gradients
from tests.ops.table import OPS_BY_NAME


@contextmanager
def assert_rejected(op_name, fragment):
    """Assert that the block raises a 400 or 422 error whose message contains `fragment`.

    The message's `op_name` prefix is excluded, so that a fragment cannot match the op's own name.
    """
    with pytest.raises(opserve.Error) as exc_info:
        yield
    assert exc_info.value.status in (400, 422)
    assert fragment in str(exc_info.value).lower().removeprefix(f"{op_name}: ")


def check_values(client, name, *inputs, tolerance=None, **attrs):
    """Run the op `name` and compare its outputs with the reference in its table row."""
    op = OPS_BY_NAME[name]
    actual = client.run(name, *inputs, **attrs)
    assert_matches(actual, op.compute_expected(inputs, attrs), tolerance or op.tolerance)


def check_gradients(client, name, *inputs, sens, tolerance=EQUAL, **attrs):
    """Compare the gradients of the op `name` for the cotangent `sens` with their closed form."""
    actual = client.grad(name, *inputs, sens=sens, **attrs)
    assert_matches(actual, compute_expected_gradients(name, inputs, sens, **attrs), tolerance)

"""The row type of the op table, and the sampling of the test matrix for each row."""

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from tests.ops.support.comparison import IDENTICAL, Tolerance, as_tuple
from tests.ops.support.dtypes import (
    F32,
    F64,
    FLOATS,
    HALF_FLOATS,
    get_promoted_dtype,
    is_floating,
    is_tensor,
    round_to_dtype,
    upcast_to_float64,
)
from tests.ops.support.samples import MODES, ErrorCase, Sample, make_random_sampler

# Tests every op exhaustively, which takes several times as long.
WHOLE_TABLE = bool(os.environ.get("WHOLE_TABLE"))


@dataclass(frozen=True)
class Op:
    """One row of the op table: an op's dtypes, sample calls, reference and invalid calls."""

    name: str
    dtypes: tuple[np.dtype, ...]
    # The first sample runs in the most configurations, so it must be a typical call: valid in every
    # dtype, with inputs and outputs of rank 1 or more. The others run in few dtypes, because each
    # dtype costs a compilation.
    samples: tuple[Sample, ...]
    # A NumPy implementation. It receives floats as float64, and integers in their own dtype.
    reference: Callable
    error_cases: tuple[ErrorCase, ...] = ()
    tolerance: Tolerance = IDENTICAL
    # Maps random inputs to ones at which the op is defined and well conditioned.
    domain: Callable = lambda *inputs: inputs
    # Which inputs may be index tensors or masks. Those do not take part in promotion.
    selector_indices: tuple[int, ...] = ()
    # The minimum and maximum input counts (None: unlimited). Defaults to the first sample's count.
    arity: tuple[int, int | None] | None = None
    # Whether inputs of different dtypes are promoted to a common dtype.
    promotes_dtypes: bool = True
    # Whether the reference receives floats as float64 rather than in their own dtype.
    upcasts_floats: bool = True
    # Whether every derivative is 0, even at a discontinuity.
    has_zero_derivatives: bool = False
    # Whether the op represents a kind of kernel, and so runs in every dtype, mode and vmap layout.
    exhaustive: bool = False

    def __str__(self):
        return self.name

    @property
    def rotation_offset(self):
        """The op's start index in any rotation. A hash, so adding a row affects no other row."""
        return zlib.crc32(self.name.encode())

    def make_inputs(self, sample, sampler, *dtypes):
        """Return inputs for `sample`, drawn from `sampler` and mapped into the op's domain."""
        return list(self.domain(*sample.make_inputs(sampler, dtypes)))

    def evaluate_reference(self, inputs, attrs):
        """Return the reference's unrounded outputs for `inputs`, which already share a dtype."""
        with np.errstate(all="ignore"):
            outputs = self.reference(
                *(map(upcast_to_float64, inputs) if self.upcasts_floats else inputs), **attrs
            )
        return tuple(np.asarray(y) for y in as_tuple(outputs))

    def compute_expected(self, inputs, attrs):
        """Return the outputs that the service must return for `inputs`, in their exact dtypes."""
        data_inputs = {i: x for i, x in enumerate(inputs) if not self.is_selector(i, x)}
        dtype = get_promoted_dtype(data_inputs.values()) if data_inputs else F64
        scalar_dtype = F32 if dtype in HALF_FLOATS and self.upcasts_floats else dtype
        promoted_inputs = [
            round_to_dtype(x, dtype if is_tensor(x) else scalar_dtype) if i in data_inputs else x
            for i, x in enumerate(inputs)
        ]
        float_dtype = attrs.get("dtype", dtype if dtype in FLOATS else F64)
        outputs = self.evaluate_reference(promoted_inputs, attrs)
        return tuple(round_to_dtype(y, float_dtype) if is_floating(y) else y for y in outputs)

    def is_selector(self, input_index, x):
        return input_index in self.selector_indices and not is_floating(x)

    def has_derivatives(self, sample):
        if F64 not in self.dtypes or not sample.inputs:
            return False
        inputs = self.make_inputs(sample, make_random_sampler(np.random.default_rng(0)), F64)
        return any(map(is_floating, self.compute_expected(inputs, sample.attrs)))


def require_nonempty(cases):
    """Return `cases` as a list. Fail if it is empty, since a loop over it would check nothing."""
    cases = list(cases)
    assert cases, "expected at least one test case, but got none"
    return cases


def make_op_params(ops, get_choices):
    """Return pytest parameters that pair each of `ops` with each of `get_choices(op)`."""
    return require_nonempty(
        pytest.param(op, x, id=f"{op}-{_format_id(x)}") for op in ops for x in get_choices(op)
    )


def sample_choices(op, choices, count=1):
    """Return `count` evenly spaced `choices` from `op.rotation_offset`; all if `op.exhaustive`."""
    choices = list(choices)
    if op.exhaustive or WHOLE_TABLE or count >= len(choices):
        return choices
    return [
        choices[(op.rotation_offset + i * len(choices) // count) % len(choices)]
        for i in range(count)
    ]


def parametrize_rotating(argnames, ops, get_choices):
    """Parametrize a test over `op`, `argnames` from `get_choices(op)`, and `mode_client`.

    An exhaustive op runs each choice in both modes. For any other op, the modes alternate.
    """
    parameters = [
        pytest.param(op, *(x if "," in argnames else [x]), mode, id=f"{op}-{_format_id(x)}-{mode}")
        for op in ops
        for index, x in enumerate(get_choices(op))
        for mode in sample_choices(op, MODES[::-1] if index % 2 else MODES)
    ]
    return pytest.mark.parametrize(
        f"op,{argnames},mode_client", require_nonempty(parameters), indirect=["mode_client"]
    )


def get_supported_dtype_pairs(op, dtype_pairs):
    """Return the `dtype_pairs` that `op` accepts as the dtypes of two operands of one call."""
    has_multiple_operands = (
        op.promotes_dtypes and sum(isinstance(x, tuple) for x in op.samples[0].inputs) > 1
    )
    return [pair for pair in dtype_pairs if has_multiple_operands and set(pair) <= set(op.dtypes)]


def _format_id(choice):
    return "+".join(map(str, choice)) if isinstance(choice, tuple) else str(choice)

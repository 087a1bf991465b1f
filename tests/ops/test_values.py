"""Every op's outputs, against its reference."""

import pytest

from tests.ops.support.checks import check_values
from tests.ops.support.dtypes import BF16, BOOL, F16, F32, F64, FLOATS, I8, I16, I32, U8
from tests.ops.support.rows import (
    get_supported_dtype_pairs,
    make_op_params,
    parametrize_rotating,
    require_nonempty,
    sample_choices,
)
from tests.ops.support.samples import make_random_sampler
from tests.ops.table import OPS

MIXED_DTYPES = ((U8, I8), (I16, F32), (F16, BF16), (F64, F32), (BOOL, F16))


def check_sample(client, op, sample, rng, *dtypes):
    check_values(
        client, op.name, *op.make_inputs(sample, make_random_sampler(rng), *dtypes), **sample.attrs
    )


def test_every_served_op_has_exactly_one_row(client):
    assert sorted(op["name"] for op in client.ops()) == sorted(op.name for op in OPS)


def sample_dtypes(op):
    """Return float and non-float dtypes of `op`, because the two kinds run different code."""
    floats = [dtype for dtype in op.dtypes if dtype in FLOATS]
    return sample_choices(op, floats, 2) + sample_choices(
        op, [d for d in op.dtypes if d not in floats], 2
    )


def get_common_dtypes(op):
    return [dtype for dtype in (F32, I32) if dtype in op.dtypes] or op.dtypes[:1]


@parametrize_rotating("dtype", OPS, sample_dtypes)
def test_values_match_reference_in_each_dtype(mode_client, rng, op, dtype):
    check_sample(mode_client, op, op.samples[0], rng, dtype)


@parametrize_rotating("sample", OPS, lambda op: op.samples[1:])
def test_values_match_reference_on_every_sample(mode_client, rng, op, sample):
    for dtype in require_nonempty(sample_choices(op, get_common_dtypes(op))):
        check_sample(mode_client, op, sample, rng, dtype)


@parametrize_rotating(
    "dtypes", OPS, lambda op: sample_choices(op, get_supported_dtype_pairs(op, MIXED_DTYPES))
)
def test_mixed_dtypes_are_promoted(mode_client, rng, op, dtypes):
    check_sample(mode_client, op, op.samples[0], rng, *dtypes)


@pytest.mark.parametrize(
    ("op", "sample"), make_op_params(OPS, lambda op: sample_choices(op, op.samples[1:]))
)
def test_values_match_reference_with_json_encoding(client, rng, op, sample):
    check_sample(
        client.options(binary=False), op, sample, rng, sample_choices(op, get_common_dtypes(op))[0]
    )

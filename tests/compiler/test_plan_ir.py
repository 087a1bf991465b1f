"""The plan verifier and the text form of a plan."""

import textwrap
from dataclasses import replace

import pytest

from opserve_core.dtypes import DType
from opserve_kernels.loop_ir.instructions import Instruction
from opserve_kernels.loop_ir.loops import Access, Axis, Buffer, make_copy_loop
from opserve_kernels.loop_ir.plan import If, NanFlag, Plan, While, make_sort_call
from opserve_kernels.loop_ir.printer import format_plan
from opserve_kernels.loop_ir.verifier import PlanVerificationError, verify_plan
from tests.support.programs import compile_plan, describe_array, make_op_function

SOURCE, TEMPORARY, OTHER, RESULT = (Buffer(16) for _ in range(4))
CONDITION, PREDICATE = Buffer(1), Buffer(1)


def make_copy(source, target, *, offset=0, stride=1, reports_nan=False):
    """Return a loop that copies four float32 elements."""
    axes = [Axis(4, (stride, 1))]
    loop = make_copy_loop(DType.FLOAT32, Access(source, offset), Access(target, 0), axes)
    return replace(loop, body=replace(loop.body, reports_nan=reports_nan))


def make_plan(*steps):
    return Plan((SOURCE, CONDITION), (RESULT,), (), steps)


def append_instruction(loop, instruction):
    instructions = (*loop.body.instructions, instruction)
    return replace(loop, body=replace(loop.body, instructions=instructions))


SET_PREDICATE = make_copy_loop(DType.BOOL, Access(CONDITION, 0), Access(PREDICATE, 0), [])
WRITE_RESULT, WRITE_TEMPORARY = make_copy(SOURCE, RESULT), make_copy(SOURCE, TEMPORARY)
READ_TEMPORARY, REPORT_NAN = (
    make_copy(TEMPORARY, RESULT),
    make_copy(SOURCE, RESULT, reports_nan=True),
)

VALID_PLANS = {
    "reversed access": [make_copy(SOURCE, RESULT, offset=3, stride=-1)],
    "written in both branches": [
        If(CONDITION, (WRITE_TEMPORARY,), (WRITE_TEMPORARY,)),
        READ_TEMPORARY,
    ],
    "written under the same flag": [
        REPORT_NAN,
        If(NanFlag(RESULT), (WRITE_TEMPORARY,)),
        If(NanFlag(RESULT), (READ_TEMPORARY,)),
    ],
    "written wherever the flag is reported": [
        REPORT_NAN,
        If(NanFlag(RESULT), (WRITE_TEMPORARY, make_copy(SOURCE, OTHER, reports_nan=True))),
        If(NanFlag(OTHER), (READ_TEMPORARY,)),
    ],
}

INVALID_PLANS = {
    r"steps\[0\]: access 0 spans elements 1 to 4 of a buffer of 4": [
        make_copy(SOURCE, RESULT, offset=1)
    ],
    "access 0 spans elements -3 to 0": [make_copy(SOURCE, RESULT, stride=-1)],
    "access 1 spans elements 0 to 3 of a buffer of 2": [make_copy(SOURCE, Buffer(8))],
    "access 0 spans elements 0 to 5": [WRITE_RESULT, make_sort_call(RESULT, DType.UINT32, 2, 3)],
    r"steps\[0\]: access 0 is read before it is written": [READ_TEMPORARY],
    r"steps\[1\]: access 0 is read before": [If(CONDITION, (WRITE_TEMPORARY,)), READ_TEMPORARY],
    r"else_steps\[0\]: access 0 is read": [If(CONDITION, (WRITE_TEMPORARY,), (READ_TEMPORARY,))],
    r"body\[0\]: access 0 is read before": [
        SET_PREDICATE,
        While(PREDICATE, (READ_TEMPORARY, WRITE_TEMPORARY, SET_PREDICATE)),
    ],
    "access 1 writes to an input": [WRITE_RESULT, make_copy(RESULT, SOURCE)],
    "access 0 writes to an input": [make_sort_call(SOURCE, DType.UINT32, 1, 4)],
    "output 0 is not written on every path": [
        SET_PREDICATE,
        While(PREDICATE, (WRITE_RESULT, SET_PREDICATE)),
    ],
    "the predicate is read before it is written": [If(PREDICATE, (WRITE_RESULT,))],
    "the predicate has 16 bytes": [If(SOURCE, (WRITE_RESULT,))],
    "the body never writes the predicate": [While(CONDITION, (WRITE_RESULT,))],
    "no earlier loop reports the NaN flag": [WRITE_RESULT, If(NanFlag(RESULT), ())],
    "%1 uses %1 before its definition": [
        append_instruction(WRITE_RESULT, Instruction("add", DType.FLOAT32, (0, 1)))
    ],
}


@pytest.mark.parametrize("name", VALID_PLANS)
def test_the_verifier_accepts(name):
    verify_plan(make_plan(*VALID_PLANS[name]))


@pytest.mark.parametrize("message", INVALID_PLANS)
def test_the_verifier_rejects(message):
    with pytest.raises(PlanVerificationError, match=message):
        verify_plan(make_plan(*INVALID_PLANS[message]))


def test_a_compiled_reduction_is_printed():
    plan = compile_plan(make_op_function("max", axis=1), describe_array(2, 3))
    expected = """\
        plan(in0: 24 bytes) -> (out0: 8 bytes)
          loop parallel=(2,) reduction=(3,) combiner=Max(%0)
            %0: float32 = load in0[0 + 3*i0 + 1*i1]
            %1: float32 = combiner_result
            store out0[0 + 1*i0], %1"""
    assert format_plan(plan) == textwrap.dedent(expected)


def test_nested_regions_and_extern_calls_are_printed():
    sort = make_sort_call(RESULT, DType.UINT32, 2, 2)
    loop = While(PREDICATE, (If(CONDITION, (), (SET_PREDICATE,)),))
    expected = """\
        plan(in0: 16 bytes, in1: 1 bytes) -> (out0: 16 bytes)
          temporaries tmp0: 1 bytes
          loop parallel=(4,) reports_nan
            %0: float32 = load in0[0 + 1*i0]
            store out0[0 + 1*i0], %0
          if stored_nan(out0)
            extern sort parallel=(2,) core=(2,)
              inout out0[0 + 2*i0 + 1*i1]: uint32
          while tmp0
            if in1
            else
              loop parallel=()
                %0: bool = load in1[0]
                store tmp0[0], %0"""
    plan = make_plan(REPORT_NAN, If(NanFlag(RESULT), (sort,)), loop)
    assert format_plan(plan) == textwrap.dedent(expected)


def test_scalars_and_masks_are_printed():
    pad = make_op_function("pad", paddings=[(1, 0)], value=2.5)
    text = format_plan(compile_plan(pad, describe_array(3)))
    assert "int64 = index [-1 + 1*i0]" in text
    assert "float32 = load in0[-1 + 1*i0] mask=%" in text
    assert "float32 = scalar 2.5" in text

"""The passes of `compile_graph`: result buffers, NaN fallbacks, and verification."""

import pytest

from opserve_core.dtypes import DType
from opserve_core.ir.function import Function
from opserve_core.ir.node import Primitive, make_placeholder
from opserve_core.ir.types import TensorType
from opserve_core.ir.verifier import GraphVerificationError
from opserve_core.primitives.annotations import NanFallback
from opserve_core.primitives.broadcast import reduce_sum
from opserve_core.primitives.elementwise import negate
from opserve_core.primitives.reductions import reduce_max
from opserve_kernels.compiler.pipeline import compile_graph
from opserve_kernels.cost_model import CPU
from opserve_kernels.loop_ir.loops import Loop
from opserve_kernels.loop_ir.plan import If, NanFlag
from tests.support.programs import compile_plan, describe_array, make_op_function

MATRIX = describe_array(64, 48)


def get_structure(steps):
    """Return "loop" for each loop of `steps`, and a nested list for each `If`."""
    return [get_structure(step.then_steps) if isinstance(step, If) else "loop" for step in steps]


def build_sum_with_fallback(x):
    return NanFallback()(reduce_sum(x, [1]), reduce_max(x, [1]))


def test_each_result_has_its_own_buffer_and_no_input_is_written():
    plan = compile_plan(lambda xp, x: (x, negate(x), negate(x)), MATRIX)
    assert len({*plan.inputs, *plan.outputs}) == 4
    assert {buffer for step in plan.steps for buffer in step.written_buffers} == set(plan.outputs)


def test_final_reshape_adds_no_copy():
    plan = compile_plan(lambda xp, x: xp.reshape(negate(x), shape=[-1]), MATRIX)
    assert get_structure(plan.steps) == ["loop"]
    assert plan.output_types[0].shape == (64 * 48,)


def test_empty_result_needs_no_step():
    assert compile_plan(make_op_function("exp"), describe_array(0, 3)).steps == ()


def test_fallback_runs_under_the_nan_flag_of_the_fast_loop():
    plan = compile_plan(lambda xp, x: build_sum_with_fallback(x), MATRIX)
    assert get_structure(plan.steps) == ["loop", ["loop", "loop"]]
    fast_loop, conditional = plan.steps
    assert fast_loop.body.reports_nan
    assert conditional.predicate == NanFlag(plan.outputs[0])
    # The NaNs are replaced in place, so the output is complete if the fallback is skipped.
    for loop in (fast_loop, conditional.then_steps[-1]):
        assert list(loop.written_buffers) == [plan.outputs[0]]


def test_tensor_with_a_use_outside_the_fallback_is_computed_unconditionally():
    plan = compile_plan(lambda xp, x: (build_sum_with_fallback(x), reduce_max(x, [1])), MATRIX)
    assert get_structure(plan.steps) == ["loop", "loop", ["loop"]]


def test_each_fallback_tests_its_own_flag():
    plan = compile_plan(lambda xp, *inputs: [*map(build_sum_with_fallback, inputs)], MATRIX, MATRIX)
    predicates = {step.predicate for step in plan.steps if isinstance(step, If)}
    assert predicates == {NanFlag(buffer) for buffer in plan.outputs}


def test_euclidean_distance_runs_one_loop_unless_it_finds_a_nan():
    fast_loop, *other_steps = compile_plan(make_op_function("cdist"), MATRIX, MATRIX).steps
    assert isinstance(fast_loop, Loop)
    assert {step.predicate for step in other_steps} == {NanFlag(fast_loop.written_buffers[0])}


class Unsupported(Primitive):
    def infer_type(self, x):
        return x.type


class DecomposesToFreeInput(Unsupported):
    def decompose(self, node):
        return make_placeholder(node.type)


def make_function(primitive):
    x = make_placeholder(TensorType(DType.FLOAT32, (4,)))
    return Function([x], [primitive(x)])


def test_verifier_names_the_pass_that_broke_the_graph():
    with pytest.raises(GraphVerificationError, match="after the pass 'decompose'"):
        compile_graph(make_function(DecomposesToFreeInput()), CPU, verify=True)


def test_primitive_without_a_rule_is_reported_by_name():
    with pytest.raises(NotImplementedError, match="Unsupported has no lowering"):
        compile_graph(make_function(Unsupported()), CPU)

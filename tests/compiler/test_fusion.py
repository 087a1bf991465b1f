"""Which loops fusion produces, and what they store."""

from dataclasses import replace

import numpy as np
import pytest

from opserve_core.primitives.annotations import Materialize
from opserve_core.primitives.broadcast import reduce_sum
from opserve_core.primitives.elementwise import negate
from opserve_kernels.cost_model import CPU, GPU
from opserve_kernels.loop_ir.plan import ExternCall, iterate_operations
from tests.compiler.plan_runner import run_on_cpu
from tests.support.programs import compile_plan, describe_array, make_op_function

MATRIX = describe_array(64, 48)


def count_stores(plan):
    """Return the number of stores of each loop of `plan`."""
    return [len(loop.body.stores) for loop in iterate_operations(plan.steps)]


def get_stored_dtypes(loop):
    return [loop.body.instructions[store.instruction].dtype for store in loop.body.stores]


def count_opcode(plan, opcode):
    loops = iterate_operations(plan.steps)
    return sum(
        instruction.opcode == opcode for loop in loops for instruction in loop.body.instructions
    )


def test_elementwise_ops_and_views_fuse_into_one_loop():
    def function(xp, x):
        return xp.tanh(xp.flip(xp.permute_dims(xp.add(x, x), axes=[1, 0]), axis=0))

    assert count_stores(compile_plan(function, MATRIX)) == [1]


def test_materialized_tensor_is_stored():
    plan = compile_plan(lambda xp, x: xp.tanh(Materialize()(xp.add(x, x))), MATRIX)
    assert count_stores(plan) == [1, 1]


@pytest.mark.parametrize(("shape", "stores"), [([8, 8, 48], [1]), ([48, 64], [1, 1])])
def test_reshape_is_fused_only_if_it_splits_axes(shape, stores):
    plan = compile_plan(lambda xp, x: xp.tanh(xp.reshape(xp.add(x, x), shape=shape)), MATRIX)
    assert count_stores(plan) == stores


def test_reduction_fuses_its_producer_and_its_epilogue():
    (loop,) = compile_plan(lambda xp, x: xp.tanh(reduce_sum(xp.exp(x), [1])), MATRIX).steps
    assert [axis.size for axis in loop.reduction_axes] == [48]


def test_operand_of_a_fallback_path_is_recomputed_instead_of_stored():
    fast_loop, _ = compile_plan(lambda xp, x: xp.sum(xp.exp(x), axis=1), MATRIX).steps
    assert "exp" in [instruction.opcode for instruction in fast_loop.body.instructions]


def test_broadcast_only_tensor_is_never_stored():
    def function(xp, x):
        differences = xp.subtract(xp.expand_dims(x, axis=0), xp.expand_dims(x, axis=1))
        return reduce_sum(xp.exp(differences), [2]), xp.max(xp.exp(differences), axis=2)

    assert count_stores(compile_plan(function, MATRIX)) == [1, 1]


@pytest.mark.parametrize(("limit", "stores"), [(8, [3]), (2, [2, 1])])
def test_independent_results_share_loops_up_to_the_device_limit(limit, stores):
    device = replace(CPU, max_horizontal_fusion=limit)
    plan = compile_plan(
        lambda xp, x: (xp.abs(x), xp.negative(x), xp.sqrt(x)), MATRIX, device=device
    )
    assert count_stores(plan) == stores


def test_long_chain_is_split_into_several_loops():
    def function(xp, x):
        for _ in range(CPU.max_fused_instructions + 10):
            x = xp.sqrt(x)
        return x

    assert count_stores(compile_plan(function, MATRIX)) == [1, 1]


@pytest.mark.parametrize(("device", "exp_count"), [(CPU, 1), (GPU, 2)])
def test_shared_exp_is_stored_on_the_cpu_and_recomputed_on_the_gpu(device, exp_count):
    def function(xp, x):
        return reduce_sum(xp.exp(x), [1]), xp.max(xp.exp(x), axis=1)

    assert count_opcode(compile_plan(function, MATRIX, device=device), "exp") == exp_count


def test_both_results_of_a_scan_are_stored_by_one_loop():
    (loop,) = compile_plan(make_op_function("cummin", axis=1), MATRIX).steps
    assert get_stored_dtypes(loop) == ["float32", "int64"]


def test_results_of_a_scan_stay_in_one_loop_beyond_the_instruction_limit():
    device = replace(CPU, max_fused_instructions=2)
    plan = compile_plan(lambda xp, x: xp.cummin(negate(x), axis=1), MATRIX, device=device)
    assert count_stores(plan) == [2]


@pytest.mark.parametrize(("index", "dtype"), [(0, "float32"), (1, "int64")])
def test_only_used_result_takes_an_epilogue_and_the_other_is_not_stored(index, dtype):
    (loop,) = compile_plan(lambda xp, x: xp.negative(xp.cummax(x, axis=1)[index]), MATRIX).steps
    assert get_stored_dtypes(loop) == [dtype]


@pytest.mark.parametrize(("shape", "axis"), [((40, 37), 0), ((40, 37), 1), ((3_000_000,), 0)])
def test_epilogue_of_scan_indices_is_correct(tmp_path, shape, axis):
    x = np.random.default_rng(0).standard_normal(shape).cumsum(axis)
    plan = compile_plan(lambda xp, x: xp.negative(xp.cummax(x, axis=axis)[1]), x)
    (actual,), *_ = run_on_cpu(plan, [x], None, tmp_path)
    record_indices = np.where(x == np.maximum.accumulate(x, axis), np.indices(shape)[axis], 0)
    assert len(plan.steps) == 1
    np.testing.assert_array_equal(actual, -np.maximum.accumulate(record_indices, axis))


def test_equal_multi_result_nodes_are_merged():
    plan = compile_plan(lambda xp, x: (xp.cummax(x, axis=1)[0], xp.cummax(x, axis=1)[1]), MATRIX)
    assert count_stores(plan) == [2]


def test_gradient_reuses_the_indices_of_the_forward_scan():
    plan = compile_plan(make_op_function("cummax", axis=1), MATRIX, kind="value_and_grad")
    assert count_stores(plan) == [2, 1]


def test_sort_is_a_fused_copy_followed_by_an_extern_call():
    plan = compile_plan(make_op_function("sort"), describe_array(64, 48, dtype=np.int32))
    assert [isinstance(step, ExternCall) for step in plan.steps] == [False, True, False]

"""`If` and `While` in hand-built plans, run on the CPU and on the emulated GPU."""

import copy
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from opserve_core.dtypes import DType
from opserve_core.ir.types import TensorType
from opserve_kernels.cpu.backend import build_program
from opserve_kernels.loop_ir.loops import Buffer
from opserve_kernels.loop_ir.plan import If, NanFlag, Plan, While
from opserve_kernels.loop_ir.verifier import verify_plan
from opserve_kernels.schedule.program import WhileTask
from tests.compiler.plan_runner import RunResult, run_on_cpu, run_on_gpu
from tests.support.gpu_emulation import enable_gpu_emulation
from tests.support.programs import compile_plan, describe_array, find_row_tiles, find_tasks


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(params=["cpu", "gpu"])
def run_plan(request, cache_directory, monkeypatch, tmp_path):
    """Return a function that runs a plan. The GPU is a real one with `--device`."""
    run_in_process = run_on_cpu if request.param == "cpu" else run_on_gpu
    is_emulated = request.param == "gpu" and not request.config.getoption("device")
    if is_emulated:
        enable_gpu_emulation(monkeypatch, tmp_path, "address")

    def run(plan, *arrays, max_yields=None):
        arguments = plan, [np.asarray(array) for array in arrays], max_yields, cache_directory
        if not is_emulated:
            return RunResult(*run_in_process(*arguments))
        path = tmp_path / "run.pickle"
        path.write_bytes(pickle.dumps(arguments))
        command = [sys.executable, "-m", "tests.compiler.plan_runner", path]
        subprocess.run(command, check=True, cwd=request.config.rootpath, timeout=300)
        return RunResult(*pickle.loads(path.read_bytes()))

    return run


class PlanBuilder:
    """Builds a plan from compiled fragments, which may read and write any of its buffers."""

    def __init__(self):
        self._arrays = {}

    def create_buffer(self, *shape, dtype=np.float32):
        array = describe_array(*shape, dtype=dtype)
        buffer = Buffer(array.nbytes)
        self._arrays[buffer] = array
        return buffer

    def assign(self, target, op, *sources, **attrs):
        """Return the steps of `target = op(*sources, **attrs)`; `op` is a name or a function."""
        function = op if callable(op) else lambda xp, *inputs: getattr(xp, op)(*inputs, **attrs)
        fragment = compile_plan(function, *(self._arrays[source] for source in sources))
        pairs = zip(fragment.inputs + fragment.outputs, (*sources, target), strict=True)
        return copy.deepcopy(fragment.steps, {id(old): new for old, new in pairs})

    def repeat(self, trip_count, body):
        """Return the steps that run `body` in a loop. `trip_count` holds the int64 count."""
        remaining, is_running = self.create_buffer(dtype=np.int64), self.create_buffer(dtype=bool)

        def count_down(xp, count):
            return xp.subtract(count, xp.ones_like(count))

        test_steps = self.assign(is_running, "astype", remaining, dtype="bool")
        return (
            *self.assign(remaining, "positive", trip_count),
            *test_steps,
            While(is_running, (*body, *self.assign(remaining, count_down, remaining), *test_steps)),
        )

    def build(self, inputs, outputs, steps):
        arrays = (self._arrays[buffer] for buffer in outputs)
        output_types = tuple(TensorType(DType(x.dtype.name), x.shape) for x in arrays)
        plan = Plan(tuple(inputs), tuple(outputs), output_types, tuple(steps))
        verify_plan(plan)
        return plan


@pytest.fixture
def builder():
    return PlanBuilder()


X = np.arange(1, 6, dtype=np.float32)


@pytest.mark.parametrize("condition", [True, False])
def test_if_runs_and_loads_only_the_branch_taken(run_plan, builder, condition):
    predicate = builder.create_buffer(dtype=bool)
    x, doubled, y = (builder.create_buffer(5) for _ in range(3))
    then_steps = builder.assign(doubled, "add", x, x) + builder.assign(y, "add", doubled, x)
    step = If(predicate, then_steps, builder.assign(y, "multiply", x, x))
    result = run_plan(builder.build([predicate, x], [y], [step]), condition, X)
    np.testing.assert_array_equal(result.outputs[0], 3 * X if condition else X * X)
    assert result.loaded_task_count == (2 if condition else 1)


@pytest.mark.parametrize("iteration_count", [0, 1, 7])
def test_while_updates_its_state_and_loads_its_body_once(run_plan, builder, iteration_count):
    trip_count = builder.create_buffer(dtype=np.int64)
    x, total = builder.create_buffer(5), builder.create_buffer(5)
    loop_steps = builder.repeat(trip_count, builder.assign(total, "add", total, x))
    plan = builder.build(
        [trip_count, x], [total], builder.assign(total, "positive", x) + loop_steps
    )
    result = run_plan(plan, iteration_count, X)
    np.testing.assert_array_equal(result.outputs[0], X * (iteration_count + 1))
    assert result.loaded_task_count == (6 if iteration_count else 3)


def test_a_temporary_read_early_in_the_body_survives_each_iteration(run_plan, builder):
    trip_count = builder.create_buffer(dtype=np.int64)
    x, invariant, scratch, total = (builder.create_buffer(5) for _ in range(4))
    body = (
        *builder.assign(total, "add", total, invariant),
        *builder.assign(scratch, "add", total, x),  # Starts after the last use of `invariant`.
        *builder.assign(total, "add", scratch, x),
    )
    steps = (
        *builder.assign(invariant, "multiply", x, x),
        *builder.assign(total, "positive", x),
        *builder.repeat(trip_count, body),
    )
    result = run_plan(builder.build([trip_count, x], [total], steps), 3, X)
    np.testing.assert_array_equal(result.outputs[0], X + 3 * (X * X + 2 * X))


def test_nested_loops_with_a_conditional_and_an_extern_call(run_plan, builder):
    trip_count, is_small = builder.create_buffer(dtype=np.int64), builder.create_buffer(dtype=bool)
    x, state, ordered = (builder.create_buffer(5) for _ in range(3))

    def compare_sums(xp, state, x):
        return xp.less(xp.sum(state), xp.sum(xp.multiply(x, x)))

    inner_body = (
        *builder.assign(is_small, compare_sums, state, x),
        If(
            is_small,
            builder.assign(state, "add", state, state),
            builder.assign(ordered, "sort", state, descending=True)
            + builder.assign(state, "subtract", ordered, x),
        ),
    )
    steps = builder.assign(state, "positive", x)
    steps += builder.repeat(trip_count, builder.repeat(trip_count, inner_body))
    result = run_plan(builder.build([trip_count, x], [state], steps), 3, X)

    expected = X
    for _ in range(9):
        is_below = expected.sum() < (X * X).sum()
        expected = 2 * expected if is_below else np.sort(expected)[::-1] - X
    np.testing.assert_array_equal(result.outputs[0], expected)


def test_an_endless_loop_yields_and_can_be_abandoned(run_plan, builder):
    trip_count = builder.create_buffer(dtype=np.int64)
    x, total = builder.create_buffer(5), builder.create_buffer(5)
    loop_steps = builder.repeat(trip_count, builder.assign(total, "add", total, x))
    plan = builder.build(
        [trip_count, x], [total], builder.assign(total, "positive", x) + loop_steps
    )
    result = run_plan(plan, 2**62, X, max_yields=50)
    assert result.yield_count == 50
    assert 40 <= result.outputs[0][0] <= 51  # One iteration for each yield, after loading.


def test_a_nan_flag_is_cleared_for_each_iteration(run_plan, builder):
    trip_count = builder.create_buffer(dtype=np.int64)
    x, state, product, fallback_count = (builder.create_buffer(5) for _ in range(4))
    (multiply,) = builder.assign(product, "multiply", state, state)
    fallback = builder.assign(fallback_count, "add", fallback_count, x)
    body = (
        replace(multiply, body=replace(multiply.body, reports_nan=True)),
        If(NanFlag(product), fallback + builder.assign(state, "positive", x)),
    )
    steps = (
        *builder.assign(state, "full_like", x, fill_value=np.nan),
        *builder.assign(fallback_count, "subtract", x, x),
        *builder.repeat(trip_count, body),
    )
    result = run_plan(builder.build([trip_count, x], [fallback_count], steps), 4, X)
    np.testing.assert_array_equal(result.outputs[0], X)


def test_a_loop_body_is_row_tiled_and_keeps_its_state(builder, cache_directory):
    x_array = np.random.default_rng(0).standard_normal((4099, 257), np.float32)
    trip_count = builder.create_buffer(dtype=np.int64)
    x, state, weights, y = (builder.create_buffer(*x_array.shape) for _ in range(4))
    body = builder.assign(weights, "softmax", state) + builder.assign(state, "add", state, weights)
    steps = (
        *builder.assign(state, "positive", x),
        *builder.repeat(trip_count, body),
        *builder.assign(y, "positive", state),
    )
    plan = builder.build([trip_count, x], [y], steps)
    program = build_program(plan, 2)
    (loop,) = find_tasks(program, WhileTask)
    assert loop.body[0] is find_row_tiles(program)[0]

    (actual,), *_ = run_on_cpu(plan, [np.array(3), x_array], None, cache_directory)
    expected = x_array.astype(float)
    for _ in range(3):
        expected += np.exp(expected) / np.exp(expected).sum(1, keepdims=True)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_tiles_that_run_again_for_a_fallback_repeat_no_update_in_place(
    builder, cache_directory, is_in_place
):
    x_array = np.random.default_rng(0).standard_normal((4096, 256), np.float32)
    x_array[-1] = 1e30  # Its squares overflow.
    trip_count, bias = builder.create_buffer(dtype=np.int64), builder.create_buffer(1, 256)
    x, state = builder.create_buffer(4096, 256), builder.create_buffer(4096, 256)
    body = (
        *builder.assign(state, "add", state if is_in_place else x, bias),
        *builder.assign(builder.create_buffer(4096, 1), "cdist", state, bias),
    )
    steps = builder.assign(state, "positive", x) + builder.repeat(trip_count, body)
    plan = builder.build([trip_count, x, bias], [state], steps)
    assert bool(find_row_tiles(build_program(plan, 2))) != is_in_place

    (actual,), *_ = run_on_cpu(plan, [np.array(1), x_array, x_array[:1]], None, cache_directory)
    np.testing.assert_array_equal(actual, x_array + x_array[:1])

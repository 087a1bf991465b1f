"""The step count, kernels and workspace size of representative programs on both back ends."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from opserve_kernels import cost_model
from opserve_kernels.cpu import backend as cpu_backend
from opserve_kernels.cuda import backend as cuda_backend
from opserve_kernels.loop_ir.plan import iterate_operations
from opserve_kernels.schedule.extern_calls import ExternTask
from opserve_kernels.schedule.program import IfTask, RowTileTask
from tests.support.programs import compile_plan, describe_array, find_row_tiles, make_op_function

X = describe_array(64, 128)
WEIGHTS = describe_array(128, 256)


class Expected(NamedTuple):
    """`step_count` counts the plan's top-level steps, and `tasks` names the program's."""

    step_count: int
    tasks: str
    workspace_bytes: int


class Case(NamedTuple):
    function: object
    arrays: list
    cpu: Expected
    gpu: Expected
    kind: str = "forward"


CASES = {
    "elementwise chain": Case(
        lambda xp, x, y: xp.exp(xp.add(xp.multiply(x, y), x)),
        [X, describe_array(128)],
        cpu=Expected(1, "elementwise", 0),
        gpu=Expected(1, "elementwise", 0),
    ),
    "row sums": Case(
        make_op_function("sum", axis=1),
        [X],
        cpu=Expected(2, "reduce if", 256),
        gpu=Expected(2, "reduce if", 256),
    ),
    # The CPU stores the exponentials, and the GPU computes them twice.
    "softmax": Case(
        make_op_function("softmax"),
        [X],
        cpu=Expected(4, "reduce elementwise reduce elementwise", X.nbytes + 256),
        gpu=Expected(3, "reduce reduce elementwise", 2 * 256),
    ),
    "large softmax": Case(
        make_op_function("softmax"),
        [describe_array(4096, 1024)],
        cpu=Expected(4, "row_tiles", 2 * (16 * 4096 + 64)),
        gpu=Expected(3, "reduce reduce elementwise", 2 * 4096 * 4),
    ),
    "cumulative sum": Case(
        make_op_function("cumulative_sum", axis=1),
        [X],
        cpu=Expected(1, "prefix_scan", 0),
        gpu=Expected(1, "prefix_scan", 0),
    ),
    "transpose": Case(
        make_op_function("matrix_transpose"),
        [describe_array(512, 512)],
        cpu=Expected(1, "transpose", 0),
        gpu=Expected(1, "elementwise", 0),
    ),
    "sort": Case(
        make_op_function("sort"),
        [X],
        cpu=Expected(3, "elementwise extern_sort elementwise", 8 * X.size),
        gpu=Expected(3, "elementwise extern_sort elementwise", 8 * X.size),
    ),
    "gradient of take": Case(
        make_op_function("take", axis=0),
        [X, describe_array(10, dtype=np.int64)],
        cpu=Expected(2, "elementwise scatter", 65_664),
        gpu=Expected(2, "elementwise scatter scatter scatter scatter", 196_736),
        kind="grad",
    ),
    "Manhattan distances": Case(
        make_op_function("cdist", p=1),
        [X, X],
        cpu=Expected(1, "elementwise reduce", X.nbytes),
        gpu=Expected(1, "pairwise reduce", 2 * 64 * 64 * 4),
    ),
    "Euclidean distances": Case(
        make_op_function("cdist"),
        [X, X],
        cpu=Expected(2, "elementwise reduce if", 81_920),
        gpu=Expected(2, "pairwise reduce if", 49_152),
    ),
    "matmul": Case(
        make_op_function("matmul"),
        [X, WEIGHTS],
        cpu=Expected(1, "elementwise reduce", WEIGHTS.nbytes),
        gpu=Expected(1, "extern_matmul", 0),
    ),
    "matmul with few rows": Case(
        make_op_function("matmul"),
        [describe_array(8, 128), WEIGHTS],
        cpu=Expected(1, "reduce", 0),
        gpu=Expected(1, "reduce", 0),
    ),
    "matmul with a producer and an epilogue": Case(
        lambda xp, x, weights: xp.tanh(xp.matmul(xp.exp(x), weights)),
        [X, WEIGHTS],
        cpu=Expected(2, "elementwise elementwise reduce", X.nbytes + WEIGHTS.nbytes),
        gpu=Expected(2, "elementwise extern_matmul elementwise", X.nbytes + 64 * 256 * 4),
    ),
}


def compile_program(device_name, function, *arrays, kind="forward"):
    """Return the plan and the program of `function` for the device "cpu" or "gpu"."""
    if device_name == "cpu":
        plan = compile_plan(function, *arrays, kind=kind, device=cost_model.CPU)
        return plan, cpu_backend.build_program(plan, 2)
    plan = compile_plan(function, *arrays, kind=kind, device=cost_model.GPU)
    return plan, cuda_backend.build_program(plan)


def get_task_name(task):
    """Return the kind of `task`, which for a kernel is the name of the module that defines it."""
    match task:
        case IfTask():
            return "if"
        case RowTileTask():
            return "row_tiles"
        case ExternTask():
            return f"extern_{task.function.value}"
    kernel = task.variant.kernel if isinstance(task, cuda_backend.KernelTask) else task.kernel
    return type(kernel).__module__.rpartition(".")[2]


@pytest.mark.parametrize("device_name", ["cpu", "gpu"])
@pytest.mark.parametrize("name", CASES)
def test_steps_kernels_and_workspace(name, device_name):
    case = CASES[name]
    plan, program = compile_program(device_name, case.function, *case.arrays, kind=case.kind)
    tasks = " ".join(map(get_task_name, program.tasks))
    assert Expected(len(plan.steps), tasks, program.workspace_bytes) == getattr(case, device_name)


@pytest.mark.parametrize("device_name", ["cpu", "gpu"])
def test_the_nan_fallback_tests_the_flag_of_the_fast_path(device_name):
    _, program = compile_program(device_name, make_op_function("cdist"), X, X)
    *_, fallback = program.tasks
    assert (program.flag_count, fallback.predicate, fallback.else_tasks) == (2, 1, ())


@pytest.mark.parametrize("device_name", ["cpu", "gpu"])
def test_the_workspace_of_a_search_does_not_grow_with_the_query_count(device_name):
    def find_neighbors(xp, queries, points):
        return xp.topk(xp.cdist(queries, points, p=1), k=5, largest=False)

    points = describe_array(200_000, 8)
    small, large = (
        compile_program(device_name, find_neighbors, describe_array(query_count, 8), points)[1]
        for query_count in (800, 80_000)
    )
    assert small.workspace_bytes == large.workspace_bytes < 80 << 20
    assert [tiles.tile_count for tiles in find_row_tiles(large)] == [1000]


def test_an_operand_that_all_tiles_share_is_packed_once():
    def find_min_distances(xp, x, y):
        return xp.min(xp.cdist(x, y, p=1), axis=1)

    arrays = describe_array(1 << 16, 8), describe_array(128, 8)
    _, program = compile_program("cpu", find_min_distances, *arrays)
    assert list(map(get_task_name, program.tasks[:2])) == ["elementwise", "row_tiles"]
    assert list(map(get_task_name, program.tasks[1].program.tasks)) == ["reduce", "reduce"]


def test_the_time_estimate_excludes_nan_fallbacks():
    plan = compile_plan(make_op_function("cdist"), X, X)
    fast_loop, *fallback_loops = iterate_operations(plan.steps)
    assert fallback_loops
    fast_plan = replace(plan, steps=(fast_loop,))
    seconds = cost_model.estimate_compute_seconds(plan)
    assert seconds == cost_model.estimate_compute_seconds(fast_plan) > 0

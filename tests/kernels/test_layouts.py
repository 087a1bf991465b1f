"""Sizes and shapes that change the CPU schedule. Each test also checks that schedule."""

import numpy as np
import pytest

import opserve
from opserve_kernels.cpu.kernels.prefix_scan import PrefixScanKernel
from opserve_kernels.cpu.kernels.reduce import ReduceKernel
from opserve_kernels.cpu.kernels.transpose import TransposeKernel
from opserve_kernels.cpu.loop_nest import STORE_MODE_INDEX, StoreMode, StrideKind
from opserve_kernels.cpu.task import KernelTask
from tests.support.programs import (
    compile_cpu_program,
    find_cpu_kernels,
    find_tasks,
    make_op_function,
)

rng = np.random.default_rng(0)


def make_random_array(*shape, dtype=np.float32):
    return rng.integers(-100, 100, shape).astype(dtype)


def compile_op(op, *arrays, **attrs):
    return compile_cpu_program(make_op_function(op, **attrs), *arrays)


def get_main_store_mode(program):
    """Return the store mode of the task that has the most chunks."""
    task = max(find_tasks(program, KernelTask), key=lambda task: task.chunk_count)
    return StoreMode(task.argument_table[STORE_MODE_INDEX])


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.float64])
@pytest.mark.parametrize(
    ("width", "row_mode", "column_mode"),
    [
        (3, StoreMode.STREAMED, StoreMode.CACHED),
        (48, StoreMode.STREAMED, StoreMode.STREAMED),
        (63, StoreMode.STAGED, StoreMode.STAGED),
        (1031, StoreMode.STREAMED, StoreMode.STREAMED),
    ],
)
def test_large_results_bypass_the_cache(client, width, row_mode, column_mode, dtype):
    x = make_random_array((17 << 20) // np.dtype(dtype).itemsize // width, width, dtype=dtype)
    row, column = x[0], x[:, :1]
    assert get_main_store_mode(compile_op("add", x, row)) is row_mode
    assert get_main_store_mode(compile_op("minimum", x, column)) is column_mode

    np.testing.assert_array_equal(client.run("add", x, row), x + row)
    np.testing.assert_array_equal(client.run("minimum", x, column), np.minimum(x, column))


@pytest.mark.parametrize(
    ("shape", "axis", "store_mode", "pass_count"),
    [
        ((1501, 1031), 0, StoreMode.STREAMED, 1),
        ((1501, 1031), 1, StoreMode.STREAMED, 1),
        ((3, 600_001), 0, StoreMode.STREAMED, 1),
        ((3, 600_001), 1, StoreMode.STREAMED, 1),
        ((600_001, 3), 0, StoreMode.CACHED, 2),
        ((600_001, 3), 1, StoreMode.CACHED, 1),
        ((70_001, 32), 0, StoreMode.STREAMED, 2),
        ((70_001, 32), 1, StoreMode.STREAMED, 1),
    ],
)
def test_prefix_scans_that_stream_or_are_split(client, shape, axis, store_mode, pass_count):
    positions = np.indices(shape)[axis]
    x = make_random_array(*shape) - positions // 7
    program = compile_op("cummin", x, axis=axis)
    assert get_main_store_mode(program) is store_mode
    assert len(find_cpu_kernels(program, PrefixScanKernel)) == pass_count

    values, indices = client.run("cummin", x, axis=axis)
    np.testing.assert_array_equal(values, np.minimum.accumulate(x, axis))
    expected_indices = np.maximum.accumulate(np.where(x == values, positions, 0), axis)
    np.testing.assert_array_equal(indices, expected_indices)


def test_results_do_not_depend_on_the_thread_count(client):
    x, y = rng.standard_normal((2, 300, 700), np.float32)
    vector = rng.standard_normal(3_000_000, np.float32)
    calls = [
        ("cdist", [x[:3], y], {"p": 3}, "value_and_grad", None),
        ("add", [vector, vector[:1]], {}, "grad", [vector]),
        ("cummax", [np.tile(x, 8)], {"axis": 0}, "grad", [np.tile(y, 8)]),
    ]
    with opserve.local(threads=1) as one_thread, opserve.local(threads=5) as five_threads:
        for op, inputs, attrs, kind, sens in calls:
            program = compile_cpu_program(make_op_function(op, **attrs), *inputs, kind=kind)
            assert any(task.thread_count > 1 for task in find_tasks(program, KernelTask))
            results = set()
            for service in (client, one_thread, five_threads):
                outputs = service.call(op, inputs, attrs, kind, sens=sens).outputs
                results.add(b"".join(output.tobytes() for output in outputs))
            assert len(results) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.float16, np.int64, bool])
@pytest.mark.parametrize("shape", [(517, 301), (3, 9, 2001), (40_001, 9)])
def test_transposed_operands_use_the_transpose_kernel(client, shape, dtype):
    x = make_random_array(*shape, dtype=dtype)
    assert find_cpu_kernels(compile_op("matrix_transpose", x), TransposeKernel)
    np.testing.assert_array_equal(client.run("matrix_transpose", x), x.mT)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_wide_product_in_panels_is_exact_on_integers(client, dtype, is_transposed):
    def multiply(xp, left, right):
        return xp.matmul(xp.matrix_transpose(left) if is_transposed else left, right)

    a, b = (rng.integers(-9, 9, shape).astype(dtype) for shape in [(2, 301, 270), (270, 333)])
    left = np.ascontiguousarray(a.mT) if is_transposed else a
    program = compile_cpu_program(multiply, left, b)
    assert len(find_cpu_kernels(program, ReduceKernel)) == 2  # Whole panels, and the remainder.
    assert len(find_cpu_kernels(program, TransposeKernel)) == is_transposed

    with client:
        actual = opserve.jit(lambda left, right: multiply(opserve, left, right))(left, b)
    np.testing.assert_array_equal(actual, a @ b)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.float64])
@pytest.mark.parametrize("stride", [2, 3, 4])
def test_short_last_axes_and_short_strides(client, stride, dtype):
    def run_with_lane_stride(lane_stride, op, *arrays, **attrs):
        kernels = find_cpu_kernels(compile_op(op, *arrays, **attrs))
        assert StrideKind(lane_stride) in kernels[0].lane_strides
        return client.run(op, *arrays, **attrs)

    x = make_random_array(20_011, stride, dtype=dtype)
    column, flat = x[:, :1], np.tile(x.reshape(-1), 2)
    check = np.testing.assert_array_equal
    check(run_with_lane_stride(stride, "max", x, axis=1), x.max(1))
    check(run_with_lane_stride(stride, "minimum", x, column), np.minimum(x, column))
    check(run_with_lane_stride(-1, "flip", x), x[::-1, ::-1])
    check(run_with_lane_stride(stride, "getitem", flat, key=[[1, None, stride]]), flat[1::stride])
    for axis in (0, 1):
        check(run_with_lane_stride(stride, "cumulative_sum", x, axis=axis), x.cumsum(axis))
    check(client.run("stack", *x.T, axis=1), x)

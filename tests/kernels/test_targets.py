"""The CPU kernels for other instruction sets than the host's, compiled and run in this process."""

import platform

import ml_dtypes
import numpy as np
import pytest

from opserve_kernels.cpu.jit import JitCompiler, compile_kernel, get_host_target
from opserve_kernels.cpu.kernels.row_tile import RowTileKernel
from opserve_kernels.cpu.runtime import CpuRuntime
from opserve_kernels.cpu.target import Target
from tests.support.programs import (
    compile_cpu_program,
    compile_plan,
    describe_array,
    find_cpu_kernels,
    make_op_function,
    start_on_cpu,
)

CALLS = [
    ("minimum", [(37, 1), (37, 45)], {}, np.float16),
    ("add", [(37, 45), (45,)], {}, ml_dtypes.bfloat16),
    ("cummin", [(37, 45)], {"axis": 1}, np.float64),
    ("cummax", [(37, 45)], {"axis": 0}, np.float32),
    ("pad", [(37, 45)], {"paddings": [(1, 2), (3, -4)], "mode": "reflect"}, np.float32),
    ("pad", [(37, 145)], {"paddings": [(1, 2), (3, 4)]}, np.float16),
    ("cummin", [(12_001, 3)], {"axis": 0}, np.float32),
    ("softmax", [(300_001, 3)], {}, np.float32),
    ("cdist", [(37, 45), (71, 45)], {"p": 2.3}, np.float32),
]

requires_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")


def create_x86_runtime(cpu, features):
    return CpuRuntime(JitCompiler(Target(get_host_target().triple, cpu, features), None), 1)


def run_value_and_grad(runtime, op, arrays, attrs):
    plan = compile_plan(make_op_function(op, **attrs), *arrays, kind="value_and_grad")
    outputs, run = start_on_cpu(runtime, plan, arrays)
    list(run)
    return outputs


@requires_x86
@pytest.mark.parametrize(
    ("cpu", "features"), [("x86-64-v3", "+avx2,+f16c"), ("x86-64-v2", "")], ids=["avx2", "sse4"]
)
def test_narrower_x86_vectors_give_the_same_results(client, cpu, features):
    if features and get_host_target().vector_bytes < 32:
        pytest.skip(f"this processor lacks {features}")
    runtime = create_x86_runtime(cpu, features)
    for op, shapes, attrs, dtype in CALLS:
        arrays = [
            np.random.default_rng(len(shape)).standard_normal(shape).astype(dtype)
            for shape in shapes
        ]
        outputs = run_value_and_grad(runtime, op, arrays, attrs)
        host_outputs = client.call(op, arrays, attrs, "value_and_grad").outputs
        for actual, expected in zip(outputs, host_outputs, strict=True):
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), 1e-5, 1e-5)


def test_every_kernel_kind_compiles_for_neon():
    target = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
    kernels = [RowTileKernel()]
    for op, shapes, attrs, dtype in CALLS:
        arrays = [describe_array(*shape, dtype=dtype) for shape in shapes]
        program = compile_cpu_program(make_op_function(op, **attrs), *arrays, kind="value_and_grad")
        kernels += find_cpu_kernels(program)
    for kernel in dict.fromkeys(kernels):
        assert compile_kernel(target, kernel).startswith(b"\x7fELF")


@requires_x86
def test_every_float16_adds_exactly_without_conversion_instructions():
    a = np.tile(np.arange(2**16, dtype=np.uint16), 8).view(np.float16)
    b = np.random.default_rng(0).permutation(a)
    total = run_value_and_grad(create_x86_runtime("x86-64-v2", ""), "add", [a, b], {})[0]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(total, a + b)

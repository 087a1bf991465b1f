"""Runs the real CUDA source and launches, and compares them with the references and the CPU."""

import os
import subprocess
import sys

import numpy as np
import pytest

import opserve
from tests.gpu.kernel_cases import SCHEDULE_CASES, TEMPLATE_CASES
from tests.ops.support.checks import check_values
from tests.ops.support.comparison import SUM, assert_matches
from tests.ops.support.dtypes import ALL, F32, F64
from tests.ops.support.samples import MODES, make_random_sampler
from tests.ops.table import DIFFERENTIABLE, OPS
from tests.support.gpu_emulation import SANITIZERS, enable_gpu_emulation
from tests.support.processes import start_server


def check_against_cpu(gpu, op, inputs, attrs, kind, tolerance=SUM):
    """Assert that `op` returns the same on `gpu` as on the CPU, with random cotangents."""
    rng, cpu = np.random.default_rng(1), gpu.options(device="cpu")
    sens = None
    if kind != "forward":
        outputs = cpu.call(op, inputs, attrs).outputs
        sens = [rng.random(y.shape).astype(y.dtype) for y in outputs if y.dtype.kind in "fV"]
    actual, expected = (client.call(op, inputs, attrs, kind, sens=sens) for client in (gpu, cpu))
    assert actual.device.startswith("gpu")
    assert_matches(actual.outputs, expected.outputs, tolerance)


@pytest.mark.parametrize("name", SCHEDULE_CASES)
def test_each_schedule_matches_the_cpu(gpu, name):
    case = SCHEDULE_CASES[name]
    check_against_cpu(gpu, case.op, case.make_inputs(), case.attrs, case.get_call_kind())


@pytest.mark.parametrize("dtype", ALL, ids=str)
@pytest.mark.parametrize("name", TEMPLATE_CASES)
def test_each_template_matches_the_cpu_in_every_dtype(gpu, name, dtype):
    case = TEMPLATE_CASES[name]
    check_against_cpu(gpu, case.op, case.make_inputs(dtype), case.attrs, case.get_call_kind(dtype))


@pytest.mark.parametrize(
    "ops",
    [OPS[i : i + len(SANITIZERS)] for i in range(0, len(OPS), len(SANITIZERS))],
    ids=lambda ops: "+".join(map(str, ops)),
)
def test_each_op_matches_its_reference_and_the_cpu_gradient(gpu, ops, request):
    """Rotates sanitizers, modes and dtypes over the ops; `make gpu-emulated` runs them all."""
    op = ops[list(SANITIZERS).index(request.node.callspec.params["gpu"]) % len(ops)]
    rotation, sample, sampler = (
        op.rotation_offset,
        op.samples[0],
        make_random_sampler(np.random.default_rng(0)),
    )
    gpu = gpu.options(mode=MODES[rotation // 16 % 2])
    inputs = op.make_inputs(sample, sampler, op.dtypes[rotation % len(op.dtypes)])
    check_values(gpu, op.name, *inputs, **sample.attrs)
    if op in DIFFERENTIABLE:
        check_against_cpu(gpu, op.name, op.make_inputs(sample, sampler, F32), sample.attrs, "grad")


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_scatter_adds_subnormal_huge_and_non_finite_terms(gpu, dtype):
    limits, inf = np.finfo(dtype), np.inf
    pairs = [(limits.smallest_subnormal,) * 2, (limits.max, -limits.max / 2), (1, limits.eps)]
    sens = np.array([*pairs, (inf, 1), (-inf, -inf), (inf, -inf), (np.nan, 0), (0, 0)], dtype)
    x = np.tile(np.array([0, 1], dtype), (len(sens), 1))
    with np.errstate(invalid="ignore"):
        expected = sens.sum(1)
    assert_matches(gpu.grad("cummin", x, sens=sens, axis=1)[:, 0], expected)


def test_distances_that_need_the_nan_fallback(gpu):
    x = np.float32([[3e38, 1e38], [1e-45, 1e-45], [3, 4]])
    check_against_cpu(gpu, "cdist", [x, np.zeros((1, 2), F32)], {}, "value_and_grad")


@pytest.mark.skipif("CONFORMANCE" not in os.environ, reason="CONFORMANCE names no checker")
@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_the_conformance_cases_pass(sanitizer, pytestconfig, monkeypatch, tmp_path):
    if not pytestconfig.getoption("device"):
        enable_gpu_emulation(monkeypatch, tmp_path, sanitizer)
    with start_server() as (url, _):
        subprocess.run(
            [sys.executable, os.environ["CONFORMANCE"], url, "--device", "gpu"], check=True
        )


def test_matmul_over_a_batch_axis_that_neither_operand_has(gpu):
    a, w, s = (np.ones(shape, F32) for shape in [(3, 32, 33), (33, 34), (32, 34)])
    with gpu.options():
        gradient = opserve.jit(opserve.grad(lambda a: ((a @ w).sum(0) * s).sum()))(a)
        assert_matches(gradient.numpy(), 34 * a)

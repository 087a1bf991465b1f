"""Checks that the math functions are within 4 ulps over their entire domains."""

import platform

import ml_dtypes
import numpy as np
import pytest

from opserve_core.dtypes import DType
from opserve_core.ir.function import Function
from opserve_core.ir.node import make_placeholder
from opserve_core.ir.types import TensorType
from opserve_core.ops import OPS
from opserve_kernels.compiler.pipeline import compile_graph
from opserve_kernels.cost_model import CPU
from opserve_kernels.cpu.backend import build_program
from opserve_kernels.cpu.jit import JitCompiler, get_host_target
from opserve_kernels.cpu.runtime import CpuRuntime
from opserve_kernels.cpu.target import Target
from opserve_kernels.runtime.executor import Executable
from tests.ops.support.comparison import assert_matches
from tests.ops.support.dtypes import F32, F64, FLOATS
from tests.ops.support.math_references import REFERENCES, UNARY

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def get_op_and_attrs(name):
    return ("gelu", {"approximate": "tanh"}) if name == "tanh_gelu" else (name, {})


def evaluate_reference(name, *operands):
    """Return the reference `name` at `operands`, computed in a wider dtype."""
    reference_dtype = np.longdouble if operands[0].dtype == F64 else F64
    if reference_dtype is np.longdouble and np.finfo(reference_dtype).nmant < 63:
        pytest.skip("long double has too little precision to be a reference for float64")
    return REFERENCES[name](*(x.astype(reference_dtype) for x in operands))


def sample_bit_patterns(rng, dtype, count):
    return np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)


def perturb_by_ulps(rng, x, max_ulps=3):
    bits = x.view(f"i{x.itemsize}")
    return (bits + rng.integers(-max_ulps, max_ulps + 1, x.shape).astype(bits.dtype)).view(x.dtype)


def sample_domain(rng, dtype, count):
    """Return `count` random bit patterns, plus values where formulas switch or results underflow.

    A 16-bit `dtype` is enumerated exhaustively.
    """
    if dtype.itemsize == 2:
        return np.arange(2**16, dtype=np.uint16).view(dtype)
    region_size, info = count // 8, np.finfo(dtype)
    regions = [
        rng.uniform(-2, 2, 2 * region_size),
        rng.uniform(-40, 40, region_size),
        np.exp2(rng.uniform(-info.nmant - 2, info.nmant + 8, region_size))
        * rng.choice([-1, 1], region_size),
        (1 + np.exp2(rng.uniform(-info.nmant, 0, region_size)) * rng.uniform(-1, 1, region_size)),
        rng.uniform(0.65, 0.85, region_size) * info.maxexp * rng.choice([-1, 1], region_size),
        np.round(np.exp2(rng.uniform(0, info.nmant, region_size))) * (np.pi / 2),
        info.smallest_normal * np.exp2(rng.uniform(-info.nmant, 2, region_size // 8)),
    ]
    return np.concatenate(
        [
            sample_bit_patterns(rng, dtype, count),
            perturb_by_ulps(rng, np.hstack(regions).astype(dtype)),
        ]
    )


def sample_operand_pairs(rng, name, dtype, count):
    """Return independent pairs, pairs of similar magnitude, and hard cases for the op `name`."""
    info = ml_dtypes.finfo(dtype)
    x = rng.choice(sample_domain(rng, dtype, count), count)
    x_float64, integers = x.astype(F64), np.round(np.exp2(rng.uniform(0, info.nmant + 4, count)))
    integers *= rng.choice([-1, 1], count)
    second_operands = [
        rng.permutation(x_float64),
        x_float64 * rng.uniform(-3, 3, count),
        x_float64 / integers,
        integers,
    ]
    if name == "pow":
        exponent = rng.uniform(info.minexp - info.nmant, info.maxexp, count) / np.log2(
            abs(x_float64)
        )
        second_operands[1:3] = exponent, np.round(exponent)
    a, b = np.tile(x, 4), np.hstack(second_operands).astype(dtype)
    if name == "logaddexp":  # excludes results near 0, where much larger terms cancel
        larger = np.maximum(a, b).astype(F64)
        a[(larger < 0) & (larger > -2)] = 0
    return a, b


def sample_operands(rng, name, dtype, count):
    return (
        [sample_domain(rng, dtype, count)]
        if name in UNARY
        else sample_operand_pairs(rng, name, dtype, count // 4)
    )


def compute_ulp_errors(actual, expected):
    """Return each element's error in ulps. Infinity is one ulp above the largest float."""
    info, two = ml_dtypes.finfo(actual.dtype), expected.dtype.type(2)
    actual, expected = (
        np.clip(x.astype(two.dtype), -(two**info.maxexp), two**info.maxexp)
        for x in (actual, expected)
    )
    exponent = np.frexp(np.maximum(abs(expected), float(info.smallest_normal)))[1]
    errors = np.ldexp(abs(actual - expected), info.nmant + 1 - np.minimum(exponent, info.maxexp))
    return np.where(np.isnan(actual) & np.isnan(expected), 0, np.nan_to_num(errors, nan=np.inf))


def assert_accurate(name, operands, actual):
    errors = compute_ulp_errors(actual, evaluate_reference(name, *operands))
    worst_index = errors.argmax()
    assert errors[worst_index] <= 4, (
        f"{name}{[x[worst_index] for x in operands]} returned {actual[worst_index]!r}, "
        f"an error of {errors[worst_index]} ulps"
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", REFERENCES)
def test_error_is_within_4_ulps(client, pytestconfig, rng, name, dtype):
    operands = sample_operands(rng, name, dtype, 2**19 if dtype == F32 else 2**14)
    if pytestconfig.getoption("emulate"):
        operands = [x[:: x.size // 2000].copy() for x in operands]
    op, attrs = get_op_and_attrs(name)
    assert_accurate(name, operands, client.run(op, *operands, **attrs))


def run_on_runtime(runtime, name, operands):
    op, attrs = get_op_and_attrs(name)
    inputs = [make_placeholder(TensorType(DType(x.dtype.name), x.shape)) for x in operands]
    program = build_program(compile_graph(Function(inputs, OPS[op].apply(inputs, attrs)), CPU), 1)
    buffers = [*operands, np.empty_like(operands[0]), np.empty(program.workspace_bytes, np.uint8)]
    list(Executable(runtime, program).run([buffer.ctypes.data for buffer in buffers]))
    return buffers[-2]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")
def test_error_is_within_4_ulps_without_fused_multiply_add(rng):
    runtime = CpuRuntime(JitCompiler(Target(get_host_target().triple, "x86-64-v2", ""), None), 1)
    for name in REFERENCES:
        operands = sample_operands(rng, name, F32, 2**12)
        assert_accurate(name, operands, run_on_runtime(runtime, name, operands))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nextafter_returns_adjacent_float(client, rng, dtype):
    a, b = sample_operand_pairs(rng, "nextafter", dtype, 2**10)
    is_different = a != b
    assert_matches(client.run("nextafter", a, b)[is_different], np.nextafter(a, b)[is_different])


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_integer_powers_and_their_logarithms_are_exact(client, dtype):
    info = np.finfo(dtype)
    integer_powers = [
        (b, n, b**n) for b in range(-300, 300) for n in range(54) if abs(b**n) < 2 / info.eps
    ]
    powers_of_two = [(2, n, 2.0**n) for n in range(info.minexp - info.nmant, info.maxexp)]
    powers_of_ten = [(10, n, 10**n) for n in range(23) if 5**n < 2 / info.eps]
    square_roots = [(n * n, 0.5, n) for n in range(2000)]
    base, exponent, power = np.array(
        integer_powers + powers_of_two + powers_of_ten + square_roots, F64
    ).T.astype(dtype)
    assert_matches(client.run("pow", base, exponent), power)
    for name, rows in (("log2", powers_of_two), ("log10", powers_of_ten)):
        _, exponent, power = np.array(rows, F64).T.astype(dtype)
        assert_matches(client.run(name, power), exponent)

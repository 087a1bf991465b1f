"""Checks reductions and normalizations near both ends of each float dtype's range.

The references use `decimal`, whose exponents do not overflow, and central differences.
"""

import decimal
from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest

from opserve_kernels.loop_ir.plan import If
from tests.ops.support.dtypes import F32, F64, FLOATS
from tests.support.programs import (
    compile_cpu_program,
    compile_plan,
    describe_array,
    make_op_function,
)

ROW = np.array([0.9, 0.8, -0.85, -0.7, 0.1])
WEIGHTS = np.array([0.5, -0.25, 1.0, 0.125, 0.75])


@pytest.fixture(autouse=True)
def high_precision():
    with decimal.localcontext(prec=120):
        yield


def to_decimal(values):
    return np.array([Decimal(float(value)) for value in values])


def compute_variance(x):
    return np.mean((x - np.mean(x)) ** 2)


def compute_logsumexp(x):
    return x.max() + np.exp(x - x.max()).sum().ln()


REFERENCES = {
    "sum": np.sum,
    "mean": np.mean,
    "var": compute_variance,
    "std": lambda x: compute_variance(x).sqrt(),
    "layer_norm": lambda x, eps: (x - np.mean(x)) / (compute_variance(x) + Decimal(eps)).sqrt(),
    "rms_norm": lambda x, eps: x / (np.mean(x * x) + Decimal(eps)).sqrt(),
    "logsumexp": compute_logsumexp,
    "logcumsumexp": lambda x: np.array([compute_logsumexp(x[: i + 1]) for i in range(len(x))]),
    "log_softmax": lambda x: x - compute_logsumexp(x),
}
MOMENTS = [
    *(pytest.param(op, {}, id=op) for op in ("sum", "mean", "var", "std")),
    *(
        pytest.param(op, {"eps": eps}, id=f"{op}-{eps}")
        for op in ("layer_norm", "rms_norm")
        for eps in (0.0, 1e-5)
    ),
]


def compute_reference(op, row, cotangent, **attrs):
    """Return the result of `op` on `row`, and its gradient for `cotangent`, in float64."""
    x, weights = to_decimal(row), to_decimal(np.ravel(cotangent))
    step = abs(x).max() * Decimal("1e-30")
    gradient = [
        np.sum((REFERENCES[op](x + delta, **attrs) - REFERENCES[op](x - delta, **attrs)) * weights)
        / (2 * step)
        for delta in np.eye(len(x), dtype=object) * step
    ]
    return np.array(REFERENCES[op](x, **attrs), F64), np.array(gradient, F64)


def assert_close(actual, expected, *, is_elementwise=False):
    """Compare within 16 ulps of each element of `expected`, or else of its largest element."""
    info = ml_dtypes.finfo(actual.dtype)
    with np.errstate(over="ignore"):
        expected = np.broadcast_to(expected.astype(actual.dtype).astype(F64), actual.shape)
    largest = 0 if is_elementwise else np.abs(expected[np.isfinite(expected)]).max(initial=0)
    rtol = 16 * float(info.eps)
    atol = rtol * largest + 2 * float(info.smallest_subnormal)
    np.testing.assert_allclose(actual.astype(F64), expected, rtol, atol)


def make_rows(dtype):
    """Return rows whose differences, squares or sums overflow or underflow, and an ordinary one."""
    info = ml_dtypes.finfo(dtype)
    largest, tiny = float(info.max), float(info.tiny)
    scales = [largest, largest**0.5, largest**0.45, 1, tiny**0.55, tiny, tiny / 32]
    return np.outer(scales, ROW).astype(dtype)


def check_rows(client, op, rows, weights, *, repeats=1, axis=1, is_elementwise=False, **attrs):
    """Check `op` and its gradient along `axis`, on `rows` tiled `repeats` times."""
    cotangent = weights if op.endswith(("norm", "softmax", "cumsumexp")) else weights[0]
    sens = np.array([cotangent] * len(rows) * repeats, rows.dtype)
    x = np.tile(rows, (repeats, 1))
    if axis == 0:
        x, sens = x.T, sens.T
    results = (
        client.run(op, x, axis=axis, **attrs),
        client.grad(op, x, sens=sens, axis=axis, **attrs),
    )
    for index, row in enumerate(rows):
        references = compute_reference(op, row, cotangent, **attrs)
        for actual, expected in zip(results, references, strict=True):
            selected = (actual.T if axis == 0 else actual)[index :: len(rows)]
            assert_close(selected, expected, is_elementwise=is_elementwise)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("op", "attrs"), MOMENTS)
def test_moments_at_both_ends_of_the_range(client, op, attrs, dtype):
    check_rows(client, op, make_rows(dtype), WEIGHTS, **attrs)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("op", "attrs"), [("mean", {}), ("std", {}), ("layer_norm", {"eps": 0.0})])
def test_moments_of_many_rows(client, op, attrs, axis):
    check_rows(client, op, make_rows(F32), WEIGHTS, repeats=2**15, axis=axis, **attrs)


@pytest.mark.parametrize("magnitude", [3e38, 1e-30])
def test_moments_of_one_long_row(mode_client, magnitude):
    signs = np.repeat(np.array([1, -1], F32), 2**18)
    x = signs * np.float32(magnitude)
    assert_close(mode_client.run("mean", np.abs(x)), np.array(magnitude))
    assert_close(mode_client.run("std", x), np.array(magnitude))
    assert_close(mode_client.run("layer_norm", x, eps=0.0), signs)


@pytest.mark.parametrize(("op", "attrs"), [("std", {}), ("layer_norm", {"eps": 0.0})])
def test_moments_under_vmap(client, op, attrs):
    rows = make_rows(F32)
    expected = client.run(op, rows, axis=1, **attrs)
    np.testing.assert_array_equal(client.vmap(0).run(op, rows, **attrs), expected)


@pytest.mark.parametrize("value", [0, 1e-30, 1, 3e38])
def test_constant_rows_have_no_deviation(client, value):
    x = np.full((2, 5), value, F32)
    assert not client.run("std", x, axis=1).any()
    assert not client.grad("std", x, axis=1).any()
    assert not client.run("layer_norm", x).any()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", ["logsumexp", "log_softmax"])
def test_small_logarithms_keep_their_precision(client, op, dtype):
    rows = np.array([[0, -gap, -gap - 1] for gap in (0, 1, 3, 9, 20, 80)], dtype)
    check_rows(client, op, rows, np.array([1.0, 0.0, 0.0]), is_elementwise=True)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_small_cumulative_logarithms_keep_their_precision(client, dtype):
    rows = np.array([[0, -40, -41], [-40, 0, -41], [1, 1, 1], [-3, -2, 0]], dtype)
    check_rows(client, "logcumsumexp", rows, WEIGHTS[2:], is_elementwise=True)


@pytest.mark.parametrize("targets", [[0], np.array([[1, 0]], F32)], ids=["classes", "soft"])
def test_small_cross_entropy_keeps_its_precision(mode_client, targets):
    logits, loss = np.array([[50, 10]], F32), np.exp(-40.0)
    assert_close(mode_client.run("cross_entropy", logits, targets), loss)
    gradient = mode_client.grad("cross_entropy", logits, targets, wrt=0)
    assert_close(gradient, np.array([[-loss, loss]]))


def test_mean_cross_entropy_of_huge_losses(client):
    logits = np.array([[3e38, 0]] * 2, F32)
    assert_close(client.run("cross_entropy", logits, [1, 1]), np.array(3e38))


@pytest.mark.parametrize(
    "targets", [np.array([1, 0]), np.full((2, 2), 0.5, F32)], ids=["indices", "probabilities"]
)
def test_cross_entropy_is_finite_if_only_a_log_probability_overflows(mode_client, targets):
    logits = np.array([[3e38, -3e38]] * 2, F32)
    assert_close(mode_client.run("cross_entropy", logits, targets), np.array(3e38))
    gradient = mode_client.grad("cross_entropy", logits, targets, wrt=0)
    assert_close(gradient.sum(axis=0), np.array([0.5, -0.5]))


def test_einsum_of_one_operand_recomputes_overflowing_partial_sums(client):
    x = np.array([2.0**127] * 64 + [-(2.0**127)] * 63, F32)
    assert client.run("einsum", x, subscripts="i->") == 2.0**127


def test_masked_rows_of_logsumexp_have_a_zero_gradient(mode_client):
    x = np.array([[-np.inf, -np.inf], [0, 0]], F32)
    assert mode_client.run("logsumexp", x)[0] == -np.inf
    assert mode_client.grad("logsumexp", x).tolist() == [[0, 0], [0.5, 0.5]]


@pytest.mark.parametrize(
    ("op", "pass_count"), [("sum", 1), ("mean", 1), ("std", 2), ("layer_norm", 3), ("logsumexp", 2)]
)
def test_fallbacks_add_no_unconditional_pass(op, pass_count):
    x = describe_array(4096, 1024)
    steps = compile_plan(make_op_function(op, axis=1), x).steps
    passes = [step for step in steps if not isinstance(step, If) and step.iteration_count >= x.size]
    assert len(passes) == pass_count


def test_loss_and_gradient_of_cross_entropy_share_their_row_tiles():
    logits, targets = describe_array(4096, 1024), describe_array(4096, dtype=np.int64)
    function = make_op_function("cross_entropy")
    program = compile_cpu_program(function, logits, targets, kind="value_and_grad")
    assert program.workspace_bytes < logits.nbytes // 16

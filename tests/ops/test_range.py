"""Each op and its derivatives near both ends of each float dtype's range.

The references run in long double, whose exponent range holds the cube of any float64.
"""

import ml_dtypes
import numpy as np
import pytest

from tests.ops.support.closed_form_derivatives import PARTIALS
from tests.ops.support.comparison import as_tuple
from tests.ops.support.dtypes import BF16, F16, F32, F64, FLOATS, is_floating
from tests.ops.support.math_references import REFERENCES
from tests.ops.support.rows import make_op_params, sample_choices
from tests.ops.support.samples import make_distinct_sampler
from tests.ops.table import DIFFERENTIABLE, OPS_BY_NAME, contraction

WIDE = np.longdouble
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(np.finfo(WIDE).maxexp < 4096, reason="long double is no wider than float64"),
]

# A range error loses every digit. These bounds allow for the rounding of an exponential's argument,
# which the function amplifies by up to the logarithm of the dtype's range.
RELATIVE_TOLERANCES = {F16: 2.0**-9, BF16: 2.0**-6, F32: 2.0**-13, F64: 2.0**-39}
SUBNORMAL_ULPS = 4
ELEMENT_COUNT = 2**12


def widen(x):
    return np.asarray(x).astype(F64).astype(WIDE)


def sample_magnitudes(rng, dtype, shape, *, subnormal=True):
    """Return positive values of `dtype`: near each end of its range, near 1, and anywhere."""
    info = ml_dtypes.finfo(dtype)
    low, high = info.minexp - info.nmant * subnormal, info.maxexp
    intervals = np.array([(low, info.minexp + 2), (high - 2, high), (-2, 2), (low, high)])
    bounds = intervals[rng.choice(4, shape, p=[0.2, 0.2, 0.1, 0.5])]
    magnitudes = np.exp2(rng.uniform(bounds[..., 0], bounds[..., 1]))
    return np.minimum(magnitudes, float(info.max))


def sample_signed(rng, dtype, shape, **options):
    return (sample_magnitudes(rng, dtype, shape, **options) * rng.choice([-1, 1], shape)).astype(
        dtype
    )


def sample_operands(rng, name, dtype):
    """Return operands of the elementwise op `name` at which it or its derivative is extreme."""
    info, count = ml_dtypes.finfo(dtype), ELEMENT_COUNT // 4
    log_range = (2 * info.maxexp + info.nmant) * np.log(2)
    exponents = rng.uniform(-log_range, log_range, count)
    # exp(x), exp(-x ** 2) and exp(-x ** 3) each sweep twice the dtype's range.
    moderate = [exponents, exponents / np.sqrt(log_range / 2), 2.5 * np.cbrt(exponents)]
    first = np.concatenate([sample_signed(rng, dtype, 4 * count), *moderate]).astype(dtype)
    first = np.append(first, [info.max, -info.max, info.smallest_subnormal]).astype(dtype)
    if len(OPS_BY_NAME[name].samples[0].inputs) == 1:
        return [first]
    related = widen(first) * rng.uniform(-1, 1, first.size)
    if name == "pow":
        related = rng.uniform(-log_range, log_range, first.size) / np.log(abs(widen(first)))
        related = np.where(first < 0, np.round(related), related)
    second = np.append(rng.permutation(first), related.astype(F64)).astype(dtype)
    first = np.tile(first, 2)
    is_regular = np.isfinite(second) & (second != 0) & (first != 0)
    return [first[is_regular], second[is_regular]]


def assert_in_range(actual, expected, operands, error_scale=0):
    """Assert that `actual` is close to `expected` wherever that is defined.

    The tolerance is relative to the larger of `expected` and `error_scale`. An infinity matches
    every value beyond the largest float. `operands` appear in the message.
    """
    info, tolerance = ml_dtypes.finfo(actual.dtype), RELATIVE_TOLERANCES[actual.dtype]
    expected = np.broadcast_to(expected, actual.shape)
    limit = WIDE(float(info.max))
    clipped = np.clip(expected, -limit, limit)
    allowed = tolerance * np.maximum(abs(clipped), error_scale)
    allowed += SUBNORMAL_ULPS * WIDE(float(info.smallest_subnormal))
    matches = (abs(np.clip(widen(actual), -limit, limit) - clipped) <= allowed) | np.isnan(expected)
    if not matches.all():
        index = tuple(np.argwhere(~matches)[0])
        arguments = [x[index] if x.ndim else x for x in operands]
        pytest.fail(
            f"{(~matches).sum()} of {matches.size} elements differ; at {index}, expected "
            f"{expected[index]!r} but got {actual[index]!r} for {arguments}"
        )


def evaluate_elementwise(name, operands, attrs):
    """Return the unrounded value of the elementwise op `name`."""
    if reference := REFERENCES.get("tanh_gelu" if "approximate" in attrs else name):
        return reference(*map(widen, operands))
    return widen(OPS_BY_NAME[name].evaluate_reference(operands, attrs)[0])


def select_dtypes(op):
    """Return float32, and one other dtype in rotation, because each dtype costs a compilation."""
    return [F32, *sample_choices(op, (F64, F16, BF16))]


ELEMENTWISE_CALLS = [
    pytest.param(name, attrs, dtype, id="-".join([name, *attrs.values(), dtype.name]))
    for name, attrs in [*((name, {}) for name in PARTIALS), ("gelu", {"approximate": "tanh"})]
    for dtype in select_dtypes(OPS_BY_NAME[name])
]
# These derivatives are sums of terms near 1 that cancel at a root between -2 and 0.
CANCELLING_DERIVATIVES = ("gelu", "silu")


@pytest.mark.parametrize("name,attrs,dtype", ELEMENTWISE_CALLS)
def test_elementwise_op_and_derivatives(client, rng, name, attrs, dtype):
    operands = sample_operands(rng, name, dtype)
    seed = sample_signed(rng, dtype, operands[0].size, subnormal=False)
    value = evaluate_elementwise(name, operands, attrs)
    partials = PARTIALS[name](*map(widen, operands), **attrs)
    expected = [np.where(np.isnan(value), np.nan, widen(seed) * partial) for partial in partials]
    is_cancelling = (name in CANCELLING_DERIVATIVES) & (abs(widen(operands[0]) + 1) < 1)
    error_scale = abs(widen(seed)) * is_cancelling

    actual, *gradients = client.value_and_grad(name, *operands, sens=seed, **attrs)
    assert_in_range(actual, value, operands, error_scale=name == "logaddexp")
    for index, gradient in enumerate(gradients):
        assert_in_range(gradient, expected[index], [*operands, seed], error_scale)
        if dtype == F32:
            _, tangent = client.jvp(name, *operands, tangents=seed, wrt=index, **attrs)
            assert_in_range(tangent, expected[index], [*operands, seed], error_scale)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("exponent", [2, 3, -2, 0.5])
def test_scalar_power_and_gradient(client, rng, exponent, dtype):
    x = sample_signed(rng, dtype, ELEMENT_COUNT)
    seed = sample_signed(rng, dtype, ELEMENT_COUNT, subnormal=False)
    actual, gradient = client.value_and_grad("pow", x, exponent, sens=seed)
    assert_in_range(actual, widen(x) ** exponent, [x])
    assert_in_range(gradient, widen(seed) * exponent * widen(x) ** (exponent - 1), [x, seed])


def get_scales(dtype):
    """Return powers of two at which values up to 4, their squares or their sums leave `dtype`."""
    info = ml_dtypes.finfo(dtype)
    return [
        2.0**n
        for n in (info.maxexp - 2, info.maxexp * 5 // 8, 0, info.minexp * 5 // 8, info.minexp + 6)
    ]


def evaluate_wide(op, inputs):
    """Return the floating outputs of the reference of `op` for the long double `inputs`."""
    outputs = map(np.asarray, as_tuple(op.reference(*inputs, **op.samples[0].attrs)))
    return [y for y in outputs if y.dtype.kind == "f"]


def estimate_jacobians(op, inputs, input_index):
    """Return each output's Jacobian for the input `input_index`, and a bound on its error.

    The Jacobian's first axis is the flattened input. It comes from central differences.
    """
    x = inputs[input_index]
    step = abs(x).max() * WIDE(2.0**-26) * (not op.has_zero_derivatives)

    def evaluate_at(offset):
        return evaluate_wide(op, [*inputs[:input_index], x + offset, *inputs[input_index + 1 :]])

    directions = np.eye(x.size).reshape(x.size, *x.shape)
    after, before = (
        [*map(np.array, zip(*(evaluate_at(sign * step * d) for d in directions), strict=True))]
        for sign in (1, -1)
    )
    width = 2 * step or 1
    rounding_error = 64 * np.finfo(WIDE).eps / width
    return [
        ((a - b) / width, rounding_error * abs(a).max()) for a, b in zip(after, before, strict=True)
    ]


def assert_tensor_in_range(actual, expected, operands, error_scale):
    """Like `assert_in_range`, but skip the elements whose tolerance exceeds the dtype's range."""
    allowed = error_scale * RELATIVE_TOLERANCES[actual.dtype]
    is_checked = allowed < float(ml_dtypes.finfo(actual.dtype).max)
    assert_in_range(actual, np.where(is_checked, expected, np.nan), operands, error_scale)


def scale_floats(arrays, scale):
    return [(x.astype(F64) * scale).astype(x.dtype) if is_floating(x) else x for x in arrays]


CONTRACTIONS = {op.name for op in contraction.ROWS}
# These apply their weight and bias as `multiply` and `add` do, each with its own overflow.
AFFINE_NORMALIZATIONS = ("layer_norm", "rms_norm")
TENSOR_OPS = [op for op in DIFFERENTIABLE if op.name not in PARTIALS]


@pytest.mark.parametrize(
    "op,dtype",
    make_op_params(
        TENSOR_OPS,
        lambda op: select_dtypes(op) if op.tolerance.ulps else sample_choices(op, FLOATS),
    ),
)
def test_tensor_op_and_gradients(client, rng, op, dtype):
    """Run every other op on inputs of one scale, with cotangents of another."""
    sample = op.samples[0]
    unit_inputs = op.make_inputs(sample, make_distinct_sampler(rng), dtype)
    unit_outputs = op.compute_expected(unit_inputs, sample.attrs)
    unit_seeds = [rng.uniform(-4, 4, y.shape).astype(dtype) for y in unit_outputs if is_floating(y)]
    # As in a BLAS, a contraction's partial sums may overflow, which they do at the largest scale.
    for input_scale in get_scales(dtype)[1 if op.name in CONTRACTIONS else 0 :]:
        inputs = scale_floats(unit_inputs, input_scale)
        if op.name in AFFINE_NORMALIZATIONS:
            inputs[1:] = unit_inputs[1:]
        wide_inputs = [widen(x) if is_floating(x) else x for x in inputs]
        wrt = [index for index, x in enumerate(inputs) if is_floating(x)]
        jacobians = [estimate_jacobians(op, wide_inputs, index) for index in wrt]
        for seed_scale in get_scales(dtype)[1:-1]:
            seeds = scale_floats(unit_seeds, seed_scale)
            scales = [np.array(input_scale), np.array(seed_scale)]
            results = client.value_and_grad(op.name, *inputs, sens=tuple(seeds), **sample.attrs)
            outputs = filter(is_floating, results[: len(unit_outputs)])
            for actual, expected in zip(outputs, evaluate_wide(op, wide_inputs), strict=True):
                assert_tensor_in_range(actual, expected, scales, abs(expected).max())
            for actual, pairs in zip(results[len(unit_outputs) :], jacobians, strict=True):
                expected, error_scale = contract_jacobians(pairs, seeds, dtype)
                assert_tensor_in_range(actual, expected.reshape(actual.shape), scales, error_scale)


def contract_jacobians(jacobians, seeds, dtype):
    """Return the flattened gradient for the cotangents `seeds`, and the scale of its error."""
    gradient, error_scale = 0, 0
    for (jacobian, error), seed in zip(jacobians, map(widen, seeds), strict=True):
        terms = (jacobian * seed).reshape(len(jacobian), -1)
        gradient += terms.sum(1)
        error_scale += (
            abs(terms).sum(1).max() + error * abs(seed).sum() / RELATIVE_TOLERANCES[dtype]
        )
    return gradient, error_scale

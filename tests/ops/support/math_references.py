"""The math functions in NumPy, accurate over the whole domain in float64 and in long double."""

import math

import numpy as np

from tests.ops.support.dtypes import F64


def get_pi(x):
    """Return pi in the precision of `x`."""
    return 4 * np.arctan(x.dtype.type(1))


def erf(x):
    if x.dtype == F64:
        return np.vectorize(math.erf)(x)
    series = x
    for k in range(40, 0, -1):
        series = x + series * x * x / (k + 0.5)
    series_result = series * np.exp(-x * x) * 2 / np.sqrt(get_pi(x))
    return np.where(abs(x) < 1.5, series_result, np.copysign(1 - compute_erfc_tail(abs(x)), x))


def compute_erfc_tail(x):
    """Return erfc of a large `x`, from its continued fraction."""
    fraction = x
    for k in range(150, 0, -1):
        fraction = x + k / 2 / fraction
    return np.exp(-x * x) / fraction / np.sqrt(get_pi(x))


def gelu(x):
    z = -x / np.sqrt(x.dtype.type(2))
    tail = (
        np.vectorize(math.erfc)(z)
        if x.dtype == F64
        else np.where(z < 1.5, 1 - erf(z), compute_erfc_tail(z))
    )
    return apply_gate(x, tail / 2)


def tanh_gelu(x):
    return apply_gate(x, sigmoid(np.sqrt(8 / get_pi(x)) * (x + x * x * x * 44715 / 10**6)))


def apply_gate(x, gate):
    return np.where(x == -np.inf, -0.0, x * gate)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def floor_divide(a, b):
    """For infinities, the array API standard prefers `floor(a / b)` to Python's rule."""
    return np.where(np.isinf(a) | np.isinf(b), np.floor(a / b), a // b)


NUMPY_FUNCTIONS = (
    "sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh"
)
UNARY = {
    **{name: getattr(np, name) for name in [*NUMPY_FUNCTIONS.split(), "acosh", "atanh"]},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": erf,
    "sigmoid": sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "silu": lambda x: apply_gate(x, sigmoid(x)),
    "gelu": gelu,
    "tanh_gelu": tanh_gelu,
}
BINARY = {
    **{name: getattr(np, name) for name in ("pow", "atan2", "hypot", "logaddexp", "remainder")},
    "floor_divide": floor_divide,
}
REFERENCES = UNARY | BINARY

"""Comparison of actual and expected results under a tolerance."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.ops.support.dtypes import FLOATS, HALF_FLOATS, upcast_to_float64

# Half types compute in float32 or wider, so only a few rounding errors are allowed. 16 ulps of
# bfloat16 would be an eighth of the value.
MAX_HALF_ULPS = 4


@dataclass(frozen=True)
class Tolerance:
    """The error allowed in a float. Integers, NaNs and infinities must always match exactly."""

    ulps: int = 0
    # Measures ulps at the largest magnitude in the result (at least 1). For sums, whose terms of
    # opposite signs cancel.
    scales_with_largest: bool = False
    # The relative error of the expected values themselves.
    reference_rtol: float = 0.0
    signed_zeros: bool = False


IDENTICAL = Tolerance(signed_zeros=True)
EQUAL = Tolerance()
# A math function's error bound of 4 ulps, plus the error of its float64 reference.
MATH = Tolerance(ulps=6)
PRODUCT = Tolerance(ulps=32)
DISTANCE = Tolerance(ulps=16)
SUM = Tolerance(ulps=64, scales_with_largest=True)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_matches(actual, expected, tolerance=IDENTICAL):
    """Assert that `actual` has the count, dtypes, shapes and values of `expected`.

    Each is one array or a tuple of arrays. Floats are compared under `tolerance`.
    """
    actual, expected = as_tuple(actual), as_tuple(expected)
    np.testing.assert_equal(_format_types(actual), _format_types(expected))
    for result_index, pair in enumerate(zip(actual, expected, strict=True)):
        _assert_values_match(*pair, tolerance, result_index)


def _assert_values_match(actual, expected, tolerance, result_index):
    is_float = expected.dtype in FLOATS
    mismatches = _find_mismatches(actual, expected, tolerance) if is_float else actual != expected
    if mismatches.any():
        index = tuple(np.argwhere(mismatches)[0].tolist())
        raise AssertionError(
            f"result {result_index} ({expected.dtype}, shape {expected.shape}) has "
            f"{mismatches.sum()} mismatched elements under {tolerance}; at index {index}, "
            f"expected {expected[index]!r} but got {actual[index]!r}"
        )


def _format_types(results):
    return str([(x.dtype.name, x.shape) for x in results])


def _find_mismatches(actual, expected, tolerance):
    """Return the mask of the floats in `actual` that are not within `tolerance` of `expected`."""
    dtype = expected.dtype
    actual, expected = (
        upcast_to_float64(np.asarray(actual)),
        upcast_to_float64(np.asarray(expected)),
    )
    matches = actual == expected
    if tolerance.signed_zeros:
        matches &= np.signbit(actual) == np.signbit(expected)
    matches |= np.isnan(actual) & np.isnan(expected)
    if tolerance.ulps and not matches.all():
        with np.errstate(invalid="ignore", over="ignore"):
            matches |= np.abs(actual - expected) <= _compute_atol(expected, dtype, tolerance)
    return ~matches


def _compute_atol(expected, dtype, tolerance):
    """Return the absolute error that `tolerance` allows at each element of `expected`."""
    info = ml_dtypes.finfo(dtype)
    magnitude = np.where(np.isfinite(expected), np.abs(expected), 0)
    if tolerance.scales_with_largest:
        magnitude = magnitude.max(initial=1)
    _, exponent = np.frexp(np.maximum(magnitude, float(info.smallest_normal)))
    ulps = min(tolerance.ulps, MAX_HALF_ULPS) if dtype in HALF_FLOATS else tolerance.ulps
    return ulps * np.ldexp(float(info.eps), exponent - 1) + tolerance.reference_rtol * magnitude

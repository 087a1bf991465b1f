"""A workload with its inputs and expected outputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.workloads.workload import Array, Arrays, Workload, is_floating

FORWARD_ULPS = {"cdist": 16}  # Any other op must be exact, unless its workload has a tolerance.
GRADIENT_ULPS = 32  # Relative to the largest element: sums of mixed signs cancel.
BASELINE_TOLERANCE = 1e-3  # Of the largest element: admits cdist by matmul, but no wrong formula.
BASELINE_ULPS = 4  # Replaces it for half types, whose rounding is coarser.
BASELINE_MISMATCH_FRACTION = 1e-4  # Nonzero because JAX's abs has derivative 1 at 0.


@dataclass(frozen=True)
class Reference:
    """Computes expected outputs from float64 inputs and, for gradients, cotangents."""

    forward: Callable[[Workload, Arrays], Arrays]
    gradient: Callable[[Workload, Arrays, Arrays], Arrays]


@dataclass(frozen=True)
class BenchmarkCase:
    workload: Workload
    inputs: Arrays
    sens: Arrays
    """The cotangents of a gradient workload, and empty for a forward one."""
    expected: Arrays

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self.inputs, *self.sens, *self.expected))

    def describe_mismatch(self, outputs: Arrays, *, strict: bool) -> str | None:
        """Return how `outputs` differ from the expected ones, or None if they match.

        `strict` selects opserve's tolerances; baselines get looser ones.
        """
        if len(outputs) != len(self.expected):
            return f"{len(outputs)} outputs, not {len(self.expected)}"
        allowed_fraction = max(
            self.workload.mismatch_fraction, 0 if strict else BASELINE_MISMATCH_FRACTION
        )
        for i, (actual, expected) in enumerate(zip(outputs, self.expected, strict=True)):
            if actual.shape != expected.shape or (strict and actual.dtype != expected.dtype):
                return (
                    f"output {i} is {actual.dtype}{actual.shape}, "
                    f"not {expected.dtype}{expected.shape}"
                )
            mismatches = self._find_mismatches(
                np.atleast_1d(actual), np.atleast_1d(expected), strict
            )
            if (mismatch_count := np.count_nonzero(mismatches)) > allowed_fraction * expected.size:
                index = mismatches.argmax()
                return (
                    f"output {i} has {mismatch_count} mismatches, such as "
                    f"{actual.flat[index]} instead of {expected.flat[index]}"
                )
        return None

    def _find_mismatches(self, actual: Array, expected: Array, strict: bool) -> Array:
        mismatches: Array = actual != expected
        if (
            not is_floating(expected) or not mismatches.any()
        ):  # Far cheaper than measuring the error.
            return mismatches
        eps = float(np.spacing(expected.dtype.type(1)))
        actual, expected = (
            np.asarray(x, np.promote_types(expected.dtype, np.float32)) for x in (actual, expected)
        )
        magnitude = np.abs(expected)
        if not (finite := np.isfinite(expected)).all():
            mismatches &= ~(np.isnan(actual) & np.isnan(expected))
            magnitude[~finite] = 0
        with np.errstate(invalid="ignore"):
            mismatches &= ~(
                np.abs(actual - expected) <= self._compute_tolerance(magnitude, eps, strict)
            )
        return mismatches

    def _compute_tolerance(self, magnitude: Array, eps: float, strict: bool) -> Array | float:
        tolerance = self.workload.tolerance
        if not strict:
            return max(BASELINE_TOLERANCE, BASELINE_ULPS * eps, tolerance) * float(magnitude.max())
        if tolerance:
            return tolerance * (magnitude + float(magnitude.mean()))
        if self.workload.grad:
            return GRADIENT_ULPS * eps * float(magnitude.max())
        return FORWARD_ULPS.get(self.workload.op, 0) * eps * magnitude


def build_case(workload: Workload, reference: Reference) -> BenchmarkCase:
    """Generate the inputs of `workload`, and compute its expected outputs with `reference`."""
    inputs = workload.make_inputs()
    float64_inputs = _to_float64(inputs)
    outputs = _compute_expected_forward(workload, reference, float64_inputs)
    sens: Arrays = ()
    if workload.grad:
        sens = workload.make_cotangents(outputs)
        outputs = reference.gradient(workload, float64_inputs, _to_float64(sens))
    rounded = (np.asarray(y, workload.dtype if is_floating(y) else None, "C") for y in outputs)
    return BenchmarkCase(workload, inputs, sens, tuple(rounded))


def _compute_expected_forward(workload: Workload, reference: Reference, inputs: Arrays) -> Arrays:
    if workload.transposed:
        inputs = (inputs[0].mT, *inputs[1:])
    if workload.vmap_axis is None:
        return reference.forward(workload, inputs)
    examples = zip(*(np.moveaxis(x, workload.vmap_axis, 0) for x in inputs), strict=True)
    results = [reference.forward(workload, example) for example in examples]
    return tuple(np.stack(output) for output in zip(*results, strict=True))


def _to_float64(arrays: Arrays) -> Arrays:
    return tuple(x.astype(np.float64) if is_floating(x) else x for x in arrays)

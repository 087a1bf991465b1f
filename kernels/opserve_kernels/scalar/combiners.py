"""The accumulators of reductions and prefix scans, for both backends."""

import math
from collections.abc import Sequence

import numpy as np

from opserve_core.dtypes import DType, Number
from opserve_core.primitives.broadcast import Sum
from opserve_core.primitives.cumulative import (
    MAX_UNDERFLOW_ERROR,
    CumulativeExtremum,
    CumulativeSum,
    Extremum,
    LinearRecurrence,
    MaxPlusRecurrence,
)
from opserve_core.primitives.products import Product
from opserve_kernels.loop_ir.instructions import Body
from opserve_kernels.scalar.approximation import two_sum
from opserve_kernels.scalar.emitter import BodyEmitter
from opserve_kernels.scalar.value import V

# Terms of a floating-point sum between two compensation steps. The error stays below this many
# ulps at any length. A smaller block is more accurate, but spends more time compensating.
ACCUMULATION_BLOCK = 16


def compensated_add(total: V, addend: V) -> tuple[V, V]:
    """Return `total + addend` and its rounding error, as in Kahan summation.

    The error is 0 once the sum is not finite.
    """
    new_total = total + addend
    error_term = addend - (new_total - total)
    return new_total, (error_term.abs() < math.inf).select(error_term, 0)


class ReductionCombiner:
    """Emits the sum, product or maximum that reduces the operand of `body`.

    A kernel accumulates `block_length` terms into a partial result. If `is_compensated`, it then
    flushes that block into a total, which bounds the rounding error of a long sum.
    """

    def __init__(self, body: Body) -> None:
        self._operand, self._operand_index = body.instructions[body.operand], body.operand
        self.dtype = self._operand.dtype.compute_dtype
        self._is_sum = isinstance(body.combiner, Sum)
        self._is_product = isinstance(body.combiner, Product)
        self.is_compensated = self._is_sum and self.dtype.is_float
        self._uses_fma = self.is_compensated and self._operand.opcode == "contractible_multiply"
        self._is_magnitude = self._operand.opcode == "absolute" and self.dtype.is_float
        identity = 0 if self._is_sum or self._is_magnitude else self.dtype.bounds[0]
        self.identity = 1 if self._is_product else identity
        # A matrix product has a looser error bound, and a norm's square root halves the error.
        self.block_length = 2 * ACCUMULATION_BLOCK if self._uses_fma else ACCUMULATION_BLOCK

    def combine(self, a: V, b: V) -> V:
        """Combine the partial results `a` and `b`."""
        if self._is_sum:
            return a + b
        if self._is_product:
            return a * b
        if self._is_magnitude:
            # Magnitudes are ordered like their bits, NaN last, so one integer maximum suffices.
            return a.to_bits().max(b.to_bits()).reinterpret(a.dtype)
        return a.max(b)

    def accumulate(self, partial: V, emitter: BodyEmitter[V]) -> V:
        """Combine `partial` with the operand in the iteration that `emitter` emits."""
        if self._uses_fma:
            a, b = (emitter[index] for index in self._operand.args if index is not None)
            return a.call("fmuladd", b, partial)
        return self.combine(partial, emitter[self._operand_index])

    def flush_block(self, total: V, partial: V) -> tuple[V, V]:
        """Add `partial` to `total`. Return the new total and the next block's initial value.

        The two values together are the result so far.
        """
        return compensated_add(total, partial) if self.is_compensated else (total, partial)


class ScanCombiner:
    """Emits a prefix scan. Its state has one value for each of `dtypes`, initially `identity`."""

    dtypes: tuple[DType, ...]
    identity: tuple[Number, ...]
    # Whether segments may be scanned independently, and their states combined afterward.
    is_associative = True

    def __init__(self, body: Body) -> None:
        self._body, self._dtype = body, body.instructions[body.operand].dtype

    def make_state(self, emitter: BodyEmitter[V], position: V) -> tuple[V, ...]:
        """Return the state of the single element that `emitter` emits, at index `position`."""
        raise NotImplementedError

    def combine(self, earlier: Sequence[V], later: Sequence[V]) -> tuple[V, ...]:
        """Return the state of the segment `earlier` followed by the segment `later`."""
        raise NotImplementedError

    def get_results(self, state: Sequence[V]) -> dict[str, V]:
        """Return the outputs for `state`, keyed by the opcode that reads each."""
        return {"combiner_result": state[0].to(self._dtype)}


class ExtremumScanCombiner(ScanCombiner):
    """A cumulative minimum or maximum. The state is the extremum and its position."""

    def __init__(self, body: Body, extremum: Extremum, position_dtype: DType) -> None:
        super().__init__(body)
        self._is_min = extremum is Extremum.MIN
        self.dtypes = self._dtype.compute_dtype, position_dtype
        self.identity = self._dtype.bounds[self._is_min], 0

    def make_state(self, emitter: BodyEmitter[V], position: V) -> tuple[V, ...]:
        return emitter[self._body.operand], position

    def is_new_extremum(self, later: V, earlier: V) -> V:
        """Return whether `later` replaces `earlier`. A tie does, and only a NaN replaces a NaN."""
        return (later <= earlier if self._is_min else earlier <= later) | later.is_nan()

    def combine(self, earlier: Sequence[V], later: Sequence[V]) -> tuple[V, ...]:
        return tuple(map(self.is_new_extremum(later[0], earlier[0]).select, later, earlier))

    def get_results(self, state: Sequence[V]) -> dict[str, V]:
        return {"combiner_result": state[0], "position": state[1].to(DType.INT64)}


class SumScanCombiner(ScanCombiner):
    """A cumulative sum. float32 accumulates in float64, and float64 carries an error term."""

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self.dtypes = (_get_accumulator_dtype(self._dtype),) * (1 + (self._dtype is DType.FLOAT64))
        self.identity = (-0.0,) * len(self.dtypes)

    def make_state(self, emitter: BodyEmitter[V], position: V) -> tuple[V, ...]:
        term = emitter[self._body.operand].to(self.dtypes[0])
        return (term, term.constant_like(0))[: len(self.dtypes)]

    def combine(self, earlier: Sequence[V], later: Sequence[V]) -> tuple[V, ...]:
        if len(self.dtypes) == 1:
            return (earlier[0] + later[0],)
        total, error_term = two_sum(earlier[0], later[0])
        return total, error_term + later[1] + earlier[1]

    def get_results(self, state: Sequence[V]) -> dict[str, V]:
        if len(state) == 1:
            return super().get_results(state)
        total, error_term = state  # `error_term` is NaN once `total` is not finite
        return {"combiner_result": (error_term.abs() > 0).select(total + error_term, total)}


class RecurrenceScanCombiner(ScanCombiner):
    """The linear recurrence `y[i] = factor[i] * y[i - 1] + term[i]`.

    It runs sequentially, because the product of a segment's factors can overflow when no result
    does.
    """

    is_associative = False

    def __init__(self, body: Body, zero_absorbs: bool = False) -> None:
        super().__init__(body)
        self._zero_absorbs = zero_absorbs
        self.dtypes, self.identity = (_get_accumulator_dtype(self._dtype),) * 2, (-0.0, 0)

    def make_state(self, emitter: BodyEmitter[V], position: V) -> tuple[V, ...]:
        term = emitter[self._body.operand].to(self.dtypes[0])
        factor = emitter[self._body.second_operand].to(self.dtypes[0])
        return term, position.equals(0).select(0, factor)

    def combine(self, earlier: Sequence[V], later: Sequence[V]) -> tuple[V, ...]:
        term, factor = later
        if not self._dtype.is_float:
            return factor * earlier[0] + term, factor
        result = factor.call("fmuladd", earlier[0], term)
        if self._zero_absorbs:
            result = (factor.equals(0) | earlier[0].equals(0)).select(term, result)
        return result, factor


class CheckedRecurrenceScanCombiner(RecurrenceScanCombiner):
    """A `LinearRecurrence` with `checks_range`.

    The second value of a combined state bounds the error from underflow, in units of the smallest
    float64 subnormal. The result does not depend on it, so it adds no latency to the recurrence.
    """

    def combine(self, earlier: Sequence[V], later: Sequence[V]) -> tuple[V, ...]:
        result, factor = super().combine(earlier, later)
        return result, factor.abs().call("fmuladd", earlier[1], 1)

    def get_results(self, state: Sequence[V]) -> dict[str, V]:
        result, error_bound = state
        subnormal_ratio = float(np.finfo(self._dtype.numpy).smallest_subnormal) / math.ulp(0)
        max_error = result.abs().call("fmuladd", 2.0**1022, MAX_UNDERFLOW_ERROR * subnormal_ratio)
        is_accurate = (error_bound < max_error) & (result.abs() < math.inf)
        return super().get_results([is_accurate.select(result, math.nan)])


class MaxPlusScanCombiner(RecurrenceScanCombiner):
    """The recurrence `y[i] = max(addend[i] + y[i - 1], term[i])`."""

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self.identity = -math.inf, 0

    def combine(self, earlier: Sequence[V], later: Sequence[V]) -> tuple[V, ...]:
        term, addend = later
        return term.max(addend + earlier[0]), addend


def make_scan_combiner(body: Body, position_dtype: DType = DType.INT64) -> ScanCombiner:
    """Return the combiner for the scan in `body`.

    `position_dtype` must be able to represent every index along the scanned axis.
    """
    if isinstance(body.combiner, CumulativeExtremum):
        return ExtremumScanCombiner(body, body.combiner.extremum, position_dtype)
    if isinstance(body.combiner, CumulativeSum):
        return SumScanCombiner(body)
    if isinstance(body.combiner, MaxPlusRecurrence):
        return MaxPlusScanCombiner(body)
    assert isinstance(body.combiner, LinearRecurrence)
    if body.combiner.checks_range:
        return CheckedRecurrenceScanCombiner(body)
    return RecurrenceScanCombiner(body, body.combiner.zero_absorbs)


def _get_accumulator_dtype(dtype: DType) -> DType:
    return DType.FLOAT64 if dtype.is_float else dtype

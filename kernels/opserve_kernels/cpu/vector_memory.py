"""Vector loads, stores and gathers, and the emitter of a loop body that uses them."""

from collections.abc import Callable

from opserve_core.dtypes import DType, Number
from opserve_kernels.cpu.builder import Pointer, Value, Variable
from opserve_kernels.cpu.kernel import Cursor, VectorSlice
from opserve_kernels.cpu.loop_nest import (
    AccessField,
    Level,
    StrideKind,
)
from opserve_kernels.scalar.arithmetic import from_storage, get_storage_dtype, to_storage
from opserve_kernels.scalar.emitter import BodyEmitter

# How far ahead of a contiguous load to prefetch. The hardware prefetcher fails to follow short or
# masked rows. A longer distance hides more latency, but reads further past the end of a chunk.
_PREFETCH_DISTANCE_BYTES = 4096


class VectorEmitter(BodyEmitter[Value]):
    """Emits the loop body for the slice `vector` of the row at `cursor`.

    Each load and store uses the cheapest instruction sequence for its access's lane stride.
    """

    def __init__(self, cursor: Cursor, vector: VectorSlice, **combiner_results: Value) -> None:
        super().__init__(cursor.context.body, combiner_results)
        self.context, self.vector = cursor.context, vector
        self.offsets = cursor.advance(Level.LANE, vector.start).offsets

    def emit_index(self, access: int) -> Value:
        return self._compute_lane_offsets(access, self.offsets[access])

    def emit_scalar(self, slot: int, dtype: DType) -> Value:
        return self.context.scalars[slot]

    def emit_constant(self, number: Number, dtype: DType) -> Value:
        return self.context.builder.constant(number, dtype)

    def _get_stride_kind(self, access: int) -> StrideKind:
        return self.context.kernel.lane_strides[access] if self.vector.lanes else StrideKind.ZERO

    def _compute_lane_offsets(self, access: int, offset: Value) -> Value:
        """Return `offset` plus each lane's distance from the first, for `access`."""
        stride_kind = self._get_stride_kind(access)
        if stride_kind is StrideKind.ZERO:
            return offset
        iota = self.context.builder.iota(self.vector.lanes)
        if stride_kind is StrideKind.ONE:
            return iota + offset
        return iota * self.context.access_fields[access][AccessField.LANE_STRIDE] + offset

    def emit_load(
        self,
        access: int,
        dtype: DType,
        mask: Value | None = None,
        indirect_offset: Value | None = None,
    ) -> Value:
        base = self.context.pointers[access].cast(get_storage_dtype(dtype))
        offset = self.offsets[access] + indirect_offset if indirect_offset else self.offsets[access]
        lanes, stride_kind = self.vector.lanes, self._get_stride_kind(access)
        active = self.vector.mask_condition(mask) if mask else self.vector.mask
        if offset.lanes:
            raw = gather(base, self._compute_lane_offsets(access, offset), active)
        elif stride_kind is StrideKind.ZERO and mask and active:
            raw = (base + offset).load(1, active.any()).extract_lane(0)
        elif stride_kind is StrideKind.ZERO:
            raw = base[offset]
        elif stride_kind is StrideKind.ONE:
            load = Pointer.load if self.vector.mask else _load_padded
            raw = load(base + offset, lanes, active)
            if self.context.kernel.should_prefetch(access):
                (base + (offset + _PREFETCH_DISTANCE_BYTES // dtype.itemsize)).prefetch()
        elif stride_kind is StrideKind.REVERSE:
            reversed_lanes = range(lanes)[::-1]
            active = active and active.splat(lanes).shuffle(reversed_lanes)
            raw = (base + (offset - (lanes - 1))).load(lanes, active).shuffle(reversed_lanes)
        elif stride := stride_kind.value:
            span = (base + offset).load(
                stride * (lanes - 1) + 1, active and _interleave_zeros(active, lanes, stride)
            )
            raw = span.shuffle(range(0, span.lanes, stride))
        else:
            raw = (base + self._compute_lane_offsets(access, offset)).load(lanes, active)
        return from_storage(raw, dtype)

    def emit_store(self, access: int, dtype: DType, value: Value) -> None:
        """Store the active lanes of `value` at `access`, as elements of `dtype`."""
        base = self.context.pointers[access].cast(get_storage_dtype(dtype))
        offset, builder = self.offsets[access], self.context.builder
        stride, lanes = self._get_stride_kind(access).value, self.vector.lanes
        if stride is None:
            offset = self._compute_lane_offsets(access, offset)
        raw = to_storage(value, dtype).splat(lanes)
        address = base + offset
        if stride and stride > 1 and not (self.vector.mask or builder.target.has_fast_masked_store):
            for lane in range(lanes):
                (address + lane * stride).store(raw.extract_lane(lane))
        elif stride and stride > 1:
            active = self.vector.mask_condition(builder.constant(True, DType.BOOL))
            address.store(
                _interleave_zeros(raw, lanes, stride), _interleave_zeros(active, lanes, stride)
            )
        elif self.vector.may_stream and stride == 1:
            with builder.emit_if(self.context.is_streaming):
                address.store_nontemporal(raw)
            with builder.emit_if(~self.context.is_streaming):
                address.store(raw)
        else:
            address.store(raw, self.vector.mask)

    def store_results(self) -> None:
        """Emit the body's stores. If it reports NaNs, set the flag for one in its first result."""
        body = self.body
        values = [self[index] for _, index in body.stores]
        for (access, index), value in zip(body.stores, values, strict=True):
            self.emit_store(access, body.instructions[index].dtype, value)
        if body.reports_nan:
            nan_flag = self.context.nan_flag
            nan_flag.set(nan_flag.get() | self.vector.mask_condition(values[0].is_nan()).any())


def _load_padded(address: Pointer, lanes: int, mask: Value | None) -> Value:
    """Load `lanes` elements at `address`, under the bounds `mask` of a padded tensor.

    Without a masked load instruction, LLVM loads lane by lane. Most vectors are entirely in bounds,
    so they take an unmasked load instead.
    """
    if mask is None or address.builder.target.has_masked_load(address.dtype.itemsize):
        return address.load(lanes, mask)
    return _load_with_fast_path(
        Variable(address.builder.constant(0, address.dtype, lanes)),
        mask.all(),
        fast_load=lambda: address.load(lanes),
        general_load=lambda: address.load(lanes, mask),
    )


def _interleave_zeros(value: Value, lanes: int, stride: int) -> Value:
    """Return the `lanes` lanes of `value` placed `stride` apart, with zeros between them."""
    indices = [lanes if i % stride else i // stride for i in range(stride * (lanes - 1) + 1)]
    return value.splat(lanes).shuffle(indices, value.constant_like(0).splat(lanes))


def are_consecutive(offsets: Value, mask: Value | None) -> Value:
    """Return whether `offsets[i] == offsets[0] + i` in every lane where `mask` is true."""
    mismatches = offsets.not_equal(offsets.builder.iota(offsets.lanes) + offsets.extract_lane(0))
    return ~(mismatches & mask if mask else mismatches).any()


def gather(base: Pointer, offsets: Value, mask: Value | None) -> Value:
    """Load `base[offsets]` in the lanes where `mask` is true.

    Computed offsets are often consecutive, and a contiguous load is then many times faster.
    """
    is_contiguous = are_consecutive(offsets, mask)
    return _load_with_fast_path(
        Variable(base.builder.constant(0, base.dtype, offsets.lanes)),
        is_contiguous,
        fast_load=lambda: (base + offsets.extract_lane(0)).load(offsets.lanes, mask),
        general_load=lambda: (base + offsets).load(mask=mask),
    )


def _load_with_fast_path(
    result: Variable,
    condition: Value,
    *,
    fast_load: Callable[[], Value],
    general_load: Callable[[], Value],
) -> Value:
    """Set `result` by `fast_load` if `condition` holds, or else by `general_load`, and read it."""
    with condition.builder.emit_if(condition):
        result.set(fast_load())
    with condition.builder.emit_if(~condition):
        result.set(general_load())
    return result.get()

"""The table from each primitive to its fusion category and its lowering.

A primitive that is not in `RULES` must be removed by its `simplify` or `decompose` rule.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from opserve_core.dtypes import DType
from opserve_core.ir.multi_result import Result, get_producer
from opserve_core.ir.node import Input, Node, Primitive
from opserve_core.primitives.annotations import Alias, NanFallback
from opserve_core.primitives.broadcast import BroadcastInDim, Reduce
from opserve_core.primitives.concatenate import Concat
from opserve_core.primitives.constants import Constant, Iota
from opserve_core.primitives.cumulative import CumulativeExtremum, PrefixScan
from opserve_core.primitives.elementwise import Convert, ElementwiseOp
from opserve_core.primitives.indexing import Gather, ScatterAdd
from opserve_core.primitives.sorting import Sort
from opserve_core.primitives.views import Pad, Reshape, Slice
from opserve_kernels.compiler.fusion_group import FusionGroup
from opserve_kernels.compiler.indexing import IndexExpression, combine_indices, flatten_coordinates
from opserve_kernels.compiler.loop_builder import (
    Element,
    ElementEmitter,
    LoopBuilder,
    LoweringContext,
)
from opserve_kernels.cost_model import EXPENSIVE_OPS
from opserve_kernels.loop_ir.instructions import Instruction
from opserve_kernels.loop_ir.loops import Loop, compute_row_major_strides, merge_axes
from opserve_kernels.loop_ir.plan import Region, make_sort_call


class FusionCategory(enum.Enum):
    """How a node's elements depend on its operands', which is all that fusion needs to know."""

    INPUT = enum.auto()  # In memory from the start.
    CONSTANT = enum.auto()  # The same value at every index.
    IOTA = enum.auto()  # Computed from the index alone.
    ELEMENTWISE = enum.auto()  # Reads its operands at its own coordinates.
    VIEW = enum.auto()  # Reads its operand at affine coordinates, each element at most once.
    BROADCAST = enum.auto()  # A view that reads elements repeatedly.
    BUFFER_VIEW = enum.auto()  # A view that is affine only in its operand's buffer.
    INDEXED_READ = enum.auto()  # Reads its first operand under a mask or at computed coordinates.
    COMBINER = enum.auto()  # Anchors a loop, which can apply an elementwise epilogue to its result.
    OPAQUE = enum.auto()  # Anchors its own steps, which must store its result.


# Returns the steps of a group, from its anchor's primitive and its anchor.
type GroupLowering[P] = Callable[[LoweringContext, P, Node, FusionGroup], Region]


@dataclass(frozen=True)
class Rule[P]:
    """How the compiler treats primitives of type `P`.

    `category` may be a function of the primitive and its node. `emit` computes one element inside a
    loop. `lower` builds the steps of a group that the primitive anchors.
    """

    category: FusionCategory | Callable[[P, Node], FusionCategory]
    emit: ElementEmitter[P] | None = None
    lower: GroupLowering[P] | None = None


def get_category(node: Node) -> FusionCategory:
    """Return the fusion category of the tensor `node`. A `Result` has that of its producer."""
    producer = get_producer(node)
    category = _get_rule(producer.primitive).category
    return category(producer.primitive, producer) if callable(category) else category


def get_emitter(primitive: Primitive) -> ElementEmitter[Any]:
    """Return the function that computes one element of `primitive`."""
    emit = _get_rule(primitive).emit
    assert emit, f"{primitive} cannot be computed inside a loop"
    return emit


def lower_group(context: LoweringContext, group: FusionGroup) -> Region:
    """Return the steps that compute and store the `stored_roots` of `group`."""
    if group.anchor is None:
        builder = LoopBuilder(context, group.roots[0].shape)
        builder.store_nodes(group.stored_roots, builder.coordinates)
        return (builder.build_loop(),)
    primitive = group.anchor.primitive
    lower = _get_rule(primitive).lower
    assert lower, f"{primitive} cannot anchor a group"
    return lower(context, primitive, group.anchor, group)


def has_expensive_opcode(node: Node) -> bool:
    """Return whether `node` is an elementwise operation that takes many instructions."""
    return isinstance(node.primitive, ElementwiseOp) and node.primitive.opcode in EXPENSIVE_OPS


def get_reduced_row_size(anchor: Node) -> int | None:
    """Return the elements from the first reduced axis on, or None if `anchor` is no reduction."""
    if not isinstance(anchor.primitive, Reduce):
        return None
    return math.prod(anchor.operands[0].shape[min(anchor.primitive.axes, default=0) :])


def _get_rule(primitive: Primitive) -> Rule[Any]:
    """Return the rule for the class of `primitive`, or for its nearest base class that has one."""
    for base in type(primitive).__mro__:
        if rule := RULES.get(base):
            return rule
    raise NotImplementedError(f"{primitive} has no lowering and no decomposition")


# Primitives without operands


def _emit_constant(builder: LoopBuilder, constant: Constant, element: Element) -> int:
    if constant.is_literal:
        return builder.emit_instruction(Instruction("literal", constant.dtype, bits=constant.bits))
    return builder.emit_scalar(constant.bits, constant.dtype)


def _emit_iota(builder: LoopBuilder, iota: Iota, element: Element) -> int:
    return builder.emit_index(element.coordinates[0].shift_by(iota.start))


# Elementwise primitives


def _emit_operands(builder: LoopBuilder, element: Element) -> list[int]:
    node, coordinates, mask = element
    return [builder.emit_element(Element(x, coordinates, mask)) for x in node.operands]


def _emit_elementwise(builder: LoopBuilder, operation: ElementwiseOp, element: Element) -> int:
    args = _emit_operands(builder, element)
    return builder.emit_operation(operation.opcode, element.node.dtype, *args)


def _emit_convert(builder: LoopBuilder, convert: Convert, element: Element) -> int:
    return builder.emit_operation("convert", convert.dtype, *_emit_operands(builder, element))


def _emit_alias(builder: LoopBuilder, alias: Alias, element: Element) -> int:
    return builder.emit_element(element.map_to_operand(0, element.coordinates))


# Views and indexed reads, which change the coordinates at which their operand is computed


def _categorize_broadcast(broadcast: BroadcastInDim, node: Node) -> FusionCategory:
    return FusionCategory.BROADCAST if broadcast.broadcast_axes else FusionCategory.VIEW


def _emit_broadcast(builder: LoopBuilder, broadcast: BroadcastInDim, element: Element) -> int:
    indices = dict(zip(broadcast.source_axes, element.coordinates, strict=True))
    operand_axes = range(element.node.operands[0].ndim)
    coordinates = tuple(indices.get(axis, IndexExpression()) for axis in operand_axes)
    return builder.emit_element(element.map_to_operand(0, coordinates))


def _categorize_reshape(reshape: Reshape, node: Node) -> FusionCategory:
    """Splitting axes is affine. Merging them would need a division, unless it reads a buffer."""
    only_splits = reshape.get_axis_groups(node.operands[0].shape)
    return FusionCategory.VIEW if only_splits else FusionCategory.BUFFER_VIEW


def _emit_reshape(builder: LoopBuilder, reshape: Reshape, element: Element) -> int:
    axis_groups = reshape.get_axis_groups(element.node.operands[0].shape)
    if not axis_groups:
        return builder.emit_load(element.map_to_operand(0, element.coordinates), reshape.shape)
    coordinates = tuple(
        flatten_coordinates(builder, element.coordinates[axes], reshape.shape[axes])
        for axes in axis_groups
    )
    return builder.emit_element(element.map_to_operand(0, coordinates))


def _emit_slice(builder: LoopBuilder, primitive: Slice, element: Element) -> int:
    # The step of a one-element range is dropped, because it may be arbitrarily large.
    coordinates = tuple(
        combine_indices(builder, (index,), [span.step if len(span) > 1 else 0], span.start)
        for index, span in zip(element.coordinates, primitive.ranges, strict=True)
    )
    return builder.emit_element(element.map_to_operand(0, coordinates))


def _emit_gather(builder: LoopBuilder, gather: Gather, element: Element) -> int:
    coordinates = list(element.coordinates)
    index = builder.emit_element(element.map_to_operand(1, element.coordinates))
    coordinates[gather.axis] = IndexExpression(indirect_offset=index)
    return builder.emit_element(element.map_to_operand(0, tuple(coordinates)))


def _emit_pad(builder: LoopBuilder, pad: Pad, element: Element) -> int:
    """Compute the whole operand under a bounds test, and select the fill value where that fails."""
    (x,), device = element.node.operands, builder.context.device
    coordinates = tuple(
        index.shift_by(-before)
        for index, (before, _) in zip(element.coordinates, pad.pad_widths, strict=True)
    )
    is_large = x.size >= device.min_specialized_iterations
    mask = element.mask
    for axis, (index, length) in enumerate(zip(coordinates, x.shape, strict=True)):
        if max(pad.pad_widths[axis]) <= 0:
            continue
        row_length = math.prod(x.shape[axis + 1 :])
        is_last_padded_axis = not any(map(any, pad.pad_widths[axis + 1 :]))
        if is_large and is_last_padded_axis and row_length < device.short_row_length:
            # Testing the flat index lets the short trailing axes merge with this one.
            index = flatten_coordinates(builder, coordinates[axis:], x.shape[axis:])
            length *= row_length
        in_bounds = _emit_bounds_test(builder, index, length)
        mask = (
            in_bounds
            if mask is None
            else builder.emit_operation("and", DType.BOOL, mask, in_bounds)
        )
    value = builder.emit_element(Element(x, coordinates, mask))
    if mask is None or mask == element.mask:
        return value
    fill_value = builder.emit_scalar(pad.fill_bits, x.dtype)
    return builder.emit_operation("where", x.dtype, mask, value, fill_value)


def _emit_bounds_test(builder: LoopBuilder, index: IndexExpression, length: int) -> int:
    """Emit `0 <= index < length` as one unsigned comparison."""
    unsigned_index = builder.emit_operation("convert", DType.UINT64, builder.emit_index(index))
    limit = builder.emit_integer(length, DType.UINT64)
    return builder.emit_operation("less", DType.BOOL, unsigned_index, limit)


# Reductions, prefix scans and scatters. A combiner's axes and sizes are cleared in the loop's body,
# so that they do not distinguish kernels.


def _emit_combined_value(builder: LoopBuilder, combiner: Primitive, element: Element) -> int:
    return builder.emit_operation("combiner_result", element.node.dtype)


def _emit_extremum_result(builder: LoopBuilder, scan: CumulativeExtremum, element: Element) -> int:
    opcode = "combiner_result" if element.node.primitive == Result(0) else "position"
    return builder.emit_operation(opcode, element.node.dtype)


def _categorize_reduction(reduction: Reduce, node: Node) -> FusionCategory:
    """A reduction with a predicate skips some results, so it takes no epilogue."""
    return FusionCategory.OPAQUE if node.operands[1:] else FusionCategory.COMBINER


def _lower_reduction(
    context: LoweringContext, reduction: Reduce, anchor: Node, group: FusionGroup
) -> Region:
    x, *predicates = anchor.operands
    builder = LoopBuilder(context, x.shape)
    operand = builder.emit_current(x)
    result_coordinates = tuple(
        index for axis, index in enumerate(builder.coordinates) if axis not in reduction.axes
    )
    predicate = (
        builder.emit_element(Element(predicates[0], result_coordinates)) if predicates else None
    )
    builder.store_nodes(group.stored_roots, result_coordinates)
    combiner = replace(reduction, axes=())
    loop = builder.build_loop(
        reduction.axes, combiner=combiner, operand=operand, predicate=predicate
    )
    return (replace(loop, reduction_axes=merge_axes(loop.reduction_axes)),)


def _lower_prefix_scan(
    context: LoweringContext, scan: PrefixScan, anchor: Node, group: FusionGroup
) -> Region:
    return (_build_sequential_loop(context, anchor, group, scan.axis, replace(scan, axis=0)),)


def _lower_scatter(
    context: LoweringContext, scatter: ScatterAdd, anchor: Node, group: FusionGroup
) -> Region:
    loop = _build_sequential_loop(context, anchor, group, scatter.axis, ScatterAdd(0, 0))
    return (replace(loop, scatter_length=scatter.length),)


def _build_sequential_loop(
    context: LoweringContext, anchor: Node, group: FusionGroup, axis: int, combiner: Primitive
) -> Loop:
    """Return the loop that applies `combiner` along `axis` of the operands of `anchor`."""
    builder = LoopBuilder(context, anchor.operands[0].shape)
    operands = [builder.emit_current(x) for x in anchor.operands]
    builder.store_nodes(group.stored_roots, builder.coordinates)
    return builder.build_loop(
        [axis], combiner=combiner, operand=operands[0], second_operand=operands[-1]
    )


# Primitives that copy their operands into their own buffer


def _lower_concat(
    context: LoweringContext, concat: Concat, anchor: Node, group: FusionGroup
) -> Region:
    stride = compute_row_major_strides(anchor.shape)[concat.axis]
    return tuple(
        _build_copy_loop(context, x, anchor, offset * stride)
        for x, offset in zip(anchor.operands, concat.offsets[:-1], strict=True)
    )


def _lower_sort(context: LoweringContext, sort: Sort, anchor: Node, group: FusionGroup) -> Region:
    buffer, row_length = context.buffers[anchor], anchor.shape[-1]
    sort_call = make_sort_call(buffer, anchor.dtype, anchor.size // row_length, row_length)
    return _build_copy_loop(context, anchor.operands[0], anchor, 0), sort_call


def _build_copy_loop(context: LoweringContext, source: Node, target: Node, offset: int) -> Loop:
    """Return the loop that computes `source` into `target`, starting at its element `offset`."""
    builder = LoopBuilder(context, source.shape)
    value = builder.emit_current(source)
    strides = compute_row_major_strides(target.shape)
    builder.add_store(target, combine_indices(builder, builder.coordinates, strides, offset), value)
    return builder.build_loop()


# The loop that replaces NaNs. `lower_fallback` makes it conditional.


def _emit_nan_fallback(builder: LoopBuilder, primitive: NanFallback, element: Element) -> int:
    fast, fallback = _emit_operands(builder, element)
    is_nan = _emit_nan_test(builder, fast)
    return builder.emit_operation("where", element.node.dtype, is_nan, fallback, fast)


def _lower_nan_fallback(
    context: LoweringContext, primitive: NanFallback, anchor: Node, group: FusionGroup
) -> Region:
    builder = LoopBuilder(context, anchor.shape)
    is_nan = _emit_nan_test(builder, builder.emit_current(anchor.operands[0]))
    builder.store_nodes(group.stored_roots, builder.coordinates)
    return (builder.build_loop(predicate=is_nan),)


def _emit_nan_test(builder: LoopBuilder, value: int) -> int:
    return builder.emit_operation("not_equal", DType.BOOL, value, value)


RULES: dict[type[Primitive], Rule[Any]] = {
    Input: Rule(FusionCategory.INPUT),
    Constant: Rule(FusionCategory.CONSTANT, _emit_constant),
    Iota: Rule(FusionCategory.IOTA, _emit_iota),
    ElementwiseOp: Rule(FusionCategory.ELEMENTWISE, _emit_elementwise),
    Convert: Rule(FusionCategory.ELEMENTWISE, _emit_convert),
    Alias: Rule(FusionCategory.ELEMENTWISE, _emit_alias),
    BroadcastInDim: Rule(_categorize_broadcast, _emit_broadcast),
    Reshape: Rule(_categorize_reshape, _emit_reshape),
    Slice: Rule(FusionCategory.VIEW, _emit_slice),
    Gather: Rule(FusionCategory.INDEXED_READ, _emit_gather),
    Pad: Rule(FusionCategory.INDEXED_READ, _emit_pad),
    Reduce: Rule(_categorize_reduction, _emit_combined_value, _lower_reduction),
    PrefixScan: Rule(FusionCategory.COMBINER, _emit_combined_value, _lower_prefix_scan),
    CumulativeExtremum: Rule(FusionCategory.COMBINER, _emit_extremum_result, _lower_prefix_scan),
    ScatterAdd: Rule(FusionCategory.OPAQUE, _emit_combined_value, _lower_scatter),
    Concat: Rule(FusionCategory.OPAQUE, lower=_lower_concat),
    Sort: Rule(FusionCategory.OPAQUE, lower=_lower_sort),
    NanFallback: Rule(FusionCategory.OPAQUE, _emit_nan_fallback, _lower_nan_fallback),
}

"""Tracks the elements of a cotangent that a selection left out, so that they stay exactly zero.

Forward mode selects after it multiplies by a derivative, which discards an infinite one. Reverse
mode selects first, and zero times that derivative is NaN. So each cotangent carries the mask of
the selections before it, and is selected again after such a multiplication. A mask that no such
multiplication needs is dead code, and is never computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opserve_core.ir.node import Node
from opserve_core.primitives.annotations import Materialize
from opserve_core.primitives.broadcast import (
    BroadcastInDim,
    broadcast_over_axes,
    get_broadcast_axes,
    unbroadcast_axes,
)
from opserve_core.primitives.concatenate import Concat
from opserve_core.primitives.constants import Constant
from opserve_core.primitives.elementwise import (
    Convert,
    Elementwise,
    add,
    bitwise_and,
    bitwise_or,
    contractible_multiply,
    divide,
    flip_sign,
    invert,
    multiply,
    multiply_no_nan,
    negate,
    select_branch,
    subtract,
    where,
)
from opserve_core.primitives.reductions import reduce_any
from opserve_core.primitives.views import Pad, Reshape, Slice
from opserve_core.transforms.cotangents import sum_cotangents

_ZERO_PRESERVING_OPS = (add, subtract, negate, flip_sign, multiply_no_nan, where, select_branch)


@dataclass(frozen=True)
class _Branch:
    """The elements of `parent` (None for all) at which `condition` equals `polarity`."""

    parent: "_Mask | None"
    condition: Node
    polarity: bool


@dataclass(frozen=True, eq=False)
class _Mask:
    """A bool tensor, `is_selected`, and the `branch` of a selection that it describes, if any."""

    is_selected: Node
    branch: _Branch | None = None


@dataclass(frozen=True)
class MaskedCotangent:
    """A cotangent that equals `value` inside `mask` (None for everywhere), and is zero outside.

    If `needs_select`, `value` itself may be NaN outside `mask`.
    """

    value: Node
    mask: _Mask | None = None
    needs_select: bool = False

    def apply_mask(self) -> Node:
        """Return the cotangent as a tensor, with zeros outside the mask."""
        if self.mask and self.needs_select:
            return select_branch(self.mask.is_selected, self.value, 0)
        return self.value


def sum_masked_cotangents(terms: Sequence[MaskedCotangent]) -> MaskedCotangent:
    """Return the sum of `terms`, whose mask is the union of theirs."""
    masks = list(dict.fromkeys(term.mask for term in terms))
    if len(masks) == 1:
        total = sum_cotangents([term.value for term in terms])
        return MaskedCotangent(total, masks[0], any(term.needs_select for term in terms))
    total = sum_cotangents([term.apply_mask() for term in terms])
    return MaskedCotangent(total, _unite_masks(masks))


def transpose_masked(node: Node, index: int, cotangent: MaskedCotangent) -> MaskedCotangent | None:
    """Return the cotangent of operand `index` of the linear `node`, from its `cotangent`."""
    primitive, mask = node.primitive, cotangent.mask
    # After a `Materialize`, a select would need a loop of its own.
    defers_select = isinstance(primitive, Elementwise) and not isinstance(primitive, Materialize)
    value = primitive.transpose(
        node, index, cotangent.value if defers_select else cotangent.apply_mask()
    )
    if value is None:
        return None
    needs_select = bool(
        mask and defers_select and (cotangent.needs_select or not _preserves_zeros(node, index))
    )
    if primitive == select_branch:
        mask = _build_branch_mask(_Branch(mask, node.operands[0], polarity=index == 1))
    elif mask and not isinstance(primitive, Elementwise):
        mask = _transpose_mask(node, index, mask)
    return MaskedCotangent(value, mask, needs_select)


def _preserves_zeros(node: Node, index: int) -> bool:
    """Return whether the elementwise `node` is known to be 0 wherever its operand `index` is."""
    primitive = node.primitive
    if primitive in (multiply, contractible_multiply):
        return _is_finite_nonzero_constant(node.operands[1 - index])
    if primitive == divide:
        return _is_finite_nonzero_constant(node.operands[1])
    return isinstance(primitive, Convert) or primitive in _ZERO_PRESERVING_OPS


def _is_finite_nonzero_constant(x: Node) -> bool:
    """Return whether `x` is a finite, nonzero constant, or a `where` between two of them."""
    return all(
        isinstance(choice.primitive, Constant)
        and 0 < abs(float(np.frombuffer(choice.primitive.bits, x.dtype.numpy)[0])) < np.inf
        for choice in (x.operands[1:] if x.primitive == where else [x])
    )


def _build_branch_mask(branch: _Branch) -> _Mask:
    is_selected = branch.condition if branch.polarity else invert(branch.condition)
    if branch.parent:
        is_selected = bitwise_and(branch.parent.is_selected, is_selected)
    return _Mask(is_selected, branch)


def _unite_masks(masks: Sequence[_Mask | None]) -> _Mask | None:
    """Return the union of `masks`. Both branches of one selection unite to their parent."""
    distinct: dict[_Branch | _Mask, _Mask] = {}
    for mask in masks:
        while mask and (branch := mask.branch):
            if not distinct.pop(replace(branch, polarity=not branch.polarity), None):
                break
            mask = branch.parent
        if mask is None:
            return None
        distinct[mask.branch or mask] = mask
    first, *others = distinct.values()
    if not others:
        return first
    return _Mask(sum_cotangents([mask.is_selected for mask in (first, *others)], bitwise_or))


def _transpose_mask(node: Node, index: int, mask: _Mask) -> _Mask | None:
    """Return the mask of operand `index` if `node` only moves or copies elements, else None.

    Masks stop at a sum, because a select inside a contraction would rule out the matmul kernels.
    """
    primitive, is_selected = node.primitive, mask.is_selected
    if isinstance(primitive, BroadcastInDim):
        is_selected = _reduce_any_keepdims(is_selected, set(primitive.broadcast_axes))
        permutation = replace(primitive, shape=is_selected.shape)
        return _Mask(permutation.apply_transpose(is_selected, node.operands[0].shape))
    if isinstance(primitive, Reshape | Slice | Pad | Concat):
        return _Mask(primitive.transpose(node, index, is_selected))
    return None


def _reduce_any_keepdims(flags: Node, axes: set[int]) -> Node:
    """Return whether any of `flags` is true over `axes`, which the result keeps with length 1."""
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(flags.shape))
    constant_axes = axes & get_broadcast_axes(flags) if flags.size else set()
    reduced_axes = sorted(axes - constant_axes)
    reduced = reduce_any(unbroadcast_axes(flags, constant_axes), reduced_axes)
    return broadcast_over_axes(reduced, reduced_axes, shape)

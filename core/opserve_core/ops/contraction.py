"""Tensor contractions. Integers wrap on overflow, and half types accumulate in float32."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence

from opserve_core.errors import RequestError, error_context, format_value
from opserve_core.ir.node import Node
from opserve_core.ops.registry import op
from opserve_core.primitives.broadcast import broadcast_in_dim, reduce_sum
from opserve_core.primitives.elementwise import contractible_multiply, convert
from opserve_core.primitives.promotion import broadcast_shapes, result_type
from opserve_core.primitives.summation import compute_sum
from opserve_core.primitives.validation import check_numeric, normalize_axes, normalize_axis
from opserve_core.primitives.views import flatten_axes, slice_axis

_TERM_PATTERN = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")

# Identifies an axis. Axes with the same label are aligned.
Label = int | str
# Choosing the contraction order takes time proportional to the fourth power of this limit.
_MAX_EINSUM_OPERANDS = 32


@op
def matmul(x1: Node, x2: Node, /) -> Node:
    """Return the matrix product of `x1` [..., n, k] and `x2` [..., k, m]. The batch axes broadcast.

    A 1-d `x1` is treated as a row and a 1-d `x2` as a column, and the result omits that axis.
    Integers wrap on overflow. Half types accumulate in float32 and are rounded once.

    >>> matmul([[1, 2], [3, 4]], [1, 10])
    [21, 43]
    """
    if 0 in (x1.ndim, x2.ndim) or x1.shape[-1] != x2.shape[-min(x2.ndim, 2)]:
        raise RequestError(
            "shape_mismatch",
            f"shapes {x1.shape} and {x2.shape} do not multiply: they must be [..., n, k] or [k], "
            "and [..., k, m] or [k]",
        )
    with error_context("the batch axes of x1 and x2"):
        batch_labels = range(-len(broadcast_shapes(x1.shape[:-2], x2.shape[:-2])), 0)
    x1_labels = [*range(2 - x1.ndim, 0), *"nk"[-x1.ndim :]]
    x2_labels = [*range(2 - x2.ndim, 0), *"km"[: x2.ndim]]
    result_labels = [*batch_labels, *"n" * (x1.ndim > 1), *"m" * (x2.ndim > 1)]
    return _contract_tensors([x1, x2], [x1_labels, x2_labels], result_labels)


@op
def tensordot(
    x1: Node, x2: Node, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Node:
    """Contract `x1` and `x2` over the pairs of axes in `axes`.

    `axes` is one list of axes per tensor, or a count n that pairs the last n axes of `x1` with the
    first n of `x2`. The result has the remaining axes of `x1`, then those of `x2`.

    >>> tensordot([[1, 2], [3, 4]], [[1, 0], [0, 1]])
    5
    """
    if isinstance(axes, int):
        if not 0 <= axes <= min(x1.ndim, x2.ndim):
            raise RequestError(
                "invalid_axis", f"x1 and x2 do not both have {format_value(axes)} axes"
            )
        axes = range(-axes, 0), range(axes)
    x1_axes, x2_axes = normalize_axes(axes[0], x1.ndim), normalize_axes(axes[1], x2.ndim)
    if [x1.shape[axis] for axis in x1_axes] != [x2.shape[axis] for axis in x2_axes]:
        raise RequestError(
            "shape_mismatch",
            f"axes {x1_axes} of {x1.shape} and {x2_axes} of {x2.shape} do not match",
        )
    paired_axes = dict(zip(x2_axes, x1_axes, strict=True))
    x1_labels = range(x1.ndim)
    x2_labels = [paired_axes.get(axis, x1.ndim + axis) for axis in range(x2.ndim)]
    result_labels = [label for label in (*x1_labels, *x2_labels) if label not in x1_axes]
    return _contract_tensors([x1, x2], [x1_labels, x2_labels], result_labels)


@op
def vecdot(x1: Node, x2: Node, /, *, axis: int = -1) -> Node:
    """Return the dot products of the vectors of `x1` and `x2` along `axis`.

    `axis` is counted from the last axis. The other axes broadcast.

    >>> vecdot([[1, 2], [3, 4]], [1, 10])
    [21, 43]
    """
    rank = min(x1.ndim, x2.ndim)
    axis = normalize_axis(axis, rank) - rank
    if x1.shape[axis] != x2.shape[axis]:
        raise RequestError("shape_mismatch", f"axis {axis} of {x1.shape} and {x2.shape} differs")
    result_labels = [
        label for label in range(-len(broadcast_shapes(x1.shape, x2.shape)), 0) if label != axis
    ]
    return _contract_tensors([x1, x2], [range(-x1.ndim, 0), range(-x2.ndim, 0)], result_labels)


@op
def einsum(subscripts: str, /, *operands: Node) -> Node:
    """Contract `operands` according to `subscripts`, such as `ij,jk->ik`, as in NumPy.

    Each letter labels an axis. Without `->`, the result has the letters that appear once, in
    alphabetical order. `...` matches any remaining axes, which broadcast. They are summed if the
    result omits `...`, as in PyTorch. Tensors are contracted in pairs, starting with the pair whose
    result is smallest.

    >>> einsum([[1, 2], [3, 4]], subscripts="ii->i")
    [1, 4]
    """
    input_subscripts, arrow, output_subscripts = subscripts.replace(" ", "").partition("->")
    terms = input_subscripts.split(",")
    if not all(_TERM_PATTERN.fullmatch(term) for term in (*terms, output_subscripts)):
        raise RequestError(
            "invalid_attr", f"{format_value(subscripts)} is not of the form 'ij,jk->ik'"
        )
    if len(terms) != len(operands) or len(terms) > _MAX_EINSUM_OPERANDS:
        raise RequestError(
            "input_count",
            f"the subscripts are for {len(terms)} inputs, and there are {len(operands)}; "
            f"the limit is {_MAX_EINSUM_OPERANDS}",
        )
    labels = [_parse_labels(term, x.ndim) for term, x in zip(terms, operands, strict=True)]
    counts = Counter(label for term_labels in labels for label in term_labels)
    if not arrow:
        output_subscripts = "..." + "".join(
            sorted(label for label in counts if isinstance(label, str) and counts[label] == 1)
        )
    ellipsis_rank = (
        sum(isinstance(label, int) for label in counts) if "..." in output_subscripts else 0
    )
    result_labels = _parse_labels(
        output_subscripts, len(output_subscripts.replace("...", "")) + ellipsis_rank
    )
    if len(set(result_labels) & counts.keys()) != len(result_labels):
        raise RequestError(
            "invalid_attr",
            f"each output letter in {output_subscripts!r} must occur once, and in some input",
        )
    return _contract_tensors(operands, labels, result_labels)


def _parse_labels(term: str, rank: int) -> list[Label]:
    """Return the axis labels of `term` for a tensor of `rank`.

    The axes that `...` matches get negative integers, counted from the last of them.
    """
    before, ellipsis, after = term.partition("...")
    ellipsis_rank = rank - len(before + after)
    if ellipsis_rank < 0 or (ellipsis_rank and not ellipsis):
        raise RequestError(
            "shape_mismatch", f"{format_value(term)} does not match a {rank}-d input"
        )
    return [*before, *range(-ellipsis_rank, 0), *after]


def _contract_tensors(
    tensors: Sequence[Node], labels: Sequence[Sequence[Label]], result_labels: Sequence[Label]
) -> Node:
    """Multiply `tensors`, whose axes have `labels`, and sum over the labels not in `result_labels`.

    The contraction order is greedy: each step contracts the pair with the smallest result.
    """
    dtype, lengths = check_numeric(result_type(*tensors)), dict[Label, int]()
    for x, axis_labels in zip(tensors, labels, strict=True):
        for label, length in zip(axis_labels, x.shape, strict=True):
            with error_context(f"axis {label}"):
                (lengths[label],) = broadcast_shapes((lengths.get(label, 1),), (length,))
    operands = (convert(convert(x, dtype), dtype.compute_dtype) for x in tensors)
    factors = list(map(_extract_diagonals, operands, labels))

    def get_live_labels(*indices: int) -> list[Label]:
        """Return the labels of the factors at `indices` that the result or another factor needs."""
        other_labels = (
            axis_labels for i, (_, axis_labels) in enumerate(factors) if i not in indices
        )
        required = {*result_labels}.union(*other_labels)
        present = [label for i in indices for label in factors[i][1]]
        return [
            label
            for label in dict.fromkeys([*result_labels, *present])
            if label in required and label in present
        ]

    def contract_factors(*indices: int) -> tuple[Node, list[Label]]:
        """Contract the factors at `indices`, and return the result with its labels."""
        live_labels = get_live_labels(*indices)
        axes = list(
            dict.fromkeys([*live_labels, *(label for i in indices for label in factors[i][1])])
        )
        shape = [lengths[label] for label in axes]
        aligned = (
            broadcast_in_dim(
                x,
                shape,
                [axis_labels.index(label) if label in axis_labels else None for label in axes],
            )
            for x, axis_labels in (factors[i] for i in indices)
        )
        product = functools.reduce(contractible_multiply, aligned)
        # A sum of products stays a plain `Sum`, which the matrix multiplication kernels match.
        sum_axes = compute_sum if len(indices) == 1 else reduce_sum
        return sum_axes(product, range(len(live_labels), len(axes))), live_labels

    for i, (_, axis_labels) in enumerate(factors):
        if len(get_live_labels(i)) < len(axis_labels) or len(factors) == 1:
            factors[i] = contract_factors(i)
    while len(factors) > 1:
        pairs = itertools.combinations(range(len(factors)), 2)
        pair = min(
            pairs, key=lambda pair: math.prod(lengths[label] for label in get_live_labels(*pair))
        )
        factors = [
            contract_factors(*pair),
            *(factor for i, factor in enumerate(factors) if i not in pair),
        ]
    return convert(factors[0][0], dtype)


def _extract_diagonals(x: Node, input_labels: Sequence[Label]) -> tuple[Node, list[Label]]:
    """Take the diagonal of the axes of `x` that share a label. Return it with its labels."""
    labels = list(input_labels)
    for label in [label for label in dict.fromkeys(input_labels) if input_labels.count(label) > 1]:
        axes = [axis for axis, other_label in enumerate(labels) if other_label == label]
        if len({x.shape[axis] for axis in axes}) > 1:
            raise RequestError(
                "shape_mismatch", f"the axes {label!r} of one input differ in length"
            )
        step = sum(x.shape[axes[0]] ** power for power in range(len(axes)))
        x = slice_axis(flatten_axes(x, axes), x.ndim - len(axes), slice(None, None, step))
        labels = [*(other_label for other_label in labels if other_label != label), label]
    return x, labels

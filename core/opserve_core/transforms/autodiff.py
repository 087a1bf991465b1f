"""Forward and reverse mode. Reverse mode transposes forward mode, so the two always agree."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce

from opserve_core.errors import LimitError
from opserve_core.ir.function import Function
from opserve_core.ir.multi_result import Result, TupleNode
from opserve_core.ir.node import Node, make_placeholder
from opserve_core.ir.traversal import topological_sort
from opserve_core.ir.types import TensorType
from opserve_core.primitives.constants import zeros_like
from opserve_core.primitives.elementwise import add
from opserve_core.transforms.masks import MaskedCotangent, sum_masked_cotangents, transpose_masked

# Each order of derivative multiplies a graph's size, so a small request can produce a huge graph.
MAX_PRIMITIVES = 500_000


def jvp(outputs: Sequence[Node], seeds: Mapping[Node, Node]) -> list[Node]:
    """Return the tangents of the floating `outputs`. `seeds` maps inputs to their tangents."""
    tangents = _propagate_tangents(outputs, seeds)
    return [tangents.get(node) or zeros_like(node) for node in outputs]


def vjp(outputs: Sequence[Node], inputs: Sequence[Node], cotangents: Sequence[Node]) -> list[Node]:
    """Return the cotangents of `inputs`, from the `cotangents` of the floating `outputs`."""
    seeds = {x: _make_seed(x) for x in inputs}
    tangents = _propagate_tangents(outputs, seeds)
    terms: dict[Node, list[MaskedCotangent]] = defaultdict(list)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if output in tangents:
            terms[tangents[output]].append(MaskedCotangent(cotangent))
    _propagate_cotangents(terms, list(seeds.values()))
    return [_sum_terms(terms[seeds[x]]) or zeros_like(x) for x in inputs]


def jvp_function(function: Function, wrt: Sequence[int]) -> Function:
    """Return the forward-mode derivative of `function` for the parameters at the indices `wrt`.

    It takes the original parameters, then a tangent for each of `wrt`. It returns the original
    results, then the tangent of each floating one.
    """
    seeds = {x: _make_seed(x) for x in (function.parameters[index] for index in wrt)}
    tangents = jvp([y for y in function.results if y.dtype.is_float], seeds)
    return Function([*function.parameters, *seeds.values()], [*function.results, *tangents])


def vjp_function(function: Function, wrt: Sequence[int]) -> Function:
    """Return the reverse-mode derivative of `function` for the parameters at the indices `wrt`.

    It takes the original parameters, then a cotangent for each floating result. It returns the
    original results, then the cotangent of each of `wrt`.
    """
    float_results = [y for y in function.results if y.dtype.is_float]
    cotangents = [_make_seed(y) for y in float_results]
    gradients = vjp(float_results, [function.parameters[index] for index in wrt], cotangents)
    return Function([*function.parameters, *cotangents], [*function.results, *gradients])


def _make_seed(primal: Node) -> Node:
    """Return a placeholder for the tangent or cotangent of `primal`. It is never weak."""
    return make_placeholder(TensorType(primal.dtype, primal.shape))


def _propagate_tangents(outputs: Sequence[Node], seeds: Mapping[Node, Node]) -> dict[Node, Node]:
    """Return the tangent of each tensor between `seeds` and `outputs`, unless it is zero."""
    nodes = topological_sort(outputs, created_after=seeds)
    if len(nodes) > MAX_PRIMITIVES:
        raise LimitError(
            "too_large", f"cannot differentiate a graph of more than {MAX_PRIMITIVES:,} primitives"
        )
    tangents = dict(seeds)
    result_tangents: dict[Node, Sequence[Node | None]] = {}
    for node in nodes:
        if node in seeds:
            continue
        operand_tangents = [tangents.get(operand) for operand in node.operands]
        if isinstance(node, TupleNode):
            if any(operand_tangents):
                result_tangents[node] = node.primitive.jvp_results(node, operand_tangents)
        elif isinstance(node.primitive, Result):
            candidates = result_tangents.get(node.operands[0])
            if tangent := candidates and candidates[node.primitive.index]:
                tangents[node] = tangent
        elif node.dtype.is_float and any(operand_tangents):
            terms = list(filter(None, node.primitive.build_jvp_terms(node, operand_tangents)))
            if terms:
                tangents[node] = reduce(add, terms)
    return tangents


def _propagate_cotangents(terms: dict[Node, list[MaskedCotangent]], seeds: Sequence[Node]) -> None:
    """Transpose the graph between `seeds` and the keys of `terms`, which is linear in `seeds`.

    `terms` maps a node to the terms of its cotangent, and is a `defaultdict`. On entry it holds
    those of the outputs, and on return those of `seeds`.
    """
    linear_nodes = dict.fromkeys(seeds)
    for node in topological_sort(terms, created_after=seeds):
        if any(operand in linear_nodes for operand in node.operands):
            linear_nodes[node] = None

    # For each tuple, the terms of its results by index. Several `Result` nodes may share an index.
    result_terms: dict[Node, dict[int, list[MaskedCotangent]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for node in reversed(linear_nodes):
        if isinstance(node, TupleNode):
            if node in result_terms:
                is_linear = [operand in linear_nodes for operand in node.operands]
                for operand, term in _transpose_tuple(node, is_linear, result_terms.pop(node)):
                    terms[operand].append(MaskedCotangent(term))
        elif not (node.operands and terms[node]):
            continue
        elif isinstance(node.primitive, Result):
            result_terms[node.operands[0]][node.primitive.index] += terms.pop(node)
        else:
            cotangent = sum_masked_cotangents(terms.pop(node))
            for index, operand in enumerate(node.operands):
                if operand in linear_nodes and (
                    operand_term := transpose_masked(node, index, cotangent)
                ):
                    terms[operand].append(operand_term)


def _sum_terms(terms: Sequence[MaskedCotangent]) -> Node | None:
    """Return the sum of `terms` with their masks applied, or None if there are no terms."""
    return sum_masked_cotangents(terms).apply_mask() if terms else None


def _transpose_tuple(
    node: TupleNode,
    is_linear: Sequence[bool],
    result_terms: Mapping[int, Sequence[MaskedCotangent]],
) -> list[tuple[Node, Node]]:
    """Return each operand of `node` that has a cotangent, paired with that cotangent."""
    result_cotangents = [
        _sum_terms(result_terms.get(index, ())) for index in range(len(node.result_types))
    ]
    cotangents = node.primitive.transpose_results(node, is_linear, result_cotangents)
    return [(x, term) for x, term in zip(node.operands, cotangents, strict=True) if term]

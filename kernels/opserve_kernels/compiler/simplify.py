"""The graph passes that run after all transforms and before fusion."""

from opserve_core.ir.function import Function
from opserve_core.ir.node import Input, Node, Primitive
from opserve_core.ir.traversal import rewrite_graph
from opserve_core.primitives.annotations import Alias, Materialize
from opserve_core.primitives.broadcast import BroadcastInDim
from opserve_core.primitives.constants import zeros_like
from opserve_core.primitives.views import Reshape


def simplify_primitives(function: Function) -> Function:
    """Apply each primitive's `simplify` rule, and replace empty tensors with constants."""

    def simplify_node(node: Node) -> Node:
        return node.primitive.simplify(node) if node.size else zeros_like(node)

    return Function(function.parameters, rewrite_graph(function.results, simplify_node))


def decompose_primitives(function: Function) -> Function:
    """Apply each primitive's `decompose` rule."""
    results = rewrite_graph(function.results, lambda node: node.primitive.decompose(node))
    return Function(function.parameters, results)


def eliminate_common_subexpressions(function: Function) -> tuple[Function, set[Node]]:
    """Merge nodes with equal primitives and operands, looking through `Materialize` annotations.

    Return the function without those annotations, and the nodes that they applied to.
    """
    unique_nodes: dict[tuple[Primitive, tuple[Node, ...]], Node] = {}
    materialized: set[Node] = set()

    def merge_node(node: Node) -> Node:
        if isinstance(node.primitive, Materialize):
            materialized.add(node.operands[0])
            return node.operands[0]
        return unique_nodes.setdefault((node.primitive, node.operands), node)

    return Function(function.parameters, rewrite_graph(function.results, merge_node)), materialized


def separate_results(function: Function) -> Function:
    """Give each result a node of its own that is not a parameter, so it can have its own buffer.

    A final view that moves no bytes is dropped, so a result may change its shape.
    """
    results: dict[Node, None] = {}
    for node in map(_strip_contiguous_views, function.results):
        needs_copy = node in results or isinstance(node.primitive, Input)
        results[Alias()(node) if needs_copy else node] = None
    return Function(function.parameters, list(results))


def _strip_contiguous_views(node: Node) -> Node:
    """Return the tensor under the views of `node` that keep every element at its byte offset."""
    if isinstance(node.primitive, BroadcastInDim) and not node.primitive.broadcast_axes:
        source_axes = [axis for axis in node.primitive.source_axes if axis is not None]
        if source_axes == sorted(source_axes):
            node = node.operands[0]
    return node.operands[0] if isinstance(node.primitive, Reshape) else node

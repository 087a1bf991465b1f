"""Topological sorting and rewriting of graphs."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from opserve_core.ir.budget import consume_budget, iterate_with_budget
from opserve_core.ir.node import Node


def topological_sort(
    outputs: Iterable[Node],
    created_after: Iterable[Node] = (),
    is_leaf: Callable[[Node], bool] = lambda _: False,
) -> list[Node]:
    """Return the nodes that are reachable from `outputs`, each after its operands.

    Omit nodes older than all of `created_after`, which cannot depend on those. Do not visit the
    operands of a node for which `is_leaf` is true.
    """
    min_sequence_number = min((node.sequence_number for node in created_after), default=0)
    visited: dict[int, Node] = {}
    stack = list(outputs)
    while stack:
        node = stack.pop()
        if node.sequence_number >= min_sequence_number and node.sequence_number not in visited:
            consume_budget()
            visited[node.sequence_number] = node
            stack.extend(() if is_leaf(node) else node.operands)
    return [visited[sequence_number] for sequence_number in sorted(visited)]


def rewrite_graph(outputs: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Replace each node with `rule(node)`, operands first, and return the new `outputs`."""
    replacements: dict[Node, Node] = {}
    for node in iterate_with_budget(topological_sort(outputs)):
        replacements[node] = rule(_replace_operands(node, replacements))
    return [replacements[node] for node in outputs]


def substitute_nodes(outputs: Sequence[Node], substitutions: Mapping[Node, Node]) -> list[Node]:
    """Return `outputs` with each key of `substitutions` replaced by its value.

    Nodes that depend on none of the keys are shared with the original graph.
    """
    replacements = dict(substitutions)
    for node in iterate_with_budget(topological_sort(outputs, is_leaf=substitutions.__contains__)):
        if node not in substitutions:
            replacements[node] = _replace_operands(node, replacements)
    return [replacements[node] for node in outputs]


def _replace_operands(node: Node, replacements: Mapping[Node, Node]) -> Node:
    operands = tuple([replacements[operand] for operand in node.operands])
    return node if operands == node.operands else node.primitive(*operands)

"""Lowers `NanFallback(fast, fallback)` to conditional steps of the plan.

The loop that stores `fast` reports whether it stored a NaN. The loops that only `fallback` needs,
and a last one that overwrites the NaNs in place, run inside an `If` on that flag.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from opserve_core.ir.budget import iterate_with_budget
from opserve_core.ir.multi_result import get_producer
from opserve_core.ir.node import Node
from opserve_core.primitives.annotations import NanFallback
from opserve_kernels.compiler.fusion_group import FusionGroup
from opserve_kernels.loop_ir.loops import Buffer, Loop
from opserve_kernels.loop_ir.plan import If, NanFlag, Region, Step


class FallbackAnalysis:
    """Finds the `nodes` that only a fallback path needs, so that fusion can keep them apart.

    `nodes` are the tensors that `results` depend on, in topological order.
    """

    def __init__(self, nodes: Sequence[Node], results: Sequence[Node]) -> None:
        self._nodes = nodes
        fallbacks = [node for node in nodes if isinstance(node.primitive, NanFallback)]
        # Each of these is stored by a loop of its own, which reports or replaces its NaNs.
        self.isolated_nodes = {*fallbacks, *map(get_fast_result, fallbacks)}
        self._owners = _find_owners(nodes, results) if fallbacks else {}

    def get_owner(self, node: Node) -> Node | None:
        """Return the `NanFallback` whose fallback path is the only use of `node`, if any."""
        return self._owners.get(node)

    def is_conditional(self, root: Node) -> bool:
        """Return whether the loop of `root` runs only after a fast path has produced a NaN."""
        return isinstance(root.primitive, NanFallback) or self.get_owner(root) is not None

    def order_nodes(self) -> Iterator[Node]:
        """Yield the nodes in topological order, with each fallback path just before its owner."""
        nodes_by_owner: dict[Node | None, list[Node]] = defaultdict(list)
        for node in self._nodes:
            nodes_by_owner[self._owners.get(node)].append(node)
        return _visit_owned_nodes(nodes_by_owner, None)


def _visit_owned_nodes(
    nodes_by_owner: Mapping[Node | None, Sequence[Node]], owner: Node | None
) -> Iterator[Node]:
    """Yield the nodes of `owner`, each after those that it owns itself."""
    for node in nodes_by_owner[owner]:
        if node in nodes_by_owner:
            yield from _visit_owned_nodes(nodes_by_owner, node)
        yield node


def get_fast_result(fallback: Node) -> Node:
    """Return the tensor whose NaNs the `NanFallback` node `fallback` replaces."""
    return fallback.operands[0]


def _find_owners(nodes: Sequence[Node], results: Sequence[Node]) -> dict[Node, Node | None]:
    owners: dict[Node, Node | None] = dict.fromkeys(results)
    for node in iterate_with_budget(reversed(nodes)):
        for index, operand in enumerate(get_producer(node).operands):
            is_fallback_path = index == 1 and isinstance(node.primitive, NanFallback)
            owner = node if is_fallback_path else owners[node]
            if owners.setdefault(operand, owner) is not owner:
                owners[operand] = None
    return owners


def share_fallback_buffers(groups: Sequence[FusionGroup], buffers: dict[Node, Buffer]) -> None:
    """Assign each fast result its fallback's entry of `buffers`, so skipping that needs no copy."""
    for group in reversed(groups):  # A fallback may itself be the fast result of a later one.
        if fast_result := _get_replaced_result(group):
            buffers[fast_result] = buffers[group.roots[0]]


def build_conditional_steps(
    group_steps: Mapping[FusionGroup, Region], buffers: Mapping[Node, Buffer]
) -> Region:
    """Concatenate `group_steps`, with those that only a NaN fallback needs inside `If` steps."""
    groups = list(group_steps)
    guards = _find_guards(groups)
    fast_results = set(guards.values())

    def get_steps(group: FusionGroup) -> Region:
        steps = group_steps[group]
        return tuple(map(_enable_nan_report, steps)) if group.roots[0] in fast_results else steps

    plan_steps: list[Step] = []
    for guard, guarded_groups in itertools.groupby(iterate_with_budget(groups), guards.get):
        region = tuple(itertools.chain.from_iterable(map(get_steps, guarded_groups)))
        plan_steps += [If(NanFlag(buffers[guard]), region)] if guard else region
    return tuple(plan_steps)


def _get_replaced_result(group: FusionGroup) -> Node | None:
    """Return the fast result whose NaNs `group` replaces, or None for any other group."""
    root = group.roots[0]
    return get_fast_result(root) if isinstance(root.primitive, NanFallback) else None


def _find_guards(groups: Sequence[FusionGroup]) -> dict[FusionGroup, Node]:
    """Map each of `groups` that can be skipped to the fast result whose NaN flag decides that."""
    group_indices = {root: index for index, group in enumerate(groups) for root in group.roots}
    guards: dict[FusionGroup, Node] = {}
    for index, group in iterate_with_budget(reversed(list(enumerate(groups)))):
        consumer_guards = {guards.get(consumer) for consumer in group.consumers}
        if fast_result := _get_replaced_result(group):
            guards[group] = fast_result
        elif len(consumer_guards) == 1 and not group.has_result:
            guard = consumer_guards.pop()
            if guard and group_indices[guard] < index:  # The flag must be set before it is tested.
                guards[group] = guard
    return guards


def _enable_nan_report(step: Step) -> Loop:
    assert isinstance(step, Loop), "only a loop can report a NaN"
    return replace(step, body=replace(step.body, reports_nan=True))

"""Fusion: chooses the tensors that are written to memory, and groups them into loops.

A *fusion root* is a final node of a fused loop. Every other node is recomputed, element by element,
inside each loop that needs it. An *anchor* is a node that determines its loop's structure, such
as a reduction. A *broadcast-only* node is computed only from broadcasts and constants, so it may be
far larger than any buffer: it becomes a root only if a loop body would otherwise be too long.

Fusion sees only tensors. A `Result` has the category and the operands of its producer.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence, Set

from opserve_core.ir.budget import consume_budget, iterate_with_budget
from opserve_core.ir.multi_result import TupleNode, get_producer
from opserve_core.ir.node import Node
from opserve_core.ir.traversal import topological_sort
from opserve_kernels.compiler.fusion_group import FusionGroup
from opserve_kernels.compiler.lower_fallback import FallbackAnalysis, get_fast_result
from opserve_kernels.compiler.rules import (
    FusionCategory,
    get_category,
    get_reduced_row_size,
    has_expensive_opcode,
)
from opserve_kernels.cost_model import DeviceModel

_ANCHORS = (FusionCategory.COMBINER, FusionCategory.OPAQUE)
_VIEWS = (FusionCategory.VIEW, FusionCategory.BROADCAST, FusionCategory.BUFFER_VIEW)
_REINDEXING = (*_VIEWS, FusionCategory.INDEXED_READ)
# Estimates for the planning budget: the tables' entries for a node, one consumer, and one group.
_NODE_BYTES, _CONSUMER_BYTES, _GROUP_BYTES = 640, 48, 1024


def fuse_nodes(
    results: Sequence[Node], materialized: Set[Node], device: DeviceModel
) -> list[FusionGroup]:
    """Return the groups that compute `results` on `device`, in a valid execution order.

    Each of `materialized` is stored, and every consumer loads it.
    """
    return _FusionPlanner(results, materialized, device).build_groups()


class _FusionPlanner:
    def __init__(
        self, results: Sequence[Node], materialized: Set[Node], device: DeviceModel
    ) -> None:
        self._device = device
        self._results = set(results)
        self._nodes = [x for x in topological_sort(results) if not isinstance(x, TupleNode)]
        self._categories = {
            node: get_category(node) for node in iterate_with_budget(self._nodes, _NODE_BYTES)
        }
        self._fallbacks = FallbackAnalysis(self._nodes, results)
        inputs = (node for node in self._nodes if self._categories[node] is FusionCategory.INPUT)
        # Roots that every consumer loads from memory, even one that could share their loop.
        self._materialized = {*materialized, *inputs, *self._fallbacks.isolated_nodes}
        self._roots = self._materialized | self._results
        self._anchored_nodes = {x for x in self._nodes if self._categories[x] in _ANCHORS}
        self._used_result_counts = Counter(map(get_producer, self._anchored_nodes))
        self._broadcast_only: set[Node] = set()
        # For each node, an id for every instruction that computing it inside a loop would take.
        # An array takes a tenth of the memory of a set.
        self._instructions: dict[Node, array[int]] = {}
        # For each node, the roots whose loops use it, and whether each uses it only elementwise.
        self._consumers: dict[Node, dict[Node, bool]] = defaultdict(dict)
        # For each root whose loop has an anchor, that anchor.
        self._anchors: dict[Node, Node] = {}

    def build_groups(self) -> list[FusionGroup]:
        for node in self._nodes:
            self._classify_node(node)
            self._count_instructions(node)
        for node in reversed(self._nodes):
            self._assign_to_loops(node)
        stages = self._schedule_roots()
        new_groups = (group for roots in stages for group in self._split_into_groups(roots))
        groups = list(iterate_with_budget(new_groups, _GROUP_BYTES))
        self._connect_groups(groups)
        return groups

    # Operands first: find the nodes that must be roots.

    def _classify_node(self, node: Node) -> None:
        """Record whether `node` is broadcast-only, and make its operand a root if it needs one."""
        category, operands = self._categories[node], get_producer(node).operands
        if category is FusionCategory.BROADCAST:
            self._broadcast_only.add(node)
            if not self._is_cheap_to_broadcast(operands[0]):
                self._roots.add(operands[0])
        elif category is FusionCategory.BUFFER_VIEW:
            self._roots.add(operands[0])
        elif category is FusionCategory.CONSTANT or (
            operands and all(map(self._is_fused_broadcast, operands))
        ):
            self._broadcast_only.add(node)

    def _count_instructions(self, node: Node) -> None:
        """Record the instructions of `node`, and make it a root if they are too many."""
        operand_instructions = [self._get_instructions(x) for x in get_producer(node).operands]
        node_id = node.sequence_number
        if self._categories[node] in _REINDEXING:
            # At other coordinates, the same nodes are different instructions.
            operand_instructions[0] = [hash((node_id, i)) for i in operand_instructions[0]]
        instructions = array("q", list({node_id}.union(*operand_instructions)))
        consume_budget(instructions.itemsize * len(instructions))
        self._instructions[node] = instructions
        if node in self._broadcast_only:
            limit = self._device.max_broadcast_instructions
        else:
            limit = self._device.max_fused_instructions
        if len(instructions) > limit:
            self._roots.add(node)

    def _is_loaded(self, node: Node) -> bool:
        return node in self._roots or node in self._anchored_nodes

    def _is_fused_broadcast(self, node: Node) -> bool:
        return node in self._broadcast_only and not self._is_loaded(node)

    def _get_instructions(self, node: Node) -> Collection[int]:
        """Return the instructions that `node` adds to a consumer: one, if it is loaded."""
        if self._is_loaded(node):
            return (node.sequence_number,)
        return self._instructions[node]

    def _is_cheap_to_broadcast(self, node: Node) -> bool:
        """Return whether `node` may be recomputed for each of its copies instead of stored."""
        is_short = len(self._get_instructions(node)) <= self._device.max_recomputed_instructions
        if (node.size == 1 and is_short) or self._is_fused_broadcast(node):
            return True
        while self._categories[node] in _VIEWS and node not in self._roots:
            node = node.operands[0]
        return self._is_loaded(node) or self._categories[node] is FusionCategory.IOTA

    # Consumers first: decide which loops compute each node.

    def _assign_to_loops(self, node: Node) -> None:
        """Make `node` a root or fuse it into its consumers, and record its operands' consumers."""
        consumers, producer = self._consumers[node], get_producer(node)
        if node in self._anchored_nodes:
            root = self._find_epilogue(node) or node
            self._anchors[root] = producer
            self._roots.add(root)
        elif (
            self._is_reused(node) and node not in self._broadcast_only and self._is_expensive(node)
        ):
            self._roots.add(node)
        if node in self._roots:
            consumers = {node: True}
        is_elementwise = self._categories[node] is FusionCategory.ELEMENTWISE
        for operand in producer.operands:
            consume_budget(_CONSUMER_BYTES * len(consumers))
            operand_consumers = self._consumers[operand]
            for root, is_elementwise_use in consumers.items():
                operand_consumers[root] = (
                    is_elementwise and is_elementwise_use and operand_consumers.get(root, True)
                )

    def _find_epilogue(self, node: Node) -> Node | None:
        """Return the root that the loop of the anchored `node` can store in its place, if any."""
        if (
            self._categories[node] is not FusionCategory.COMBINER
            or node in self._roots
            or len(self._consumers[node]) != 1
            # An epilogue could depend on another result, or run later than that result is needed.
            or self._used_result_counts[get_producer(node)] != 1
        ):
            return None
        ((root, is_elementwise_use),) = self._consumers[node].items()
        return root if is_elementwise_use and root not in self._anchors else None

    def _is_reused(self, node: Node) -> bool:
        """Return whether several loops use `node`, apart from fallback paths, which rarely run."""
        consumers = self._consumers[node]
        return (
            len(consumers) > 1 and sum(not self._fallbacks.is_conditional(x) for x in consumers) > 1
        )

    def _is_expensive(self, node: Node) -> bool:
        """Return whether storing `node` is cheaper than computing it in each consumer's loop."""
        if len(self._instructions[node]) > self._device.max_recomputed_instructions:
            return True
        # A load from the thread's cache is faster than an operation such as `exp`.
        max_cached_bytes = self._device.thread_cache_bytes // 4
        return has_expensive_opcode(node) and self._get_live_bytes(node) <= max_cached_bytes

    def _get_live_bytes(self, node: Node) -> int:
        """Return how many bytes of `node` are live at once, if its consumers are tiled by rows."""
        anchors = filter(None, map(self._anchors.get, self._consumers[node]))
        row_sizes = filter(None, map(get_reduced_row_size, anchors))
        return max(row_sizes, default=node.size) * node.dtype.itemsize

    # Horizontal fusion: roots that are ready together and have the same loop share it.

    def _schedule_roots(self) -> list[list[Node]]:
        """Return the lists of roots that could share a loop, in a valid execution order."""
        # A root's stage is greater than that of any root that it must load.
        stages: dict[Node, int] = defaultdict(int)
        roots_by_key: dict[tuple[int, Hashable], list[Node]] = defaultdict(list)
        for root in iterate_with_budget(self._fallbacks.order_nodes()):
            if root not in self._roots or self._categories[root] is FusionCategory.INPUT:
                continue
            if owner := self._fallbacks.get_owner(root):
                # A fallback path can be skipped only once the fast result is known.
                stages[root] = max(stages[root], stages[get_fast_result(owner)] + 1)
            key = self._get_fusion_key(root)
            roots_by_key[stages[root], key].append(root)
            for consumer, is_elementwise_use in self._consumers[root].items():
                can_share_loop = (
                    is_elementwise_use
                    and root not in self._materialized
                    and self._get_fusion_key(consumer) == key
                )
                stages[consumer] = max(stages[consumer], stages[root] + (not can_share_loop))
        return [roots_by_key[key] for key in sorted(roots_by_key, key=lambda key: key[0])]

    def _get_fusion_key(self, root: Node) -> Hashable:
        """Return a key that is equal for roots that can be computed by the same loop."""
        if root in self._fallbacks.isolated_nodes:
            return (root,)
        return self._anchors.get(root) or (root.shape, self._fallbacks.get_owner(root))

    def _split_into_groups(self, roots: list[Node]) -> Iterator[FusionGroup]:
        """Yield groups of `roots` within the device's limits. An anchor's roots stay together."""
        if anchor := self._anchors.get(roots[0]):
            yield FusionGroup(roots, anchor)
            return
        group = FusionGroup(roots[:1], anchor=None)
        instructions = set(self._instructions[roots[0]])
        for root in roots[1:]:
            instructions.update(self._instructions[root])
            if (
                len(instructions) > self._device.max_fused_instructions
                or len(group.roots) >= self._device.max_horizontal_fusion
            ):
                yield group
                group, instructions = FusionGroup([], anchor=None), set(self._instructions[root])
            group.roots.append(root)
        yield group

    def _connect_groups(self, groups: Sequence[FusionGroup]) -> None:
        """Record the consumers of each of `groups`, and the roots that it must therefore store."""
        groups_by_root = {root: group for group in groups for root in group.roots}
        for root, group in iterate_with_budget(groups_by_root.items()):
            consumers = {groups_by_root[consumer] for consumer in self._consumers[root]} - {group}
            group.consumers |= consumers
            group.has_result |= root in self._results
            if consumers or root in self._results:
                group.stored_roots.append(root)

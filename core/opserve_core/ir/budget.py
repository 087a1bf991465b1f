"""The limits on the nodes and the memory that planning one request may use."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar

from opserve_core.errors import LimitError

# Estimates of the memory of a node, with its type, its primitive and its entries in the passes'
# tables, and of what each axis and each operand adds.
_NODE_BYTES, _AXIS_BYTES, _OPERAND_BYTES = 640, 48, 16
# A checkpoint follows this many calls of `consume_bytes`, which take about a millisecond, or this
# many bytes.
_CALLS_PER_CHECKPOINT = 128
_BYTES_PER_CHECKPOINT = 1 << 17


class NodeBudget:
    """Counts the nodes and the memory of one plan, because a small request can expand hugely.

    At most `max_nodes` may be created. `on_checkpoint(used_bytes)` is called at short intervals in
    every stage of planning. It may block, or raise to stop the planning.
    """

    def __init__(
        self, max_nodes: float, on_checkpoint: Callable[[int], None] = lambda used_bytes: None
    ) -> None:
        self.max_nodes, self.used_bytes = max_nodes, 0
        # In order of creation. Popping them frees one at a time, whereas dropping a graph's results
        # would free all its nodes without releasing the GIL.
        self.nodes: list[object] = []
        self._on_checkpoint = on_checkpoint
        self._remaining_calls, self._checkpoint_bytes = _CALLS_PER_CHECKPOINT, _BYTES_PER_CHECKPOINT

    def add_node(self, node: object, rank: int, operand_count: int) -> None:
        """Count `node`, which has `rank` axes. Raise `LimitError` if there are over `max_nodes`."""
        self.nodes.append(node)
        if len(self.nodes) > self.max_nodes:
            raise LimitError(
                "too_large", f"planning exceeded the limit of {self.max_nodes:,} primitive nodes"
            )
        self.consume_bytes(_NODE_BYTES + _AXIS_BYTES * rank + _OPERAND_BYTES * operand_count)

    def consume_bytes(self, nbytes: int) -> None:
        """Count one step of planning, which allocates about `nbytes`."""
        self.used_bytes += nbytes
        self._remaining_calls -= 1
        if not self._remaining_calls or self.used_bytes > self._checkpoint_bytes:
            self._remaining_calls = _CALLS_PER_CHECKPOINT
            self._checkpoint_bytes = self.used_bytes + _BYTES_PER_CHECKPOINT
            self._on_checkpoint(self.used_bytes)


# A context variable, because every application of a primitive consumes from it.
current_budget: ContextVar[NodeBudget | None] = ContextVar("current_budget", default=None)


def consume_budget(nbytes: int = 0) -> None:
    """Count one step that allocates about `nbytes` against the current budget, if there is one."""
    if budget := current_budget.get():
        budget.consume_bytes(nbytes)


def iterate_with_budget[T](items: Iterable[T], bytes_per_item: int = 0) -> Iterator[T]:
    """Yield `items`, and count each as a step that allocates about `bytes_per_item`."""
    budget = current_budget.get()
    for item in items:
        if budget:
            budget.consume_bytes(bytes_per_item)
        yield item

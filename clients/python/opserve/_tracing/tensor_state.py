"""The current node of a tensor. Nodes are immutable, so an in-place update replaces the node."""

import functools

from opserve._tracing.graph import Concrete, evaluate_node
from opserve._tracing.storage import TensorStorage
from opserve._tracing.trace import get_active_trace
from opserve_core.dtypes import Array
from opserve_core.ir.node import Node


class TensorState:
    """A mutable reference to a node, optionally mirrored in an array that DLPack exports."""

    def __init__(self, node: Node) -> None:
        self.node, self._owner_trace = node, get_active_trace()
        self._shared_array: Array | None = None
        self._shared_snapshot = b""

    def read(self) -> Node:
        """Return the current node, and add a guard to each trace that captures it."""
        shared_array = self._shared_array
        if shared_array is not None and (data := shared_array.tobytes()) != self._shared_snapshot:
            self.node = Concrete(TensorStorage.from_array(shared_array))()
            self._shared_snapshot = data
        trace = get_active_trace()
        while trace and trace is not self._owner_trace:
            trace.tensor_guards[self, self.node] = functools.partial(self._has_node, self.node)
            trace = trace.parent
        return self.node

    def _has_node(self, node: Node) -> bool:
        return self.read() is node

    @property
    def is_writable(self) -> bool:
        """A trace's graph runs later, so it cannot modify a tensor that was created outside it."""
        return self._owner_trace is get_active_trace() and not self.node.type.weak

    def write(self, node: Node) -> None:
        """Replace the current node with `node`, and update the shared array if there is one."""
        self.node = node
        if self._shared_array is not None:
            self._shared_array[...] = evaluate_node(node).to_numpy()
            self._shared_snapshot = self._shared_array.tobytes()

    def share_memory(self) -> Array:
        """Return a local array of the elements. `read` detects later writes to that array."""
        if self._shared_array is None:
            self._shared_array = evaluate_node(self.node).to_numpy()
            self._shared_snapshot = self._shared_array.tobytes()
        return self._shared_array

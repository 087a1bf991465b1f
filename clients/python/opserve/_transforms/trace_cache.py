"""The traces that `jit` caches, and the checks that decide whether a call can reuse one."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opserve._client.ref import Ref
from opserve._guards.checks import Guard, check_guards
from opserve._guards.monitor import get_active_recorders
from opserve._tracing.graph import Concrete, evaluate_node
from opserve._tracing.trace import TracedFunction, read_ref
from opserve._transforms.subgraph import OutputTree
from opserve_core.errors import NotFoundError
from opserve_core.ir.node import Node
from opserve_core.primitives.constants import WeakScalar

# A larger array that a jitted function captures is uploaded once, not sent with each call.
_MAX_INLINE_CONSTANT_BYTES = 1 << 14
# The traces of one signature. More avoid retracing a function that cycles through several states,
# but a call may check the guards of each.
_MAX_VARIANTS = 8
# A trace that captures more is kept only while it is among the latest two of its signature.
_MAX_OLD_VARIANT_BYTES = 1 << 20


@dataclass(frozen=True)
class TracedCall:
    """A traced `function`, with the `tensor_guards` and `named_tensors` of its `Trace`."""

    function: TracedFunction
    output_tree: OutputTree
    tensor_guards: Sequence[Callable[[], bool]]
    named_tensors: Mapping[str, Node]

    def run(self, inputs: Sequence[Node]) -> Any:
        """Run the graph on `inputs`, and return the function's return value."""
        return self.output_tree.unflatten(self.function.call(inputs))

    def is_reusable(self, guards: Sequence[Guard], roots: Sequence[Any]) -> bool:
        """Return whether this call, which has just been traced with `guards`, can be cached.

        It cannot if it changed state that it depends on, because a replay would omit that change.
        A captured tracer is valid only inside the enclosing trace, and Python code may have
        branched on a named tensor that was read.
        """
        return (
            all(isinstance(x.primitive, Concrete | WeakScalar) for x in self.function.captured)
            and not any(evaluate_node(node).was_read for node in self.named_tensors.values())
            and all(guard() for guard in self.tensor_guards)
            and check_guards(guards, roots) is not None
        )

    def rebind_named_tensors(self) -> "TracedCall | None":
        """Return this call on the named tensors' current values, or None if a type has changed."""
        try:
            nodes = {node: read_ref(Ref(name)) for name, node in self.named_tensors.items()}
        except NotFoundError:
            return None
        if any(old.type != new.type for old, new in nodes.items()):
            return None
        captured = [nodes.get(node, node) for node in self.function.captured]
        return dataclasses.replace(self, function=self.function.replace_captured(captured))


@dataclass(frozen=True)
class CachedTrace:
    """A `call` that is valid while its `guards` hold."""

    call: TracedCall
    guards: Sequence[Guard]
    # Each evicts this trace, and the weights that it references, when an argument is collected.
    eviction_refs: Sequence[weakref.ref[Any]]

    def match_state(self, roots: Sequence[Any]) -> TracedCall | None:
        """Return the call to run if the state that `roots` lead to is unchanged, or else None."""
        values = check_guards(self.guards, roots)
        if values is None or not all(guard() for guard in self.call.tensor_guards):
            return None
        for recorder in get_active_recorders():
            recorder.adopt_guards(self.guards, values)
        return self.call.rebind_named_tensors() if self.call.named_tensors else self.call


def add_variant(variants: Sequence[CachedTrace], variant: CachedTrace) -> list[CachedTrace]:
    """Return `variant` followed by those of the older `variants` that are worth keeping."""
    for node in variant.call.function.captured:
        if isinstance(node.primitive, Concrete) and node.type.nbytes > _MAX_INLINE_CONSTANT_BYTES:
            node.primitive.storage.make_resident()
    small_variants = [
        old
        for old in variants[1:]
        if sum(x.type.nbytes for x in old.call.function.captured) <= _MAX_OLD_VARIANT_BYTES
    ]
    return [variant, *variants[:1], *small_variants][:_MAX_VARIANTS]

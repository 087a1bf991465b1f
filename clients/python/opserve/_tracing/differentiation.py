"""Tracks the tensors that are being differentiated, so that no derivative is lost silently."""

import contextlib
from collections.abc import Collection, Iterator

from opserve._tracing.graph import Output, TracedValueError
from opserve_core.ir.node import Node
from opserve_core.ir.traversal import topological_sort

_ZERO_DERIVATIVE_OPS = ("stop_gradient", "empty_like", "ones_like", "zeros_like")
# Shared by all threads, because a function may pass a tracer to a thread that has no active trace.
_differentiated_inputs: set[Node] = set()


@contextlib.contextmanager
def mark_differentiated(tracers: Collection[Node]) -> Iterator[None]:
    """Treat `tracers` as the inputs of a derivative for the duration of the `with` block."""
    _differentiated_inputs.update(tracers)
    try:
        yield
    finally:
        _differentiated_inputs.difference_update(tracers)


def is_differentiated(node: Node) -> bool:
    """Return whether a derivative flows to `node` from an input of a running `grad` or `jvp`."""
    if not _differentiated_inputs:
        return False
    ancestors = topological_sort([node], is_leaf=_has_zero_derivative)
    return not _differentiated_inputs.isdisjoint(ancestors)


def check_not_differentiated(node: Node, consumer: str) -> None:
    """Raise if `node` has a derivative, which the operation named `consumer` would discard."""
    if is_differentiated(node):
        raise TracedValueError(
            "traced_value",
            f"{consumer} was given a tensor that is being differentiated, whose derivative would "
            "be lost. Use opserve's functions on it in the thread that called grad or jvp, or call "
            ".item() or .numpy() to take its value as a constant",
        )


def _has_zero_derivative(node: Node) -> bool:
    return not node.dtype.is_float or (
        isinstance(node.primitive, Output) and node.primitive.invocation.op in _ZERO_DERIVATIVE_OPS
    )

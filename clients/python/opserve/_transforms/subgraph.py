"""Traces a user's function into a subgraph, and applies a higher-order op to that subgraph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opserve import _pytree
from opserve._tracing.graph import Invocation
from opserve._tracing.trace import TracedFunction, run_or_record
from opserve.tensor import Tensor, asarray, is_array, is_python_scalar, to_node, wrap_leaf
from opserve_core.errors import RequestError
from opserve_core.ir.node import Node, make_placeholder
from opserve_core.primitives.constants import WeakScalar
from opserve_core.transforms.registry import apply_transform

Function = Callable[..., Any]


@dataclass(frozen=True)
class OutputTree:
    """The return value of a traced function. In `leaves`, the class `Tensor` marks each tensor."""

    treedef: _pytree.TreeDef | None
    leaves: Sequence[Any]

    @classmethod
    def flatten(cls, return_value: Any) -> tuple["OutputTree", list[Node]]:
        """Split `return_value` into its static structure and the nodes of its tensors."""
        leaves, treedef = _pytree.flatten(return_value)
        static_leaves = [Tensor if is_array(leaf) else leaf for leaf in leaves]
        return cls(treedef, static_leaves), [to_node(leaf) for leaf in leaves if is_array(leaf)]

    def unflatten(self, nodes: Sequence[Node]) -> Any:
        """Rebuild the return value, with `nodes` as its tensors."""
        tensors = map(Tensor, nodes)
        leaves = [next(tensors) if leaf is Tensor else leaf for leaf in self.leaves]
        return _pytree.unflatten(self.treedef, leaves)


def call_with_tensors(function: Function, args: Any, kwargs: Any) -> Any:
    """Call `function` with the arrays in `args` and `kwargs` converted to tensors."""
    args, kwargs = _pytree.map_leaves(wrap_leaf, (args, kwargs))
    return function(*args, **kwargs)


def wrap_outputs(return_value: Any) -> Any:
    """Convert the arrays and Python numbers in `return_value` to tensors."""
    return _pytree.map_leaves(
        lambda leaf: asarray(leaf) if is_python_scalar(leaf) else wrap_leaf(leaf), return_value
    )


def invoke_transform(
    name: str,
    traced: TracedFunction,
    arguments: Sequence[Node],
    seeds: Sequence[Node],
    **attrs: Any,
) -> list[Node]:
    """Run or record the transform `name` of `traced`. `seeds` are its tangents or cotangents.

    Validation and type inference apply the transform to a function that returns placeholders, so
    their cost does not depend on the size of the graph.
    """
    operands = [*traced.collect_operands(arguments), *seeds]
    outputs = traced.graph.outputs
    if not outputs:
        raise RequestError("invalid_request", f"{name}: the function returned no tensor")
    abstract_operands = [
        x if isinstance(x.primitive, WeakScalar) else make_placeholder(x.type) for x in operands
    ]
    abstract_outputs = apply_transform(
        name,
        lambda _: [make_placeholder(y.type) for y in outputs],
        len(traced.graph.inputs),
        abstract_operands,
        **attrs,
    )
    attrs["graph"] = traced.graph.to_json()
    return run_or_record(Invocation(name, attrs, [y.type for y in abstract_outputs]), operands)

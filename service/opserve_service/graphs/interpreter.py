"""Applies a validated graph of ops to input nodes, which expands it into primitives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opserve_core.errors import RequestError, error_context, format_unknown_name
from opserve_core.ir.budget import iterate_with_budget
from opserve_core.ir.node import Node
from opserve_core.ops import Op
from opserve_core.ops.registry import check_input_count
from opserve_core.primitives.annotations import Materialize
from opserve_core.primitives.constants import WeakScalar
from opserve_core.primitives.dynamic_size import SizeResolver
from opserve_core.protocol.json_values import parse_number
from opserve_core.protocol.schemas import DerivativeAttrs, VmapLevel, validate_schema
from opserve_core.transforms.batching import VmapObserver
from opserve_core.transforms.registry import apply_transform
from opserve_service.graphs.model import (
    AttrRef,
    ExternalRef,
    Graph,
    GraphBody,
    GraphNode,
    NodeInput,
    check_output_count,
)


@dataclass(frozen=True)
class GraphContext:
    """The arguments of a graph application other than its inputs.

    `attrs` override the graph's defaults, and `externals` has a node for each of `Graph.externals`.
    With `eager`, every op's outputs are materialized. `size_resolver` supplies data-dependent
    sizes to the ops, and every vmap node is reported to `vmap_observer`.
    """

    attrs: Mapping[str, Any]
    externals: Sequence[Node]
    eager: bool
    size_resolver: SizeResolver
    vmap_observer: VmapObserver | None


def apply_op(
    op: Op, inputs: Sequence[Node], attrs: Mapping[str, Any], context: GraphContext
) -> list[Node]:
    """Return the outputs of `op` for `inputs` and `attrs`, materialized if `context` is eager."""
    outputs = op.apply(inputs, attrs, context.size_resolver)
    return [Materialize()(output) for output in outputs] if context.eager else outputs


def apply_graph(graph: Graph, inputs: Sequence[Node], context: GraphContext) -> list[Node]:
    """Return the outputs of `graph` for `inputs`. Reject `context.attrs` that it does not have."""
    defaults = graph.body.attr_defaults
    if unknown_attrs := context.attrs.keys() - defaults.keys():
        raise RequestError(
            "unknown_attr", format_unknown_name("attr", min(unknown_attrs), defaults)
        )
    return _apply_body(graph.body, inputs, context)


def _apply_body(body: GraphBody, inputs: Sequence[Node], context: GraphContext) -> list[Node]:
    check_input_count(body.inputs, len(inputs))
    context = replace(context, attrs={**body.attr_defaults, **context.attrs})
    values = dict(zip(body.inputs, inputs, strict=True))
    for node in iterate_with_budget(body.nodes):
        with error_context(node.label):
            results = _apply_node(node, values, context)
            check_output_count(node.outputs, len(results))
        values.update(zip(node.outputs, results, strict=True))
    return [values[name] for name in body.outputs]


def _apply_node(node: GraphNode, values: Mapping[str, Node], context: GraphContext) -> list[Node]:
    """Return the outputs of `node`. `values` maps the names defined before it to their nodes."""
    inputs = [_resolve_input(node_input, values, context) for node_input in node.inputs]
    attrs = _substitute_attrs(node.attrs, context.attrs)
    if isinstance(node.op, Op):
        return apply_op(node.op, inputs, attrs, context)
    name, body = node.op.name, node.op.body
    options = vars(validate_schema(VmapLevel if name == "vmap" else DerivativeAttrs, attrs))
    if options.get("aux", 0) >= len(body.outputs):
        raise RequestError(
            "invalid_attr",
            f"aux is {options['aux']}, which leaves none of the graph's "
            f"{len(body.outputs)} outputs to differentiate",
        )

    def apply_nested_body(arguments: Sequence[Node]) -> list[Node]:
        return _apply_body(body, arguments, context)

    return apply_transform(
        name, apply_nested_body, len(body.inputs), inputs, context.vmap_observer, **options
    )


def _resolve_input(
    node_input: NodeInput, values: Mapping[str, Node], context: GraphContext
) -> Node:
    match node_input:
        case str():
            return values[node_input]
        case ExternalRef(index):
            return context.externals[index]
        case AttrRef(name):
            with error_context(f"attr {name}"):
                return WeakScalar(parse_number(context.attrs[name]))()
    return node_input()


def _substitute_attrs(value: Any, attrs: Mapping[str, Any]) -> Any:
    """Return `value` with each `AttrRef` in it, at any depth, replaced by its entry in `attrs`."""
    if isinstance(value, AttrRef):
        return attrs[value.name]
    if isinstance(value, dict):
        return {key: _substitute_attrs(item, attrs) for key, item in value.items()}
    return [_substitute_attrs(item, attrs) for item in value] if isinstance(value, list) else value

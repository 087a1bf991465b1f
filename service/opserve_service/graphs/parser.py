"""Parses a JSON document into a validated `Graph`."""

import hashlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from opserve_core.errors import (
    LimitError,
    NotFoundError,
    RequestError,
    error_context,
    format_unknown_name,
    format_value,
)
from opserve_core.ops import OPS, Op
from opserve_core.ops.registry import check_input_count
from opserve_core.primitives.constants import WeakScalar
from opserve_core.protocol.json_values import NON_FINITE_STRINGS, parse_number
from opserve_core.protocol.operands import Operand, OperandReference, parse_operand
from opserve_core.protocol.schemas import (
    DerivativeAttrs,
    GraphObject,
    NodeObject,
    VmapLevel,
    validate_schema,
)
from opserve_core.transforms.registry import TRANSFORM_NAMES
from opserve_service.graphs.model import (
    AttrRef,
    ExternalRef,
    Graph,
    GraphBody,
    GraphNode,
    GraphTransform,
    NodeInput,
    check_output_count,
)
from opserve_service.settings import make_limit_error
from opserve_service.thread_scheduler import yield_time_slice

MAX_NESTING_DEPTH = 16
# The length of the field names in the JSON of a graph or a node.
_FIELD_NAME_BYTES = 40


def parse_graph(document: object, max_nodes: int = sys.maxsize) -> Graph:
    """Return the graph that `document` describes, raising for errors that no shape affects.

    `max_nodes` limits the total number of nodes, including those of nested graphs.
    """
    parser = _GraphParser(max_nodes)
    body = parser.parse_body(document, frozenset(), depth=0)
    return Graph(
        body, parser.externals, parser.hash.hexdigest(), parser.json_bytes, parser.node_count
    )


class _GraphParser:
    """Parses one graph, and collects the constants and refs of all levels in `externals`.

    `hash` and `json_bytes` grow node by node, because one `repr` of a graph would hold the GIL.
    """

    def __init__(self, max_nodes: int) -> None:
        self.externals: list[Operand | OperandReference] = []
        self.hash, self.json_bytes = hashlib.sha256(), 0
        self._externals_by_ref: dict[str, ExternalRef] = {}
        self.node_count, self._max_nodes = 0, max_nodes
        # The labels of the enclosing transform nodes, for errors that are raised after parsing.
        self._enclosing_labels: list[str] = []

    def parse_body(self, document: object, outer_attrs: frozenset[str], depth: int) -> GraphBody:
        """Parse `document`, which is nested in `depth` graphs that declare `outer_attrs`."""
        graph = validate_schema(GraphObject, document)
        self.node_count += len(graph.nodes)
        if self.node_count > self._max_nodes:
            raise make_limit_error(
                f"it has {self.node_count:,} nodes", "graph_nodes", self._max_nodes
            )
        if depth > MAX_NESTING_DEPTH:
            raise LimitError("too_large", f"transform nodes may be nested {MAX_NESTING_DEPTH} deep")
        self._hash_fields(graph.inputs, graph.attrs, len(graph.nodes), graph.outputs)
        attr_names, defined_names = outer_attrs.union(graph.attrs), set[str]()
        with error_context("inputs"):
            _define_names(graph.inputs, defined_names)
        nodes = []
        for node_index, node_document in enumerate(graph.nodes):
            yield_time_slice()
            label = _format_node_label(node_index, node_document)
            with error_context(label):
                node = validate_schema(NodeObject, node_document)
                inputs = [
                    self._parse_input(
                        f"{label}: inputs[{index}]", value, defined_names, attr_names, graph
                    )
                    for index, value in enumerate(node.inputs)
                ]
                op, attrs = self._parse_op(label, node, attr_names, depth)
                _define_names(node.outputs, defined_names)
            nodes.append(GraphNode(label, op, inputs, attrs, node.outputs))
        with error_context("outputs"):
            for name in graph.outputs:
                _check_defined(name, defined_names, graph)
        return GraphBody(graph.inputs, graph.attrs, nodes, graph.outputs)

    def _hash_fields(self, *fields: object) -> None:
        """Add the `fields` of a graph or a node to `hash` and `json_bytes`."""
        self.hash.update(text := repr(fields).encode())
        self.json_bytes += len(text) + _FIELD_NAME_BYTES

    def _parse_op(
        self, label: str, node: NodeObject, attr_names: frozenset[str], depth: int
    ) -> tuple[Op | GraphTransform, dict[str, Any]]:
        """Return the op of `node` and its attrs, which may refer to graph attrs in `attr_names`."""
        attrs = {
            name: _parse_attr_value(value, attr_names)
            for name, value in node.attrs.items()
            if name != "graph"
        }
        self._hash_fields(node.op, node.inputs, attrs, node.outputs)
        if node.op in OPS:
            op = OPS[node.op]
            op.check_input_count(len(node.inputs))
            check_output_count(node.outputs, op.output_count or len(node.outputs))
            op.attr_validator.validate_names(node.attrs)
            return op, attrs
        if node.op not in TRANSFORM_NAMES:
            raise NotFoundError(
                "unknown_op", format_unknown_name("op", node.op, [*OPS, *TRANSFORM_NAMES])
            )
        if "graph" not in node.attrs:
            raise RequestError("missing_attr", "attr 'graph' is required")
        (VmapLevel if node.op == "vmap" else DerivativeAttrs).check_fields(attrs)
        self._enclosing_labels.append(label)
        with error_context("graph"):
            body = self.parse_body(node.attrs["graph"], attr_names, depth + 1)
        self._enclosing_labels.pop()
        if node.op == "vmap" or len(node.inputs) < len(body.inputs):
            check_input_count(body.inputs, len(node.inputs))
        return GraphTransform(node.op, body), attrs

    def _parse_input(
        self,
        label: str,
        value: object,
        defined_names: set[str],
        attr_names: frozenset[str],
        graph: GraphObject,
    ) -> NodeInput:
        """Parse `value`, a node's input in `graph`: a name, graph attr, scalar, constant or ref."""
        if isinstance(value, str) and (value in defined_names or value not in NON_FINITE_STRINGS):
            _check_defined(value, defined_names, graph)
            return value
        yield_time_slice()
        if isinstance(value, dict) and "attr" in value:
            return _parse_attr_ref(value, attr_names)
        if not isinstance(value, dict | list):
            return WeakScalar(parse_number(value))
        with error_context(label.rpartition(": ")[2]):
            external = parse_operand(": ".join([*self._enclosing_labels, label]), value)
            if isinstance(external, Operand) and external.array is None:
                raise RequestError("invalid_graph", "a constant has data, not nbytes")
        external_ref = ExternalRef(len(self.externals))
        if isinstance(external, OperandReference):
            external_ref = self._externals_by_ref.setdefault(repr(external.tensor), external_ref)
        if external_ref.index == len(self.externals):
            self.externals.append(external)
        return external_ref


def _format_node_label(index: int, node: object) -> str:
    """Return a label such as `node 3 ('low', 'at')`, from `index` and the outputs of `node`."""
    outputs = node.get("outputs") if isinstance(node, dict) else None
    names = ", ".join(map(format_value, outputs[:4])) if isinstance(outputs, list) else ""
    return f"node {index} ({names})" if names else f"node {index}"


def _parse_attr_value(value: Any, attr_names: frozenset[str]) -> Any:
    """Return `value` with each `{"attr": NAME}` in it replaced by an `AttrRef`."""
    if isinstance(value, dict):
        return _parse_attr_ref(value, attr_names)
    if isinstance(value, list):
        return [_parse_attr_value(item, attr_names) for item in value]
    return value


def _parse_attr_ref(value: dict[str, Any], attr_names: frozenset[str]) -> AttrRef:
    if value.keys() != {"attr"} or not isinstance(name := value["attr"], str):
        raise RequestError(
            "invalid_attr", f'expected {{"attr": NAME}}, but got {format_value(value)}'
        )
    if name not in attr_names:
        raise RequestError(
            "unknown_attr", format_unknown_name("graph attr", name, sorted(attr_names))
        )
    return AttrRef(name)


def _define_names(names: Sequence[str], defined_names: set[str]) -> None:
    """Add `names` to `defined_names`, rejecting duplicates."""
    for name in names:
        if name in defined_names:
            raise RequestError("invalid_graph", f"the name {format_value(name)} is defined twice")
        defined_names.add(name)


def _check_defined(name: str, defined_names: set[str], graph: GraphObject) -> None:
    """Raise unless `name` is in `defined_names`, citing a later node of `graph` that defines it."""
    if name in defined_names:
        return
    if (index := next(_find_defining_nodes(name, graph), None)) is not None:
        raise RequestError(
            "invalid_graph", f"{format_value(name)} is used before node {index} defines it"
        )
    raise RequestError("invalid_graph", format_unknown_name("name", name, sorted(defined_names)))


def _find_defining_nodes(name: str, graph: GraphObject) -> Iterator[int]:
    """Yield the index of each node of `graph`, validated or not, that has the output `name`."""
    nodes: Sequence[object] = graph.nodes
    for index, node in enumerate(nodes):
        outputs = node.get("outputs") if isinstance(node, dict) else None
        if isinstance(outputs, list) and name in outputs:
            yield index

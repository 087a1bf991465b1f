"""The data model of a validated graph of ops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opserve_core.errors import RequestError
from opserve_core.ops import Op
from opserve_core.primitives.constants import WeakScalar
from opserve_core.protocol.operands import Operand, OperandReference


@dataclass(frozen=True)
class ExternalRef:
    """A reference to the constant or ref at `index` in `Graph.externals`."""

    index: int


@dataclass(frozen=True)
class AttrRef:
    """A reference to the graph attr `name`, whose value each request may override."""

    name: str


# A string is the name of a graph input or of an earlier node's output.
NodeInput = str | WeakScalar | ExternalRef | AttrRef


@dataclass(frozen=True)
class GraphTransform:
    """The transform `name`, such as `vmap`, applied to the nested graph `body`."""

    name: str
    body: "GraphBody"


@dataclass(frozen=True)
class GraphNode:
    """One application of `op`. `label` identifies the node in error messages."""

    label: str
    op: Op | GraphTransform
    inputs: Sequence[NodeInput]
    attrs: Mapping[str, Any]
    outputs: Sequence[str]


@dataclass(frozen=True)
class GraphBody:
    """One nesting level of a graph. `nodes` are in topological order."""

    inputs: Sequence[str]
    attr_defaults: Mapping[str, Any]
    nodes: Sequence[GraphNode]
    outputs: Sequence[str]


@dataclass(frozen=True)
class Graph:
    """A validated graph.

    `externals` are the constants and refs of all nesting levels, which are passed like inputs.
    `digest` is a hash of the graph's JSON, and `json_bytes` is its approximate length.
    `node_count` includes the nodes of nested graphs.
    """

    body: GraphBody
    externals: Sequence[Operand | OperandReference]
    digest: str
    json_bytes: int
    node_count: int

    @property
    def is_single_vmap(self) -> bool:
        """Whether the graph's only top-level node is a `vmap`."""
        ops = [node.op for node in self.body.nodes]
        return len(ops) == 1 and isinstance(ops[0], GraphTransform) and ops[0].name == "vmap"


def check_output_count(output_names: Sequence[str], expected_count: int) -> None:
    """Raise `RequestError` unless a node's `output_names` has `expected_count` entries."""
    if len(output_names) != expected_count:
        plural = "s" * (expected_count != 1)
        raise RequestError(
            "invalid_graph", f"the op has {expected_count} output{plural}, not {len(output_names)}"
        )

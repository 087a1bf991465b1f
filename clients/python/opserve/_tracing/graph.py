"""The graph that a trace records, and its JSON form. Its nodes are ops, never their primitives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opserve._tracing.storage import Operand, TensorStorage, run_graph
from opserve_core.errors import RequestError
from opserve_core.ir.node import Node, Primitive
from opserve_core.ir.traversal import topological_sort
from opserve_core.ir.types import TensorType
from opserve_core.primitives.constants import WeakScalar
from opserve_core.protocol.json_encoder import encode_json
from opserve_core.protocol.json_values import to_json_value
from opserve_core.protocol.options import Mode


class TracedValueError(RequestError, TypeError):
    """A concrete value was required from a tensor that exists only as a node of a trace."""


@dataclass(frozen=True, eq=False)
class Concrete(Primitive):
    """A tensor that has data, in `storage`.

    `variable_versions` maps the id of each variable that it was computed from to the version read.
    """

    storage: TensorStorage
    variable_versions: Mapping[int, int] = field(default_factory=dict)

    def infer_type(self, *operands: Node) -> TensorType:
        return self.storage.type


@dataclass(frozen=True, eq=False)
class Argument(Primitive):
    """An input of a trace. If the trace allows concretization, its operand is the actual input."""

    type: TensorType

    def infer_type(self, *operands: Node) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False)
class Invocation:
    """One call of an op or a transform. `attrs` holds only JSON values."""

    op: str
    attrs: Mapping[str, Any]
    output_types: Sequence[TensorType]

    def record(self, operands: Sequence[Node]) -> list[Node]:
        """Return one node for each output of this call on `operands`, without running it."""
        return [Output(self, index)(*operands) for index in range(len(self.output_types))]


@dataclass(eq=False)
class Output(Primitive):
    """Output `index` of `invocation`. `storage` is set once the node has been evaluated."""

    invocation: Invocation
    index: int
    storage: TensorStorage | None = None

    def infer_type(self, *operands: Node) -> TensorType:
        return self.invocation.output_types[self.index]


@dataclass(frozen=True)
class RecordedGraph:
    """The `nodes` that compute `outputs` from `inputs`, in topological order."""

    inputs: Sequence[Node]
    nodes: Sequence[Node]
    outputs: Sequence[Node]

    @classmethod
    def from_outputs(
        cls, arguments: Sequence[Node], outputs: Sequence[Node], is_input: Callable[[Node], bool]
    ) -> "RecordedGraph":
        """Collect the nodes that `outputs` depend on, stopping at those that satisfy `is_input`.

        The inputs are `arguments`, followed by any others in the order of their first use.
        """
        inputs = dict.fromkeys(arguments)
        nodes = [
            node
            for node in topological_sort(outputs, is_leaf=is_input)
            if _is_computed(node) and not is_input(node)
        ]
        inputs.update((x, None) for node in nodes for x in node.operands if is_input(x))
        inputs.update((y, None) for y in outputs if is_input(y) or not _is_computed(y))
        return cls(list(inputs), nodes, outputs)

    def to_json(self) -> dict[str, Any]:
        """Return this graph in the service's JSON format."""
        names: dict[Node, Any] = {x: f"x{i}" for i, x in enumerate(self.inputs)}
        json_nodes: dict[Invocation, dict[str, Any]] = {}

        def encode_operand(operand: Node) -> Any:
            if isinstance(operand.primitive, WeakScalar) and operand not in names:
                return to_json_value(operand.primitive.value)
            return names[operand]

        for node in self.nodes:
            if not isinstance(node.primitive, Output):  # An argument, which aliases its operand.
                names[node] = encode_operand(*node.operands)
                continue
            invocation = node.primitive.invocation
            if invocation not in json_nodes:
                prefix = f"{invocation.op}{len(json_nodes)}"
                json_nodes[invocation] = {
                    "op": invocation.op,
                    "inputs": [encode_operand(x) for x in node.operands],
                    "attrs": invocation.attrs,
                    "outputs": [f"{prefix}.{i}" for i in range(len(invocation.output_types))],
                }
            names[node] = json_nodes[invocation]["outputs"][node.primitive.index]
        return {
            "inputs": [names[x] for x in self.inputs],
            "nodes": list(json_nodes.values()),
            "outputs": [names[y] for y in self.outputs],
        }

    def replay(self, operands: Sequence[Node]) -> list[Node]:
        """Record the same ops on `operands` instead of `inputs`, and return the new outputs."""
        replacements = dict(zip(self.inputs, operands, strict=True))
        new_outputs: dict[Invocation, list[Node]] = {}
        for node in self.nodes:
            assert isinstance(node.primitive, Output)
            invocation = node.primitive.invocation
            if invocation not in new_outputs:
                # Invocations are compared by identity, so each replay needs its own.
                copy = Invocation(invocation.op, invocation.attrs, invocation.output_types)
                new_operands = [replacements.get(x, x) for x in node.operands]
                new_outputs[invocation] = copy.record(new_operands)
            replacements[node] = new_outputs[invocation][node.primitive.index]
        return [replacements[y] for y in self.outputs]


def evaluate_operand(node: Node) -> Operand:
    """Return the number of a weak scalar `node`, or else its storage."""
    return node.primitive.value if isinstance(node.primitive, WeakScalar) else evaluate_node(node)


def evaluate_node(node: Node) -> TensorStorage:
    """Return the storage of `node`, computing it now if it has only been recorded.

    Raise `TracedValueError` if it depends on an argument that has no concrete value.
    """
    if storage := _get_storage(node):
        return storage
    if isinstance(node.primitive, Argument) and node.operands:
        return evaluate_node(*node.operands)

    def is_input(other: Node) -> bool:
        # Stored tensors are never weakly typed, so a weakly typed node is recomputed.
        return not _is_computed(other) or (_get_storage(other) is not None and not other.type.weak)

    graph = RecordedGraph.from_outputs([], [node], is_input)
    if any(isinstance(x.primitive, Argument) for x in graph.inputs):
        raise TracedValueError(
            "traced_value",
            f"this {node.dtype}{list(node.shape)} tensor has no value: it depends on an input of "
            "a function that is traced by jit, by vmap, or in graph mode. Return it from the "
            "function to read it, or assign it to a Parameter to keep it for the next call. "
            "To branch on it, use eager mode, outside jit and vmap",
        )
    operands = [evaluate_operand(x) for x in graph.inputs]
    (storage,) = run_graph(encode_json(graph.to_json()), operands, Mode.EAGER)
    if isinstance(node.primitive, Output):
        node.primitive.storage = storage
    return storage


def _is_computed(node: Node) -> bool:
    """Return whether `node` has operands, or is the output of an op without any, like `zeros`."""
    return bool(node.operands) or isinstance(node.primitive, Output)


def _get_storage(node: Node) -> TensorStorage | None:
    return node.primitive.storage if isinstance(node.primitive, Concrete | Output) else None

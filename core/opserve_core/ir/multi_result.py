"""Primitives with several results, and the `Result` projection that selects one of them.

Calling such a primitive creates a `TupleNode`. It is not a tensor: only `Result` may take it as an
operand, so every other primitive and every function result still refers to exactly one tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opserve_core.dtypes import DType
from opserve_core.ir.budget import current_budget
from opserve_core.ir.node import Node, Primitive
from opserve_core.ir.types import TensorType

# The `type` of a `TupleNode`. It is neither empty nor floating, so that a pass over all nodes does
# not replace the tuple with a constant or give it a tangent.
_TUPLE_TYPE = TensorType(DType.BOOL, ())


class MultiResultPrimitive(Primitive):
    """A primitive that computes several tensors together.

    The rules below replace the single-result rules for types, derivatives and decomposition.
    `batch` is unchanged, and gives every result a batch axis. None represents a zero derivative.
    """

    def __call__(self, *operands: Node) -> "TupleNode":
        result_types = self.infer_result_types(*operands)
        node = TupleNode(self, operands, _TUPLE_TYPE, result_types=result_types)
        if budget := current_budget.get():
            budget.add_node(node, sum(len(x.shape) for x in result_types), len(operands))
        return node

    def infer_result_types(self, *operands: Node) -> tuple[TensorType, ...]:
        """Return the type of each result for `operands`."""
        raise NotImplementedError

    def jvp_results(
        self, node: "TupleNode", tangents: Sequence[Node | None]
    ) -> Sequence[Node | None]:
        """Return the tangent of each result of `node`, from the `tangents` of its operands."""
        raise NotImplementedError

    def transpose_results(
        self, node: "TupleNode", is_linear: Sequence[bool], cotangents: Sequence[Node | None]
    ) -> Sequence[Node | None]:
        """Return the cotangent of each operand of `node`, from the `cotangents` of its results.

        `is_linear` marks the operands that need one.
        """
        raise NotImplementedError

    def decompose_result(self, node: "TupleNode", index: int) -> Node | None:
        """Return result `index` of `node` in simpler primitives, or None to keep `node`.

        Common-subexpression elimination merges what the decompositions of two results share.
        """
        return None


@dataclass(frozen=True, eq=False, repr=False)
class TupleNode(Node):
    """The application of a multi-result primitive, whose results have `result_types`."""

    primitive: MultiResultPrimitive
    result_types: tuple[TensorType, ...] = field(kw_only=True)

    def unpack_results(self) -> tuple[Node, ...]:
        """Return a `Result` node for each result."""
        return tuple(Result(index)(self) for index in range(len(self.result_types)))

    def __repr__(self) -> str:
        return f"<{self.primitive} with {len(self.result_types)} results>"


@dataclass(frozen=True)
class Result(Primitive):
    """The result at `index` of its operand, a `TupleNode`."""

    index: int

    def infer_type(self, *operands: Node) -> TensorType:
        return _as_tuple_node(*operands).result_types[self.index]

    def accepts_operands(self, *operands: Node) -> bool:
        match operands:
            case [TupleNode(result_types=result_types)]:
                return 0 <= self.index < len(result_types)
        return False

    def batch(self, size: int) -> Primitive:
        return self

    def decompose(self, node: Node) -> Node:
        source = _as_tuple_node(*node.operands)
        return source.primitive.decompose_result(source, self.index) or node


def get_producer(node: Node) -> Node:
    """Return the node that computes `node`: the tuple of a `Result`, and otherwise `node`."""
    return node.operands[0] if isinstance(node.primitive, Result) else node


def _as_tuple_node(node: Node) -> TupleNode:
    assert isinstance(node, TupleNode)
    return node

"""Checks the invariants of a function's graph. A violation is a bug in a rule or in a pass."""

from opserve_core.ir.function import Function
from opserve_core.ir.multi_result import Result, TupleNode
from opserve_core.ir.node import Input, Node
from opserve_core.ir.traversal import topological_sort


class GraphVerificationError(Exception):
    """A function violates an invariant of the graph IR."""


def verify_function(function: Function) -> None:
    """Raise `GraphVerificationError` unless `function` is closed, well typed and well formed."""
    for parameter in function.parameters:
        if not isinstance(parameter.primitive, Input):
            raise GraphVerificationError(f"parameter {parameter} is not an Input node")
    if len(set(function.parameters)) != len(function.parameters):
        raise GraphVerificationError("the parameters are not distinct")
    if free_inputs := function.find_free_inputs():
        raise GraphVerificationError(f"{free_inputs[0]} is not a parameter of the function")
    for result in function.results:
        if isinstance(result, TupleNode):
            raise GraphVerificationError(f"result {result} is a tuple, not a tensor")
    for node in topological_sort(function.results):
        _verify_operands(node)
        _verify_type(node)


def _verify_operands(node: Node) -> None:
    for operand in node.operands:
        if operand.sequence_number >= node.sequence_number:
            raise GraphVerificationError(f"{node} precedes its operand {operand}")
        if isinstance(operand, TupleNode) and not isinstance(node.primitive, Result):
            raise GraphVerificationError(f"{node} uses the tuple {operand} without a Result")
    if not node.primitive.accepts_operands(*node.operands):
        raise GraphVerificationError(f"{node} does not accept the operands {list(node.operands)}")


def _verify_type(node: Node) -> None:
    if isinstance(node, TupleNode):
        declared, inferred = node.result_types, node.primitive.infer_result_types(*node.operands)
    else:
        declared, inferred = (node.type,), (node.primitive.infer_type(*node.operands),)
    if declared != inferred:
        raise GraphVerificationError(
            f"{node} does not have its inferred type {', '.join(map(str, inferred))}"
        )

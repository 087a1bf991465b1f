"""The text form of a function, for debugging and tests.

function(%0: float32[4])
  %1: (float32[4], int64[4]) = CumulativeExtremum(axis=0, extremum=max) %0
  %2: float32[4] = Result(index=0) %1
  %3: float32[4] = subtract %2, %0
  return %3
"""

from collections.abc import Iterable

from opserve_core.ir.function import Function
from opserve_core.ir.multi_result import TupleNode
from opserve_core.ir.node import Node
from opserve_core.ir.traversal import topological_sort


def format_function(function: Function) -> str:
    """Return `function` as text, with one line for each node in topological order."""
    parameters = set(function.parameters)
    body = [node for node in topological_sort(function.results) if node not in parameters]
    names = {node: f"%{index}" for index, node in enumerate([*function.parameters, *body])}

    def format_declaration(node: Node) -> str:
        if isinstance(node, TupleNode):
            return f"{names[node]}: ({', '.join(map(str, node.result_types))})"
        return f"{names[node]}: {node.type}"

    def format_statement(prefix: str, operands: Iterable[Node]) -> str:
        return f"  {prefix} {', '.join(names[operand] for operand in operands)}".rstrip()

    lines = [f"function({', '.join(map(format_declaration, function.parameters))})"]
    lines += (
        format_statement(f"{format_declaration(node)} = {node.primitive}", node.operands)
        for node in body
    )
    lines.append(format_statement("return", function.results))
    return "\n".join(lines)

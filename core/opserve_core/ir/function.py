"""Functions: closed subgraphs with explicit parameters and results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opserve_core.ir.multi_result import get_producer
from opserve_core.ir.node import Input, Node, allocate_sequence_number, make_placeholder
from opserve_core.ir.traversal import substitute_nodes, topological_sort
from opserve_core.ir.types import TensorType

# A Python callable that builds output nodes from input nodes.
type GraphBuilder = Callable[[Sequence[Node]], Sequence[Node]]


@dataclass(frozen=True, eq=False)
class Function:
    """The graph that computes `results` from `parameters`, which are distinct `Input` nodes.

    It must be closed: `results` may depend on no other `Input`.
    """

    parameters: Sequence[Node]
    results: Sequence[Node]

    def find_free_inputs(self) -> list[Node]:
        """Return the `Input` nodes that `results` depend on and that are not parameters."""
        parameters = set(self.parameters)
        nodes = topological_sort(self.results)
        return [x for x in nodes if isinstance(x.primitive, Input) and x not in parameters]

    def inline(self, operands: Sequence[Node]) -> list[Node]:
        """Return `results` rebuilt on `operands`, which must have the types of `parameters`.

        The bound method is a `GraphBuilder`.
        """
        expected, actual = [x.type for x in self.parameters], [x.type for x in operands]
        if actual != expected:
            raise TypeError(
                f"expected operands of types ({', '.join(map(str, expected))}), "
                f"but got ({', '.join(map(str, actual))})"
            )
        return substitute_nodes(self.results, dict(zip(self.parameters, operands, strict=True)))


def trace_function(
    builder: GraphBuilder, parameter_types: Sequence[TensorType]
) -> tuple[Function, list[Node]]:
    """Call `builder` on new parameters of `parameter_types`, and close the graph that it builds.

    Return the function and its captures: the nodes that existed before the call and that the graph
    uses. Each capture becomes a parameter, after the declared ones. Constants are not captured.
    """
    first_sequence_number = allocate_sequence_number()
    parameters = [make_placeholder(parameter_type) for parameter_type in parameter_types]
    results = builder(parameters)

    def is_capture(node: Node) -> bool:
        # A tuple cannot be a parameter, so each `Result` of an outer tuple is captured instead.
        is_outer = get_producer(node).sequence_number < first_sequence_number
        return is_outer and (bool(node.operands) or isinstance(node.primitive, Input))

    captures = list(filter(is_capture, topological_sort(results, is_leaf=is_capture)))
    capture_parameters = {node: make_placeholder(node.type) for node in captures}
    closed_results = substitute_nodes(results, capture_parameters)
    return Function([*parameters, *capture_parameters.values()], closed_results), captures

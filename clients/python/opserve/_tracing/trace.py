"""Traces, which record a function's ops, its accesses to variables, and its guards."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from opserve._client.ref import Ref
from opserve._context import get_context
from opserve._tracing.differentiation import check_not_differentiated
from opserve._tracing.graph import (
    Argument,
    Concrete,
    Invocation,
    RecordedGraph,
    evaluate_operand,
)
from opserve._tracing.storage import TensorStorage, run_graph, run_op
from opserve._tracing.variable import Variable, lock_variables, merge_variable_versions
from opserve_core.dtypes import Array
from opserve_core.ir.node import Node
from opserve_core.ir.traversal import topological_sort
from opserve_core.ops import OPS
from opserve_core.primitives.constants import WeakScalar
from opserve_core.protocol.json_encoder import encode_json
from opserve_core.protocol.options import Mode

_active_trace: ContextVar["Trace | None"] = ContextVar("trace", default=None)


def get_active_trace() -> "Trace | None":
    """Return the innermost trace of the current thread or task, if any."""
    return _active_trace.get()


def iter_active_traces() -> Iterator["Trace"]:
    """Yield the traces of the current thread or task, from the innermost to the outermost."""
    trace = get_active_trace()
    while trace:
        yield trace
        trace = trace.parent


def is_traced(node: Node) -> bool:
    """Return whether `node` depends on an argument of a function that is being traced."""
    return get_active_trace() is not None and any(
        isinstance(ancestor.primitive, Argument) for ancestor in topological_sort([node])
    )


def read_variable(variable: Variable) -> Node:
    """Return the current value of `variable`, as the active trace sees it."""
    return _read_variable(variable, get_active_trace())


def write_variable(variable: Variable, node: Node) -> None:
    """Assign `node` to `variable`. Inside a trace, the assignment is only recorded."""
    if trace := get_active_trace():
        trace.variable_writes[variable] = node
    else:
        variable.store(node)


def lock_for_update(variables: Sequence[Variable]) -> contextlib.AbstractContextManager[None]:
    """Return a context in which no other thread writes `variables`. A trace needs no lock."""
    if not variables or get_active_trace():
        return contextlib.nullcontext()
    return lock_variables(variables)


def _read_variable(variable: Variable, trace: "Trace | None") -> Node:
    """Return the value of `variable` in `trace`, adding it as an input on the first read."""
    if trace is None:
        return variable.node
    if variable in trace.variable_writes:
        return trace.variable_writes[variable]
    if variable not in trace.variable_reads:
        trace.variable_reads[variable] = trace.create_tracer(_read_variable(variable, trace.parent))
    return trace.variable_reads[variable]


@dataclass(eq=False)
class Trace:
    """Records one call of a function.

    With `allows_concretization`, Python may read the values of traced tensors, which are computed
    on demand. Nodes numbered below `first_sequence_number` were created before this trace.
    """

    allows_concretization: bool
    parent: "Trace | None" = field(default_factory=get_active_trace)
    first_sequence_number: int = field(default_factory=lambda: WeakScalar(0)().sequence_number)
    arguments: list[Node] = field(default_factory=list)
    variable_reads: dict[Variable, Node] = field(default_factory=dict)
    variable_writes: dict[Variable, Node] = field(default_factory=dict)
    constants: dict[object, Node] = field(default_factory=dict)
    # Each returns whether a tensor that the function captured still has the same node.
    tensor_guards: dict[object, Callable[[], bool]] = field(default_factory=dict)
    # The snapshot of each named tensor that the function read.
    named_tensors: dict[str, Node] = field(default_factory=dict)

    @contextlib.contextmanager
    def activate(self) -> Iterator["Trace"]:
        """Record ops in this trace for the duration of the `with` block."""
        token = _active_trace.set(self)
        try:
            yield self
        finally:
            _active_trace.reset(token)

    def create_tracer(self, value: Node) -> Node:
        """Return a node that represents `value` inside this trace."""
        argument = Argument(value.type)
        return argument(value) if self.allows_concretization else argument()

    def add_argument(self, value: Node) -> Node:
        """Return a tracer for `value`, and append it to `arguments`."""
        self.arguments.append(self.create_tracer(value))
        return self.arguments[-1]

    def finish(self, outputs: Sequence[Node]) -> "TracedFunction":
        """Return the function that computes `outputs` and the recorded variable assignments."""

        def is_input(node: Node) -> bool:
            if isinstance(node.primitive, WeakScalar):
                return False
            is_external = node.sequence_number < self.first_sequence_number
            return is_external or isinstance(node.primitive, Concrete | Argument)

        tracers = [*self.arguments, *self.variable_reads.values()]
        graph_outputs = [*outputs, *self.variable_writes.values()]
        graph = RecordedGraph.from_outputs(tracers, graph_outputs, is_input)
        captured = graph.inputs[len(tracers) :]
        return TracedFunction(graph, [*self.variable_reads], captured, [*self.variable_writes])


@dataclass(frozen=True)
class TracedFunction:
    """A function as a graph.

    The graph's inputs are the arguments, then `read_variables`, then the `captured` tensors. Its
    outputs are the function's results, then the new values of `written_variables`.
    """

    graph: RecordedGraph
    read_variables: Sequence[Variable]
    captured: Sequence[Node]
    written_variables: Sequence[Variable]

    @cached_property
    def _graph_json(self) -> bytes:
        return encode_json(self.graph.to_json())

    def replace_captured(self, captured: Sequence[Node]) -> "TracedFunction":
        """Return this function with other `captured` tensors of the same types."""
        function = replace(self, captured=captured)
        vars(function)["_graph_json"] = self._graph_json
        return function

    def collect_operands(self, arguments: Sequence[Node]) -> list[Node]:
        """Return a value for each input of the graph, starting with `arguments`."""
        return [*arguments, *map(read_variable, self.read_variables), *self.captured]

    def commit_outputs(self, outputs: Sequence[Node]) -> list[Node]:
        """Assign the trailing `outputs` to `written_variables`, and return the others."""
        result_count = len(outputs) - len(self.written_variables)
        for variable, node in zip(self.written_variables, outputs[result_count:], strict=True):
            write_variable(variable, node)
        return list(outputs[:result_count])

    def call(self, arguments: Sequence[Node]) -> list[Node]:
        """Run the graph on `arguments` in one request, or inline it into the active trace."""
        with lock_for_update(self.written_variables):
            operands = self.collect_operands(arguments)
            if get_active_trace() or not self.graph.outputs:
                return self.commit_outputs(self.graph.replay(operands))
            outputs = run_graph(self._graph_json, [*map(evaluate_operand, operands)], Mode.GRAPH)
            return self.commit_outputs(create_output_nodes(outputs, operands))


def create_output_nodes(outputs: Sequence[TensorStorage], operands: Sequence[Node]) -> list[Node]:
    """Return a node for each of `outputs`, which the service computed from `operands`."""
    for operand in operands:
        check_not_differentiated(operand, "another thread")
    variable_versions = merge_variable_versions(operands)
    return [Concrete(storage, variable_versions)() for storage in outputs]


def run_or_record(invocation: Invocation, operands: Sequence[Node]) -> list[Node]:
    """Record `invocation` on `operands` if a trace is active, or else run it."""
    if get_active_trace():
        return invocation.record(operands)
    inputs = [evaluate_operand(x) for x in operands]
    if invocation.op in OPS:
        outputs = run_op(invocation.op, inputs, invocation.attrs)
    else:  # A transform has no route of its own, so it is sent as a graph of one node.
        trace = Trace(allows_concretization=False)
        graph = trace.finish(invocation.record([trace.add_argument(x) for x in operands])).graph
        outputs = run_graph(encode_json(graph.to_json()), inputs, get_context().mode)
    return create_output_nodes(outputs, operands)


def read_ref(ref: Ref) -> Node:
    """Return a snapshot of `ref`. If its name can be rebound, the active traces record it."""
    trace = get_active_trace()
    if trace is None or ref.on_release:
        return Concrete(TensorStorage.from_ref(ref))()
    *_, outermost = traces = list(iter_active_traces())
    node = outermost.named_tensors.get(ref.name) or Concrete(TensorStorage.from_ref(ref))()
    for trace in traces:
        trace.named_tensors[ref.name] = node
    return node


def create_constant(array: Array) -> Node:
    """Return a node for `array`. A trace copies it, since it may change before the graph runs."""
    trace = get_active_trace()
    if trace is None:
        return Concrete(TensorStorage.from_array(array, send_inline=True))()
    data = array.tobytes()
    key = array.dtype, array.shape, data
    if key not in trace.constants:
        copy = np.frombuffer(data, array.dtype).reshape(array.shape)
        trace.constants[key] = Concrete(TensorStorage.from_array(copy, send_inline=True))()
    return trace.constants[key]

"""vmap: applies a function to every slice of its inputs at once, with a leading batch axis."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opserve_core.errors import RequestError, error_context
from opserve_core.ir.function import Function, GraphBuilder
from opserve_core.ir.node import Node, make_placeholder
from opserve_core.ir.traversal import topological_sort
from opserve_core.ir.types import TensorType
from opserve_core.primitives.broadcast import broadcast_to, move_axis
from opserve_core.primitives.promotion import as_tensor
from opserve_core.primitives.validation import normalize_axis


class VmapRecord(NamedTuple):
    """Describes a finished vmap.

    `inputs` and `outputs` are paired with their batch axes. `example_outputs` are the outputs of
    the mapped function for one unbatched example.
    """

    inputs: Sequence[tuple[Node, int | None]]
    outputs: Sequence[tuple[Node, int]]
    example_outputs: Sequence[Node]


# Called when each vmap finishes, so the outermost vmap is reported last.
type VmapObserver = Callable[[VmapRecord], None]


def vmap(
    function: GraphBuilder,
    inputs: Sequence[Node],
    input_names: Sequence[str],
    in_axes: Sequence[int | None],
    out_axes: int | Sequence[int],
    observer: VmapObserver | None = None,
) -> list[Node]:
    """Map `function` over the `in_axes` of `inputs`, and stack its outputs along `out_axes`.

    An input whose axis is None is not mapped. `input_names` appear in error messages.
    `observer` receives the record of this vmap.
    """
    batched_nodes: dict[Node, Node] = {}
    names_by_size: dict[int, str] = {}
    examples = list(inputs)
    for index, (x, name, axis) in enumerate(zip(inputs, input_names, in_axes, strict=True)):
        if axis is not None:
            with error_context(f"vmap: in_axes of {name}"):
                batch = move_axis(x, normalize_axis(axis, x.ndim), 0)
            examples[index] = make_placeholder(TensorType(x.dtype, batch.shape[1:]))
            batched_nodes[examples[index]] = batch
            names_by_size.setdefault(batch.shape[0], name)
    if not names_by_size:
        raise RequestError("invalid_vmap", "vmap: in_axes must map at least one input")
    if len(names_by_size) > 1:
        sizes = " and ".join(f"{size} in {name}" for size, name in names_by_size.items())
        raise RequestError("shape_mismatch", f"vmap: the mapped axes differ in length: {sizes}")

    example_outputs = function(examples)
    outputs = _batch_graph(example_outputs, batched_nodes, *names_by_size)
    if isinstance(out_axes, int):
        out_axes = [out_axes] * len(outputs)
    if len(out_axes) != len(outputs):
        raise RequestError(
            "invalid_vmap", f"vmap: out_axes has {len(out_axes)} axes for {len(outputs)} outputs"
        )
    with error_context("vmap: out_axes"):
        axes = [normalize_axis(axis, y.ndim) for y, axis in zip(outputs, out_axes, strict=True)]
    results = [move_axis(y, 0, axis) for y, axis in zip(outputs, axes, strict=True)]
    if observer:
        input_axes = [(x, axis and axis % x.ndim) for x, axis in zip(inputs, in_axes, strict=True)]
        observer(VmapRecord(input_axes, list(zip(results, axes, strict=True)), example_outputs))
    return results


def vmap_function(function: Function, is_batched: Sequence[bool], size: int) -> Function:
    """Return `function` with a leading batch axis of length `size` on every result.

    `is_batched` marks the parameters that have that axis too.
    """
    parameters = list(function.parameters)
    batched_nodes: dict[Node, Node] = {}
    for index, (x, has_batch_axis) in enumerate(zip(function.parameters, is_batched, strict=True)):
        if has_batch_axis:
            batched_type = TensorType(x.dtype, (size, *x.shape))
            parameters[index] = batched_nodes[x] = make_placeholder(batched_type)
    return Function(parameters, _batch_graph(function.results, batched_nodes, size))


def _batch_graph(outputs: Sequence[Node], batched_nodes: dict[Node, Node], size: int) -> list[Node]:
    """Return `outputs` with a leading batch axis of length `size`.

    `batched_nodes` maps each example input to its batch, and gains every node that depends on one.
    Any other node is computed once and broadcast.
    """

    def get_batched(node: Node) -> Node:
        return batched_nodes.get(node) or broadcast_to(as_tensor(node), (size, *node.shape))

    for node in topological_sort(outputs, created_after=batched_nodes):
        if any(operand in batched_nodes for operand in node.operands):
            batched_nodes[node] = node.primitive.batch(size)(*map(get_batched, node.operands))
    return [get_batched(node) for node in outputs]

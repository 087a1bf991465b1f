"""`vmap`. The client traces one example, and the service batches the graph."""

import functools
from typing import Any

from opserve import _pytree
from opserve._tracing.trace import Trace
from opserve._transforms.subgraph import (
    Function,
    OutputTree,
    call_with_tensors,
    invoke_transform,
    wrap_outputs,
)
from opserve.tensor import Tensor, is_array, to_node
from opserve_core.errors import RequestError, error_context, format_value
from opserve_core.ir.node import Node, make_placeholder
from opserve_core.ir.types import TensorType
from opserve_core.primitives.validation import normalize_axis


def vmap(function: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """Return a function that maps `function` over a batch axis of its arguments, in one request.

    `in_axes` is an axis, None for an unmapped argument, or a tree of those that is a prefix of the
    arguments' structure. `out_axes` likewise gives the position of the batch axis in the outputs.
    Keyword arguments and Python numbers are not mapped.
    """

    @functools.wraps(function, updated=())
    def batched_function(*args: Any, **kwargs: Any) -> Any:
        leaves, treedef = _pytree.flatten(args)
        input_axes = _pytree.flatten_up_to(treedef, in_axes, "vmap: in_axes", broadcast_leaves=True)
        batches = {
            i: to_node(leaf)
            for i, leaf in enumerate(leaves)
            if is_array(leaf) and input_axes[i] is not None
        }
        if not batches:
            raise RequestError(
                "invalid_vmap",
                "vmap: in_axes must map at least one tensor or array among the positional "
                "arguments; convert a list of numbers with opserve.asarray",
            )
        with Trace(allows_concretization=False).activate() as trace:
            for i, batch in batches.items():
                leaves[i] = Tensor(trace.add_argument(_create_example(batch, input_axes[i])))
            return_value = call_with_tensors(function, _pytree.replace_leaves(args, leaves), kwargs)
            output_tree, outputs = OutputTree.flatten(wrap_outputs(return_value))
        traced = trace.finish(outputs)
        if traced.written_variables:
            raise RequestError("invalid_vmap", "vmap: a Parameter cannot be assigned under vmap")
        output_axes = _pytree.flatten_up_to(
            output_tree.treedef, out_axes, "vmap: out_axes", broadcast_leaves=True
        )
        unmapped_axes = [None] * (len(traced.read_variables) + len(traced.captured))
        attrs = {
            "in_axes": (*(input_axes[i] for i in batches), *unmapped_axes),
            "out_axes": tuple(
                _validate_axis(axis)
                for axis, leaf in zip(output_axes, output_tree.leaves, strict=True)
                if leaf is Tensor
            ),
        }
        nodes = invoke_transform("vmap", traced, list(batches.values()), [], **attrs)
        return output_tree.unflatten(nodes)

    return batched_function


def _validate_axis(axis: Any) -> int:
    if not isinstance(axis, int) or isinstance(axis, bool):
        raise RequestError("invalid_vmap", f"{format_value(axis)} is not an axis for vmap")
    return axis


def _create_example(batch: Node, axis: Any) -> Node:
    """Return a placeholder for one slice of `batch` along `axis`."""
    with error_context("vmap: in_axes"):
        axis = normalize_axis(_validate_axis(axis), batch.ndim)
    return make_placeholder(TensorType(batch.dtype, batch.shape[:axis] + batch.shape[axis + 1 :]))

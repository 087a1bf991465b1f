"""`grad`, `value_and_grad` and `jvp`. The client traces, and the service differentiates."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from opserve import _pytree
from opserve._context import get_context
from opserve._tracing.differentiation import mark_differentiated
from opserve._tracing.trace import Trace, lock_for_update
from opserve._transforms.subgraph import (
    Function,
    OutputTree,
    call_with_tensors,
    invoke_transform,
    wrap_outputs,
)
from opserve.parameter import Parameter
from opserve.tensor import Tensor, is_array, is_python_scalar, to_node
from opserve_core.errors import RequestError, format_value
from opserve_core.ir.node import Node
from opserve_core.protocol.options import Mode


def grad(
    function: Function,
    argnums: int | Sequence[int] | None = 0,
    weights: Any = None,
    has_aux: bool = False,
) -> Function:
    """Return a function that computes the gradients of `function`, which may be a Cell.

    They are with respect to the arguments at `argnums`, the Parameters in `weights`, or a pair of
    both, and have the same structure. The outputs may have any shape: their cotangent is the
    keyword `sens`, or else ones. With `has_aux`, `function` returns `(outputs, aux)`, and the new
    function returns `(gradients, aux)`.
    """
    return _make_gradient_function(function, argnums, weights, has_aux, return_outputs=False)


def value_and_grad(
    function: Function,
    argnums: int | Sequence[int] | None = 0,
    weights: Any = None,
    has_aux: bool = False,
) -> Function:
    """Like `grad`, but the new function returns `(return value of function, gradients)`."""
    return _make_gradient_function(function, argnums, weights, has_aux, return_outputs=True)


def _make_gradient_function(
    function: Function,
    argnums: int | Sequence[int] | None,
    weights: Any,
    has_aux: bool,
    *,
    return_outputs: bool,
) -> Function:
    """Implement `value_and_grad` if `return_outputs` is set, or else `grad`."""
    parameters, weights_treedef = _flatten_weights(weights)
    if argnums is None and not parameters:
        raise RequestError("invalid_wrt", "grad: argnums is None, and weights has no Parameter")

    @functools.wraps(function, updated=())
    def compute_gradients(*args: Any, sens: Any = None, **kwargs: Any) -> Any:
        arg_indices = _normalize_argnums(argnums, len(args))
        wrt_args = [args[i] for i in arg_indices]
        wrt_leaves, args_treedef = _pytree.flatten(wrt_args)
        primals = [_to_differentiable_node(leaf, "an argument") for leaf in wrt_leaves]
        with _create_derivative_trace().activate() as trace:
            tracers = [Tensor(trace.add_argument(primal)) for primal in primals]
            traced_args = list(args)
            for i, arg in zip(arg_indices, _pytree.replace_leaves(wrt_args, tracers), strict=True):
                traced_args[i] = arg
            weight_nodes = [
                _to_differentiable_node(weight, f"weight {weight.name or ''!r}")
                for weight in parameters
            ]
            with mark_differentiated([*trace.arguments, *weight_nodes]):
                result = call_with_tensors(function, traced_args, kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) >= 2):
                raise RequestError("invalid_request", "grad: has_aux needs a pair (outputs, aux)")
            objective = wrap_outputs(result[0] if has_aux else result)
            output_tree, outputs = OutputTree.flatten(
                (objective, *result[1:]) if has_aux else objective
            )
        traced = trace.finish(outputs)

        input_indices = {node: i for i, node in enumerate(traced.graph.inputs)}
        requested_indices = [input_indices[node] for node in (*trace.arguments, *weight_nodes)]
        wrt = list(dict.fromkeys(requested_indices))  # `weights` may repeat a Parameter.
        objective_count = sum(map(is_array, _pytree.flatten(objective)[0]))
        aux_count = len(traced.graph.outputs) - objective_count  # Includes assigned Parameters.
        kind = "value_and_grad" if return_outputs or aux_count else "grad"
        cotangents = (
            [] if sens is None else _flatten_cotangents(sens, objective, outputs[:objective_count])
        )
        with lock_for_update(traced.written_variables):
            nodes = invoke_transform(kind, traced, primals, cotangents, wrt=wrt, aux=aux_count)
            values = traced.commit_outputs(nodes[: -len(wrt)])

        gradient_by_index = dict(zip(wrt, map(Tensor, nodes[-len(wrt) :]), strict=True))
        gradient_leaves = (gradient_by_index[index] for index in requested_indices)
        arg_gradients = tuple(_pytree.unflatten(args_treedef, gradient_leaves))
        groups = []
        if argnums is not None:
            groups.append(arg_gradients[0] if isinstance(argnums, int) else arg_gradients)
        if weights is not None:
            groups.append(_pytree.unflatten(weights_treedef, gradient_leaves))
        gradients = groups[0] if len(groups) == 1 else tuple(groups)
        if kind == "grad":
            return gradients
        value = output_tree.unflatten(values)
        if return_outputs:
            return value, gradients
        return (gradients, *value[1:]) if has_aux else gradients

    return compute_gradients


def jvp(function: Function, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Return the outputs of `function(*primals)` and their tangents.

    `tangents` has the structure of `primals`. The tangent of a leaf that is not floating-point is
    None, both there and in the result.
    """
    if not isinstance(primals, tuple | list):
        primals, tangents = (primals,), (tangents,)
    leaves, treedef = _pytree.flatten(primals)
    tangent_leaves = _pytree.flatten_up_to(treedef, tangents, "jvp: tangents")
    primal_nodes = {
        i: to_node(leaf) for i, leaf in enumerate(leaves) if tangent_leaves[i] is not None
    }
    with _create_derivative_trace().activate() as trace:
        for i, node in primal_nodes.items():
            leaves[i] = Tensor(trace.add_argument(node))
        with mark_differentiated(trace.arguments):
            result = call_with_tensors(function, _pytree.replace_leaves(primals, leaves), {})
        output_tree, outputs = OutputTree.flatten(wrap_outputs(result))
    traced = trace.finish(outputs)
    output_count = len(traced.graph.outputs)
    with lock_for_update(traced.written_variables):
        nodes = invoke_transform(
            "jvp",
            traced,
            list(primal_nodes.values()),
            [to_node(tangent_leaves[i]) for i in primal_nodes],
            wrt=list(range(len(primal_nodes))),
            aux=len(traced.written_variables),
        )
        values = traced.commit_outputs(nodes[:output_count])

    value = output_tree.unflatten(values)
    output_tangents = map(Tensor, nodes[output_count:])
    return value, _pytree.map_leaves(
        lambda leaf: next(output_tangents) if _is_floating_tensor(leaf) else None, value
    )


def _create_derivative_trace() -> Trace:
    return Trace(allows_concretization=get_context().mode is Mode.EAGER)


def _flatten_weights(weights: Any) -> tuple[list[Parameter], _pytree.TreeDef | None]:
    """Flatten `weights`, which is None, or a tree or iterable of Parameters."""
    if isinstance(weights, Iterable) and not isinstance(weights, dict | list | tuple | Tensor):
        weights = list(weights)
    parameters, treedef = _pytree.flatten(() if weights is None else weights)
    if invalid_leaves := [leaf for leaf in parameters if not isinstance(leaf, Parameter)]:
        raise RequestError(
            "invalid_wrt",
            "grad: weights must be Parameters, such as those of cell.parameters(), "
            f"not {type(invalid_leaves[0]).__name__}",
        )
    return parameters, treedef


def _normalize_argnums(argnums: int | Sequence[int] | None, arg_count: int) -> list[int]:
    """Return `argnums` as distinct, non-negative indices below `arg_count`."""
    requested = [] if argnums is None else [argnums] if isinstance(argnums, int) else list(argnums)
    indices = [index % arg_count for index in requested if -arg_count <= index < arg_count]
    if len(set(indices)) != len(requested):
        raise RequestError(
            "invalid_wrt",
            f"grad: argnums {format_value(argnums)} must name distinct positional arguments, of "
            f"which there are {arg_count}; pass argnums=None for the weights alone",
        )
    return indices


def _to_differentiable_node(leaf: Any, description: str) -> Node:
    """Return the node of the floating-point `leaf`, which errors refer to as `description`."""
    node = to_node(leaf) if is_array(leaf) or is_python_scalar(leaf) else None
    if node is None or not node.dtype.is_float:
        type_name = node.dtype if node else type(leaf).__name__
        message = f"grad: {description} is {type_name}, and must be floating"
        raise RequestError("not_differentiable", message)
    return node


def _is_floating_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf._type.dtype.is_float


def _flatten_cotangents(sens: Any, objective: Any, outputs: Sequence[Node]) -> list[Node]:
    """Return a cotangent for each floating-point node in `outputs`, the tensors of `objective`.

    `sens` either has the structure of `objective`, or lists only those cotangents.
    """
    leaves, treedef = _pytree.flatten(objective)
    float_count = sum(output.dtype.is_float for output in outputs)
    is_sequence = isinstance(sens, tuple | list)
    if float_count == 1 and (treedef is None or _pytree.flatten(sens)[1] is None):
        is_wrapped = is_sequence and len(sens) == 1 and is_array(sens[0])
        return [to_node(sens[0] if is_wrapped else sens)]
    is_flat = is_sequence and all(is_array(x) or is_python_scalar(x) for x in sens)
    if is_flat and len(sens) == float_count:
        return [to_node(cotangent) for cotangent in sens]
    cotangents = _pytree.flatten_up_to(treedef, sens, "grad: sens")
    return [
        to_node(cotangent)
        for cotangent, leaf in zip(cotangents, leaves, strict=True)
        if _is_floating_tensor(leaf)
    ]

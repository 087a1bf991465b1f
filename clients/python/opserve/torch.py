"""Runs ops on PyTorch tensors, with autograd support. The service computes `backward()` too."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opserve._arrays import to_numpy_array, to_torch
from opserve._client.base import unpack_variadic_inputs
from opserve._client.clients import Client
from opserve._client.default import get_current_client
from opserve._client.encoding import encode_graph
from opserve._client.ref import Ref
from opserve._context import get_context
from opserve.tensor import is_array
from opserve_core.errors import RequestError
from opserve_core.ops import OPS
from opserve_core.protocol.json_values import to_json_value

_Target = str | Mapping[str, Any]


def run(op: _Target, /, *inputs: Any, **attrs: Any) -> Any:
    """Run `op`, which is an op, a graph or a stored graph. Return its output, or a tuple of them.

    The outputs are on the PyTorch device of the first tensor in `inputs`, and have derivatives of
    any order. The client, and the service's mode and device, are those of the tensor API.
    """
    context = get_context()
    client = get_current_client().options(mode=context.mode, device=context.device, keep=False)
    inputs = tuple(map(_prepare_input, unpack_variadic_inputs(op, inputs)))
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs):
        op, inputs = _snapshot_call(client, op, inputs)
    attrs = {name: _encode_attr(name, value) for name, value in attrs.items()}
    outputs = _RemoteFunction.apply(_RemoteCall(client, op, attrs), *inputs)
    return outputs[0] if len(outputs) == 1 else outputs


def _snapshot_call(
    client: Client, target: _Target, inputs: Sequence[Any]
) -> tuple[_Target, tuple[Any, ...]]:
    """Return a `target` and `inputs` that nothing can replace or delete before `backward` runs.

    The service shares a ref's memory with its snapshot, so no data is transferred for one.
    """
    keep_ref = functools.cache(lambda name: client.keep_tensor(Ref(name)))

    def snapshot_value(value: Any) -> Any:
        if isinstance(value, Ref):
            return keep_ref(value.name)
        if isinstance(value, dict):
            if value.keys() == {"ref"} and isinstance(value["ref"], str):
                return keep_ref(value["ref"])
            return {key: snapshot_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(snapshot_value, value)]
        # PyTorch detects writes to its own tensors, and `_prepare_input` has copied NumPy arrays.
        if is_array(value) and not isinstance(value, torch.Tensor | np.ndarray):
            return to_numpy_array(value).copy()
        return value

    if isinstance(target, str) and target not in OPS and {"name": target} in client.graphs():
        target = client.get_graph(target)
    return snapshot_value(encode_graph(target)), tuple(map(snapshot_value, inputs))


def _prepare_input(value: Any) -> Any:
    """Stack a list of tensors in PyTorch, so that it is differentiable, and copy a NumPy array."""
    if isinstance(value, list | tuple) and _contains_tensors(value):
        return torch.stack([torch.as_tensor(_prepare_input(item)) for item in value])
    return value.copy() if isinstance(value, np.ndarray) else value


def _contains_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_contains_tensors, value))
    return bool(torch.is_tensor(value))


def _encode_attr(name: str, value: Any) -> Any:
    if torch.is_tensor(value):
        message = f"attr {name!r} is a tensor; inputs are positional, and attrs are Python values"
        raise RequestError("invalid_attr", message)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return to_json_value(value)  # A copy, since a list may change before `backward` runs.


@dataclass(frozen=True)
class _RemoteCall:
    """An op or graph to run. It stores `client`, because `backward` may run on another thread."""

    client: Client
    target: _Target
    attrs: Mapping[str, Any]

    def build_gradient_call(
        self, input_count: int, is_floating_output: Sequence[bool], wrt: Sequence[int]
    ) -> "_RemoteCall":
        """Return the call that computes the gradients of the inputs at the indices `wrt`.

        It takes the `input_count` inputs, and then a cotangent for each floating-point output.
        """
        names, graph, attrs = _generate_names("x", input_count), self.target, self.attrs
        if isinstance(graph, str):
            graph, attrs = _build_single_op_graph(graph, names, attrs, len(is_floating_output)), {}
        names = [*names, *_generate_names("sens", sum(is_floating_output))]
        grad_graph = _build_single_op_graph("grad", names, {"graph": graph, "wrt": wrt}, len(wrt))
        return _RemoteCall(self.client, grad_graph | {"attrs": graph.get("attrs", {})}, attrs)


class _RemoteFunction(torch.autograd.Function):  # type: ignore[misc]
    """Runs a `_RemoteCall`. Its backward pass is another one, so it is differentiable too."""

    @staticmethod
    def forward(context: Any, call: _RemoteCall, *inputs: Any) -> tuple[Any, ...]:
        device = next((x.device for x in inputs if torch.is_tensor(x)), None)
        arrays = call.client.call(call.target, inputs, call.attrs).outputs
        outputs = tuple(to_torch(array).to(device) for array in arrays)
        context.call = call
        context.is_floating_output = [y.is_floating_point() for y in outputs]
        context.non_tensor_inputs = [None if torch.is_tensor(x) else x for x in inputs]
        context.save_for_backward(*(x if torch.is_tensor(x) else None for x in inputs))
        context.mark_non_differentiable(*(y for y in outputs if not y.is_floating_point()))
        return outputs

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        saved_inputs = zip(context.saved_tensors, context.non_tensor_inputs, strict=True)
        inputs = [non_tensor if tensor is None else tensor for tensor, non_tensor in saved_inputs]
        wrt = [i for i, needs_grad in enumerate(context.needs_input_grad[1:]) if needs_grad]
        sens = [
            cotangent
            for cotangent, is_floating in zip(cotangents, context.is_floating_output, strict=True)
            if is_floating
        ]
        call = context.call.build_gradient_call(len(inputs), context.is_floating_output, wrt)
        gradients = dict(zip(wrt, _RemoteFunction.apply(call, *inputs, *sens), strict=True))
        return None, *(
            gradients[i].to(x.device) if i in gradients else None for i, x in enumerate(inputs)
        )


def _build_single_op_graph(
    op: str, input_names: Sequence[str], attrs: Mapping[str, Any], output_count: int
) -> dict[str, Any]:
    output_names = _generate_names("y", output_count)
    node = {"op": op, "inputs": input_names, "attrs": dict(attrs), "outputs": output_names}
    return {"inputs": input_names, "nodes": [node], "outputs": output_names}


def _generate_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{i}" for i in range(count)]

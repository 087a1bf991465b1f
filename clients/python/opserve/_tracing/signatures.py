"""The Python signatures of ops, and the binding of arguments to an op's inputs and attrs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from opserve_core.ops import Op
from opserve_core.ops.registry import GIVEN

# In other libraries, `x.real` is a property and `x.where` takes the condition second.
_FUNCTION_ONLY_OPS = ("real", "imag", "where", "cdist_grad", "getitem", "setitem")


def is_tensor_method(op: Op) -> bool:
    """Return whether `op` is also a method of `Tensor`. Its first parameter must be a tensor."""
    is_tensor_first = op.required_inputs[:1] == tuple(op.signature.parameters)[:1]
    return is_tensor_first and op.name not in _FUNCTION_ONLY_OPS


def make_op_function(op: Op, call: Callable[[Op, dict[str, Any]], Any]) -> Callable[..., Any]:
    """Return a function with the signature of `op` that passes its arguments to `call` by name."""
    parameters = [p.replace(annotation=p.empty) for p in op.signature.parameters.values()]
    if op.accepts_device:
        parameters.append(inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY, default=None))
    positional_names = tuple(p.name for p in parameters if p.kind < p.VAR_POSITIONAL)
    has_var_positional = any(p.kind is p.VAR_POSITIONAL for p in parameters)

    @functools.wraps(op.function, assigned=("__name__", "__qualname__", "__doc__"))
    def op_function(*args: Any, **arguments: Any) -> Any:
        extra_args = args[len(positional_names) :]
        has_duplicate = arguments.keys() & positional_names[: len(args)]
        if has_duplicate or (extra_args and not has_var_positional):
            raise TypeError(f"{op.name} got too many arguments; it takes {positional_names}")
        arguments.update(zip(positional_names, args, strict=False))
        if op.variadic_input and has_var_positional:
            arguments[op.variadic_input] = extra_args
        return call(op, arguments)

    op_function.__module__ = "opserve"  # pickle finds a function by its module and name.
    op_function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return op_function


def split_arguments(op: Op, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split the named `arguments` of `op` into its inputs, in operand order, and its attrs."""
    attrs = dict(arguments)
    inputs = {name: attrs.pop(name) for name in op.required_inputs if name in attrs}
    optional_names = [name for name in op.optional_inputs if attrs.get(name) is not None]
    inputs.update((name, attrs.pop(name)) for name in optional_names)
    if optional_names != [*op.optional_inputs[: len(optional_names)]]:
        attrs[GIVEN] = optional_names
    if name := op.variadic_input:
        inputs.update((f"{name}[{i}]", x) for i, x in enumerate(attrs.pop(name, ())))
    return inputs, attrs

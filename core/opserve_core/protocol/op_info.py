"""Describes an op for `/v1/ops`, the OpenAPI document, the command line and the op reference."""

from inspect import Parameter
from typing import Any

from opserve_core.ops import Op
from opserve_core.ops.examples import parse_example


def describe_op(op: Op) -> dict[str, Any]:
    """Return the description of `op`, with the fields of the `OpInfo` schema."""
    example = parse_example(op)
    request = {"inputs": example.inputs, **({"attrs": example.attrs} if example.attrs else {})}
    attrs = [
        {
            "name": name,
            "required": parameter.default is parameter.empty,
            "default": None if parameter.default is parameter.empty else parameter.default,
            "schema": op.attr_validator.get_schema(name),
        }
        for name, parameter in op.attr_validator.parameters.items()
    ]
    return {
        "name": op.name,
        "signature": _format_signature(op),
        "doc": op.doc,
        "inputs": list(op.required_inputs),
        "optional_inputs": [
            *op.optional_inputs,
            *([f"*{op.variadic_input}"] if op.variadic_input else []),
        ],
        "attrs": attrs,
        "example": {"text": example.text, "request": request, "outputs": example.outputs},
    }


def _format_signature(op: Op) -> str:
    """Return the name and parameters of `op`, without annotations and with enums as strings."""

    def simplify_parameter(parameter: Parameter) -> Parameter:
        default = parameter.default
        default = str(default) if isinstance(default, str) else default
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = [*map(simplify_parameter, op.signature.parameters.values())]
    signature = op.signature.replace(parameters=parameters, return_annotation=op.signature.empty)
    return f"{op.name}{signature}"

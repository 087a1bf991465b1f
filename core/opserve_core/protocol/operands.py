"""Parses a request's tensor arguments: tensor objects, refs, nested lists and scalars."""

from dataclasses import dataclass

import numpy as np

from opserve_core.dtypes import Array, DType, exceeds_float32
from opserve_core.errors import RequestError
from opserve_core.ir.types import TensorType
from opserve_core.protocol.json_values import LazyArray, check_shape, parse_array, parse_number
from opserve_core.protocol.schemas import RefObject, TensorObject, validate_schema


@dataclass(frozen=True)
class Operand:
    """A tensor argument. Its data is in `array`, or else follows the JSON in the binary framing.

    `name` identifies it in error messages. An integer or bool scalar is also part of the plan, as
    `static_value`, since whether it fits a dtype depends on its value. So is a float scalar
    outside the range of float32, which needs wider arithmetic. Any other float scalar is an input.
    Binary payloads are sorted by `payload_index`, and then in operand order.
    """

    name: str
    type: TensorType
    array: Array | None = None
    static_value: int | float | None = None
    payload_index: int = 0

    @property
    def is_framed(self) -> bool:
        """Whether its data follows the JSON."""
        return self.array is None


@dataclass(frozen=True)
class OperandReference:
    """A tensor argument that refers to a tensor in the service."""

    name: str
    tensor: RefObject


def parse_operand(name: str, value: object) -> Operand | OperandReference:
    """Parse the JSON `value` of one tensor argument, which later error messages call `name`."""
    if isinstance(value, dict) and "ref" in value:
        return OperandReference(name, validate_schema(RefObject, value))
    if isinstance(value, dict):
        return _parse_tensor_object(name, validate_schema(TensorObject, value))
    if isinstance(value, list | LazyArray):
        return _make_inline_operand(name, parse_array(value))
    if isinstance(value, np.ndarray):
        return _make_inline_operand(name, value)
    number = parse_number(value)
    tensor_type = TensorType(DType.from_scalar(number), (), weak=True)
    if isinstance(number, float):
        return Operand(
            name, tensor_type, np.array(number), number if exceeds_float32(number) else None
        )
    return Operand(name, tensor_type, np.zeros((), tensor_type.dtype.numpy), number)


def _parse_tensor_object(name: str, tensor: TensorObject) -> Operand:
    if (tensor.data is None) == (tensor.nbytes is None):
        raise RequestError(
            "invalid_request", 'a tensor needs exactly one of data and nbytes; NaN is written "NaN"'
        )
    check_shape(tensor.shape or ())
    if tensor.data is not None:
        return _make_inline_operand(name, parse_array(tensor.data, tensor.dtype, tensor.shape))
    if tensor.shape is None:
        raise RequestError("missing_field", "field 'shape' is required with nbytes")
    tensor_type = TensorType(tensor.dtype, tensor.shape)
    if tensor.nbytes != tensor_type.nbytes:
        raise RequestError(
            "shape_mismatch",
            f"nbytes is {tensor.nbytes}, "
            f"but {tensor_type.dtype} {tensor_type.shape} takes {tensor_type.nbytes}",
        )
    return Operand(name, tensor_type)


def _make_inline_operand(name: str, array: Array) -> Operand:
    return Operand(name, TensorType(DType.from_array(array), array.shape), array)

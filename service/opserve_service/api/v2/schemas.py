"""The inference request of the Open Inference Protocol, and its translation to /v1."""

import math
from dataclasses import replace
from types import NoneType
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from opserve_core.dtypes import DType
from opserve_core.errors import RequestError, error_context, format_unknown_name, format_value
from opserve_core.protocol.input_names import InputSignature, group_indices_by_field
from opserve_core.protocol.json_parser import parse_json
from opserve_core.protocol.operands import Operand
from opserve_core.protocol.schemas import NonNegativeInt64, Schema, TensorCountLimit
from opserve_service.execution.request import ParsedRequest, bind_request_inputs, parse_run_request
from opserve_service.http.json_arrays import UnparsedArray

DATATYPES = {dtype: dtype.name.replace("BFLOAT", "BF").replace("FLOAT", "FP") for dtype in DType}


class ClientParameters(Schema):
    """The parameters that MLServer's clients may set on a request, an input or an output."""

    content_type: str | None = None
    """It has no effect."""
    headers: dict[str, Any] | None = None
    """It has no effect."""


class InputParameters(ClientParameters):
    binary_data_size: NonNegativeInt64 | None = None


class InferInput(Schema):
    name: str
    datatype: str
    shape: list[Any]
    parameters: InputParameters = InputParameters()
    data: Any = None
    """Flat in row-major order, or nested. A null element is NaN."""

    def to_tensor_object(self) -> dict[str, Any]:
        """Return this input as the JSON of a /v1 tensor."""
        nbytes = self.parameters.binary_data_size
        if (self.data is None) == (nbytes is None):
            raise RequestError(
                "invalid_request",
                f"input {format_value(self.name)} needs exactly one of data and binary_data_size",
            )
        data = None if self.data is None else _replace_nulls(self.data)
        return {"dtype": self.datatype, "shape": self.shape, "data": data, "nbytes": nbytes}


def _replace_nulls(data: object) -> object:
    """Return the tensor `data` with NaN for each null, as MLServer's and KServe's clients mean."""
    if isinstance(data, UnparsedArray) and data.text.find(b"null", data.start, data.stop) >= 0:
        # The space preserves the offsets in a parse error, and keeps the string "null" invalid.
        text = data.text[data.start : data.stop].replace(b"null", b"NaN ")
        return UnparsedArray(text, 0, len(text))
    if isinstance(data, list) and not {list, NoneType}.isdisjoint(map(type, data)):
        return [*map(_replace_nulls, data)]
    return math.nan if data is None else data


class OutputParameters(ClientParameters):
    binary_data: bool | None = None


class InferOutput(Schema):
    name: str
    parameters: OutputParameters = OutputParameters()


class InferParameters(ClientParameters):
    kind: str | None = None
    device: str | None = None
    mode: str | None = None
    attrs: Any = None
    """JSON in a string, like `wrt` and `vmap`."""
    wrt: Any = None
    vmap: Any = None
    binary_data_output: bool = False
    timeout: Annotated[int, Field(ge=0, le=10**15)] = 0
    """In microseconds."""
    priority: int = 0
    """It has no effect."""


_EXAMPLE_INPUT: Any = {"name": "x", "datatype": "FP32", "shape": [2], "data": [1.5, 2.5]}


class InferRequest(Schema):
    model_config = ConfigDict(json_schema_extra={"examples": [{"inputs": [_EXAMPLE_INPUT]}]})

    id: str | None = None
    parameters: InferParameters = InferParameters()
    inputs: Annotated[list[InferInput], TensorCountLimit]
    outputs: Annotated[tuple[InferOutput, ...], TensorCountLimit] = ()
    model_name: str | None = None
    """Some clients repeat the path's model here. It has no effect."""

    def to_run_request(self, signature: InputSignature) -> ParsedRequest:
        """Return the equivalent /v1 request to a model whose inputs are `signature`."""
        names = [tensor.name for tensor in self.inputs]
        indices_by_field = group_indices_by_field(names, set(signature.required))
        document = self._build_run_options()
        for field, indices in indices_by_field.items():
            document[field] = [self.inputs[index].to_tensor_object() for index in indices]
        request = parse_run_request(document)
        payload_indices = [index for indices in indices_by_field.values() for index in indices]
        operands = [
            replace(x, payload_index=index) if isinstance(x, Operand) else x
            for x, index in zip(request.operands, payload_indices, strict=True)
        ]
        input_names = [names[index] for index in indices_by_field["inputs"]]
        return bind_request_inputs(replace(request, operands=operands), signature, input_names)

    def _build_run_options(self) -> dict[str, Any]:
        """Return the JSON of the /v1 request, without its tensors."""
        parameters = self.parameters
        document: dict[str, Any] = {
            "kind": parameters.kind,
            "device": parameters.device,
            "mode": parameters.mode,
            "timeout": parameters.timeout / 1e6 or None,
        }
        for name in ("attrs", "wrt", "vmap"):
            value = getattr(parameters, name)
            with error_context(f"parameters.{name}"):
                document[name] = parse_json(value.encode()) if isinstance(value, str) else value
        if isinstance(document["wrt"], int):
            document["wrt"] = [document["wrt"]]
        return document

    def select_outputs(self, output_count: int) -> list[tuple[int, bool]]:
        """Return `(index, is_binary)` for each requested output of a model with `output_count`."""
        is_binary_by_default = self.parameters.binary_data_output
        if not self.outputs:
            return [(index, is_binary_by_default) for index in range(output_count)]
        indices_by_name = {f"output{index}": index for index in range(output_count)}
        selected = {}
        for output in self.outputs:
            if output.name not in indices_by_name:
                raise RequestError(
                    "unknown_output", format_unknown_name("output", output.name, indices_by_name)
                )
            is_binary = output.parameters.binary_data
            index = indices_by_name[output.name]
            selected[index] = is_binary_by_default if is_binary is None else is_binary
        return list(selected.items())

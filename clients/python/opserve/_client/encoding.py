"""Encodes the tensors and graphs of a request."""

from typing import Any, Self

import numpy as np

from opserve._arrays import to_numpy_array
from opserve._client.ref import Ref
from opserve_core.dtypes import DType
from opserve_core.errors import Error, RequestError, error_context
from opserve_core.protocol.framing import get_byte_view
from opserve_core.protocol.json_encoder import encode_json
from opserve_core.protocol.json_values import encode_array, to_json_value


class RequestBody:
    """A JSON `header` and, if `binary`, a `payload` of views of the arrays' own memory."""

    def __init__(self, binary: bool) -> None:
        self.binary, self.header = binary, b""
        self.payload: list[memoryview] = []

    def add_tensor(self, name: str, value: object) -> object:
        """Return the JSON form of the tensor `value`, which errors refer to as `name`.

        A binary body also appends its bytes to `payload`, so add tensors in their wire order.
        """
        if type(value) is not np.ndarray:
            if isinstance(value, Ref):
                return {"ref": value.name}
            if isinstance(value, (int, float, dict)) and not isinstance(value, np.generic):
                return to_json_value(value)
        try:
            array = to_numpy_array(value)
        except Error:
            with error_context(name):  # Entering it costs three calls, so only a failure does.
                raise
        # pydantic_core reads an enum's value through two Python calls.
        metadata = {"dtype": str(DType.from_array(array)), "shape": array.shape}
        if not self.binary:
            return {**metadata, "data": encode_array(array)}
        self.payload.append(get_byte_view(array))
        return {**metadata, "nbytes": array.nbytes}

    def set_header(self, document: object) -> Self:
        """Serialize `document` as the JSON header, and return this body."""
        try:
            self.header = encode_json(document)
        except TypeError as error:
            raise RequestError("invalid_request", f"cannot encode the request: {error}") from None
        return self


def encode_graph(graph: Any) -> Any:
    """Return a user's `graph` with its NumPy constants and Refs converted to their JSON forms."""
    if isinstance(graph, dict):
        return {
            key: [*map(_encode_node_input, value)]
            if key == "inputs" and isinstance(value, list | tuple)
            else encode_graph(value)
            for key, value in graph.items()
        }
    return [*map(encode_graph, graph)] if isinstance(graph, list | tuple) else to_json_value(graph)


def _encode_node_input(value: object) -> object:
    if isinstance(value, str):
        return value
    return RequestBody(binary=False).add_tensor("a constant", value)

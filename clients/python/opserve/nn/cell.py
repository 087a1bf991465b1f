"""`Cell`, a callable module that owns its Parameters."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from opserve._context import get_context
from opserve._guards.monitor import guard_read
from opserve._guards.readers import get_static_attribute
from opserve._tracing.trace import get_active_trace
from opserve._transforms.jit import JittedFunction, trace_and_run
from opserve._transforms.subgraph import call_with_tensors
from opserve.nn.traversal import CellBase, iter_parameters
from opserve.parameter import Parameter
from opserve.tensor import asarray, is_array, is_python_scalar
from opserve_core.errors import RequestError, format_value
from opserve_core.protocol.options import Mode


class Cell(CellBase):
    """A model. Subclass it, set Parameters and other Cells as attributes, and define `construct`.

    In graph mode, a call is traced and runs as one request. In eager mode, each op is a request.
    """

    construct: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        guard_read(self, get_static_attribute, "construct")
        if isinstance(get_static_attribute(self, "construct"), JittedFunction):
            return self.construct(*args, **kwargs)
        if get_context().mode is Mode.GRAPH and not get_active_trace():
            return trace_and_run(self.construct, args, kwargs)
        return call_with_tensors(self.construct, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        old_value = vars(self).get(name)
        is_data = (is_array(value) or is_python_scalar(value)) and not isinstance(value, Parameter)
        if isinstance(old_value, Parameter) and is_data:
            raise RequestError(
                "invalid_request",
                f"{type(self).__name__}.{name} is a Parameter, and replacing it with a value would "
                f"exclude it from training and saving; write {name}.assign(value)",
            )
        super().__setattr__(name, value)

    def named_parameters(self) -> dict[str, Parameter]:
        """Return each Parameter once, keyed by its path, such as `layers.0.bias`.

        The search includes nested Cells, containers, the attributes of any object, and the values
        that functions capture, but no modules or global variables.
        """
        parameters: dict[str, Parameter] = {}
        for path, parameter in _find_parameters(self):
            if parameters.setdefault(path, parameter) is not parameter:
                message = (
                    f"two Parameters have the path {format_value(path)}; use distinct keys, and "
                    "replace a set with a list or give its Parameters distinct names"
                )
                raise RequestError("invalid_name", message)
        return parameters

    def parameters(self) -> list[Parameter]:
        """Return each Parameter once, in the order of `named_parameters`."""
        return [parameter for _, parameter in _find_parameters(self)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the Parameters to the safetensors file `path`, replacing it atomically."""
        target_path = Path(path).resolve()
        arrays = {name: parameter.numpy() for name, parameter in self.named_parameters().items()}
        with tempfile.TemporaryDirectory(dir=target_path.parent) as directory:
            temporary_path = Path(directory) / target_path.name
            save_file(arrays, temporary_path)
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(target_path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Read the Parameters from the safetensors file `path`. On a mismatch, none is changed."""
        try:
            arrays, parameters = load_file(path), self.named_parameters()
        except SafetensorError as error:
            raise RequestError("invalid_data", f"{path} is not safetensors: {error}") from None
        mismatches = [f"it lacks {name!r}" for name in parameters if name not in arrays]
        for name, array in arrays.items():
            if name not in parameters:
                mismatches.append(f"the Cell has no {format_value(name)}")
            elif array.shape != parameters[name].shape:
                mismatches.append(f"{name!r} has shape {array.shape}, not {parameters[name].shape}")
        if mismatches:
            message = f"{path} does not match the Cell: {'; '.join(mismatches)}"
            raise RequestError("shape_mismatch", message)
        tensors = {
            name: asarray(arrays[name], dtype=parameter.dtype)
            for name, parameter in parameters.items()
        }
        for name, parameter in parameters.items():
            parameter.assign(tensors[name])


def _find_parameters(cell: Cell) -> list[tuple[str, Parameter]]:
    """Return the path and the value of each Parameter of `cell`, which a trace then depends on."""
    guard_read(cell, _flatten_parameters)
    return list(iter_parameters(cell))


def _flatten_parameters(cell: Cell, _: object) -> list[str | Parameter]:
    return [element for entry in iter_parameters(cell) for element in entry]

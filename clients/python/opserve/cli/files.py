"""Reads the inputs of `opserve run`, and writes its outputs."""

import contextlib
import csv
import io
import secrets
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import safetensors.numpy

from opserve._client.clients import Client
from opserve_core.dtypes import Array, DType, Number
from opserve_core.errors import LimitError, NotFoundError, RequestError, error_context, format_value
from opserve_core.ops import OPS, lookup_op
from opserve_core.protocol import csv_reader, tensor_files
from opserve_core.protocol.input_names import InputSignature, bind_inputs
from opserve_core.protocol.json_encoder import encode_json
from opserve_core.protocol.json_parser import parse_json
from opserve_core.protocol.json_values import encode_array, parse_array
from opserve_core.system import format_bytes, get_available_memory

# An array, a weak scalar, or the JSON of a reference to a stored tensor.
_Input = Array | Number | dict[str, str]
# An input after the name that its file gives it, which may be empty.
NamedInput = tuple[str, _Input]


@dataclass(frozen=True)
class InputReader:
    """Parses input arguments. All its fields apply to CSV, and `dtype` also to JSON lists."""

    dtype: DType | None
    decimal: str | None
    has_header: bool | None

    def read_tensors(self, argument: str) -> Sequence[NamedInput]:
        """Return the tensors in `argument`: a path, `-` for standard input, or a JSON literal."""
        source_name = format_value(argument)
        with error_context(source_name):
            try:
                content = (
                    sys.stdin.buffer.read() if argument == "-" else Path(argument).read_bytes()
                )
            except OSError as error:
                if not _is_json_literal(argument):
                    raise RequestError("invalid_file", str(error.strerror)) from None
                return self._parse_json_tensors(argument.encode())
            suffix = Path(argument).suffix.lower()
            if tensor_files.is_tensor_file(content) or suffix in (".npy", ".npz", ".safetensors"):
                if (size := tensor_files.estimate_decoded_bytes(content)) > get_available_memory():
                    message = f"it expands to {format_bytes(size)}, more than this machine's memory"
                    raise LimitError("too_large", message)
                return tensor_files.read_tensor_file(content)
            if suffix == ".json" or (
                suffix not in csv_reader.CSV_SUFFIXES and b"[" in content[:1000]
            ):
                return self._parse_json_tensors(content)
            array, _, label_columns = csv_reader.read_table(
                content, self.dtype, decimal=self.decimal, has_header=self.has_header
            )
        for column in label_columns:
            click.echo(
                f"{source_name}: {format_value(column)} has labels, and is skipped", err=True
            )
        return [("", array)]

    def _parse_json_tensors(self, text: bytes) -> list[NamedInput]:
        """Parse `text` as one tensor, or as the JSON output of an earlier run."""
        document = parse_json(text)
        if isinstance(document, dict) and isinstance(document.get("outputs"), list):
            return [("", self._parse_tensor(output)) for output in document["outputs"]]
        return [("", self._parse_tensor(document))]

    def _parse_tensor(self, document: object) -> _Input:
        # Imported here because it loads pydantic, which only JSON inputs need.
        from opserve_core.protocol.operands import OperandReference, parse_operand

        if isinstance(document, int | float):
            return document
        if self.dtype and not isinstance(document, dict):
            document = {"dtype": self.dtype, "data": document}
        operand = parse_operand("the tensor", document)
        if isinstance(operand, OperandReference):
            return {"ref": operand.tensor.ref}
        if operand.array is None:
            raise RequestError("invalid_data", "a tensor in a JSON file has data, not nbytes")
        return operand.array if operand.static_value is None else operand.static_value


def order_inputs(
    client: Client,
    target: str | dict[str, Any],
    inputs: Sequence[NamedInput],
    attrs: dict[str, Any],
) -> tuple[list[_Input], dict[str, Any]]:
    """Return the tensors of `inputs` in the order of `target`, and the attrs of that call."""
    names = [name for name, _ in inputs]
    signature = _fetch_input_signature(client, target) if any(names) else InputSignature(())
    indices, attrs = bind_inputs(signature, names, attrs)
    return [inputs[index][1] for index in indices], attrs


def _fetch_input_signature(client: Client, target: str | dict[str, Any]) -> InputSignature:
    """Return the input names of `target`: a graph, or the name of an op or of a stored graph."""
    if isinstance(target, dict):
        names = target.get("inputs")
        # The service reports a malformed graph.
        return InputSignature(tuple(map(str, names)) if isinstance(names, list) else ())
    if target not in OPS:
        with contextlib.suppress(NotFoundError):  # `lookup_op` suggests similar names.
            return _fetch_input_signature(client, client.get_graph(target))
    return InputSignature.from_op(lookup_op(target))


def _is_json_literal(argument: str) -> bool:
    """Return whether `argument` is a JSON scalar, or starts like a list or an object."""
    try:
        return (
            argument.lstrip()[:1] in ("[", "{")
            or parse_array(parse_json(argument.encode())).ndim == 0
        )
    except RequestError:
        return False


def _name_outputs(outputs: Sequence[Array]) -> dict[str, Any]:
    return {f"output{i}": output for i, output in enumerate(outputs)}


def _get_single_output(outputs: Sequence[Array], file_type: str) -> Array:
    if len(outputs) != 1:
        message = f"there are {len(outputs)} outputs, and {file_type} holds one; use .npz or .json"
        raise RequestError("invalid_file", message)
    return outputs[0]


def encode_json_outputs(outputs: Sequence[Array]) -> bytes:
    """Return `outputs` as one line of JSON, in the format of the service's responses."""
    tensors = [{"dtype": y.dtype.name, "shape": y.shape, "data": encode_array(y)} for y in outputs]
    return encode_json({"outputs": tensors}) + b"\n"


def _write_csv(file: Any, outputs: Sequence[Array]) -> None:
    if (array := _get_single_output(outputs, "a .csv")).ndim > 2:
        raise RequestError("invalid_file", f"a .csv cannot hold shape {array.shape}; use .npz")
    with io.TextIOWrapper(file, "utf-8", newline="") as text:
        csv.writer(text).writerows((array if array.ndim == 2 else array.reshape(-1, 1)).tolist())


_WRITERS: dict[str, Callable[[Any, Sequence[Array]], object]] = {
    ".npz": lambda file, outputs: np.savez(file, **_name_outputs(outputs)),
    ".npy": lambda file, outputs: np.save(file, _get_single_output(outputs, "an .npy")),
    ".safetensors": lambda file, outputs: file.write(
        safetensors.numpy.save(_name_outputs(outputs))
    ),
    ".json": lambda file, outputs: file.write(encode_json_outputs(outputs)),
    ".csv": _write_csv,
}


def write_outputs(path: Path, outputs: Sequence[Array]) -> None:
    """Write `outputs` in the format that the suffix of `path` names, replacing it atomically."""
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with temporary_path.open("xb") as file:
            _WRITERS[path.suffix.lower()](file, outputs)
        temporary_path.replace(path)
    except OSError as error:
        raise RequestError("invalid_file", f"{format_value(str(path))}: {error.strerror}") from None
    finally:
        temporary_path.unlink(missing_ok=True)

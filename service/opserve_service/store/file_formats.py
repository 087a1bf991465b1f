"""The files of named tensors and stored graphs, and the checksums that detect damage to them.

A checksum is a CRC-32, which is about as fast as a disk. A file without one is still valid.
"""

import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import orjson
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from opserve_core.dtypes import DType
from opserve_core.errors import Error
from opserve_core.ir.types import TensorType
from opserve_core.protocol.json_parser import parse_json
from opserve_core.protocol.json_values import to_json_value
from opserve_service.memory.arena import Block
from opserve_service.memory.tensors import ResidentTensor

# What reading a damaged or inaccessible file may raise.
READ_ERRORS = OSError, ValueError, SafetensorError, Error
# Small enough that a chunk is still in the processor's cache when its checksum is computed.
_READ_CHUNK_BYTES = 1 << 20
# A safetensors file starts with the length of its header, in this many bytes.
_HEADER_LENGTH_BYTES = 8
# The start of a graph's file, with the checksum of all the bytes that follow it.
_GRAPH_PREFIX_FORMAT = b'{"crc32":"%08x",'
_GRAPH_PREFIX_BYTES = len(_GRAPH_PREFIX_FORMAT % 0)


class TensorHeader(NamedTuple):
    """The `name` and `type` of a stored tensor, and the checksum of its elements if it has one."""

    name: str
    type: TensorType
    data_checksum: str | None

    def verify_data_checksum(self, crc32: int) -> None:
        """Raise `ValueError` if the file has a checksum of its data, and that is not `crc32`."""
        if self.data_checksum not in (None, f"{crc32:08x}"):
            raise ValueError("its data does not match its checksum")

    def compute_checksum(self) -> str:
        """Return the checksum of all the fields."""
        fields = [self.name, self.type.dtype, self.type.shape, self.data_checksum]
        return f"{zlib.crc32(orjson.dumps(fields)):08x}"


def write_tensor_file(path: Path, name: str, tensor: ResidentTensor[Block]) -> None:
    """Write `tensor` to `path` as `name`. A failure raises `OSError` with the original errno."""
    data_checksum = f"{zlib.crc32(tensor.block.bytes[: tensor.type.nbytes]):08x}"
    metadata = {
        "dtype": tensor.type.dtype.value,
        "data_crc32": data_checksum,
        "header_crc32": TensorHeader(name, tensor.type, data_checksum).compute_checksum(),
    }
    try:
        save_file({name: tensor.array}, path, metadata)
    except SafetensorError as error:
        match = re.search(r"os error (\d+)", str(error))
        raise OSError(int(match[1]) if match else 0, str(error)) from None


def read_tensor_header(path: Path) -> TensorHeader:
    """Return the verified header of the tensor in `path`, or raise one of `READ_ERRORS`."""
    with safe_open(path, "numpy") as file:
        (name,) = file.keys()
        shape, metadata = tuple(file.get_slice(name).get_shape()), file.metadata() or {}
    tensor_type = TensorType(DType(metadata.get("dtype", "")), shape)
    header = TensorHeader(name, tensor_type, metadata.get("data_crc32"))
    # Either key makes both required, so that damage to one cannot disable the verification.
    has_checksums = "data_crc32" in metadata or "header_crc32" in metadata
    if has_checksums and metadata.get("header_crc32") != header.compute_checksum():
        raise ValueError("its header does not match its checksum")
    return header


def read_tensor_file(path: Path, name: str, destination: ResidentTensor[Block]) -> None:
    """Read and verify the tensor `name` in `path`, whose type must be that of `destination`.

    Raise one of `READ_ERRORS` if that fails.
    """
    header = read_tensor_header(path)
    if (header.name, header.type) != (name, destination.type):
        raise ValueError("its name, dtype or shape has changed")
    elements, checksum = destination.block.bytes[: header.type.nbytes], 0
    with path.open("rb") as file:
        file.seek(int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little"), os.SEEK_CUR)
        for offset in range(0, len(elements), _READ_CHUNK_BYTES):
            chunk = elements[offset : offset + _READ_CHUNK_BYTES]
            if file.readinto(chunk) != len(chunk):
                raise ValueError("it is truncated")
            checksum = zlib.crc32(chunk, checksum)
        if file.read(1):
            raise ValueError("it has more data than its dtype and shape specify")
    header.verify_data_checksum(checksum)


def serialize_graph(document: object) -> bytes:
    """Return the compact JSON of the graph `document`."""
    return orjson.dumps(to_json_value(document, wrap_raw=orjson.Fragment))


def write_graph_file(path: Path, name: str, graph_json: bytes) -> None:
    """Write `graph_json` to `path` as `name`."""
    fields = orjson.dumps({"name": name, "graph": orjson.Fragment(graph_json)}).removeprefix(b"{")
    path.write_bytes(_GRAPH_PREFIX_FORMAT % zlib.crc32(fields) + fields)


def read_graph_file(path: Path) -> tuple[str, bytes]:
    """Return the verified name and JSON of the graph in `path`, or raise one of `READ_ERRORS`."""
    content = path.read_bytes()
    checksum = zlib.crc32(memoryview(content)[_GRAPH_PREFIX_BYTES:])
    is_verified = content.startswith(_GRAPH_PREFIX_FORMAT % checksum)
    match parse_json(content):
        # Any other field is a checksum that does not match, or one whose key is damaged.
        case {"name": str(name), "graph": graph, **other_fields} if is_verified or not other_fields:
            return name, serialize_graph(graph)
    raise ValueError("its content does not match its checksum")

"""Reads tensors from .npy, .npz and .safetensors files, detecting the format by its first bytes."""

import contextlib
import io
import math
import re
import zipfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import safetensors
from numpy.lib import format as npy

from opserve_core.dtypes import Array, DType
from opserve_core.errors import Error, RequestError, error_context, format_value
from opserve_core.protocol.json_values import check_shape

FileContent = bytes | bytearray | memoryview
# NumPy's own limit on a header is 10,000 bytes.
_MAX_NPY_HEADER_BYTES = 1 << 14
# The .npy format has no name for bfloat16, so NumPy saves it as this dtype.
_NPY_BFLOAT16 = np.dtype("V2")
_SAFETENSORS_KINDS = {"F": "float", "I": "int", "U": "uint"}


class NamedArray(NamedTuple):
    """An `array` from a file. `name` is empty unless the file has several arrays."""

    name: str
    array: Array


def is_tensor_file(content: FileContent) -> bool:
    """Return whether `content` starts like an .npy, .npz or .safetensors file."""
    return _is_npy(content) or _is_zip(content) or _is_safetensors(content)


def estimate_decoded_bytes(content: FileContent) -> int:
    """Return an upper bound on the memory that reading `content` takes, excluding `content`."""
    if _is_safetensors(content):
        return 2 * len(content)
    if not _is_zip(content):
        return 0
    with _translate_errors(".npz"), zipfile.ZipFile(io.BytesIO(content)) as archive:
        return sum(member.file_size for member in archive.infolist())


def read_tensor_file(content: FileContent) -> list[NamedArray]:
    """Return the arrays in `content`: in archive order for .npz, and by name for .safetensors.

    Numbers in names sort by value, so `output2` precedes `output10`. Each array keeps the file's
    byte order and layout, and may be a view of `content`.
    """
    if _is_npy(content):
        return [NamedArray("", read_npy(content))]
    if not is_tensor_file(content):
        raise RequestError("invalid_file", "this is not an .npy, .npz or .safetensors file")
    arrays = _read_safetensors(content) if _is_safetensors(content) else _read_npz(content)
    return [NamedArray("", arrays[0].array)] if len(arrays) == 1 else arrays


def read_npy(content: FileContent) -> Array:
    """Return the array in the .npy file `content`, as a view of it."""
    with _translate_errors(".npy"):
        file = io.BytesIO(content[:_MAX_NPY_HEADER_BYTES])
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        if dtype.hasobject:
            raise RequestError("invalid_file", "it holds pickled objects, which are never loaded")
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {format_value(shape)}")
        dtype = DType.BFLOAT16.numpy if dtype == _NPY_BFLOAT16 else dtype
        expected_bytes = math.prod(shape) * DType.from_name(dtype.name).itemsize
        check_shape(shape)
        if len(data := memoryview(content)[file.tell() :]) != expected_bytes:
            raise ValueError(
                f"{dtype.name} {format_value(shape)} takes {expected_bytes} bytes, not {len(data)}"
            )
        return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")


def build_npy_header(dtype: DType, shape: tuple[int, ...]) -> bytes:
    """Return the .npy header that precedes the row-major bytes of a `dtype` tensor of `shape`."""
    fields = {"descr": npy.dtype_to_descr(dtype.numpy), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(file := io.BytesIO(), fields)
    return file.getvalue()


def _is_npy(content: FileContent) -> bool:
    return content[:6] == npy.MAGIC_PREFIX


def _is_zip(content: FileContent) -> bool:
    return content[:2] == b"PK"


def _is_safetensors(content: FileContent) -> bool:
    return content[8:9] == b"{" and content[4:8] == bytes(4)


def _read_npz(content: FileContent) -> list[NamedArray]:
    arrays = []
    with _translate_errors(".npz"), zipfile.ZipFile(io.BytesIO(content)) as archive:
        for member in archive.infolist():
            if member.is_dir() or member.filename.startswith("__MACOSX/"):
                continue
            with error_context(format_value(member.filename)):
                # zipfile does not bound the decompressed size for any other method.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise RequestError("invalid_file", "it is not compressed as NumPy does it")
                with archive.open(member) as file:
                    array = read_npy(file.read(member.file_size))
            arrays.append(NamedArray(member.filename.removesuffix(".npy"), array))
    return arrays


def _read_safetensors(content: FileContent) -> list[NamedArray]:
    arrays = []
    with _translate_errors(".safetensors"):
        tensors = safetensors.deserialize(bytes(content))  # type: ignore[no-untyped-call]
        for name, tensor in sorted(tensors, key=lambda item: _build_natural_sort_key(item[0])):
            code = tensor["dtype"]
            with error_context(format_value(name)):
                has_kind_and_width = code[1:].isdigit() and code[0] in _SAFETENSORS_KINDS
                dtype_name = _SAFETENSORS_KINDS[code[0]] + code[1:] if has_kind_and_width else code
                dtype = DType.from_name(dtype_name)
                check_shape(tensor["shape"])
            array = np.frombuffer(tensor["data"], dtype.numpy).reshape(tensor["shape"])
            arrays.append(NamedArray(name, array))
    return arrays


def _build_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that orders the numbers in `name` by value, and ties (01, 1) by text."""
    segments = re.split(r"([0-9]+)", name)
    return [int(text) if index % 2 else text for index, text in enumerate(segments)], name


@contextlib.contextmanager
def _translate_errors(suffix: str) -> Iterator[None]:
    """Raise `RequestError` for a corrupt `suffix` file. The libraries raise a dozen other types."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise RequestError(
            "invalid_file", f"this is not a valid {suffix} file: {format_value(str(error))}"
        ) from None

"""Sends a named tensor from its file, in chunks, if it exceeds its owner's memory limit."""

import asyncio
import os
import zlib
from collections.abc import AsyncIterator, Iterator
from typing import BinaryIO

import orjson
from fastapi.responses import StreamingResponse

from opserve_core.ir.types import TensorType
from opserve_core.protocol.framing import JSON_LENGTH_HEADER, NPY_MEDIA_TYPE
from opserve_core.protocol.tensor_files import build_npy_header
from opserve_service.http.responses import describe_type
from opserve_service.store.data_directory import EntryDirectory, make_read_error
from opserve_service.store.file_formats import READ_ERRORS, read_tensor_header

# A download holds about this much outside the arena.
_CHUNK_BYTES = 1 << 18


async def build_file_response(
    directory: EntryDirectory, name: str, media_type: str
) -> StreamingResponse:
    """Return the tensor `name` of `directory` as `media_type`: .npy or the binary framing.

    Hold the lock of `name` during the call. A later write or deletion does not affect the response.
    """
    try:
        file, tensor_type = await asyncio.to_thread(_open_verified_file, directory, name)
    except READ_ERRORS as error:
        raise make_read_error(name, error) from None
    if media_type == NPY_MEDIA_TYPE:
        prefix, headers = build_npy_header(tensor_type.dtype, tensor_type.shape), {}
    else:
        prefix = orjson.dumps(describe_type(tensor_type, nbytes=tensor_type.nbytes))
        prefix += b" " * (-len(prefix) % 8)
        headers = {JSON_LENGTH_HEADER: str(len(prefix))}
    headers["content-length"] = str(len(prefix) + tensor_type.nbytes)

    async def iterate_body() -> AsyncIterator[bytes]:
        with file:
            yield prefix
            chunks = _read_chunks(file, tensor_type.nbytes)
            while chunk := await asyncio.to_thread(next, chunks, b""):
                yield chunk

    return StreamingResponse(iterate_body(), headers=headers, media_type=media_type)


def _open_verified_file(directory: EntryDirectory, name: str) -> tuple[BinaryIO, TensorType]:
    """Return the open file of `name` and its tensor's type, or raise one of `READ_ERRORS`."""
    header = read_tensor_header(path := directory.get_path(name))
    if header.name != name:
        raise ValueError("its name has changed")
    file, checksum = path.open("rb"), 0
    try:
        for chunk in _read_chunks(file, header.type.nbytes):
            checksum = zlib.crc32(chunk, checksum)
        header.verify_data_checksum(checksum)
    except BaseException:
        file.close()
        raise
    return file, header.type


def _read_chunks(file: BinaryIO, nbytes: int) -> Iterator[bytes]:
    """Yield the last `nbytes` of `file`, which are its tensor's elements."""
    file.seek(-nbytes, os.SEEK_END)
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk

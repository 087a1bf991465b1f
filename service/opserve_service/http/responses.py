"""Negotiates the media type, and builds tensor and error responses."""

import asyncio
import functools
import logging
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from fastapi import Response
from starlette.types import Receive, Scope, Send

from opserve_core.errors import Error
from opserve_core.ir.types import TensorType
from opserve_core.protocol.framing import (
    BINARY_MEDIA_TYPE,
    JSON_LENGTH_HEADER,
    JSON_MEDIA_TYPE,
    NPY_MEDIA_TYPE,
    rechunk_buffers,
)
from opserve_core.protocol.options import KEEP_ID_HEADER, LEASE_HEADER
from opserve_service.http.context import RequestContext, make_disconnect_error
from opserve_service.http.json_arrays import serialize_array_chunks
from opserve_service.http.uvicorn_adapter import (
    call_if_undelivered,
    is_client_disconnected,
    start_coalesced_response,
)
from opserve_service.memory.arena import Block, MemoryAccount
from opserve_service.memory.tensors import ResidentTensor

logger = logging.getLogger(__name__)

# Marks where a tensor's data goes in a document. Valid JSON never contains this byte.
DATA_PLACEHOLDER = orjson.Fragment(b"\0")
# More elements than this are serialized on a thread, so that the event loop stays responsive, and
# their memory is reserved.
_MAX_SMALL_JSON_ELEMENTS = 1 << 13
# Serializing a tensor has a fixed cost, equal to that of this many elements.
_ELEMENTS_PER_TENSOR = 64
# The most memory that one element of a JSON response takes until it has been sent.
_JSON_BYTES_PER_ELEMENT = 32
_QUALITY_PATTERN = re.compile(r";\s*q\s*=\s*([0-9]*\.?[0-9]+)")
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class BufferResponse(Response):
    """A response whose body is the concatenation of `buffers`, which are sent without a copy.

    The transport may retain a buffer after the response has ended, so one in the arena must come
    from `Block.pin_bytes`. `reservations` account for the memory of the other buffers.
    """

    background = None

    def __init__(
        self,
        buffers: Sequence[bytes | memoryview],
        headers: Mapping[str, str],
        media_type: str = JSON_MEDIA_TYPE,
        status: int = 200,
        reservations: Sequence[Block] = (),
    ) -> None:
        self.status_code, self._buffers, self._reservations = status, buffers, reservations
        self._content_length = sum(map(len, buffers))
        self.raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        self.raw_headers += (
            (b"content-type", media_type.encode()),
            (b"content-length", b"%d" % self._content_length),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, headers = self.status_code, self.raw_headers
        header_bytes = start_coalesced_response(send, status, headers, self._content_length)
        if not header_bytes:
            await send({"type": "http.response.start", "status": status, "headers": headers})
        remaining_bytes = len(header_bytes) + self._content_length
        for chunk in rechunk_buffers([header_bytes, *self._buffers], remaining_bytes):
            remaining_bytes -= len(chunk)
            has_more = remaining_bytes > 0
            await send({"type": "http.response.body", "body": chunk, "more_body": has_more})
            if has_more:  # With a fast client, `send` never yields to the event loop.
                await asyncio.sleep(0)


@functools.lru_cache(64)
def negotiate_media_type(accept: str | None) -> str:
    """Return the response's media type for the Accept header `accept`.

    It is JSON, unless `accept` names the binary framing or .npy with at least the same quality.
    """
    qualities = {}
    for media_range in (accept or "").lower().split(","):
        match = _QUALITY_PATTERN.search(media_range)
        qualities[media_range.partition(";")[0].strip()] = float(match[1]) if match else 1.0
    best = max(
        (BINARY_MEDIA_TYPE, NPY_MEDIA_TYPE, JSON_MEDIA_TYPE),
        key=lambda media_type: qualities.get(media_type, 0),
    )
    return best if qualities.get(best) else JSON_MEDIA_TYPE


def estimate_json_response_bytes(memory: MemoryAccount, types: Sequence[TensorType]) -> int:
    """Return the memory to reserve for serializing tensors of `types` as JSON.

    Raise `LimitError` if the tensors and their JSON could never fit in `memory` together.
    """
    element_count = sum([x.nbytes // x.dtype.itemsize for x in types])
    if element_count <= _MAX_SMALL_JSON_ELEMENTS:
        return 0
    nbytes = element_count * _JSON_BYTES_PER_ELEMENT
    total_bytes = nbytes + sum(x.nbytes for x in types)
    memory.check_size(total_bytes, "a response in JSON, rather than binary,")
    return nbytes


def describe_type(tensor_type: TensorType, **extra_fields: object) -> dict[str, Any]:
    """Return the dtype and shape of `tensor_type` as a JSON object, with `extra_fields`."""
    return {"dtype": tensor_type.dtype, "shape": tensor_type.shape, **extra_fields}


def describe_tensor(tensor: ResidentTensor[Block], *, binary: bool) -> dict[str, Any]:
    """Return the JSON object of `tensor`: with `nbytes` if `binary`, or else a data placeholder."""
    if binary:
        return describe_type(tensor.type, nbytes=tensor.type.nbytes)
    return describe_type(tensor.type, data=DATA_PLACEHOLDER)


def lease_tensors(context: RequestContext, tensors: Sequence[ResidentTensor[Any]]) -> list[str]:
    """Lease `tensors` and return their refs, or raise if the client has disconnected."""
    if is_client_disconnected(context):
        raise make_disconnect_error()
    keep_id, leased_tensors = context.get_header(KEEP_ID_HEADER), context.owner_store.leased_tensors
    refs = leased_tensors.add_tensors(tensors, keep_id)
    if keep_id is None:  # Otherwise, a repeat of the request may have returned the same refs.
        call_if_undelivered(context, lambda: leased_tensors.release_leases(refs))
    return refs


def make_lease_response(
    context: RequestContext, document: object, headers: Mapping[str, str]
) -> BufferResponse:
    """Return `document`, which names leased tensors, with `headers` and the lease duration."""
    lease_header = {LEASE_HEADER: str(context.owner_store.leased_tensors.lease_seconds)}
    return BufferResponse([orjson.dumps(document)], {**lease_header, **headers})


async def build_tensor_response(
    context: RequestContext,
    document: object,
    headers: Mapping[str, str],
    *,
    inline: Sequence[ResidentTensor[Block]] = (),
    framed: Sequence[ResidentTensor[Block]] | None = None,
    reservations: Sequence[Block] = (),
) -> BufferResponse:
    """Return `document` with each `DATA_PLACEHOLDER` replaced by the next tensor of `inline`.

    Unless `framed` is None, the response is in the binary framing, and the bytes of those tensors
    follow the JSON. `reservations` stay allocated until the response has been sent.
    """
    prefix, *suffixes = orjson.dumps(document).split(b"\0")
    buffers: list[bytes | memoryview] = [prefix]

    def serialize_inline_tensors() -> None:
        for tensor, suffix in zip(inline, suffixes, strict=True):
            buffers.extend([*serialize_array_chunks(tensor.array), suffix])

    if (
        inline
        and sum([math.prod(x.type.shape) + _ELEMENTS_PER_TENSOR for x in inline])
        > _MAX_SMALL_JSON_ELEMENTS
    ):
        await context.owner_store.run_on_thread(serialize_inline_tensors)
    elif inline:
        serialize_inline_tensors()
    if framed is None:
        return BufferResponse(buffers, headers, reservations=reservations)
    json_length = sum(map(len, buffers))
    padding = -json_length % 8
    buffers += [b" " * padding, *[tensor.block.pin_bytes() for tensor in framed]]
    # A small block is copied rather than pinned, and its copy stays charged too.
    reservations = [*reservations, *[tensor.block for tensor in framed]]
    headers = {JSON_LENGTH_HEADER: str(json_length + padding), **headers}
    return BufferResponse(buffers, headers, BINARY_MEDIA_TYPE, reservations=reservations)


def exception_to_response(error: Exception) -> BufferResponse:
    """Return the response for `error`, and log it if it is a failure of the service."""
    if isinstance(error, Error):
        if error.status == 500:
            logger.error("A request failed: %s", error)
        headers = _ERROR_HEADERS.get(error.status)
        return make_error_response(error.status, error.code, error.message, headers)
    logger.error("A request failed", exc_info=error)
    return make_internal_error_response()


def make_internal_error_response() -> BufferResponse:
    """Return the response for an unexpected exception, which reveals nothing about it."""
    return make_error_response(500, "internal", "the service failed; its log has the cause")


def make_error_response(
    status: int, code: str, message: str, headers: Mapping[str, str] | None = None
) -> BufferResponse:
    """Return a JSON error with `code` and `message`, in which lone surrogates are escaped."""
    text = message.encode(errors="backslashreplace").decode()
    body = orjson.dumps({"error": text, "code": code})
    return BufferResponse([body], headers or {}, status=status)

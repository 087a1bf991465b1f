"""Reads and parses the JSON of a request body within its owner's share of memory."""

import functools
from collections.abc import Callable
from typing import Any

from opserve_core.errors import LimitError, RequestError
from opserve_core.protocol.framing import BINARY_MEDIA_TYPE, NPY_MEDIA_TYPE
from opserve_core.protocol.json_parser import (
    PARSE_MEMORY_PER_BYTE,
    estimate_parse_memory,
    exceeds_depth,
)
from opserve_core.system import format_bytes
from opserve_service.http.body_stream import BodyStream
from opserve_service.http.context import RequestContext
from opserve_service.http.json_arrays import parse_tensor_json
from opserve_service.memory.arena import Block
from opserve_service.settings import make_limit_error

# Longer JSON is parsed on a thread, so that the event loop stays responsive, and its memory is
# reserved. Shorter JSON is exempt, so that a full service still accepts a release of tensors.
_MAX_SMALL_JSON_BYTES = 1 << 16
# Shorter JSON with more values is validated on a thread, since each may be a tensor or a node. The
# elements of a long array do not count.
_MAX_INLINE_VALUES = 1024
# The parse of JSON up to this length is cached. In the binary framing, a client's calls of one op
# at one shape all have the same JSON.
_MAX_CACHED_JSON_BYTES = 1 << 11
FRAMING_HINT = "the header Inference-Header-Content-Length, with the length of its JSON"


class JsonReader:
    """Reads the first `json_length` bytes of `stream` as JSON, or all of them if that is None."""

    # The bytes after the JSON that arrived in the same chunk as its end.
    remainder = memoryview(b"")

    def __init__(
        self, context: RequestContext, stream: BodyStream, json_length: int | None
    ) -> None:
        self._context, self._stream, self._json_length = context, stream, json_length
        self._settings, self._memory = context.service.settings, context.owner_store.memory
        # These blocks are never written: they account for memory that Python allocates.
        self._reservations: list[Block] = []

    async def read[T](self, parse: Callable[[object], T]) -> T:
        """Return `parse` of the JSON document. The result may be cached, so do not modify it."""
        text = bytearray()
        try:
            await self._read_text(text)
            if len(text) <= _MAX_CACHED_JSON_BYTES:
                result: T = _parse_cached(parse, bytes(text), self._settings.json_depth)
                return result
            return await self.parse_text(text, parse)
        except RequestError as error:
            if error.code == "invalid_json" and self._json_length is None:
                raise self._add_format_hint(error, text) from None
            raise
        finally:
            self._reservations = []

    async def parse_text[T](self, text: bytearray, parse: Callable[[object], T]) -> T:
        """Return `parse` of the JSON document in `text`, whose length has passed `check_length`."""
        max_depth = self._settings.json_depth
        run_on_thread = self._context.owner_store.run_on_thread
        if len(text) <= _MAX_SMALL_JSON_BYTES:
            document = _parse_document(text, max_depth)
            if _exceeds_value_count(document, _MAX_INLINE_VALUES):
                return await run_on_thread(lambda: parse(document))
            return parse(document)
        parse_bytes = await run_on_thread(lambda: estimate_parse_memory(text))
        self._check_parse_memory(parse_bytes)
        self._reservations = []  # The estimate includes the text.
        try:
            self._reservations = self._memory.allocate([parse_bytes])
            return await run_on_thread(lambda: parse(_parse_document(text, max_depth)))
        finally:
            self._reservations = []

    def check_length(self, nbytes: int) -> None:
        """Raise `LimitError` if JSON of `nbytes` is over the limit, or could never be parsed."""
        if nbytes > (limit := self._settings.json_bytes):
            raise _make_json_limit_error(f"is over the limit of {format_bytes(limit)}")
        if nbytes > _MAX_SMALL_JSON_BYTES:
            self._check_parse_memory(PARSE_MEMORY_PER_BYTE * nbytes)

    def _check_parse_memory(self, nbytes: int) -> None:
        if nbytes > (limit := self._memory.limit_bytes):
            raise _make_json_limit_error(
                f"would take {format_bytes(nbytes)} of memory to parse, "
                f"and {self._memory.limit_owner}'s limit is {format_bytes(limit)}"
            )

    async def _read_text(self, text: bytearray) -> None:
        """Append the JSON to `text`, and set `remainder`."""
        json_length, stream = self._json_length, self._stream
        self.check_length((stream.total_bytes or 0) if json_length is None else json_length)
        length = 0
        while (json_length is None or length < json_length) and (data := await stream.read_chunk()):
            chunk = memoryview(data)
            count = chunk.nbytes if json_length is None else min(chunk.nbytes, json_length - length)
            text += chunk[:count]
            length += count
            self.remainder = chunk[count:]
            self.check_length(length)
            if length > _MAX_SMALL_JSON_BYTES:
                self._reservations += self._memory.allocate([count])
        if json_length is not None and length < json_length:
            raise RequestError(
                "body_length",
                f"the body is too short: it has {length} bytes, "
                f"but Inference-Header-Content-Length is {json_length}",
            )

    def _add_format_hint(self, error: RequestError, text: bytearray) -> RequestError:
        """Return the parse `error` with a hint, if `text` looks like another supported format."""
        content_type = (self._context.get_header("content-type") or "").lower()
        code, hint = error.code, ""
        if b"\x93NUMPY" in text[:1000]:
            hint = f"; send an .npy file to a run in a form, or to /v1/tensors as {NPY_MEDIA_TYPE}"
        elif content_type.startswith("text/csv"):
            hint = "; send a table to a run in a form"
        elif text.startswith(b"\x1f\x8b"):
            hint = "; gzip needs Content-Encoding: gzip"
        elif content_type.startswith(BINARY_MEDIA_TYPE) or b'"nbytes"' in text:
            code, hint = "body_length", f"; a body with binary tensors needs {FRAMING_HINT}"
        return RequestError(code, f"the body is {error}{hint}")


@functools.lru_cache(1024)
def _parse_cached(parse: Callable[[object], Any], text: bytes, max_depth: int) -> Any:
    return parse(_parse_document(text, max_depth))


def _parse_document(text: bytes | bytearray, max_depth: int) -> object:
    document = parse_tensor_json(text)
    if exceeds_depth(document, max_depth):
        raise make_limit_error(f"the JSON is nested over {max_depth} deep", "json_depth", max_depth)
    return document


def _exceeds_value_count(document: object, max_count: int) -> bool:
    """Return whether the lists and objects of `document` have over `max_count` members in all."""
    values = [document]
    for value in values:
        if isinstance(value, (list, dict)):
            values += value.values() if isinstance(value, dict) else value
            if len(values) > max_count:
                return True
    return False


def _make_json_limit_error(reason: str) -> LimitError:
    return LimitError(
        "too_large",
        f"the request's JSON {reason}; send large tensors in the binary framing, "
        f"where a request has {FRAMING_HINT}",
    )

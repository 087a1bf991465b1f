"""HTTP requests and responses without I/O, shared by the blocking and asynchronous clients."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from opserve_core import errors
from opserve_core.dtypes import DType
from opserve_core.protocol.framing import (
    JSON_LENGTH_HEADER,
    ScatterWriter,
    get_byte_view,
    rechunk_buffers,
)

_ERROR_CLASSES: dict[int, type[errors.Error]] = {
    400: errors.RequestError,
    401: errors.AccessError,
    403: errors.AccessError,
    404: errors.NotFoundError,
    413: errors.LimitError,
    422: errors.RequestError,
    429: errors.BusyError,
    503: errors.UnavailableError,
    504: errors.DeadlineError,
}
# A larger buffer is filled directly from the socket. For a smaller one, a copy is cheaper.
_DIRECT_READ_THRESHOLD_BYTES = 1 << 16
_METRICS_CONTENT_TYPE = "text/plain; version="
# Receives the direction ("sent" or "received"), the bytes transferred, and the total bytes.
ProgressCallback = Callable[[str, int, int], None]


class Request(NamedTuple):
    """An HTTP request. The lengths of `body_buffers` add up to `content_length`."""

    method: str
    path: str
    headers: dict[str, str]
    body_buffers: Sequence[bytes | memoryview] = ()
    content_length: int = 0
    on_progress: ProgressCallback | None = None

    def iter_chunks(self, header_bytes: bytes = b"") -> Iterator[bytes | memoryview]:
        """Yield `header_bytes` and then the body, reporting progress after each chunk."""
        sent_bytes = -len(header_bytes)
        for chunk in rechunk_buffers([header_bytes, *self.body_buffers], self.content_length):
            yield chunk
            sent_bytes += len(chunk)
            if self.on_progress:
                self.on_progress("sent", sent_bytes, self.content_length)


class StreamingResponse:
    """An HTTP response whose binary tensors are streamed into the arrays that the caller gets."""

    def __init__(self, on_progress: ProgressCallback | None) -> None:
        self.status = self.received_bytes = 0
        self.headers: dict[str, str] = {}
        self._on_progress, self._text = on_progress, bytearray()
        self._documents: list[Any] = []
        self._writer: ScatterWriter | None = None

    def start_body(self, status: int) -> None:
        """Record `status` and prepare to receive the body. `headers` must be complete."""
        self.status = status
        if (json_length := self.headers.get(JSON_LENGTH_HEADER)) is not None:
            self._writer = ScatterWriter(_allocate_buffers(int(json_length), self._documents))

    def feed(self, chunk: bytes) -> None:
        """Append `chunk` to the body."""
        if self._writer:
            self._writer.write(chunk)
        else:
            self._text += chunk
        self._report_progress(len(chunk))

    def get_direct_buffer(self) -> memoryview | None:
        """Return the next buffer to fill, if it is large. Call `advance` after writing to it."""
        buffer = self._writer.current_buffer if self._writer else None
        return buffer if buffer and len(buffer) > _DIRECT_READ_THRESHOLD_BYTES else None

    def advance(self, byte_count: int) -> None:
        """Record that `byte_count` bytes were written to the direct buffer."""
        assert self._writer
        self._writer.advance(byte_count)
        self._report_progress(byte_count)

    def _report_progress(self, byte_count: int) -> None:
        self.received_bytes += byte_count
        if self._on_progress:
            total_bytes = int(self.headers.get("content-length", 0))
            self._on_progress("received", self.received_bytes, total_bytes)

    def decode_body(self, url: str) -> Any:
        """Return the JSON body with each binary tensor as an array, or the text of the metrics.

        Raise the `Error` of a failed request, or one that names `url` if the body is malformed.
        """
        if self._writer and self._writer.current_buffer is None:
            return self._documents[0]
        content_type = self.headers.get("content-type", "")
        if self.status == 200 and content_type.startswith(_METRICS_CONTENT_TYPE):
            return self._text.decode()
        if 200 <= self.status < 300:
            with contextlib.suppress(ValueError):
                return from_json(self._text)
        elif code_and_message := self.parse_error():
            # An exception in a local variable would form a cycle with its traceback, and keep the
            # call's Refs alive.
            raise self._create_error(*code_and_message)
        text = errors.format_value(self._text.decode(errors="replace"))
        message = f"{url} returned status {self.status}, but no opserve response: {text}"
        raise self._create_error("bad_reply", message)

    def parse_error(self) -> tuple[str, str] | None:
        """Return the code and message in the body, or None if it is not an error of opserve."""
        try:
            document = from_json(self._text)
            return document["code"], document["error"]
        except (ValueError, KeyError, TypeError):
            return None

    def _create_error(self, code: str, message: str) -> errors.Error:
        error = _ERROR_CLASSES.get(self.status, errors.Error)(code, message)
        error.status = self.status
        return error


def _allocate_buffers(json_length: int, documents: list[Any]) -> Iterator[memoryview]:
    """Yield a buffer of `json_length` bytes, and then one for each tensor that its JSON describes.

    The parsed JSON, with arrays replacing its tensors, is appended to `documents`.
    """
    yield memoryview(header := bytearray(json_length))
    document = from_json(header)
    arrays = [
        np.empty(tensor["shape"], DType(tensor["dtype"]).numpy)
        for tensor in document.get("outputs", [document])
    ]
    documents.append({**document, "outputs": arrays} if "outputs" in document else arrays[0])
    yield from map(get_byte_view, arrays)

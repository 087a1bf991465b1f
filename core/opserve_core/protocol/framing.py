"""The binary framing: a JSON header, then each tensor's little-endian, row-major bytes."""

from collections.abc import Iterable, Iterator

import numpy as np

from opserve_core.dtypes import Array

JSON_LENGTH_HEADER = "inference-header-content-length"
BINARY_MEDIA_TYPE = "application/octet-stream"
JSON_MEDIA_TYPE = "application/json"
NPY_MEDIA_TYPE = "application/x-npy"
# Large enough to need few system calls, and small enough to stay in the CPU cache.
CHUNK_BYTES = 1 << 18
# Shorter buffers are concatenated for sending, and longer ones are split.
_MIN_SEND_BYTES, _MAX_SEND_BYTES = 1 << 16, 1 << 21


def get_byte_view(array: Array) -> memoryview:
    """Return the bytes of the contiguous `array`, without copying them."""
    return array.ravel().view(np.uint8).data


def rechunk_buffers(
    buffers: Iterable[bytes | memoryview], total_bytes: int
) -> Iterable[bytes | memoryview]:
    """Return `buffers`, of `total_bytes` in all, with small ones joined and large ones split."""
    return [b"".join(buffers)] if total_bytes < _MIN_SEND_BYTES else _iter_chunks(buffers)


def _iter_chunks(buffers: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    pending, pending_bytes = list[bytes | memoryview](), 0
    for buffer in buffers:
        if len(buffer) < _MIN_SEND_BYTES:
            pending.append(buffer)
            pending_bytes += len(buffer)
        if pending and max(pending_bytes, len(buffer)) >= _MIN_SEND_BYTES:
            yield b"".join(pending)
            pending, pending_bytes = [], 0
        if len(buffer) >= _MIN_SEND_BYTES:
            for start in range(0, len(buffer), _MAX_SEND_BYTES):
                yield memoryview(buffer)[start : start + _MAX_SEND_BYTES]
    if pending_bytes:
        yield b"".join(pending)


class ScatterWriter:
    """Copies a byte stream into `buffers`, taking each from the iterable once the last is full.

    `current_buffer` is the unwritten part of the buffer being filled, or None once all are full.
    """

    def __init__(self, buffers: Iterable[memoryview]) -> None:
        self._buffers = (buffer for buffer in buffers if len(buffer))
        self.current_buffer = next(self._buffers, None)

    def write(self, chunk: bytes | memoryview) -> memoryview:
        """Copy `chunk` into the buffers, and return the bytes that did not fit."""
        remaining = memoryview(chunk)
        while remaining and self.current_buffer is not None:
            count = min(len(remaining), len(self.current_buffer))
            self.current_buffer[:count], remaining = remaining[:count], remaining[count:]
            self.advance(count)
        return remaining

    def advance(self, count: int) -> None:
        """Record that `count` bytes were written at the start of `current_buffer`."""
        assert self.current_buffer is not None
        self.current_buffer = self.current_buffer[count:] or next(self._buffers, None)

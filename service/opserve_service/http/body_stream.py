"""A request body as a size-limited, decompressed stream of bytes."""

import asyncio
import zlib

from opserve_core.errors import RequestError, format_value
from opserve_core.protocol.framing import CHUNK_BYTES
from opserve_service.http.context import RequestContext
from opserve_service.settings import make_limit_error

# Makes zlib detect whether the header is that of gzip or of HTTP's deflate.
_AUTO_DETECT_WBITS = 32 + zlib.MAX_WBITS


class BodyStream:
    """Reads the body of `context`. `total_bytes` is its decompressed length, if that is known."""

    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self._max_bytes = context.service.settings.body_bytes
        self._decompressor = None
        self.total_bytes = context.get_length_header("content-length")
        self.received_bytes = 0
        encoding = (context.get_header("content-encoding") or "identity").lower()
        if encoding in ("gzip", "x-gzip", "deflate"):
            self.total_bytes, self._decompressor = None, zlib.decompressobj(_AUTO_DETECT_WBITS)
        elif encoding != "identity":
            raise RequestError(
                "invalid_encoding",
                f"Content-Encoding is {format_value(encoding)}, not gzip or deflate",
            )
        if self.total_bytes and self.total_bytes > self._max_bytes:
            raise make_limit_error(
                f"the body has {self.total_bytes:,} bytes", "body_bytes", self._max_bytes
            )

    @property
    def has_more(self) -> bool:
        """False once `read_chunk` is certain to return no more bytes."""
        return self._context.has_more_body or self._decompressor is not None

    async def read_chunk(self) -> bytes:
        """Return the next decompressed bytes, or `b""` at the end of the body."""
        if self._decompressor:
            chunk = await self._decompress_chunk()
        else:
            chunk = await self._context.read_chunk()
        self.received_bytes += len(chunk)
        if self.received_bytes > self._max_bytes:
            raise make_limit_error(
                f"the body has over {self._max_bytes:,} bytes", "body_bytes", self._max_bytes
            )
        return chunk

    async def _decompress_chunk(self) -> bytes:
        while decompressor := self._decompressor:
            # Yield to the event loop, because one received chunk may expand a thousandfold.
            await asyncio.sleep(0)
            pending = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
            compressed = pending or await self._context.read_chunk()
            if decompressor.eof and not compressed:
                break
            if decompressor.eof:  # A gzip stream may have several members.
                decompressor = self._decompressor = zlib.decompressobj(_AUTO_DETECT_WBITS)
            try:
                if chunk := decompressor.decompress(compressed, CHUNK_BYTES):
                    return chunk
                if not (compressed or decompressor.eof):
                    raise zlib.error("it is truncated")
            except zlib.error as error:
                raise RequestError(
                    "invalid_encoding", f"the body does not match its Content-Encoding: {error}"
                ) from None
        return b""

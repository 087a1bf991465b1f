"""Reads file bodies: one .npy or CSV file, or a multipart form of tensor files and a request."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from opserve_core.dtypes import Array
from opserve_core.errors import (
    LimitError,
    RequestError,
    error_context,
    format_unknown_name,
    format_value,
)
from opserve_core.protocol import csv_reader, tensor_files
from opserve_core.protocol.framing import CHUNK_BYTES
from opserve_core.protocol.tensor_files import NamedArray
from opserve_service.http.body_stream import BodyStream
from opserve_service.memory.arena import Block, MemoryAccount
from opserve_service.memory.incoming import IncomingBodies, IncomingBody
from opserve_service.thread_scheduler import ThreadRunner

MAX_PARTS = 10_000
# A typical request needs this many times its files' bytes: for them, their tensors and its outputs.
_REQUEST_MEMORY_FACTOR = 3
_REQUEST_FIELD, _DECIMAL_FIELD, _HEADER_FIELD = _TEXT_FIELDS = "request", "decimal", "header"
# A checkbox sends "on", and RFC 4180 defines "present" and "absent".
_HEADER_VALUES = {
    "": None,
    **dict.fromkeys(["true", "on", "present"], True),
    **dict.fromkeys(["false", "absent"], False),
}

# The name of a form field, and the arrays in its file.
type FormFile = tuple[str, list[NamedArray]]
type _TextFields = Mapping[str, bytes | bytearray]


@dataclass
class _FormPart:
    """A part's `headers`, as [name, value] pairs, and its offsets in the upload's content."""

    headers: list[list[bytes]] = field(default_factory=lambda: [[b"", b""]])
    start: int = 0
    stop: int = 0

    def get_disposition_parameter(self, name: bytes) -> str:
        """Return the parameter `name` of the Content-Disposition header, or an empty string."""
        headers = {key.lower(): value for key, value in self.headers}
        _, parameters = parse_options_header(headers.get(b"content-disposition"))
        return parameters.get(name, b"").decode(errors="replace")


class Upload:
    """Reads the files in `stream`, which are charged to `memory` while this object lives.

    `tables` has the column names and row labels of each CSV file, for the response.
    """

    def __init__(
        self,
        stream: BodyStream,
        incoming: IncomingBodies,
        memory: MemoryAccount,
        run_on_thread: ThreadRunner,
    ) -> None:
        self._stream, self._incoming, self._memory = stream, incoming, memory
        self._run_on_thread = run_on_thread
        self._reservations: list[Block] = []
        self._content: bytearray | memoryview = bytearray()
        self._content_length = 0
        self.tables: list[dict[str, object]] = []

    @property
    def held_bytes(self) -> int:
        """The memory that is charged for the files and their decoded tensors."""
        return sum(block.charged_bytes for block in self._reservations)

    async def read_npy(self) -> Array:
        """Read the body as one .npy file."""
        return tensor_files.read_npy(await self._read_all())

    async def read_csv(self, content_type: str) -> Array:
        """Read the body as one CSV file, whose options are the parameters of `content_type`."""
        _, parameters = parse_options_header(content_type)
        fields = {name.decode(errors="replace"): value for name, value in parameters.items()}
        return await self._decode_csv(await self._read_all(), "", fields)

    async def read_form(self, content_type: str) -> tuple[bytearray, list[FormFile]]:
        """Read the body as a multipart form, whose boundary is in `content_type`.

        Return the request's JSON text, and the files in the order of the form.
        """
        fields, files = dict[str, bytearray](), []
        for part in await self._read_parts(content_type):
            name = part.get_disposition_parameter(b"name")
            filename = part.get_disposition_parameter(b"filename")
            content = memoryview(self._content)[part.start : part.stop]
            if name in fields:
                raise RequestError("invalid_request", f"the form has {name!r} more than once")
            if name in _TEXT_FIELDS:
                fields[name] = bytearray(content)
            elif filename or tensor_files.is_tensor_file(content):
                files.append((name, filename, content))
            elif content:  # A browser sends an empty part for a file input with no selection.
                raise RequestError(
                    "unknown_field",
                    f"{format_unknown_name('form field', name, _TEXT_FIELDS)}; "
                    f"options and attrs go in the JSON of {_REQUEST_FIELD!r}",
                )
        decoded_files = []
        for name, filename, content in files:
            with error_context(f"file {format_value(filename or name)}"):
                decoded_files.append((name, await self._decode_file(content, filename, fields)))
        return fields.get(_REQUEST_FIELD) or bytearray(b"{}"), decoded_files

    async def _decode_file(
        self, content: memoryview, filename: str, fields: _TextFields
    ) -> list[NamedArray]:
        """Return the arrays in `content`, a CSV file or a tensor file according to `filename`."""
        if filename.lower().endswith(csv_reader.CSV_SUFFIXES):
            return [NamedArray("", await self._decode_csv(content, filename, fields))]
        decoded_bytes = await self._run_on_thread(
            lambda: tensor_files.estimate_decoded_bytes(content)
        )
        if not decoded_bytes:
            return tensor_files.read_tensor_file(content)
        self._reserve_memory(decoded_bytes, "its tensors")
        return await self._run_on_thread(lambda: tensor_files.read_tensor_file(content))

    async def _decode_csv(self, content: memoryview, filename: str, fields: _TextFields) -> Array:
        """Parse `content` with the options in `fields`, and add its labels to `tables`."""
        decimal = fields.get(_DECIMAL_FIELD, b"").decode(errors="replace")
        header = fields.get(_HEADER_FIELD, b"").decode(errors="replace").lower()
        if decimal not in ("", ".", ","):
            message = f"decimal must be '.' or ',', not {format_value(decimal)}"
            raise RequestError("invalid_request", message)
        if header not in _HEADER_VALUES:
            message = f"header must be true, false, present or absent, not {format_value(header)}"
            raise RequestError("invalid_request", message)
        self._reserve_memory(csv_reader.CSV_MEMORY_PER_BYTE * len(content), "reading it")
        array, columns, labels = await self._run_on_thread(
            lambda: csv_reader.read_table(
                bytes(content), decimal=decimal or None, has_header=_HEADER_VALUES[header]
            )
        )
        self.tables.append({"file": filename, "columns": columns, "labels": labels})
        return array

    def _reserve_memory(self, nbytes: int, subject: str) -> None:
        """Allocate `nbytes` for the lifetime of the upload. An error names `subject`."""
        self._memory.check_size(nbytes, subject)
        self._reservations += self._memory.allocate([nbytes])

    async def _read_all(self) -> memoryview:
        await self._read_body(self._append_content)
        return memoryview(self._content)

    async def _read_body(self, consume_chunk: Callable[[bytes], object]) -> None:
        """Pass each chunk of the body to `consume_chunk`, charging for it as it arrives."""
        stream, memory = self._stream, self._memory
        total_bytes = stream.total_bytes or 0
        memory.check_size(total_bytes, "the upload")
        required_bytes = _REQUEST_MEMORY_FACTOR * total_bytes or memory.limit_bytes
        with IncomingBody(self._incoming, memory, required_bytes) as body:
            if total_bytes > CHUNK_BYTES and body.can_reserve(total_bytes):
                # The arena's pages are already resident, whereas new ones would cause page faults.
                (block,) = body.reserve_blocks([total_bytes])
                self._content = block.pin_bytes()
                self._reservations.append(block)
            while chunk := await stream.read_chunk():
                memory.check_size(stream.received_bytes, "the upload")
                body.add_received_bytes(len(chunk))
                consume_chunk(chunk)
        if isinstance(self._content, bytearray):
            self._reserve_memory(stream.received_bytes, "the upload")

    def _append_content(self, data: bytes | memoryview) -> None:
        self._content[self._content_length : self._content_length + len(data)] = data
        self._content_length += len(data)

    async def _read_parts(self, content_type: str) -> list[_FormPart]:
        """Parse the multipart body, appending the data of each part to the content."""
        parts: list[_FormPart] = []
        is_complete = False

        def begin_part() -> None:
            if len(parts) == MAX_PARTS:
                raise LimitError("too_large", f"a form may have {MAX_PARTS:,} parts")
            parts.append(_FormPart(start=self._content_length, stop=self._content_length))

        def make_header_callback(pair_index: int) -> Callable[[bytes, int, int], None]:
            def append_header_data(data: bytes, start: int, end: int) -> None:
                parts[-1].headers[-1][pair_index] += data[start:end]

            return append_header_data

        def append_part_data(data: bytes, start: int, end: int) -> None:
            self._append_content(memoryview(data)[start:end])
            parts[-1].stop = self._content_length

        def end_form() -> None:
            nonlocal is_complete
            is_complete = True

        callbacks: Any = {
            "on_part_begin": begin_part,
            "on_header_field": make_header_callback(0),
            "on_header_value": make_header_callback(1),
            "on_header_end": lambda: parts[-1].headers.append([b"", b""]),
            "on_part_data": append_part_data,
            "on_end": end_form,
        }
        try:
            if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
                raise FormParserError("its Content-Type names no boundary")
            await self._read_body(MultipartParser(boundary, callbacks).write)
            if not is_complete:
                raise FormParserError("it is truncated")
        except FormParserError as error:
            raise RequestError("invalid_form", f"the form cannot be read: {error}") from None
        return parts

"""Reads a request body in one pass: JSON or files, and then framed tensors into their blocks."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from opserve_core.errors import RequestError, error_context
from opserve_core.protocol.framing import (
    CHUNK_BYTES,
    JSON_LENGTH_HEADER,
    NPY_MEDIA_TYPE,
    ScatterWriter,
)
from opserve_core.protocol.input_names import group_indices_by_field
from opserve_core.protocol.operands import Operand
from opserve_core.protocol.tensor_files import NamedArray
from opserve_kernels.allocator import align_size
from opserve_service.execution.request import InputSource
from opserve_service.http.body_stream import BodyStream
from opserve_service.http.context import RequestContext
from opserve_service.http.json_body import FRAMING_HINT, JsonReader
from opserve_service.http.uploads import FormFile, Upload
from opserve_service.http.uvicorn_adapter import read_body_directly
from opserve_service.memory.arena import Block
from opserve_service.memory.incoming import IncomingBody


class RequestBody(InputSource):
    """The body of `context`.

    Read its document first, with `read_request`, `read_tensor` or `json.read`. It is then the
    `InputSource` of the framed operands that the document describes.
    """

    _upload: Upload | None = None
    # The names of the inputs that `read_request` took from a form. An unnamed one has "".
    input_names: Sequence[str] = ()

    def __init__(self, context: RequestContext) -> None:
        self._context, self._stream = context, BodyStream(context)
        self._content_type = context.get_header("content-type") or ""
        self._json_length = context.get_length_header(JSON_LENGTH_HEADER)
        self.json = JsonReader(context, self._stream, self._json_length)
        # What the response reports about the uploaded files.
        self.response_fields: dict[str, object] = {}

    @property
    def held_bytes(self) -> int:
        return self._upload.held_bytes if self._upload else 0

    async def read_request[T](self, parse: Callable[[object], T]) -> T:
        """Return `parse` of the JSON. The files of a form are prepended to its tensor lists."""
        if not self._content_type.lower().startswith("multipart/form-data"):
            return await self.json.read(parse)
        upload = self._start_upload()
        text, files = await upload.read_form(self._content_type)
        self._report_tables(upload)
        tensors_by_field = _group_form_tensors(files)
        self.input_names = [tensor.name for tensor in tensors_by_field.get("inputs", ())]

        def parse_with_files(document: object) -> T:
            for name, tensors in tensors_by_field.items():
                if isinstance(document, dict) and isinstance(document.get(name) or [], list):
                    document[name] = [*(x.array for x in tensors), *(document.get(name) or [])]
            return parse(document)

        with error_context("request"):
            self.json.check_length(len(text))
        return await self.json.parse_text(text, parse_with_files)

    async def read_tensor[T](self, parse: Callable[[object], T]) -> T:
        """Return `parse` of the JSON, or of the array in an .npy or CSV body."""
        content_type = self._content_type.lower()
        if content_type.startswith(NPY_MEDIA_TYPE):
            return parse(await self._start_upload().read_npy())
        if content_type.startswith("text/csv"):
            upload = self._start_upload()
            array = await upload.read_csv(content_type)
            self._report_tables(upload)
            return parse(array)
        return await self.json.read(parse)

    def expect_operands(self, operands: Sequence[Operand]) -> None:
        """Reject the body before its payloads are read, if its declared length is wrong."""
        self._framed = sorted([x for x in operands if x.is_framed], key=attrgetter("payload_index"))
        self.is_incomplete = self._stream.has_more
        if self._json_length is None:
            for operand in self._framed:
                if operand.type.nbytes:
                    message = f"{operand.name} is binary, so the request needs {FRAMING_HINT}"
                    raise RequestError("body_length", message)
        elif self._stream.total_bytes is not None:
            _check_payload_length(self._framed, self._stream.total_bytes - self._json_length)

    def copy_payloads(self, blocks: Mapping[str, Block]) -> None:
        """Copy the bytes that arrived with the JSON into `blocks`. Reject too few or too many."""
        if self._framed or self.json.remainder:
            _check_payload_length(self._framed, len(self.json.remainder))
            writer = ScatterWriter([blocks[operand.name].bytes for operand in self._framed])
            writer.write(self.json.remainder)

    async def receive_payloads(self, extra_bytes: int) -> dict[str, Block]:
        """Read the rest of the body into new blocks. Reject it if it is too short or too long."""
        context, stream = self._context, self._stream
        sizes = [operand.type.nbytes for operand in self._framed]
        payload_bytes, required_bytes = sum(sizes), sum(map(align_size, sizes)) + extra_bytes
        memory = context.owner_store.memory
        with IncomingBody(context.service.incoming_bodies, memory, required_bytes) as body:
            prefix = await self._read_until_reservable(body, payload_bytes)
            blocks = body.reserve_blocks(sizes)
            writer = ScatterWriter([block.bytes for block in blocks])
            while prefix:
                writer.write(memoryview(prefix[:CHUNK_BYTES]))
                del prefix[:CHUNK_BYTES]
                if prefix:
                    await asyncio.sleep(0)
            if writer.current_buffer and stream.total_bytes:
                remaining_bytes = payload_bytes - body.received_bytes
                await read_body_directly(context, writer, remaining_bytes, body.add_received_bytes)
            while body.received_bytes <= payload_bytes and (chunk := await stream.read_chunk()):
                body.add_received_bytes(len(chunk))
                writer.write(chunk)
            _check_payload_length(self._framed, body.received_bytes)
            body.charge_up_to(required_bytes)
        return {operand.name: block for operand, block in zip(self._framed, blocks, strict=True)}

    async def _read_until_reservable(self, body: IncomingBody, payload_bytes: int) -> bytearray:
        """Return the first of `payload_bytes`, reading until `body` can reserve the rest.

        That needs no read unless other incomplete bodies have reserved the address space.
        """
        prefix = bytearray(self.json.remainder)
        body.add_received_bytes(len(prefix))
        while not body.can_reserve(payload_bytes - len(prefix)):
            if not (chunk := await self._stream.read_chunk()):
                _check_payload_length(self._framed, len(prefix))
            body.add_received_bytes(len(chunk))
            prefix += chunk
        return prefix

    def _start_upload(self) -> Upload:
        """Return a reader of the body as files, whose memory lives as long as this object."""
        incoming, memory = self._context.service.incoming_bodies, self._context.owner_store.memory
        run_on_thread = self._context.owner_store.run_on_thread
        self._upload = Upload(self._stream, incoming, memory, run_on_thread)
        self._json_length = None
        return self._upload

    def _report_tables(self, upload: Upload) -> None:
        if upload.tables:
            self.response_fields["tables"] = upload.tables


def _group_form_tensors(files: Sequence[FormFile]) -> dict[str, list[NamedArray]]:
    """Return the tensors of `files` for each tensor list of the request.

    The form fields `inputs`, `sens` and `tangents` append to those lists. An input has the name
    that its file gives it, or else that of any other field.
    """
    counters = {"sens": itertools.count(), "tangents": itertools.count()}
    field_names, tensors = [], []
    for field, arrays in files:
        for name, array in arrays:
            field_names.append(f"{field}{next(counters[field])}" if field in counters else field)
            tensors.append(NamedArray(name or ("" if field == "inputs" else field), array))
    return {
        field: [tensors[index] for index in indices]
        for field, indices in group_indices_by_field(field_names).items()
        if indices
    }


def _check_payload_length(operands: Sequence[Operand], payload_bytes: int) -> None:
    """Raise `RequestError` unless the framed `operands` take exactly `payload_bytes`."""
    remaining_bytes = payload_bytes
    for operand in operands:
        if remaining_bytes < operand.type.nbytes:
            raise RequestError(
                "body_length",
                f"the body is too short: {operand.name} needs {operand.type.nbytes} bytes, "
                f"but only {remaining_bytes} are left",
            )
        remaining_bytes -= operand.type.nbytes
    if remaining_bytes:
        last_name = operands[-1].name if operands else "the JSON"
        raise RequestError(
            "body_length", f"the body is too long: {remaining_bytes} bytes follow {last_name}"
        )

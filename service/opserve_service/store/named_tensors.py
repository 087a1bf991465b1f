"""Named tensors: one safetensors file each, loaded into the arena on demand."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from opserve_core.errors import NotFoundError, format_unknown_name
from opserve_core.ir.types import TensorType
from opserve_service.memory.arena import Block, MemoryAccount
from opserve_service.memory.tensors import ResidentTensor
from opserve_service.store.data_directory import EntryDirectory, make_read_error
from opserve_service.store.file_formats import (
    READ_ERRORS,
    read_tensor_file,
    read_tensor_header,
    write_tensor_file,
)


@dataclass
class _IndexEntry:
    """A stored tensor's type and, while it is cached in the arena, the tensor."""

    type: TensorType
    cached_tensor: ResidentTensor[Block] | None = None


class NamedTensors:
    """One owner's persistent tensors, stored in `directory` and cached in `memory`."""

    def __init__(self, directory: EntryDirectory, memory: MemoryAccount) -> None:
        self.directory, self._memory = directory, memory
        self._index: dict[str, _IndexEntry] = {}

    def load_index(self) -> None:
        """Read the name and type of each stored tensor, but not its elements."""
        self._index = dict(self.directory.read_entries(_read_index_entry))

    def get_types(self) -> dict[str, TensorType]:
        """Return the type of each tensor by name, or raise `RequestError` if there is no store.

        It may be called from any thread.
        """
        self.directory.check_available()
        return {name: entry.type for name, entry in self._index.copy().items()}

    def get_total_bytes(self, names: Iterable[str]) -> int:
        """Return the total size of the distinct tensors in `names`, ignoring unknown names."""
        return sum(self._index[name].type.nbytes for name in self._index.keys() & names)

    async def get_tensor(self, name: str) -> ResidentTensor[Block]:
        """Return the tensor `name`, reading it from disk unless it is cached."""
        if tensor := self._get_entry(name).cached_tensor:
            return tensor
        async with self.directory.get_lock(name):
            entry = self._get_entry(name)
            tensor = entry.cached_tensor
            if tensor is None:
                tensor = ResidentTensor(entry.type, *self._memory.allocate([entry.type.nbytes]))
                await asyncio.to_thread(self._read_elements, name, tensor)
                entry.cached_tensor = tensor
            return tensor

    async def put_tensor(self, name: str, tensor: ResidentTensor[Block]) -> None:
        """Durably store `tensor` as `name`, replacing any previous value."""
        async with self.directory.get_lock(name):
            await self.directory.write_entry(
                name, tensor.type.nbytes, lambda path: write_tensor_file(path, name, tensor)
            )
            self._index[name] = _IndexEntry(tensor.type, tensor)

    async def delete_tensor(self, name: str) -> None:
        """Durably delete the tensor `name`, or raise `NotFoundError`."""
        async with self.directory.get_lock(name):
            if not self.directory.is_damaged(name):
                self._get_entry(name)
            await self.directory.remove_entry(name)
            self._index.pop(name, None)

    def evict_tensors(self) -> None:
        """Drop all cached tensors from the arena. Running requests retain those that they use."""
        for entry in self._index.values():
            entry.cached_tensor = None

    def _get_entry(self, name: str) -> _IndexEntry:
        if name not in self._index:
            self.directory.check_readable(name)
            raise NotFoundError("unknown_tensor", format_unknown_name("tensor", name, self._index))
        return self._index[name]

    def _read_elements(self, name: str, destination: ResidentTensor[Block]) -> None:
        """Read the file of `name` into `destination`, or raise `store_failed`."""
        try:
            read_tensor_file(self.directory.get_path(name), name, destination)
        except READ_ERRORS as error:
            raise make_read_error(name, error) from None


def _read_index_entry(path: Path) -> tuple[str, _IndexEntry, int]:
    """Return the name, index entry and size in bytes of the tensor in `path`."""
    header = read_tensor_header(path)
    return header.name, _IndexEntry(header.type), header.type.nbytes

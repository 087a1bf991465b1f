"""Messages between the API process and a worker process, sent over a private socket pair."""

import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

from opserve_core.errors import Error


class LoadProgram(NamedTuple):
    """Makes `program` available to later jobs as `program_id`.

    It is sent as a `SerializedProgram`, and arrives as a `Program`.
    """

    program_id: int
    program: Any


class UnloadProgram(NamedTuple):
    """Removes `program_id`. Jobs that already use it run to completion."""

    program_id: int


class DeviceBufferRef(NamedTuple):
    """A buffer that a GPU stores under `key`, and the `offset` of its copy in the arena, if any."""

    key: int
    nbytes: int
    offset: int | None


class RunJob(NamedTuple):
    """Starts a job that runs `program_id` on `buffers`.

    For the CPU, `buffers` lists the arena offsets of the inputs, outputs and workspace. For a GPU,
    it is a pair of `DeviceBufferRef` lists, the inputs and the outputs; if `program_id` is None,
    the outputs are only copied to the arena. The worker divides its time equally among the
    values of `owner`, which is None for such a copy.
    """

    job_id: int
    program_id: int | None
    buffers: Any
    owner: str | None


class FreeBlocks(NamedTuple):
    """Frees the device memory that is stored under `keys`."""

    keys: list[int]


class CancelJob(NamedTuple):
    """Stops `job_id` at its next yield point. The worker still sends a `JobResult`."""

    job_id: int


class WorkerReady(NamedTuple):
    """Describes a started worker's device. `device_count` counts those of its kind."""

    model: str
    memory_bytes: int = 0
    device_count: int = 1


class StartupFailed(NamedTuple):
    """Reports that the worker cannot run on this machine."""

    reason: str


class JobResult(NamedTuple):
    """Reports that `job_id` has ended, and that the worker will not access its memory again."""

    job_id: int
    compile_seconds: float = 0
    compute_seconds: float = 0
    error: Error | None = None


Message = (
    LoadProgram
    | UnloadProgram
    | RunJob
    | FreeBlocks
    | CancelJob
    | WorkerReady
    | StartupFailed
    | JobResult
)
_MESSAGE_TYPES = get_args(Message)
_LENGTH_PREFIX_BYTES = 8


def encode_message(message: Message) -> bytes:
    """Return `message` as a length-prefixed pickle.

    The pickle holds a plain tuple with a type index, because a class costs a lookup by name.
    """
    type_index = _MESSAGE_TYPES.index(type(message))
    data = pickle.dumps((type_index, *message), pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_LENGTH_PREFIX_BYTES, "little") + data


class MessageDecoder:
    """An incremental decoder for a stream of `encode_message` results."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        """Append `data` to the stream, and yield the messages that it completes."""
        buffer, start = self._buffer, _LENGTH_PREFIX_BYTES
        buffer += data
        while len(buffer) >= (end := start + int.from_bytes(buffer[:start], "little")):
            type_index, *fields = pickle.loads(buffer[start:end])
            del buffer[:end]
            yield _MESSAGE_TYPES[type_index](*fields)

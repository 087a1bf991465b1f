"""The local or remote data of a tensor, and the requests that run ops and graphs on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opserve._client.base import Reply
from opserve._client.clients import Client
from opserve._client.default import get_current_client, has_current_client
from opserve._client.ref import Ref
from opserve._context import get_active_client, get_context, get_explicit_device
from opserve_core.dtypes import Array, DType, Number
from opserve_core.errors import NotFoundError
from opserve_core.ir.types import TensorType
from opserve_core.protocol.json_encoder import RawJson
from opserve_core.protocol.options import Mode

# Fetching this many bytes takes about as long as fetching one, and they are cheap to cache.
_MAX_CACHED_BYTES = 1 << 16


class _RemoteTensor(NamedTuple):
    """A kept tensor, and the client that holds its lease."""

    client: Client
    ref: Ref

    def is_available(self) -> bool:
        return not self.client.state.is_closed


@dataclass(eq=False)
class TensorStorage:
    """A tensor's elements, located in a local array or in a service.

    With `send_inline`, the array is sent in each request that uses it. Otherwise it is uploaded
    once per client that uses it, and stays readable while any of those clients is open.
    """

    type: TensorType
    location: Array | _RemoteTensor
    send_inline: bool = False
    device: str = "cpu"
    replicas: list[_RemoteTensor] = field(default_factory=list)
    # True once the elements have been fetched or sent to the service as an operand.
    was_read: bool = False
    _cached_array: Array | None = None
    # A local copy from which the tensor is uploaded again if the service loses it.
    _backup_array: Array | None = None

    @classmethod
    def from_array(cls, array: Array, *, send_inline: bool = False) -> "TensorStorage":
        """Return storage for `array`, uploading it now unless `send_inline` is set.

        If the upload would start a private service, which may go unused, `array` is copied instead.
        """
        storage = cls(TensorType(DType.from_array(array), array.shape), array, send_inline)
        storage.device = get_context().device
        if not send_inline and has_current_client():
            storage.to_request_input(get_current_client())
        elif not send_inline:
            storage.location = array.copy()
        return storage

    @classmethod
    def from_ref(cls, ref: Ref) -> "TensorStorage":
        """Return a snapshot of `ref`. The service shares its memory, so no data is transferred."""
        client = get_current_client()
        return _wrap_ref(client, client.keep_tensor(ref), "cpu")

    def make_resident(self) -> None:
        """Upload an inline array at its next use only, and again if the service loses it."""
        if self.send_inline and not isinstance(self.location, _RemoteTensor):
            self.send_inline, self._backup_array = False, self.location

    def restore_backup(self) -> bool:
        """Forget the uploads of a resident array, and return whether this is one."""
        if self._backup_array is not None:
            self.location, self.replicas = self._backup_array, []
        return self._backup_array is not None

    def to_numpy(self) -> Array:
        """Return the elements in a new array, fetching them if they are remote."""
        self.was_read = True
        if self._backup_array is not None:
            return self._backup_array.copy()
        if not isinstance(self.location, _RemoteTensor):
            return self.location.copy()
        available = filter(_RemoteTensor.is_available, [self.location, *self.replicas])
        client, ref = next(available, self.location)
        active_client = get_active_client()
        if isinstance(active_client, Client) and active_client.state is client.state:
            client = active_client  # Its timeout applies, not that of the op that made the tensor.
        array: Array = client.get_tensor(ref) if ref.data is None else ref.data.copy()
        return array

    def read_element(self, index: Sequence[object]) -> "TensorStorage | None":
        """Return the element at `index` of a small tensor, which is fetched once and cached.

        Return None if the tensor is large, if `index` is not one valid integer per axis, or if the
        context requests another device.
        """
        shape = self.type.shape
        if self.type.nbytes > _MAX_CACHED_BYTES or get_explicit_device() not in (None, self.device):
            return None
        valid_indices = [
            i
            for i, length in zip(index, shape, strict=False)
            if type(i) is int and -length <= i < length
        ]
        if not len(valid_indices) == len(index) == len(shape):
            return None
        if self._cached_array is None:
            self._cached_array = self.to_numpy()
        element = np.array(self._cached_array[tuple(valid_indices)])
        element_type = TensorType(self.type.dtype, ())
        return TensorStorage(element_type, element, send_inline=True, device=self.device)

    def to_request_input(self, client: Client) -> Array | Ref:
        """Return the array or Ref for a request of `client`, uploading the data if necessary."""
        location, self.was_read = self.location, True
        for remote in [location, *self.replicas] if isinstance(location, _RemoteTensor) else []:
            if remote.client.state is client.state:
                return remote.ref
        array = self.to_numpy() if isinstance(location, _RemoteTensor) else location
        if self.send_inline:
            return array
        uploaded = _RemoteTensor(client, client.keep_tensor(array))
        if isinstance(location, _RemoteTensor):
            self.replicas = [*filter(_RemoteTensor.is_available, self.replicas), uploaded]
        else:
            self.location = uploaded
        return uploaded.ref


# An evaluated operand: a tensor's storage, or a weak scalar.
Operand = TensorStorage | Number


def run_op(op: str, operands: Sequence[Operand], attrs: Mapping[str, Any]) -> list[TensorStorage]:
    """Run the op named `op` in the current context. Its outputs stay in the service."""
    client = _configure_client(get_context().mode, operands)
    return _wrap_outputs(client, client.call(op, _to_request_inputs(client, operands), attrs))


def run_graph(graph_json: bytes, operands: Sequence[Operand], mode: Mode) -> list[TensorStorage]:
    """Run `graph_json` on `operands`. Later calls send only its hash, while the service has it."""
    client = _configure_client(mode, operands)
    try:
        return _send_graph(client, graph_json, operands)
    except NotFoundError as error:
        is_lost = error.code in ("unknown_tensor", "tensor_lost")
        storages = [x for x in operands if isinstance(x, TensorStorage)]
        if not is_lost or not sum(storage.restore_backup() for storage in storages):
            raise
    return _send_graph(client, graph_json, operands)


def _send_graph(
    client: Client, graph_json: bytes, operands: Sequence[Operand]
) -> list[TensorStorage]:
    inputs, graph_hashes = _to_request_inputs(client, operands), client.state.graph_hashes
    if graph_hash := graph_hashes.get(graph_json):
        try:
            return _wrap_outputs(client, client.call(RawJson(f'"{graph_hash}"'.encode()), inputs))
        except NotFoundError as error:
            if error.code != "unknown_graph":
                raise
    reply = client.call(RawJson(graph_json), inputs)
    graph_hashes.put(graph_json, reply.graph_hash)
    return _wrap_outputs(client, reply)


def _configure_client(mode: Mode, operands: Sequence[Operand]) -> Client:
    """Return a client that keeps outputs, on the explicit device or else that of `operands`."""
    gpu_devices = (x.device for x in operands if isinstance(x, TensorStorage) and x.device != "cpu")
    device = get_explicit_device() or next(gpu_devices, "cpu")
    return get_current_client().options(mode=mode, device=device, keep=True, peek=True)


def _to_request_inputs(client: Client, operands: Sequence[Operand]) -> list[Array | Ref | Number]:
    return [x.to_request_input(client) if isinstance(x, TensorStorage) else x for x in operands]


def _wrap_outputs(client: Client, reply: Reply) -> list[TensorStorage]:
    return [_wrap_ref(client, ref, reply.device) for ref in reply.outputs]


def _wrap_ref(client: Client, ref: Any, device: str) -> TensorStorage:
    """Return storage for a `ref` that the service returned, which has a dtype and a shape."""
    tensor_type = TensorType(DType.from_array(ref), ref.shape)
    return TensorStorage(tensor_type, _RemoteTensor(client, ref), device=device)

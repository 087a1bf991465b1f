"""One method per route, shared by the blocking and asynchronous clients."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote

from opserve._client.encoding import RequestBody, encode_graph
from opserve._client.ref import Ref
from opserve._client.state import ClientState, RequestSpec
from opserve._transport.retry import DEFAULT_RETRY_TIMEOUT, RetryState
from opserve_core.dtypes import DType
from opserve_core.protocol.json_encoder import RawJson
from opserve_core.protocol.json_values import to_json_value
from opserve_core.protocol.options import GRAPH_HEADER
from opserve_core.protocol.timings import SERVER_TIMING_HEADER, Timings

# The name of an op or a stored graph, or a graph as a mapping or as serialized JSON.
Target = str | Mapping[str, Any] | RawJson
Axes = int | Sequence[int | None]


@dataclass(frozen=True)
class Reply:
    """The outputs of a run, and the metadata of its response."""

    outputs: tuple[Any, ...]
    device: str
    mode: str
    timings: Timings
    graph_hash: str | None = None


class BaseClient[R]:
    """The calls of a client. `R` is their return type: the result, or an awaitable of it.

    An input is an array-like, a Ref, or a Python number, which is a weak scalar. Extra keywords are
    the op's attrs. A single result is returned as it is, and several as a tuple.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        retry_seconds: float = DEFAULT_RETRY_TIMEOUT,
    ) -> None:
        self.state = ClientState(url, api_key)
        self.url, self.api_key = self.state.url, self.state.api_key
        self._retry_seconds = retry_seconds
        self._is_derived = False
        self._request_fields: dict[str, Any] = {}
        self._binary = True
        self._timeout: float | None = None

    def _send_request(self, spec: RequestSpec) -> R:
        """Send `spec`, with retries, and decode its response."""
        raise NotImplementedError

    def _create_retry_state(self, spec: RequestSpec) -> RetryState:
        return RetryState(0 if spec.is_health_check else self._retry_seconds, self._timeout)

    def options(
        self,
        *,
        device: str | None = None,
        mode: str | None = None,
        timeout: float | None = None,
        keep: bool | None = None,
        peek: bool | None = None,
        binary: bool | None = None,
    ) -> Self:
        """Return a client that shares these connections and has other defaults.

        With `keep`, outputs stay in the service and are returned as Refs. With `peek` as well, the
        Ref of a one-element tensor has its `data`. `binary=False` sends tensors as JSON. `timeout`
        bounds each call in seconds, including its retries.
        """
        fields = {"device": device, "mode": mode, "timeout": timeout, "keep": keep, "peek": peek}
        derived = self._derive_client(
            **{name: value for name, value in fields.items() if value is not None}
        )
        derived._binary = self._binary if binary is None else binary
        if timeout is not None:
            seconds = derived._request_fields["timeout"]
            is_valid = isinstance(seconds, float | int) and seconds > 0
            derived._timeout = seconds if is_valid else None  # The service rejects any other.
        return derived

    def vmap(self, in_axes: Axes = 0, out_axes: int | Sequence[int] = 0) -> Self:
        """Return a client that maps each call over `in_axes` and stacks outputs along `out_axes`.

        Chained calls nest, outermost first.
        """
        level = {"in_axes": in_axes, "out_axes": out_axes}
        return self._derive_client(vmap=[*self._request_fields.get("vmap", ()), level])

    def _derive_client(self, **fields: Any) -> Self:
        derived = object.__new__(type(self))
        request_fields = self._request_fields | to_json_value(fields)
        vars(derived).update(vars(self), _request_fields=request_fields, _is_derived=True)
        return derived

    def run(self, op: Target, /, *inputs: Any, **attrs: Any) -> R:
        """Return the outputs of `op`, which is an op's name, a stored graph's name or a graph."""
        return self._run_target(op, inputs, attrs)

    def grad(
        self, op: Target, /, *inputs: Any, sens: Any = None, wrt: Axes | None = None, **attrs: Any
    ) -> R:
        """Return the gradients for the inputs in `wrt`. `sens` is a cotangent, or a tuple."""
        return self._run_target(op, inputs, attrs, "grad", wrt, sens=_to_tensor_sequence(sens))

    def value_and_grad(
        self, op: Target, /, *inputs: Any, sens: Any = None, wrt: Axes | None = None, **attrs: Any
    ) -> R:
        """Return the outputs of `op`, followed by the gradients that `grad` returns."""
        cotangents = _to_tensor_sequence(sens)
        return self._run_target(op, inputs, attrs, "value_and_grad", wrt, sens=cotangents)

    def jvp(
        self, op: Target, /, *inputs: Any, tangents: Any, wrt: Axes | None = None, **attrs: Any
    ) -> R:
        """Return the outputs of `op`, followed by the tangents of the floating-point ones.

        `tangents` is one tensor, or a tuple with one for each input in `wrt`.
        """
        tangents = _to_tensor_sequence(tangents)
        return self._run_target(op, inputs, attrs, "jvp", wrt, tangents=tangents)

    def call(
        self,
        op: Target,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any] | None = None,
        kind: str = "forward",
        *,
        sens: Sequence[Any] | None = None,
        tangents: Sequence[Any] | None = None,
        wrt: Axes | None = None,
    ) -> R:
        """Send a request of any `kind`, and return a `Reply` with its outputs and metadata."""
        return self._run_target(
            op, inputs, attrs or {}, kind, wrt, return_reply=True, sens=sens, tangents=tangents
        )

    def ops(self) -> R:
        """Return a description of each op."""
        return self._get_document("/v1/ops", "ops")

    def op(self, name: str) -> R:
        """Return the `doc`, `inputs` and `attrs` of the op `name`."""
        return self._get_document(f"/v1/ops/{_quote_path_segment(name)}")

    def devices(self) -> R:
        """Return a description of each device."""
        return self._get_document("/v1/devices", "devices")

    def limits(self) -> R:
        """Return the service's limits, keyed by setting name."""
        return self._get_document("/v1/limits")

    def metrics(self) -> R:
        """Return the metrics in Prometheus's text format."""
        return self._get_document("/metrics")

    def tensors(self) -> R:
        """Return the name, dtype and shape of each named or kept tensor."""
        return self._get_document("/v1/tensors", "tensors")

    def put_tensor(self, name: str, tensor: Any) -> R:
        """Store `tensor`, an array or a kept tensor, persistently as `name`. Return its Ref."""

        def decode_ref(metadata: Any, _: object) -> Ref:
            return Ref(name, DType(metadata["dtype"]).numpy, tuple(metadata["shape"]))

        return self._upload_tensor("PUT", _build_tensor_path(name), tensor, decode_ref)

    def keep_tensor(self, tensor: Any) -> R:
        """Upload `tensor` and return its Ref. The service keeps it while that Ref is alive."""
        return self._upload_tensor("POST", "/v1/tensors", tensor, self.state.decode_tensor)

    def get_tensor(self, name: str | Ref) -> R:
        """Return the named or kept tensor `name` as an array."""
        path = _build_tensor_path(name)
        return self._send_request(RequestSpec("GET", path, self.state.decode_tensor, None, name))

    def delete_tensor(self, name: str | Ref) -> R:
        """Delete the named or kept tensor `name`."""
        return self._send_request(RequestSpec("DELETE", _build_tensor_path(name), lambda *_: None))

    def graphs(self) -> R:
        """Return the name of each stored graph."""
        return self._get_document("/v1/graphs", "graphs")

    def put_graph(self, name: str, graph: Mapping[str, Any]) -> R:
        """Store `graph` persistently as `name`, which is then valid wherever an op's name is."""
        body = RequestBody(binary=False).set_header(encode_graph(graph))
        path = _build_graph_path(name)
        return self._send_request(RequestSpec("PUT", path, lambda *_: None, body))

    def get_graph(self, name: str) -> R:
        """Return the stored graph `name`."""
        return self._get_document(_build_graph_path(name))

    def delete_graph(self, name: str) -> R:
        """Delete the stored graph `name`."""
        return self._send_request(RequestSpec("DELETE", _build_graph_path(name), lambda *_: None))

    def live(self) -> R:
        """Return True if the service is running, or else raise an `Error` with the reason."""
        return self._check_health("/health/live")

    def ready(self) -> R:
        """Return True if the service can run ops now, or else raise an `Error` with the reason."""
        return self._check_health("/health/ready")

    def _check_health(self, path: str) -> R:
        return self._send_request(RequestSpec("GET", path, lambda *_: True, is_health_check=True))

    def _upload_tensor(
        self, method: str, path: str, tensor: Any, decode: Callable[[Any, Mapping[str, str]], Any]
    ) -> R:
        body = RequestBody(self._binary)
        body.set_header(body.add_tensor("the tensor", tensor))
        spec = RequestSpec(method, path, decode, body, tensor, keeps_tensors=method == "POST")
        return self._send_request(spec)

    def _get_document(self, path: str, key: str | None = None) -> R:
        """Return the document at `path`, or only its field `key`."""
        spec = RequestSpec("GET", path, lambda document, _: document[key] if key else document)
        return self._send_request(spec)

    def _run_target(
        self,
        op: Target,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any],
        kind: str = "forward",
        wrt: Axes | None = None,
        *,
        return_reply: bool = False,
        **seeds: Sequence[Any] | None,
    ) -> R:
        """Send a run request for `op`. `seeds` are its `sens` and `tangents` fields."""
        body, request = RequestBody(self._binary), {**self._request_fields, "kind": kind}
        inputs = unpack_variadic_inputs(op, inputs)
        if attrs:
            request["attrs"] = to_json_value(dict(attrs))
        if wrt is not None:
            request["wrt"] = [wrt] if isinstance(wrt := to_json_value(wrt), int) else wrt
        for field, tensors in {"inputs": inputs, **seeds}.items():
            if tensors is not None:
                request[field] = [
                    body.add_tensor(f"{field}[{i}]", tensor) for i, tensor in enumerate(tensors)
                ]
        if not isinstance(op, str):
            request["graph"] = encode_graph(op)

        def decode_outputs(document: Any, headers: Mapping[str, str]) -> Any:
            outputs = tuple([self.state.decode_tensor(y, headers) for y in document["outputs"]])
            if not return_reply:
                return outputs[0] if len(outputs) == 1 else outputs
            timings = Timings.from_header(headers.get(SERVER_TIMING_HEADER, ""))
            graph_hash = headers.get(GRAPH_HEADER)
            return Reply(outputs, document["device"], document["mode"], timings, graph_hash)

        path = f"/v1/ops/{_quote_path_segment(op)}" if isinstance(op, str) else "/v1/run"
        body, references, keep = body.set_header(request), (op, inputs, seeds), request.get("keep")
        return self._send_request(
            RequestSpec("POST", path, decode_outputs, body, references, keeps_tensors=bool(keep))
        )


def unpack_variadic_inputs(op: Target, inputs: Sequence[Any]) -> Sequence[Any]:
    """Unpack `inputs` if it is one list of arrays and `op` is variadic, as in NumPy's `concat`."""
    is_single_list = len(inputs) == 1 and isinstance(inputs[0], list | tuple)
    if not (is_single_list and isinstance(op, str) and any(hasattr(x, "shape") for x in inputs[0])):
        return inputs
    from opserve_core.ops import OPS  # Slow to import, and rarely needed.

    return list(inputs[0]) if op in OPS and OPS[op].variadic_input else inputs


def _build_tensor_path(name: str | Ref) -> str:
    return f"/v1/tensors/{_quote_path_segment(name.name if isinstance(name, Ref) else name)}"


def _build_graph_path(name: str) -> str:
    return f"/v1/graphs/{_quote_path_segment(name)}"


@functools.lru_cache(256)
def _quote_path_segment(name: str) -> str:
    """Percent-encode `name` as one path segment, even if it has slashes or is a dot segment."""
    return quote(name, safe="").replace(".", "%2E")


def _to_tensor_sequence(value: Any) -> Sequence[Any] | None:
    """Wrap `value` in a list, unless it is None, a tuple, or a list of non-scalar arrays."""
    is_array_list = (
        isinstance(value, list) and value and all(getattr(x, "shape", ()) for x in value)
    )
    return value if value is None or isinstance(value, tuple) or is_array_list else [value]

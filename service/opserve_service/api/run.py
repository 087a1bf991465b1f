"""The routes that run an op or a graph."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from fastapi import Response

from opserve_core.ops import Op
from opserve_core.protocol.framing import BINARY_MEDIA_TYPE
from opserve_core.protocol.options import GRAPH_HEADER
from opserve_core.protocol.schemas import GraphRequest, RunReply, RunRequest
from opserve_core.protocol.timings import SERVER_TIMING_HEADER
from opserve_service.execution.executor import find_target
from opserve_service.execution.request import (
    ParsedRequest,
    bind_request_inputs,
    get_input_signature,
    parse_graph_request,
    parse_run_request,
)
from opserve_service.graphs.model import Graph
from opserve_service.http.cancellation import CancellationScope
from opserve_service.http.context import RequestContext, RequestContextDependency
from opserve_service.http.json_arrays import make_array_fragment
from opserve_service.http.responses import (
    build_tensor_response,
    describe_tensor,
    describe_type,
    estimate_json_response_bytes,
    lease_tensors,
    make_lease_response,
    negotiate_media_type,
)
from opserve_service.http.routing import NAME_PARAMETER, RouteTable
from opserve_service.http.tensor_body import RequestBody
from opserve_service.memory.tensors import ResidentTensor
from opserve_service.store.owners import OwnerStore

table = RouteTable("run")


@table.add_route(
    "POST", "/v1/ops/{op}", is_direct=True, request_model=RunRequest, response_model=RunReply
)
async def run_op(context: RequestContextDependency, op: str) -> Response:
    """Run one op, or a derivative of it, under any number of maps.

    For the binary framing, follow the JSON with the bytes of each tensor that has `nbytes`, and
    put the JSON's length in `Inference-Header-Content-Length`. `Accept: application/octet-stream`
    requests the response in the same framing.
    """
    return await _run_and_respond(context, await find_target(context.owner_store, op))


@table.add_route(
    "POST", "/v1/run", is_direct=True, request_model=GraphRequest, response_model=RunReply
)
async def run_graph(context: RequestContextDependency) -> Response:
    """Run the graph in the request."""
    return await _run_and_respond(context, None)


@table.add_route(
    "POST",
    f"/v1/graphs/{NAME_PARAMETER}",
    is_direct=True,
    request_model=RunRequest,
    response_model=RunReply,
)
async def run_stored_graph(context: RequestContextDependency, name: str) -> Response:
    """Run a stored graph, as if it were an op."""
    return await _run_and_respond(context, await context.owner_store.stored_graphs.get_graph(name))


@cache
def _get_graph_request_parser(max_nodes: int) -> Callable[[object], ParsedRequest]:
    """Return the same callable for each `max_nodes`, since the parse cache is keyed by it."""
    return partial(parse_graph_request, max_nodes=max_nodes)


async def _run_and_respond(context: RequestContext, target: Op | Graph | None) -> Response:
    """Run `target`, or the request's own graph if it is None, and return the outputs."""
    service, owner_store = context.service, context.owner_store
    body, headers = RequestBody(context), {}
    if target is None:
        request = await body.read_request(_get_graph_request_parser(service.settings.graph_nodes))
        target = _resolve_graph(owner_store, request)
        headers[GRAPH_HEADER] = target.digest
    else:
        request = await body.read_request(parse_run_request)
    if body.input_names:
        request = bind_request_inputs(request, get_input_signature(target), body.input_names)

    options = request.options
    is_binary = negotiate_media_type(context.get_header("accept")) == BINARY_MEDIA_TYPE
    is_inline = not (is_binary or options.keep)
    estimator = partial(estimate_json_response_bytes, owner_store.memory) if is_inline else None
    async with CancellationScope(context, options.timeout):
        result = await service.executor.run_request(target, request, owner_store, body, estimator)

    outputs = result.outputs
    headers[SERVER_TIMING_HEADER] = result.timings.format_header()
    if options.keep:
        leases = zip(lease_tensors(context, outputs), outputs, strict=True)
        descriptions = [_describe_kept_output(ref, y, options.peek) for ref, y in leases]
    else:
        descriptions = [describe_tensor(y, binary=is_binary) for y in outputs]
    document = {
        "outputs": descriptions,
        "device": result.device,
        "mode": options.mode,
        **body.response_fields,
    }
    if options.keep:
        return make_lease_response(context, document, headers)
    if is_binary:
        return await build_tensor_response(context, document, headers, framed=outputs)
    return await build_tensor_response(
        context, document, headers, inline=outputs, reservations=[result.response_reservation]
    )


def _resolve_graph(owner_store: OwnerStore, request: ParsedRequest) -> Graph:
    """Return the graph of `request`: a recent one by its digest, or an inline one, now cached."""
    if isinstance(request.graph, str):
        return owner_store.recent_graphs.get_graph(request.graph)
    assert request.graph
    owner_store.recent_graphs.add_graph(request.graph)
    return request.graph


def _describe_kept_output(ref: str, tensor: ResidentTensor[Any], peek: bool) -> dict[str, Any]:
    """Return the JSON object of `tensor`, kept as `ref`. `peek` adds a single element's value."""
    description = {"ref": ref, **describe_type(tensor.type)}
    if peek and tensor.type.nbytes == tensor.type.dtype.itemsize:
        description["data"] = make_array_fragment(tensor.array)
    return description

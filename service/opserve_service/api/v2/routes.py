"""The routes of the Open Inference Protocol, where every op and stored graph is a model."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import orjson
from fastapi import Response

from opserve_core.errors import NotFoundError, format_value
from opserve_core.ir.types import TensorType
from opserve_core.ops import OPS, Op
from opserve_core.protocol.input_names import InputSignature
from opserve_core.protocol.schemas import validate_schema
from opserve_core.protocol.timings import SERVER_TIMING_HEADER
from opserve_service.api import system
from opserve_service.api.listing import make_list_response, sort_names
from opserve_service.api.v2.metadata import (
    MODEL_VERSION,
    build_model_config,
    build_model_metadata,
)
from opserve_service.api.v2.schemas import DATATYPES, InferRequest
from opserve_service.execution.executor import find_target
from opserve_service.execution.request import ParsedRequest, get_input_signature
from opserve_service.graphs.model import Graph
from opserve_service.http.cancellation import CancellationScope
from opserve_service.http.context import RequestContext, RequestContextDependency
from opserve_service.http.responses import (
    DATA_PLACEHOLDER,
    BufferResponse,
    build_tensor_response,
    estimate_json_response_bytes,
)
from opserve_service.http.routing import Route, RouteTable
from opserve_service.http.tensor_body import RequestBody

table = RouteTable("Open Inference Protocol", prefix="/v2")


@table.add_route("GET", "/health/live")
async def server_live() -> dict[str, bool]:
    """Report that the service is running."""
    return {"live": True}


@table.add_route("GET", "/health/ready")
async def server_ready(context: RequestContextDependency) -> dict[str, bool]:
    """Report that the service can run requests, or return 503."""
    await system.ready(context)
    return {"live": True, "ready": True}


@table.add_route("GET", "")
async def server_metadata() -> dict[str, Any]:
    """Return the service's name, version and protocol extensions."""
    extensions = ["binary_tensor_data", "model_configuration"]
    return {"name": "opserve", "version": version("opserve"), "extensions": extensions}


@table.add_route("POST", "/repository/index", response_model=list[dict[str, str]])
async def list_models(context: RequestContextDependency) -> Response:
    """List every op and stored graph as a model."""
    graph_names = context.owner_store.stored_graphs.list_names()
    return await context.owner_store.run_on_thread(
        lambda: make_list_response(
            {"name": name, "version": MODEL_VERSION, "state": "READY"}
            for name in itertools.chain(sorted(OPS), sort_names(graph_names))
        )
    )


@table.add_route("GET", "/models/{name}", response_model=dict[str, Any])
async def model_metadata(context: RequestContextDependency, name: str) -> Response:
    """Return one example signature. A model accepts any dtypes and shapes that its op does."""
    return await _make_model_response(context, name, build_model_metadata)


@table.add_route("GET", "/models/{name}/config", response_model=dict[str, Any])
async def model_config(context: RequestContextDependency, name: str) -> Response:
    """Return the model's metadata in the format that Triton's tools read."""
    return await _make_model_response(context, name, build_model_config)


async def _make_model_response(
    context: RequestContext, name: str, build_document: Callable[[str, Op | Graph], object]
) -> Response:
    """Return `build_document` of the model `name`, which may have any number of inputs."""
    target = await find_target(context.owner_store, name)
    return await context.owner_store.run_on_thread(
        lambda: BufferResponse([orjson.dumps(build_document(name, target))], {})
    )


@table.add_route("GET", "/models/{name}/ready")
async def model_ready(context: RequestContextDependency, name: str) -> dict[str, Any]:
    """Report that the model exists and that the service can run it."""
    await find_target(context.owner_store, name)
    await system.ready(context)
    return {"name": name, "ready": True}


@table.add_route("POST", "/models/{name}/infer", is_direct=True, request_model=InferRequest)
async def infer(context: RequestContextDependency, name: str) -> Response:
    """Run a model. Inputs bind by name if they have the model's names, and else by position."""
    target, body = await find_target(context.owner_store, name), RequestBody(context)
    inference, request = await body.json.read(_InferRequestParser(get_input_signature(target)))

    def estimate_response_bytes(types: Sequence[TensorType]) -> int:
        selected = inference.select_outputs(len(types))
        return estimate_json_response_bytes(
            context.owner_store.memory, [types[i] for i, is_binary in selected if not is_binary]
        )

    async with CancellationScope(context, request.options.timeout):
        result = await context.service.executor.run_request(
            target, request, context.owner_store, body, estimate_response_bytes
        )
    descriptions, inline, framed = [], [], []
    for index, is_binary in inference.select_outputs(len(result.outputs)):
        tensor = result.outputs[index]
        tensor_type = tensor.type
        metadata = {
            "name": f"output{index}",
            "datatype": DATATYPES[tensor_type.dtype],
            "shape": tensor_type.shape,
        }
        if is_binary:
            descriptions.append(
                {**metadata, "parameters": {"binary_data_size": tensor_type.nbytes}}
            )
            framed.append(tensor)
        else:
            descriptions.append({**metadata, "data": DATA_PLACEHOLDER})
            inline.append(tensor)
    document = {"model_name": name, "model_version": MODEL_VERSION, "outputs": descriptions}
    if inference.id is not None:
        document["id"] = inference.id
    headers = {SERVER_TIMING_HEADER: result.timings.format_header()}
    return await build_tensor_response(
        context,
        document,
        headers,
        inline=inline,
        framed=framed or None,
        reservations=[result.response_reservation],
    )


@dataclass(frozen=True)
class _InferRequestParser:
    """Parses requests to a model. Parsers of one `signature` are equal, and so share a cache."""

    signature: InputSignature

    def __call__(self, document: object) -> tuple[InferRequest, ParsedRequest]:
        """Validate `document` as an inference request, and return it with its /v1 equivalent."""
        inference = validate_schema(InferRequest, document)
        request = inference.to_run_request(self.signature)
        inference.inputs = []
        return inference, request


def _add_versioned_route(route: Route) -> None:
    """Serve a model's `route` under `/versions/{number}` too, without documenting it again."""

    async def handle_request(context: RequestContextDependency, name: str, number: str) -> Any:
        if number != MODEL_VERSION:
            message = f"a model has only version {MODEL_VERSION}, not {format_value(number)}"
            raise NotFoundError("unknown_version", message)
        return await route.handler(context, name)

    path = route.path.replace("{name}", "{name}/versions/{number}")
    options = {"include_in_schema": False}
    table.routes.append(replace(route, path=path, handler=handle_request, fastapi_options=options))


for _route in [route for route in table.routes if "{name}" in route.path]:
    _add_versioned_route(_route)

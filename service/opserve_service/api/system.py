"""The routes for the op list, devices, limits, metrics and health."""

import functools

from fastapi import Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from opserve_core.errors import UnavailableError
from opserve_core.ops import OPS, lookup_op
from opserve_core.protocol.op_info import describe_op
from opserve_core.protocol.schemas import DeviceInfo, DeviceList, Health, OpInfo, OpList
from opserve_service.api.static_document import StaticDocument
from opserve_service.http.context import RequestContextDependency
from opserve_service.http.routing import RouteTable

table = RouteTable("catalogue")


@table.add_route("GET", "/v1/ops", response_model=OpList)
async def list_ops() -> Response:
    """List every op, with its inputs and attrs."""
    return await _op_list.make_response()


@table.add_route("GET", "/v1/ops/{op}")
async def get_op(op: str) -> OpInfo:
    """Return one op's description, inputs and attrs, with an example."""
    return _build_op_info(op)


@table.add_route("GET", "/v1/devices")
async def list_devices(context: RequestContextDependency) -> DeviceList:
    """List the devices that a request may name."""
    statuses = await context.service.devices.discover_devices()
    return DeviceList(devices=[DeviceInfo(**status._asdict()) for status in statuses])


@table.add_route("GET", "/v1/limits")
async def list_limits(context: RequestContextDependency) -> dict[str, int]:
    """Return each limit that applies to the owner of the API key, by name."""
    return context.service.get_limits(context.owner_store.owner)


@table.add_route("GET", "/metrics", response_class=PlainTextResponse, tags=["health"])
async def metrics(context: RequestContextDependency) -> Response:
    """Return the metrics in the Prometheus text format."""
    return Response(context.service.metrics.render_text(), media_type=CONTENT_TYPE_LATEST)


@table.add_route("GET", "/health/live", tags=["health"])
async def live() -> Health:
    """Return 200 whenever the service is running."""
    return Health(status="live")


@table.add_route("GET", "/health/ready", tags=["health"])
async def ready(context: RequestContextDependency) -> Health:
    """Return 200 if a CPU worker is running, and otherwise 503."""
    if not any(x.ready and x.name == "cpu" for x in context.service.devices.get_statuses()):
        raise UnavailableError("not_ready", "no CPU worker is running; one is being started")
    return Health(status="ready")


@functools.cache
def _build_op_info(name: str) -> OpInfo:
    return OpInfo.model_validate(describe_op(lookup_op(name)))


_op_list = StaticDocument(
    lambda: OpList(ops=[_build_op_info(name) for name in sorted(OPS)]).model_dump(
        mode="json", by_alias=True
    )
)

"""The routes for stored graphs."""

import orjson
from fastapi import Response

from opserve_core.errors import error_context
from opserve_core.protocol.schemas import GraphInfo, GraphList, GraphObject
from opserve_service.api.listing import make_list_response, sort_names
from opserve_service.graphs.parser import parse_graph
from opserve_service.http.context import RequestContextDependency
from opserve_service.http.responses import BufferResponse
from opserve_service.http.routing import NAME_PARAMETER, RouteTable
from opserve_service.http.tensor_body import RequestBody
from opserve_service.store.file_formats import serialize_graph

table = RouteTable("graphs")


@table.add_route("GET", "/v1/graphs", response_model=GraphList)
async def list_graphs(context: RequestContextDependency) -> Response:
    """List the stored graphs."""
    context.owner_store.stored_graphs.directory.check_available()
    names = context.owner_store.stored_graphs.list_names()
    return await context.owner_store.run_on_thread(
        lambda: make_list_response(({"name": name} for name in sort_names(names)), "graphs")
    )


@table.add_route(
    "PUT",
    f"/v1/graphs/{NAME_PARAMETER}",
    is_direct=True,
    request_model=GraphObject,
    response_model=GraphInfo,
)
async def put_graph(context: RequestContextDependency, name: str) -> Response:
    """Validate a graph and store it. It is on disk before the response is sent."""
    owner_store = context.owner_store
    owner_store.stored_graphs.check_name(name)
    body, max_nodes = RequestBody(context), context.service.settings.graph_nodes
    with error_context("graph"):
        graph, text = await body.json.read(
            lambda document: (parse_graph(document, max_nodes), serialize_graph(document))
        )
    body.expect_operands([])
    await owner_store.stored_graphs.put_graph(name, graph, text)
    return BufferResponse([orjson.dumps({"name": name})], {})


@table.add_route("GET", f"/v1/graphs/{NAME_PARAMETER}", is_direct=True, response_model=GraphObject)
async def get_graph(context: RequestContextDependency, name: str) -> Response:
    """Return a stored graph as it was submitted."""
    text = await context.owner_store.stored_graphs.read_json(name)
    return BufferResponse([text], {}, reservations=context.owner_store.memory.allocate([len(text)]))


@table.add_route("DELETE", f"/v1/graphs/{NAME_PARAMETER}")
async def delete_graph(context: RequestContextDependency, name: str) -> dict[str, str]:
    """Delete a stored graph. Running requests that use it are not affected."""
    await context.owner_store.stored_graphs.delete_graph(name)
    return {"deleted": name}

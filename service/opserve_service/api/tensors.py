"""The routes for named tensors, leased tensors and their leases."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

import orjson
from fastapi import Response

from opserve_core.dtypes import cast_scalar
from opserve_core.errors import error_context
from opserve_core.protocol.framing import BINARY_MEDIA_TYPE, JSON_MEDIA_TYPE, NPY_MEDIA_TYPE
from opserve_core.protocol.operands import Operand, OperandReference, parse_operand
from opserve_core.protocol.schemas import (
    Leases,
    TensorInfo,
    TensorList,
    TensorObject,
    validate_schema,
)
from opserve_core.protocol.tensor_files import build_npy_header
from opserve_kernels.allocator import align_size
from opserve_service.api.listing import make_list_response, sort_names
from opserve_service.execution.operands import (
    fetch_stored_tensor,
    load_operands,
    receive_operands,
    resolve_reference,
)
from opserve_service.http.context import RequestContext, RequestContextDependency
from opserve_service.http.file_download import build_file_response
from opserve_service.http.responses import (
    BufferResponse,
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
from opserve_service.memory.arena import Block, MemoryAccount
from opserve_service.memory.tensors import ResidentTensor
from opserve_service.store import leased_tensors
from opserve_service.store.data_directory import check_name

table = RouteTable("tensors")

# Other requests run between batches of this many leases.
_LEASE_BATCH_SIZE = 512

_parse_tensor = partial(parse_operand, "the tensor")
_parse_leases = partial(validate_schema, Leases)


@table.add_route("GET", "/v1/tensors", response_model=TensorList)
async def list_tensors(context: RequestContextDependency) -> Response:
    """List the named tensors, and then the kept ones."""
    owner_store = context.owner_store

    def iterate_entries() -> Iterator[dict[str, object]]:
        named_types = owner_store.named_tensors.get_types()
        for name in sort_names(named_types):
            yield {"name": name, **describe_type(named_types[name], kept=False)}
        for ref, tensor_type in owner_store.leased_tensors.get_types().items():
            yield {"name": ref, **describe_type(tensor_type, kept=True)}

    return await owner_store.run_on_thread(lambda: make_list_response(iterate_entries(), "tensors"))


@table.add_route("POST", "/v1/tensors", is_direct=True, request_model=TensorObject)
async def keep_tensor(context: RequestContextDependency) -> Response:
    """Keep a tensor under a lease, like a kept result."""
    owner_store = context.owner_store
    body = RequestBody(context)
    operand = await _read_operand(context, body)
    reserve_quota = partial(owner_store.leased_tensors.reserve_tensors, [operand.type.nbytes])
    tensor = await _load_tensor(owner_store.memory, operand, body, reserve_quota)
    (ref,) = lease_tensors(context, [tensor])
    document = {"ref": ref, **describe_type(tensor.type), **body.response_fields}
    return make_lease_response(context, document, {})


@table.add_route(
    "PUT",
    f"/v1/tensors/{NAME_PARAMETER}",
    is_direct=True,
    request_model=TensorObject,
    response_model=TensorInfo,
)
async def put_tensor(context: RequestContextDependency, name: str) -> Response:
    """Store a tensor, or name a kept one. It is on disk before the response is sent."""
    owner_store = context.owner_store
    check_name(name)
    owner_store.named_tensors.directory.check_available()
    body = RequestBody(context)
    operand = await _read_operand(context, body)
    directory = owner_store.named_tensors.directory
    reserve_quota = partial(directory.reserve_entry, name, operand.type.nbytes)
    tensor = await _load_tensor(owner_store.memory, operand, body, reserve_quota)
    await owner_store.named_tensors.put_tensor(name, tensor)
    document = {"name": name, **describe_type(tensor.type), "kept": False, **body.response_fields}
    return BufferResponse([orjson.dumps(document)], {})


@table.add_route(
    "GET", f"/v1/tensors/{NAME_PARAMETER}", is_direct=True, response_model=TensorObject
)
async def get_tensor(context: RequestContextDependency, name: str) -> Response:
    """Return a named or kept tensor, in JSON, in the binary framing or as an .npy file."""
    memory, named_tensors = context.owner_store.memory, context.owner_store.named_tensors
    media_type = negotiate_media_type(context.get_header("accept"))

    def exceeds_memory_limit() -> bool:
        return align_size(named_tensors.get_total_bytes([name])) > memory.limit_bytes

    if media_type != JSON_MEDIA_TYPE and exceeds_memory_limit():
        async with named_tensors.directory.get_lock(name):
            if exceeds_memory_limit():  # It may have been replaced or deleted during the wait.
                return await build_file_response(named_tensors.directory, name, media_type)
    tensor = await fetch_stored_tensor(context.owner_store, name)
    if media_type == NPY_MEDIA_TYPE:
        header = build_npy_header(tensor.type.dtype, tensor.type.shape)
        return BufferResponse([header, tensor.block.pin_bytes()], {}, NPY_MEDIA_TYPE)
    if media_type == BINARY_MEDIA_TYPE:
        return await build_tensor_response(
            context, describe_tensor(tensor, binary=True), {}, framed=[tensor]
        )
    reservations = memory.allocate([estimate_json_response_bytes(memory, [tensor.type])])
    return await build_tensor_response(
        context,
        describe_tensor(tensor, binary=False),
        {},
        inline=[tensor],
        reservations=reservations,
    )


@table.add_route("DELETE", f"/v1/tensors/{NAME_PARAMETER}")
async def delete_tensor(context: RequestContextDependency, name: str) -> dict[str, str]:
    """Delete a named or kept tensor. Running requests that use it are not affected."""
    owner_store = context.owner_store
    if name.startswith(leased_tensors.LEASED_REF_PREFIX):
        owner_store.leased_tensors.get_tensor(name)
        owner_store.leased_tensors.release_leases([name])
    else:
        await owner_store.named_tensors.delete_tensor(name)
    return {"deleted": name}


@table.add_route("POST", "/v1/leases", request_model=Leases)
async def change_leases(context: RequestContextDependency) -> dict[str, float]:
    """Renew and release many kept tensors at once. Unknown refs are ignored."""
    owner_store = context.owner_store
    body = RequestBody(context)
    leases = await body.json.read(_parse_leases)
    body.expect_operands([])
    for refs, update_leases in (
        (leases.renew, owner_store.leased_tensors.renew_leases),
        (leases.release, owner_store.leased_tensors.release_leases),
    ):
        for start in range(0, len(refs), _LEASE_BATCH_SIZE):
            update_leases(refs[start : start + _LEASE_BATCH_SIZE])
            await asyncio.sleep(0)
    return {"lease_seconds": owner_store.leased_tensors.lease_seconds}


async def _read_operand(context: RequestContext, body: RequestBody) -> Operand:
    """Return the tensor in `body` with any ref resolved, and any scalar as a rank-0 array."""
    operand = await body.read_tensor(_parse_tensor)
    if isinstance(operand, OperandReference):
        operand = await resolve_reference(context.owner_store, operand)
    with error_context(operand.name):
        context.service.settings.check_rank(operand.type.shape)
    body.expect_operands([operand])
    array = operand.array
    if operand.static_value is not None:
        array = cast_scalar(operand.static_value, operand.type.dtype)
    return replace(operand, type=replace(operand.type, weak=False), array=array)


async def _load_tensor(
    memory: MemoryAccount,
    operand: Operand,
    body: RequestBody,
    reserve_quota: Callable[[], AbstractContextManager[None]],
) -> ResidentTensor[Block]:
    """Return `operand`, from `_read_operand`, in `memory`. This reads the rest of `body`.

    The quota of `reserve_quota` is checked before and after the body arrives, but not held between.
    """
    if body.is_incomplete:
        with reserve_quota():
            pass
        (operand,) = await receive_operands(memory, [operand], body)
    with reserve_quota():
        (block,), _ = await load_operands(memory, [operand], None if body.is_incomplete else body)
    assert isinstance(block, Block)
    return ResidentTensor(operand.type, block)

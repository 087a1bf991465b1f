"""A parsed request to run an op or a graph, and the interface that supplies its binary inputs."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from opserve_core.errors import error_context
from opserve_core.ops import Op
from opserve_core.protocol.input_names import InputSignature, bind_inputs
from opserve_core.protocol.operands import Operand, OperandReference, parse_operand
from opserve_core.protocol.schemas import GraphRequest, RunRequest, validate_schema
from opserve_service.graphs.model import Graph
from opserve_service.graphs.parser import parse_graph
from opserve_service.memory.arena import Block
from opserve_service.thread_scheduler import yield_time_slice

TENSOR_FIELDS = "inputs", "sens", "tangents"


@dataclass(frozen=True)
class ParsedRequest:
    """A validated run request.

    `options` is the request without the JSON of its tensors and graph, so that those can be freed.
    `operands` are the tensors of `TENSOR_FIELDS`, in that order. `graph` is an inline graph, or the
    digest of a recent one. `plan_key` is everything that the plan depends on, apart from the
    target, the device and the operands' types.
    """

    options: RunRequest
    operands: Sequence[Operand | OperandReference]
    graph: Graph | str | None
    plan_key: Hashable


class InputSource(Protocol):
    """Supplies the bytes of a request's framed operands.

    After `expect_operands`, call `receive_payloads` if `is_incomplete`, and else `copy_payloads`.
    Call it once, even if no operand is framed.
    """

    # Whether the client may still have bytes to send.
    is_incomplete: bool

    @property
    def held_bytes(self) -> int:
        """The memory of the uploaded files, which stays charged while the operands are loaded."""

    def expect_operands(self, operands: Sequence[Operand]) -> None:
        """Declare all the `operands`. Raise `RequestError` if the payloads cannot match them."""

    def copy_payloads(self, blocks: Mapping[str, Block]) -> None:
        """Fill `blocks`, which has the block of each framed operand by name."""

    async def receive_payloads(self, extra_bytes: int) -> dict[str, Block]:
        """Return a block with the data of each framed operand by name, charged as it arrives.

        On return, `extra_bytes` more are available to the request's owner.
        """


def parse_run_request(document: object) -> ParsedRequest:
    """Parse `document`, the JSON of a request to run an op or a stored graph."""
    return _build_request(validate_schema(RunRequest, document), None)


def parse_graph_request(document: object, max_nodes: int) -> ParsedRequest:
    """Parse `document`, the JSON of a request that includes a graph of at most `max_nodes`."""
    options = validate_schema(GraphRequest, document)
    with error_context("graph"):
        source = options.graph
        graph = source if isinstance(source, str) else parse_graph(source, max_nodes)
    options.graph = ""
    return _build_request(options, graph)


def get_input_signature(target: Op | Graph) -> InputSignature:
    """Return the names of the inputs of `target`."""
    if isinstance(target, Graph):
        return InputSignature(tuple(target.body.inputs))
    return InputSignature.from_op(target)


def bind_request_inputs(
    request: ParsedRequest, signature: InputSignature, names: Sequence[str]
) -> ParsedRequest:
    """Return `request` with its inputs in the order of `signature`.

    `names` are those of its first inputs. Any further inputs are unnamed.
    """
    names = [*names, *[""] * (len(request.options.inputs) - len(names))]
    indices, attrs = bind_inputs(signature, names, request.options.attrs)
    options = request.options.model_copy(update={"attrs": attrs})
    operands = [*(request.operands[index] for index in indices), *request.operands[len(names) :]]
    plan_key = _build_plan_key(options, operands)
    return replace(request, options=options, operands=operands, plan_key=plan_key)


def _build_request(options: RunRequest, graph: Graph | str | None) -> ParsedRequest:
    """Parse the tensors of `options` into operands, replacing the JSON of each with None."""
    operands = []
    for field in TENSOR_FIELDS:
        tensors = getattr(options, field) or []
        for index, tensor in enumerate(tensors):
            yield_time_slice()
            with error_context(name := f"{field}[{index}]"):
                operands.append(parse_operand(name, tensor))
            tensors[index] = None
    return ParsedRequest(options, operands, graph, _build_plan_key(options, operands))


def _build_plan_key(
    options: RunRequest, operands: Sequence[Operand | OperandReference]
) -> Hashable:
    static_values = [x.static_value if isinstance(x, Operand) else None for x in operands]
    return (
        # Compared by repr, because 1, 1.0 and True are equal, as are 0.0 and -0.0.
        repr((options.attrs, options.wrt, options.vmap, static_values)),
        options.kind.value,
        options.mode.value,
        len(options.inputs),
        options.sens is None,
    )

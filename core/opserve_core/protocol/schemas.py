"""The request and response models, which pydantic validates and OpenAPI documents."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SkipValidation,
    ValidationError,
    model_validator,
)
from pydantic.config import JsonDict

from opserve_core.dtypes import DType
from opserve_core.errors import LimitError, RequestError, format_unknown_name, format_value
from opserve_core.protocol.json_values import MAX_RANK
from opserve_core.protocol.options import Mode
from opserve_core.transforms.call import Kind


def _lowercase_string(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, but got a bool")
    return value


Integer = Annotated[int, BeforeValidator(_reject_bool)]
NonNegativeInt64 = Annotated[Integer, Field(ge=0, lt=2**63)]
CaseInsensitive = BeforeValidator(_lowercase_string)
# Each tensor takes about 400 bytes of memory, however short its JSON is.
TensorCountLimit = Field(max_length=100_000)


class Schema(BaseModel):
    """Base of the request models: an unknown field is rejected, and a null one counts as absent."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    @classmethod
    def check_fields(cls, document: Mapping[str, object]) -> None:
        """Raise `RequestError` if `document` has a key that is not a field."""
        if unknown_keys := document.keys() - cls.__pydantic_fields__.keys():
            raise RequestError(
                "unknown_field",
                format_unknown_name("field", min(unknown_keys), cls.__pydantic_fields__),
            )

    @model_validator(mode="before")
    @classmethod
    def _check_object(cls, document: object) -> object:
        if not isinstance(document, dict):
            raise ValueError(f"expected a JSON object, but got {format_value(document)}")
        cls.check_fields(document)
        return {name: value for name, value in document.items() if value is not None}


class TensorObject(Schema):
    """A tensor with a dtype. It has either `data`, or `nbytes` of raw bytes after the JSON."""

    dtype: DType
    shape: Annotated[tuple[NonNegativeInt64, ...], Field(max_length=MAX_RANK)] | None = None
    """Optional when `data` is nested."""
    data: Any = None
    """Flat in row-major order, or nested. Non-finite values are "NaN", "Infinity", "-Infinity"."""
    nbytes: NonNegativeInt64 | None = None


class RefObject(Schema):
    """A tensor in the service. A response adds the other fields, which a request may echo."""

    ref: str
    dtype: DType | None = None
    shape: tuple[NonNegativeInt64, ...] | None = None


# Validated by `parse_operand`, which names the invalid element and does not copy the list.
Tensor = SkipValidation[TensorObject | RefObject | list[Any] | float | int | bool]


class VmapLevel(Schema):
    in_axes: Integer | tuple[Integer | None, ...] = 0
    """One axis for every tensor, or an axis or null for each input."""
    out_axes: Integer | tuple[Integer, ...] = 0
    """The position of the batch axis in each result."""

    @classmethod
    def check_fields(cls, document: Mapping[str, object]) -> None:
        """Also reject null axes. Null means "not mapped" here, so it cannot select the default."""
        super().check_fields(document)
        if document.get("in_axes", 0) is None:
            raise RequestError(
                "invalid_vmap",
                "in_axes is null, which would map nothing; "
                "give an axis, or a list with an axis or null for each input",
            )
        if document.get("out_axes", 0) is None:
            raise RequestError("invalid_vmap", "out_axes is null, but each result needs an axis")


class NodeObject(Schema):
    op: str
    """An op, or `grad`, `value_and_grad`, `jvp` or `vmap` with a `graph` among its attrs."""
    inputs: Annotated[list[SkipValidation[str | Tensor]], TensorCountLimit] = []
    attrs: dict[str, Any] = {}
    outputs: list[str]


class GraphObject(Schema):
    inputs: list[str] = []
    attrs: dict[str, Any] = {}
    """Defaults for attrs that a node reads as `{"attr": NAME}`."""
    nodes: list[SkipValidation[NodeObject]] = []
    """In order of execution."""
    outputs: Annotated[list[str], Field(min_length=1)]


class DerivativeAttrs(Schema):
    wrt: tuple[Integer, ...] | None = None
    aux: NonNegativeInt64 = 0


class RunRequest(Schema):
    model_config = ConfigDict(json_schema_extra={"examples": [{"inputs": [[1.5, 2.5], 2]}]})

    inputs: Annotated[list[Tensor], TensorCountLimit]
    """Tensor objects, nested lists, or scalars."""
    attrs: dict[str, Any] = {}
    kind: Annotated[Kind, CaseInsensitive] = Kind.FORWARD
    sens: Annotated[list[Tensor], TensorCountLimit] | None = None
    """A cotangent for each floating-point output. The default is ones."""
    tangents: Annotated[list[Tensor], TensorCountLimit] | None = None
    """For `jvp`, a tangent for each input in `wrt`."""
    wrt: tuple[Integer, ...] | None = None
    """The inputs to differentiate with respect to. The default is every floating-point tensor."""
    vmap: Annotated[tuple[VmapLevel, ...], Field(max_length=MAX_RANK)] = ()
    """Outermost first, around the whole call."""
    device: str = "cpu"
    mode: Mode = Mode.GRAPH
    keep: bool = False
    """Keep the outputs in the service, and return their refs."""
    peek: bool = False
    """With `keep`, also return the data of each output that has one element."""
    timeout: Annotated[float, BeforeValidator(_reject_bool), Field(gt=0, le=1e9)] = 300
    """In seconds."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        kinds_by_field = {
            "sens": (Kind.GRAD, Kind.VALUE_AND_GRAD),
            "tangents": (Kind.JVP,),
            "wrt": (Kind.GRAD, Kind.VALUE_AND_GRAD, Kind.JVP),
        }
        for name, kinds in kinds_by_field.items():
            if getattr(self, name) and self.kind not in kinds:
                raise ValueError(f"{name} needs kind {' or '.join(kinds)}, but kind is {self.kind}")
        return self


_EXAMPLE_NODE: JsonDict = {"op": "add", "inputs": ["x", 1], "outputs": ["y"]}
_EXAMPLE_GRAPH: JsonDict = {"inputs": ["x"], "nodes": [_EXAMPLE_NODE], "outputs": ["y"]}


class GraphRequest(RunRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"graph": _EXAMPLE_GRAPH, "inputs": [[1.5, 2.5]]}]}
    )

    graph: SkipValidation[GraphObject | str]
    """A graph, or the `Opserve-Graph` header of a recent response to it."""


class Leases(Schema):
    renew: list[str] = []
    release: list[str] = []


class TableInfo(BaseModel):
    file: str
    columns: list[str]
    labels: dict[str, list[str]]


class RunReply(BaseModel):
    outputs: list[TensorObject | RefObject]
    device: str
    mode: Mode
    tables: list[TableInfo] = []


class AttrInfo(BaseModel):
    name: str
    required: bool
    default: Any
    json_schema: dict[str, Any] = Field(alias="schema")


class OpExample(BaseModel):
    text: str
    request: dict[str, Any]
    outputs: list[Any]


class OpInfo(BaseModel):
    name: str
    signature: str
    doc: str
    inputs: list[str]
    optional_inputs: list[str]
    attrs: list[AttrInfo]
    example: OpExample


class OpList(BaseModel):
    ops: list[OpInfo]


class DeviceInfo(BaseModel):
    name: str
    model: str
    threads: int | None
    memory_bytes: int
    ready: bool
    node: str | None
    """In a cluster, Ray's id for its machine."""


class DeviceList(BaseModel):
    devices: list[DeviceInfo]


class TensorInfo(BaseModel):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    kept: bool


class TensorList(BaseModel):
    tensors: list[TensorInfo]


class GraphInfo(BaseModel):
    name: str


class GraphList(BaseModel):
    graphs: list[GraphInfo]


class Health(BaseModel):
    status: str


class Failure(BaseModel):
    error: str
    """A message that names the input and the cause."""
    code: str


def validate_schema[S: Schema](schema: type[S], document: object) -> S:
    """Return `document` as a `schema` instance, or raise an error that names the invalid field."""
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        # Of a union's errors, the deepest belongs to the member that the user intended.
        details = max(error.errors(include_url=False), key=lambda entry: len(entry["loc"]))
    segments = [
        f"[{segment}]" if isinstance(segment, int) else f".{segment}"
        for segment in details["loc"]
        if _is_field_segment(segment)
    ]
    field_path, cause = "".join(segments).lstrip("."), details.get("ctx", {}).get("error")
    if details["type"] == "missing":
        raise RequestError("missing_field", f"field {field_path!r} is required")
    if details["type"] == "too_long":
        max_length = details["ctx"]["max_length"]
        raise LimitError("too_large", f"{field_path} may have at most {max_length:,} entries")
    message = str(cause) if cause else f"{details['msg']} (got {format_value(details['input'])})"
    code = cause.code if isinstance(cause, RequestError) else "invalid_request"
    raise RequestError(code, f"{field_path}: {message}" if field_path else message)


def _is_field_segment(segment: int | str) -> bool:
    """Return whether `segment` of an error's path is a field or an index, not a union member."""
    return isinstance(segment, int) or segment.isidentifier()

"""Model signatures for ops and graphs, which must name a dtype and a rank for each tensor."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from opserve_core.dtypes import DType
from opserve_core.errors import Error
from opserve_core.ir.node import make_placeholder
from opserve_core.ir.types import TensorType
from opserve_core.ops import Op
from opserve_core.ops.examples import parse_example
from opserve_core.primitives.dynamic_size import UnresolvedSize
from opserve_core.protocol.input_names import InputSignature
from opserve_core.protocol.json_values import parse_array
from opserve_service.api.v2.schemas import DATATYPES
from opserve_service.graphs.model import Graph

MODEL_VERSION = "1"
_PLATFORM = "opserve"


class TensorMetadata(NamedTuple):
    """One input or output of a model. In `shape`, -1 stands for any length."""

    name: str
    dtype: DType = DType.FLOAT32
    shape: Sequence[int] = (-1,)


def build_model_metadata(name: str, target: Op | Graph) -> dict[str, Any]:
    """Return the metadata response of `target`, which is the model `name`."""
    inputs, outputs = (
        [{"name": x.name, "datatype": DATATYPES[x.dtype], "shape": x.shape} for x in tensors]
        for tensors in _get_model_signature(target)
    )
    identity = {"name": name, "versions": [MODEL_VERSION], "platform": _PLATFORM}
    return {**identity, "inputs": inputs, "outputs": outputs}


def build_model_config(name: str, target: Op | Graph) -> dict[str, Any]:
    """Return the metadata of `target`, which is the model `name`, in Triton's format."""
    inputs, outputs = (
        [
            {"name": x.name, "data_type": f"TYPE_{DATATYPES[x.dtype]}", "dims": x.shape}
            for x in tensors
        ]
        for tensors in _get_model_signature(target)
    )
    identity = {"name": name, "platform": _PLATFORM, "backend": _PLATFORM, "max_batch_size": 0}
    return {**identity, "input": inputs, "output": outputs}


def _get_model_signature(target: Op | Graph) -> tuple[list[TensorMetadata], list[TensorMetadata]]:
    """Return the inputs and the outputs of `target`.

    Those of a graph are float32 vectors. Those of an op follow its docstring's example, with
    float32 for each non-boolean input where the op accepts it.
    """
    if isinstance(target, Graph):
        outputs = [TensorMetadata(f"output{index}") for index in range(len(target.body.outputs))]
        return [*map(TensorMetadata, target.body.inputs)], outputs
    example = parse_example(target)
    # perf_analyzer cannot generate an input of rank 0, which a scalar in the example would be.
    input_types = [
        TensorType(DType.from_array(x), x.shape or (1,)) for x in map(parse_array, example.inputs)
    ]
    output_types = [
        TensorType(DType.from_array(y), y.shape) for y in map(parse_array, example.outputs)
    ]
    for index, input_type in enumerate(input_types):
        if input_type.dtype is DType.BOOL:
            continue
        candidate_types = list(input_types)
        candidate_types[index] = TensorType(DType.FLOAT32, input_type.shape)
        with contextlib.suppress(Error, UnresolvedSize):
            results = target.apply([*map(make_placeholder, candidate_types)], example.attrs)
            input_types, output_types = candidate_types, [y.type for y in results]
    input_names = InputSignature.from_op(target).list_positional_names(
        len(input_types), example.attrs
    )
    output_names = [f"output{index}" for index in range(len(output_types))]
    return _build_metadata(input_names, input_types), _build_metadata(output_names, output_types)


def _build_metadata(names: Sequence[str], types: Sequence[TensorType]) -> list[TensorMetadata]:
    return [
        TensorMetadata(name, tensor_type.dtype, [-1] * len(tensor_type.shape))
        for name, tensor_type in zip(names, types, strict=True)
    ]

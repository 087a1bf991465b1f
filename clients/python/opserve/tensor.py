"""`Tensor`, an array whose elements stay in the service, and calls of ops on tensors."""

import contextlib
import copy
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opserve import _pytree
from opserve._arrays import CopyRequiredError, convert_literals, to_numpy_array
from opserve._chained_assignment import is_chained_assignment
from opserve._client.ref import Ref
from opserve._context import context, get_context
from opserve._conversions import ConversionMethods
from opserve._op_methods import OpMethods
from opserve._tracing.dispatch import dispatch_op
from opserve._tracing.graph import Concrete, TracedValueError
from opserve._tracing.signatures import (
    is_tensor_method,
    make_op_function,
    split_arguments,
)
from opserve._tracing.slice_update import SliceRead, SliceUpdate
from opserve._tracing.storage import TensorStorage
from opserve._tracing.subscripts import encode_subscript
from opserve._tracing.tensor_state import TensorState
from opserve._tracing.trace import create_constant, get_active_trace, is_traced, read_ref
from opserve_core.dtypes import Array, DType
from opserve_core.errors import Error, RequestError, error_context
from opserve_core.ir.node import Node
from opserve_core.ir.types import TensorType
from opserve_core.ops import OPS, Op
from opserve_core.primitives.constants import WeakScalar
from opserve_core.protocol.json_values import to_json_value
from opserve_core.protocol.options import normalize_device_name

# `repr` fetches the elements of a tensor only up to this size.
_MAX_REPR_ELEMENTS = 1000
_BinaryOperator = Callable[["Tensor", Any], "Tensor"]


def is_python_scalar(value: object) -> bool:
    """Return whether `value` is a weakly typed Python number, as opposed to a NumPy scalar."""
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def is_array(value: object) -> bool:
    """Return whether `value` implements NumPy's array protocol or DLPack."""
    return not isinstance(value, type) and (
        hasattr(value, "__array__") or hasattr(value, "__dlpack__")
    )


def _make_operators(op_name: str) -> tuple[_BinaryOperator, _BinaryOperator, _BinaryOperator]:
    """Return the normal, reflected and in-place operator methods of the op `op_name`."""

    def apply(left: Any, right: Any) -> Any:
        if all(
            is_python_scalar(x) or is_array(x) or isinstance(x, list | tuple) for x in (left, right)
        ):
            return OP_FUNCTIONS[op_name](left, right)
        return NotImplemented

    def apply_in_place(self: "Tensor", other: Any) -> Any:
        with self._lock_for_update():
            result = apply(self, other)
            if result is NotImplemented or not self._is_writable:
                return result
            if result.shape != self.shape or result._type.dtype.kind != self._type.dtype.kind:
                raise RequestError(
                    "dtype_mismatch" if result.shape == self.shape else "shape_mismatch",
                    f"{op_name}: a result of {result.dtype} {result.shape} cannot be written in "
                    f"place to {self.dtype} {self.shape}",
                )
            self._write_in_place(
                asarray(result, dtype=self.dtype)._read_node(), apply_in_place, other
            )
        return self

    return apply, lambda self, other: apply(other, self), apply_in_place


class Tensor(OpMethods, ConversionMethods):
    """An array that the service stores until the tensor is garbage-collected.

    Create one with `opserve.asarray`. Ops are also methods. There are no views: an in-place update
    never changes another tensor.
    """

    __array_priority__ = 100  # Makes `array + tensor` return a tensor.
    # Set on a slice of a Parameter, before and after its first in-place operator.
    _slice_read: SliceRead | None = None
    _slice_update: SliceUpdate | None = None

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise TypeError("use opserve.asarray to create a tensor")
        self._state = TensorState(node)

    def _read_node(self) -> Node:
        return self._state.read()

    @property
    def _is_writable(self) -> bool:
        return self._state.is_writable

    def _write_node(self, node: Node) -> None:
        self._state.write(node)

    def _lock_for_update(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which reading this tensor and then writing it is atomic."""
        return contextlib.nullcontext()

    def _write_in_place(self, node: Node, operator: _BinaryOperator, operand: Any) -> None:
        """Write `node`, the result of the in-place `operator` on this tensor and `operand`."""
        if (read := self._slice_read) and read.node is self._read_node():
            self._slice_update = SliceUpdate(read, operator, copy.copy(operand), node)
        self._write_node(node)

    def _resolve_conflict(self, key: Any, value: Any) -> Any:
        """Return what to write at `key` for `value`, so that no other thread's update is lost."""
        return value

    def _share_memory(self) -> Array:
        if get_active_trace() or not self._is_writable or self.device != "cpu":
            raise BufferError("a tensor that is traced or on a GPU can only be copied")
        return self._state.share_memory()

    @property
    def _type(self) -> TensorType:
        return self._state.node.type

    @property
    def shape(self) -> tuple[int, ...]:
        return self._type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._type.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        """The device that computed this tensor. It can be an operand on any device."""
        primitive = self._read_node().primitive
        return primitive.storage.device if isinstance(primitive, Concrete) else get_context().device

    def to_device(self, device: str, /, *, stream: None = None) -> "Tensor":
        """Return a copy on `device`. A traced function runs on one device, and ignores this."""
        with context(device=device):
            return self.astype(self.dtype)

    @property
    def T(self) -> "Tensor":
        """This tensor with its axes reversed."""
        return self.permute_dims(range(self.ndim)[::-1])

    @property
    def mT(self) -> "Tensor":
        """This tensor with its last two axes swapped."""
        return self.matrix_transpose()

    def reshape(
        self, shape: int | Sequence[int], *lengths: int, copy: bool | None = None
    ) -> "Tensor":
        """Return the same elements in a new `shape`: a sequence, or one argument per axis."""
        new_shape: Any = [shape, *lengths] if lengths else shape
        return super().reshape(new_shape)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        namespace = sys.modules["opserve"]
        if (
            api_version is not None
            and not "2021.12" <= api_version <= namespace.__array_api_version__
        ):
            raise ValueError(f"{api_version!r} is not a known revision of the array API standard")
        return namespace

    def __getitem__(self, key: Any, /) -> "Tensor":
        entries, index_tensors = encode_subscript(key)
        primitive = None if get_active_trace() else self._read_node().primitive
        if isinstance(primitive, Concrete) and (element := primitive.storage.read_element(entries)):
            return Tensor(Concrete(element, primitive.variable_versions)())
        result: Tensor = OP_FUNCTIONS["getitem"](self, *index_tensors, key=entries)
        return result

    def __setitem__(self, key: Any, value: Any, /) -> None:
        if is_chained_assignment(sys.getrefcount(self), id(self)):
            raise RequestError(
                "chained_assignment",
                "this assignment has no effect, because its target is a temporary copy: slices, "
                "transposes and reshapes are not views. Write x[i, j] = value, not x[i][j] = value",
            )
        if not self._is_writable:
            raise TracedValueError(
                "traced_value",
                "a traced function can only write to its arguments, to tensors that it created, "
                "and to Parameters; copy this one first, with asarray(x, copy=True)",
            )
        entries, index_tensors = encode_subscript(key)
        with self._lock_for_update():
            value = self._resolve_conflict(key, value)
            updated = OP_FUNCTIONS["setitem"](self, value, *index_tensors, key=entries)
            self._write_node(updated._read_node())

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        prefix = f"{type(self).__name__}("
        try:
            elements = "..."
            if self.size <= _MAX_REPR_ELEMENTS:
                elements = np.array2string(self.numpy(), separator=", ", prefix=prefix)
        except TracedValueError:
            elements = "<traced>"
        except Error as error:
            elements = f"<{error}>"
        return f"{prefix}{elements}, shape={self.shape}, dtype={self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        return asarray, (self._fetch_implicitly("pickle"),)

    def __copy__(self) -> "Tensor":
        return Tensor(self._read_node())

    def __deepcopy__(self, _: object) -> "Tensor":
        return self.__copy__()

    def __neg__(self) -> "Tensor":
        return self.negative()

    def __pos__(self) -> "Tensor":
        return Tensor(self._read_node())

    def __abs__(self) -> "Tensor":
        return self.abs()

    def __invert__(self) -> "Tensor":
        return self.bitwise_invert()

    __add__, __radd__, __iadd__ = _make_operators("add")
    __sub__, __rsub__, __isub__ = _make_operators("subtract")
    __mul__, __rmul__, __imul__ = _make_operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _make_operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _make_operators("floor_divide")
    __mod__, __rmod__, __imod__ = _make_operators("remainder")
    __pow__, __rpow__, __ipow__ = _make_operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _make_operators("matmul")
    __and__, __rand__, __iand__ = _make_operators("bitwise_and")
    __or__, __ror__, __ior__ = _make_operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _make_operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _make_operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _make_operators("bitwise_right_shift")
    __lt__, __gt__, _ = _make_operators("less")
    __le__, __ge__, _ = _make_operators("less_equal")
    __eq__, _, _ = _make_operators("equal")  # type: ignore[assignment]
    __ne__, _, _ = _make_operators("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    del _


def asarray(
    obj: Any, /, *, dtype: Any = None, device: str | None = None, copy: bool | None = None
) -> Tensor:
    """Convert `obj` to a tensor: an array, a nested list, a number, a Ref, or a DLPack object.

    An array is converted to `dtype` as by `astype`, but a Python number must fit that dtype. A
    tensor that already has `dtype` and `device` is returned as it is, unless `copy` is true. Any
    other `obj` is copied, so `copy=False` rejects it.
    """
    target_dtype = None if dtype is None else DType.from_name(str(to_json_value(dtype)))
    if isinstance(obj, Tensor) and not obj._type.weak and target_dtype in (None, obj._type.dtype):
        # The name "gpu" matches any "gpu:N".
        same_device = device is None or normalize_device_name(device) in (
            obj.device,
            obj.device[:3],
        )
        if same_device:
            return Tensor(obj._read_node()) if copy else obj
    if copy is False:
        raise CopyRequiredError("invalid_request", "asarray: this cannot be done without a copy")
    if device is not None:
        return asarray(obj, dtype=dtype).to_device(device)
    if isinstance(obj, Tensor | Ref) or _contains_tensors(obj):
        node = to_node(obj)
    else:
        with error_context("asarray"):
            if target_dtype and not is_array(obj):
                array = convert_literals(obj, target_dtype)
            else:
                array = to_numpy_array(obj)
        if get_active_trace() is None and target_dtype in (None, array.dtype.name):
            node = Concrete(TensorStorage.from_array(array))()
        else:
            node = create_constant(array)
    if node.type.weak or target_dtype not in (None, node.dtype):
        return Tensor(node).astype(target_dtype or node.dtype)
    return Tensor(node)


def _contains_tensors(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return isinstance(value, Tensor)
    return not {*map(type, value)} <= {bool, int, float} and any(map(_contains_tensors, value))


def wrap_leaf(leaf: Any) -> Any:
    """Convert an array `leaf` to a tensor, for a user's function. Other leaves pass through."""
    if isinstance(leaf, Tensor):  # Copied, so that in-place updates are local, as under tracing.
        return Tensor(leaf._read_node()) if type(leaf) is Tensor else leaf
    if not is_array(leaf) or isinstance(leaf, np.integer):
        return leaf
    return Tensor(to_node(leaf)) if get_active_trace() else asarray(leaf)


def to_node(value: Any) -> Node:
    """Return the node of `value`, which may be anything that an op accepts as an input."""
    if isinstance(value, Tensor):
        return value._read_node()
    if isinstance(value, Ref):
        return read_ref(value)
    if _contains_tensors(value):
        return to_node(OP_FUNCTIONS["stack"](value))
    if is_python_scalar(value):
        return WeakScalar(value)()
    return create_constant(to_numpy_array(value))


def _call_op(op: Op, arguments: dict[str, Any]) -> Any:
    """Call `op` with `arguments`, keyed by parameter name, and return its outputs as tensors."""
    if op.accepts_device and (device := arguments.pop("device", None)) is not None:
        with context(device=device):
            return _call_op(op, {**arguments, "copy": True} if "copy" in arguments else arguments)
    if op.name == "astype" and arguments.get("copy") is False:
        x = arguments.get("x")
        if isinstance(x, Tensor) and x.dtype.name == to_json_value(arguments.get("dtype")):
            return x

    inputs, attrs = split_arguments(op, arguments)
    operands = []
    for name, value in inputs.items():
        with error_context(f"{op.name}: {name}"):
            operands.append(to_node(value))
    with error_context(op.name):
        attrs = {name: _encode_attr(name, value) for name, value in attrs.items()}

    outputs = [Tensor(node) for node in dispatch_op(op, operands, attrs)]
    if op.output_count == 1:
        return outputs[0]
    return_type = op.signature.return_annotation
    return return_type(*outputs) if hasattr(return_type, "_fields") else tuple(outputs)


def _encode_attr(name: str, value: Any) -> Any:
    """Return the attr `name` as a JSON value. A 0-d tensor that is not traced becomes a number."""

    def encode_leaf(leaf: Any) -> Any:
        if isinstance(leaf, int) and not -(2**63) <= leaf < 2**64:
            return str(leaf)  # The only form that both the JSON encoder and attr validation accept.
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.ndim or is_traced(leaf._read_node()):
            raise RequestError(
                "invalid_attr",
                f"attr {name} is a tensor, but must be a Python value; if it is an argument of a "
                "jitted function, name it in static_argnames",
            )
        return leaf.item()

    return to_json_value(_pytree.map_leaves(encode_leaf, value))


OP_FUNCTIONS = {name: make_op_function(op, _call_op) for name, op in OPS.items()}
for _op in filter(is_tensor_method, OPS.values()):
    setattr(OpMethods, _op.name, OP_FUNCTIONS[_op.name])

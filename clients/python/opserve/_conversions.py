"""The conversions of a tensor to Python numbers, NumPy arrays and DLPack capsules."""

import math
from typing import Any

import numpy as np

from opserve import _pytree
from opserve._tracing.differentiation import check_not_differentiated
from opserve._tracing.graph import evaluate_node
from opserve_core.dtypes import Array, DTypeKind
from opserve_core.errors import RequestError
from opserve_core.ir.node import Node


class ConversionMethods:
    """The methods of `Tensor` that fetch its elements.

    The named ones return constants for differentiation. Those that Python and other libraries call
    implicitly raise if they would discard a derivative.
    """

    def _read_node(self) -> Node:
        raise NotImplementedError

    def _share_memory(self) -> Array:
        raise NotImplementedError

    def numpy(self) -> Array:
        """Fetch the elements into a new NumPy array."""
        return evaluate_node(self._read_node()).to_numpy()

    def tolist(self) -> Any:
        """Fetch the elements as nested lists."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """Fetch the only element as a Python number."""
        if math.prod(shape := self._read_node().shape) != 1:
            raise RequestError(
                "shape_mismatch", f"cannot convert a tensor of shape {shape} to a scalar"
            )
        return self.numpy().item()

    def _fetch_implicitly(self, consumer: str) -> Array:
        """Fetch the elements for the operation named `consumer`, unless they have a derivative."""
        check_not_differentiated(self._read_node(), consumer)
        return self.numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("the elements are in the service, so they can only be copied")
        return np.asarray(self._fetch_implicitly("NumPy"), dtype)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Call NumPy's `function` on fetched arrays, so that it does not delegate to op methods."""
        args, kwargs = _pytree.map_leaves(
            lambda x: x.__array__() if isinstance(x, ConversionMethods) else x, (args, kwargs)
        )
        return function(*args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __floor__(self) -> int:
        return math.floor(self.item())  # type: ignore[no-any-return]

    def __ceil__(self) -> int:
        return math.ceil(self.item())  # type: ignore[no-any-return]

    def __float__(self) -> float:
        check_not_differentiated(self._read_node(), "float(), or a function that calls it,")
        return float(self.item())

    def __complex__(self) -> complex:
        check_not_differentiated(self._read_node(), "complex()")
        return complex(self.item())

    def __index__(self) -> int:
        node = self._read_node()
        if node.dtype.kind is not DTypeKind.INTEGER or node.ndim:
            raise TypeError(f"a tensor of {node.dtype} {node.shape} is not an integer scalar")
        return int(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        """Export a local copy. With `copy=False`, export local memory that this tensor shares."""
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"dl_device is {dl_device}, but a tensor is exported to the CPU only")
        array = self._share_memory() if copy is False else self._fetch_implicitly("DLPack")
        # NumPy sets the capsule's IS_COPIED flag only if it makes a copy itself.
        return array.__dlpack__(stream=stream, max_version=max_version, copy=copy is not False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

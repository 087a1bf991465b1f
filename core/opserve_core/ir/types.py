"""The static type of a tensor."""

import math
from dataclasses import dataclass
from functools import cached_property

from opserve_core.dtypes import DType

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorType:
    """The dtype and shape of a tensor, which are known before it is computed.

    A `weak` tensor represents a Python scalar: promotion gives it the other operand's dtype.
    """

    dtype: DType
    shape: Shape
    weak: bool = False

    def __str__(self) -> str:
        return f"{'weak ' * self.weak}{self.dtype}{list(self.shape)}"

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

"""`Ref`, a handle to a tensor that the service stores."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from opserve_core.dtypes import Array


@dataclass(frozen=True, eq=False)
class Ref:
    """A tensor in the service. A kept tensor is freed when its Ref is garbage-collected."""

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] | None = None
    data: Array | None = field(default=None, repr=False)
    # The finalizer calls this with `name`, from any thread, so it must not block.
    on_release: Callable[[str], None] | None = field(default=None, repr=False)
    # The client's state. This reference keeps a private service running while the tensor is in use.
    owner: object = field(default=None, repr=False)

    def __del__(self) -> None:
        if self.on_release:
            self.on_release(self.name)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

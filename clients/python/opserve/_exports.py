"""The names of the tensor API, which `opserve` imports on the first access to any of them."""

from opserve import nn
from opserve._namespace import array_api, functions
from opserve._namespace.array_api import *  # noqa: F403
from opserve._namespace.functions import *  # noqa: F403
from opserve._tracing.graph import TracedValueError
from opserve._transforms.autodiff import grad, jvp, value_and_grad
from opserve._transforms.jit import jit
from opserve._transforms.vmap import vmap
from opserve.tensor import Tensor, asarray

__all__ = [
    "Tensor",
    "TracedValueError",
    "asarray",
    "grad",
    "jit",
    "jvp",
    "nn",
    "value_and_grad",
    "vmap",
]
__all__ += functions.__all__
__all__ += array_api.__all__

"""The Python SDK for opserve: tensor ops, gradients and vmap over HTTP."""

import importlib as _importlib
import importlib.util as _importlib_util
import typing as _typing

from opserve._client.base import Reply as Reply
from opserve._client.clients import AsyncClient as AsyncClient
from opserve._client.clients import Client as Client
from opserve._client.local import local as local
from opserve._client.ref import Ref as Ref
from opserve._context import context as context
from opserve._context import get_context as get_context
from opserve._context import set_context as set_context
from opserve_core.errors import AccessError as AccessError
from opserve_core.errors import BusyError as BusyError
from opserve_core.errors import DeadlineError as DeadlineError
from opserve_core.errors import Error as Error
from opserve_core.errors import IndexingError as IndexingError
from opserve_core.errors import LimitError as LimitError
from opserve_core.errors import NotFoundError as NotFoundError
from opserve_core.errors import RequestError as RequestError
from opserve_core.errors import UnavailableError as UnavailableError
from opserve_core.protocol.timings import Timings as Timings

if _typing.TYPE_CHECKING:
    from opserve import torch as torch
    from opserve._exports import *  # noqa: F403
    from opserve._namespace.array_api import *  # noqa: F403
    from opserve._namespace.functions import *  # noqa: F403
else:
    _CLIENT_NAMES = [name for name, value in globals().items() if callable(value)]

    def _load_tensor_api() -> None:
        """Add the tensor API to this module. Its op registry loads more slowly than the clients."""
        module = _importlib.import_module("opserve._exports")
        exports = {name: getattr(module, name) for name in module.__all__}
        globals().update(exports, __all__=[*_CLIENT_NAMES, *exports])

    def __getattr__(name: str) -> object:
        """Return the submodule `name`, or else that name from the tensor API."""
        is_dunder = name.startswith("__")  # Importing `__main__` would run the command line.
        if name.isidentifier() and not is_dunder and _importlib_util.find_spec(f"opserve.{name}"):
            return _importlib.import_module(f"opserve.{name}")
        _load_tensor_api()
        if name not in globals():
            raise AttributeError(f"module 'opserve' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _load_tensor_api()
        return list(globals())

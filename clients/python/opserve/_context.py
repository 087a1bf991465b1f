"""The current mode, device and client of the tensor API.

Clients are opaque objects here. `_client.default` restores their type.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace

from opserve_core.errors import RequestError, format_unknown_name
from opserve_core.protocol.options import Mode, normalize_device_name


@dataclass(frozen=True)
class Context:
    """The mode and device in which tensor ops run."""

    mode: Mode = Mode.GRAPH
    device: str = "cpu"


@dataclass(frozen=True)
class _Scope:
    """The overrides of one `with` block. None inherits the enclosing value."""

    client: object
    mode: Mode | None
    device: str | None


_global_mode = Mode.GRAPH
_global_device: str | None = None
_scopes: ContextVar[tuple[_Scope, ...]] = ContextVar("scopes", default=())
# Shared by all threads, so that a thread started inside `with client:` also uses that client.
_entered_clients: list[object] = []


def get_context() -> Context:
    """Return the mode and device of the current thread or task."""
    mode = next((scope.mode for scope in reversed(_scopes.get()) if scope.mode), _global_mode)
    return Context(mode, get_explicit_device() or "cpu")


def get_explicit_device() -> str | None:
    """Return the device that the user set. If it is None, an op runs on its inputs' device."""
    return next((scope.device for scope in reversed(_scopes.get()) if scope.device), _global_device)


def set_context(*, mode: str | None = None, device: str | None = None) -> None:
    """Set `mode` ("graph" or "eager") and `device` for all threads. None keeps the old value."""
    global _global_mode, _global_device
    overrides = _create_scope(None, mode, device)
    _global_mode = overrides.mode or _global_mode
    _global_device = overrides.device or _global_device
    _scopes.set(
        tuple(
            replace(
                scope, mode=None if mode else scope.mode, device=None if device else scope.device
            )
            for scope in _scopes.get()
        )
    )


@contextlib.contextmanager
def context(*, mode: str | None = None, device: str | None = None) -> Iterator[None]:
    """Set `mode` and `device` inside a `with` block, for the current thread or task."""
    token = _scopes.set((*_scopes.get(), _create_scope(None, mode, device)))
    try:
        yield
    finally:
        _scopes.reset(token)


def enter_client(client: object, mode: str | None, device: str | None) -> None:
    """Open a scope in which the tensor API uses `client`, `mode` and `device`."""
    _scopes.set((*_scopes.get(), _create_scope(client, mode, device)))
    _entered_clients.append(client)


def exit_client(client: object) -> bool:
    """Close the innermost scope of `client`. Return whether it was the last one in any thread."""
    scopes = list(_scopes.get())
    if indices := [i for i, scope in enumerate(scopes) if scope.client is client]:
        del scopes[indices[-1]]
        _scopes.set(tuple(scopes))
    del _entered_clients[max(i for i, entered in enumerate(_entered_clients) if entered is client)]
    return client not in _entered_clients


def get_active_client() -> object:
    """Return this context's innermost client, else the last that any thread entered, else None."""
    scoped_clients = [scope.client for scope in _scopes.get() if scope.client in _entered_clients]
    return next(reversed(scoped_clients or _entered_clients[-1:]), None)


def _create_scope(client: object, mode: str | None, device: str | None) -> _Scope:
    """Validate `mode` and `device`, and return them as a scope."""
    try:
        parsed_mode = None if mode is None else Mode(mode)
    except ValueError:
        message = format_unknown_name("mode", str(mode), map(str, Mode))
        raise RequestError("invalid_request", message) from None
    device_name = None if device is None else normalize_device_name(str(device))
    return _Scope(client, parsed_mode, device_name)

"""Selects the client that the tensor API uses."""

import os
import threading
from typing import cast

from opserve._client.clients import Client
from opserve._client.local import local
from opserve._context import get_active_client

# Keyed by the value of OPSERVE_URL. The key of the private service is None.
_default_clients: dict[str | None, Client] = {}
_default_clients_lock = threading.Lock()


def get_current_client() -> Client:
    """Return the client of the enclosing `with`, else of `OPSERVE_URL`, else of a private service.

    The private service is started on first use.
    """
    if client := get_active_client():
        return cast(Client, client)
    url = os.environ.get("OPSERVE_URL") or None
    with _default_clients_lock:
        if url not in _default_clients:
            _default_clients[url] = Client(url) if url else local()
        return _default_clients[url]


def has_current_client() -> bool:
    """Return whether `get_current_client` would return without starting a service."""
    return bool(get_active_client() or os.environ.get("OPSERVE_URL") or None in _default_clients)


def _reset_lock_after_fork() -> None:
    global _default_clients_lock
    _default_clients_lock = threading.Lock()  # A thread that held it does not exist in the child.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock_after_fork)

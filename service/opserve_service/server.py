"""Configures uvicorn and the process to serve the application."""

import contextlib
import gc
import resource
import sys
from collections.abc import Awaitable, Callable

import uvicorn

from opserve_core.errors import Error
from opserve_service.api.app import create_app
from opserve_service.http.uvicorn_adapter import HttpConnection, UvicornServer
from opserve_service.service import Service

# Longer than clients keep an idle connection, so that none is closed while a request is in transit.
_KEEP_ALIVE_SECONDS = 75
# How long a planning or conversion thread may keep the GIL from the event loop. A small call
# acquires it a dozen times, so Python's default of 5 ms would add up.
_GIL_SWITCH_SECONDS = 0.0002
# Idle connections could exhaust the usual limit of 1,024, and health checks would then fail.
_MAX_OPEN_FILES = 1 << 16


def create_server(service: Service, on_ready: Callable[[str], Awaitable[None]]) -> UvicornServer:
    """Return a server for `service`, which calls `on_ready` with its URL once it is listening."""
    settings = service.settings
    config = uvicorn.Config(
        create_app(service),
        host=settings.host,
        port=settings.port,
        http=HttpConnection,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.drain_seconds,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
    )
    try:
        if settings.ssl_keyfile and not settings.ssl_certfile:
            raise OSError("--ssl-keyfile needs --ssl-certfile")
        config.load()
    except OSError as error:
        raise Error("invalid_tls", f"the TLS certificate or key is unusable: {error}") from None

    async def finish_startup(url: str) -> None:
        _tune_process()
        await on_ready(url)

    return UvicornServer(config, service, finish_startup)


def _tune_process() -> None:
    """Set the open-file limit, the GIL switch interval and the garbage collector for serving."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = max(soft_limit, min(hard_limit, _MAX_OPEN_FILES))
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    gc.freeze()  # Otherwise each full collection would traverse all modules, and take 50 ms.

"""Authenticates a request from its headers, before its body is read."""

import functools
import ipaddress
import re
from urllib.parse import urlsplit

from opserve_core.errors import AccessError, format_value
from opserve_service.api_keys import DEFAULT_OWNER
from opserve_service.http.context import RequestContext

# These expose no user data, and neither a health probe nor a browser's page load can send a key.
PUBLIC_PATHS = re.compile(r"(/v2)?/health/(live|ready)|/|/docs|/openapi\.json|/static/.*")
# The names of the headers that proxies, tunnels and CDNs add to a request that they forward.
_FORWARDING_HEADERS = re.compile(
    rb"via|cdn-loop|(x-)?(original-)?forwarded(-.*)?|x-original-(host|ur[il])|x-envoy-.*"
    rb"|(.*-)?(real|client|connecting)-ip|tailscale-.*"
)


class _ForbiddenError(AccessError):
    status = 403


def authenticate_request(context: RequestContext, path: str) -> str | None:
    """Return the owner of the request's API key, or raise `AccessError`.

    Return None if `path` is public and `context` has no valid key. A service without keys has one
    owner, and accepts only direct, same-origin requests to a loopback host.
    """
    keys = context.service.keys
    if not keys.is_required:
        _check_loopback_origin(context.get_header("host"), context.get_header("origin"))
        _check_not_forwarded(context.get_header_names())
        # A page's request for an image or a script has no Origin header.
        is_cross_origin = context.get_header("sec-fetch-site") in ("cross-site", "same-site")
        if is_cross_origin and not PUBLIC_PATHS.fullmatch(path):
            raise _make_forbidden_error("a request from another site's page")
        return DEFAULT_OWNER
    scheme, _, key = (context.get_header("authorization") or "").partition(" ")
    if scheme.lower() == "bearer" and (owner := keys.find_owner(key.strip())):
        return owner
    if PUBLIC_PATHS.fullmatch(path):
        return None
    reason = "the API key is not valid" if scheme else "this service needs an API key"
    raise AccessError(
        "unauthorized", f"{reason}: send `Authorization: Bearer KEY`, or set OPSERVE_API_KEY"
    )


@functools.lru_cache(16)
def _check_loopback_origin(host: str | None, origin: str | None) -> None:
    """Reject a `host` that is not loopback (DNS rebinding), and a different `origin` (CSRF)."""
    if host is not None and not _is_loopback_host(host):
        raise _make_forbidden_error(f"Host {format_value(host)}")
    if origin is not None and origin.partition("://")[2].lower() != (host or "/").lower():
        raise _make_forbidden_error(f"Origin {format_value(origin)}")


@functools.lru_cache(16)
def _check_not_forwarded(header_names: tuple[bytes, ...]) -> None:
    """Reject a request whose `header_names` show a proxy, which may expose a loopback port."""
    for name in header_names:
        if _FORWARDING_HEADERS.fullmatch(name):
            header = format_value(name.decode("latin-1").title())
            raise _make_forbidden_error(f"a request with the proxy header {header}")


def _is_loopback_host(host: str) -> bool:
    try:
        hostname = urlsplit(f"//{host}").hostname or ""
        is_localhost = hostname.rstrip(".").rpartition(".")[2] == "localhost"
        return is_localhost or ipaddress.ip_address(hostname).is_loopback
    except ValueError:
        return False


def _make_forbidden_error(subject: str) -> AccessError:
    return _ForbiddenError(
        "forbidden",
        f"{subject} is rejected: without an API key, the service accepts only direct, same-origin "
        "requests to localhost or a loopback address. `opserve key` generates a key",
    )

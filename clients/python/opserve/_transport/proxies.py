"""Selects the proxy for a URL from the environment variables."""

import contextlib
import ipaddress
import os
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
_DEFAULT_PORTS = {"http": 80, "https": 443}


class ProxySetting(NamedTuple):
    """The unvalidated `url` of a proxy. Errors name `variable`, as `url` may have a password."""

    variable: str
    url: str


def find_proxy(url: SplitResult) -> ProxySetting | None:
    """Return the proxy that requests to `url` must use, or None if they connect directly."""
    if url.hostname in _LOOPBACK_HOSTS:  # A proxy cannot reach this host's loopback.
        return None
    exclusions = ",".join(os.environ[name] for name in os.environ if name.lower() == "no_proxy")
    if any(_matches_exclusion(url, entry) for entry in exclusions.replace(",", " ").split()):
        return None
    from urllib.request import getproxies  # Slow to import, and not needed for loopback.

    proxy_urls = getproxies()
    for scheme in (url.scheme, "all"):
        if proxy_url := proxy_urls.get(scheme, "").strip():
            variable = f"{scheme}_proxy"
            return ProxySetting(
                variable if variable in os.environ else variable.upper(),
                proxy_url if "://" in proxy_url else f"http://{proxy_url}",
            )
    return None


def _matches_exclusion(url: SplitResult, entry: str) -> bool:
    """Return whether the NO_PROXY `entry` covers `url`. A malformed entry covers nothing.

    An entry is `*`, a CIDR block, or an address or a domain with an optional scheme and port.
    """
    if entry == "*":
        return True
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(url.hostname or "") in ipaddress.ip_network(entry, strict=False)
    try:
        pattern = urlsplit(entry if "://" in entry else f"//{entry}")
        if pattern.port not in (None, url.port or _DEFAULT_PORTS[url.scheme]):
            return False
    except ValueError:
        return False
    domain, host = (pattern.hostname or "").strip("*."), (url.hostname or "").rstrip(".")
    return pattern.scheme in ("", "all", url.scheme) and f".{host}".endswith(f".{domain}")

"""Selects the transport for a service's URL."""

from collections.abc import Mapping
from urllib.parse import SplitResult

from opserve._transport.base import Transport
from opserve._transport.proxies import find_proxy
from opserve._transport.socket_transport import SocketTransport


def create_transport(url: SplitResult, headers: Mapping[str, str]) -> Transport:
    """Return a socket transport if `url` is plain HTTP without a proxy, or else an httpx one.

    Every request has `headers`.
    """
    # Without this header, a proxy may compress a response, which is read directly into arrays.
    headers = {"accept-encoding": "identity", **headers}
    proxy = find_proxy(url)
    if url.scheme == "http" and url.netloc.isascii() and "@" not in url.netloc and not proxy:
        return SocketTransport(url, headers)
    from opserve._transport.httpx_transport import HttpxTransport  # httpx takes 0.1 s to import.

    return HttpxTransport(url.geturl(), headers, proxy)

"""Execution modes, device names and the service's own HTTP headers."""

import enum
import re

from opserve_core.errors import RequestError, format_value

# On a response with kept tensors: the seconds after which an unused one expires.
LEASE_HEADER = "opserve-lease"
# On a request that keeps tensors: a unique id, by which a client releases them without their refs.
KEEP_ID_HEADER = "opserve-keep-id"
# On any request: a comma-separated list of the refs or keep ids of kept tensors to delete first.
RELEASE_HEADER = "opserve-release"
# On a graph's response: the hash that a later request may send instead of the graph.
GRAPH_HEADER = "opserve-graph"
# On any response: the request's id in the log. A request may supply its own.
REQUEST_ID_HEADER = "x-request-id"


class Mode(enum.StrEnum):
    GRAPH = "graph"
    EAGER = "eager"

    @classmethod
    def _missing_(cls, value: object) -> "Mode | None":
        name = str(value).upper()
        return cls.EAGER if name == "PYNATIVE" else cls.__members__.get(name)


def normalize_device_name(name: str) -> str:
    """Return the device `name` in its canonical form: `cpu`, `gpu` or `gpu:N`."""
    if name.lower() in ("cpu", "cpu:0"):
        return "cpu"
    if match := re.fullmatch(r"(?:gpu|cuda)(?::([0-9]{1,9}))?", name.lower()):
        return f"gpu:{int(match[1])}" if match[1] else "gpu"
    raise RequestError(
        "unknown_device", f"unknown device {format_value(name)}; a device is cpu, gpu or gpu:N"
    )

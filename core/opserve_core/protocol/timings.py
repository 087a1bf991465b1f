"""Formats and parses the Server-Timing header."""

import re
from typing import NamedTuple

SERVER_TIMING_HEADER = "server-timing"
_DURATION_PATTERN = re.compile(r"(\w+);dur=([0-9.]+)")


class Timings(NamedTuple):
    """The duration of each phase of a request, in milliseconds."""

    plan: float = 0
    queue: float = 0
    compile: float = 0
    compute: float = 0

    def format_header(self) -> str:
        """Return the value of the Server-Timing header."""
        return _HEADER_TEMPLATE % self

    @classmethod
    def from_header(cls, header: str) -> "Timings":
        """Parse the Server-Timing value `header`. A missing phase counts as 0."""
        durations = dict(_DURATION_PATTERN.findall(header))
        return cls(*[float(durations.get(name, 0)) for name in cls._fields])


_HEADER_TEMPLATE = ", ".join(f"{name};dur=%.3f" for name in Timings._fields)

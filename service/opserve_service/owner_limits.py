"""The syntax of `--owner-limits`, which limits what one owner can use of a shared resource."""

import re
from collections.abc import Collection

from opserve_core.errors import Error

OWNER_LIMIT_NAMES = ("memory_bytes", "kept_bytes", "stored_bytes", "queue_length")
_ANY_OWNER = "*"
_ENTRY_PATTERN = re.compile(r"([^\s:=]+):([^\s:=]+)=([0-9]{1,30})")


def parse_owner_limits(text: str, owners: Collection[str]) -> dict[str, dict[str, int]]:
    """Return the limits in `text`, by the limit's name and then by the owner, one of `owners`.

    `text` is a comma-separated list of `OWNER:LIMIT=VALUE`. The owner `*` stands for each owner
    without an entry for that limit.
    """
    limits: dict[str, dict[str, int]] = {name: {} for name in OWNER_LIMIT_NAMES}
    for position, entry in enumerate(text.split(","), 1):
        if entry.strip():
            # An error never quotes the owner, in case it is an API key.
            location = f"--owner-limits, entry {position}"
            owner, name, value = _parse_entry(entry.strip(), location, owners)
            if owner in limits[name]:
                raise Error("invalid_limit", f"{location}: an earlier entry sets the same limit")
            limits[name][owner] = value
    for values_by_owner in limits.values():
        if default := values_by_owner.pop(_ANY_OWNER, None):
            values_by_owner |= {owner: default for owner in owners if owner not in values_by_owner}
    return limits


def _parse_entry(entry: str, location: str, owners: Collection[str]) -> tuple[str, str, int]:
    """Return the owner, limit name and value of `entry`, or raise an error at `location`."""
    if not (match := _ENTRY_PATTERN.fullmatch(entry)):
        problem = "expected OWNER:LIMIT=INTEGER, such as ann:memory-bytes=1000000"
    elif match[1] != _ANY_OWNER and match[1] not in owners:
        problem = f"no key has this owner; the owners are {', '.join(sorted(owners))}"
    elif (name := match[2].replace("-", "_")) not in OWNER_LIMIT_NAMES:
        names = ", ".join(OWNER_LIMIT_NAMES).replace("_", "-")
        problem = f"{match[2]!r} is not one of the limits {names}"
    elif (value := int(match[3])) < 1:
        problem = f"{match[2]} must be at least 1"
    else:
        return match[1], name, value
    raise Error("invalid_limit", f"{location}: {problem}")

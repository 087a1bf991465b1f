"""Operator settings. Each field becomes a command-line option and an environment variable."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs

from opserve_core.errors import LimitError
from opserve_core.protocol.json_values import MAX_RANK
from opserve_core.system import get_available_cpu_count, get_available_memory
from opserve_service.owner_limits import parse_owner_limits

# The limit of pydantic's JSON parser.
MAX_JSON_DEPTH = 200


def get_default_data_dir() -> Path:
    return platformdirs.user_data_path("opserve")


def _get_default_memory_bytes() -> int:
    return get_available_memory() * 2 // 3


def _define_setting(default: Any, help: str, *, is_limit: bool = False, **metadata: object) -> Any:
    """Return a field of `Settings`. `default` is a function if it depends on the machine.

    With `is_limit`, `/v1/limits` reports the field. In `metadata`, `range` bounds an integer,
    `choices` lists the valid strings, and `is_secret` omits the value from `repr`.
    """
    metadata |= {"help": help, "is_limit": is_limit}
    factory = default if callable(default) else lambda: default
    return field(default_factory=factory, metadata=metadata, repr=not metadata.get("is_secret"))


_define_limit = partial(_define_setting, is_limit=True)


@dataclass(frozen=True, eq=False)
class Settings:
    """The service's configuration. The field names are public, as options and in `/v1/limits`."""

    host: str = _define_setting(
        "127.0.0.1", "The address to listen on. A non-loopback address requires an API key."
    )
    port: int = _define_setting(8000, "The port; 0 selects a free one.", range=(0, 65535))
    threads: int = _define_setting(get_available_cpu_count, "Threads that run CPU kernels.")
    data_dir: Path | None = _define_setting(
        None, "The directory for named tensors and stored graphs, if not the user's data directory."
    )
    cache_dir: Path = _define_setting(
        partial(platformdirs.user_cache_path, "opserve"), "The directory for compiled kernels."
    )
    ray: str | None = _define_setting(None, "Compute on the Ray cluster at HOST:PORT, or `auto`.")
    log_level: str = _define_setting(
        "info", "At info, each request is logged.", choices=("info", "warning", "error")
    )

    api_key: str | None = _define_setting(
        None,
        "Comma-separated API keys, each optionally followed by a space and its owner.",
        is_secret=True,
    )
    key_file: Path | None = _define_setting(
        None, "A file with one API key per line. If there is no key at all, it is created with one."
    )
    ssl_certfile: Path | None = _define_setting(None, "A certificate chain in PEM, to serve HTTPS.")
    ssl_keyfile: Path | None = _define_setting(
        None, "The certificate's private key, unless it is in the same file."
    )

    memory_bytes: int = _define_limit(
        _get_default_memory_bytes, "Total memory for the tensors of all requests."
    )
    body_bytes: int = _define_limit(
        _get_default_memory_bytes, "Maximum size of a request body, after decompression."
    )
    json_bytes: int = _define_limit(128 << 20, "Maximum size of the JSON in one request.")
    json_depth: int = _define_limit(
        192, "Maximum nesting depth of JSON.", range=(1, MAX_JSON_DEPTH)
    )
    rank: int = _define_limit(MAX_RANK, "Maximum number of axes of a tensor.", range=(1, MAX_RANK))
    vmap_depth: int = _define_limit(MAX_RANK, "Maximum number of vmap levels.", range=(0, MAX_RANK))
    graph_nodes: int = _define_limit(200_000, "Maximum nodes of a graph, including nested ones.")
    queue_length: int = _define_limit(256, "Maximum concurrent runs, uploads and downloads.")
    stored_bytes: int = _define_limit(
        1 << 40, "Total disk space for the named tensors and stored graphs of all owners."
    )
    lease_seconds: int = _define_limit(600, "Time after which an unused kept tensor is evictable.")
    stall_seconds: int = _define_limit(30, "Timeout for a client that stops sending or reading.")
    drain_seconds: int = _define_limit(
        30, "Time that running requests have to finish after SIGTERM.", range=(0, None)
    )
    owner_limits: str | None = _define_setting(
        None,
        "Comma-separated OWNER:LIMIT=VALUE, where LIMIT is memory-bytes, kept-bytes, stored-bytes "
        "or queue-length, and the OWNER * is the default for all owners.",
    )

    def get_owner_limits(self, name: str, owners: Collection[str]) -> dict[str, int]:
        """Return the limit `name` of each of `owners` for which `owner_limits` sets it.

        `owners` must list every owner. Raise `Error` if any entry of `owner_limits` is invalid.
        """
        return parse_owner_limits(self.owner_limits or "", owners)[name]

    def get_limits(self) -> dict[str, int]:
        """Return the value of each setting that is a limit, by name."""
        names = (setting.name for setting in fields(self) if setting.metadata["is_limit"])
        return {name: getattr(self, name) for name in names}

    def check_rank(self, shape: tuple[int, ...]) -> None:
        """Raise `LimitError` if `shape` has more than `rank` axes."""
        if len(shape) > self.rank:
            raise make_limit_error(f"it has {len(shape)} axes", "rank", self.rank)


def make_limit_error(description: str, setting_name: str, limit: int) -> LimitError:
    """Return the error for exceeding `limit`, the value of `setting_name`, as in `description`."""
    option = setting_name.replace("_", "-")
    return LimitError("too_large", f"{description}, and the limit is {limit:,} (--{option})")

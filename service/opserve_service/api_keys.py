"""API keys, each mapped to the owner whose tensors and graphs it can access."""

import hashlib
import hmac
import ipaddress
import logging
import os
import re
import secrets
import socket
from pathlib import Path

from opserve_core.errors import Error
from opserve_service.settings import Settings

logger = logging.getLogger(__name__)

# The owner of all stored data when no key is configured.
DEFAULT_OWNER = "default"
# An owner is lowercase, because it names a directory and some file systems ignore case.
_ENTRY_PATTERN = re.compile(r"([!-~]+)(?:\s+([a-z0-9][a-z0-9_-]{0,63}))?")
_COMMENT_PATTERN = re.compile(r"(^|\s)#.*")


def generate_key() -> str:
    return secrets.token_hex(24)


class ApiKeys:
    """The keys that `settings` configures. A host other than loopback requires at least one."""

    def __init__(self, settings: Settings) -> None:
        owners_by_key = read_keys(settings.api_key, settings.key_file)
        self._entries = [(_hash_key(key), owner) for key, owner in owners_by_key.items()]
        self.is_required = bool(owners_by_key)
        self.owners = set(owners_by_key.values()) or {DEFAULT_OWNER}
        if not owners_by_key and not _is_loopback(settings.host):
            raise Error(
                "no_key",
                f"--host {settings.host!r} is open to other machines, so it needs an API key. "
                "Make one with `opserve key`, and set OPSERVE_API_KEY to it here and for clients",
            )

    def find_owner(self, key: str) -> str | None:
        """Return the owner of `key`, or None. The comparison takes constant time."""
        digest = _hash_key(key)
        matches = [
            owner for expected, owner in self._entries if hmac.compare_digest(expected, digest)
        ]
        return matches[0] if matches else None


def read_keys(key_list: str | None, key_file: Path | None) -> dict[str, str]:
    """Return the owner of each key in the comma-separated `key_list` and in `key_file`.

    Error messages give an entry's location and never its text, because they are logged.
    """
    entries = [
        (f"--api-key, entry {position}", entry)
        for position, entry in enumerate((key_list or "").split(","), 1)
    ]
    if key_file:
        lines = _read_key_file(key_file, create=not key_list).splitlines()
        entries += [
            (f"{key_file}, line {line_number}", _COMMENT_PATTERN.sub("", line))
            for line_number, line in enumerate(lines, 1)
        ]
    owners_by_key: dict[str, str] = {}
    for location, entry in entries:
        if match := _ENTRY_PATTERN.fullmatch(entry.strip()):
            key, owner = match[1], match[2] or _hash_key(match[1]).hex()[:32]
            if owners_by_key.setdefault(key, owner) != owner:
                raise Error("invalid_key", f"{location}: this key already has another owner")
        elif entry.strip():
            raise Error(
                "invalid_key",
                f"{location}: expected a key in ASCII, optionally followed by a space and an owner "
                "of lowercase letters, digits, '_' and '-'",
            )
    if not owners_by_key and (key_list or key_file):
        raise Error("invalid_key", f"there is no key in {key_file or '--api-key'}")
    return owners_by_key


def _read_key_file(path: Path, *, create: bool) -> str:
    """Return the text of `path`. With `create`, a missing file is first written with a new key."""
    try:
        if not path.exists():
            if not create:
                logger.warning("There is no key file at %s, so only --api-key's keys work", path)
                return ""
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                print(generate_key(), file=file, flush=True)
                os.fsync(file.fileno())
        return path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise Error("invalid_key", f"the key file cannot be used: {error}") from None


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _is_loopback(host: str) -> bool:
    """Return whether every address that `host` resolves to is a loopback address."""
    try:
        address_infos = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise Error("invalid_host", f"--host {host!r} is not an address: {error}") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in address_infos)

"""Tensors that requests `keep`: stored in memory under a lease, which each use renews."""

import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from opserve_core.errors import NotFoundError, RequestError, format_value
from opserve_core.ir.types import TensorType
from opserve_core.lru import LRUCache
from opserve_service.memory.tensors import AnyBlock, ResidentTensor
from opserve_service.store.lease_table import Lease, LeaseTable
from opserve_service.store.quota import ENTRY_OVERHEAD_BYTES, Quota

# Distinguishes these refs from the names of named tensors, which cannot start with it.
LEASED_REF_PREFIX = "_"
_KEEP_ID_PATTERN = re.compile(r"[A-Za-z0-9]{16,64}")
# How many released keep ids an owner remembers, in case their requests are still running.
_MAX_RELEASED_KEEP_IDS = 4096
# How many evicted refs an owner remembers, so that the error for one can name the cause.
_MAX_EVICTED_REFS = 4096


class LeasedTensors:
    """One owner's kept tensors, charged to `quota`. `table` evicts expired ones on demand."""

    def __init__(self, quota: Quota, table: LeaseTable) -> None:
        self._quota, self.table, self.lease_seconds = quota, table, table.lease_seconds
        self._leases: dict[str, Lease] = {}
        self._evicted_refs = LRUCache[str, bool](_MAX_EVICTED_REFS)
        self._refs_by_keep_id: dict[str, set[str]] = {}
        self._released_keep_ids = LRUCache[str, bool](_MAX_RELEASED_KEEP_IDS)

    def get_types(self) -> dict[str, TensorType]:
        """Return the type of each tensor by ref. It may be called from any thread."""
        return {ref: lease.tensor.type for ref, lease in self._leases.copy().items()}

    def reserve_tensors(self, sizes: Sequence[int]) -> AbstractContextManager[None]:
        """Reserve quota for new tensors that take `sizes` bytes of the arena."""
        quota, nbytes = self._quota, sum(sizes) + ENTRY_OVERHEAD_BYTES * len(sizes)
        if nbytes > quota.available_bytes:
            self.table.reclaim_quota(quota.share, quota.owner, nbytes)
        return quota.reserve_bytes(nbytes)

    def add_tensors(
        self, tensors: Sequence[ResidentTensor[Any]], keep_id: str | None = None
    ) -> list[str]:
        """Start a lease on each of one request's `tensors`, and return their refs.

        The refs derive from the request's `keep_id`, so a repeated request replaces its tensors.
        Raise `RequestError` if `keep_id` is malformed or has been released.
        """
        if keep_id is None:
            keep_id = secrets.token_hex(12)
        else:
            self._check_keep_id(keep_id)
        if keep_id in self._refs_by_keep_id:
            self.release_leases(list(self._refs_by_keep_id[keep_id]))
        refs = [f"{LEASED_REF_PREFIX}{keep_id}_{index}" for index in range(len(tensors))]
        for ref, tensor in zip(refs, tensors, strict=True):
            lease = Lease(ref, self._quota.owner, keep_id, tensor, self._evict_tensor)
            self._leases[ref] = lease
            self.table.add_lease(lease)
            self._quota.used_bytes += lease.quota_bytes
        if refs:
            self._refs_by_keep_id[keep_id] = set(refs)
        return refs

    def get_tensor(self, ref: str) -> ResidentTensor[AnyBlock]:
        """Return the tensor of `ref` and renew its lease, or raise `NotFoundError`."""
        if (lease := self._leases.get(ref)) is None:
            eviction = f"unused for {self.lease_seconds:g} s and its memory"
            cause = (
                f"it was evicted, because it went {eviction} was needed"
                if self._evicted_refs.get(ref)
                else f"a kept tensor lasts until it is deleted, the service restarts, or it goes "
                f"{eviction} is needed"
            )
            raise NotFoundError("unknown_tensor", f"unknown tensor {format_value(ref)}: {cause}")
        self.table.renew_lease(lease)
        return lease.tensor

    def renew_leases(self, refs: Iterable[str]) -> None:
        """Restart the leases of `refs`, ignoring unknown ones."""
        for ref in refs:
            if lease := self._leases.get(ref):
                self.table.renew_lease(lease)

    def release_leases(self, names: Iterable[str]) -> None:
        """Delete the tensors of `names`, which are refs or keep ids, ignoring unknown ones."""
        for name in names:
            if lease := self._leases.pop(name, None):
                self.table.remove_lease(lease)
                self._quota.used_bytes -= lease.quota_bytes
                sibling_refs = self._refs_by_keep_id[lease.keep_id]
                sibling_refs.remove(name)
                if not sibling_refs:
                    del self._refs_by_keep_id[lease.keep_id]
            elif _KEEP_ID_PATTERN.fullmatch(name):
                self._released_keep_ids.put(name, True)
                self.release_leases(list(self._refs_by_keep_id.get(name, ())))

    def _evict_tensor(self, ref: str) -> None:
        self.release_leases([ref])
        self._evicted_refs.put(ref, True)

    def _check_keep_id(self, keep_id: str) -> None:
        if not _KEEP_ID_PATTERN.fullmatch(keep_id):
            cause = "is not 16 to 64 ASCII letters and digits"
        elif self._released_keep_ids and self._released_keep_ids.get(keep_id):
            cause = "has been released"
        else:
            return
        raise RequestError("invalid_request", f"the keep id {format_value(keep_id)} {cause}")

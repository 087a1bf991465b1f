"""The order in which a worker gives time slices to jobs: round-robin by owner, and then by job."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterator

# The time after which an owner's turn ends, which is about one time slice. A longer turn batches
# more small jobs, and delays each other owner by as much.
_TURN_SECONDS = 2e-3


class RunQueue:
    """The ids of unfinished jobs. An owner's time does not depend on how many jobs it has."""

    def __init__(self) -> None:
        self._job_ids = defaultdict[str | None, OrderedDict[int, None]](OrderedDict)

    def add_job(self, owner: str | None, job_id: int) -> None:
        self._job_ids[owner][job_id] = None

    def remove_job(self, owner: str | None, job_id: int) -> None:
        del self._job_ids[owner][job_id]
        if not self._job_ids[owner]:
            del self._job_ids[owner]

    def list_owners(self) -> list[str | None]:
        """Return the owners that have jobs."""
        return list(self._job_ids)

    def iterate_turn(self, owner: str | None) -> Iterator[int]:
        """Yield each job of `owner` at most once, longest waiting first, until its turn ends."""
        job_ids, deadline = self._job_ids[owner], time.perf_counter() + _TURN_SECONDS
        for job_id in list(job_ids):
            job_ids.move_to_end(job_id)
            yield job_id
            if time.perf_counter() > deadline:
                return

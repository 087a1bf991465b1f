"""Allocates ranges of a linear address space, such as a workspace or the service's arena."""

import bisect

# The size of a cache line, and of the widest vector.
ALIGNMENT = 64


def align_size(nbytes: int) -> int:
    """Return `nbytes` rounded up to a multiple of `ALIGNMENT`."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class OffsetAllocator:
    """A first-fit allocator. Preferring low offsets reuses pages that are already resident.

    `end_offset` is the end of the highest allocated range.
    """

    def __init__(self) -> None:
        self.end_offset = 0
        self._free_ranges: list[tuple[int, int]] = []  # Sorted (start, end) pairs.

    def allocate(self, nbytes: int) -> int:
        """Return the lowest aligned offset at which `nbytes` are free, and mark them used."""
        nbytes = align_size(nbytes)
        for index, (start, end) in enumerate(self._free_ranges):
            if end - start >= nbytes:
                remainder = [(start + nbytes, end)] if end - start > nbytes else []
                self._free_ranges[index : index + 1] = remainder
                return start
        self.end_offset += nbytes
        return self.end_offset - nbytes

    def free(self, start: int, nbytes: int) -> None:
        """Release the `nbytes` at offset `start`, coalescing them with adjacent free ranges."""
        if not nbytes:
            return
        free_ranges, end = self._free_ranges, start + align_size(nbytes)
        index = bisect.bisect(free_ranges, (start, end))
        if index < len(free_ranges) and free_ranges[index][0] == end:
            end = free_ranges.pop(index)[1]
        if index and free_ranges[index - 1][1] == start:
            index -= 1
            start = free_ranges.pop(index)[0]
        if end == self.end_offset:
            self.end_offset = start
        else:
            free_ranges.insert(index, (start, end))

    def get_free_ranges(self, end: int) -> list[tuple[int, int]]:
        """Return the (start, end) pairs of the free ranges below offset `end`."""
        return [*self._free_ranges, (self.end_offset, end)]

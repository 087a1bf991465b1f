"""A write-combining buffer for non-temporal stores of short rows.

A non-temporal store is only fast if it fills its cache line, which a short row does not. A batch of
rows is therefore written to a buffer on the stack, and copied to the output in whole cache lines.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from opserve_core.dtypes import DType
from opserve_kernels.allocator import ALIGNMENT
from opserve_kernels.cpu.builder import Pointer, Value
from opserve_kernels.cpu.kernel import Cursor, KernelContext
from opserve_kernels.cpu.loop_nest import STAGED_ELEMENTS, Level, StoreMode


@contextmanager
def emit_row_loop(context: KernelContext, outer: Cursor) -> Iterator[Cursor]:
    """Loop over the chunk's rows, and yield the cursor `outer` advanced to each.

    In `StoreMode.STAGED`, the output pointers of `context` point into write-combining buffers for
    the duration of the `with` block. In the other modes, all the rows form one batch.
    """
    builder, body, row_range = context.builder, context.body, context.ranges[Level.ROW]
    is_staged, width = context.store_mode.equals(StoreMode.STAGED), context.ranges[Level.LANE].stop
    batch_rows = is_staged.select(builder.constant(STAGED_ELEMENTS) // width, row_range.stop)
    with builder.emit_for(row_range.start, row_range.stop, batch_rows) as batch_start:
        batch_stop = row_range.stop.min(batch_start + batch_rows)
        first_row = outer.advance(Level.ROW, batch_start)
        pointers, copies = list(context.pointers), []
        for access, index in body.stores:
            itemsize = body.instructions[index].dtype.itemsize
            byte_offset = first_row.offsets[access] * itemsize
            buffer = builder.allocate_stack(
                DType.UINT8, count=STAGED_ELEMENTS * itemsize + ALIGNMENT
            )
            buffer += byte_offset & (ALIGNMENT - 1)  # match the destination's alignment
            destination = pointers[access] + byte_offset
            nbytes = (batch_stop - batch_start) * width * itemsize
            (destination + nbytes).prefetch()  # the last cache line is shared with the next batch
            copies.append((destination, buffer, nbytes))
            staged_base = (buffer + -byte_offset).to_address()
            base = is_staged.select(staged_base, pointers[access].to_address())
            context.pointers[access] = builder.emit_pointer(base, DType.UINT8)
        with builder.emit_for(batch_start, batch_stop) as row_index:
            yield outer.advance(Level.ROW, row_index)
        context.pointers[:] = pointers
        with builder.emit_if(is_staged):
            for copy in copies:
                _flush_buffer(*copy)


def _flush_buffer(destination: Pointer, buffer: Pointer, nbytes: Value) -> None:
    """Copy `nbytes` from `buffer` to `destination`, with non-temporal stores for whole lines."""
    aligned_start = (-destination.to_address() & (ALIGNMENT - 1)).min(nbytes)
    aligned_stop = nbytes - ((nbytes - aligned_start) & (ALIGNMENT - 1))
    destination.copy_from(buffer, aligned_start)
    with destination.builder.emit_for(aligned_start, aligned_stop, ALIGNMENT) as offset:
        (destination + offset).store_nontemporal((buffer + offset).load(ALIGNMENT))
    (destination + aligned_stop).copy_from(buffer + aligned_stop, nbytes - aligned_stop)

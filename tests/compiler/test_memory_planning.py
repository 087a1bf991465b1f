"""Buffer lifetimes and workspace offsets."""

from opserve_kernels.loop_ir.loops import Buffer
from opserve_kernels.schedule.memory_planning import RepeatedUses, plan_memory


def get_offsets(uses, *buffers):
    locations = plan_memory([], uses).locations
    return [locations[buffer].byte_offset for buffer in buffers]


def test_external_buffers_have_their_own_bases_and_temporaries_are_aligned():
    source, first, second, result = Buffer(8), Buffer(100), Buffer(1), Buffer(8)
    locations, workspace_bytes = plan_memory([source, result], [[source, first, second, result]])
    assert locations == {source: (0, 0), result: (1, 0), first: (2, 0), second: (2, 128)}
    assert workspace_bytes == 192


def test_a_chain_of_temporaries_alternates_between_two_offsets():
    a, b, c, d = (Buffer(64) for _ in range(4))
    assert get_offsets([[a], [a, b], [b, c], [c, d]], a, b, c, d) == [0, 64, 0, 64]


def test_a_buffer_that_enters_a_loop_is_live_until_the_loop_ends():
    invariant, scratch, later = (Buffer(64) for _ in range(3))
    uses = [[invariant], RepeatedUses([[invariant], [scratch]]), [later]]
    assert get_offsets(uses, invariant, scratch, later) == [0, 64, 0]


def test_a_buffer_that_leaves_a_loop_is_live_from_the_start_of_the_loop():
    scratch, result = Buffer(64), Buffer(64)
    uses = [RepeatedUses([[scratch], [result]]), [result]]
    assert get_offsets(uses, scratch, result) == [0, 64]


def test_buffers_local_to_one_iteration_share_memory():
    first, second = Buffer(64), Buffer(64)
    assert get_offsets([RepeatedUses([[first], [second]])], first, second) == [0, 0]


def test_a_buffer_read_in_an_inner_loop_is_live_throughout_the_outer_loop():
    invariant, scratch = Buffer(64), Buffer(64)
    uses = [[invariant], RepeatedUses([RepeatedUses([[invariant]]), [scratch]])]
    assert get_offsets(uses, invariant, scratch) == [0, 64]

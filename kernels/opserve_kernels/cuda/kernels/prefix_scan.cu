// Prefix-scan kernel. A "line" is one sequence that is scanned.
//
// A subgroup of SUBGROUP_WIDTH threads scans ITEMS x SUBGROUP_WIDTH consecutive elements of a line
// with warp shuffles. SUBGROUP_COUNT subgroups scan one tile of the line together, through shared
// memory, and a block has LINES_PER_BLOCK lines.
//
// A block scans all tiles of its lines in order, unless that would leave the GPU idle. With
// USES_LOOK_BACK it scans one tile, and reads the total of the earlier tiles from a tree that the
// earlier blocks fill as they run (decoupled look-back). Like CUB, this relies on blocks starting in
// order. The shape of the tree fixes the order of the operations, so the result is deterministic.

constexpr int THREADS_PER_LINE = SUBGROUP_COUNT * SUBGROUP_WIDTH;
constexpr int LINES_PER_BLOCK = BLOCK_THREADS / THREADS_PER_LINE;
constexpr int TREE_RADIX = THREADS_PER_LINE, STATE_WORDS = sizeof(State) / 4;
using StateWords = Vector<u32, STATE_WORDS>;

namespace {
__shared__ State subgroup_totals[SUBGROUP_COUNT][LINES_PER_BLOCK];
}

// With subgroups of one thread, adjacent threads take adjacent lines, so that their loads coalesce.
DEVICE int get_lane() { return threadIdx.x % SUBGROUP_WIDTH; }

DEVICE int get_subgroup() {
    return SUBGROUP_WIDTH == 1 ? threadIdx.x / LINES_PER_BLOCK : threadIdx.x / SUBGROUP_WIDTH % SUBGROUP_COUNT;
}

DEVICE int get_line_in_block() {
    return SUBGROUP_WIDTH == 1 ? threadIdx.x % LINES_PER_BLOCK : threadIdx.x / THREADS_PER_LINE;
}

// Returns the `state` of this subgroup's `source_lane`.
DEVICE State shuffle_state(State state, int source_lane) {
    if (SUBGROUP_WIDTH == 1) return state;
    auto words = bit_cast<StateWords>(state);
#pragma unroll
    for (u32& word : words.lane) word = __shfl_sync(FULL_WARP_MASK, word, source_lane, SUBGROUP_WIDTH);
    return bit_cast<State>(words);
}

// Returns the inclusive scan of `state` over the lanes of a subgroup.
DEVICE State scan_lanes(State state) {
#pragma unroll
    for (int distance = 1; distance < SUBGROUP_WIDTH; distance *= 2) {
        const State earlier = shuffle_state(state, get_lane() - distance + SUBGROUP_WIDTH);
        if (get_lane() >= distance) state = combine_states(earlier, state);
    }
    return state;
}

// Returns the total of a line's subgroups, and sets `prefix` to the total of those before this one.
DEVICE State scan_subgroups(State subgroup_total, State& prefix) {
    __syncthreads();
    if (get_lane() == 0) subgroup_totals[get_subgroup()][get_line_in_block()] = subgroup_total;
    __syncthreads();
    State total = get_identity();
#pragma unroll
    for (int i = 0; i < SUBGROUP_COUNT; ++i) {
        if (i == get_subgroup()) prefix = total;
        total = combine_states(total, subgroup_totals[i][get_line_in_block()]);
    }
    return total;
}

// A total in the look-back tree. Each word has its own ready flag in bit 32, so none needs a fence.
struct TreeNode {
    volatile u64 flagged_words[STATE_WORDS];

    DEVICE void publish_state(State state) {
#pragma unroll
        for (int i = 0; i < STATE_WORDS; ++i) flagged_words[i] = 1ull << 32 | bit_cast<StateWords>(state).lane[i];
    }

    DEVICE State wait_for_state() const {
        StateWords words;
        for (u32 is_ready = 0; !is_ready;) {
            is_ready = 1;
#pragma unroll
            for (int i = 0; i < STATE_WORDS; ++i) {
                const u64 word = flagged_words[i];
                words.lane[i] = word, is_ready &= word >> 32;
            }
        }
        return bit_cast<State>(words);
    }
};

// Publishes `total`, the total of `tile`, and returns the total of the tiles before it.
//
// `level` points to the leaves of this line's tree, whose nodes are `node_stride` apart. The last
// tile under a node of the next level publishes that node. `get_identity()` is only a left identity,
// so the threads that have no node to read are the first ones.
DEVICE State look_back(TreeNode* level, i64 node_stride, Index tile_count, Index tile, State total) {
    const int rank = get_subgroup() * SUBGROUP_WIDTH + get_lane();
    State prefix = get_identity(), unused;
    for (bool is_last = true, is_first = true; tile_count > 1; tile_count = (tile_count + TREE_RADIX - 1) / TREE_RADIX) {
        const int earlier_siblings = tile % TREE_RADIX, distance = TREE_RADIX - rank;
        if (is_last && rank == 0) level[tile * node_stride].publish_state(total);
        const State sibling =
            distance <= earlier_siblings ? level[(tile - distance) * node_stride].wait_for_state() : get_identity();
        const State sibling_total = scan_subgroups(shuffle_state(scan_lanes(sibling), SUBGROUP_WIDTH - 1), unused);
        prefix = is_first ? sibling_total : combine_states(sibling_total, prefix);
        total = combine_states(sibling_total, total);
        is_first &= earlier_siblings == 0, is_last &= earlier_siblings == TREE_RADIX - 1;
        level += tile_count * node_stride, tile /= TREE_RADIX;
    }
    return prefix;
}

KERNEL {
    const Index line_group_count = args.parameters.line_group_count, tile_count = args.parameters.tile_count;
    const Index length = args.reduction.count;
    const Index line = args.get_block_index() % line_group_count * LINES_PER_BLOCK + get_line_in_block();
    const bool is_in_bounds = line < args.parallel.count;
    const Position line_start = args.parallel.add_index(args.get_origin(), is_in_bounds ? line : 0);

    State tile_prefix = get_identity();
    for (Index tile = args.get_block_index() / line_group_count; tile < tile_count;
         tile += USES_LOOK_BACK ? tile_count : 1) {
        const Index first_index = (tile * SUBGROUP_COUNT + get_subgroup()) * ITEMS * SUBGROUP_WIDTH + get_lane();
        State items[ITEMS];
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) {  // items past the end repeat the last element, and are not stored
            const Index index = min_index(first_index + i * SUBGROUP_WIDTH, length - 1);
            items[i] = load_state(args, args.reduction.add_index(line_start, index), index);
        }
        State subgroup_total = SUBGROUP_COUNT == 1 ? tile_prefix : get_identity(), subgroup_prefix;
#pragma unroll
        for (State& item : items) {
            item = combine_states(subgroup_total, scan_lanes(item));
            subgroup_total = shuffle_state(item, SUBGROUP_WIDTH - 1);
        }

        if constexpr (SUBGROUP_COUNT == 1) {
            tile_prefix = subgroup_total;
        } else {
            const State tile_total = scan_subgroups(subgroup_total, subgroup_prefix);
            TreeNode* const leaves = (TreeNode*)args.pointers[ACCESS_COUNT - 1] + line;
            if (USES_LOOK_BACK) {
                tile_prefix = look_back(leaves, i64(line_group_count) * LINES_PER_BLOCK, tile_count, tile, tile_total);
            }
            subgroup_prefix = get_subgroup() ? combine_states(tile_prefix, subgroup_prefix) : tile_prefix;
            tile_prefix = combine_states(tile_prefix, tile_total);
        }
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) {
            const Index index = first_index + i * SUBGROUP_WIDTH;
            const State state = SUBGROUP_COUNT == 1 ? items[i] : combine_states(subgroup_prefix, items[i]);
            if (is_in_bounds && index < length) store_results(args, args.reduction.add_index(line_start, index), state);
        }
    }
}

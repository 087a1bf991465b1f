// Pairwise reduction kernel, tiled like a matrix product.
//
// A block is a square of BLOCK_SIDE x BLOCK_SIDE threads, and each thread accumulates ROWS x COLUMNS
// outputs in registers. The operands of the block's rows and columns are staged in shared memory,
// DEPTH terms at a time, so that each is read from global memory once per block and not once per
// output. The next DEPTH terms are prefetched into registers while the current ones are accumulated.

// Stages the operands of a block's rows, or of its columns. A "line" is one row or column, and
// IS_CONTIGUOUS means that its terms are adjacent in memory. A thread's THREAD_TILE lines are
// BLOCK_SIDE apart, so that a warp's outputs are adjacent, but they are staged in adjacent slots, so
// that one instruction reads them all.
template <class Operands, int THREAD_TILE, bool IS_CONTIGUOUS>
struct TileLoader {
    static constexpr int LINES = BLOCK_SIDE * THREAD_TILE, LOADS_PER_THREAD = DEPTH * LINES / BLOCK_THREADS;
    using SharedTile = Operands[DEPTH][LINES + 4];  // padded against bank conflicts

    Operands prefetched[LOADS_PER_THREAD];

    static DEVICE int get_term(int i) {
        return IS_CONTIGUOUS ? threadIdx.x % DEPTH : threadIdx.x / LINES + i * (BLOCK_THREADS / LINES);
    }

    static DEVICE int get_slot(int i) {
        return IS_CONTIGUOUS ? threadIdx.x / DEPTH + i * (BLOCK_THREADS / DEPTH) : threadIdx.x % LINES;
    }

    // Loads this thread's operands into registers, by calling `load(line, term)`.
    template <class Load>
    DEVICE void prefetch_operands(Load load) {
#pragma unroll
        for (int i = 0; i < LOADS_PER_THREAD; ++i) {
            prefetched[i] = load(get_slot(i) % THREAD_TILE * BLOCK_SIDE + get_slot(i) / THREAD_TILE, get_term(i));
        }
    }

    DEVICE void store_operands(SharedTile& tile) const {
#pragma unroll
        for (int i = 0; i < LOADS_PER_THREAD; ++i) tile[get_term(i)][get_slot(i)] = prefetched[i];
    }
};

using RowLoader = TileLoader<RowOperands, ROWS, ROWS_ARE_CONTIGUOUS>;
using ColumnLoader = TileLoader<ColumnOperands, COLUMNS, COLUMNS_ARE_CONTIGUOUS>;

namespace {
alignas(16) __shared__ RowLoader::SharedTile row_tile;
alignas(16) __shared__ ColumnLoader::SharedTile column_tile;
}

// Advances `position` to `line`. A tile that extends past the last line reads that line again.
template <class Lines>
DEVICE Position add_clamped_index(const Lines& lines, const Position& position, Index line) {
    return lines.add_index(position, min_index(line, lines.count - 1));
}

#define FOR_EACH_COLUMN _Pragma("unroll") for (int j = 0; j < COLUMNS; ++j)
#define FOR_EACH_OUTPUT _Pragma("unroll") for (int i = 0; i < ROWS; ++i) FOR_EACH_COLUMN

KERNEL {
    const Parameters& parameters = args.parameters;
    const Index split = args.get_block_index() % parameters.split_count;
    const Index tile = args.get_block_index() / parameters.split_count;
    const Index first_column = tile % parameters.column_tile_count * ColumnLoader::LINES;
    const Index first_row = tile / parameters.column_tile_count % parameters.row_tile_count * RowLoader::LINES;
    const Position origin = args.parallel.add_index(
        args.get_origin().add_strides(args.extra_strides, split),
        tile / parameters.column_tile_count / parameters.row_tile_count);
    const int row = threadIdx.x / BLOCK_SIDE, column = threadIdx.x % BLOCK_SIDE;
    const auto locate_output = [&](int i, int j) {
        const Position row_start = add_clamped_index(args.rows, origin, first_row + row + i * BLOCK_SIDE);
        return add_clamped_index(args.columns, row_start, first_column + column + j * BLOCK_SIDE);
    };

    const Index stop = min_index((split + 1) * parameters.terms_per_split, args.reduction.count);
    RowLoader row_loader;
    ColumnLoader column_loader;
    const auto prefetch_terms = [&](Index first_term) {
        const auto locate_term = [&](const Position& line_start, int term) {
            return args.reduction.add_index(line_start, min_index(first_term + term, stop - 1));
        };
        row_loader.prefetch_operands([&](int line, int term) {
            return load_row_operands(args, locate_term(add_clamped_index(args.rows, origin, first_row + line), term));
        });
        column_loader.prefetch_operands([&](int line, int term) {
            return load_column_operands(
                args, locate_term(add_clamped_index(args.columns, origin, first_column + line), term));
        });
    };
    prefetch_terms(split * parameters.terms_per_split);

    State total[ROWS][COLUMNS], partial[ROWS][COLUMNS];
    InvariantOperands invariants[ROWS][COLUMNS];
    FOR_EACH_OUTPUT {
        total[i][j] = partial[i][j] = get_identity();
        invariants[i][j] = load_invariant_operands(args, locate_output(i, j));
    }
    const auto accumulate_outputs = [&](int term) {
        FOR_EACH_OUTPUT {
            partial[i][j] = accumulate_term(
                args, row_tile[term][row * ROWS + i], column_tile[term][column * COLUMNS + j],
                invariants[i][j], partial[i][j]);
        }
    };

    for (Index first_term = split * parameters.terms_per_split, term_count = DEPTH; first_term < stop;
         first_term += DEPTH, term_count += DEPTH) {
        __syncthreads();
        row_loader.store_operands(row_tile);
        column_loader.store_operands(column_tile);
        __syncthreads();
        if (first_term + DEPTH < stop) prefetch_terms(first_term + DEPTH);
        if (first_term + DEPTH <= stop) {
#pragma unroll UNROLL
            for (int term = 0; term < DEPTH; ++term) accumulate_outputs(term);
        } else {
#pragma unroll 1
            for (int term = 0; term < stop - first_term; ++term) accumulate_outputs(term);
        }
        if (term_count % ACCUMULATION_BLOCK == 0 && first_term + DEPTH < stop) {
            FOR_EACH_OUTPUT flush_partial(total[i][j], partial[i][j]);
        }
    }

    // The epilogue is too long to unroll over the rows, and registers cannot be indexed at run time.
    // So each iteration stores row 0 of `total`, and shifts the other rows up.
    FOR_EACH_OUTPUT total[i][j] = combine_states(total[i][j], partial[i][j]);
#pragma unroll 1
    for (int stored = 0; stored < ROWS && first_row + row + stored * BLOCK_SIDE < args.rows.count; ++stored) {
        FOR_EACH_COLUMN {
            if (first_column + column + j * BLOCK_SIDE < args.columns.count) {
                store_results(args, locate_output(stored, j), total[0][j]);
            }
        }
        FOR_EACH_OUTPUT total[i][j] = total[i + (i + 1 < ROWS)][j];
    }
}

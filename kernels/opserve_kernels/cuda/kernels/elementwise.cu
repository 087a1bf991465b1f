// Elementwise kernel: each result depends on the operands at one position.
//
// A block covers ITEMS x BLOCK_THREADS consecutive vectors. Adjacent threads take adjacent vectors,
// so that a warp's accesses coalesce. A thread loads the operands of all its ITEMS before it stores
// any result, so that the latencies of its loads overlap.

KERNEL {
    const Index first_index = args.get_block_index() * BLOCK_THREADS * ITEMS + threadIdx.x;
    Position positions[ITEMS];
    Results results[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        if (first_index + i * BLOCK_THREADS < args.parallel.count) {
            positions[i] = args.parallel.add_index(args.get_origin(), first_index + i * BLOCK_THREADS);
            results[i] = compute_results(args, positions[i]);
        }
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        if (first_index + i * BLOCK_THREADS < args.parallel.count) store_results(args, positions[i], results[i]);
    }
}

// Reduction kernel: `threads_per_output` threads, a power of two, reduce each output.
//
// Each of them accumulates a strided subset of the terms, and then they combine their states in a
// tree in shared memory. The order of the additions therefore depends only on the shape. Adjacent
// threads take adjacent terms if `is_inner_reduction`, and adjacent outputs otherwise, so that loads
// coalesce. The terms may be split over `split_count` blocks, which each store a partial result.

namespace {
__shared__ State states[BLOCK_THREADS];
}

KERNEL {
    const Parameters& parameters = args.parameters;
    const int threads_per_output = parameters.threads_per_output;
    const int outputs_per_block = BLOCK_THREADS / threads_per_output, thread = threadIdx.x;
    const int rank = parameters.is_inner_reduction ? thread % threads_per_output : thread / outputs_per_block;
    const int output_in_block =
        parameters.is_inner_reduction ? thread / threads_per_output : thread % outputs_per_block;
    const Index split = args.get_block_index() % parameters.split_count;
    const Index output = args.get_block_index() / parameters.split_count * outputs_per_block + output_in_block;
    const bool is_in_bounds = output < args.parallel.count;
    const Position position =
        args.parallel.add_index(args.get_origin().add_strides(args.extra_strides, split), is_in_bounds ? output : 0);

    State total = get_identity(), partial = get_identity();
    if (is_in_bounds && evaluate_predicate(args, position)) {
        const Index stop = min_index((split + 1) * parameters.terms_per_split, args.reduction.count);
        Index term = split * parameters.terms_per_split + rank;
        const auto accumulate_next = [&] {
            partial = accumulate_term(args, args.reduction.add_index(position, term), partial);
            term += threads_per_output;
        };
        // A full accumulation block has no bounds check between its loads.
        while (term + (ACCUMULATION_BLOCK - 1) * threads_per_output < stop) {
#pragma unroll UNROLL
            for (int i = 0; i < ACCUMULATION_BLOCK; ++i) accumulate_next();
            flush_partial(total, partial);
        }
        const int remaining_terms = (stop - term + threads_per_output - 1) / threads_per_output;
#pragma unroll TAIL_UNROLL
        for (int i = 0; i < remaining_terms; ++i) accumulate_next();
    }

    states[thread] = combine_states(total, partial);
    const int rank_stride = parameters.is_inner_reduction ? 1 : outputs_per_block;
    for (int half = threads_per_output / 2; half > 0; half /= 2) {
        __syncthreads();
        if (rank < half) states[thread] = combine_states(states[thread], states[thread + half * rank_stride]);
    }
    if (is_in_bounds && rank == 0) store_results(args, position, states[thread]);
}

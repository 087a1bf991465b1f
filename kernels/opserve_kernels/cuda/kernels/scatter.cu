// Deterministic scatter-add kernel. It has no tiles, because any term may go to any output.
//
// The result of atomic float additions depends on their order, and that of integer additions does
// not. So each output's terms are added in fixed point, scaled to the largest of them, in LIMB_COUNT
// words of `limb_bits` bits each. That is more precision than the terms have, and leaves the upper
// bits of each word for carries. Each phase is one launch:
//
//   CLEAR          a thread per output zeroes its accumulator
//   FIND_EXPONENT  a thread per term finds each output's largest exponent (floats only)
//   ACCUMULATE     a thread per term adds it to its output's accumulator
//   STORE          a thread per output converts its accumulator and stores it

struct Accumulator {
    u64 limbs[LIMB_COUNT];
    u64 max_exponent;  // of the largest term, as the biased exponent of a float64
};

constexpr u64 NON_FINITE_EXPONENT = 0x7ff;
constexpr int BIAS = 1022;  // the magnitude of a float64 is less than 2 ** (its exponent - BIAS)

// A whole warp often has the same output (`is_uniform`). Then this returns the combined `value` of
// the warp in its first thread and 0 in the others, so that only one thread does an atomic operation.
template <class Combine>
DEVICE u64 aggregate_warp(u64 value, bool is_uniform, Combine combine) {
    if (!is_uniform) return value;
    for (int lane_mask = 16; lane_mask > 0; lane_mask /= 2) {
        value = combine(value, __shfl_xor_sync(FULL_WARP_MASK, value, lane_mask));
    }
    return threadIdx.x % 32 == 0 ? value : 0;
}

// Writes `value` to `limbs`. If its output has a non-finite term, the first limb instead counts the
// terms that are +infinity or NaN, and the last limb those that are -infinity or NaN.
DEVICE void to_fixed_point(Term value, u64 max_exponent, int limb_bits, u64 (&limbs)[LIMB_COUNT]) {
    if constexpr (!IS_FLOAT) {
        limbs[0] = value;
    } else if (max_exponent == NON_FINITE_EXPONENT) {
        const f64 infinity = bit_cast<f64>(NON_FINITE_EXPONENT << 52);
        limbs[0] = !(value < infinity);
        limbs[LIMB_COUNT - 1] = !(value > -infinity);
    } else {
        f64 remainder = ldexp(f64(value), BIAS - int(max_exponent));
#pragma unroll
        for (u64& limb : limbs) {
            remainder = ldexp(remainder, limb_bits);
            limb = i64(remainder);
            remainder -= i64(limb);
        }
    }
}

DEVICE Term from_fixed_point(const Accumulator& accumulator, int limb_bits) {
    if constexpr (!IS_FLOAT) return accumulator.limbs[0];
    if (accumulator.max_exponent == NON_FINITE_EXPONENT) {
        const f64 infinity = bit_cast<f64>(NON_FINITE_EXPONENT << 52);
        return (accumulator.limbs[0] ? infinity : 0) - (accumulator.limbs[LIMB_COUNT - 1] ? infinity : 0);
    }
    f64 total = 0;
#pragma unroll
    for (int i = LIMB_COUNT - 1; i >= 0; --i) total = ldexp(total + i64(accumulator.limbs[i]), -limb_bits);
    return ldexp(total, int(accumulator.max_exponent) - BIAS);
}

KERNEL {
    const Parameters& parameters = args.parameters;
    Accumulator* const accumulators = (Accumulator*)args.pointers[ACCESS_COUNT - 1];
    const i64 thread = args.get_thread_index();
    if (parameters.phase == CLEAR || parameters.phase == STORE) {
        if (thread >= parameters.output_count) return;
        if (parameters.phase == CLEAR) accumulators[thread] = {};
        else ((Term*)args.pointers[OUTPUT_ACCESS])[thread] = from_fixed_point(accumulators[thread], parameters.limb_bits);
        return;
    }

    // A thread past the last term takes part in the shuffles, and adds 0 to the last term's output.
    const Position position = args.parallel.add_index(args.get_origin(), min_index(thread, args.parallel.count - 1));
    const Term value = thread < args.parallel.count ? compute_term(args, position) : Term(0);
    const i64 output = position.offset[OUTPUT_ACCESS] + compute_target_index(args, position) * parameters.output_stride;
    const bool is_uniform = __all_sync(FULL_WARP_MASK, output == __shfl_sync(FULL_WARP_MASK, output, 0));
    Accumulator& accumulator = accumulators[output];
    if (parameters.phase == FIND_EXPONENT) {
        const u64 exponent = bit_cast<u64>(f64(value)) >> 52 & NON_FINITE_EXPONENT;
        const u64 max_exponent = aggregate_warp(exponent, is_uniform, [](u64 a, u64 b) { return a > b ? a : b; });
        if (max_exponent) atomicMax(&accumulator.max_exponent, max_exponent);
        return;
    }
    u64 limbs[LIMB_COUNT] = {};
    to_fixed_point(value, accumulator.max_exponent, parameters.limb_bits, limbs);
#pragma unroll
    for (int i = 0; i < LIMB_COUNT; ++i) {
        const u64 limb = aggregate_warp(limbs[i], is_uniform, [](u64 a, u64 b) { return a + b; });
        if (limb) atomicAdd(&accumulator.limbs[i], limb);
    }
}

// The prelude of every kernel: scalar types, the argument table, and index arithmetic.
// `KernelVariant.generate_source` defines the upper-case constants that are not defined here.

#define DEVICE __device__ __forceinline__

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

constexpr u32 FULL_WARP_MASK = ~0u;

template <class To, class From>
DEVICE To bit_cast(From value) {
    static_assert(sizeof(To) == sizeof(From));
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}

#ifdef __CUDA_ARCH__  // cuda_fp16.h has these too, but takes longer to compile than a kernel
DEVICE f32 to_float32(u16 half) {
    f32 result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(half));
    return result;
}

DEVICE u16 to_float16(f32 value) {
    u16 result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
    return result;
}

// The GPU's fabs keeps the sign bit of a float64 NaN, and magnitudes are compared by their bits.
DEVICE f64 clear_sign_bit(f64 value) {
    asm("and.b64 %0, %0, 0x7fffffffffffffff;" : "+d"(value));
    return value;
}
#define fabs clear_sign_bit
#endif

// The type of indices and offsets. 64-bit arithmetic takes about four times as many instructions.
using Index = INDEX;

DEVICE Index min_index(Index a, Index b) { return a < b ? a : b; }
DEVICE i32 multiply_high(i32 a, i32 b) { return __umulhi(a, b); }
DEVICE i64 multiply_high(i64 a, i64 b) { return __umul64hi(a, b); }

// An Index in the argument table, whose words all have 64 bits.
struct alignas(8) Word {
    Index value;
    DEVICE operator Index() const { return value; }
};

// One field for each key of `Launch.parameters`.
struct Parameters {
    Word PARAMETER_NAMES;
};

// Adjacent elements that one instruction loads or stores.
template <class T, int LANES>
struct alignas(sizeof(T) * LANES) Vector {
    T lane[LANES];
};

using Strides = Word[ACCESS_COUNT];

// A point of the loop's iteration space, as the element offset of each access.
struct Position {
    Index offset[ACCESS_COUNT];

    DEVICE Position add_strides(const Strides& strides, Index count) const {
        Position result;
#pragma unroll
        for (int i = 0; i < ACCESS_COUNT; ++i) result.offset[i] = offset[i] + count * strides[i];
        return result;
    }
};

struct Axis {
    Word size;
    Word multiplier, shift;  // for division by `size`: a GPU has no integer division instruction
    Strides strides;
};

// Axes, outermost first, that one flat index runs over. `count` is the product of their sizes.
template <int RANK>
struct AxisGroup {
    Word count;
    Axis axes[RANK];

    // Returns `position`, advanced along each axis by that coordinate of the flat `index`.
    DEVICE Position add_index(Position position, Index index) const {
#pragma unroll
        for (int i = RANK - 1; i > 0; --i) {
            const Index quotient = (multiply_high(index, axes[i].multiplier.value) + index) >> axes[i].shift;
            position = position.add_strides(axes[i].strides, index - quotient * axes[i].size);
            index = quotient;
        }
        return position.add_strides(axes[0].strides, index);
    }
};

// A kernel's only argument. `Launch.build_argument_table` writes its words in this order.
struct ArgumentTable {
    Word first_block;  // a long launch is split into several
    u32* nan_flag;
    char* pointers[ACCESS_COUNT];
    Strides offsets, extra_strides;
    u64 scalars[SCALAR_COUNT];
    Parameters parameters;
    AxisGroup<PARALLEL_RANK> parallel;
    AxisGroup<ROWS_RANK> rows;
    AxisGroup<COLUMNS_RANK> columns;
    AxisGroup<REDUCTION_RANK> reduction;

    DEVICE Position get_origin() const { return Position{}.add_strides(offsets, 1); }
    DEVICE Index get_block_index() const { return first_block + blockIdx.x; }
    DEVICE i64 get_thread_index() const { return i64(get_block_index()) * BLOCK_THREADS + threadIdx.x; }
};

#define KERNEL \
    extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1) run(const __grid_constant__ ArgumentTable args)

// The part of CUDA that the kernels use, for a host compiler. It has no includes, to compile fast.

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __grid_constant__
#define __shared__  // blocks run sequentially, so a global is equivalent
#define memcpy __builtin_memcpy

struct Dim {
    unsigned x;
};

extern "C" {
Dim get_thread_index_x();
Dim get_block_index_x();
void __syncthreads();
unsigned long long shuffle_value(unsigned long long value, int lane);
bool __all_sync(unsigned mask, bool condition);
float to_float32(unsigned short half);
unsigned short to_float16(float value);
double ldexp(double, int);

#define MATH(name) double name(double); float name##f(float);
MATH(fabs) MATH(sqrt) MATH(rint) MATH(floor) MATH(ceil) MATH(trunc) MATH(sin) MATH(cos) MATH(tan)
#undef MATH
double fma(double, double, double), fmod(double, double), copysign(double, double);
float fmaf(float, float, float), fmodf(float, float), copysignf(float, float);
}

#define threadIdx get_thread_index_x()
#define blockIdx get_block_index_x()

template <class T>
T __shfl_sync(unsigned, T value, int lane, int width = 32) {
    return shuffle_value(value, threadIdx.x % 32 / width * width + lane % width);
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int lane_mask) {
    return shuffle_value(value, (threadIdx.x ^ lane_mask) % 32);
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

// These have relaxed memory order, like CUDA's.
template <class T>
void atomicAdd(T* address, T value) {
    __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

template <class T>
void atomicOr(T* address, T value) {
    __atomic_fetch_or(address, value, __ATOMIC_RELAXED);
}

template <class T>
void atomicMax(T* address, T value) {  // fibers only switch at barriers, so this is atomic
    if (__atomic_load_n(address, __ATOMIC_RELAXED) < value) __atomic_store_n(address, value, __ATOMIC_RELAXED);
}

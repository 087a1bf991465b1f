// Runs a grid on the CPU: one block after another, with a fiber for each thread.
//
// This file is not instrumented. It tells ThreadSanitizer exactly the ordering that CUDA guarantees
// within a block, so a missing barrier is reported as a race although nothing runs in parallel.

#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

#pragma weak __tsan_acquire
#pragma weak __tsan_release
#pragma weak __tsan_create_fiber
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_switch_to_fiber
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

namespace {

constexpr int MAX_THREADS = 256, WARP_THREADS = 32, STACK_BYTES = 256 << 10;

struct Fiber {
    void* registers[5];  // for __builtin_setjmp, which no sanitizer intercepts
    void* tsan;
    const void* stack;
    size_t stack_bytes;
    bool is_done;
};

struct Barrier {
    int waiting_count;
    unsigned generation;
    char clocks[2];  // ThreadSanitizer's clocks, which alternate by generation
};

Fiber host, fibers[MAX_THREADS];
Barrier block_barrier, warp_barriers[MAX_THREADS / WARP_THREADS];
unsigned long long shuffle_buffers[2][MAX_THREADS];
unsigned block, thread, threads, progress_count;
void (*kernel_entry)(const void*);
const void* kernel_argument;
char block_start, block_end;

void release_clock(void* clock) {
    if (__tsan_release) __tsan_release(clock);
}

void acquire_clock(void* clock) {
    if (__tsan_acquire) __tsan_acquire(clock);
}

void start_fiber_switch(Fiber& to) {
    if (to.tsan) __tsan_switch_to_fiber(to.tsan, __tsan_switch_to_fiber_no_sync);
    if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes);
}

void finish_fiber_switch(Fiber& self) {
    if (!__sanitizer_finish_switch_fiber) return;
    const bool from_host = &self != &host;
    __sanitizer_finish_switch_fiber(
        nullptr, from_host ? &host.stack : nullptr, from_host ? &host.stack_bytes : nullptr);
}

[[gnu::noinline]] void resume_fiber(Fiber& fiber) { __builtin_longjmp(fiber.registers, 1); }

[[gnu::noinline]] void switch_fiber(Fiber& from, Fiber& to) {
    if (!__builtin_setjmp(from.registers)) {
        start_fiber_switch(to);
        resume_fiber(to);
    }
    finish_fiber_switch(from);
}

// A fiber's main function: runs its thread of each block.
void run_fiber() {
    Fiber& self = fibers[thread];
    finish_fiber_switch(self);
    while (true) {
        switch_fiber(self, host);
        acquire_clock(&block_start);
        kernel_entry(kernel_argument);
        release_clock(&block_end);
        self.is_done = true;
        ++progress_count;
    }
}

[[gnu::noinline]] void create_fiber(Fiber& fiber) {
    fiber.stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fiber.stack_bytes = STACK_BYTES;
    if (__tsan_create_fiber) fiber.tsan = __tsan_create_fiber(0);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {const_cast<void*>(fiber.stack), 0, STACK_BYTES};
    makecontext(&context, run_fiber, 0);
    if (!__builtin_setjmp(host.registers)) {
        start_fiber_switch(fiber);
        setcontext(&context);
    }
    finish_fiber_switch(host);
}

// Blocks until `thread_count` threads have reached `barrier`.
void wait_at_barrier(Barrier& barrier, int thread_count, bool orders_memory) {
    const unsigned generation = barrier.generation;
    if (orders_memory) release_clock(&barrier.clocks[generation % 2]);
    ++progress_count;
    if (++barrier.waiting_count == thread_count) barrier.waiting_count = 0, ++barrier.generation;
    while (barrier.generation == generation) switch_fiber(fibers[thread], host);
    if (orders_memory) acquire_clock(&barrier.clocks[generation % 2]);
}

// Returns the `value` of each lane of this warp. A shuffle imposes no memory order.
const unsigned long long* exchange_values(unsigned long long value) {
    Barrier& warp = warp_barriers[thread / WARP_THREADS];
    unsigned long long* values = shuffle_buffers[warp.generation % 2] + thread / WARP_THREADS * WARP_THREADS;
    values[thread % WARP_THREADS] = value;
    wait_at_barrier(warp, WARP_THREADS, false);
    return values;
}

// Runs the threads round-robin until all are done, and aborts on a deadlock.
void run_block() {
    for (unsigned i = 0; i < threads; ++i) fibers[i].is_done = false;
    release_clock(&block_start);
    for (bool is_running = true; is_running;) {
        const unsigned previous_progress = progress_count;
        is_running = false;
        for (thread = 0; thread < threads; ++thread) {
            if (!fibers[thread].is_done) switch_fiber(host, fibers[thread]);
            is_running |= !fibers[thread].is_done;
        }
        if (progress_count == previous_progress) {
            std::fputs("emulator: some threads wait at a barrier that others never reach\n", stderr);
            std::abort();
        }
    }
    acquire_clock(&block_end);
}

}  // namespace

extern "C" {

unsigned get_thread_index_x() { return thread; }
unsigned get_block_index_x() { return block; }
void __syncthreads() { wait_at_barrier(block_barrier, threads, true); }
unsigned long long shuffle_value(unsigned long long value, int lane) { return exchange_values(value)[lane]; }

bool __all_sync(unsigned, bool condition) {
    const unsigned long long* votes = exchange_values(condition);
    for (int lane = 0; lane < WARP_THREADS; ++lane) condition &= bool(votes[lane]);
    return condition;
}

float to_float32(unsigned short half) { return __builtin_bit_cast(_Float16, half); }
unsigned short to_float16(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

void launch_grid(void (*kernel)(const void*), const void* table, unsigned blocks, unsigned block_size) {
    kernel_entry = kernel, kernel_argument = table, threads = block_size;
    if (__tsan_get_current_fiber) host.tsan = __tsan_get_current_fiber();
    for (thread = 0; thread < threads; ++thread) {
        if (!fibers[thread].stack) create_fiber(fibers[thread]);
    }
    for (block = 0; block < blocks; ++block) run_block();
}
}

/* Runs a grid, a block at a time, on fibers.
 *
 * A fiber runs one thread after another until one has to wait, so a kernel that never waits needs no switch.
 * The threads woken last run first, so a warp gets as far ahead of the others as it may. Every other launch
 * takes its blocks and threads backwards. Code that lacks a barrier thus gives wrong results. */
#include "emulator.h"

#include <vector>

#include <sys/mman.h>
#include <ucontext.h>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {
namespace {

constexpr int WARP = 32, MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 1 << 18, GUARD_BYTES = 1 << 16;

struct Fiber {
    void *place[5]; /* of __builtin_setjmp; empty until it has run */
};

struct Thread {
    Fiber *fiber;
    uint3 index;
    unsigned mask; /* the rest is of the shuffle that it is in */
    int source;
    uint64_t sent, received;
};

struct {
    alignas(16) char closure[MAX_PARAMETER_BYTES + sizeof(void *)];
    void (*run)(const void *);
    bool backwards;
    int threads;
    uint64_t blocks, blocks_started;
} grid;

struct {
    int started, finished, running;
    Thread threads[MAX_THREADS];
    int ready[MAX_THREADS], ready_count;
    unsigned shuffling[MAX_THREADS / WARP]; /* the lanes that wait, for each warp */
    int at_barrier, barrier_line;
    const char *barrier_file;
} block;

Fiber host, fibers[MAX_THREADS], *idle[MAX_THREADS], *current = &host;
int idle_count, fiber_count;
char *stacks;

UNCHECKED int in_order(int i, int count) {
    return grid.backwards ? count - 1 - i : i;
}

UNCHECKED uint3 coordinates(uint64_t i, const dim3 &size) {
    if (i < size.x)
        return {(unsigned)i, 0, 0};
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): launch() refuses a size of 0 */
    return {(unsigned)(i % size.x), (unsigned)(i / size.x % size.y), (unsigned)(i / size.x / size.y)};
}

/* ---- Fibers ---- */

void run_threads();

/* The compiler's own jump costs a few instructions, where swapcontext makes a system call. */
UNCHECKED __attribute__((noinline)) void jump_to(Fiber *fiber) {
    if (fiber->place[0])
        __builtin_longjmp(fiber->place, 1);
    static ucontext_t context;
    size_t index = fiber - fibers;
    char *guard = stacks + index * (GUARD_BYTES + STACK_BYTES);
    if (mprotect(guard + GUARD_BYTES, STACK_BYTES, PROT_READ | PROT_WRITE) || getcontext(&context))
        fault("cannot make a stack");
    context.uc_stack.ss_sp = guard + GUARD_BYTES;
    context.uc_stack.ss_size = STACK_BYTES - index % 128 * 320; /* spreads the stacks over the cache */
    makecontext(&context, run_threads, 0);
    setcontext(&context);
}

UNCHECKED __attribute__((noinline)) void switch_to(Fiber *fiber) {
    Fiber *from = current;
    current = fiber;
    if (fiber != from && !__builtin_setjmp(from->place))
        jump_to(fiber);
}

UNCHECKED Fiber *idle_fiber() {
    return idle_count ? idle[--idle_count] : &fibers[fiber_count++];
}

/* AddressSanitizer is told of all the fibers' stacks as one, so it hears only of the way in and out. */
#ifdef __SANITIZE_ADDRESS__
const void *host_stack;
size_t host_stack_bytes;
void *host_fake_stack, *fibers_fake_stack;
bool arriving;
#endif

UNCHECKED void arrive_on_fiber() {
#ifdef __SANITIZE_ADDRESS__
    if (arriving)
        __sanitizer_finish_switch_fiber(fibers_fake_stack, &host_stack, &host_stack_bytes);
    arriving = false;
#endif
}

/* ---- Scheduling ---- */

[[noreturn]] void report_deadlock() {
    if (block.at_barrier)
        fault("only %d of %d threads reached the barrier at %s:%d", block.at_barrier, grid.threads,
              block.barrier_file, block.barrier_line);
    fault("not every lane of the mask reached a shuffle");
}

UNCHECKED void resume_ready_thread() {
    if (!block.ready_count)
        report_deadlock();
    block.running = block.ready[--block.ready_count];
    threadIdx = block.threads[block.running].index;
    switch_to(block.threads[block.running].fiber);
}

/* Lets other threads run, until the running one is made ready. */
UNCHECKED void wait() {
    if (!block.ready_count && block.started < grid.threads)
        switch_to(idle_fiber());
    else
        resume_ready_thread();
}

UNCHECKED void start_block() {
    uint64_t i = grid.blocks_started++;
    blockIdx = coordinates(grid.backwards ? grid.blocks - 1 - i : i, gridDim);
    block.started = block.finished = 0;
}

/* The life of a fiber. */
UNCHECKED void run_threads() {
    for (;;) {
        arrive_on_fiber();
        if (block.finished == grid.threads && grid.blocks_started < grid.blocks)
            start_block();
        if (!block.ready_count && block.started < grid.threads) {
            block.running = in_order(block.started++, grid.threads);
            Thread &thread = block.threads[block.running];
            thread.fiber = current;
            threadIdx = thread.index = coordinates(block.running, blockDim);
            grid.run(grid.closure);
            block.finished++;
            continue;
        }
        idle[idle_count++] = current;
        if (block.finished < grid.threads) {
            resume_ready_thread();
        } else {
            IF_SANITIZED(__sanitizer_start_switch_fiber(&fibers_fake_stack, host_stack, host_stack_bytes));
            switch_to(&host);
        }
    }
}

void run_grid(const cudaLaunchConfig_t &config, int device) {
    size_t bytes = MAX_THREADS * (GUARD_BYTES + STACK_BYTES);
    if (!stacks)
        stacks = (char *)mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stacks == MAP_FAILED)
        fault("cannot map the stacks");
    reach = {{(uintptr_t)stacks, bytes}, open_memory(device), pinned_memory()};
    gridDim = config.gridDim;
    blockDim = config.blockDim;
    grid.backwards = !grid.backwards;
    grid.threads = (int)(blockDim.x * blockDim.y * blockDim.z);
    grid.blocks = (uint64_t)gridDim.x * gridDim.y * gridDim.z;
    grid.blocks_started = 0;
    start_block();
    IF_SANITIZED(arriving = true);
    IF_SANITIZED(__sanitizer_start_switch_fiber(&host_fake_stack, stacks, bytes));
    switch_to(idle_fiber());
    IF_SANITIZED(__sanitizer_finish_switch_fiber(host_fake_stack, nullptr, nullptr));
}

bool within(dim3 size, dim3 limit) {
    return size.x && size.y && size.z && size.x <= limit.x && size.y <= limit.y && size.z <= limit.z;
}

} // namespace

cudaError_t launch(const cudaLaunchConfig_t &config, void (*run)(const void *), const void *closure,
                   size_t bytes) {
    return enter([&] {
        dim3 threads = config.blockDim;
        if (!within(config.gridDim, {INT32_MAX, 65535, 65535}) || !within(threads, {1024, 1024, 64}) ||
            threads.x * threads.y * threads.z > MAX_THREADS)
            return cudaErrorInvalidConfiguration;
        if (config.dynamicSmemBytes)
            fault("dynamic shared memory is not emulated");
        cudaStream_t stream = find_stream(config.stream);
        if (!stream || stream->device != current_device())
            return cudaErrorInvalidResourceHandle;
        const char *first = static_cast<const char *>(closure);
        enqueue(stream, [config, run, stream, copy = std::vector<char>(first, first + bytes)] {
            grid.run = run;
            memcpy(grid.closure, copy.data(), copy.size());
            run_grid(config, stream->device);
        });
        return cudaSuccess;
    });
}

UNCHECKED int lane_for(int width) {
    if (width < 1 || width > WARP || (width & (width - 1)))
        fault("a shuffle cannot have a width of %d", width);
    return block.running % WARP;
}

UNCHECKED uint64_t exchange(unsigned mask, uint64_t bits, int source) {
    int lane = block.running % WARP, first = block.running - lane;
    if (!(mask >> lane & 1))
        fault("lane %d is not in the mask of its own shuffle", lane);
    if (grid.threads - first < WARP)
        mask &= (1U << (grid.threads - first)) - 1;
    Thread *lanes = block.threads + first, &self = lanes[lane];
    self.mask = mask;
    self.source = source;
    self.sent = bits;
    unsigned &waiting = block.shuffling[first / WARP];
    waiting |= 1U << lane;
    bool complete = (waiting & mask) == mask;
    for (int i = 0; complete && i < WARP; i++)
        complete = !(mask >> i & 1) || lanes[i].mask == mask;
    if (complete) {
        waiting &= ~mask;
        for (int turn = WARP - 1; turn >= 0; turn--) {
            int i = in_order(turn, WARP);
            if (!(mask >> i & 1))
                continue;
            lanes[i].received = mask >> lanes[i].source & 1 ? lanes[lanes[i].source].sent : GARBAGE;
            block.ready[block.ready_count++] = first + i;
        }
    }
    wait();
    return self.received;
}

} // namespace emulator

UNCHECKED void __syncthreads(const char *file, int line) {
    using namespace emulator;
    if (block.at_barrier && (line != block.barrier_line || file != block.barrier_file))
        fault("threads wait at different barriers, %s:%d and %s:%d", block.barrier_file, block.barrier_line,
              file, line);
    block.barrier_file = file;
    block.barrier_line = line;
    if (++block.at_barrier == grid.threads) {
        block.at_barrier = 0;
        for (int turn = grid.threads - 1; turn >= 0; turn--)
            block.ready[block.ready_count++] = in_order(turn, grid.threads);
    }
    wait();
}

/* What the emulator's files share.
 *
 * The environment chooses the machine:
 *     MOTH_EMULATED_GPUS        0, 1 or 2 (the default), or -1 for no driver
 *     MOTH_EMULATED_BYTES       the memory of each GPU, 2 GiB by default
 *     MOTH_EMULATED_SM          their compute capability, 80 by default
 *     MOTH_EMULATED_PROCESSORS  their multiprocessors, 2 by default
 *     MOTH_EMULATED_CUDNN       if it is set, cuDNN is installed
 *     MOTH_EMULATED_NCCL        "refuses" to start, "fails" in a transfer, or "hangs" there */
#ifndef MOTH_TESTS_EMULATOR_H
#define MOTH_TESTS_EMULATOR_H

#include <emulated_library.h>

#include <deque>
#include <mutex>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define IF_SANITIZED(statement) statement
#else
#define IF_SANITIZED(statement)
#endif

/* For the emulator's own hot code, and for what the sanitizers cannot follow. */
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))

struct CUstream_st {
    int device;
    bool blocking; /* it takes turns with the device's null stream */
    std::deque<std::function<void()>> waiting;
    uint64_t started;
    bool stuck = false;     /* a kernel on it does not end */
    bool destroyed = false; /* it is kept, since its work may still be waited for */
};

namespace emulator {

constexpr int MAX_DEVICES = 2;

/* As a float of any width it is a NaN, and as an index it is far out of range. */
constexpr uint64_t GARBAGE = 0x7ffb7ffb7ffb7ffb;

/* Never destroyed, since a host may free tensors as the process ends. */
template <class T> T &immortal() {
    static T *object = new T();
    return *object;
}

/* ---- runtime.cpp ---- */

size_t device_bytes();
int capability();
int current_device();
bool is_device(int device);

/* Runs the body of an API function: alone, only if there is a GPU, and noting its error. */
cudaError_t enter(const std::function<cudaError_t()> &body);

/* Turns the null stream into the current device's own. Gives null for what is no stream. */
cudaStream_t find_stream(cudaStream_t stream);
void enqueue(cudaStream_t stream, std::function<void()> work);
void finish_all_work();

/* ---- memory.cpp ---- */

struct Range {
    uintptr_t start, bytes;

    UNCHECKED bool holds(uintptr_t address) const {
        return address - start < bytes;
    }
};

/* Makes a device's memory accessible, until close_memory(). */
Range open_memory(int device);
void close_memory();
Range pinned_memory();
void trim_pools();

/* ---- accesses.cpp ---- */

/* While a kernel runs, code on `stacks` may touch only these, and the variables of its own library. */
struct Reach {
    Range stacks, device, pinned;
};

extern Reach reach;

} // namespace emulator

/* For specs, through the FFI. */
extern "C" {
/* Of the calls so far: waits for a stream, cuBLAS's products, cuDNN's convolutions, and launches of graphs.
 */
extern int emulated_waits, emulated_products, emulated_convolutions, emulated_graph_launches;
/* Queues a kernel that touches a bad address. Once it has run, every call fails, as in CUDA. */
void emulated_illegal_access();
}

#endif

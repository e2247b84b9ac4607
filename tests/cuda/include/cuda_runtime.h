/* A stand-in for the part of CUDA that Moth uses, with which a host compiler builds the kernels for testing.
 *
 * Work is queued, and runs only when something waits for it. What CUDA reports as an error is the same error
 * here. What CUDA leaves undefined ends the process with a message. */
#ifndef MOTH_EMULATED_CUDA_RUNTIME_H
#define MOTH_EMULATED_CUDA_RUNTIME_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>
#include <utility>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the names are CUDA's */

#define CUDART_VERSION 13000

/* ---- Devices and errors ---- */

enum cudaError_t {
    cudaSuccess = 0,
    cudaErrorInvalidValue = 1,
    cudaErrorMemoryAllocation = 2,
    cudaErrorInvalidConfiguration = 9,
    cudaErrorInsufficientDriver = 35,
    cudaErrorNoDevice = 100,
    cudaErrorInvalidDevice = 101,
    cudaErrorInvalidResourceHandle = 400,
    cudaErrorNotReady = 600,
    cudaErrorIllegalAddress = 700,
};

struct cudaDeviceProp {
    char name[256];
    size_t totalGlobalMem;
    int major, minor, multiProcessorCount;
};

cudaError_t cudaGetDeviceCount(int *count);
cudaError_t cudaGetDevice(int *device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device);
cudaError_t cudaGetLastError();
const char *cudaGetErrorString(cudaError_t error);

/* ---- Streams and events ---- */

using cudaStream_t = struct CUstream_st *;
using cudaEvent_t = struct CUevent_st *;

#define cudaStreamLegacy ((cudaStream_t)0x1)
#define cudaStreamPerThread ((cudaStream_t)0x2)

constexpr unsigned cudaStreamDefault = 0, cudaStreamNonBlocking = 1;
constexpr unsigned cudaEventDefault = 0, cudaEventDisableTiming = 2;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamQuery(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags = 0);
cudaError_t cudaEventCreate(cudaEvent_t *event);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream = nullptr);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end);
cudaError_t cudaEventDestroy(cudaEvent_t event);

/* ---- Memory ---- */

using cudaMemPool_t = struct CUmemPoolHandle_st *;

enum cudaMemAllocationType { cudaMemAllocationTypeInvalid, cudaMemAllocationTypePinned };
enum cudaMemAllocationHandleType { cudaMemHandleTypeNone };
enum cudaMemLocationType { cudaMemLocationTypeInvalid, cudaMemLocationTypeDevice };
enum cudaMemPoolAttr { cudaMemPoolAttrReleaseThreshold = 4, cudaMemPoolAttrReservedMemCurrent = 5 };
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost = 2, cudaMemcpyDeviceToDevice = 3 };

constexpr unsigned cudaHostAllocDefault = 0, cudaHostAllocPortable = 1, cudaHostAllocMapped = 2;

struct cudaMemLocation {
    cudaMemLocationType type;
    int id;
};

struct cudaMemPoolProps {
    cudaMemAllocationType allocType;
    cudaMemAllocationHandleType handleTypes;
    cudaMemLocation location;
};

cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const cudaMemPoolProps *properties);
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void *value);
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void *value);
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t bytes_to_keep);
cudaError_t cudaMallocFromPoolAsync(void **memory, size_t bytes, cudaMemPool_t pool, cudaStream_t stream);
cudaError_t cudaMalloc(void **memory, size_t bytes);
cudaError_t cudaFreeAsync(void *memory, cudaStream_t stream);
cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes);
cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags);
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream = nullptr);
cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t bytes,
                                cudaStream_t stream = nullptr);
cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream = nullptr);

template <class T>
cudaError_t cudaMallocFromPoolAsync(T **memory, size_t bytes, cudaMemPool_t pool, cudaStream_t stream) {
    return cudaMallocFromPoolAsync((void **)memory, bytes, pool, stream);
}

template <class T> cudaError_t cudaHostAlloc(T **memory, size_t bytes, unsigned flags) {
    return cudaHostAlloc((void **)memory, bytes, flags);
}

/* ---- Launches ---- */

struct uint3 {
    unsigned x, y, z;
};

struct dim3 : uint3 {
    constexpr dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1) noexcept
        : uint3{width, height, depth} {
    }
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes; /* must be 0 here */
    cudaStream_t stream;
};

namespace emulator {

constexpr size_t MAX_PARAMETER_BYTES = 4096;

/* Queues run(copy of closure) for each thread of a grid. */
cudaError_t launch(const cudaLaunchConfig_t &config, void (*run)(const void *), const void *closure,
                   size_t bytes);

/* What the address of a kernel points to here. `bind` writes a closure of the arguments for `run`, and gives
 * its size. */
struct Kernel {
    const void *function;
    size_t (*bind)(const void *function, void **arguments, void *closure);
    void (*run)(const void *closure);
};

const Kernel *intern(const Kernel &kernel);

template <class... Params, size_t... I>
const Kernel *kernel_of(void (*function)(Params...), std::index_sequence<I...>) {
    static_assert((std::is_trivially_copy_constructible_v<Params> && ...), "parameters are copied as bytes");
    static auto close = [](void (*kernel)(Params...), Params... params) {
        return [kernel, params...] { kernel(params...); };
    };
    using Closure = decltype(close(function, std::declval<Params>()...));
    static_assert(sizeof(Closure) - sizeof function <= MAX_PARAMETER_BYTES, "parameters too large");
    auto bind = [](const void *kernel, void **arguments, void *room) {
        Closure made = close((void (*)(Params...))kernel, *static_cast<Params *>(arguments[I])...);
        memcpy(room, (const void *)&made, sizeof made);
        return sizeof made;
    };
    return intern(
        {(const void *)function, bind, [](const void *copy) { (*static_cast<const Closure *>(copy))(); }});
}

template <class... Params> const void *address_of(void (*function)(Params...)) {
    return kernel_of(function, std::index_sequence_for<Params...>());
}

} // namespace emulator

#define KERNEL_ADDRESS emulator::address_of

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream);

/* A graph must be a chain of kernels here. */
using cudaGraph_t = struct CUgraph_st *;
using cudaGraphExec_t = cudaGraph_t;
using cudaGraphNode_t = struct CUgraphNode_st *;

struct cudaKernelNodeParams {
    void *func;
    dim3 gridDim, blockDim;
    unsigned sharedMemBytes;
    void **kernelParams, **extra;
};

cudaError_t cudaGraphCreate(cudaGraph_t *graph, unsigned flags);
cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *before,
                                   size_t count, const cudaKernelNodeParams *launch);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph,
                                          unsigned long long flags);
cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t runnable, cudaGraphNode_t node,
                                             const cudaKernelNodeParams *launch);
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
#define cudaGraphExecDestroy cudaGraphDestroy

/* ---- Device code ---- */

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__      /* empty, since libstdc++ uses the same word inside attributes */
#define __shared__ static /* one block runs at a time */

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulator {

/* Waits for the lanes of `mask`, and gives the bits that lane `source` brought. */
uint64_t exchange(unsigned mask, uint64_t bits, int source);
/* The caller's lane, once `width` has been checked. */
int lane_for(int width);

template <class T> T shuffle(unsigned mask, T value, int source) {
    static_assert(std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8), "no shuffle of this type");
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = exchange(mask, bits, source);
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The result of an atomic takes its type from the address alone. */
template <class T>
using Atomic = std::enable_if_t<
    std::is_same_v<T, int> || std::is_same_v<T, unsigned> || std::is_same_v<T, unsigned long long>, T>;

} // namespace emulator

/* Every thread of the block must reach the same one. */
void __syncthreads(const char *file = __builtin_FILE(), int line = __builtin_LINE());

inline void __syncwarp(unsigned mask = ~0U) {
    emulator::exchange(mask, 0, 0);
}

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return emulator::shuffle(mask, value, (emulator::lane_for(width) & -width) | (source & (width - 1)));
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    int lane = emulator::lane_for(width), source = lane ^ (flip & 31);
    return emulator::shuffle(mask, value, source > (lane | (width - 1)) ? lane : source);
}

template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = 32) {
    int lane = emulator::lane_for(width), source = lane + (int)(distance & 31);
    return emulator::shuffle(mask, value, source > (lane | (width - 1)) ? lane : source);
}

template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = 32) {
    int lane = emulator::lane_for(width), source = lane - (int)(distance & 31);
    return emulator::shuffle(mask, value, source < (lane & -width) ? lane : source);
}

inline int __any_sync(unsigned mask, int holds) {
    for (int flip = 1; flip < 32; flip *= 2)
        holds |= __shfl_xor_sync(mask, holds, flip);
    return holds != 0;
}

template <class T> T atomicAdd(T *address, emulator::Atomic<T> value) {
    return std::exchange(*address, (T)((std::make_unsigned_t<T>)*address + value));
}

template <class T> T atomicMin(T *address, emulator::Atomic<T> value) {
    return std::exchange(*address, value < *address ? value : *address);
}

template <class T> T atomicExch(T *address, emulator::Atomic<T> value) {
    return std::exchange(*address, value);
}

template <class T> T atomicCAS(T *address, emulator::Atomic<T> expected, emulator::Atomic<T> value) {
    return std::exchange(*address, *address == expected ? value : *address);
}

inline int min(int a, int b) {
    return a < b ? a : b;
}

inline unsigned __umulhi(unsigned a, unsigned b) {
    return (unsigned)((uint64_t)a * b >> 32);
}

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned long long)((__uint128_t)a * b >> 64);
}

/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

#endif

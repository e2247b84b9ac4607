/* Shows that the emulator runs correct CUDA and catches wrong CUDA. Each case has a process of its own. */
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <cublasLt.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include <sys/wait.h>
#include <unistd.h>

#define CHECK(...) check(__VA_ARGS__, #__VA_ARGS__, __LINE__)
#define OK(...) CHECK((__VA_ARGS__) == 0)

namespace {

using Ints = std::vector<int>;
using Keys = std::vector<unsigned>;
using Floats = std::vector<float>;

void check(bool holds, const char *text, int line) {
    if (holds)
        return;
    fprintf(stderr, "line %d: %s\n", line, text);
    _exit(1);
}

cudaMemPool_t new_pool(int device) {
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, device};
    cudaMemPool_t pool;
    OK(cudaMemPoolCreate(&pool, &properties));
    return pool;
}

cudaStream_t new_stream(unsigned flags = cudaStreamNonBlocking) {
    cudaStream_t stream;
    OK(cudaStreamCreateWithFlags(&stream, flags));
    return stream;
}

template <class T = int> T *allocate(size_t count, int device = 0) {
    static cudaMemPool_t pools[] = {new_pool(0), new_pool(1)};
    T *memory;
    OK(cudaMallocFromPoolAsync(&memory, count * sizeof(T), pools[device], nullptr));
    OK(cudaStreamSynchronize(nullptr));
    return memory;
}

template <class T> T *upload(const std::vector<T> &values) {
    T *memory = allocate<T>(values.size());
    OK(cudaMemcpyAsync(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
    return memory;
}

template <class T> std::vector<T> download(const T *memory, size_t count, cudaStream_t stream = nullptr) {
    std::vector<T> values(count);
    OK(cudaMemcpyAsync(values.data(), memory, count * sizeof(T), cudaMemcpyDeviceToHost, stream));
    OK(cudaStreamSynchronize(stream));
    return values;
}

cudaError_t launch(void (*kernel)(int *), dim3 blocks, dim3 threads, int *out,
                   cudaStream_t stream = nullptr) {
    void *arguments[] = {&out};
    return cudaLaunchKernel(KERNEL_ADDRESS(kernel), blocks, threads, arguments, 0, stream);
}

void run(void (*kernel)(int *), unsigned threads, int *out) {
    OK(launch(kernel, 1, threads, out));
    OK(cudaStreamSynchronize(nullptr));
}

/* ---- Kernels ---- */

__global__ void number(int *out) {
    unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    unsigned i = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    out[i] = (int)i;
}

template <bool barrier> __global__ void sum_indices(int *out) {
    __shared__ int sums[32];
    int sum = (int)(blockIdx.x * blockDim.x + threadIdx.x);
    for (int distance = 16; distance; distance /= 2)
        sum += __shfl_xor_sync(~0U, sum, distance);
    if (threadIdx.x % 32 == 0)
        sums[threadIdx.x / 32] = sum;
    if (barrier)
        __syncthreads();
    for (unsigned warp = 0; threadIdx.x == 0 && warp < blockDim.x / 32; warp++)
        atomicAdd(out, sums[warp]);
}

__global__ void shuffle(int *out) {
    int lane = (int)threadIdx.x, *mine = out + 5 * (size_t)lane;
    mine[0] = __shfl_sync(~0U, lane, 9, 8);
    mine[1] = (int)__shfl_up_sync(~0U, (double)lane, 2, 8);
    mine[2] = (int)__shfl_down_sync(~0U, (long long)lane, 2, 8);
    mine[3] = __shfl_xor_sync(~0U, lane, 8, 8);
    mine[4] = __shfl_xor_sync(lane < 16 ? 0xffff : 0xffff0000, lane, 1);
}

__global__ void leave_before_barrier(int * /* out */) {
    if (threadIdx.x != 5)
        __syncthreads();
}

__global__ void split_at_barriers(int *out) {
    if (threadIdx.x < 32) {
        __syncthreads();
        *out = 1;
    } else {
        __syncthreads();
    }
}

__global__ void leave_before_shuffle(int *out) {
    if (threadIdx.x != 5)
        *out = __shfl_sync(~0U, 1, 0);
}

__global__ void store_vector(int *out) {
    struct alignas(16) Vector {
        int items[4];
    };
    *reinterpret_cast<Vector *>(out) = {};
}

/* ---- Correct programs, and errors that CUDA reports ---- */

void numbers_threads() {
    int *out = allocate(720);
    OK(launch(number, {2, 3, 4}, {5, 3, 2}, out));
    Ints numbers = download(out, 720);
    for (int i = 0; i < 720; i++)
        CHECK(numbers[i] == i);
}

void shuffles() {
    int *out = allocate(160);
    run(shuffle, 32, out);
    CHECK(download(out + 5, 5) == Ints{1, 1, 3, 1, 0});
    CHECK(download(out + 75, 5) == Ints{9, 13, 15, 7, 14});
}

void sums_on_host_threads() {
    auto work = [] {
        for (int i = 0; i < 4; i++) {
            int *out = upload(Ints{0});
            OK(launch(sum_indices<true>, 3, 1024, out));
            CHECK(download(out, 1)[0] == 3071 * 3072 / 2);
        }
    };
    std::thread other(work);
    work();
    other.join();
}

void exposes_missing_barrier() {
    int *out = upload(Ints{0, 0});
    OK(launch(sum_indices<false>, 2, 64, out));
    OK(launch(sum_indices<false>, 2, 64, out + 1));
    CHECK(download(out, 2) != Ints(2, 127 * 128 / 2));
}

void refuses_bad_launches() {
    for (dim3 blocks : {dim3(0), dim3(1U << 31), dim3(1, 65536), dim3(1, 1, 65536)})
        CHECK(launch(number, blocks, 1, nullptr) == cudaErrorInvalidConfiguration);
    for (dim3 threads : {dim3(0), dim3(1025), dim3(33, 32), dim3(1, 1, 65)})
        CHECK(launch(number, 1, threads, nullptr) == cudaErrorInvalidConfiguration);
    cudaStream_t stream = new_stream();
    OK(cudaSetDevice(1));
    CHECK(launch(number, 1, 1, nullptr, stream) == cudaErrorInvalidResourceHandle);
    CHECK(cudaGetLastError() == cudaErrorInvalidResourceHandle);
    OK(cudaGetLastError());
}

void defers_work() {
    int *flags, *out = allocate(2);
    OK(cudaHostAlloc(&flags, 2 * sizeof(int), cudaHostAllocMapped));
    cudaStream_t first = new_stream(), second = new_stream();
    cudaEvent_t start = nullptr, end = nullptr;
    OK(cudaEventCreate(&start) || cudaEventCreate(&end) || cudaEventRecord(start, first));
    OK(launch(number, 1, 2, flags, first) || launch(number, 1, 2, out, first) || cudaEventRecord(end, first));
    float milliseconds = 0;
    CHECK(cudaEventElapsedTime(&milliseconds, start, end) == cudaErrorNotReady);
    CHECK(flags[1] != 1 && download(out, 2, second)[1] != 1);
    OK(cudaStreamWaitEvent(second, end) || cudaStreamDestroy(first));
    CHECK(cudaStreamSynchronize(first) == cudaErrorInvalidResourceHandle);
    CHECK(download(out, 2, second)[1] == 1 && flags[1] == 1);
    OK(cudaEventElapsedTime(&milliseconds, start, end) || cudaEventDestroy(start) || cudaEventDestroy(end));
    CHECK(milliseconds > 0);
    OK(cudaMemsetAsync(out, 0, 2 * sizeof(int), new_stream(cudaStreamDefault)));
    CHECK(download(out, 2) == Ints{0, 0});
}

void gives_garbage() {
    CHECK(isnan(download(allocate<float>(1), 1)[0]) && isnan(download(allocate<double>(1), 1)[0]));
}

void copies_between_devices() {
    int *far = allocate(2, 1);
    OK(cudaMemcpyPeerAsync(far, 1, upload(Ints{3, 4}), 0, 2 * sizeof(int)));
    CHECK(download(far, 2) == Ints{3, 4});
}

void runs_out_of_memory() {
    setenv("MOTH_EMULATED_BYTES", "4194304", 1);
    cudaMemPool_t pool = new_pool(0);
    uint64_t keep = UINT64_MAX, reserved = 0;
    void *first, *second;
    OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep));
    OK(cudaMallocFromPoolAsync(&first, 3 << 20, pool, nullptr));
    CHECK(cudaMallocFromPoolAsync(&second, 2 << 20, pool, nullptr) == cudaErrorMemoryAllocation);
    OK(cudaFreeAsync(first, nullptr) || cudaMallocFromPoolAsync(&second, 2 << 20, pool, nullptr));
    OK(cudaStreamSynchronize(nullptr) ||
       cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemCurrent, &reserved));
    size_t free_bytes, total_bytes;
    OK(cudaMemPoolTrimTo(pool, 0) || cudaMemGetInfo(&free_bytes, &total_bytes));
    CHECK(reserved == 3 << 20 && free_bytes == 2 << 20 && total_bytes == 4 << 20);
}

void lacks(const char *gpus, cudaError_t error) {
    setenv("MOTH_EMULATED_GPUS", gpus, 1);
    int count;
    CHECK(cudaGetDeviceCount(&count) == error);
}

/* A 2 by 3 matrix, or the transpose of a 3 by 2 one, times a column. */
cublasStatus_t multiply(cublasOperation_t op, const float *a, int lda, float beta, float *c) {
    cublasLtHandle_t handle;
    cublasLtMatmulDescOpaque_t product = {CUBLAS_COMPUTE_32F, op, CUBLAS_OP_N};
    cublasLtMatrixLayoutOpaque_t of_a, of_b, of_c;
    OK(cublasLtCreate(&handle));
    cublasLtMatrixLayoutInit(&of_a, CUDA_R_32F, op == CUBLAS_OP_N ? 2 : 3, op == CUBLAS_OP_N ? 3 : 2, lda);
    cublasLtMatrixLayoutInit(&of_b, CUDA_R_32F, 3, 1, 3);
    cublasLtMatrixLayoutInit(&of_c, CUDA_R_32F, 2, 1, 2);
    float alpha = 2;
    return cublasLtMatmul(handle, &product, &alpha, a, &of_a, upload(Floats{1, 10, 100}), &of_b, &beta, c,
                          &of_c, c, &of_c, nullptr, nullptr, 0, nullptr);
}

void multiplies() {
    float *a = upload(Floats{1, 2, 3, 4, 5, 6}), *c = allocate<float>(2);
    OK(multiply(CUBLAS_OP_N, a, 2, 0, c));
    CHECK(download(c, 2) == Floats{1062, 1284});
    OK(multiply(CUBLAS_OP_T, a, 3, -1, c));
    CHECK(download(c, 2) == Floats{642 - 1062, 1308 - 1284});
    CHECK(multiply(CUBLAS_OP_T, a, 2, 0, c) == CUBLAS_STATUS_INVALID_VALUE);
}

void sorts_and_scans() {
    unsigned *keys = upload(Keys{0x13, 0x02, 0x02, 0x21}), *sorted = allocate<unsigned>(4);
    int *values = upload(Ints{1, 2, 3, 4}), *out = allocate(4);
    auto result_of = [&](auto call) {
        size_t bytes = 0;
        OK(call(nullptr, bytes));
        size_t too_few = bytes - 1;
        char *storage = allocate<char>(bytes);
        CHECK(call(storage, too_few) == cudaErrorInvalidValue);
        OK(call(storage, bytes));
        return download(out, 4);
    };
    CHECK(Ints{4, 2, 3, 1} == result_of([&](void *storage, size_t &bytes) {
              return cub::DeviceRadixSort::SortPairs(storage, bytes, keys, sorted, values, out, 4, 0, 4);
          }));
    CHECK(Ints{1, 3, 6, 10} == result_of([&](void *storage, size_t &bytes) {
              return cub::DeviceScan::InclusiveSum(storage, bytes, values, out, 4);
          }));
    CHECK(Ints{1, 2, 5, 4} == result_of([&](void *storage, size_t &bytes) {
              return cub::DeviceScan::InclusiveSumByKey(storage, bytes, keys, values, out, 4);
          }));
}

/* ---- The cases ---- */

struct Case {
    const char *name;
    void (*body)();
    const char *report = nullptr; /* if given, the process must fail and say this */
};

constexpr Case CASES[] = {
    {"numbers blocks and threads", numbers_threads},
    {"shuffles within widths and masks", shuffles},
    {"has barriers and shared memory, for several host threads", sums_on_host_threads},
    {"gives a wrong sum where a barrier is missing", exposes_missing_barrier},
    {"refuses launches beyond the limits, or on another device's stream", refuses_bad_launches},
    {"runs work only when it is waited for", defers_work},
    {"fills fresh memory with garbage", gives_garbage},
    {"copies between devices", copies_between_devices},
    {"runs out of memory, and recovers", runs_out_of_memory},
    {"can lack a driver", [] { lacks("-1", cudaErrorInsufficientDriver); }},
    {"can lack a GPU", [] { lacks("0", cudaErrorNoDevice); }},
    {"multiplies column-major matrices", multiplies},
    {"sorts and scans", sorts_and_scans},
    {"catches the host reading device memory", [] { CHECK(*upload(Ints{1}) != 0); }, "SEGV"},
    {"catches a kernel in host memory", [] { run(number, 1, Ints(1).data()); }, "not memory of its device"},
    {"catches a kernel on the wrong device", [] { run(number, 1, allocate(1, 1)); },
     "not memory of its device"},
    {"catches a write past the end", [] { run(number, 4, allocate(3)); }, "WRITE of size 4"},
    {"catches a write before the start", [] { run(number, 1, allocate(3) - 1); }, "WRITE of size 4"},
    {"catches a use after free",
     [] {
         int *out = allocate(1);
         OK(cudaFreeAsync(out, nullptr));
         run(number, 1, out);
     },
     "use-after-poison"},
    {"catches a misaligned vector", [] { run(store_vector, 1, allocate(8) + 1); }, "misaligned"},
    {"catches a barrier that a thread misses", [] { run(leave_before_barrier, 64, nullptr); },
     "only 63 of 64"},
    {"catches a divergent barrier", [] { run(split_at_barriers, 64, allocate(1)); }, "different barriers"},
    {"catches a shuffle that a lane misses", [] { run(leave_before_shuffle, 32, allocate(1)); },
     "not every lane"},
    {"catches a copy of the wrong kind", [] { download(Ints(1).data(), 1); }, "given host memory"},
    {"catches a copy past the end", [] { download(allocate(1), 2); }, "not within one allocation"},
    {"catches a product of host memory",
     [] { multiply(CUBLAS_OP_N, Floats(6).data(), 2, 0, allocate<float>(2)); }, "given host memory"},
    {"catches a product past the end",
     [] { multiply(CUBLAS_OP_N, allocate<float>(6), 3, 0, allocate<float>(2)); },
     "not within one allocation"},
};

bool passes(const Case &test, std::string &output) {
    int ends[2], status;
    OK(pipe(ends));
    pid_t child = fork();
    if (child == 0) {
        dup2(ends[1], STDERR_FILENO);
        test.body();
        _exit(0);
    }
    close(ends[1]);
    char buffer[4096];
    for (ssize_t count; (count = read(ends[0], buffer, sizeof buffer)) > 0;)
        output.append(buffer, count);
    close(ends[0]);
    CHECK(waitpid(child, &status, 0) == child);
    return test.report ? status != 0 && output.find(test.report) != std::string::npos : status == 0;
}

} // namespace

int main() {
    int count = 0, failures = 0;
    printf("1..%zu\n", std::size(CASES));
    for (const Case &test : CASES) {
        fflush(stdout);
        std::string output;
        bool passed = passes(test, output);
        printf("%sok %d - %s\n%s", passed ? "" : "not ", ++count, test.name, passed ? "" : output.c_str());
        failures += !passed;
    }
    return failures != 0;
}

/* What the host side of every kernel is written with: the call on its GPU, launches, and errors. */
#ifndef MOTH_JOB_CUH
#define MOTH_JOB_CUH

#include "elements.cuh"
#include "gpu.cuh"

enum { WARP = 32, THREADS = 256 /* in a block, unless a kernel has a reason */ };

#ifndef KERNEL_ADDRESS
#define KERNEL_ADDRESS(kernel) ((const void *)(kernel))
#endif

/* A call, while it has a GPU to itself. */
class job {
  public:
    job(moth_call *of, const moth_device *where)
        : call(of), args(of->args), place(where), device(gpu_at(moth_device_index(where))), lock(device),
          current(device.index) {
        device.faults.note_user(call->context);
    }

    moth_call *const call;
    const moth_value *args; /* their tensors are all on the GPU, unless the kernel's row says otherwise */
    const moth_device *const place;
    gpu &device;

    /* NULL for none, or for a number. */
    const moth_tensor *tensor(int index) const {
        return args[index].kind == MOTH_KIND_TENSOR ? args[index].tensor : nullptr;
    }

    /* The tensor, if the value is one on this GPU. NULL for a number, or a 0-d tensor of the host. */
    const moth_tensor *resident(const moth_value &value) const {
        return value.kind == MOTH_KIND_TENSOR && value.tensor->device == place ? value.tensor : nullptr;
    }

    const moth_tensor *result(int index = 0) const {
        return call->results[index].tensor;
    }

    cudaStream_t stream() const {
        return device.work.stream();
    }

    moth_status check(cudaError_t error) const {
        const char *failure = failure_of(error);
        return failure ? fail(error, failure) : MOTH_OK;
    }

    /* For when the driver or a library has run out of memory, which Moth's cache may be holding. */
    moth_status make_room() const {
        device.memory.make_room(device.work);
        return MOTH_NO_MEMORY;
    }

    /* Device memory that lasts until the kernel returns. */
    template <class T> moth_status scratch(int64_t count, T **memory) const {
        return moth_call_device_scratch(call, place, count, sizeof(T), (void **)memory);
    }

    /* A contiguous tensor in such memory. */
    moth_status scratch(moth_dtype dtype, int ndim, const int64_t *shape, moth_tensor *made) const;

    /* Waits for all that is queued, and fails if a check has. After that, `device.mail` is up to date. */
    moth_status wait() const {
        MOTH_TRY(check(cudaStreamSynchronize(stream())));
        const char *found = device.faults.take(call->context);
        return found ? moth_fail(call, "%s", found) : MOTH_OK;
    }

    /* For a kernel that checks elements; see faults.cuh. `end_check` must follow its launch. */
    element_check start_check(fault_kind kind, int64_t size = 0) const {
        return device.faults.start_check(call, kind, size, waits_for(kind));
    }

    moth_status end_check(const element_check &done) const {
        return waits_for(done.report.kind) ? wait() : MOTH_OK;
    }

    /* Queues a kernel, unless the grid is empty. */
    template <class... Parameters, class... Args>
    moth_status launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, const Args &...values) const {
        static_assert(sizeof...(Parameters) <= queue::MOST_ARGUMENTS, "the kernel has too many parameters");
        if (grid.x == 0 || grid.y == 0 || grid.z == 0)
            return MOTH_OK;
        return [&](const Parameters &...typed) {
            void *addresses[] = {const_cast<Parameters *>(&typed)...};
            const size_t sizes[] = {sizeof(Parameters)...}; /* NOLINT(bugprone-sizeof-expression) */
            return check(device.work.launch(
                {KERNEL_ADDRESS(kernel), grid, block, sizeof...(typed), addresses, sizes}));
        }(values...);
    }

    /* Blocks for `count` pieces of work. Past a limit, each block takes several, so a kernel always loops. */
    unsigned blocks_for(int64_t count) const {
        return (unsigned)smaller(count, (int64_t)device.multiprocessors * 64);
    }

    /* Queues a kernel that is written with FOR_EACH over `count` items. */
    template <class... Parameters, class... Args>
    moth_status launch_over(int64_t count, void (*kernel)(Parameters...), const Args &...values) const {
        auto threads = (unsigned)smaller(divide_up(count, WARP) * WARP, THREADS);
        return launch(kernel, blocks_for(divide_up(count, THREADS)), threads, values...);
    }

    /* Runs one of CUB's algorithms, which is called first to learn what storage it needs. */
    template <class Algorithm> moth_status run_cub(Algorithm algorithm) const {
        size_t bytes = 0;
        char *storage = nullptr;
        MOTH_TRY(check(algorithm(nullptr, bytes)));
        MOTH_TRY(scratch((int64_t)bytes + 1, &storage));
        return check(algorithm(storage, bytes));
    }

  private:
    moth_status fail(cudaError_t error, const char *failure) const;

    /* The pointwise kernels must not meet a divisor of 0. */
    bool waits_for(fault_kind kind) const {
        return kind == ZERO_DIVISOR || device.faults.is_shared();
    }

    gpu_lock lock;
    current_gpu current;
};

/* NOLINTBEGIN(bugprone-macro-parentheses): i is a name */
#define FOR_EACH(i, count)                                                                                   \
    for (int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; i < (count);                            \
         i += (int64_t)gridDim.x * blockDim.x)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Marks a kernel's parameter that is a large struct, so that it is read where it lies. */
#define IN_PLACE const __grid_constant__

using job_kernel = moth_status (*)(const job &on);

/* Runs `kernel` on the call's GPU, to which it first moves any 0-d tensors of the host. */
moth_status run_job(moth_call *call, job_kernel kernel);

template <job_kernel Kernel> moth_status as_kernel(moth_call *call) {
    return run_job(call, Kernel);
}

/* A row in a family's list of kernels. */
#define KERNEL(op, ...)                                                                                      \
    { op, as_kernel<__VA_ARGS__>, nullptr, MOTH_SOURCE }

/* Each list ends with an empty row. */
extern const moth_kernel_options cuda_adam_kernels[], cuda_attention_kernels[], cuda_convolution_kernels[],
    cuda_index_kernels[], cuda_make_kernels[], cuda_matmul_kernels[], cuda_normalize_kernels[],
    cuda_cumsum_kernels[], cuda_sort_kernels[], cuda_pooling_kernels[], cuda_reduce_kernels[],
    cuda_softmax_kernels[], cuda_transfer_kernels[];

moth_status cuda_add_pointwise_kernels(moth_context *context, moth_backend *backend);

#endif

/* A GPU, as the backend holds it. All contexts share its one stream, so whatever is queued there runs in the
 * order of the calls, and memory may be given out again as soon as it is released. */
#ifndef MOTH_GPU_CUH
#define MOTH_GPU_CUH

#include "allocator.cuh"
#include "faults.cuh"
#include "moth.h"

#include <cuda_runtime.h>
#include <pthread.h>

/* Host memory that kernels can write, and that is quick to copy to. */
struct mailbox {
    fault_report found;
    int64_t element;
};

struct gpu {
    pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP; /* over all that is below */
    bool is_open = false;
    int index = 0, multiprocessors = 0;
    char name[256] = "";
    bool has_tensor_cores = false; /* of compute capability 8.0 or later, as tensor_cores.cuh needs them */
    queue work;
    struct cublasLtContext *blas = nullptr; /* made by the first product */
    struct cudnn_state *cudnn = nullptr;    /* made by the first convolution */
    mailbox *mail = nullptr;
    allocator memory;
    fault_log faults;
};

gpu &gpu_at(int index);

/* Holds a GPU's mutex. With <mutex> for it, each file here would take seconds longer to compile. */
class gpu_lock {
  public:
    explicit gpu_lock(gpu &of) : mutex(&of.mutex) {
        pthread_mutex_lock(mutex);
    }
    ~gpu_lock() {
        pthread_mutex_unlock(mutex);
    }
    gpu_lock(const gpu_lock &) = delete;
    gpu_lock &operator=(const gpu_lock &) = delete;

  private:
    pthread_mutex_t *mutex;
};

/* NULL, or what went wrong. The runtime forgets the error, which a library would otherwise take for its own.
 */
inline const char *failure_of(cudaError_t error) {
    if (error == cudaSuccess)
        return nullptr;
    cudaGetLastError();
    return cudaGetErrorString(error);
}

/* Makes a GPU the calling thread's current one, and then puts back the host's choice. */
class current_gpu {
  public:
    explicit current_gpu(int index) {
        if (cudaGetDevice(&before) == cudaSuccess && before != index)
            failure_of(cudaSetDevice(index));
        else
            before = -1;
    }
    ~current_gpu() {
        if (before >= 0)
            failure_of(cudaSetDevice(before));
    }
    current_gpu(const current_gpu &) = delete;
    current_gpu &operator=(const current_gpu &) = delete;

  private:
    int before = -1;
};

/* Fails if there is no driver, or no GPU that can run the kernels. */
moth_status gpu_add_driver(moth_context *context, moth_backend *backend);

#endif

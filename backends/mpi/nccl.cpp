/* libmoth_nccl.so, which is opened only for tensors on GPUs, so that other jobs need neither CUDA nor NCCL.
 *
 * After a network error NCCL's kernel spins for ever, and so would a wait for its stream. So the communicator
 * does not block, and is polled, and it is aborted at an error or at the deadline. */
#include "transfer.h"
#include "watch.h"

#include <chrono>
#include <cstdio>
#include <cstring>
#include <cuda_runtime.h>
#include <nccl.h>
#include <thread>

static_assert(sizeof(ncclUniqueId) == NCCL_ID_BYTES, "an id of NCCL has another size");

namespace {

ncclComm_t comm;
cudaStream_t stream;
int gpu;
double limit; /* in seconds; 0 for none */

const char *failure_of(cudaError_t code) {
    return code == cudaSuccess ? nullptr : cudaGetErrorString(code);
}

const char *failure_of(ncclResult_t code) {
    return code == ncclSuccess || code == ncclInProgress ? nullptr : ncclGetErrorString(code);
}

/* Waits for the call of NCCL that gave this code, and then for the stream. */
const char *poll(ncclResult_t code) {
    static char late[96];
    auto start = std::chrono::steady_clock::now();
    while (!failure_of(code)) {
        ncclResult_t asking = ncclCommGetAsyncError(comm, &code);
        if (asking != ncclSuccess)
            return failure_of(asking);
        cudaError_t queue = code == ncclSuccess ? cudaStreamQuery(stream) : cudaErrorNotReady;
        if (queue != cudaErrorNotReady)
            return failure_of(queue);
        if (limit > 0 &&
            std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() > limit) {
            snprintf(late, sizeof late, "it has not finished within %g s; " TIMEOUT " sets the limit", limit);
            return late;
        }
        std::this_thread::yield();
    }
    return failure_of(code);
}

/* Makes a call of NCCL on this rank's GPU, and waits for it. The thread's current GPU is the host's. */
template <class Call> const char *finish(Call call) {
    int before = gpu;
    const char *failure = failure_of(cudaGetDevice(&before));
    failure = failure ? failure : failure_of(cudaSetDevice(gpu));
    failure =
        failure || stream ? failure : failure_of(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    failure = failure ? failure : poll(call());
    if (failure && comm) {
        ncclCommAbort(comm);
        comm = nullptr;
    }
    cudaSetDevice(before);
    return failure;
}

const char *make_id(void *id) {
    return failure_of(ncclGetUniqueId((ncclUniqueId *)id));
}

const char *join(const void *id, int rank, int size, int device, double seconds) {
    ncclUniqueId own;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    memcpy(&own, id, sizeof own);
    config.blocking = 0;
    gpu = device;
    limit = seconds;
    return finish([&] { return ncclCommInitRankConfig(&comm, size, own, rank, &config); });
}

ncclResult_t enqueue(const transfer *job) {
    auto bytes = (size_t)job->bytes;
    ncclDataType_t type = job->dtype == MOTH_FLOAT32   ? ncclFloat32
                          : job->dtype == MOTH_FLOAT64 ? ncclFloat64
                          : job->dtype == MOTH_INT32   ? ncclInt32
                                                       : ncclInt64;
    switch (job->motion) {
    case ALL_REDUCE:
        return ncclAllReduce(job->data, job->data, (size_t)job->count, type,
                             job->reduction == SUM ? ncclSum : ncclProd, comm, stream);
    case BROADCAST:
        return ncclBroadcast(job->data, job->data, bytes, ncclUint8, job->rank, comm, stream);
    case ALL_GATHER:
        return ncclAllGather(job->data, job->gathered, bytes, ncclUint8, comm, stream);
    case SEND:
        return ncclSend(job->data, bytes, ncclUint8, job->rank, comm, stream);
    default:
        return ncclRecv(job->data, bytes, ncclUint8, job->rank, comm, stream);
    }
}

const char *run(const transfer *job) {
    return finish([&] { return enqueue(job); });
}

} // namespace

extern "C" __attribute__((visibility("default"))) const nccl_route moth_nccl = {make_id, join, run};

/* libmoth_nccl.so, which is opened only for tensors on GPUs, so that other jobs need neither CUDA nor NCCL.
 */
#include "transfer.h"

#include <cuda_runtime_api.h>
#include <nccl.h>
#include <string.h>

_Static_assert(sizeof(ncclUniqueId) == NCCL_ID_BYTES, "an id of NCCL has another size");

static ncclComm_t comm;
static cudaStream_t stream;
static int gpu;

static const char *cuda_failure(cudaError_t code) {
    return code == cudaSuccess ? NULL : cudaGetErrorString(code);
}

static const char *nccl_failure(ncclResult_t code) {
    return code == ncclSuccess ? NULL : ncclGetErrorString(code);
}

/* The thread's current GPU is the host's, and is restored. */
static const char *on_own_gpu(const char *(*work)(const void *data), const void *data) {
    int before = gpu;
    const char *failure = cuda_failure(cudaGetDevice(&before));
    failure = failure ? failure : cuda_failure(cudaSetDevice(gpu));
    failure = failure ? failure : work(data);
    cudaSetDevice(before);
    return failure;
}

static const char *make_id(void *id) {
    return nccl_failure(ncclGetUniqueId(id));
}

typedef struct seat {
    ncclUniqueId id;
    int rank, size;
} seat;

/* The other ranks wait in ncclCommInitRank, so it comes before anything else that can fail. */
static const char *take_seat(const void *data) {
    const seat *own = data;
    const char *failure = nccl_failure(ncclCommInitRank(&comm, own->size, own->id, own->rank));
    return failure ? failure : cuda_failure(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
}

static const char *join(const void *id, int rank, int size, int device) {
    seat own = {.rank = rank, .size = size};
    memcpy(&own.id, id, sizeof own.id);
    gpu = device;
    return on_own_gpu(take_seat, &own);
}

static ncclResult_t enqueue(const transfer *job) {
    size_t bytes = (size_t)job->bytes;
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

static const char *finish(const void *job) {
    const char *failure = nccl_failure(enqueue(job));
    return failure ? failure : cuda_failure(cudaStreamSynchronize(stream));
}

static const char *run(const transfer *job) {
    return on_own_gpu(finish, job);
}

MOTH_EXPORT const nccl_route moth_nccl = {make_id, join, run};

/* NCCL between emulated GPUs, over MPI. As for a real communicator that does not block, a call gives
 * ncclInProgress, and its work is on the stream only once ncclCommGetAsyncError has given ncclSuccess. */
#include "../emulator.h"

#include <nccl.h>

#include <cstdlib>
#include <mpi.h>
#include <set>
#include <vector>

using namespace emulator;

struct ncclComm {
    int size;
    ncclResult_t state;
    cudaStream_t stream;
    std::function<void()> unqueued;
};

namespace {

bool machine_is(const char *wanted) {
    const char *setting = getenv("MOTH_EMULATED_NCCL");
    return setting && strcmp(setting, wanted) == 0;
}

MPI_Datatype type_of(ncclDataType_t type) {
    return type == ncclUint8     ? MPI_BYTE
           : type == ncclInt32   ? MPI_INT32_T
           : type == ncclInt64   ? MPI_INT64_T
           : type == ncclFloat32 ? MPI_FLOAT
                                 : MPI_DOUBLE;
}

/* Has `move` run on a copy of the input, in the host's memory, with room for the output. */
ncclResult_t start(ncclComm_t comm, cudaStream_t stream, const void *in, size_t in_count, void *out,
                   size_t out_count, ncclDataType_t type, const std::function<void(char *)> &move) {
    if (comm->state != ncclSuccess)
        return ncclInvalidUsage;
    int size = 0;
    MPI_Type_size(type_of(type), &size);
    size_t in_bytes = in_count * size, out_bytes = out_count * size;
    comm->stream = stream;
    comm->unqueued = [=] {
        call_library("NCCL", stream, {{in, in_bytes, 1}, {out, out_bytes, 1}}, [=] {
            std::vector<char> copy(in_bytes + out_bytes + 1);
            std::copy_n((const char *)in, in_bytes, copy.data());
            move(copy.data());
            std::copy_n(copy.data(), out_bytes, (char *)out);
        });
    };
    return comm->state = ncclInProgress;
}

} // namespace

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclInvalidUsage  ? "invalid usage"
           : result == ncclRemoteError ? "remote process exited or there was a network error"
                                       : "unhandled system error";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    *id = {"emulated"};
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int /* rank */,
                                    ncclConfig_t *config) {
    if (config->blocking || strcmp(id.internal, "emulated") != 0)
        fault("a communicator must have the first rank's id, and one that blocks is not emulated");
    std::vector<int> devices(size);
    int own = current_device();
    MPI_Allgather(&own, 1, MPI_INT, devices.data(), 1, MPI_INT, MPI_COMM_WORLD);
    bool shares = (int)std::set<int>(devices.begin(), devices.end()).size() < size;
    *comm = new ncclComm{size, machine_is("refuses") ? ncclSystemError
                               : shares              ? ncclInvalidUsage
                                                     : ncclSuccess};
    return ncclInProgress;
}

/* After a network error the kernel still spins, and only this function tells of it. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    *state = comm->state;
    if (comm->unqueued) {
        comm->stream->stuck = machine_is("fails") || machine_is("hangs");
        if (!comm->stream->stuck)
            comm->unqueued();
        comm->unqueued = nullptr;
        comm->state = machine_is("fails") ? ncclRemoteError : ncclSuccess;
    }
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (comm->stream)
        comm->stream->stuck = false;
    delete comm;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    return start(comm, stream, in, count, out, count, type, [=](char *copy) {
        MPI_Allreduce(MPI_IN_PLACE, copy, (int)count, type_of(type), op == ncclSum ? MPI_SUM : MPI_PROD,
                      MPI_COMM_WORLD);
    });
}

ncclResult_t ncclBroadcast(const void *in, void *out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    return start(comm, stream, in, count, out, count, type,
                 [=](char *copy) { MPI_Bcast(copy, (int)count, type_of(type), root, MPI_COMM_WORLD); });
}

ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    if (type != ncclUint8)
        fault("only bytes can be gathered here");
    return start(comm, stream, in, count, out, count * comm->size, type, [=](char *copy) {
        std::vector<char> own(copy, copy + count);
        MPI_Allgather(own.data(), (int)count, MPI_BYTE, copy, (int)count, MPI_BYTE, MPI_COMM_WORLD);
    });
}

ncclResult_t ncclSend(const void *in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return start(comm, stream, in, count, nullptr, 0, type,
                 [=](char *copy) { MPI_Send(copy, (int)count, type_of(type), peer, 0, MPI_COMM_WORLD); });
}

ncclResult_t ncclRecv(void *out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return start(comm, stream, nullptr, 0, out, count, type, [=](char *copy) {
        MPI_Recv(copy, (int)count, type_of(type), peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    });
}

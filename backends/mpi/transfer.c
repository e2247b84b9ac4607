#include "transfer.h"

#include "watch.h"
#include "world.h"

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

/* MPI counts in an int, so a large tensor goes in pieces. */
enum { PIECE_BYTES = 1 << 30, DATA_TAG = 2 };

/* MPI's own extremes may drop a NaN, on some ranks and not on others. */
#define EXTREME(name, beats)                                                                                 \
    static void name(void *in, void *out, int *count, MPI_Datatype *type) {                                  \
        for (int i = 0; i < *count && *type == MPI_FLOAT; i++)                                               \
            KEEP(((float *)in)[i], ((float *)out)[i], beats);                                                \
        for (int i = 0; i < *count && *type == MPI_DOUBLE; i++)                                              \
            KEEP(((double *)in)[i], ((double *)out)[i], beats);                                              \
    }
#define KEEP(new, old, beats) ((old) = isnan(new) || beats(new, old) ? (new) : (old))
EXTREME(least, isless)
EXTREME(greatest, isgreater)

static int reduce(const transfer *job, void *data, int bytes) {
    MPI_Datatype type = job->dtype == MOTH_FLOAT32   ? MPI_FLOAT
                        : job->dtype == MOTH_FLOAT64 ? MPI_DOUBLE
                        : job->dtype == MOTH_INT32   ? MPI_INT32_T
                                                     : MPI_INT64_T;
    MPI_Op op = (MPI_Op[]){MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX}[job->reduction];
    bool is_own = job->reduction >= MIN && moth_dtype_is_float(job->dtype);
    int code = is_own ? MPI_Op_create(job->reduction == MIN ? least : greatest, false, &op) : MPI_SUCCESS;
    if (code)
        return code;
    code = MPI_Allreduce(MPI_IN_PLACE, data, bytes / moth_dtype_size(job->dtype), type, op, world.comm);
    if (is_own)
        MPI_Op_free(&op);
    return code;
}

/* The pieces of successive ranks lie a whole tensor apart. */
static int gather(const transfer *job, int64_t offset, int bytes) {
    MPI_Datatype piece, spaced;
    int code = MPI_Type_contiguous(bytes, MPI_BYTE, &piece);
    if (code)
        return code;
    code = MPI_Type_create_resized(piece, 0, job->bytes, &spaced);
    MPI_Type_free(&piece);
    if (code)
        return code;
    if (!(code = MPI_Type_commit(&spaced)))
        code = MPI_Allgather((char *)job->data + offset, bytes, MPI_BYTE, (char *)job->gathered + offset, 1,
                             spaced, world.comm);
    MPI_Type_free(&spaced);
    return code;
}

static int move_piece(const transfer *job, int64_t offset, int bytes) {
    char *data = (char *)job->data + offset;
    switch (job->motion) {
    case ALL_REDUCE:
        return reduce(job, data, bytes);
    case BROADCAST:
        return MPI_Bcast(data, bytes, MPI_BYTE, job->rank, world.comm);
    case ALL_GATHER:
        return gather(job, offset, bytes);
    case SEND:
        return MPI_Send(data, bytes, MPI_BYTE, job->rank, DATA_TAG, world.comm);
    default:
        return MPI_Recv(data, bytes, MPI_BYTE, job->rank, DATA_TAG, world.comm, MPI_STATUS_IGNORE);
    }
}

moth_status transfer_on_host(const moth_call *call, const transfer *job) {
    for (int64_t offset = 0; offset < job->bytes; offset += PIECE_BYTES) {
        int64_t left = job->bytes - offset;
        MOTH_TRY(world_check(call, move_piece(job, offset, left < PIECE_BYTES ? (int)left : PIECE_BYTES)));
    }
    return MOTH_OK;
}

/* NCCL is tried once, at the first op of all ranks that are all on GPUs, and then serves those GPUs. */
static struct {
    bool tried;
    const nccl_route *route; /* NULL unless it has connected all ranks */
    int device;
    char lack[256];
} nccl = {.lack = "no op of all ranks has yet had its tensors on GPUs"};

const char *transfer_lacks_nccl(void) {
    return nccl.lack;
}

bool transfer_suits_gpu(const transfer *job, const moth_device *device) {
    if (strncmp(moth_device_name(device), "cuda", 4) != 0 || job->reduction >= MIN)
        return false;
    return nccl.tried ? nccl.route && nccl.device == moth_device_index(device) : job->motion < SEND;
}

/* Gives all ranks the first failure that any has, or else an empty one. */
static moth_status share_failure(const moth_call *call, const char *failure) {
    int first = failure ? world.rank : world.size;
    snprintf(nccl.lack, sizeof nccl.lack, "NCCL could not start on rank %d: %s", world.rank,
             failure ? failure : "");
    MOTH_TRY(world_check(call, MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, world.comm)));
    if (first < world.size)
        return world_check(call, MPI_Bcast(nccl.lack, sizeof nccl.lack, MPI_BYTE, first, world.comm));
    nccl.lack[0] = '\0';
    return MOTH_OK;
}

/* NCCL may fail to connect, as when two ranks share a GPU. */
static moth_status try_nccl(const moth_call *call, int device) {
    char id[NCCL_ID_BYTES] = {0};
    void *library = dlopen("libmoth_nccl.so", RTLD_NOW | RTLD_LOCAL);
    const nccl_route *route = library ? dlsym(library, "moth_nccl") : NULL;
    nccl.tried = true;
    MOTH_TRY(share_failure(call, !route ? dlerror() : world.rank == 0 ? route->make_id(id) : NULL));
    if (route && !nccl.lack[0]) {
        MOTH_TRY(world_check(call, MPI_Bcast(id, sizeof id, MPI_BYTE, 0, world.comm)));
        watch_extend();
        MOTH_TRY(share_failure(call, route->connect(id, world.rank, world.size, device, world_timeout())));
    }
    if (nccl.lack[0])
        moth_log(MOTH_LOG_WARNING, "%s; tensors on GPUs go through the host", nccl.lack);
    nccl.route = nccl.lack[0] ? NULL : route;
    nccl.device = device;
    return MOTH_OK;
}

moth_status transfer_on_gpu(const moth_call *call, const transfer *job, const moth_device *device,
                            bool *done) {
    if (!nccl.tried)
        MOTH_TRY(try_nccl(call, moth_device_index(device)));
    if (!(*done = nccl.route))
        return MOTH_OK;
    MOTH_TRY(moth_device_synchronize(call->context, device));
    watch_extend();
    const char *failure = nccl.route->run(job);
    return failure ? moth_fail(call, "NCCL failed on rank %d: %s", world.rank, failure) : MOTH_OK;
}

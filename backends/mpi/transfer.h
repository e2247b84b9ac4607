/* Moving contiguous elements between ranks: by MPI on the host, or by NCCL on GPUs. */
#ifndef MOTH_MPI_TRANSFER_H
#define MOTH_MPI_TRANSFER_H

#include "moth.h"

typedef enum motion { ALL_REDUCE, BROADCAST, ALL_GATHER, SEND, RECV } motion;
typedef enum reduction { SUM, PRODUCT, MIN, MAX } reduction;

typedef struct transfer {
    enum motion motion;
    enum reduction reduction; /* of ALL_REDUCE, whose dtype has 32 or 64 bits */
    int rank;                 /* the source of BROADCAST, or the other end of SEND or RECV */
    moth_dtype dtype;
    int64_t count, bytes;
    void *data;
    void *gathered; /* has room for those of all ranks */
} transfer;

moth_status transfer_on_host(const moth_call *call, const transfer *job);

/* Whether this rank could do it on the device. */
bool transfer_suits_gpu(const transfer *job, const moth_device *device);
/* For when all that take part could. Leaves `*done` false if NCCL turns out not to serve them. */
moth_status transfer_on_gpu(const moth_call *call, const transfer *job, const moth_device *device,
                            bool *done);
/* Why tensors on GPUs go through the host; empty if NCCL has connected the ranks. */
const char *transfer_lacks_nccl(void);

/* libmoth_nccl.so exports one of these as moth_nccl. Each function gives NULL, or why it failed. */
typedef struct nccl_route {
    const char *(*make_id)(void *id);
    const char *(*connect)(const void *id, int rank, int size, int device, double seconds);
    /* Returns when it has finished. Both fail after those seconds, unless they are 0, and none may follow a
     * failure. */
    const char *(*run)(const transfer *job);
} nccl_route;

enum { NCCL_ID_BYTES = 128 };

#endif

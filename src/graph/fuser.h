/* Gathers the pointwise calls of a running graph into a chain. A call is checked by its shape rule at once,
 * but its result is unmaterialised, with no elements, until the chain is flushed. One that has been released
 * by then never gets any. The choice is made at each run, as only then are strides, overlaps and kernels
 * known. */
#ifndef MOTH_FUSER_H
#define MOTH_FUSER_H

#include "chain.h"
#include "core/dispatch.h"

/* A tensor that the chain reads, writes or makes. The fuser holds a reference to it. */
typedef struct member {
    moth_tensor *tensor;
    int node; /* that has its newest elements */
    bool unmaterialised, written;
} member;

typedef struct fuser {
    moth_context *context;
    const moth_device *device;           /* of the last call that might have joined */
    const struct implementation *kernel; /* the device's CHAIN_KERNEL, or NULL */
    const moth_op *first_op;
    const moth_tensor *model; /* of the chain's shape and device */
    int member_count;
    member members[CHAIN_NODES];
    chain pending;
} fuser;

static inline void fuser_start(fuser *self, moth_context *context) {
    self->context = context;
    self->device = NULL;
    self->member_count = self->pending.count = self->pending.op_count = 0;
}

/* Whether some calls of the op can join a chain. */
bool fuser_knows(const moth_op *op);

/* Takes a call into the chain, and makes its result. If it cannot, it leaves `*taken` false, and flushes the
 * chain unless the call may run before it. */
moth_status fuser_offer(fuser *self, const moth_op *op, const choice *chosen, const moth_value *args,
                        moth_value *result, bool *taken);

/* Runs the chain. It is empty afterwards, also after a failure, when unmaterialised tensors can only be
 * released. */
moth_status fuser_flush(fuser *self);

#endif

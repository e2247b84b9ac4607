/* A plan says which ops of a tape run together, and in which order. It is found again by the tape's
 * signature: its ops, dtypes and devices, which tensors are the same or overlap, and which results have the
 * same shape. Sizes, addresses and numbers are no part of that. A plan also learns which results the script
 * uses later. */
#ifndef MOTH_PLAN_H
#define MOTH_PLAN_H

#include "chain.h"
#include "tape.h"

/* Where a node of a chain gets its leaf or its target. */
typedef struct binding {
    int op, arg;    /* `arg` is -1 for a leaf that never changes */
    uint64_t value; /* of a fixed leaf */
} binding;

/* One op, or several that fuse. */
typedef struct plan_kernel {
    int first, count; /* in the plan's `order` */
    int node_count;   /* at most, as a chain */
    chain fused;      /* as it last ran; it has no nodes before that */
    binding *bindings;
} plan_kernel;

/* What the script has done with an op's result after a run. */
typedef enum result_use { USE_UNKNOWN, USE_DISCARDED, USE_READ } result_use;

typedef struct plan_op {
    int kernel;
    result_use use;
    bool was_live, had_target; /* when its chain was built */
} plan_op;

typedef struct plan {
    int references;
    struct plan *older;
    int64_t first_call; /* of its compiled function */
    int word_count, kernel_count;
    int32_t *signature;
    int *order; /* the ops, kernel by kernel */
    plan_op *ops;
    plan_kernel kernels[];
} plan;

/* The plans of one compiled function, the latest to run first. */
typedef struct plan_cache {
    plan *newest;
    int64_t built;
} plan_cache;

/* Room that is kept from tape to tape. */
typedef struct planner {
    TAPE_LIST(int32_t) words;
    TAPE_LIST(const moth_tensor *) shapes;
    TAPE_LIST(int) shape_of; /* by op */
} planner;

/* The kernel by which a device runs chains, or NULL. Its `data` is a chain_backend. */
const implementation *chain_kernel_of(const moth_device *device);

/* Whether some calls of the op can join a chain. */
static inline bool op_may_fuse(const moth_op *op) {
    return op->tags & COPIES || (op->tags & TAG_POINTWISE && op->schema->arg_count <= CHAIN_ARGS);
}

/* Finds or builds the tape's plan, which the cache holds. NULL if memory ran out. */
plan *plan_for(planner *self, plan_cache *cache, tape *recorded);

/* Binds a kernel's chain to the live ops of the tape, whose targets are the buffers that have elements. It is
 * built again if those are not the ones of the last run. */
moth_status plan_bind(moth_context *context, plan *self, plan_kernel *kernel, tape *recorded);

void plan_release(plan *self);
void plan_cache_clear(plan_cache *self);
void planner_destroy(planner *self);

#endif

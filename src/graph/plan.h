/* A plan says which ops of a tape run together, and in which order. It is found again by the tape's
 * signature: its ops, dtypes, ranks and devices, which tensors are the same or overlap, how they broadcast
 * and view each other, and which have the same long sizes. Sizes over 4, addresses and numbers are no part of
 * that. A plan also learns which results the script uses later. */
#ifndef MOTH_PLAN_H
#define MOTH_PLAN_H

#include "planned_nest.h"

/* One op by its own kernel, a nest or a layer. Its ops and accesses are ranges of the plan's `lists`. */
typedef struct plan_kernel {
    int first_op, op_count;
    int first_access, access_count; /* of memory that it loads or stores */
    planned_nest *fused;            /* or NULL */
    bool is_layer;
} plan_kernel;

/* What the script has done with an op's result after a run. */
typedef enum result_use { USE_UNKNOWN, USE_DISCARDED, USE_READ } result_use;

typedef struct plan_op {
    result_use use;
    bool is_loaded; /* no nest could compute it in passing, and a kernel reads it, so it is stored in any case
                     */
    bool was_stored;       /* when the kernels were chosen */
    bool is_channels_last; /* its result's elements lie so, which only layers know */
} plan_op;

typedef struct plan {
    int references;
    struct plan *older;
    int64_t first_call; /* of its compiled function */
    bool is_scheduled;
    TAPE_LIST(plan_kernel) kernels;
    TAPE_LIST(int) lists;
    int *last_kernels; /* by buffer: the last that uses its memory */
    int word_count;
    int32_t *signature;
    plan_op ops[];
} plan;

/* The plans of one compiled function, the latest to run first. */
typedef struct plan_cache {
    plan *newest;
    int64_t built;
} plan_cache;

/* Room that is kept from tape to tape. */
typedef struct planner {
    TAPE_LIST(int32_t) words;
    TAPE_LIST(const moth_tensor *) domains;
} planner;

// NOLINTBEGIN(bugprone-macro-parentheses): `each` is declared
#define FOR_EACH_KERNEL_ACCESS(each, plan, kernel, recorded)                                                 \
    for (int at_ = (kernel)->first_access; at_ < (kernel)->first_access + (kernel)->access_count; at_++)     \
        for (const tape_access *each = &(recorded)->accesses.items[(plan)->lists.items[at_]]; each;          \
             each = NULL)
// NOLINTEND(bugprone-macro-parentheses)

/* Finds or makes the tape's plan, which the cache holds. NULL if memory ran out. */
plan *plan_for(planner *self, plan_cache *cache, tape *recorded);

void plan_drop_kernels(plan *self);
void plan_release(plan *self);
void plan_cache_clear(plan_cache *self);
void planner_destroy(planner *self);

/* ---- schedule.c ---- */

/* Chooses the kernels, given the fates of the tape's results, unless those of the last run will do. Gives
 * false if memory ran out. */
bool plan_schedule(plan *self, tape *recorded);

#endif

/* What the files of the recorder share. See recorder.h. */
#ifndef MOTH_RECORDER_STATE_H
#define MOTH_RECORDER_STATE_H

#include "plan.h"
#include "probe.h"
#include "recorder.h"

/* The state of a compiled function. */
struct compiled {
    plan_cache plans;
    int64_t calls;
    int64_t open_calls;      /* that have not returned, such as those that wait in a coroutine */
    int64_t kernels, breaks; /* in the present or the last call */
    int64_t most_breaks;     /* in any call */
    bool has_flushed;        /* in the present call */
    probe probe;
};

/* How many calls of its function a plan takes to learn which results are used. */
enum { FIRST_CALLS = 4 };

struct recorder {
    moth_context *context; /* NULL once that has gone, while recipes remain */
    int64_t recipes;
    pool *pool;
    tape tape;
    planner planner;
    compiled *owner;    /* of the tape */
    compiled graphs;    /* stands for all graphs and composites. They release what they no longer need, so
                           nothing is guessed */
    int64_t recorded;   /* how many ops compiled functions have deferred */
    int64_t started_at; /* the pool's bytes in use, at the tape's first op */
    int differentiated; /* how many of the tape's ops came before a backward pass */
    bool is_excused;    /* the next break has been reported */
    plan *running;      /* NULL unless a flush has begun */
    int next_kernel;
    int64_t run;                       /* the number of the flush, for packed.h */
    int64_t failures;                  /* how many tapes have been dropped */
    const moth_device *device, *meta;  /* the last that an op ran on; the one without elements */
    const implementation *nest_kernel; /* of that device, or NULL */
    const moth_device *holding;        /* the GPU that holds back the flush's launches, or NULL */
};

/* Lets go of a compiled function's plans. */
void recorder_forget(recorder *self, compiled *function);

/* ---- kinds.c ---- */

/* Whether some calls of the op are of KIND_MAP. */
static inline bool op_may_fuse(const moth_op *op) {
    return op->tags & COPIES || (op->tags & TAG_POINTWISE && op->schema->arg_count <= NEST_ARGS);
}

/* Whether a call's indices are there to be read, and are all in range, so that it cannot fail. */
bool kind_checks_indices(const recorder *self, const moth_op *op, const moth_value *args);

/* Sets the kind of the tape's last op, and what goes with that. */
void kind_assign(recorder *self, bool checks_elements);

/* ---- flush.c ---- */

/* Whether a flush might store, or copy, over `bytes` for results that the script has only yet to collect. */
bool flush_may_waste(recorder *self, bool has_returned, int64_t bytes);

/* Plans the tape, unless it is empty or that has been done. `has_returned` says that its function has. */
moth_status flush_begin(recorder *self, bool has_returned, bool may_collect);

/* Runs the next kernel, if there is one. After a failure, the rest of the tape has been dropped. With
 * `may_collect`, a want of memory runs the collector, and so finalizers. */
moth_status flush_step(recorder *self, bool may_collect);

/* Runs all that remains. */
moth_status flush_all(recorder *self, bool has_returned, bool may_collect);

/* Runs a tape of one op, which needs no plan. After a failure it is as it was. */
moth_status flush_lone(recorder *self);

/* Drops the tape. A result that has no elements by now raises when it is used. */
void flush_abandon(recorder *self);

/* ---- fates.c ---- */

/* The bytes of the results that the script holds, and that the plan does not dare to discard. */
int64_t fates_bytes_in_doubt(recorder *self, const plan *planned, bool has_returned);

/* Decides which of the tape's results are stored and which get recipes. */
void fates_decide(recorder *self, plan *planned, bool has_returned);

#endif

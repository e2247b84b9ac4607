/* The tape: the ops that have been deferred and have yet to run, and the memory that they use.
 *
 * An op has an access for each of its tensors. Tensors with the same elements are one view, and the views
 * that may overlap lie in one buffer. A buffer is a storage, except that all memory to which someone may have
 * a pointer counts as the one buffer SHARED. Nothing is marked in a storage that the tape has not made, since
 * other threads may be using it. */
#ifndef MOTH_TAPE_H
#define MOTH_TAPE_H

#include "base/array.h"
#include "core/call.h"
#include "core/context.h"
#include "nest.h"

/* A tensor with fewer elements costs less to store or to copy than to reason about. */
enum { FEW_ELEMENTS = 2048 };

/* An operand in host memory is copied if it has fewer elements, and a write to it is not deferred. */
enum { FEW_HOST_ELEMENTS = 8192 };

/* How an op can be part of a loop nest; see placement.h for tails and long dimensions. */
typedef enum op_kind {
    KIND_ALONE,      /* it cannot, and runs by its own kernel */
    KIND_MAP,        /* pointwise, a copy or a fill */
    KIND_JOIN,       /* pad, cat or stack */
    KIND_GATHER,     /* index_select, whose indices have been checked */
    KIND_SHORT_FOLD, /* a reduction of at most the tail */
    KIND_LONG_FOLD   /* any other */
} op_kind;

/* A call, with its own copy of its lists and strings. It may outlast the tape, as a recipe. */
typedef struct tape_op {
    const moth_op *op;
    const moth_device *device;
    size_t bytes;
    moth_dtype promoted;
    op_kind kind;
    unsigned reduced; /* a bit for each dimension that a reduction takes away */
    unsigned dims;    /* those of them with several elements; or those along which it joins or gathers */
    bool is_expanded; /* it has far more elements than the memory that it is computed from */
    bool folds_pairs; /* it reduces a table of all pairs, which is computed from two lists */
    int first_access, access_count;
    int layer;      /* the head of the layer that it has joined, which may be itself; or -1 */
    head_kind head; /* with `steps_left`, of a head */
    int steps_left;
    /* These are for while a plan is built. */
    int domain;    /* ops that loop over the same long sizes have the same number */
    int last_step; /* of the layer that it runs in, or -1 */
    int kernel, seen_by, inlined_in, inlinings, instance;
    /* The rest is for recipe.c. */
    struct plan *plan;
    struct recorder *recorder;
    int index;
    bool has_inputs;
    int64_t versions; /* the sum over its inputs */
    moth_value args[];
} tape_op;

enum { AS_RESULT = -1 };

typedef struct tape_access {
    moth_tensor *tensor;
    int view;
    int source; /* while a plan is built: the op that a nest computes it by, or -1 if it is loaded */
    short arg;  /* or AS_RESULT. An op's results are its last accesses */
    bool writes;
} tape_access;

typedef struct tape_view {
    const moth_tensor *tensor;
    int buffer;
    int earlier; /* view of the same buffer, or -1 */
    bool is_written;
    uint64_t sample; /* of host memory; see probe.h */
    /* The rest is for while a plan is built. A far read is of other elements than the loop is at. */
    int writer;                               /* the last op */
    int last_read, last_far_read, last_write; /* kernels */
    int stored_by;
} tape_view;

/* What becomes of a storage that the tape makes. */
typedef enum fate {
    FATE_UNDECIDED,
    FATE_DROPPED, /* nothing can use it after the run */
    FATE_STORED,
    FATE_WATCHED, /* stored, and the plan is told whether it is used */
    FATE_RECIPE   /* not stored, and the plan is told too */
} fate;

enum { SHARED = 0 };

typedef struct tape_buffer {
    storage *storage;
    int maker;                   /* an op, or -1 */
    int first_write, last_write; /* ops that are in place, or -1 */
    int newest_view, view_count, first_view;
    int64_t
        footprint; /* if an op that fuses has last written it: the most elements in memory that go into it */
    int tensor_count;
    int last_user;          /* an op */
    bool is_wanted;         /* the script is known to need its elements */
    bool is_differentiated; /* a backward pass that releases its graph has read it */
    bool is_needed;         /* while a plan is built: a later kernel or the script reads its memory */
    /* The rest is for fates.c. */
    bool is_held, needs_safe_recipe;
    int recipe_depth;
    fate fate;
} tape_buffer;

static inline bool is_stored(const tape_buffer *self) {
    return self->maker < 0 || self->fate == FATE_STORED || self->fate == FATE_WATCHED;
}

typedef struct tape_slot {
    const void *address; /* a tensor or a storage */
    int64_t generation;  /* the slot is empty unless this is the tape's */
    int index;           /* its view or buffer */
} tape_slot;

#define TAPE_LIST(type)                                                                                      \
    struct {                                                                                                 \
        __typeof__(type) *items;                                                                             \
        int count, capacity;                                                                                 \
    }

typedef struct tape {
    TAPE_LIST(tape_op *) ops;
    TAPE_LIST(tape_access) accesses;
    TAPE_LIST(moth_tensor *) tensors; /* each once, with a reference */
    TAPE_LIST(tape_view) views;
    TAPE_LIST(tape_buffer) buffers;
    TAPE_LIST(tape_slot) slots; /* a hash table, whose size is a power of two */
    int64_t generation;         /* from 1 */
    int64_t made_bytes;         /* of all its results, if they were stored */
    bool shares_all;            /* every storage that it has not made is SHARED */
    bool is_repeated;           /* it is the step of a loop, so all that can be is deferred */
    bool has_expanded;          /* an op, other than a fill, that a flush might have to store */
    bool is_full, has_layers;
    int last_write; /* the last op that is in place, or 0 */
} tape;

/* Whether a call writes this argument. */
bool writes_argument(const moth_op *op, const moth_value *args, int index);

/* Whether one pass could write an element of the one tensor before it has read that of the other. */
bool tensors_clash(const moth_tensor *a, const moth_tensor *b);

/* Whether two views of a buffer are the same, or clash and one is written. */
bool views_overlap(const tape *self, int a, int b);

/* NULL if the tape has no buffer for the storage. */
tape_buffer *tape_find(const tape *self, const storage *over);

/* Whether the tape must run before an op reads the tensor, or writes it. */
bool tape_precedes(const tape *self, const moth_tensor *x, bool writes);

/* Whether a tensor of the tape is a snapshot of this storage, which a write would move. */
bool tape_has_snapshot(const tape *self, const storage *over);

/* Adds a call, whose results are deferred tensors or the arguments that it writes. NULL if memory ran out. */
tape_op *tape_add(tape *self, pool *memory, const moth_op *op, const moth_value *args,
                  const moth_value *results);

/* Runs an op by its own kernel, and gives its elements to the deferred storages in `made`. */
moth_status tape_op_run(moth_context *context, const tape_op *self, storage *const *made);

/* Releases the tensors, and the ops that have not been set to NULL. */
void tape_clear(tape *self, pool *memory);
void tape_destroy(tape *self);

static inline tape_access *accesses_of(const tape *self, int op) {
    return self->accesses.items + self->ops.items[op]->first_access;
}

static inline tape_buffer *buffer_of(const tape *self, const tape_access *access) {
    return &self->buffers.items[self->views.items[access->view].buffer];
}

// NOLINTBEGIN(bugprone-macro-parentheses): `each` is declared
#define FOR_EACH_ACCESS(each, self, op)                                                                      \
    for (tape_access *each = accesses_of(self, op), *last_ = each + (self)->ops.items[op]->access_count;     \
         each < last_; each++)
// NOLINTEND(bugprone-macro-parentheses)

/* Appends to a TAPE_LIST, and gives the new item's address; NULL if memory ran out. */
#define LIST_ADD(list)                                                                                       \
    (ARRAY_RESERVE((list).items, (list).capacity, (list).count + 1) ? &(list).items[(list).count++] : NULL)

/* The access by which an op that may fuse gives its result. */
static inline tape_access *target_of(const tape *self, int op) {
    const tape_op *own = self->ops.items[op];
    return accesses_of(self, op) + (own->op->in_place ? 0 : own->access_count - 1);
}

#endif

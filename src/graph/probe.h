/* Host memory, and memory that `data()` has lent, can be written through a pointer, which no op shows. An op
 * on it may be deferred only if the script leaves it alone until the next break.
 *
 * So the first calls that use much of it are probed: those ops run at once, and a hash shows whether the
 * memory has changed between them. A function that is seen to write there never has them deferred. One that
 * later takes another course, and so needs another plan, is probed again. In all other calls a sample of the
 * elements catches a function that starts to write. */
#ifndef MOTH_PROBE_H
#define MOTH_PROBE_H

#include "tape.h"

typedef struct probed {
    moth_tensor *tensor;
    uint64_t hash;
} probed;

typedef struct probe {
    int calls;         /* that have been probed */
    int64_t last_call; /* of the function, that was probed */
    bool is_used;      /* in the present call */
    bool has_seen_write;
    TAPE_LIST(probed) seen; /* since the last break */
} probe;

enum { PROBED_CALLS = 2 };

static inline bool probe_is_on(const probe *self) {
    return self->calls < PROBED_CALLS && !self->has_seen_write;
}

static inline bool probe_trusts(const probe *self) {
    return self->calls >= PROBED_CALLS && !self->has_seen_write;
}

/* These go around an op that uses host memory. A want of memory counts as a write. */
void probe_before(moth_context *context, probe *self, const moth_op *op, const moth_value *args);
void probe_after(moth_context *context, probe *self, const moth_op *op, const moth_value *args);

/* At a break, where no op would still be deferred. */
void probe_end_stretch(moth_context *context, probe *self);
void probe_end_call(moth_context *context, probe *self, int64_t call);
void probe_destroy(probe *self);

/* Samples the tape's views of host memory, from view `first` on. */
void probe_take_samples(tape *recorded, int first);

/* Fails if a sample has changed. */
moth_status probe_check_samples(moth_context *context, probe *self, const tape *recorded);

#endif

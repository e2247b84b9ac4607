/* The recorder defers the ops of a compiled function or of a graph, below all modes, wrappers and autograd.
 *
 * An op is deferred if it gains by that: it is large enough to fuse, or it uses the memory of an op that is
 * deferred already. Its shape rule checks it at once, and it goes on the tape (tape.h). Any other op runs at
 * once, and so does one that checks or draws elements, which therefore fails or draws where the plain
 * function would. A flush runs the tape by its plan (plan.h). A result that nothing is known to need is not
 * stored, and keeps a recipe instead (recipe.h). */
#ifndef MOTH_RECORDER_H
#define MOTH_RECORDER_H

#include "core/dispatch.h"

typedef struct recorder recorder;
typedef struct compiled compiled;

/* Makes the context's recorder, if it has none. */
moth_status recorder_open(moth_context *context);

/* Whether a call must be offered to the recorder. The functions below need it to be open. */
static inline bool recorder_is_involved(const moth_context *context) {
    return HAS_GRAPHS && (context->blocks.now.compiled || context->unsettled);
}

typedef enum verdict {
    VERDICT_RUN,   /* the caller runs the call, as it would without a recorder */
    VERDICT_DONE,  /* the results have been made */
    VERDICT_FLUSH, /* the tape must run first; then offer the call again */
    VERDICT_BREAK  /* likewise, and the script is to be told */
} verdict;

/* Offers a call whose key has been chosen. `owner` may defer it, and is NULL if nothing may. After a failure
 * the call has had no effect. */
moth_status recorder_offer(moth_context *context, compiled *owner, const moth_op *op, const choice *chosen,
                           const moth_value *args, moth_value *results, verdict *outcome);

/* The owner of the ops of all graphs. */
compiled *recorder_graphs(moth_context *context);

/* Notes that the script needs a tensor's elements, so that they are stored. */
void recorder_want(moth_context *context, const moth_tensor *x);

/* As recorder_want, but a tensor that has only a recipe is computed now. */
moth_status recorder_keep(moth_context *context, const moth_tensor *x);

/* Runs the tape, and gives `x` its elements unless it is NULL. No finalizer runs meanwhile. */
moth_status recorder_settle(moth_context *context, const moth_tensor *x);

/* Runs the tape. A want of memory runs the collector. `returned` is a function that has returned, or NULL. */
moth_status recorder_flush(moth_context *context, const compiled *returned);

/* recorder_flush in pieces: while the tape has ops, each call runs one more kernel. */
bool recorder_has_ops(const moth_context *context);
moth_status recorder_run_kernel(moth_context *context);

/* Drops what is left of the tape. */
void recorder_drop(moth_context *context);

/* The step of a loop is recorded once, after recorder_start_step, and only if no offer of its calls asks for
 * a flush. recorder_repeat then runs it, as often as it is called. All its tensors stay where they are, so
 * the caller changes their elements in between. recorder_drop follows in any case. */
void recorder_start_step(moth_context *context);
moth_status recorder_repeat(moth_context *context);

/* Notes that host memory has been borrowed. A function that does that may also release it before it returns,
 * so its ops on host memory are never deferred. */
void recorder_note_borrowing(moth_context *context);

/* Notes that a backward pass starts, which releases its graph. What it reads of autograd's saved tensors is
 * not needed after that. */
void recorder_note_backward(moth_context *context);

/* Lets the next break pass, as it has been reported. */
void recorder_excuse_break(moth_context *context);

/* Whether a tensor's elements are in its memory now. */
bool recorder_is_done_with(moth_context *context, const moth_tensor *x);

#endif

/* A context: the dispatcher's state for one Lua state or one C caller. Nothing is thread-local, so a Lua
 * state may move between threads, and two states on one thread do not see each other's modes. */
#ifndef MOTH_CONTEXT_H
#define MOTH_CONTEXT_H

#include "backend.h"
#include "base/pool.h"
#include "blocks.h"
#include "op.h"
#include "shortcut.h"

struct choice;

/* How native code reaches the scripts of a context that belongs to a Lua state. None of these raises. */
typedef struct script_host {
    /* Updates the mode stacks, and Lua's view of what native libraries have registered. */
    moth_status (*prepare)(struct script_host *self);
    moth_status (*run)(struct script_host *self, const moth_op *op, const struct choice *chosen,
                       const moth_value *args, moth_value *results);
    /* Runs a full garbage collection. Gives false if that is not allowed. */
    bool (*collect)(struct script_host *self);
    /* Writes the script's line as "file:line: ", and gives snprintf's count; 0 if it is not known. It runs no
     * Lua. */
    int (*locate)(struct script_host *self, char *text, size_t size);
} script_host;

struct moth_context {
    pool *pool;
    blocks blocks;
    key **backend_keys; /* by the backend's index, made on first need */
    int backend_key_capacity;
    key *autograd;
    handler_kinds composites;
    handler_kinds
        observed; /* HANDLER_SCRIPT if autograd may observe an op, HANDLER_FALLTHROUGH if it decomposes it */
    op_list ops;  /* the ops that its scripts have defined */
    struct recorder *recorder; /* NULL until a graph or a compiled function runs */
    int64_t unsettled;         /* the ops that it has deferred and not run, and its recipes */
    void (*release_recorder)(struct recorder *recorder);
    struct sliced_run *sliced; /* NULL but between moth_graph_begin and the end of that run */
    void (*cancel_sliced)(moth_context *context);
    int threads;
    bool deterministic;
    bool is_in_slice; /* moth_graph_advance is running */
    moth_generator generator;
    script_host *locator; /* the host, also while it cannot be entered */
    script_host *host;    /* NULL without a Lua state, and while it is not safe to enter it */
    int native_depth;     /* how many handlers, kernels and shape rules of libraries are running */
    unsigned failures;    /* a count, which tells whether `error` was replaced */
    bool out_of_memory;   /* was the cause of the last failure */
    char error[1024];
    shortcuts shortcuts;
};

/* Sets the error message. Cold, so that the compiler moves each failing path out of the way. */
__attribute__((cold)) void context_report(moth_context *self, const char *format, ...) MOTH_PRINTF(2, 3);

/* A macro, so that compilers and analysers see that it never gives MOTH_OK. */
#define context_fail(...)                                                                                    \
    __extension__({                                                                                          \
        context_report(__VA_ARGS__);                                                                         \
        MOTH_ERROR;                                                                                          \
    })

__attribute__((cold)) void context_report_no_memory(moth_context *self);

static inline moth_status context_no_memory(moth_context *self) {
    context_report_no_memory(self);
    return MOTH_NO_MEMORY;
}

/* Adds to the message of the last failure, as far as there is room. */
void context_explain(moth_context *self, const char *format, ...) MOTH_PRINTF(2, 3);

/* Returns `status`, a library's, and supplies a message if it failed without one. `failures` is the count
 * from before it ran. */
moth_status context_check_failure(moth_context *self, moth_status status, unsigned failures,
                                  const char *caller);

/* The one retry after out-of-memory: `do status = work(); while (context_should_retry(self, status,
 * &retried));`. Unreachable Lua tensors may hold the memory, so the first MOTH_NO_MEMORY runs a full
 * collection, and gives true. Work that has failed must have had no effect. */
static inline bool context_should_retry(moth_context *self, moth_status status, bool *retried) {
    if (status != MOTH_NO_MEMORY || *retried || !self->host)
        return false;
    *retried = true;
    bool collected = self->host->collect(self->host);
    pool_share_spares(self->pool);
    return collected;
}

/* Brings the blocks up to date, before native code dispatches or enters a frame. */
static inline moth_status context_prepare(moth_context *self) {
    if (self->host)
        return self->host->prepare(self->host);
    return !self->blocks.stale || blocks_refresh(&self->blocks) ? MOTH_OK : context_no_memory(self);
}

key *context_add_backend_key(moth_context *self, const moth_backend *backend);

/* NULL if memory ran out. */
__attribute__((always_inline)) static inline key *context_backend_key(moth_context *self,
                                                                      const moth_backend *backend) {
    if (backend->index < self->backend_key_capacity && self->backend_keys[backend->index])
        return self->backend_keys[backend->index];
    return context_add_backend_key(self, backend);
}

#endif

/* Implementations: the kernels, handlers, fallbacks and composites that native code registers, in a list for
 * each op name. A closure is one with data to release. See Note [Readers without a lock] in registry.h. */
#ifndef MOTH_IMPLEMENTATION_H
#define MOTH_IMPLEMENTATION_H

#include "key.h"
#include "op.h"
#include "registry.h"
#include "signature.h"

typedef struct implementation {
    _Atomic(struct implementation *) older;
    const void *owner;    /* a backend, a mode or a wrapper; NULL for a composite */
    moth_kernel function; /* NULL for a fallthrough */
    const void *data;
    bool builtin, is_handler;
    atomic_int users; /* of a closure: its registration, and the calls that are in it */
    void (*release)(void *data);
    const char *source;
    symbol *symbol;
    struct implementation *removed_before;
    deferred leaving;
    signature signature; /* its text is NULL unless it is typed */
} implementation;

static inline const void *implementation_owner(const key *of) {
    return of->backend ? (const void *)of->backend : of;
}

/* The newest implementation that `owner` has for a name, or NULL. */
static inline const implementation *implementation_find(const symbol *name, const void *owner) {
    const implementation *each = atomic_load_explicit(&name->newest, memory_order_acquire);
    while (each && each->owner != owner)
        each = atomic_load_explicit(&each->older, memory_order_acquire);
    return each;
}

/* A backend's newest kernel or handler for an op, or else for the op's out-of-place form. */
__attribute__((always_inline)) static inline const implementation *
implementation_find_served(const moth_backend *backend, const moth_op *op) {
    const implementation *found = implementation_find(op->symbol, backend);
    return found || !op->functional ? found : implementation_find(op->functional->symbol, backend);
}

/* As implementation_find_served, but skips handlers. */
const implementation *kernel_find(const moth_backend *backend, const moth_op *op);

/* Keeps a closure's data alive until implementation_leave. If it was removed, gives false: search again. */
bool implementation_enter(const implementation *self);
void implementation_leave(const implementation *self);

/* Fails if a typed implementation that has the name of a new op does not suit it. */
moth_status implementations_check(moth_context *context, const moth_op *op);

/* At shutdown, frees a name's implementations, the removed ones too. */
void implementations_free(symbol *name);

#endif

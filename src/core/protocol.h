/* The handler protocol: what the dispatcher enforces on a handler, kernel or composite that is not built in.
 * handler.c applies it to native code, and src/lua/results.c to Lua.
 *
 * - Each result has the type that the schema gives it.
 * - A result that the schema marks as written is the caller's own argument, whatever the handler returned.
 * - Any other result is a tensor object distinct from the arguments. The binding makes that alias itself, as
 *   a Lua tensor's fields and history are in Lua (lua/internal/results.lua).
 * - The version of each written argument grows, even if the handler wrote through a pointer. */
#ifndef MOTH_PROTOCOL_H
#define MOTH_PROTOCOL_H

#include "arguments.h"
#include "dispatch.h"
#include "implementation.h"

/* The key whose handler or kernel was chosen; NULL if a composite was. */
static inline const key *choice_owner(const choice *chosen) {
    bool native_composite = chosen->route == ROUTE_LIBRARY && chosen->handler && !chosen->handler->owner;
    return native_composite || chosen->route == ROUTE_COMPOSITE ? NULL : chosen->key;
}

/* The frame in which the chosen code runs. */
static inline frame choice_frame(const choice *chosen, const moth_op *op) {
    return (frame){choice_owner(chosen) ? FRAME_HANDLER : FRAME_DECOMPOSE, .key = chosen->key,
                   .at = chosen->at, .op = op, .opened = chosen->opened};
}

/* Fails with "op: the handler of 'key' returned <got> as result N, but the schema is ...". Without a key,
 * `maker` names the code. `index` counts from 0, and is -1 for the results as a whole. */
moth_status protocol_reject(moth_context *context, const moth_op *op, const key *owner, const char *maker,
                            int index, const char *got);

static inline moth_status protocol_reject_forward(moth_context *context, const moth_op *op,
                                                  const key *wrapper) {
    return context_fail(
        context, "%s: the wrapper '%s' forwarded the call with its own tensor still in it; unwrap it first",
        op->name, wrapper->name);
}

/* Whether code must account for the writes of an in-place op. A mode, or a composite (no key), need not. */
static inline bool protocol_counts_writes(const key *owner) {
    return owner && owner->kind != KEY_MODE;
}

/* Whether a call writes the arguments that its schema marks. batch_norm does so only in training. */
bool protocol_writes(const moth_op *op, const moth_value *args);

/* Before a handler: marks the storage of each written argument as awaiting a write. */
void protocol_expect_writes(const moth_op *op, const moth_value *args);

/* After a handler: bumps the version of a written argument, unless an op has already. Accepts NULL. */
static inline void protocol_finish_write(const moth_tensor *written) {
    if (written && tensor_of(written)->storage->awaits_write)
        storage_count_write(tensor_of(written)->storage);
}

#endif

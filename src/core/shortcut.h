/* Shortcuts: a cache of what binding, dispatch and the shape rule decide for a pointwise op on plain tensors
 * of one shape, as most small ops are. An entry is found by the op and the types of its arguments. */
#ifndef MOTH_SHORTCUT_H
#define MOTH_SHORTCUT_H

#include "base/build.h"
#include "op.h"

enum { SHORTCUT_ARGS = 3, SHORTCUT_BITS = IS_FOR_SPEED ? 8 : 1 };

typedef struct shortcut {
    uint64_t types;     /* the op's id, and four bits for each argument; 0 if the entry is empty */
    moth_kernel kernel; /* NULL if such a call needs its shape rule, or has a handler */
    const void *data;
    moth_dtype dtype, result_dtype;
    moth_value bound[SHORTCUT_ARGS]; /* the arguments of one such call, for their kinds and the defaults */
} shortcut;

typedef struct shortcuts {
    unsigned version; /* the registry_version that they hold for */
    shortcut by_hash[1 << SHORTCUT_BITS];
} shortcuts;

/* Runs a call and gives its result, or else gives NULL and has no effect. Of the SHORTCUT_ARGS values, those
 * that were not given are MOTH_KIND_NONE. The context's blocks must be up to date. */
moth_tensor *shortcut_call(moth_context *context, const moth_op *op, const moth_value *given);

/* Must follow a change to the kernels that scripts have registered. */
void shortcuts_clear(shortcuts *self);

#endif

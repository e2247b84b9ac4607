/* Calls of ops from native code: boxed (an array of moth_value) and typed (a C signature). Both dispatch as a
 * call from Lua does. */
#ifndef MOTH_INVOKE_H
#define MOTH_INVOKE_H

#include "dispatch.h"

/* Selects a key and runs its handler or kernel on bound `args`. The caller releases the results. */
moth_status invoke(moth_context *context, const moth_op *op, const moth_value *args, moth_value *results);

/* Runs the op's composite, for the key and at the place of `at`. If that is NULL, it enters no frame. */
moth_status invoke_composite(moth_context *context, const moth_op *op, const choice *at,
                             const moth_value *args, moth_value *results);

#endif

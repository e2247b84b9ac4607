/* Calls of ops from native code, boxed and typed. They choose keys as a script's calls do. */
#ifndef MOTH_INVOKE_H
#define MOTH_INVOKE_H

#include "dispatch.h"

/* Chooses a key and runs its answer. `args` have been bound, and the caller releases the results. */
moth_status invoke(moth_context *context, const moth_op *op, const moth_value *args, moth_value *results);

/* Runs the op's composite, for the key and at the place of `at`. If that is NULL, it enters no frame. */
moth_status invoke_composite(moth_context *context, const moth_op *op, const choice *at,
                             const moth_value *args, moth_value *results);

#endif

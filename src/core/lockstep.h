/* What a deterministic context may run. */
#ifndef MOTH_CORE_LOCKSTEP_H
#define MOTH_CORE_LOCKSTEP_H

#include "backend.h"
#include "op.h"

/* Fails unless a kernel of this backend gives the same bits everywhere. `is_builtin`: it is Moth's own. */
moth_status lockstep_check(moth_context *context, const moth_op *op, const moth_backend *backend,
                           bool is_builtin);

#endif

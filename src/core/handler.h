/* Runs a native library's handlers, composites, shape rules and kernels, under the protocol of protocol.h.
 * Unlike a built-in kernel, such code may call ops. */
#ifndef MOTH_HANDLER_H
#define MOTH_HANDLER_H

#include "dispatch.h"

/* Runs a choice of ROUTE_LIBRARY in its frame, unless it has no key, and checks the results against the
 * schema. `args` have been bound, and may be changed. */
moth_status handler_run(moth_context *context, const moth_op *op, const choice *chosen, moth_value *args,
                        moth_value *results);

/* Runs a library's or a portable kernel, after the call's shape rule. */
moth_status handler_run_kernel(moth_call *call);

#endif

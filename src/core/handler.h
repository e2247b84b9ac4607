/* Running the code of native libraries, which may call ops: handlers, composites, shape rules and kernels. */
#ifndef MOTH_HANDLER_H
#define MOTH_HANDLER_H

#include "dispatch.h"

/* Runs a choice of ROUTE_LIBRARY in its frame, unless it has no key, and checks the results against the
 * schema. `args` have been bound, and may be changed. */
moth_status handler_run(moth_context *context, const moth_op *op, const choice *chosen, moth_value *args,
                        moth_value *results);

/* Runs the kernel of a call whose shape rule has run, where it may not be a built-in one. */
moth_status handler_run_kernel(moth_call *call);

#endif

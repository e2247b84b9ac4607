/* Runs an op on a backend: its shape rule (meta function), which checks the arguments and allocates the
 * results, and then its kernel. A portable kernel is made of other ops, and serves any backend. */
#ifndef MOTH_CALL_H
#define MOTH_CALL_H

#include "arguments.h"
#include "base/build.h"
#include "implementation.h"
#include "tensor.h"

/* The private state of a moth_call. */
typedef struct running_call {
    moth_call public;
    moth_value *args;
    const moth_backend *backend; /* of a kernel */
    const moth_device *device;
    struct temporary *temporaries;
    const struct choice *chosen; /* NULL unless it came by ROUTE_LIBRARY */
    uint64_t claimed;            /* how far it has advanced the random stream */
    bool skipped_check;          /* the elements need a check that the shape rule has not made */
} running_call;

static inline running_call *running(const moth_call *call) {
    return (running_call *)call;
}

/* Field by field, as GCC would clear the whole by a call. */
static inline void call_start(running_call *call, moth_context *context, const moth_op *op,
                              const moth_backend *backend, const moth_device *device, moth_value *args,
                              moth_value *results) {
    call->public = (moth_call){context, op, args, op->schema->arg_count, results};
    call->args = args;
    call->backend = backend;
    call->device = device;
    call->temporaries = NULL;
    call->chosen = NULL;
    call->claimed = 0;
    call->skipped_check = false;
}

static inline bool call_has_kernel(const moth_backend *backend, const moth_op *op) {
    return kernel_find(backend, op) ||
           (!backend->layout && (backend->options.shapes_only ? op->rule : op->portable));
}

/* Whether a built-in GPU backend that has no kernel for an op may borrow the CPU's, by run_through_host. */
static inline bool call_may_use_host(const moth_backend *backend, const moth_op *op) {
    return HAS_CUDA && op->builtin && backend->builtin && backend->device.driver &&
           kernel_find(device_default()->backend, op);
}

/* The kernel of such a call. It is in src/ops, with the portable kernels. */
moth_status run_through_host(moth_call *call);

/* Runs the kernel, after the shape rule if there is one. */
moth_status call_run_kernel(moth_call *call);

/* Frees the call's scratch memory and temporary tensors. */
void call_end(moth_call *call);

/* Runs a built-in op. `args` have been bound, and may be changed. The results go to `device`, and the caller
 * releases them. */
moth_status call_native(moth_context *context, const moth_op *op, const moth_backend *backend,
                        const moth_device *device, moth_value *args, moth_value *results);

/* The rest is for shape rules and portable kernels. */

/* Makes result 0 a view of `base`. */
moth_status call_output_view(moth_call *call, const moth_tensor *base, const layout *where);

/* Fails unless a tensor can have this shape. */
moth_status call_check_shape(const moth_call *call, int ndim, const int64_t *shape, int64_t *numel);

/* Makes a 1-d tensor that lasts until the call ends. */
moth_status call_temporary(moth_call *call, const moth_device *device, moth_dtype dtype, int64_t count,
                           moth_tensor **made);

/* Makes a contiguous tensor with the shape of `like`, which lasts until the call ends. */
moth_status call_temporary_like(moth_call *call, const moth_device *device, moth_dtype dtype,
                                const moth_tensor *like, moth_tensor **made);

/* Makes a view that lasts until the call ends. */
moth_status call_temporary_view(moth_call *call, const moth_tensor *base, const layout *where,
                                moth_tensor **view);

/* Runs another op on the same backend, given all its arguments. Its results last until the call ends. */
moth_status call_inner(moth_call *call, const moth_op *op, moth_value *args, moth_tensor **results);

/* Copies an argument that is the caller's non-empty list of tensors, so that its items may be replaced. */
moth_status call_own_list(moth_call *call, moth_value *arg);

/* Replaces an argument, for the kernel. */
void call_replace(moth_call *call, int index, moth_value value);

#endif

/* What the shape rules of the ops of neural networks share. */
#ifndef MOTH_NETWORKS_H
#define MOTH_NETWORKS_H

#include "rules.h"

static inline const char *argument_name(const moth_call *call, int index) {
    return call->op->schema->args[index].name;
}

/* The 16-bit floats are computed in float32. */
static inline moth_dtype dtype_widened(moth_dtype dtype) {
    return dtype_size(dtype) == 2 ? MOTH_FLOAT32 : dtype;
}

/* Passes if the argument is none. */
static inline moth_status check_argument_shape(const moth_call *call, int index, int ndim,
                                               const int64_t *shape) {
    const moth_value *given = &call->args[index];
    if (given->kind == MOTH_KIND_TENSOR && !tensor_has_shape(given->tensor, ndim, shape))
        return moth_fail(call, "'%s' must be of shape %s, got %s", argument_name(call, index),
                         shape_show(ndim, shape).text, SHAPE_OF(given->tensor));
    return MOTH_OK;
}

/* An optional weight, bias or statistic for `x`. Beside a 16-bit float it may also be float32. */
static inline moth_status check_parameter(const moth_call *call, int index, const moth_tensor *x, int ndim,
                                          const int64_t *shape) {
    const moth_value *given = &call->args[index];
    if (given->kind == MOTH_KIND_TENSOR && given->tensor->dtype != dtype_widened(x->dtype))
        MOTH_TRY(check_same_dtype(call, x, given->tensor));
    return check_argument_shape(call, index, ndim, shape);
}

/* The first argument of a backward op, which is like the result of the forward op. */
static inline moth_status check_gradient(const moth_call *call, const moth_tensor *other, int ndim,
                                         const int64_t *shape) {
    MOTH_TRY(check_float(call, call->args[0].tensor->dtype));
    MOTH_TRY(check_same_dtype(call, call->args[0].tensor, other));
    return check_argument_shape(call, 0, ndim, shape);
}

/* Checks the arguments of a forward op, which start at `first`, and gives the shape of its result. */
typedef moth_status (*shaping)(moth_call *call, int first, layout *out);

static inline moth_status output_forward(moth_call *call, shaping shape_of) {
    layout out = {0};
    MOTH_TRY(shape_of(call, 0, &out));
    return output_in_shape(call, &out);
}

/* For a backward op that takes the gradient, and then the arguments of its forward op. It gives the gradients
 * of the first of those. */
static inline moth_status output_backward(moth_call *call, shaping shape_of) {
    layout out = {0};
    MOTH_TRY(shape_of(call, 1, &out));
    MOTH_TRY(check_gradient(call, call->args[1].tensor, out.ndim, out.shape));
    for (int i = 0; i < call->op->schema->result_count; i++) {
        const moth_tensor *input = call->args[i + 1].tensor;
        MOTH_TRY(moth_call_output(call, i, input->dtype, input->ndim, input->shape));
    }
    return MOTH_OK;
}

#endif

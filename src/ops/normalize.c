/* Softmax, layer norm, RMS norm and batch norm. */
#include "networks.h"

/* The kernel gets x in the dtype of the result. */
static moth_status softmax(moth_call *call) {
    moth_tensor *x = call->args[0].tensor;
    int dim;
    MOTH_TRY(check_float(call, dtype_or(&call->args[2], x->dtype)));
    MOTH_TRY(resolve_dim(call, call->args[1].integer, x->ndim, &dim));
    if (dtype_or(&call->args[2], x->dtype) != x->dtype) {
        const moth_op *to;
        MOTH_TRY(moth_op_find(call->context, "to", &to));
        MOTH_TRY(call_inner(call, to, (moth_value[]){call->args[0], call->args[2], {MOTH_KIND_BOOL}}, &x));
        call_replace(call, 0, value_of_tensor(x));
    }
    return output_like(call, x);
}

static moth_status softmax_backward(moth_call *call) {
    const moth_tensor *out = call->args[1].tensor;
    int dim;
    MOTH_TRY(check_gradient(call, out, out->ndim, out->shape));
    MOTH_TRY(resolve_dim(call, call->args[2].integer, out->ndim, &dim));
    return output_like(call, out);
}

/* The gradients of x and of so many parameters, which are float32 if x is a 16-bit float. */
static moth_status output_gradients(moth_call *call, const moth_tensor *x, int parameters, int ndim,
                                    const int64_t *shape) {
    MOTH_TRY(check_gradient(call, x, x->ndim, x->shape));
    MOTH_TRY(output_like(call, x));
    for (int i = 1; i <= parameters; i++)
        MOTH_TRY(moth_call_output(call, i, dtype_widened(x->dtype), ndim, shape));
    return MOTH_OK;
}

/* x is argument `first`, before normalized_shape and weight. */
static moth_status check_layer(const moth_call *call, int first) {
    const moth_tensor *x = call->args[first].tensor;
    const moth_value *sizes = &call->args[first + 1];
    MOTH_TRY(check_float(call, x->dtype));
    if (sizes->count < 1 || sizes->count > x->ndim)
        return moth_fail(call, "normalized_shape must be the last sizes of the input, %s, got a list of %d",
                         SHAPE_OF(x), sizes->count);
    for (int d = 0; d < sizes->count; d++) {
        if (sizes->integers[d] != x->shape[x->ndim - sizes->count + d])
            return moth_fail(call, "normalized_shape must be the last sizes of the input, %s, got %s",
                             SHAPE_OF(x), shape_show(sizes->count, sizes->integers).text);
    }
    return check_argument_shape(call, first + 2, sizes->count, sizes->integers);
}

static moth_status layer_norm(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    MOTH_TRY(check_layer(call, 0));
    for (int i = 2; i <= 3; i++)
        MOTH_TRY(check_parameter(call, i, x, call->args[1].count, call->args[1].integers));
    return output_like(call, x);
}

static moth_status layer_norm_backward(moth_call *call) {
    const moth_value *sizes = &call->args[2];
    MOTH_TRY(check_layer(call, 1));
    MOTH_TRY(check_parameter(call, 3, call->args[1].tensor, sizes->count, sizes->integers));
    return output_gradients(call, call->args[1].tensor, 2, sizes->count, sizes->integers);
}

/* The weight may be of any dtype. */
static moth_status rms_norm(moth_call *call) {
    MOTH_TRY(check_layer(call, 0));
    return output_like(call, call->args[0].tensor);
}

static moth_status rms_norm_backward(moth_call *call) {
    MOTH_TRY(check_layer(call, 1));
    return output_gradients(call, call->args[1].tensor, 1, call->args[2].count, call->args[2].integers);
}

/* x is argument `first`, and each one after it, up to the fifth, has an element for each channel. */
static moth_status check_batch(const moth_call *call, int first) {
    const moth_value *args = call->args + first;
    const moth_tensor *x = args[0].tensor;
    bool training = call->args[5].boolean;
    MOTH_TRY(check_float(call, x->dtype));
    if (x->ndim < 2)
        return moth_fail(call, "needs an input of {batch, channels, ...}, got %s", SHAPE_OF(x));
    for (int i = first + 1; i < 5; i++)
        MOTH_TRY(check_parameter(call, i, x, 1, &x->shape[1]));
    if (args[1].kind != args[2].kind || (!training && args[1].kind == MOTH_KIND_NONE))
        return moth_fail(call, "needs both running_mean and running_var or, when training, neither");
    if (training && x->numel > 0 && x->numel == x->shape[1])
        return moth_fail(call, "training needs more than one value for each channel, got %s", SHAPE_OF(x));
    return MOTH_OK;
}

/* Unless training, the kernel gets copies of the statistics, so that the caller's do not count as written. */
static moth_status batch_norm(moth_call *call) {
    MOTH_TRY(check_batch(call, 0));
    for (int i = 1; i <= 2 && !call->args[5].boolean; i++) {
        moth_tensor *copy;
        MOTH_TRY(call_inner(call, op_clone, (moth_value[]){call->args[i]}, &copy));
        call_replace(call, i, value_of_tensor(copy));
    }
    return output_like(call, call->args[0].tensor);
}

static moth_status batch_norm_backward(moth_call *call) {
    MOTH_TRY(check_batch(call, 1));
    return output_gradients(call, call->args[1].tensor, 2, 1, &call->args[1].tensor->shape[1]);
}

const op_row normalize_ops[] = {
    OP("softmax(Tensor x, dim dim, *, dtype? dtype=None) -> Tensor", TAG_ALONG_DIM | CAST_FLOAT32 | SAME_BITS,
       softmax),
    OP("log_softmax(Tensor x, dim dim, *, dtype? dtype=None) -> Tensor",
       TAG_ALONG_DIM | CAST_FLOAT32 | SAME_BITS, softmax),
    OP("softmax_backward(Tensor grad, Tensor out, dim dim) -> Tensor",
       TAG_ALONG_DIM | CAST_WIDEST | SAME_BITS, softmax_backward),
    OP("log_softmax_backward(Tensor grad, Tensor out, dim dim) -> Tensor",
       TAG_ALONG_DIM | CAST_WIDEST | SAME_BITS, softmax_backward),
    OP("layer_norm(Tensor x, int[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float eps=1e-5) "
       "-> Tensor",
       CAST_FLOAT32 | SAME_BITS, layer_norm),
    OP("layer_norm_backward(Tensor grad, Tensor x, int[] normalized_shape, Tensor? weight=None, "
       "float eps=1e-5) -> (Tensor, Tensor, Tensor)",
       CAST_WIDEST | SAME_BITS, layer_norm_backward),
    OP("rms_norm(Tensor x, int[] normalized_shape, Tensor? weight=None, float? eps=None) -> Tensor",
       CAST_FLOAT32 | SAME_BITS, rms_norm),
    OP("rms_norm_backward(Tensor grad, Tensor x, int[] normalized_shape, Tensor? weight=None, "
       "float? eps=None) -> (Tensor, Tensor)",
       CAST_WIDEST | SAME_BITS, rms_norm_backward),
    OP("batch_norm(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight=None, "
       "Tensor? bias=None, bool training=False, float momentum=0.1, float eps=1e-5) -> Tensor",
       WRITES_IF_TRAINING | SAME_BITS, batch_norm),
    OP("batch_norm_backward(Tensor grad, Tensor x, Tensor? running_mean, Tensor? running_var, "
       "Tensor? weight=None, bool training=False, float eps=1e-5) -> (Tensor, Tensor, Tensor)",
       CAST_WIDEST | SAME_BITS, batch_norm_backward),
    {0},
};

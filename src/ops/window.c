/* Convolution and pooling. Their images are {batch, channels, height, width}, or the same without a batch. */
#include "networks.h"

/* Options up to this size keep the arithmetic of positions within 64 bits. */
#define MAX_OPTION INT32_MAX

/* Each field has a number for the height and one for the width. */
typedef struct window {
    const int64_t *kernel, *stride, *padding, *dilation;
    bool ceil_mode;
} window;

static moth_status read_pair(const moth_call *call, int index, int least, const int64_t **pair) {
    const moth_value *given = &call->args[index];
    *pair = given->integers;
    if (given->count != 2)
        return moth_fail(call, "%s needs one number or two, got an empty list", argument_name(call, index));
    for (int d = 0; d < 2; d++) {
        if (given->integers[d] < least || given->integers[d] > MAX_OPTION)
            return moth_fail(call, "%s must be from %d to %d, got %" PRId64, argument_name(call, index),
                             least, MAX_OPTION, given->integers[d]);
    }
    return MOTH_OK;
}

/* The shape of an input, from the tensor or from a list of its sizes. */
static moth_status read_images(const moth_call *call, int index, layout *images) {
    const moth_value *given = &call->args[index];
    bool is_tensor = given->kind == MOTH_KIND_TENSOR;
    const int64_t *shape = is_tensor ? given->tensor->shape : given->integers;
    int ndim = is_tensor ? given->tensor->ndim : given->count;
    int64_t numel;
    if (is_tensor && given->tensor->dtype == MOTH_BOOL)
        return moth_fail(call, "is not defined for bool; convert with :to()");
    if (ndim != 3 && ndim != 4)
        return moth_fail(call,
                         "needs an input of {batch, channels, height, width}, or of the last three, got %s",
                         ndim > MOTH_MAX_DIMS ? "a longer list" : shape_show(ndim, shape).text);
    const char *error = shape_check(ndim, shape, &numel);
    if (!error && (shape[ndim - 2] == 0 || shape[ndim - 1] == 0))
        error = "an image cannot be empty";
    if (error)
        return moth_fail(call, "bad input of %s: %s", shape_show(ndim, shape).text, error);
    *images = layout_contiguous(ndim, shape);
    return MOTH_OK;
}

/* Replaces the height and the width by the numbers of windows. With ceil_mode the last window may run over
 * the end, if it starts before the padding there. */
static moth_status slide(const moth_call *call, const window *by, layout *images) {
    int64_t *sizes = images->shape + images->ndim - 2;
    for (int d = 0; d < 2; d++) {
        int64_t padded = sizes[d] + 2 * by->padding[d], span = by->dilation[d] * (by->kernel[d] - 1) + 1;
        int64_t room = padded - span + (by->ceil_mode ? by->stride[d] - 1 : 0);
        if (room < 0)
            return moth_fail(call,
                             "the kernel spans %" PRId64 ", but the input's %s is %" PRId64 " with padding",
                             span, d ? "width" : "height", padded);
        int64_t steps = room / by->stride[d];
        sizes[d] = steps + !(by->ceil_mode && steps * by->stride[d] >= sizes[d] + by->padding[d]);
    }
    return MOTH_OK;
}

/* ---- Convolution. All three ops have stride, padding, dilation and groups in the same places. ---- */

static moth_status check_groups(const moth_call *call, const char *side, int64_t channels) {
    int64_t groups = call->args[6].integer;
    if (groups < 1 || channels % groups)
        return moth_fail(call, "cannot split %" PRId64 " %s channels into %" PRId64 " groups", channels, side,
                         groups);
    return MOTH_OK;
}

/* Turns the shape of the input into that of the result. */
static moth_status convolve(const moth_call *call, int ndim, const int64_t *weight, layout *images) {
    if (ndim != 4 || weight[2] < 1 || weight[3] < 1 || weight[2] > MAX_OPTION || weight[3] > MAX_OPTION)
        return moth_fail(call,
                         "needs a weight of {out_channels, in_channels / groups, height, width}, got %s",
                         shape_show(ndim, weight).text);
    int64_t *channels = &images->shape[images->ndim - 3], groups = call->args[6].integer;
    MOTH_TRY(check_groups(call, "input", *channels));
    MOTH_TRY(check_groups(call, "output", weight[0]));
    if (weight[1] != *channels / groups)
        return moth_fail(call, "the weight takes %" PRId64 " channels%s, but the input has %" PRId64,
                         weight[1], groups > 1 ? " in each group" : "", *channels / groups);
    window by = {weight + 2};
    MOTH_TRY(read_pair(call, 3, 1, &by.stride));
    MOTH_TRY(read_pair(call, 4, 0, &by.padding));
    MOTH_TRY(read_pair(call, 5, 1, &by.dilation));
    *channels = weight[0];
    return slide(call, &by, images);
}

static moth_status conv2d(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor, *weight = call->args[1].tensor;
    layout out = {0};
    MOTH_TRY(read_images(call, 0, &out));
    MOTH_TRY(check_same_dtype(call, x, weight));
    MOTH_TRY(convolve(call, weight->ndim, weight->shape, &out));
    if (call->args[2].kind == MOTH_KIND_TENSOR)
        MOTH_TRY(check_same_dtype(call, x, call->args[2].tensor));
    MOTH_TRY(check_argument_shape(call, 2, 1, weight->shape));
    return output_in_shape(call, &out);
}

static moth_status conv2d_backward_input(moth_call *call) {
    const moth_tensor *weight = call->args[1].tensor;
    layout out = {0};
    MOTH_TRY(read_images(call, 2, &out));
    MOTH_TRY(convolve(call, weight->ndim, weight->shape, &out));
    MOTH_TRY(check_gradient(call, weight, out.ndim, out.shape));
    return moth_call_output(call, 0, weight->dtype, out.ndim, call->args[2].integers);
}

static moth_status conv2d_backward_weight(moth_call *call) {
    const moth_tensor *grad = call->args[0].tensor, *x = call->args[1].tensor;
    const int64_t *kernel;
    layout out = {0};
    MOTH_TRY(read_images(call, 1, &out));
    MOTH_TRY(read_pair(call, 2, 1, &kernel));
    MOTH_TRY(check_groups(call, "input", x->shape[x->ndim - 3]));
    if (grad->ndim != x->ndim)
        return moth_fail(call, "a gradient of %s does not fit an input of %s", SHAPE_OF(grad), SHAPE_OF(x));
    int64_t weight[] = {grad->shape[x->ndim - 3], x->shape[x->ndim - 3] / call->args[6].integer, kernel[0],
                        kernel[1]};
    MOTH_TRY(convolve(call, 4, weight, &out));
    MOTH_TRY(check_gradient(call, x, out.ndim, out.shape));
    return moth_call_output(call, 0, x->dtype, 4, weight);
}

/* ---- Pooling. A backward op has the gradient, then the input or its shape, then the same options. ---- */

/* Gives the shape of the result of pooling argument `input`, and fills in the stride for the kernel. */
static moth_status pool_windows(moth_call *call, int input, window by, layout *out) {
    MOTH_TRY(read_images(call, input, out));
    MOTH_TRY(read_pair(call, input + 1, 1, &by.kernel));
    if (call->args[input + 2].kind == MOTH_KIND_NONE || call->args[input + 2].count == 0)
        call_replace(call, input + 2, call->args[input + 1]);
    MOTH_TRY(read_pair(call, input + 2, 1, &by.stride));
    MOTH_TRY(read_pair(call, input + 3, 0, &by.padding));
    for (int d = 0; d < 2; d++) {
        if (by.padding[d] > by.kernel[d] / 2)
            return moth_fail(call, "padding can be at most half of kernel_size, got %" PRId64 " and %" PRId64,
                             by.padding[d], by.kernel[d]);
    }
    return slide(call, &by, out);
}

static moth_status pool_max(moth_call *call, int input, layout *out) {
    window by = {.ceil_mode = call->args[input + 5].boolean};
    MOTH_TRY(read_pair(call, input + 4, 1, &by.dilation));
    return pool_windows(call, input, by, out);
}

static moth_status pool_average(moth_call *call, int input, layout *out) {
    static const int64_t dense[] = {1, 1};
    const moth_value *divisor = &call->args[input + 6];
    if (divisor->kind == MOTH_KIND_INT && divisor->integer == 0)
        return moth_fail(call, "divisor_override cannot be 0");
    return pool_windows(call, input, (window){.dilation = dense, .ceil_mode = call->args[input + 4].boolean},
                        out);
}

static moth_status pool_adaptive(const moth_call *call, int input, const int64_t *counts, layout *out) {
    MOTH_TRY(read_images(call, input, out));
    for (int d = 0; d < 2; d++) {
        int64_t *size = &out->shape[out->ndim - 2 + d];
        if ((double)counts[d] * (double)*size > 0x1p62)
            return moth_fail(call, "pooling %" PRId64 " into %" PRId64 " is too large", *size, counts[d]);
        *size = counts[d];
    }
    return MOTH_OK;
}

static moth_status output_unpooled(moth_call *call, const layout *out) {
    const moth_tensor *grad = call->args[0].tensor;
    MOTH_TRY(check_gradient(call, grad, out->ndim, out->shape));
    return moth_call_output(call, 0, grad->dtype, out->ndim, call->args[1].integers);
}

static moth_status max_pool2d(moth_call *call) {
    return output_forward(call, pool_max);
}

static moth_status max_pool2d_backward(moth_call *call) {
    return output_backward(call, pool_max);
}

static moth_status avg_pool2d(moth_call *call) {
    return output_forward(call, pool_average);
}

static moth_status avg_pool2d_backward(moth_call *call) {
    layout out = {0};
    MOTH_TRY(pool_average(call, 1, &out));
    return output_unpooled(call, &out);
}

static moth_status adaptive_avg_pool2d(moth_call *call) {
    const int64_t *counts;
    layout out = {0};
    MOTH_TRY(check_float(call, call->args[0].tensor->dtype));
    MOTH_TRY(read_pair(call, 1, 0, &counts));
    MOTH_TRY(pool_adaptive(call, 0, counts, &out));
    return output_in_shape(call, &out);
}

static moth_status adaptive_avg_pool2d_backward(moth_call *call) {
    layout out = {0};
    const moth_tensor *grad = call->args[0].tensor;
    if (grad->ndim < 3)
        return moth_fail(call, "needs a gradient of 3 or 4 dimensions, got %s", SHAPE_OF(grad));
    MOTH_TRY(pool_adaptive(call, 1, grad->shape + grad->ndim - 2, &out));
    return output_unpooled(call, &out);
}

#define CONVOLUTION "int[2] stride=1, int[2] padding=0, int[2] dilation=1, int groups=1) -> Tensor"
#define POOLING "int[2] kernel_size, int[2]? stride=None, int[2] padding=0, "
#define MAX POOLING "int[2] dilation=1, bool ceil_mode=False) -> Tensor"
#define AVERAGE                                                                                              \
    POOLING "bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> Tensor"

const op_row window_ops[] = {
    OP("conv2d(Tensor x, Tensor weight, Tensor? bias=None, " CONVOLUTION, CAST_LOW | SAME_BITS, conv2d),
    OP("conv2d_backward_input(Tensor grad, Tensor weight, int[] input_shape, " CONVOLUTION,
       CAST_WIDEST | SAME_BITS, conv2d_backward_input),
    OP("conv2d_backward_weight(Tensor grad, Tensor x, int[2] kernel_size, " CONVOLUTION,
       CAST_WIDEST | SAME_BITS, conv2d_backward_weight),
    OP("max_pool2d(Tensor x, " MAX, SAME_BITS, max_pool2d),
    OP("max_pool2d_backward(Tensor grad, Tensor x, " MAX, CAST_WIDEST | SAME_BITS, max_pool2d_backward),
    OP("avg_pool2d(Tensor x, " AVERAGE, SAME_BITS, avg_pool2d),
    OP("avg_pool2d_backward(Tensor grad, int[] input_shape, " AVERAGE, CAST_WIDEST | SAME_BITS,
       avg_pool2d_backward),
    OP("adaptive_avg_pool2d(Tensor x, int[2] output_size) -> Tensor", SAME_BITS, adaptive_avg_pool2d),
    OP("adaptive_avg_pool2d_backward(Tensor grad, int[] input_shape) -> Tensor", CAST_WIDEST | SAME_BITS,
       adaptive_avg_pool2d_backward),
    {0},
};

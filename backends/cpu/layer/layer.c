/* Which calls are layers, and by which method each runs. The method depends on the weight's shape and the
 * size of one image alone, and with it the bits. */
#include "job.h"

#include <string.h>

enum {
    FEWEST_OUTPUTS = 12, /* in a group; fewer would leave most of a vector empty */
    FEWEST_PAIRS =
        768, /* of an input and an output; with fewer, moving the channels costs more than it gains */
    MOST_TAPS = 1024,
    MOST_DEPTH = 1 << 15
};

static bool is_float32(const moth_value *given) {
    return given->kind == MOTH_KIND_TENSOR && given->tensor->dtype == MOTH_FLOAT32 &&
           given->tensor->numel > 0;
}

/* Few rows are as fast as their weights can be read where they lie. Where both sides are large, the plain
 * kernel makes better use of the caches. */
static bool suits_product(const moth_value *args, bool is_linear) {
    enum {
        FEWEST_ROWS = 17,
        FEWEST_TERMS = 16,
        SMALL = 64 * 64,
        MANY_ROWS = 256,
        LARGE = 1 << 21,
        DEEP = 8192
    };
    const moth_tensor *x = args[0].tensor, *weight = args[1].tensor;
    if (weight->ndim != 2 || x->ndim < 2 || weight->numel <= SMALL)
        return false;
    int64_t k = weight->shape[is_linear], n = weight->shape[!is_linear], m = x->numel / k;
    const moth_tensor *bias = is_linear && args[2].kind == MOTH_KIND_TENSOR ? args[2].tensor : NULL;
    return m >= FEWEST_ROWS && n >= FEWEST_OUTPUTS && k >= FEWEST_TERMS && k <= DEEP &&
           (m <= MANY_ROWS || weight->numel <= LARGE) && x->strides[x->ndim - 1] == 1 &&
           (weight->strides[0] == 1 || weight->strides[1] == 1) &&
           (!bias || (bias->ndim == 1 && bias->numel == n));
}

static bool is_depthwise(const moth_value *args) {
    const int64_t *shape = args[1].tensor->shape;
    return shape[1] == 1 && shape[0] == args[6].integer;
}

/* No layer makes so few, so they never lie last. They are summed in one run. */
static bool has_few_channels(const moth_value *args) {
    const int64_t *shape = args[1].tensor->shape;
    return args[6].integer == 1 && shape[1] < FEWEST_OUTPUTS &&
           unfolding_depth(shape[1], shape[2] * shape[3]) == shape[1];
}

/* Whether the plain kernel of conv2d sums in the same order, so that either may run a call. */
static bool has_plain_order(const moth_value *args) {
    const int64_t *shape = args[1].tensor->shape;
    return is_depthwise(args) || has_few_channels(args) || shape[2] * shape[3] == 1;
}

static bool suits_convolution(const moth_value *args) {
    const moth_tensor *weight = args[1].tensor;
    int64_t groups = args[6].integer;
    if (weight->ndim != 4 || groups < 1 || weight->shape[2] * weight->shape[3] > MOST_TAPS ||
        weight->numel / weight->shape[0] > MOST_DEPTH)
        return false;
    int64_t outputs = weight->shape[0] / groups;
    return is_depthwise(args) ? groups >= FEWEST_OUTPUTS
                              : outputs >= FEWEST_OUTPUTS &&
                                    (has_plain_order(args) || outputs * weight->shape[1] >= FEWEST_PAIRS);
}

static head_kind head_of(const char *name, const moth_value *args) {
    bool is_linear = strcmp(name, "linear") == 0;
    if (is_linear || strcmp(name, "matmul") == 0)
        return is_float32(args) && is_float32(args + 1) && suits_product(args, is_linear) ? HEAD_PRODUCT
                                                                                          : HEAD_NONE;
    if (HAS_WINDOWS && strcmp(name, "conv2d") == 0)
        return is_float32(args) && is_float32(args + 1) && suits_convolution(args) ? HEAD_CONVOLUTION
                                                                                   : HEAD_NONE;
    const int64_t *size =
        HAS_WINDOWS && strcmp(name, "max_pool2d") == 0 && args[1].count == 2 ? args[1].integers : NULL;
    return size && is_float32(args) && (double)size[0] * (double)size[1] <= MOST_TAPS ? HEAD_POOLING
                                                                                      : HEAD_NONE;
}

/* ---- Describing ---- */

static bool suits_winograd(window_axis axis) {
    enum { SHORTEST = 6 };
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1 && axis.count >= SHORTEST;
}

static bool is_pointwise(window_axis axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.padding == 0;
}

static void use_method(layer_job *job, layer_method method) {
    job->method = method;
    job->taps = job->shape.down.kernel * job->shape.across.kernel;
    job->depth = job->shape.inputs * (method == METHOD_WINOGRAD ? WINOGRAD_POINTS : job->taps);
    job->panels = divide_up(job->shape.outputs, job->loops->columns);
}

/* Sets the job's shape and method. */
static head_kind describe(const layer *source, layer_job *job) {
    enum { WINOGRAD_INPUTS = 16 };
    const moth_value *args = source->ops->args;
    const moth_tensor *x = args->tensor, *out = source->out;
    head_kind head = head_of(source->ops->name, args);
    convolution_geometry *shape = &job->shape;
    job->loops = BEST_LEVEL(panel_loops);
    job->channels = x->shape[x->ndim - (head == HEAD_PRODUCT ? 1 : 3)];
    if (!HAS_WINDOWS || head == HEAD_PRODUCT) {
        int64_t rows = x->numel / job->channels;
        *shape = (convolution_geometry){
            1, 1, job->channels, out->numel / rows, {1, 1, 1, 1, 0, 1}, {rows, rows, 1, 1, 0, 1}};
        use_method(job, METHOD_ROWS);
    } else if (head == HEAD_POOLING) {
        moth_value options[] = {args[1], args[2].count ? args[2] : args[1], args[3], args[4]};
        pooling_geometry pooling = pooling_geometry_of(POOLING_MAX, options, x->ndim, x->shape, out->shape);
        *shape = (convolution_geometry){
            pooling.planes / job->channels, 1, 1, job->channels, pooling.down, pooling.across};
        use_method(job, METHOD_MAXIMUM);
    } else {
        *shape = convolution_geometry_of(args, x->ndim, x->shape, args[1].tensor->shape, out->shape);
        if (is_depthwise(args)) {
            shape->outputs = shape->groups;
            shape->groups = 1;
        }
        bool is_winograd =
            shape->inputs >= WINOGRAD_INPUTS && suits_winograd(shape->down) && suits_winograd(shape->across);
        use_method(job, is_depthwise(args)                                         ? METHOD_DEPTHWISE
                        : has_few_channels(args)                                   ? METHOD_PLANES
                        : is_winograd                                              ? METHOD_WINOGRAD
                        : is_pointwise(shape->down) && is_pointwise(shape->across) ? METHOD_ROWS
                                                                                   : METHOD_UNFOLDED);
    }
    return head;
}

/* ---- Reading the tensors ---- */

static moth_status read_weight(moth_call *call, const layer *source, layer_job *job) {
    const moth_tensor *weight = source->ops->args[1].tensor;
    if (weight->ndim == 2) {
        bool is_linear = strcmp(source->ops->name, "linear") == 0;
        job->weight = (matrix){weight->data, weight->strides[!is_linear], weight->strides[is_linear]};
        return MOTH_OK;
    }
    dense elements;
    MOTH_TRY(dense_read(call, strided_of(weight), MOTH_FLOAT32, &elements));
    job->weight = (matrix){elements.data, weight->numel / weight->shape[0], 1};
    return MOTH_OK;
}

typedef struct mover {
    const layer_job *job;
    const float *from;
    int64_t pixels;
} mover;

/* The range counts pixels through all images. */
static void move_channels(const void *data, int64_t start, int64_t end) {
    const mover *self = data;
    const int64_t channels = self->job->channels, pixels = self->pixels;
    for (int64_t count; start < end; start += count) {
        count = smaller(end - start, pixels - start % pixels);
        self->job->loops->transpose(self->job->x.data + start * channels, channels,
                                    self->from + start / pixels * pixels * channels + start % pixels, pixels,
                                    channels, count);
    }
}

static moth_status read_input(moth_call *call, const layer *source, head_kind head, layer_job *job) {
    const moth_tensor *x = source->ops->args->tensor;
    int64_t channels = job->channels, pixels = job->shape.down.size * job->shape.across.size;
    job->x = (images){x->data, pixels * channels,
                      head == HEAD_PRODUCT && x->ndim == 2 ? x->strides[0] : channels, 1};
    if (source->ops->channels_last & 1 || x->ndim == 2)
        return MOTH_OK;
    dense elements;
    strided rows = head == HEAD_PRODUCT || job->method == METHOD_PLANES
                       ? strided_of(x)
                       : strided_moved(x, x->ndim - 3, x->ndim - 1);
    if (!x->contiguous || strided_direct(&rows, 0, x->numel, MOTH_FLOAT32)) {
        MOTH_TRY(dense_read(call, rows, MOTH_FLOAT32, &elements));
        job->x.data = (float *)elements.data;
        return MOTH_OK;
    }
    void *moved;
    MOTH_TRY(moth_call_scratch(call, x->numel, sizeof(float), &moved));
    job->x.data = moved;
    cpu_for_ranges(call, x->numel / channels, LANES * grain_for(LANES * channels), move_channels,
                   &(mover){job, x->data, pixels});
    return MOTH_OK;
}

/* ---- Running ---- */

static packing packing_of(const layer *source) {
    layer_job job;
    describe(source, &job);
    int64_t panels = job.shape.groups * job.panels;
    bool is_turned = strcmp(source->ops->name, "matmul") == 0;
    return (packing){panels * panel_size(&job) * (int64_t)sizeof(float),
                     job.shape.groups << 2 | is_turned << 1 | (job.method == METHOD_WINOGRAD)};
}

static moth_status pack(moth_call *call, const layer *source, void *packed) {
    layer_job job;
    describe(source, &job);
    MOTH_TRY(read_weight(call, source, &job));
    return pack_all(call, &job, packed);
}

/* Winograd's method subtracts inputs from each other, which turns an infinity into NaN. So if any result is
 * not finite, the direct method computes them all again. */
static moth_status run(moth_call *call, const layer *source) {
    layer_job job;
    head_kind head = describe(source, &job);
    const layer_op *op = source->ops;
    job.packed = source->packed;
    job.out = images_of(source->out, head == HEAD_PRODUCT, source->is_channels_last);
    job.step_count = 0;
    job.bounds = NULL;
    float *bias;
    MOTH_TRY(read_channels(call, op->count > 2 && head != HEAD_POOLING ? &op->args[2] : &(moth_value){0},
                           job.shape.groups * job.shape.outputs, &bias));
    job.bias = bias;
    MOTH_TRY(read_input(call, source, head, &job));
    if (HAS_GRAPHS)
        MOTH_TRY(steps_prepare(call, source, head == HEAD_PRODUCT, &job));
    for (bool is_done;; job.packed = NULL, use_method(&job, METHOD_UNFOLDED)) {
        if (head != HEAD_POOLING && !job.packed)
            MOTH_TRY(read_weight(call, source, &job));
        MOTH_TRY(tasks_run(call, &job, &is_done));
        if (is_done)
            return MOTH_OK;
    }
}

/* The plain kernel need not move the channels, but wastes much of its vectors on a small image. */
static bool gains(const layer *source) {
    enum { FEW_PIXELS = 8, FEW_DEPTHWISE_PIXELS = 128 };
    const moth_value *args = source->ops->args;
    const moth_tensor *out = source->out;
    head_kind head = head_of(source->ops->name, args);
    if (head != HEAD_CONVOLUTION || source->count > 1 || source->is_channels_last ||
        source->ops->channels_last)
        return head != HEAD_NONE;
    int64_t pixels = out->shape[out->ndim - 2] * out->shape[out->ndim - 1];
    return !has_plain_order(args) || pixels <= (is_depthwise(args) ? FEW_DEPTHWISE_PIXELS : FEW_PIXELS);
}

static layer layer_of(const moth_call *call) {
    return (layer){{{moth_op_name(call->op), call->args, call->count}}, 1, call->results[0].tensor};
}

bool layer_is_for(const moth_call *call) {
    const layer alone = layer_of(call);
    return gains(&alone);
}

moth_status layer_run_call(moth_call *call) {
    const layer alone = layer_of(call);
    return run(call, &alone);
}

const layer_backend cpu_layers = {head_of, steps_accept, gains, packing_of, pack, run};

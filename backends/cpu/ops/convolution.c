/* Convolution and its gradients, as products with an unfolded input. */
#include "cpu/layer/layer.h"
#include "cpu/lockstep/lockstep.h"
#include "cpu/simd/fold_loops.h"
#include "depthwise.h"
#include "unfold.h"

#include <string.h>

enum {
    MAX_OUTPUTS = 256, /* channels in one task, for which its weights and results fit the second cache */
    MIN_OUTPUTS = 24,  /* for which a task is still worth its own unfolding */
    WEIGHT_TASKS = 16, /* what the gradient of the weight aims for, by summing parts of the batch apart */
    PART_BANDS = 2     /* for which such a part is worth its own sums */
};

static double multiplications(const convolution_geometry *shape) {
    return (double)(shape->batch * shape->groups * shape->outputs * shape->down.count * shape->across.count) *
           (double)(shape->inputs * shape->down.kernel * shape->across.kernel);
}

/* The first of the channels of a group, in a tensor of images. */
static void *images_at(const dense *images, int64_t channel, int64_t height, int64_t width) {
    return dense_at(images, channel * height * width);
}

static unfolding plan_for(const moth_call *call, convolution_geometry shape, moth_dtype dtype) {
    unfolding plan = unfolding_plan(shape, dtype);
    plan.loops = tile_loops_for(call, dtype);
    return plan;
}

/* ---- Forward ---- */

typedef struct forward_job {
    dense x, weight, bias, out;
    unfolding plan;
    int64_t outputs, blocks; /* the channels of a group are in `blocks` blocks of `outputs` */
} forward_job;

/* One block of channels, for one band of one group of one image. */
static void convolve_band(const void *data, int64_t index, void *scratch) {
    const forward_job *job = data;
    const unfolding *plan = &job->plan;
    const convolution_geometry *shape = &plan->geometry;
    int64_t first = index % job->blocks * job->outputs, item = index / job->blocks / plan->bands;
    int64_t output = item % shape->groups * shape->outputs + first;
    int64_t windows = shape->down.count * shape->across.count;
    band where = unfolding_band(plan, index / job->blocks % plan->bands);
    for (int64_t input = 0; input < shape->inputs; input += plan->channels) {
        int64_t channels = smaller(plan->channels, shape->inputs - input);
        void *images = images_at(&job->x, item * shape->inputs + input, shape->down.size, shape->across.size);
        unfolded columns = unfold(plan, where, images, channels, scratch);
        tile_product product = {
            .c = dense_at(&job->out, (item * shape->outputs + first) * windows + where.first),
            .a = dense_at(&job->weight, (output * shape->inputs + input) * plan->taps),
            .b = columns.data,
            .c_stride = windows,
            .a_stride = shape->inputs * plan->taps,
            .b_rows = columns.rows,
            .m = smaller(job->outputs, shape->outputs - first),
            .n = where.count,
            .k = channels * plan->taps,
        };
        plan->loops->multiply(&product, input == 0 ? dense_at(&job->bias, output) : NULL);
    }
}

/* The tasks may depend on the threads, since each result is summed in the same order whichever has it. */
static moth_status convolve(moth_call *call, convolution_geometry shape, forward_job *job) {
    int threads = threads_for(call, multiplications(&shape));
    job->plan = plan_for(call, shape, job->out.dtype);
    int64_t bands = shape.batch * shape.groups * job->plan.bands;
    job->blocks = divide_up(shape.outputs, MAX_OUTPUTS);
    while (bands * job->blocks % threads && bands * job->blocks < 4 * (int64_t)threads &&
           shape.outputs / (job->blocks + 1) >= MIN_OUTPUTS)
        job->blocks++;
    job->outputs = 2 * divide_up(shape.outputs, 2 * job->blocks); /* only the last can be in a tile alone */
    job->blocks = divide_up(shape.outputs, job->outputs);
    MOTH_TRY(cpu_for_tasks(call, bands * job->blocks, threads, job->plan.bytes, convolve_band, job));
    dense_finish(call, &job->out);
    return MOTH_OK;
}

/* Fills a result with zeros or, if there is one, with a bias along its channels. */
static moth_status fill(const moth_call *call, const moth_value *bias) {
    const moth_tensor *out = call->results[0].tensor;
    static const moth_value zero = {.kind = MOTH_KIND_INT};
    strided target = strided_moved(out, out->ndim - 3, out->ndim - 1);
    int64_t shape[] = {out->numel ? out->numel / out->shape[out->ndim - 3] : 0, out->shape[out->ndim - 3]};
    strided source = strided_broadcast(bias && bias->kind == MOTH_KIND_TENSOR ? bias : &zero, 2, shape, NULL);
    strided_copy(call, &target, &source, out->numel);
    return MOTH_OK;
}

static moth_status conv2d(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor, *weight = call->args[1].tensor,
                      *out = call->results[0].tensor;
    if (x->numel == 0 || out->numel == 0)
        return fill(call, &call->args[2]);
    if (layer_suits(call))
        return layer_run_call(call);
    moth_dtype dtype = widest_dtype(x->dtype);
    forward_job job;
    MOTH_TRY(dense_read(call, strided_of(x), dtype, &job.x));
    MOTH_TRY(dense_read(call, strided_of(weight), dtype, &job.weight));
    MOTH_TRY(dense_read_or(call, &call->args[2], weight->shape[0], false, dtype, &job.bias));
    MOTH_TRY(dense_start(call, strided_of(out), dtype, &job.out));
    convolution_geometry shape =
        convolution_geometry_of(call->args, x->ndim, x->shape, weight->shape, out->shape);
    if (HAS_LAYERS && dtype == MOTH_FLOAT32 && !in_lockstep(call) && depthwise_suits(&shape)) {
        MOTH_TRY(depthwise_run(call, &shape, (float *)job.x.data, (float *)job.weight.data,
                               (float *)job.bias.data, (float *)job.out.data));
        dense_finish(call, &job.out);
        return MOTH_OK;
    }
    return convolve(call, shape, &job);
}

/* ---- The gradient of the input ----
 *
 * The positions that are one stride apart are reached by the same taps. For each such phase, the gradient is
 * a convolution of stride 1 with those taps, in reverse order. */

typedef struct phase {
    window_axis axis;      /* of that convolution */
    int64_t first, stride; /* of the positions */
    int64_t last_tap, period;
} phase;

/* The phase that `tap` is the first to reach. */
static phase phase_of(window_axis forward, int64_t tap) {
    tap_cycle cycle = tap_cycle_of(forward);
    int64_t taps = divide_up(forward.kernel - tap, cycle.period), last = tap + (taps - 1) * cycle.period;
    int64_t reach = window_position(forward, 0, last);
    int64_t first = (reach % forward.stride + forward.stride) % forward.stride;
    int64_t count = first < forward.size ? divide_up(forward.size - first, forward.stride) : 0;
    return (phase){{forward.count, count, taps, 1, (reach - first) / forward.stride, cycle.shift},
                   first,
                   forward.stride,
                   last,
                   cycle.period};
}

/* The positions of a phase, from number `start` on, for which the same taps are not in the padding; and those
 * taps alone. */
static phase unpadded_run(phase whole, int64_t start) {
    window_span taps = window_taps_inside(whole.axis, start);
    phase run = whole;
    for (run.axis.count = 1; start + run.axis.count < whole.axis.count; run.axis.count++) {
        window_span next = window_taps_inside(whole.axis, start + run.axis.count);
        if (next.first != taps.first || next.end != taps.end)
            break;
    }
    run.axis.kernel = taps.end - taps.first;
    run.axis.padding = -window_position(whole.axis, start, taps.first);
    run.first += start * whole.stride;
    run.last_tap -= taps.first * whole.period;
    return run;
}

static moth_status convolve_phase(moth_call *call, const convolution_geometry *forward, phase down,
                                  phase across, forward_job *job) {
    const moth_tensor *weight = call->args[1].tensor, *out = call->results[0].tensor;
    const int64_t *by = weight->strides, size = moth_dtype_size(out->dtype), width = forward->across.size;
    convolution_geometry shape = {forward->batch,  forward->groups, forward->outputs,
                                  forward->inputs, down.axis,       across.axis};
    strided reversed = strided_make(
        (char *)weight->data + (down.last_tap * by[2] + across.last_tap * by[3]) * size, out->dtype, 5,
        (int64_t[]){shape.groups, shape.outputs, shape.inputs, down.axis.kernel, across.axis.kernel},
        (int64_t[]){shape.inputs * by[0], by[1], by[0], -down.period * by[2], -across.period * by[3]});
    strided positions = strided_make(
        (char *)out->data + (down.first * width + across.first) * size, out->dtype, 3,
        (int64_t[]){shape.batch * shape.groups * shape.outputs, down.axis.count, across.axis.count},
        (int64_t[]){forward->down.size * width, down.stride * width, across.stride});
    MOTH_TRY(dense_read(call, reversed, job->x.dtype, &job->weight));
    MOTH_TRY(dense_start(call, positions, job->x.dtype, &job->out));
    return convolve(call, shape, job);
}

/* For a weight that is not finite, which would turn the zeros of the padding into NaN. */
static moth_status convolve_unpadded(moth_call *call, const convolution_geometry *forward, phase down,
                                     phase across, forward_job *job) {
    for (int64_t row = 0; row < down.axis.count;) {
        phase rows = unpadded_run(down, row);
        for (int64_t column = 0; column < across.axis.count;) {
            phase columns = unpadded_run(across, column);
            if (rows.axis.kernel > 0 && columns.axis.kernel > 0)
                MOTH_TRY(convolve_phase(call, forward, rows, columns, job));
            column += columns.axis.count;
        }
        row += rows.axis.count;
    }
    return MOTH_OK;
}

static moth_status conv2d_backward_input(moth_call *call) {
    const moth_tensor *grad = call->args[0].tensor, *out = call->results[0].tensor;
    if (grad->numel == 0 || out->numel == 0)
        return fill(call, NULL);
    convolution_geometry shape =
        convolution_geometry_of(call->args, out->ndim, out->shape, call->args[1].tensor->shape, grad->shape);
    forward_job job;
    MOTH_TRY(dense_read(call, strided_of(grad), computing_dtype(out->dtype), &job.x));
    MOTH_TRY(
        dense_read_or(call, &(moth_value){0}, shape.groups * shape.inputs, false, job.x.dtype, &job.bias));
    MOTH_TRY(dense_read(call, strided_of(call->args[1].tensor), job.x.dtype, &job.weight));
    double total = 0;
    BEST_LEVEL(folds)->of[job.x.dtype]->rows[FOLD_SUM](&total, job.weight.data, 0, 1, job.weight.count);
    int64_t rows = smaller(tap_cycle_of(shape.down).period, shape.down.kernel);
    int64_t columns = smaller(tap_cycle_of(shape.across).period, shape.across.kernel);
    if (rows < shape.down.stride || columns < shape.across.stride || !isfinite(total)) /* some get no taps */
        memset(out->data, 0, (size_t)(out->numel * moth_dtype_size(out->dtype)));
    for (int64_t i = 0; i < rows * columns; i++) {
        phase down = phase_of(shape.down, i / columns), across = phase_of(shape.across, i % columns);
        if (down.axis.count > 0 && across.axis.count > 0)
            MOTH_TRY(
                (isfinite(total) ? convolve_phase : convolve_unpadded)(call, &shape, down, across, &job));
    }
    return MOTH_OK;
}

/* ---- The gradient of the weight ---- */

typedef struct weight_job {
    dense x, grad, out;
    dense partial; /* the sums of the parts after the first, each like the result */
    unfolding plan;
    int64_t blocks;       /* of input channels, in a group */
    int64_t bands, parts; /* the bands of all images are summed in `parts` parts */
} weight_job;

/* One part of the sum, for one block of input channels of one group. */
static void correlate_part(const void *data, int64_t index, void *scratch) {
    const weight_job *job = data;
    const unfolding *plan = &job->plan;
    const convolution_geometry *shape = &plan->geometry;
    int64_t input = index % job->blocks * plan->channels,
            channels = smaller(plan->channels, shape->inputs - input);
    int64_t group = index / job->blocks % shape->groups, part = index / job->blocks / shape->groups;
    int64_t first = (group * shape->outputs * shape->inputs + input) * plan->taps;
    tile_product product = {
        .c = part ? dense_at(&job->partial, (part - 1) * job->out.count + first) : dense_at(&job->out, first),
        .c_stride = shape->inputs * plan->taps,
        .a_stride = shape->down.count * shape->across.count,
        .m = shape->outputs,
        .n = channels * plan->taps,
    };
    for (int64_t row = 0; row < product.m; row++)
        memset((char *)product.c + row * product.c_stride * plan->size, 0, (size_t)(product.n * plan->size));
    for (int64_t i = part * job->bands / job->parts; i < (part + 1) * job->bands / job->parts; i++) {
        int64_t item = i / plan->bands * shape->groups + group;
        band where = unfolding_band(plan, i % plan->bands);
        void *images = images_at(&job->x, item * shape->inputs + input, shape->down.size, shape->across.size);
        unfolded columns = unfold(plan, where, images, channels, scratch);
        product.a = dense_at(&job->grad, item * shape->outputs * product.a_stride + where.first);
        product.b = columns.data;
        product.b_rows = columns.rows;
        product.k = where.count;
        plan->loops->multiply_transposed(&product);
    }
}

/* The parts depend on the shapes alone, so that any number of threads gives the same bits. */
static moth_status conv2d_backward_weight(moth_call *call) {
    const moth_tensor *grad = call->args[0].tensor, *x = call->args[1].tensor, *out = call->results[0].tensor;
    if (grad->numel == 0 || out->numel == 0)
        return fill(call, NULL);
    convolution_geometry shape =
        convolution_geometry_of(call->args, x->ndim, x->shape, out->shape, grad->shape);
    moth_dtype dtype = computing_dtype(out->dtype);
    weight_job job = {.plan = plan_for(call, shape, dtype)};
    job.blocks = divide_up(shape.inputs, job.plan.channels);
    job.bands = shape.batch * job.plan.bands;
    job.parts = smaller(divide_up(WEIGHT_TASKS, shape.groups * job.blocks), divide_up(job.bands, PART_BANDS));
    MOTH_TRY(dense_read(call, strided_of(x), dtype, &job.x));
    MOTH_TRY(dense_read(call, strided_of(grad), dtype, &job.grad));
    MOTH_TRY(dense_start(call, strided_of(out), dtype, &job.out));
    void *partial;
    MOTH_TRY(moth_call_scratch(call, (job.parts - 1) * out->numel, (int)job.plan.size, &partial));
    job.partial = (dense){partial, dtype, job.plan.size};
    MOTH_TRY(cpu_for_tasks(call, job.parts * shape.groups * job.blocks,
                           threads_for(call, multiplications(&shape)), job.plan.bytes, correlate_part, &job));
    for (int64_t part = 1; part < job.parts; part++)
        cpu_add_into(dtype, job.out.data, dense_at(&job.partial, (part - 1) * out->numel), out->numel);
    dense_finish(call, &job.out);
    return MOTH_OK;
}

const moth_kernel_options cpu_convolution_kernels[] = {
    KERNEL("conv2d", conv2d, NULL),
    KERNEL("conv2d_backward_input", conv2d_backward_input, NULL),
    KERNEL("conv2d_backward_weight", conv2d_backward_weight, NULL),
    {0},
};

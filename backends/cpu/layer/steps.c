/* The steps of a layer. Each runs its op's own loop over a tile. */
#include "job.h"

#include <math.h>
#include <string.h>

static int64_t size_from_end(const moth_tensor *x, int back) {
    return back <= x->ndim ? x->shape[x->ndim - back] : 1;
}

images images_of(const moth_tensor *x, bool is_product, bool is_channels_last) {
    int64_t channels = size_from_end(x, is_product ? 1 : 3);
    int64_t pixels = is_product ? x->numel / channels : size_from_end(x, 1) * size_from_end(x, 2);
    bool is_last = is_product || is_channels_last;
    return (images){x->data, x->numel > pixels * channels ? pixels * channels : 0,
                    pixels == 1 ? 0
                    : is_last   ? channels
                                : 1,
                    channels == 1 ? 0
                    : is_last     ? 1
                                  : pixels};
}

static void gather(const moth_value *given, int64_t count, float *elements) {
    if (given->kind != MOTH_KIND_TENSOR)
        return;
    strided source = strided_of(given->tensor);
    strided_gather(&source, 0, count, MOTH_FLOAT32, elements);
}

moth_status read_channels(moth_call *call, const moth_value *given, int64_t count, float **elements) {
    void *memory;
    MOTH_TRY(moth_call_scratch(call, count + MOST_COLUMNS, sizeof(float), &memory));
    *elements = memset(memory, 0, (size_t)(count + MOST_COLUMNS) * sizeof(float));
    gather(given, count, memory);
    return MOTH_OK;
}

/* ---- Preparing ---- */

static bool is_norm(const layer_op *step) {
    return strcmp(step->name, "batch_norm") == 0;
}

static const scalar_function *function_of(const layer_op *step) {
    for (const scalar_function *each = scalar_functions; each < scalar_functions + POINTWISE_COUNT; each++) {
        if (strcmp(each->name, step->name) == 0)
            return each;
    }
    return NULL;
}

/* An operand has all the pixels of an image, or one. */
bool steps_accept(head_kind head, const layer_op *step, const moth_tensor *out) {
    if (is_norm(step))
        return !step->args[5].boolean && out->ndim == (head == HEAD_PRODUCT ? 2 : 4);
    const scalar_function *function = function_of(step);
    bool accepts = function && !function->is_test && step->count <= NEST_ARGS;
    for (const moth_value *arg = step->args; accepts && arg < step->args + step->count; arg++) {
        if (arg->kind != MOTH_KIND_TENSOR)
            continue;
        const moth_tensor *x = arg->tensor;
        int64_t last = size_from_end(x, 1), plane = last * size_from_end(x, 2);
        accepts = x->contiguous && (head == HEAD_PRODUCT ? x->numel == last || x->numel == out->numel
                                                         : plane == 1 || plane == size_from_end(out, 1) *
                                                                                      size_from_end(out, 2));
    }
    return accepts;
}

/* Makes rows of the means, the scales and the shifts, as batch_norm's own kernel rounds them. */
static moth_status prepare_norm(moth_call *call, const moth_value *args, layer_step *step) {
    int64_t channels = args[1].tensor->numel, stride = channels + MOST_COLUMNS;
    float *rows;
    MOTH_TRY(read_channels(call, &(moth_value){0}, 4 * stride, &rows));
    static const int ARGUMENTS[] = {1, 2, 4, 3}; /* the mean, the variance, the bias and the weight */
    for (int row = 0; row < 4; row++)
        gather(&args[ARGUMENTS[row]], channels, rows + row * stride);
    float *scales = rows + stride;
    for (int64_t i = 0; i < channels; i++) {
        double weight = args[3].kind == MOTH_KIND_TENSOR ? scales[2 * stride + i] : 1;
        scales[i] = (float)(1 / sqrt(scales[i] + args[7].real) * weight);
    }
    step->operands[1] = (images){rows, .image = stride};
    return MOTH_OK;
}

static void prepare_pointwise(const layer_op *op, bool is_product, layer_step *step) {
    scalar_call form;
    scalar_call_start(&form, function_of(op)->id, op->args, op->count);
    step->loop = loops->of[MOTH_FLOAT32]->pointwise[form.function->id];
    step->count = form.function->operands;
    for (int i = 0; i < form.count; i++) {
        const moth_value *arg = &form.args[i];
        int index = i + (form.left_out >= 0 && i >= form.left_out);
        step->numbers[i] = arg->kind == MOTH_KIND_FLOAT ? (float)arg->real
                           : arg->kind == MOTH_KIND_INT
                               ? (float)arg->integer
                               : (float)(arg->kind == MOTH_KIND_BOOL && arg->boolean);
        if (i >= step->count)
            continue;
        step->sources[i] = op->sources[index];
        step->operands[i] = arg->kind == MOTH_KIND_TENSOR
                                ? images_of(arg->tensor, is_product, op->channels_last >> index & 1)
                                : (images){&step->numbers[i]};
    }
}

/* A clamp that is the only step costs nothing while the sums are in registers. */
static void try_bounds(const char *name, layer_job *job) {
    static const float positive[] = {0, INFINITY};
    const float *bounds = strcmp(name, "relu") == 0       ? positive
                          : strcmp(name, "hardtanh") == 0 ? job->steps->numbers + 1
                                                          : NULL;
    if (bounds && bounds[0] <= bounds[1] && job->method != METHOD_WINOGRAD && job->method != METHOD_MAXIMUM) {
        job->bounds = bounds;
        job->step_count = 0;
    }
}

moth_status steps_prepare(moth_call *call, const layer *source, bool is_product, layer_job *job) {
    unsigned needed = 0; /* a bit for each value that a later step reads */
    job->step_count = source->count - 1;
    for (int i = job->step_count; i > 0; i--) {
        const layer_op *op = &source->ops[i];
        layer_step *step = &job->steps[i - 1];
        *step = (layer_step){.count = 1, .sources = {op->sources[0]}, .overwrites = -1};
        if (is_norm(op))
            MOTH_TRY(prepare_norm(call, op->args, step));
        else
            prepare_pointwise(op, is_product, step);
        for (const int *each = step->sources; each < step->sources + step->count; each++) {
            if (*each >= 0 && !(needed >> *each & 1))
                step->overwrites = *each;
            needed |= *each >= 0 ? 1U << *each : 0;
        }
    }
    if (job->step_count == 1)
        try_bounds(source->ops[1].name, job);
    return MOTH_OK;
}

/* ---- Running ---- */

static float *first_of(const images *all, const patch *where) {
    return all->data + where->image * all->image + where->pixel * all->pixel + where->channel * all->channel;
}

static float *load(const panel_loops *run, const images *from, const patch *where, float *tile) {
    const float *first = first_of(from, where);
    if (from->channel == 1) {
        run->copy(tile, where->width, first, from->pixel, where->pixels, where->channels);
    } else if (from->pixel == 1) {
        run->transpose(tile, where->width, first, from->channel, where->channels, where->pixels);
    } else {
        for (int64_t i = 0; i < where->channels; i++)
            tile[i] = first[i * from->channel];
        run->copy(tile + where->width, where->width, tile, 0, where->pixels - 1, where->channels);
    }
    return tile;
}

static const float *apply(const layer_job *job, float *tile, const patch *where, float *room) {
    const int64_t size = (int64_t)STEP_ROWS * MOST_COLUMNS;
    float *values[1 + LAYER_STEPS] = {tile};
    for (int i = 0; i < job->step_count; i++) {
        const layer_step *step = &job->steps[i];
        const void *in[MAX_OPERANDS] = {0};
        for (int k = 0; k < step->count; k++)
            in[k] = step->sources[k] >= 0 ? values[step->sources[k]]
                                          : load(job->loops, &step->operands[k], where, room + k * size);
        float *out = values[i + 1] =
            step->overwrites >= 0 ? values[step->overwrites] : room + (MAX_OPERANDS + i) * size;
        if (step->loop)
            step->loop(out, in, step->numbers + step->count, where->pixels * where->width);
        else
            job->loops->rescale(out, in[0], where->pixels, where->width,
                                step->operands[1].data + where->channel, step->operands[1].image);
    }
    return values[job->step_count];
}

void steps_finish(const layer_job *job, float *tile, patch where, float *room) {
    for (int64_t end = where.pixel + where.pixels; where.pixel < end; where.pixel += STEP_ROWS) {
        where.pixels = smaller(STEP_ROWS, end - where.pixel);
        const float *result = HAS_GRAPHS ? apply(job, tile, &where, room) : tile;
        float *out = first_of(&job->out, &where);
        if (job->out.channel == 1)
            job->loops->copy(out, job->out.pixel, result, where.width, where.pixels, where.channels);
        else
            job->loops->transpose(out, job->out.channel, result, where.width, where.pixels, where.channels);
        tile += STEP_ROWS * where.width;
    }
}

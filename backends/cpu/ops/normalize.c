/* Layer norm, RMS norm and batch norm. The backward kernels work out the statistics again, from rows that
 * they must read anyway. */
#include "cpu/dense.h"
#include "cpu/lockstep/lockstep.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum {
    MAX_TOTALS = 32, /* parts, in which layer norm sums the gradients of its weight and bias */
    SHORT_RUN = 16   /* elements, below which a channel's runs are worth joining, by a copy */
};

/* The statistics of a row are one long chain of steps. Those of several short rows in turn overlap. */
enum { SHORT_ROW = 64, BATCH = 8 };

typedef struct norm_job {
    const row_loops *loops;
    dense grad, x, weight, bias, out;
    double eps;
    double *totals; /* the gradient of the weight, then that of the bias */
    /* Layer norm's */
    bool centres; /* RMS norm does not, and has no bias */
    int64_t length, grain;
    runs row;
    /* Batch norm's */
    bool training;
    runs channel;
    int64_t channels;
    double *means, *variances;
} norm_job;

static standard standard_of(moments statistics, double eps) {
    return (standard){statistics.mean, 1 / sqrt(statistics.variance + eps)};
}

static moth_status zeros(moth_call *call, int64_t count, double **numbers) {
    void *memory;
    MOTH_TRY(moth_call_scratch(call, count, sizeof(double), &memory));
    *numbers = memset(memory, 0, (size_t)count * sizeof(double));
    return MOTH_OK;
}

static void finish_backward(const moth_call *call, const norm_job *job) {
    dense_finish(call, &job->out);
    dense_store(call, call->results[1].tensor, job->totals);
    if (!call->data)
        dense_store(call, call->results[2].tensor, job->totals + job->weight.count);
}

/* ---- Layer norm, and RMS norm, whose kernels have data ---- */

/* `args` are x, normalized_shape and weight. */
static moth_status start_layer(moth_call *call, const moth_value *args, norm_job *job) {
    moth_dtype dtype = computing_dtype(args[0].tensor->dtype);
    const moth_value *eps = &call->args[call->count - 1];
    *job = (norm_job){row_loops_for(call, dtype), .eps = eps->real, .centres = !call->data, .length = 1};
    if (eps->kind == MOTH_KIND_NONE)
        job->eps = dtype == MOTH_FLOAT64 ? DBL_EPSILON : FLT_EPSILON;
    for (int d = 0; d < args[1].count; d++)
        job->length *= args[1].integers[d];
    job->row = (runs){1, job->length};
    MOTH_TRY(dense_read(call, strided_of(args[0].tensor), dtype, &job->x));
    MOTH_TRY(dense_read_or(call, &args[2], job->length, true, dtype, &job->weight));
    return dense_start(call, strided_of(call->results[0].tensor), dtype, &job->out);
}

static standard standard_of_row(const norm_job *job, int64_t at) {
    const void *x = dense_at(&job->x, at);
    if (job->centres)
        return standard_of(job->loops->moments(x, job->row), job->eps);
    return standard_of((moments){0, job->loops->sum_of_squares(x, job->length) / (double)job->length},
                       job->eps);
}

static void layer_rows(const void *data, int64_t start, int64_t end) {
    const norm_job *job = data;
    for (int64_t count, most = job->length > SHORT_ROW ? 1 : BATCH; (count = smaller(most, end - start)) > 0;
         start += count) {
        standard by[BATCH];
        for (int64_t i = 0; i < count; i++)
            by[i] = standard_of_row(job, (start + i) * job->length);
        for (int64_t i = 0, at = start * job->length; i < count; i++, at += job->length)
            job->loops->layer_norm(dense_at(&job->out, at), dense_at(&job->x, at), by[i], job->weight.data,
                                   job->bias.data, job->length);
    }
}

static moth_status layer_norm(moth_call *call) {
    if (call->results[0].tensor->numel == 0)
        return MOTH_OK;
    norm_job job;
    MOTH_TRY(start_layer(call, call->args, &job));
    const moth_value none = {.kind = MOTH_KIND_NONE};
    MOTH_TRY(
        dense_read_or(call, job.centres ? &call->args[3] : &none, job.length, false, job.x.dtype, &job.bias));
    cpu_for_ranges(call, job.x.count / job.length, grain_for(job.length), layer_rows, &job);
    dense_finish(call, &job.out);
    return MOTH_OK;
}

static void layer_backward_rows(const void *data, int64_t start, int64_t end) {
    const norm_job *job = data;
    double *totals = job->totals + start / job->grain * 2 * job->length;
    for (int64_t at = start * job->length; at < end * job->length; at += job->length)
        job->loops->layer_norm_backward(dense_at(&job->out, at), totals, dense_at(&job->grad, at),
                                        dense_at(&job->x, at), standard_of_row(job, at), job->weight.data,
                                        job->length, job->centres);
}

static moth_status layer_norm_backward(moth_call *call) {
    if (call->results[1].tensor->numel == 0)
        return MOTH_OK;
    norm_job job;
    MOTH_TRY(start_layer(call, call->args + 1, &job));
    MOTH_TRY(dense_read(call, strided_of(call->args[0].tensor), job.x.dtype, &job.grad));
    int64_t rows = job.x.count / job.length, width = 2 * job.length;
    job.grain = grain_for(job.length) + rows / MAX_TOTALS;
    int64_t parts = rows ? divide_up(rows, job.grain) : 1;
    MOTH_TRY(zeros(call, parts * width, &job.totals));
    cpu_for_ranges(call, rows, job.grain, layer_backward_rows, &job);
    for (int64_t part = 1; part < parts; part++) {
        for (int64_t i = 0; i < width; i++)
            job.totals[i] += job.totals[part * width + i];
    }
    finish_backward(call, &job);
    return MOTH_OK;
}

/* ---- Batch norm ---- */

/* A tensor like the input, in the order that the job takes it. */
static strided by_channel(const norm_job *job, const moth_tensor *x) {
    return strided_moved(x, 1, job->channel.count > 1);
}

/* `args` are x, which is not empty, the running statistics and the weight. */
static moth_status start_batch(moth_call *call, const moth_value *args, norm_job *job) {
    const moth_tensor *x = args[0].tensor;
    moth_dtype dtype = computing_dtype(x->dtype);
    int64_t batch = x->shape[0], channels = x->shape[1], length = x->numel / batch / channels;
    *job = (norm_job){row_loops_for(call, dtype), .eps = call->args[call->count - 1].real,
                      .training = call->args[5].boolean, .channels = channels};
    job->channel = length < SHORT_RUN ? (runs){1, batch * length} : (runs){batch, length, channels * length};

    MOTH_TRY(zeros(call, 2 * channels, &job->means));
    job->variances = job->means + channels;
    for (int i = 1; i <= 2 && !job->training; i++) {
        strided running = strided_of(args[i].tensor);
        strided_gather(&running, 0, channels, MOTH_FLOAT64, i == 1 ? job->means : job->variances);
    }
    MOTH_TRY(dense_read(call, by_channel(job, x), dtype, &job->x));
    MOTH_TRY(dense_read_or(call, &args[3], channels, true, dtype, &job->weight));
    return dense_start(call, by_channel(job, call->results[0].tensor), dtype, &job->out);
}

static int64_t channel_size(const norm_job *job) {
    return job->channel.count * job->channel.length;
}

/* When training, this also notes the statistics of the batch. */
static standard standard_of_channel(const norm_job *job, int64_t channel) {
    if (job->training) {
        moments batch = job->loops->moments(dense_at(&job->x, channel * job->channel.length), job->channel);
        job->means[channel] = batch.mean;
        job->variances[channel] = batch.variance;
    }
    return standard_of((moments){job->means[channel], job->variances[channel]}, job->eps);
}

static void batch_channels(const void *data, int64_t start, int64_t end) {
    const norm_job *job = data;
    for (int64_t channel = start; channel < end; channel++) {
        int64_t at = channel * job->channel.length;
        standard by = standard_of_channel(job, channel);
        by.scale *= dense_get(&job->weight, channel);
        job->loops->rescale(dense_at(&job->out, at), dense_at(&job->x, at), job->channel, by,
                            dense_get(&job->bias, channel));
    }
}

/* Moves a running statistic towards `factor` times that of the batch, which it overwrites. */
static void update(const moth_call *call, const moth_tensor *running, double *batch, double factor) {
    double momentum = call->args[6].real;
    strided elements = strided_of(running);
    for (int64_t channel = 0; channel < running->numel; channel++) {
        double before;
        strided_gather(&elements, channel, 1, MOTH_FLOAT64, &before);
        batch[channel] = (1 - momentum) * before + momentum * factor * batch[channel];
    }
    dense_store(call, running, batch);
}

static moth_status batch_norm(moth_call *call) {
    const moth_value *args = call->args;
    if (args[0].tensor->numel == 0)
        return MOTH_OK;
    norm_job job;
    MOTH_TRY(start_batch(call, args, &job));
    MOTH_TRY(dense_read_or(call, &args[4], job.channels, false, job.x.dtype, &job.bias));
    cpu_for_ranges(call, job.channels, grain_for(channel_size(&job)), batch_channels, &job);
    dense_finish(call, &job.out);
    if (job.training && args[1].kind == MOTH_KIND_TENSOR) {
        double count = (double)channel_size(&job);
        update(call, args[1].tensor, job.means, 1);
        update(call, args[2].tensor, job.variances, count / (count - 1));
    }
    return MOTH_OK;
}

static void batch_backward_channels(const void *data, int64_t start, int64_t end) {
    const norm_job *job = data;
    double count = (double)channel_size(job);
    for (int64_t channel = start; channel < end; channel++) {
        int64_t at = channel * job->channel.length;
        void *result = dense_at(&job->out, at), *grad = dense_at(&job->grad, at), *x = dense_at(&job->x, at);
        double *of_weight = job->totals + channel, *of_bias = of_weight + job->channels;
        standard by = standard_of_channel(job, channel);
        job->loops->channel_totals(of_weight, of_bias, grad, x, job->channel, by);
        double scale = by.scale * dense_get(&job->weight, channel);
        if (job->training)
            job->loops->channel_backward(result, grad, x, job->channel, (standard){by.mean, scale},
                                         *of_bias / count, *of_weight * by.scale / count);
        else
            job->loops->rescale(result, grad, job->channel, (standard){0, scale}, 0);
    }
}

static moth_status batch_norm_backward(moth_call *call) {
    const moth_tensor *grad = call->args[0].tensor;
    double *totals;
    MOTH_TRY(zeros(call, 2 * grad->shape[1], &totals));
    if (grad->numel == 0) {
        dense_store(call, call->results[1].tensor, totals);
        dense_store(call, call->results[2].tensor, totals);
        return MOTH_OK;
    }
    norm_job job;
    MOTH_TRY(start_batch(call, call->args + 1, &job));
    MOTH_TRY(dense_read(call, by_channel(&job, grad), job.x.dtype, &job.grad));
    job.totals = totals;
    cpu_for_ranges(call, job.channels, grain_for(2 * channel_size(&job)), batch_backward_channels, &job);
    finish_backward(call, &job);
    return MOTH_OK;
}

const moth_kernel_options cpu_normalize_kernels[] = {
    KERNEL("layer_norm", layer_norm, NULL),
    KERNEL("layer_norm_backward", layer_norm_backward, NULL),
    KERNEL("rms_norm", layer_norm, "rms"),
    KERNEL("rms_norm_backward", layer_norm_backward, "rms"),
    KERNEL("batch_norm", batch_norm, NULL),
    KERNEL("batch_norm_backward", batch_norm_backward, NULL),
    {0},
};

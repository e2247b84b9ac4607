/* Softmax and cross entropy. They see their dimension as the last, so that each row is contiguous, unless
 * enough elements follow it for softmax to work down many columns at once. */
#include "common/selection.h"
#include "cpu/dense.h"
#include "cpu/lockstep/lockstep.h"

#include <string.h>

enum { FEWEST_COLUMNS = 8 };

typedef struct softmax_job {
    const row_loops *loops;
    dense in[2], out;        /* backward, the inputs are the gradient and the forward result */
    int64_t length, columns; /* the size of the dimension, and the product of those after it */
    bool log, backward;
} softmax_job;

static void softmax_rows(const void *data, int64_t start, int64_t end) {
    const softmax_job *job = data;
    for (int64_t at = start * job->length; at < end * job->length; at += job->length) {
        void *out = dense_at(&job->out, at), *first = dense_at(&job->in[0], at);
        if (job->backward && job->log)
            job->loops->log_softmax_backward(out, first, dense_at(&job->in[1], at), job->length);
        else if (job->backward)
            job->loops->softmax_backward(out, first, dense_at(&job->in[1], at), job->length, 1);
        else if (job->log)
            job->loops->log_softmax(out, first, job->length);
        else
            job->loops->softmax(out, first, job->length, false);
    }
}

/* How many rows of this length a loop takes at once. */
static int64_t rows_at_once(const row_loops *typed, int64_t length) {
    return length > 0 && length < typed->long_row ? BLOCK_OF_ROWS / length : 1;
}

static void softmax_short_rows(const void *data, int64_t start, int64_t end) {
    const softmax_job *job = data;
    for (int64_t rows, most = rows_at_once(job->loops, job->length); (rows = smaller(most, end - start)) > 0;
         start += rows) {
        int64_t at = start * job->length;
        void *out = dense_at(&job->out, at), *first = dense_at(&job->in[0], at);
        if (job->backward)
            job->loops->softmax_short_backward(out, first, dense_at(&job->in[1], at), rows, job->length,
                                               job->log);
        else
            job->loops->softmax_short(out, NULL, first, rows, job->length, job->log);
    }
}

static void softmax_panels(const void *data, int64_t start, int64_t end) {
    const softmax_job *job = data;
    for (int64_t panel = start, across = divide_up(job->columns, PANEL); panel < end; panel++) {
        int64_t column = panel % across * PANEL, at = panel / across * job->length * job->columns + column;
        runs where = {job->length, smaller(PANEL, job->columns - column), job->columns};
        void *out = dense_at(&job->out, at), *first = dense_at(&job->in[0], at);
        if (job->backward)
            job->loops->softmax_down_backward(out, first, dense_at(&job->in[1], at), where, job->log);
        else
            job->loops->softmax_down(out, first, where, job->log);
    }
}

static moth_status softmax(moth_call *call) {
    const moth_tensor *out = call->results[0].tensor;
    if (out->numel == 0)
        return MOTH_OK;
    moth_dtype dtype = computing_dtype(out->dtype);
    softmax_job job = {row_loops_for(call, dtype), .log = call->data != NULL,
                       .backward = call->args[1].kind == MOTH_KIND_TENSOR};
    int dim = moth_dim_offset(call->args[1 + job.backward].integer, out->ndim);
    job.length = out->ndim ? out->shape[dim] : 1;
    job.columns = 1;
    for (int d = dim + 1; d < out->ndim; d++)
        job.columns *= out->shape[d];
    bool down = job.columns >= FEWEST_COLUMNS && !in_lockstep(call);
    int place = down ? dim : out->ndim - 1;
    for (int i = 0; i <= job.backward; i++)
        MOTH_TRY(dense_read(call, strided_moved(call->args[i].tensor, dim, place), dtype, &job.in[i]));
    MOTH_TRY(dense_start(call, strided_moved(out, dim, place), dtype, &job.out));
    int64_t rows = out->numel / job.length;
    if (down)
        cpu_for_ranges(call, rows / job.columns * divide_up(job.columns, PANEL),
                       grain_for(2 * job.length * smaller(PANEL, job.columns)), softmax_panels, &job);
    else
        cpu_for_ranges(call, rows, grain_for(2 * job.length),
                       job.length >= job.loops->long_row ? softmax_rows : softmax_short_rows, &job);
    dense_finish(call, &job.out);
    return MOTH_OK;
}

/* ---- Cross entropy ---- */

typedef struct loss_job {
    const row_loops *loops;
    dense x, target, weight;
    const int64_t *labels; /* NULL if the target is probabilities */
    int64_t rows, classes, ignored;
    double smoothing;
    double divisor; /* of the reduction */
    double *losses;
    dense grad, result;
} loss_job;

static bool is_ignored(const loss_job *job, int64_t row) {
    return job->labels && job->labels[row] == job->ignored;
}

/* The shares of a row, but for that of its label. Gives NULL if they are all zero. */
static const class_shares *shares_of(const loss_job *job, int64_t row, class_shares *shares) {
    *shares =
        (class_shares){job->weight.data, job->labels ? NULL : dense_at(&job->target, row * job->classes),
                       1 - job->smoothing, job->smoothing / (double)job->classes};
    return job->classes > 0 && (!job->labels || job->smoothing > 0) ? shares : NULL;
}

static double share_of_label(const loss_job *job, int64_t row) {
    return job->labels ? (1 - job->smoothing) * dense_get(&job->weight, job->labels[row] - 1) : 0;
}

/* Checks the labels, and gives the sum of their weights. */
static moth_status weigh_labels(const moth_call *call, const loss_job *job, double *total) {
    *total = 0;
    for (int64_t row = 0; row < job->rows; row++) {
        int64_t label = job->labels[row];
        if (label == job->ignored)
            continue;
        if (label < 1 || label > job->classes)
            return moth_fail(call, "%s", bad_class(job->classes, label).text);
        *total += dense_get(&job->weight, label - 1);
    }
    return MOTH_OK;
}

/* `args` are those of cross_entropy. */
static moth_status read_loss(moth_call *call, const moth_value *args, loss_job *job) {
    const moth_tensor *x = args[0].tensor, *target = args[1].tensor;
    moth_dtype dtype = computing_dtype(x->dtype);
    int dim = x->ndim > 1, last = x->ndim - 1;
    *job = (loss_job){row_loops_for(call, dtype), .rows = 1, .classes = x->shape[dim],
                      .ignored = args[4].integer, .smoothing = args[5].real};
    for (int d = 0; d <= last; d++)
        job->rows *= d == dim ? 1 : x->shape[d];
    MOTH_TRY(dense_read(call, strided_moved(x, dim, last), dtype, &job->x));
    MOTH_TRY(dense_read_or(call, &args[3], job->classes, true, dtype, &job->weight));
    double total = (double)x->numel / (double)job->classes;
    if (moth_dtype_is_float(target->dtype)) {
        MOTH_TRY(dense_read(call, strided_moved(target, dim, last), dtype, &job->target));
    } else {
        MOTH_TRY(dense_read(call, strided_of(target), MOTH_INT64, &job->target));
        job->labels = (const int64_t *)job->target.data;
        MOTH_TRY(weigh_labels(call, job, &total));
    }
    job->divisor = strcmp(args[2].string, "mean") == 0 ? total : 1;
    return MOTH_OK;
}

static double loss_of(const loss_job *job, int64_t row, log_sum total) {
    const void *x = dense_at(&job->x, row * job->classes);
    class_shares shares;
    double loss = shares_of(job, row, &shares) ? job->loops->shared_loss(x, total, &shares, job->classes) : 0;
    if (!job->labels)
        return loss;
    double score = dense_get(&job->x, row * job->classes + job->labels[row] - 1);
    return loss + share_of_label(job, row) * (total.largest - score + total.rest);
}

static void loss_rows(const void *data, int64_t start, int64_t end) {
    const loss_job *job = data;
    log_sum totals[BLOCK_OF_ROWS];
    for (int64_t row = start, most = rows_at_once(job->loops, job->classes), i = 0; row < end;
         row++, i = i + 1 < most ? i + 1 : 0) {
        const void *x = dense_at(&job->x, row * job->classes);
        if (most > 1 && i == 0)
            job->loops->softmax_short(NULL, totals, x, smaller(most, end - row), job->classes, true);
        job->losses[row] =
            is_ignored(job, row)
                ? 0
                : loss_of(job, row, most > 1 ? totals[i] : job->loops->log_sum_exp(x, job->classes));
    }
}

static moth_status cross_entropy(moth_call *call) {
    const moth_tensor *out = call->results[0].tensor;
    loss_job job;
    void *losses;
    MOTH_TRY(read_loss(call, call->args, &job));
    MOTH_TRY(moth_call_scratch(call, job.rows, sizeof(double), &losses));
    job.losses = losses;
    cpu_for_ranges(call, job.rows, grain_for(2 * job.classes), loss_rows, &job);
    double total = 0;
    for (int64_t row = 0; row < job.rows; row++)
        total += job.losses[row];
    total /= job.divisor;
    dense_store(call, out, out->ndim ? job.losses : &total);
    return MOTH_OK;
}

static void loss_backward_rows(const void *data, int64_t start, int64_t end) {
    const loss_job *job = data;
    for (int64_t row = start, most = rows_at_once(job->loops, job->classes), next = start; row < end; row++) {
        void *result = dense_at(&job->result, row * job->classes), *x = dense_at(&job->x, row * job->classes);
        if (most > 1 && row == next) {
            job->loops->softmax_short(result, NULL, x, smaller(most, end - row), job->classes, false);
            next += most;
        }
        class_shares shares;
        if (is_ignored(job, row))
            memset(result, 0, (size_t)(job->classes * job->result.size));
        else
            job->loops->loss_backward(result, most > 1 ? NULL : x, shares_of(job, row, &shares),
                                      job->labels ? job->labels[row] - 1 : 0, share_of_label(job, row),
                                      dense_get(&job->grad, job->grad.count > 1 ? row : 0) / job->divisor,
                                      job->classes);
    }
}

static moth_status cross_entropy_backward(moth_call *call) {
    const moth_tensor *out = call->results[0].tensor;
    loss_job job;
    MOTH_TRY(read_loss(call, call->args + 1, &job));
    if (out->numel == 0)
        return MOTH_OK;
    MOTH_TRY(dense_read(call, strided_of(call->args[0].tensor), job.x.dtype, &job.grad));
    MOTH_TRY(dense_start(call, strided_moved(out, out->ndim > 1, out->ndim - 1), job.x.dtype, &job.result));
    cpu_for_ranges(call, job.rows, grain_for(2 * job.classes), loss_backward_rows, &job);
    dense_finish(call, &job.result);
    return MOTH_OK;
}

const moth_kernel_options cpu_softmax_kernels[] = {
    KERNEL("softmax", softmax, NULL),
    KERNEL("log_softmax", softmax, "log"),
    KERNEL("softmax_backward", softmax, NULL),
    KERNEL("log_softmax_backward", softmax, "log"),
    KERNEL("cross_entropy", cross_entropy, NULL),
    KERNEL("cross_entropy_backward", cross_entropy_backward, NULL),
    {0},
};

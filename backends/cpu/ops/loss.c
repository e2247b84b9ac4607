/* The squared error, in one pass over its operands. */
#include "cpu/dense.h"
#include "cpu/simd/row_loops.h"

#include <string.h>

typedef struct job {
    strided x, target;
    moth_dtype dtype;
    dense losses;   /* without a reduction */
    double *totals; /* with one: a sum for each GRAIN elements */
} job;

static void run_range(const void *data, int64_t start, int64_t end) {
    const job *work = data;
    block_buffer x, target, unwanted;
    double total = 0;
    for (int64_t at = start, count; (count = smaller(BLOCK, end - at)) > 0; at += count)
        total += BEST_LEVEL(row_loops)->of[work->dtype]->squared_errors(
            work->totals ? &unwanted : dense_at(&work->losses, at),
            strided_read(&work->x, at, count, work->dtype, &x),
            strided_read(&work->target, at, count, work->dtype, &target), count);
    if (work->totals)
        work->totals[start / GRAIN] = total;
}

static moth_status mse_loss(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor, *target = call->args[1].tensor,
                      *out = call->results[0].tensor;
    int ndim = x->ndim > target->ndim ? x->ndim : target->ndim;
    int64_t shape[MOTH_MAX_DIMS], count = 1;
    for (int back = 1; back <= ndim; back++) {
        int64_t own = back <= x->ndim ? x->shape[x->ndim - back] : 1;
        shape[ndim - back] = own == 1 && back <= target->ndim ? target->shape[target->ndim - back] : own;
        count *= shape[ndim - back];
    }
    job work = {strided_broadcast(&call->args[0], ndim, shape, NULL),
                strided_broadcast(&call->args[1], ndim, shape, NULL), computing_dtype(out->dtype)};
    if (strcmp(call->args[2].string, "none") == 0) {
        MOTH_TRY(dense_start(call, strided_of(out), work.dtype, &work.losses));
        cpu_for_ranges(call, count, GRAIN, run_range, &work);
        dense_finish(call, &work.losses);
        return MOTH_OK;
    }
    void *memory;
    MOTH_TRY(moth_call_scratch(call, divide_up(count, GRAIN), sizeof(double), &memory));
    work.totals = memory;
    cpu_for_ranges(call, count, GRAIN, run_range, &work);
    double total = 0;
    for (int64_t i = 0; i < divide_up(count, GRAIN); i++)
        total += work.totals[i];
    total /= strcmp(call->args[2].string, "mean") == 0 ? (double)count : 1;
    dense_store(call, out, &total);
    return MOTH_OK;
}

const moth_kernel_options cpu_loss_kernels[] = {KERNEL("mse_loss", mse_loss, NULL), {0}};

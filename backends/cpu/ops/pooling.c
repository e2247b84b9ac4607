/* Pooling, a few images at a time. */
#include "cpu/dense.h"
#include "cpu/simd/pool_loops.h"

#include <string.h>

typedef struct pooling {
    pooling_kind kind;
    pool_id loop;
    bool backward;
} pooling;

typedef struct job {
    pooling_geometry shape;
    const pool_loops *loops;
    const pooling *op;
    dense x, grad, result; /* an operand that the op lacks has no elements */
} job;

static void *image_of(const job *work, const dense *images, int64_t plane) {
    return dense_at(images, images->count / work->shape.planes * plane);
}

static void pool_planes(const void *data, int64_t start, int64_t end) {
    const job *work = data;
    for (int64_t plane = start; plane < end; plane += work->loops->images) {
        pool_images images = {image_of(work, &work->result, plane),
                              work->x.count ? image_of(work, &work->x, plane) : NULL,
                              work->grad.count ? image_of(work, &work->grad, plane) : NULL,
                              (int)smaller(work->loops->images, end - plane)};
        if (work->op->backward)
            memset(images.result, 0,
                   (size_t)(work->result.count / work->shape.planes * images.count * work->result.size));
        if (!work->op->backward || images.grad) /* an empty gradient may still have 2^40 rows */
            work->loops->run[work->op->loop](images, &work->shape);
    }
}

static moth_status pool(moth_call *call) {
    const pooling *op = call->data;
    const moth_tensor *first = call->args[0].tensor, *result = call->results[0].tensor;
    if (result->numel == 0)
        return MOTH_OK;
    const moth_tensor *in = op->backward ? result : first, *out = op->backward ? first : result;
    const moth_value *x = &call->args[op->backward];
    moth_dtype dtype = widest_dtype(result->dtype);
    if (dtype == MOTH_FLOAT32 && in->shape[in->ndim - 2] * in->shape[in->ndim - 1] > INT32_MAX)
        dtype = MOTH_FLOAT64; /* a loop's positions are as wide as its elements */
    job work = {pooling_geometry_of(op->kind, x + 1, in->ndim, in->shape, out->shape),
                BEST_LEVEL(pool_loops)->of[dtype], op};
    if (x->kind == MOTH_KIND_TENSOR)
        MOTH_TRY(dense_read(call, strided_of(x->tensor), dtype, &work.x));
    if (op->backward)
        MOTH_TRY(dense_read(call, strided_of(first), dtype, &work.grad));
    MOTH_TRY(dense_start(call, strided_of(result), dtype, &work.result));
    cpu_for_ranges(call, work.shape.planes, LANES * grain_for(in->numel / work.shape.planes * LANES),
                   pool_planes, &work);
    dense_finish(call, &work.result);
    return MOTH_OK;
}

#define POOLING(op, ...) KERNEL(op, pool, (&(const pooling){__VA_ARGS__}))

const moth_kernel_options cpu_pooling_kernels[] = {
    POOLING("max_pool2d", POOLING_MAX, POOL_MAX, false),
    POOLING("max_pool2d_backward", POOLING_MAX, POOL_MAX_BACKWARD, true),
    POOLING("avg_pool2d", POOLING_AVERAGE, POOL_AVERAGE, false),
    POOLING("avg_pool2d_backward", POOLING_AVERAGE, POOL_AVERAGE_BACKWARD, true),
    POOLING("adaptive_avg_pool2d", POOLING_ADAPTIVE, POOL_AVERAGE, false),
    POOLING("adaptive_avg_pool2d_backward", POOLING_ADAPTIVE, POOL_AVERAGE_BACKWARD, true),
    {0},
};

/* Attention, a block of queries at a time, so that only that block's scores are in memory. The operands are
 * read where they lie, with any strides, such as those of a slice of a cache. */
#include "cpu/dense.h"
#include "cpu/lockstep/lockstep.h"

#include <math.h>
#include <string.h>

enum { BLOCK_ROWS = 96 }; /* queries, which share the cost of packing the keys */

/* A matrix for each head. */
typedef struct stack {
    char *data;
    int64_t size; /* of an element */
    int64_t strides[MOTH_MAX_DIMS];
} stack;

typedef struct job {
    const row_loops *loops;
    product_loop product;
    const moth_tensor *like; /* the query, for its shape */
    int row_dim;             /* of the queries, which the heads' dimensions precede */
    stack query, key, value, mask, grad;
    dense results[3];
    int64_t heads, queries, keys, features, values;
    int64_t size; /* of an element */
    double scale;
    bool causal;
    bool hides; /* some keys, by causality or by a mask */
} job;

/* The queries from `first` of one head, which see no keys past `keys`. */
typedef struct block {
    int64_t head, first, rows, keys;
} block;

/* Lays `x` over the dimensions of the query. If it must be converted, what it repeats is converted once. */
static moth_status read_stack(moth_call *call, const job *work, const moth_tensor *x, moth_dtype dtype,
                              stack *self) {
    *self = (stack){x->data, moth_dtype_size(dtype)};
    int64_t shape[MOTH_MAX_DIMS], *strides = self->strides + work->like->ndim - x->ndim, count = 1;
    for (int d = x->ndim - 1; d >= 0; count *= shape[d--]) {
        shape[d] = x->strides[d] ? x->shape[d] : smaller(x->shape[d], 1);
        strides[d] = shape[d] == 1 ? 0 : x->dtype == dtype ? x->strides[d] : count;
    }
    if (x->dtype != dtype) {
        dense converted;
        MOTH_TRY(
            dense_read(call, strided_make(x->data, x->dtype, x->ndim, shape, x->strides), dtype, &converted));
        self->data = converted.data;
    }
    return MOTH_OK;
}

/* The matrix of a head, from `row` on. */
static matrix matrix_of(const job *work, const stack *self, int64_t head, int64_t row) {
    int last = work->like->ndim - 1;
    int64_t offset = row * self->strides[last - 1];
    for (int d = work->row_dim - 1; d >= 0; head /= work->like->shape[d--])
        offset += head % work->like->shape[d] * self->strides[d];
    return (matrix){self->data + offset * self->size, self->strides[last - 1], self->strides[last]};
}

static matrix result_of(const dense *result, int64_t row, int64_t columns) {
    return (matrix){dense_at(result, row * columns), columns, 1};
}

static matrix transposed(matrix self) {
    return (matrix){self.data, self.column_stride, self.row_stride};
}

/* c is contiguous. */
static void multiply(const job *work, matrix c, matrix a, matrix b, int64_t m, int64_t k, bool accumulate) {
    if (k > 0 && m > 0 && c.row_stride > 0)
        work->product(c, a, b, m, c.row_stride, k, accumulate);
    else if (!accumulate)
        memset(c.data, 0, (size_t)(m * c.row_stride * work->size));
}

/* c = weights b, in which a weight of 0 hides its row of b. The product makes NaN of a hidden row that is not
 * finite, so a result that has a NaN is made again without those rows. */
static void multiply_visible(const job *work, matrix c, matrix weights, matrix b, block part) {
    multiply(work, c, weights, b, part.rows, part.keys, false);
    if (!work->hides || !work->loops->has_nan(c.data, part.rows * c.row_stride))
        return;
    for (int64_t row = 0; row < part.rows; row++)
        work->loops->weigh_rows(c.data + row * c.row_stride * work->size,
                                weights.data + row * part.keys * work->size, part.keys, b.data, b.row_stride,
                                b.column_stride, c.row_stride);
}

static block block_of(const job *work, int64_t head, int64_t first) {
    int64_t rows = smaller(BLOCK_ROWS, work->queries - first);
    return (block){head, first, rows, work->causal ? smaller(work->keys, first + rows) : work->keys};
}

/* How much each query of a block attends to each key. */
static matrix weights_of(const job *work, block part, void *memory) {
    matrix weights = {memory, part.keys, 1};
    multiply(work, weights, matrix_of(work, &work->query, part.head, part.first),
             transposed(matrix_of(work, &work->key, part.head, 0)), part.rows, work->features, false);
    for (int64_t row = 0; row < part.rows; row++) {
        char *scores = weights.data + row * part.keys * work->size;
        int64_t seen = work->causal ? smaller(part.keys, part.first + row + 1) : part.keys;
        matrix mask =
            work->mask.size ? matrix_of(work, &work->mask, part.head, part.first + row) : (matrix){0};
        work->loops->mask(scores, work->scale, mask.data, mask.column_stride, work->mask.size == 1, seen);
        work->loops->softmax(scores, scores, seen, true);
        memset(scores + seen * work->size, 0, (size_t)((part.keys - seen) * work->size));
    }
    return weights;
}

static void attend_block(const void *data, int64_t index, void *scratch) {
    const job *work = data;
    int64_t blocks = divide_up(work->queries, BLOCK_ROWS);
    block part = block_of(work, index / blocks, index % blocks * BLOCK_ROWS);
    multiply_visible(work, result_of(&work->results[0], part.head * work->queries + part.first, work->values),
                     weights_of(work, part, scratch), matrix_of(work, &work->value, part.head, 0), part);
}

static void attend_head_backward(const void *data, int64_t head, void *scratch) {
    const job *work = data;
    matrix of_key = result_of(&work->results[1], head * work->keys, work->features);
    matrix of_value = result_of(&work->results[2], head * work->keys, work->values);
    memset(of_key.data, 0, (size_t)(work->keys * work->features * work->size));
    memset(of_value.data, 0, (size_t)(work->keys * work->values * work->size));
    for (int64_t first = 0; first < work->queries; first += BLOCK_ROWS) {
        block part = block_of(work, head, first);
        matrix weights = weights_of(work, part, scratch), grad = matrix_of(work, &work->grad, head, first);
        matrix of_scores = {weights.data + part.rows * part.keys * work->size, part.keys, 1};
        multiply(work, of_value, transposed(weights), grad, part.keys, part.rows, true);
        multiply(work, of_scores, grad, transposed(matrix_of(work, &work->value, head, 0)), part.rows,
                 work->values, false);
        if (work->hides)
            work->loops->clear_hidden(of_scores.data, weights.data, part.rows * part.keys);
        for (int64_t row = 0, at = 0; row < part.rows; row++, at += part.keys * work->size)
            work->loops->softmax_backward(of_scores.data + at, of_scores.data + at, weights.data + at,
                                          part.keys, work->scale);
        multiply_visible(work, result_of(&work->results[0], head * work->queries + first, work->features),
                         of_scores, matrix_of(work, &work->key, head, 0), part);
        multiply(work, of_key, transposed(of_scores), matrix_of(work, &work->query, head, first), part.keys,
                 part.rows, true);
    }
}

/* `args` are those of attention. */
static moth_status read_operands(moth_call *call, const moth_value *args, moth_dtype dtype, job *work) {
    const moth_tensor *query = args[0].tensor, *value = args[2].tensor;
    int last = query->ndim - 1;
    *work = (job){row_loops_for(call, dtype),
                  product_loop_for(call, dtype),
                  query,
                  last - 1,
                  .heads = 1,
                  .queries = query->shape[last - 1],
                  .keys = value->shape[last - 1],
                  .features = query->shape[last],
                  .values = value->shape[last],
                  .size = moth_dtype_size(dtype),
                  .scale = args[5].real,
                  .causal = args[4].boolean,
                  .hides = args[4].boolean || args[3].kind == MOTH_KIND_TENSOR};
    for (int d = 0; d < last - 1; d++)
        work->heads *= query->shape[d];
    MOTH_TRY(read_stack(call, work, query, dtype, &work->query));
    MOTH_TRY(read_stack(call, work, args[1].tensor, dtype, &work->key));
    MOTH_TRY(read_stack(call, work, value, dtype, &work->value));
    if (args[3].kind != MOTH_KIND_TENSOR)
        return MOTH_OK;
    return read_stack(call, work, args[3].tensor, args[3].tensor->dtype == MOTH_BOOL ? MOTH_BOOL : dtype,
                      &work->mask);
}

/* Heads that have one query each and share their keys and values, as in decoding with grouped queries, become
 * the queries of one head. The keys and values are then read once. */
static void join_heads(job *work) {
    int rows = work->row_dim, heads = rows - 1;
    if (work->queries > 1 || work->causal || heads < 0 || work->key.strides[heads] ||
        work->value.strides[heads])
        return;
    work->row_dim = heads;
    work->queries = work->like->shape[heads];
    work->heads /= work->queries;
    work->query.strides[rows] = work->query.strides[heads];
    work->mask.strides[rows] = work->mask.strides[heads];
}

static moth_status attention(moth_call *call) {
    bool backward = call->data != NULL;
    int results = backward ? 3 : 1;
    int64_t elements = 0;
    for (int i = 0; i < results; i++)
        elements += call->results[i].tensor->numel;
    if (elements == 0)
        return MOTH_OK;
    moth_dtype dtype = computing_dtype(call->args[0].tensor->dtype);
    job work;
    MOTH_TRY(read_operands(call, call->args + backward, dtype, &work));
    if (backward)
        MOTH_TRY(read_stack(call, &work, call->args[0].tensor, dtype, &work.grad));
    else
        join_heads(&work);
    for (int i = 0; i < results; i++)
        MOTH_TRY(dense_start(call, strided_of(call->results[i].tensor), dtype, &work.results[i]));
    /* The keys count as a power of two, or else a growing cache would leave scratch memory of every size in
     * the pool. */
    double scores = (double)smaller(BLOCK_ROWS, work.queries) * exp2(ceil(log2((double)work.keys)));
    int threads = threads_for(call, (double)(work.heads * (work.queries + FEW_ROWS)) * (double)work.keys *
                                        (double)(work.features + work.values));
    MOTH_TRY(cpu_for_tasks(call, work.heads * (backward ? 1 : divide_up(work.queries, BLOCK_ROWS)), threads,
                           (1 + backward) * scores * (double)work.size,
                           backward ? attend_head_backward : attend_block, &work));
    for (int i = 0; i < results; i++)
        dense_finish(call, &work.results[i]);
    return MOTH_OK;
}

const moth_kernel_options cpu_attention_kernels[] = {
    KERNEL("attention", attention, NULL),
    KERNEL("attention_backward", attention, "backward"),
    {0},
};

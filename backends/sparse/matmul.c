/* The product of a sparse matrix and a strided tensor, on either side. */
#include "coo.h"

#include <string.h>

enum {
    TASK_PRODUCT = 1 << 18, /* multiplications, from which a second thread is worth waking */
    AT_ONCE = 4,            /* terms that are added to a row in one pass */
    AHEAD = 8,              /* terms, for which a row of the strided factor has time to arrive */
    LINE = 64,              /* of the cache, in bytes; a shorter row is not worth fetching ahead */
    FETCHED = 4 * LINE,     /* bytes of a row, after which the processor follows it by itself */
    CHUNK = 1 << 24         /* the most elements that a product by strided ops holds at once */
};

/* out[rows[i]] += values[i] * dense[columns[i]], for each i in turn. The matrices are contiguous. */
typedef struct product {
    moth_tensor *out, *dense;
    moth_tensor *rows, *columns, *values;
    bool is_sorted; /* by row */
    int64_t tasks;  /* each has its own rows of `out`, so any number of them gives the same bits */
} product;

/* Of the elements from `start` to `end`, adds the terms of those whose rows are from `low` to `high`. */
typedef struct share {
    int64_t start, end, low, high;
} share;

/* The processor cannot foresee which row comes next. */
static inline void fetch(const void *row, int64_t bytes) {
    for (int64_t offset = 0; offset < bytes && offset < FETCHED; offset += LINE)
        __builtin_prefetch((const char *)row + offset);
}

#define T float
#define NAME(name) name##_float
#include "typed_product.h"
#define T double
#define NAME(name) name##_double
#include "typed_product.h"

/* How many of the sorted rows are below `row`. */
static int64_t count_below(const moth_tensor *rows, int64_t row) {
    int64_t low = 0, high = rows->numel;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (((const int64_t *)rows->data)[middle] < row)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void run_task(void *data, int64_t index) {
    const product *job = data;
    int64_t height = job->out->shape[0], each = (height + job->tasks - 1) / job->tasks;
    int64_t above = index * each < height ? index * each : height;
    share own = {0, job->values->numel, above + 1, above + each < height ? above + each : height};
    if (job->is_sorted) {
        own.start = count_below(job->rows, own.low);
        own.end = count_below(job->rows, own.high + 1);
    }
    size_t row_bytes = (size_t)(job->out->shape[1] * moth_dtype_size(job->out->dtype));
    memset((char *)job->out->data + (size_t)above * row_bytes, 0, (size_t)(own.high - above) * row_bytes);
    (job->out->dtype == MOTH_FLOAT32 ? add_terms_float : add_terms_double)(job, own);
}

/* Unless the rows are sorted, each task reads them all, so there are no more tasks than threads. */
static void multiply_on_host(const moth_call *call, product job) {
    double worth = (double)job.values->numel * (double)job.out->shape[1] / TASK_PRODUCT;
    int most = moth_call_threads(call) * (job.is_sorted ? 4 : 1);
    job.tasks = worth < 1 ? 1 : worth < most ? (int64_t)worth : most;
    moth_call_parallel(call, job.tasks, run_task, &job);
}

static void multiply_by_ops(steps *outer, product job) {
    int64_t chunk = CHUNK / job.out->shape[1] + 1;
    CALL(outer, "fill_", TENSOR(job.out), INT(0));
    for (int64_t done = 0; done < job.values->numel && !outer->status; done += chunk) {
        steps work = {outer->call};
        moth_value first = INT(done + 1), last = INT(done + chunk);
        moth_tensor *rows = RUN(&work, "slice", TENSOR(job.rows), INT(1), first, last);
        moth_tensor *columns = RUN(&work, "slice", TENSOR(job.columns), INT(1), first, last);
        moth_tensor *values = RUN(&work, "slice", TENSOR(job.values), INT(1), first, last);
        moth_tensor *terms = RUN(&work, "index_select", TENSOR(job.dense), INT(1), TENSOR(columns));
        CALL(&work, "mul_", TENSOR(terms), TENSOR(RUN(&work, "unsqueeze", TENSOR(values), INT(2))));
        CALL(&work, "index_add_", TENSOR(job.out), INT(1), TENSOR(rows), TENSOR(terms));
        outer->status = steps_end(&work);
    }
}

static moth_tensor *as_matrix(steps *work, moth_tensor *x, int64_t width) {
    int64_t shape[] = {x->shape[0], width};
    return RUN(work, "view", TENSOR(x), INTS(shape, 2));
}

/* The strided factor and the result both get the dimension that meets the sparse factor to the front, and the
 * rest is one wide row. The 16-bit floats are summed as float32. */
static moth_status matmul(moth_call *call, moth_tensor *a, moth_tensor *b) {
    bool on_left = is_sparse(&call->args[0]);
    moth_tensor *sparse = on_left ? a : b, *dense = on_left ? b : a, *out = call->results[0].tensor;
    if (on_left && is_sparse(&call->args[1]))
        return moth_fail(call, "cannot multiply two sparse tensors; convert one with :to_dense()");
    if (sparse->ndim != 2)
        return moth_fail(call, "a sparse factor must be 2-d, got %d-d", sparse->ndim);
    if (out->numel == 0)
        return MOTH_OK;
    steps work = {call};
    coo parts = coo_of(sparse);
    moth_value met = INT(on_left && dense->ndim > 1 ? -2 : -1);
    moth_dtype dtype = moth_dtype_size(out->dtype) == 2 ? MOTH_FLOAT32 : out->dtype;
    int64_t width = out->numel / sparse->shape[!on_left];
    dense = RUN(&work, "to", TENSOR(RUN(&work, "transpose", TENSOR(dense), INT(1), met)), DTYPE(dtype));
    out = RUN(&work, "transpose", TENSOR(out), INT(1), met);
    moth_tensor *sums =
        out->contiguous && out->dtype == dtype
            ? out
            : RUN(&work, "empty", INTS(out->shape, out->ndim), DTYPE(dtype), DEVICE(out->device));
    product job = {as_matrix(&work, sums, width),
                   as_matrix(&work, RUN(&work, "contiguous", TENSOR(dense)), width),
                   RUN(&work, "select", TENSOR(parts.indices), INT(1), INT(on_left ? 1 : 2)),
                   RUN(&work, "select", TENSOR(parts.indices), INT(1), INT(on_left ? 2 : 1)),
                   RUN(&work, "to", TENSOR(parts.values), DTYPE(dtype)),
                   .is_sorted = parts.coalesced && on_left};
    if (work.status)
        return steps_end(&work);
    if (moth_device_index(out->device) < 0 && moth_dtype_is_float(dtype))
        multiply_on_host(call, job);
    else
        multiply_by_ops(&work, job);
    if (sums != out)
        CALL(&work, "copy_", TENSOR(out), TENSOR(sums));
    return steps_end(&work);
}

/* Of the built-in kernels only the typed ones may call ops, as the FFI runs the others. */
MOTH_TYPED_KERNEL(typed_matmul, matmul, TENSOR, TENSOR);

const moth_kernel_options sparse_matmul = {"matmul", .source = MOTH_SOURCE, .typed = &typed_matmul};

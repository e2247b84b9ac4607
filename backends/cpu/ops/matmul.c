/* Matrix products, cut into tiles for the threads. A tile goes to BLAS, to the loops of products.h or, if its
 * right side has 16-bit floats, to those that read it where it lies. */
#include "cpu/blas.h"
#include "cpu/dense.h"
#include "cpu/layer/layer.h"
#include "cpu/lockstep/lockstep.h"
#include "cpu/simd/pair_products.h"
#include "cpu/simd/products.h"

#include <limits.h>
#include <string.h>

enum {
    TASK_PRODUCT = 1 << 21, /* multiplications, from which a second thread is worth waking */
    TASK_WEIGHTS = 1 << 17, /* the same, for a product of few rows, in elements of its right side */
    MAX_PIECES = 16,        /* that such a product's sums are split into */
    MIN_DEPTH = 16,         /* of a piece, for each row, so that it outweighs adding its result */
    TILE = 512,             /* smaller tiles would pack the factors too often */
    WIDE_TILE = 4096        /* for few rows: a row of it stays in the first cache */
};

/* A stack of matrices. The last two dimensions are rows and columns. */
typedef struct factor {
    char *data;
    moth_dtype dtype;
    int ndim;
    int64_t shape[MOTH_MAX_DIMS], strides[MOTH_MAX_DIMS];
} factor;

typedef enum method { BY_LOOPS, BY_BLAS, BY_PAIRS, BY_LOCKSTEP } method;

typedef struct product {
    factor a, b;
    char *out;
    moth_dtype dtype;
    int size; /* of an element */
    int64_t batch, m, n, k;
    int64_t tile_m, tile_n, tiles_m, tiles_n;
    int64_t tiles, grain; /* in all, and in a task */
    int64_t pieces;       /* of k. The first goes to `out`, and the others to `partial` */
    char *partial;
    method by;
    product_loop loop;
    bool accumulate;
} product;

static void transpose(factor *self) {
    int row = self->ndim - 2, column = row + 1;
    int64_t rows = self->shape[row], row_stride = self->strides[row];
    self->shape[row] = self->shape[column];
    self->strides[row] = self->strides[column];
    self->shape[column] = rows;
    self->strides[column] = row_stride;
}

/* A vector becomes one row. */
static factor factor_of(const moth_tensor *x) {
    factor self = {x->data, x->dtype, x->ndim > 1 ? x->ndim : 2, {1}, {0}};
    for (int d = 0; d < x->ndim; d++) {
        self.shape[self.ndim - x->ndim + d] = x->shape[d];
        self.strides[self.ndim - x->ndim + d] = x->strides[d];
    }
    return self;
}

/* Whether dimension `inner` is contiguous, with `outer` stepping over it. If so, tidies strides that are
 * moot. */
static bool runs_along(factor *self, int inner, int outer) {
    int64_t *shape = self->shape, *strides = self->strides;
    if ((shape[inner] > 1 && strides[inner] != 1) || (shape[outer] > 1 && strides[outer] < shape[inner]))
        return false;
    strides[inner] = 1;
    strides[outer] = shape[outer] > 1 ? strides[outer] : shape[inner];
    return true;
}

/* Copies a factor unless it is of this dtype and has contiguous rows or, if allowed, columns. */
static moth_status make_usable(moth_call *call, factor *self, moth_dtype dtype, bool columns_will_do) {
    int column = self->ndim - 1, row = column - 1;
    bool has_rows = runs_along(self, column, row),
         has_columns = !has_rows && columns_will_do && runs_along(self, row, column);
    if (self->dtype == dtype && (has_rows || has_columns))
        return MOTH_OK;
    if (has_columns) /* the copy keeps their order */
        transpose(self);
    strided source = strided_make(self->data, self->dtype, self->ndim, self->shape, self->strides);
    int64_t count = 1;
    for (int d = column; d >= 0; count *= self->shape[d--])
        self->strides[d] = count;
    void *copy;
    MOTH_TRY(strided_dense(call, &source, count, dtype, &copy));
    self->data = copy;
    self->dtype = dtype;
    if (has_columns)
        transpose(self);
    return MOTH_OK;
}

/* Against a single matrix, a stack whose rows are evenly spaced is one tall matrix. */
static void merge_rows(factor *self) {
    strided rows = strided_make(NULL, MOTH_UINT8, self->ndim - 1, self->shape, self->strides);
    int last = self->ndim - 1;
    if (rows.ndim == 1)
        *self = (factor){self->data,
                         self->dtype,
                         2,
                         {rows.shape[0], self->shape[last]},
                         {rows.steps[0], self->strides[last]}};
}

static int64_t batch_size(const factor *self, int back) {
    return back + 2 <= self->ndim ? self->shape[self->ndim - 2 - back] : 1;
}

/* The part from `row` and `column` on of the matrix that `self` brings to product number `item`. */
static matrix matrix_at(const product *job, const factor *self, int64_t item, int64_t row, int64_t column) {
    const int64_t *strides = self->strides + self->ndim - 2;
    int64_t offset = row * strides[0] + column * strides[1];
    for (int back = 1; item > 0; back++) {
        int64_t own = batch_size(self, back),
                size = own > 1 ? own : batch_size(self == &job->a ? &job->b : &job->a, back);
        offset += own > 1 ? item % size * strides[-back] : 0;
        item /= size;
    }
    return (matrix){self->data + offset * moth_dtype_size(self->dtype), strides[0], strides[1]};
}

static void multiply_narrow(const product *job, matrix c, matrix a, matrix b, int64_t m, int64_t n, int64_t k,
                            bool accumulate, void *scratch) {
    bool has_rows = b.column_stride == 1 && (b.row_stride != 1 || n > 1);
    narrow_matrix right = {b.data, 2 * (has_rows ? b.row_stride : b.column_stride),
                           narrow_format_of(job->b.dtype), has_rows};
    if (HAS_PAIRS && job->by == BY_PAIRS)
        bfloat16_pairs_multiply(c, a, right, m, n, k, accumulate);
    else
        narrow_multiply(c, a, right, m, n, k, accumulate, scratch);
}

static void multiply_tile(const product *job, int64_t task, void *scratch) {
    int64_t piece = task % job->pieces, tile = task / job->pieces,
            item = tile / (job->tiles_m * job->tiles_n);
    int64_t row = tile / job->tiles_n % job->tiles_m * job->tile_m,
            column = tile % job->tiles_n * job->tile_n;
    int64_t m = smaller(job->tile_m, job->m - row), n = smaller(job->tile_n, job->n - column);
    int64_t first = piece * job->k / job->pieces, k = (piece + 1) * job->k / job->pieces - first;
    matrix a = matrix_at(job, &job->a, item, row, first), b = matrix_at(job, &job->b, item, first, column);
    char *out = piece ? job->partial : job->out;
    matrix c = {out + (((piece ? piece - 1 : item) * job->m + row) * job->n + column) * job->size, job->n, 1};
    bool accumulate = job->accumulate && piece == 0;
    if (HAS_BLAS && job->by == BY_BLAS)
        blas_multiply(job->dtype, c, a, b, (int)m, (int)n, (int)k, accumulate);
    else if (is_narrow(job->b.dtype))
        multiply_narrow(job, c, a, b, m, n, k, accumulate, scratch);
    else
        job->loop(c, a, b, m, n, k, accumulate);
}

/* The bytes from a factor's matrix to its next one along the last dimension of the batch. */
static int64_t batch_step(const factor *self) {
    return batch_size(self, 1) > 1 ? self->strides[self->ndim - 3] * moth_dtype_size(self->dtype) : 0;
}

/* Where each tile is a whole small product, it steps from one to the next, as finding one takes divisions. */
static void multiply_tiles(const void *data, int64_t start, int64_t end) {
    const product *job = data;
    if (!IS_FOR_SPEED || job->by == BY_BLAS || job->tiles > job->batch) {
        for (int64_t tile = start; tile < end; tile++)
            multiply_tile(job, tile, NULL);
        return;
    }
    int64_t run = batch_size(batch_size(&job->a, 1) > 1 ? &job->a : &job->b, 1);
    int64_t a_step = batch_step(&job->a), b_step = batch_step(&job->b), c_step = job->m * job->n * job->size;
    for (int64_t count; (count = smaller(run - start % run, end - start)) > 0; start += count) {
        matrix a = matrix_at(job, &job->a, start, 0, 0), b = matrix_at(job, &job->b, start, 0, 0);
        for (int64_t i = 0; i < count; i++)
            job->loop((matrix){job->out + (start + i) * c_step, job->n, 1},
                      (matrix){a.data + i * a_step, a.row_stride, a.column_stride},
                      (matrix){b.data + i * b_step, b.row_stride, b.column_stride}, job->m, job->n, job->k,
                      job->accumulate);
    }
}

static void multiply_narrow_tiles(const void *data, int64_t task, void *scratch) {
    const product *job = data;
    for (int64_t tile = task * job->grain; tile < smaller((task + 1) * job->grain, job->tiles); tile++)
        multiply_tile(job, tile, scratch);
}

/* BLAS packs both factors, which pays only if they are large and each element is used many times. */
static bool suits_blas(const product *job) {
    enum { SMALL_RIGHT = 64 * 64, SMALL_SIDE = 256 };
    int64_t most_rows = BEST_LEVEL(products)->most_rows[job->b.dtype];
    if (most_rows == 0 || job->m <= most_rows || job->k * job->n <= SMALL_RIGHT)
        return false;
    const int64_t *a = job->a.strides + job->a.ndim - 2, *b = job->b.strides + job->b.ndim - 2;
    if (b[1] == 1 && job->m <= SMALL_SIDE && job->n <= SMALL_SIDE && job->k <= SMALL_SIDE)
        return false;
    return (job->m | job->n | job->k | a[0] | a[1] | b[0] | b[1]) <= INT_MAX;
}

/* The left side must have contiguous rows, and transposing one pays only against many columns. */
static bool suits_pairs(const product *job) {
    enum { LEAST_TERMS = 8, MANY_COLUMNS = 128 };
    return cpu_pairs == PAIRS_OF_BFLOAT16 && job->b.dtype == MOTH_BFLOAT16 && job->m >= LEAST_BFLOAT16_ROWS &&
           job->k >= LEAST_TERMS && job->n >= (job->a.strides[job->a.ndim - 1] == 1 ? LANES : MANY_COLUMNS);
}

/* Cuts a side into even tiles that start at whole vectors. */
static int64_t tile_size(int64_t size, int64_t tiles) {
    return smaller(divide_up(divide_up(size, tiles), LANES) * LANES, size);
}

/* With few rows, a task gets a stretch of the right side that is contiguous, or nearly: some of its columns
 * if those are contiguous, and otherwise a piece of k. Gives the number of tiles across. */
static int64_t cut_right_side(product *job) {
    if ((job->b.strides[job->b.ndim - 2] == 1 && job->n > LANES) || job->by == BY_LOCKSTEP)
        return column_tiles(job->n, job->k);
    int64_t across = divide_up(job->n, WIDE_TILE), width = job->n / across;
    for (int64_t depth = job->k / 2; job->batch == 1 && 2 * job->pieces * across <= MAX_PIECES; depth /= 2) {
        if (depth * width < TASK_WEIGHTS || depth < MIN_DEPTH * job->m)
            break;
        job->pieces *= 2;
    }
    return across;
}

/* Gives how many tiles make a task. Tiles depend on the shapes alone, so that any number of threads gives the
 * same bits. */
static int64_t cut_tiles(product *job) {
    job->pieces = 1;
    int64_t down = divide_up(job->m, TILE),
            across = job->m > FEW_ROWS ? divide_up(job->n, TILE) : cut_right_side(job);
    bool is_one = job->batch * down * across * job->pieces == 1;
    if (is_one && (double)(job->m * job->n) * (double)job->k >= 2.0 * TASK_PRODUCT)
        *(job->m > job->n ? &down : &across) = 2;
    job->tile_m = tile_size(job->m, down);
    job->tile_n = tile_size(job->n, across);
    if (is_narrow(job->b.dtype) && job->m > FEW_ROWS)
        job->tile_n = smaller(narrow_tile_columns(job->tile_m, job->n, job->k), job->n);
    job->tiles_m = divide_up(job->m, job->tile_m);
    job->tiles_n = divide_up(job->n, job->tile_n);
    /* A thin tile takes as long as a full one. */
    int64_t rows = job->tile_m > FEW_ROWS ? job->tile_m : FEW_ROWS;
    int64_t columns = job->tile_n > LANES ? job->tile_n : LANES;
    return divide_up(divide_up(TASK_PRODUCT, rows * columns), job->k / job->pieces);
}

static moth_status run_tiles(moth_call *call, product *job) {
    job->grain = cut_tiles(job);
    job->tiles = job->batch * job->tiles_m * job->tiles_n * job->pieces;
    void *partial = NULL;
    if (job->pieces > 1)
        MOTH_TRY(moth_call_scratch(call, (job->pieces - 1) * job->m * job->n, job->size, &partial));
    job->partial = partial;
    if (is_narrow(job->b.dtype))
        MOTH_TRY(cpu_for_uncleared_tasks(call, divide_up(job->tiles, job->grain), moth_call_threads(call),
                                         NARROW_SCRATCH_BYTES, multiply_narrow_tiles, job));
    else
        cpu_for_ranges(call, job->tiles, job->grain, multiply_tiles, job);
    for (int64_t i = 0, count = job->m * job->n; i < job->pieces - 1; i++)
        cpu_add_into(job->dtype, job->out, job->partial + i * count * job->size, count);
    return MOTH_OK;
}

/* Turns a b into its transpose. */
static void swap_sides(product *job) {
    factor left = job->b;
    job->b = job->a;
    job->a = left;
    transpose(&job->a);
    transpose(&job->b);
}

/* Chooses the method, and converts the factors that it cannot read. */
static moth_status prepare(moth_call *call, product *job) {
    moth_dtype stored = in_lockstep(call) ? job->dtype : job->b.dtype;
    job->loop = product_loop_for(call, job->dtype);
    MOTH_TRY(make_usable(call, &job->b, is_narrow(stored) ? stored : job->dtype, true));
    if (HAS_PAIRS && is_narrow(stored) && suits_pairs(job)) {
        job->by = BY_PAIRS;
        return make_usable(call, &job->a, stored, false);
    }
    MOTH_TRY(make_usable(call, &job->a, job->dtype, job->m > FEW_ROWS));
    job->by = in_lockstep(call)                                 ? BY_LOCKSTEP
              : HAS_BLAS && suits_blas(job) && blas_is_usable() ? BY_BLAS
                                                                : BY_LOOPS;
    return job->by == BY_BLAS ? make_usable(call, &job->b, job->dtype, true) : MOTH_OK;
}

static moth_status multiply_into(moth_call *call, product *job, int64_t numel) {
    if (job->b.ndim == 2 && job->a.ndim > 2)
        merge_rows(&job->a);
    if (job->b.shape[job->b.ndim - 1] == 1) /* a column of results is also a row */
        swap_sides(job);
    job->m = job->a.shape[job->a.ndim - 2];
    job->n = job->b.shape[job->b.ndim - 1];
    job->batch = numel / (job->m * job->n);
    MOTH_TRY(prepare(call, job));
    if (job->by == BY_BLAS || is_narrow(job->b.dtype) || job->batch > 1 || numel > TASK_WEIGHTS / job->k)
        return run_tiles(call, job);
    matrix c = {job->out, job->n, 1}, a = matrix_at(job, &job->a, 0, 0, 0),
           b = matrix_at(job, &job->b, 0, 0, 0);
    job->loop(c, a, b, job->m, job->n, job->k, job->accumulate);
    return MOTH_OK;
}

/* Whether the weights are on the left, as those of a tall matrix by a few columns are. */
static bool has_weights_first(const product *job) {
    int64_t m = job->a.shape[job->a.ndim - 2], n = job->b.shape[job->b.ndim - 1];
    return n > 1 && n <= FEW_ROWS && m > FEW_ROWS && job->k >= BLOCK_LENGTH;
}

/* A stack of matrices that are stored transposed, in the order of `out`. */
static strided transposed_like(const moth_tensor *out, void *data, moth_dtype dtype) {
    int64_t strides[MOTH_MAX_DIMS];
    memcpy(strides, out->strides, (size_t)out->ndim * sizeof *strides);
    strides[out->ndim - 2] = 1;
    strides[out->ndim - 1] = out->shape[out->ndim - 2];
    return strided_make(data, dtype, out->ndim, out->shape, strides);
}

/* `bias` may be NULL. */
static moth_status multiply(moth_call *call, bool transpose_b, const moth_value *bias) {
    const moth_tensor *out = call->results[0].tensor;
    if (out->numel == 0)
        return MOTH_OK;
    product job = {factor_of(call->args[0].tensor), factor_of(call->args[1].tensor),
                   .dtype = computing_dtype(out->dtype)};
    if (transpose_b)
        transpose(&job.b);
    job.size = moth_dtype_size(job.dtype);
    job.k = job.a.shape[job.a.ndim - 1];
    job.accumulate = bias || job.k == 0;
    void *totals = out->data;
    if (job.dtype != out->dtype)
        MOTH_TRY(moth_call_scratch(call, out->numel, job.size, &totals));
    job.out = totals;
    strided computed = strided_flat(totals, job.dtype, out->numel);
    if (is_narrow(out->dtype) && has_weights_first(&job)) { /* only the right side is read where it lies */
        swap_sides(&job);
        computed = transposed_like(out, totals, job.dtype);
    }
    if (job.accumulate) {
        static const moth_value zero = {.kind = MOTH_KIND_INT};
        strided start = strided_broadcast(bias ? bias : &zero, out->ndim, out->shape, NULL);
        strided_copy(call, &computed, &start, out->numel);
    }
    if (job.k > 0)
        MOTH_TRY(multiply_into(call, &job, out->numel));
    if (totals != out->data) {
        strided narrow = strided_of(out);
        strided_copy(call, &narrow, &computed, out->numel);
    }
    return MOTH_OK;
}

/* The short way for a small product of contiguous vectors and matrices, where planning would take longer than
 * the arithmetic. It comes to the same loop. Gives false for any other call. */
static bool run_small(const moth_call *call, const moth_tensor *a, const moth_tensor *b, bool transpose_b,
                      const moth_tensor *bias) {
    const moth_tensor *out = call->results[0].tensor;
    if (b->ndim != 2 || !a->contiguous || !b->contiguous || computing_dtype(out->dtype) != out->dtype)
        return false;
    int64_t m = 1, n = b->shape[!transpose_b], k = b->shape[transpose_b];
    for (int d = 0; d < a->ndim - 1; d++)
        m *= a->shape[d];
    if (m < 1 || m > FEW_ROWS || n < 2 || k < 2 || b->numel > TASK_WEIGHTS / (m > 1 ? 32 : 1) ||
        (bias && (bias->numel != out->numel || !bias->contiguous)))
        return false;
    if (bias)
        memcpy(out->data, bias->data, (size_t)(out->numel * moth_dtype_size(out->dtype)));
    matrix right = {b->data, transpose_b ? 1 : n, transpose_b ? k : 1};
    product_loop_for(call, out->dtype)((matrix){out->data, n, 1}, (matrix){a->data, k, 1}, right, m, n, k,
                                       bias != NULL);
    return true;
}

static moth_status matmul(moth_call *call) {
    const moth_tensor *a = call->args[0].tensor, *b = call->args[1].tensor;
    if (b->ndim == 1 ? run_small(call, b, a, true, NULL) : run_small(call, a, b, false, NULL))
        return MOTH_OK;
    return layer_suits(call) ? layer_run_call(call) : multiply(call, b->ndim == 1, NULL);
}

static moth_status linear(moth_call *call) {
    const moth_tensor *bias = call->args[2].kind == MOTH_KIND_TENSOR ? call->args[2].tensor : NULL;
    if (run_small(call, call->args[0].tensor, call->args[1].tensor, true, bias))
        return MOTH_OK;
    return layer_suits(call) ? layer_run_call(call) : multiply(call, true, bias ? &call->args[2] : NULL);
}

const moth_kernel_options cpu_matmul_kernels[] = {
    KERNEL("matmul", matmul, NULL),
    KERNEL("linear", linear, NULL),
    {0},
};

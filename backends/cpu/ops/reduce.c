/* Reductions. The input is read as a matrix: a row for each result if its reduced dimensions lie innermost in
 * memory, and otherwise a column for each. Totals are kept in int64 or float64.
 *
 * In lockstep each result has a row, which is cut by its length alone. So its bits depend neither on the
 * strides nor on the other rows. */
#include "common/dims.h"
#include "cpu/convert.h"
#include "cpu/simd/fold_loops.h"
#include "cpu/simd/loops.h"
#include "cpu/strided.h"

#include <math.h>

/* When there are few results, each is split into at most this many pieces, for the threads to share. A piece
 * is long enough to outweigh the merging of its total. */
enum { MAX_PIECES = 64, MIN_PIECE = 256 };

/* Shorter runs of columns are quicker to gather than to fold one by one. */
enum { MIN_RUN = 16 };

enum { FEW_TERMS = 4 };

typedef union total {
    int64_t integer;
    double real;
} total;

typedef struct reduction {
    fold_id fold;
    strided in;
    bool by_rows, in_lockstep;
    int64_t results, length; /* how many results, and how many elements go into each */
    moth_dtype dtype, wide;
    int64_t group, groups; /* results in one task */
    int64_t piece, pieces; /* elements of one result in one task */
    total *totals;         /* pieces by results */
    int64_t *indices;      /* of max and min */
} reduction;

/* `in_order`: each result must meet its elements in a row, in the order of their indices. */
static reduction arrange(const moth_call *call, moth_dtype dtype, bool in_order) {
    const moth_tensor *x = call->args[0].tensor;
    unsigned reduced = reduced_dims(&call->args[1], x->ndim);
    reduction self = {.fold = *(const fold_id *)call->data, .by_rows = true, .results = 1, .length = 1};
    self.in_lockstep = moth_is_deterministic(call->context) && moth_dtype_is_float(dtype);
    in_order |= self.in_lockstep;
    int by_stride[MOTH_MAX_DIMS], order[MOTH_MAX_DIMS], count = 0;
    memory_order(x, by_stride);
    for (int i = 0; i < x->ndim; i++) {
        int d = by_stride[i];
        bool gone = reduced >> d & 1;
        *(gone ? &self.length : &self.results) *= x->shape[d];
        if (x->shape[d] > 1 && !in_order)
            self.by_rows = gone;
    }
    for (int pass = 0; pass < 2; pass++) {
        bool gone = pass == self.by_rows;
        for (int i = 0; i < x->ndim; i++) {
            int d = gone && !in_order ? by_stride[i] : i;
            if ((reduced >> d & 1) == gone)
                order[count++] = d;
        }
    }
    self.in = strided_broadcast(&call->args[0], x->ndim, x->shape, order);
    self.dtype = computing_dtype(dtype);
    self.wide = total_dtype(dtype);
    return self;
}

static const double IDENTITIES[FOLD_COUNT] = {
    [FOLD_PROD] = 1, [FOLD_MAX] = -INFINITY, [FOLD_MIN] = INFINITY, [FOLD_ALL] = 1};

static total identity(const reduction *self) {
    total start;
    convert_one(&start, self->wide, &IDENTITIES[self->fold], MOTH_FLOAT64);
    return start;
}

/* Folds columns where they lie, if they come in contiguous runs, as those of a middle dimension do. */
static bool fold_runs(const reduction *self, fold_loop loop, total *totals, int64_t first, int64_t rows,
                      int64_t columns) {
    const strided *in = &self->in;
    int64_t run = in->shape[in->ndim - 1], size = moth_dtype_size(self->dtype);
    if (self->by_rows || in->ndim == 1 || in->shape[0] != self->length || run < MIN_RUN ||
        !strided_direct(in, 0, run, self->dtype))
        return false;
    for (int64_t c = 0, count; (count = smaller(run - (first + c) % run, columns - c)) > 0; c += count)
        loop(totals + c, strided_direct(in, first + c, count, self->dtype), in->steps[0] / size, rows, count);
    return true;
}

/* Folds the part of the matrix in `rows` rows from `row` and `columns` columns from `column`. */
static void fold_tile(const reduction *self, total *totals, int64_t row, int64_t rows, int64_t column,
                      int64_t columns) {
    const typed_folds *typed = BEST_LEVEL(folds)->of[self->dtype];
    fold_loop loop = self->by_rows ? typed->rows[self->fold] : typed->columns[self->fold];
    int64_t width = self->by_rows ? self->length : self->results;
    int64_t first = row * width + column;
    const void *direct = strided_direct(&self->in, first, (rows - 1) * width + columns, self->dtype);
    if (direct && (!self->in_lockstep || columns <= BLOCK)) {
        loop(totals, direct, width, rows, columns);
        return;
    }
    if (fold_runs(self, loop, totals, first, rows, columns))
        return;
    int64_t at_once = columns == width && width <= BLOCK ? BLOCK / width : 1;
    block_buffer buffer;
    for (int64_t r = 0; r < rows; r += at_once) {
        int64_t height = smaller(at_once, rows - r);
        for (int64_t c = 0; c < columns; c += BLOCK) {
            int64_t count = smaller(BLOCK, columns - c), start = first + r * width + c;
            const void *in = strided_read(&self->in, start, height * count, self->dtype, &buffer);
            loop(totals + (self->by_rows ? r : c), in, count, height, count);
        }
    }
}

/* Adds up to FEW_TERMS in float32 and in their order, which gives the bits of a loop nest that unrolls them.
 */
static void add_few(const reduction *self, total *totals, int64_t first, int64_t results) {
    int64_t length = self->length, step = self->by_rows ? length : 1;
    block_buffer buffer;
    for (int64_t done = 0, count; (count = smaller(BLOCK / FEW_TERMS, results - done)) > 0; done += count) {
        float sums[BLOCK / FEW_TERMS] = {0};
        const float *rows = self->by_rows ? strided_read(&self->in, (first + done) * length, count * length,
                                                         MOTH_FLOAT32, &buffer)
                                          : NULL;
        for (int64_t k = 0; k < length; k++) {
            const float *terms = rows ? rows + k
                                      : strided_read(&self->in, k * self->results + first + done, count,
                                                     MOTH_FLOAT32, &buffer);
            for (int64_t i = 0; i < count; i++)
                sums[i] += terms[i * step];
        }
        for (int64_t i = 0; i < count; i++)
            totals[done + i].real = sums[i];
    }
}

static void fold_task(void *data, int64_t index) {
    const reduction *self = data;
    int64_t piece = index / self->groups, first = index % self->groups * self->group,
            start = piece * self->piece;
    int64_t results = smaller(self->group, self->results - first),
            length = smaller(self->piece, self->length - start);
    total *totals = self->totals + piece * self->results + first, empty = identity(self);
    for (int64_t i = 0; i < results; i++)
        totals[i] = empty;
    if (length > 0 && self->length <= FEW_TERMS && self->fold == FOLD_SUM && self->dtype == MOTH_FLOAT32)
        add_few(self, totals, first, results);
    else if (length > 0 && self->by_rows)
        fold_tile(self, totals, first, results, start, length);
    else if (length > 0)
        fold_tile(self, totals, start, length, first, results);
}

static moth_status fold(moth_call *call, reduction *self) {
    if (self->results == 0)
        return MOTH_OK;
    self->group = self->by_rows ? divide_up(GRAIN, self->length + 1) : 4 * (int64_t)BLOCK;
    self->groups = divide_up(self->results, self->group);
    int64_t wanted =
        smaller(smaller(self->group, self->results) * self->length / GRAIN, self->length / MIN_PIECE);
    self->pieces = self->in_lockstep ? smaller(self->length / GRAIN, MAX_PIECES)
                                     : smaller(wanted, MAX_PIECES / self->groups);
    self->pieces = self->pieces > 1 ? self->pieces : 1;
    self->piece = divide_up(self->length, self->pieces);
    void *memory;
    MOTH_TRY(moth_call_scratch(call, self->pieces * self->results, sizeof(total), &memory));
    self->totals = memory;
    moth_call_parallel(call, self->pieces * self->groups, fold_task, self);
    fold_loop merge = BEST_LEVEL(folds)->of[self->wide]->columns[self->fold];
    merge(self->totals, self->totals + self->results, self->results, self->pieces - 1, self->results);
    return MOTH_OK;
}

/* A float32 sum starts in float32, where it may overflow although its total fits. It is then made again,
 * though in lockstep not one of a few terms, which a loop nest would not. */
static moth_status fold_safely(moth_call *call, reduction *self) {
    MOTH_TRY(fold(call, self));
    bool finite = true;
    for (int64_t i = 0; self->dtype == MOTH_FLOAT32 && self->fold == FOLD_SUM && i < self->results; i++)
        finite &= isfinite(self->totals[i].real);
    if (finite || (self->in_lockstep && self->length <= FEW_TERMS))
        return MOTH_OK;
    const total *first = self->totals;
    self->dtype = MOTH_FLOAT64;
    MOTH_TRY(fold(call, self));
    for (int64_t i = 0; i < self->results; i++)
        self->totals[i] = isfinite(first[i].real) ? first[i] : self->totals[i];
    return MOTH_OK;
}

static moth_status store_totals(const moth_call *call, const reduction *self) {
    strided out = strided_of(call->results[0].tensor);
    strided_scatter(&out, 0, self->results, self->wide, self->totals);
    return MOTH_OK;
}

static inline float sum_of_few(const float *terms, int count) {
    float sum = 0;
    for (int k = 0; k < count; k++)
        sum += terms[k];
    return sum;
}

/* The short way for a few floats in contiguous rows, where planning would take longer than the loop. It gives
 * the same bits. Gives false for any other call, and for a sum that may have overflowed. */
static bool fold_few_rows(const moth_call *call, bool divides) {
    enum { MOST_ROWS = 16 };
    const moth_tensor *x = call->args[0].tensor, *out = call->results[0].tensor;
    unsigned reduced = reduced_dims(&call->args[1], x->ndim) | ~0U << x->ndim;
    if (!IS_FOR_SPEED || !x->contiguous || x->dtype < MOTH_FLOAT32 || x->dtype != out->dtype || !x->numel ||
        x->numel > BLOCK || out->numel > MOST_ROWS || out->numel == x->numel ||
        reduced + (reduced & -reduced))
        return false;
    fold_id fold = *(const fold_id *)call->data;
    int rows = (int)out->numel, length = (int)x->numel / rows;
    bool is_narrow = x->dtype == MOTH_FLOAT32;
    double totals[MOST_ROWS];
    for (int i = 0; i < rows; i++)
        totals[i] = IDENTITIES[fold];
    if (is_narrow && fold == FOLD_SUM && length <= FEW_TERMS) {
        for (int64_t i = 0; i < rows; i++)
            totals[i] = sum_of_few((const float *)x->data + i * length, length);
    } else {
        BEST_LEVEL(folds)->of[x->dtype]->rows[fold](totals, x->data, length, rows, length);
    }
    for (int i = 0; i < rows; i++) {
        double result = divides ? totals[i] / length : totals[i];
        if (!is_narrow)
            ((double *)out->data)[i] = result;
        else if (fold == FOLD_SUM && !isfinite(result))
            return false;
        else
            ((float *)out->data)[i] = (float)result;
    }
    return true;
}

/* For sum and prod, whose elements take the result's dtype first. A small integer is widened by the loop. */
static moth_status accumulate(moth_call *call) {
    if (fold_few_rows(call, false))
        return MOTH_OK;
    moth_dtype dtype = call->results[0].tensor->dtype;
    bool small_integers = dtype == MOTH_INT64 && call->args[0].tensor->dtype <= MOTH_INT32;
    reduction self = arrange(call, small_integers ? MOTH_INT32 : dtype, false);
    MOTH_TRY(fold_safely(call, &self));
    return store_totals(call, &self);
}

static moth_status mean(moth_call *call) {
    if (fold_few_rows(call, true))
        return MOTH_OK;
    reduction self = arrange(call, call->results[0].tensor->dtype, false);
    MOTH_TRY(fold_safely(call, &self));
    for (int64_t i = 0; i < self.results; i++)
        self.totals[i].real /= (double)self.length;
    return store_totals(call, &self);
}

static moth_status compare(moth_call *call) {
    if (fold_few_rows(call, false))
        return MOTH_OK;
    reduction self = arrange(call, call->args[0].tensor->dtype, false);
    MOTH_TRY(fold(call, &self));
    return store_totals(call, &self);
}

/* The first of equal extremes wins, and so does the first NaN. */
static inline bool beats(const reduction *self, total x, total best) {
    if (self->wide == MOTH_INT64)
        return self->fold == FOLD_MAX ? x.integer > best.integer : x.integer < best.integer;
    return !(isnan(best.real) | (self->fold == FOLD_MAX ? x.real <= best.real : x.real >= best.real));
}

/* Goes through `count` elements from `column` on, which may run over several rows. */
static void search_each(const reduction *self, int64_t row, int64_t column, int64_t count) {
    block_buffer buffer;
    const total *in = strided_read(&self->in, row * self->length + column, count, self->wide, &buffer);
    total best = self->totals[row];
    int64_t index = 0;
    for (int64_t i = 0; i < count; i++) {
        bool wins = (index == 0) | beats(self, in[i], best);
        column++;
        best.integer = wins ? in[i].integer : best.integer;
        index = wins ? column : index;
        if (column == self->length || i == count - 1) {
            self->totals[row] = best;
            self->indices[row++] = index;
            column = index = 0;
        }
    }
}

/* The vector loops find the extreme of each part of a long row, and only the best part is gone through. */
static void search_rows(const void *data, int64_t row, int64_t end) {
    enum { PART = 128, FEWEST_FLOATS = 32 };
    const reduction *self = data;
    for (const float *x; self->dtype == MOTH_FLOAT32 && self->length >= FEWEST_FLOATS && row < end &&
                         (x = strided_direct(&self->in, row * self->length, self->length, MOTH_FLOAT32));
         row++) {
        int64_t at = BEST_LEVEL(folds)->search(x, self->length, self->fold == FOLD_MIN);
        self->totals[row].real = x[at];
        self->indices[row] = at + 1;
    }
    for (int64_t rows; self->length <= PART && (rows = smaller(BLOCK / self->length, end - row)) > 0;
         row += rows)
        search_each(self, row, 0, rows * self->length);
    int64_t part = self->length / BLOCK >= 16 ? BLOCK : PART;
    for (total none = identity(self); row < end; row++) {
        total best = none;
        int64_t first = 0;
        for (int64_t column = 0; column < self->length; column += part) {
            total extreme = none;
            fold_tile(self, &extreme, row, 1, column, smaller(part, self->length - column));
            if (beats(self, extreme, best))
                best = extreme, first = column;
        }
        search_each(self, row, first, smaller(part, self->length - first));
    }
}

static moth_status search(moth_call *call) {
    reduction self = arrange(call, call->args[0].tensor->dtype, true);
    void *memory;
    MOTH_TRY(moth_call_scratch(call, self.results, sizeof(total), &memory));
    self.totals = memory;
    self.indices = call->results[1].tensor->data;
    cpu_for_ranges(call, self.results, divide_up(GRAIN, self.length), search_rows, &self);
    return store_totals(call, &self);
}

#define REDUCTION(op, kernel, fold) KERNEL(op, kernel, &(const fold_id){fold})

const moth_kernel_options cpu_reduce_kernels[] = {
    REDUCTION("sum", accumulate, FOLD_SUM), REDUCTION("prod", accumulate, FOLD_PROD),
    REDUCTION("mean", mean, FOLD_SUM),      REDUCTION("amax", compare, FOLD_MAX),
    REDUCTION("amin", compare, FOLD_MIN),   REDUCTION("any", compare, FOLD_ANY),
    REDUCTION("all", compare, FOLD_ALL),    REDUCTION("max", search, FOLD_MAX),
    REDUCTION("min", search, FOLD_MIN),     {0},
};

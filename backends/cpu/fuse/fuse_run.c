/* Running the instructions of a nest, block by block. See fuse.h. */
#include "cpu/convert.h"
#include "cpu/dense.h"
#include "cpu/simd/fold_loops.h"
#include "fuse.h"

#include <math.h>
#include <string.h>

/* As in a plain sum, so many float32 terms are added before their sum is added to a float64 total. */
enum { NARROW_TERMS = 8 };

/* With fewer totals than this, threads share each in pieces, whose count depends on the shape alone. */
enum { FEW_TOTALS = 256, MOST_PIECES = 32 };

typedef struct job {
    const fused *code;
    const nest *source;
    int axis;      /* that the tasks divide */
    int64_t share; /* of it, in each */
    int64_t tasks, pieces;
    double *totals;  /* by store, by piece, and as the layout says */
    bool is_careful; /* every term is added in float64 */
} job;

/* A thread's own memory, and where it is. */
typedef struct worker {
    const job *job;
    const fused *code;
    char *buffers;
    void **registers;
    char **addresses; /* by stream, of the block */
    int64_t *steps;   /* by stream, to the next block */
    double *totals;   /* of the first store, for this task */
    int64_t index[MOTH_MAX_DIMS];
    int64_t count, padded; /* elements in the block, and with those that fill its last vector */
} worker;

static char *buffer_of(const worker *self, const instruction *each) {
    return self->buffers + each->buffer * self->code->block * self->code->element_bytes;
}

static void fill(const instruction *of, void *buffer, const void *value, moth_dtype dtype, int64_t count) {
    int64_t converted;
    if (dtype != of->dtype || dtype == MOTH_BOOL) {
        convert_one(&converted, of->dtype, value, dtype);
        value = &converted;
    }
    if (of->size == 4)
        BEST_LEVEL(fuse_loops)->spaced[0](buffer, value, count);
    else
        convert_rows(&(plane){buffer, of->dtype, 0, of->size}, &(plane){(char *)value, of->dtype, 0, 0}, 1,
                     count);
}

/* ---- A block ----
 *
 * The loops take whole vectors, so that a result does not depend on its position. Past the end of a row they
 * read on, if that is still within the stream. Nothing is stored from there. */

static void load_copy(const worker *self, const instruction *each, char *into) {
    stream_read(&self->code->layout, self->code->streams, each->source, self->index, self->count, each->dtype,
                into);
    if (self->padded > self->count && into == buffer_of(self, each))
        fill(each, into + self->count * each->size, into, each->dtype, self->padded - self->count);
}

static inline void *load(const worker *self, const instruction *each, char *into) {
    char *address = self->addresses[each->source];
    const stream *from = &self->code->streams[each->source];
    if (each->motion == MOTION_DIRECT ? self->padded * each->size <= from->end - address
                                      : each->is_scalar && from->own.dtype == each->dtype)
        return address;
    if (each->motion == MOTION_FILLED)
        fill(each, into, address, from->own.dtype, each->is_scalar ? 1 : self->padded);
    else
        load_copy(self, each, into);
    return into;
}

static inline void run_instructions(const worker *self) {
    const fused *code = self->code;
    void **at = self->registers;
    bool is_whole = self->count == self->padded;
    for (const short *i = code->active; i < code->active + code->active_count; i++) {
        const instruction *each = &code->instructions[*i];
        char *out = each->is_at_home && is_whole ? self->addresses[each->home] : buffer_of(self, each);
        at[*i] = each->action == FUSE_LOAD ? load(self, each, out) : out;
        if (each->segment >= 0) {
            if (each->runs_at == *i)
                code->function(each->segment, at, code->parameters, self->padded);
        } else if (each->action == FUSE_APPLY) {
            const void *in[] = {at[each->in[0]], at[each->in[1]], at[each->in[2]], at[each->in[3]]};
            each->loop(out, in, &code->parameters[*i], self->padded);
        } else if (each->action == FUSE_CONVERT) {
            const instruction *from = &code->instructions[each->in[0]];
            converter_for(from->dtype, each->dtype)(&(plane){out, each->dtype, 0, each->size},
                                                    &(plane){at[each->in[0]], from->dtype, 0, from->size}, 1,
                                                    self->padded);
        }
    }
}

static const fold_id FOLDS[] = {[NEST_SUM] = FOLD_SUM, [NEST_MAX] = FOLD_MAX, [NEST_MIN] = FOLD_MIN};
static const double IDENTITIES[] = {[NEST_MAX] = -INFINITY, [NEST_MIN] = INFINITY};

static double *totals_of(const worker *self, int store) {
    const layout *where = &self->code->layout;
    double *totals = self->totals + store * self->job->pieces * where->totals;
    for (int d = 0; d < where->ndim; d++)
        totals += self->index[d] * where->total_steps[d];
    return totals;
}

static inline void store_block(const worker *self) {
    const fused *code = self->code;
    const nest *source = self->job->source;
    for (int i = 0; i < source->store_count; i++) {
        const nest_store *each = &source->stores[i];
        const instruction *from = &code->instructions[code->stored[i]];
        void *block = self->registers[code->stored[i]];
        if (each->fold == NEST_EACH && block != self->addresses[each->stream]) {
            stream_write(&code->layout, &code->streams[each->stream], self->index, self->count, from->dtype,
                         block);
        } else if (each->fold == NEST_SUM && !code->folds_rows && self->job->is_careful && from->size == 4) {
            for (int64_t k = 0; k < self->count; k++)
                *totals_of(self, i) += ((const float *)block)[k];
        } else if (each->fold != NEST_EACH && !code->folds_rows) {
            BEST_LEVEL(folds)->of[from->dtype]->rows[FOLDS[each->fold]](totals_of(self, i), block, 0, 1,
                                                                        self->count);
        }
    }
}

/* Adds the sums of the last few blocks to their totals, unless it `is_first`, and starts them again. */
static void pass_on_sums(const worker *self, bool is_first) {
    const nest *source = self->job->source;
    for (int i = 0; i < source->store_count; i++) {
        const instruction *sum = &self->code->instructions[self->code->stored[i]];
        nest_fold fold = source->stores[i].fold;
        if (fold == NEST_EACH)
            continue;
        if (!is_first)
            BEST_LEVEL(folds)->of[sum->dtype]->columns[FOLDS[fold]](totals_of(self, i), buffer_of(self, sum),
                                                                    0, 1, self->count);
        fill(sum, buffer_of(self, sum), &IDENTITIES[fold], MOTH_FLOAT64, self->padded);
    }
}

/* ---- Runs of blocks ---- */

/* Runs `blocks` blocks of `count` elements from the worker's index, `stride` apart along an axis. */
static void run_blocks(worker *self, int axis, int64_t stride, int64_t blocks, int64_t count) {
    const fused *code = self->code;
    int streams = self->job->source->stream_count;
    self->count = count;
    self->padded = code->is_exact ? count : divide_up(count, LANES) * LANES;
    for (int s = 0; s < streams; s++) {
        const stream *each = &code->streams[s];
        self->addresses[s] = each->is_plain ? each->own.data : NULL;
        self->steps[s] = each->is_plain ? each->walk[axis] * stride : 0;
        for (int d = 0; each->is_plain && d < code->layout.walk_ndim; d++)
            self->addresses[s] += self->index[d] * each->walk[d];
    }
    for (const instruction *each = code->instructions; each < code->instructions + code->count; each++) {
        if (each->motion == MOTION_FIXED)
            load_copy(self, each, buffer_of(self, each));
    }
    if (code->folds_rows)
        pass_on_sums(self, true);
    for (int64_t done = 1;; done++) {
        run_instructions(self);
        store_block(self);
        if (code->folds_rows && (done % NARROW_TERMS == 0 || done == blocks || self->job->is_careful))
            pass_on_sums(self, false);
        self->index[axis] += stride;
        if (done == blocks)
            return;
        for (int s = 0; s < streams; s++)
            self->addresses[s] = (char *)((uintptr_t)self->addresses[s] +
                                          (uintptr_t)self->steps[s]); // NOLINT(performance-no-int-to-ptr)
    }
}

/* Runs the part of the walk from `low` to under `high`. */
static void run_box(worker *self, const int64_t *low, const int64_t *high) {
    int64_t block = self->code->block;
    int last = self->code->layout.walk_ndim - 1;
    memcpy(self->index, low, sizeof self->index);
    if (last == 0) {
        if (*high - *low > block)
            run_blocks(self, 0, block, (*high - *low - 1) / block, block);
        run_blocks(self, 0, 0, 1, *high - *self->index);
        return;
    }
    for (int d = 0; d >= 0;) {
        for (int64_t column = low[last]; column < high[last]; column += block) {
            self->index[last - 1] = low[last - 1];
            self->index[last] = column;
            run_blocks(self, last - 1, 1, high[last - 1] - low[last - 1],
                       smaller(block, high[last] - column));
        }
        for (d = last - 2; d >= 0 && ++self->index[d] == high[d]; d--)
            self->index[d] = low[d];
    }
}

static int64_t worker_bytes(const fused *code, const nest *source) {
    return code->buffer_count * code->block * code->element_bytes +
           (code->count + 2 * source->stream_count) * (int64_t)sizeof(int64_t);
}

static void run_task(const void *data, int64_t task, void *scratch) {
    const job *work = data;
    const fused *code = work->code;
    worker self = {work, code, scratch};
    self.steps = (int64_t *)(self.buffers + code->buffer_count * code->block * code->element_bytes);
    self.addresses = (char **)(self.steps + work->source->stream_count);
    self.registers = (void **)(self.addresses + work->source->stream_count);
    self.totals = work->pieces > 1 ? work->totals + task * code->layout.totals : work->totals;
    for (int i = 0; i < code->count; i++) {
        const instruction *each = &code->instructions[i];
        self.registers[i] = buffer_of(&self, each);
        if (each->motion != MOTION_CONSTANT)
            continue;
        const moth_value *number = &work->source->nodes[each->leaf].leaf;
        const nest_stream *from = each->source >= 0 ? &code->streams[each->source].own : NULL;
        fill(each, self.registers[i], from ? (const void *)from->data : &number->integer,
             from ? from->dtype : number_dtype(number), each->is_scalar ? 1 : code->block);
    }
    int64_t low[MOTH_MAX_DIMS] = {0}, high[MOTH_MAX_DIMS];
    memcpy(high, code->layout.walk, sizeof high);
    low[work->axis] = task * work->share;
    high[work->axis] = smaller(low[work->axis] + work->share, high[work->axis]);
    run_box(&self, low, high);
}

/* ---- Tasks ---- */

/* Each task has its own totals, or pieces of all. */
static void divide(job *self, int threads) {
    const layout *where = &self->code->layout;
    bool has_pieces = where->reduced && where->totals < FEW_TOTALS;
    int64_t wanted = smaller(where->numel / GRAIN, has_pieces    ? MOST_PIECES
                                                   : threads > 1 ? 4 * threads
                                                                 : 1),
            most = 0;
    self->tasks = self->pieces = 1;
    self->share = *where->walk;
    for (int d = 0; wanted > 1 && most < wanted && d < where->walk_ndim; d++) {
        int64_t unit = d < where->walk_ndim - 1                               ? 1
                       : (has_pieces && !where->folds_rows) || where->is_flat ? self->code->block
                                                                              : 4 * LANES;
        int64_t units = divide_up(where->walk[d], unit);
        if ((where->reduced >> d & 1) != has_pieces || units <= most)
            continue;
        most = units;
        self->axis = d;
        self->share = divide_up(units, smaller(units, wanted)) * unit;
        self->tasks = divide_up(where->walk[d], self->share);
        self->pieces = has_pieces ? self->tasks : 1;
    }
}

static moth_status run_tasks(moth_call *call, const job *self) {
    enum { OWN_BYTES = 8 << 10 };
    int64_t bytes = worker_bytes(self->code, self->source);
    if (self->tasks > 1 || bytes > OWN_BYTES)
        return cpu_for_uncleared_tasks(call, self->tasks, moth_call_threads(call), (double)bytes, run_task,
                                       self);
    _Alignas(CACHE_LINE) char scratch[OWN_BYTES];
    run_task(self, 0, scratch);
    return MOTH_OK;
}

/* ---- Totals ---- */

static void start_totals(const job *self) {
    int64_t count = self->pieces * self->code->layout.totals;
    for (int i = 0; i < self->source->store_count; i++) {
        for (int64_t k = 0; self->source->stores[i].fold && k < count; k++)
            self->totals[i * count + k] = IDENTITIES[self->source->stores[i].fold];
    }
}

/* Merges the pieces. Gives whether the nest must run again, as float32 has overflowed where a total might
 * not. */
static bool merge_totals(const job *self) {
    int64_t count = self->code->layout.totals;
    bool is_finite = true, may_repeat = !self->is_careful;
    for (int i = 0; i < self->source->store_count; i++) {
        const nest_store *each = &self->source->stores[i];
        double *totals = self->totals + i * self->pieces * count;
        may_repeat &= each->overwrites < 0;
        if (each->fold && self->pieces > 1)
            BEST_LEVEL(folds)->of[MOTH_FLOAT64]->columns[FOLDS[each->fold]](totals, totals + count, count,
                                                                            self->pieces - 1, count);
        for (int64_t k = 0;
             each->fold == NEST_SUM && self->source->streams[each->stream].dtype == MOTH_FLOAT32 && k < count;
             k++)
            is_finite &= isfinite(totals[k]);
    }
    return !is_finite && may_repeat;
}

static void store_totals(const job *self, int store) {
    const layout *where = &self->code->layout;
    const nest_store *each = &self->source->stores[store];
    const nest_stream *own = &self->code->streams[each->stream].own;
    double *totals = self->totals + store * self->pieces * where->totals;
    for (int64_t k = 0; each->divisor > 1 && k < where->totals; k++)
        totals[k] /= (double)each->divisor;
    if (where->totals == 1) {
        convert_one(own->data, own->dtype, totals, MOTH_FLOAT64);
        return;
    }
    int64_t shape[MOTH_MAX_DIMS], strides[MOTH_MAX_DIMS];
    for (int d = 0; d < where->ndim; d++) {
        shape[d] = where->reduced >> d & 1 ? 1 : where->shape[d];
        strides[d] = own->steps[d] / moth_dtype_size(own->dtype);
    }
    strided target = strided_make(own->data, own->dtype, where->ndim, shape, strides);
    strided_scatter(&target, 0, where->totals, MOTH_FLOAT64, totals);
}

moth_status fuse_run(moth_call *call, const fused *self, const nest *source) {
    enum { OWN_TOTALS = 16 };
    job work = {self, source};
    divide(&work, self->layout.numel >= 2 * GRAIN ? moth_call_threads(call) : 1);
    if (!source->reduced)
        return run_tasks(call, &work);
    double few[OWN_TOTALS];
    void *totals = few;
    int64_t count = source->store_count * work.pieces * self->layout.totals;
    if (count > OWN_TOTALS)
        MOTH_TRY(moth_call_scratch(call, count, sizeof(double), &totals));
    work.totals = totals;
    do {
        start_totals(&work);
        MOTH_TRY(run_tasks(call, &work));
    } while (merge_totals(&work) && (work.is_careful = true));
    for (int i = 0; i < source->store_count; i++) {
        if (source->stores[i].fold)
            store_totals(&work, i);
    }
    return MOTH_OK;
}

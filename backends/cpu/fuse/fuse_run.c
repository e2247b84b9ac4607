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
    const short *active, *active_end;
    void **registers;
    int64_t *row_steps;   /* by register, to the next block of a batch */
    uintptr_t *addresses; /* by stream, of the block, which may lie outside its range */
    int64_t *steps;       /* by stream, to the next block */
    double *totals;       /* of the first store, for this task */
    int64_t index[MOTH_MAX_DIMS];
    int64_t count, padded; /* elements in the block, and with those that fill its last vector */
} worker;

static char *pointer_to(uintptr_t address) {
    return (char *)address; // NOLINT(performance-no-int-to-ptr)
}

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
 * The loops take whole vectors, so that a result does not depend on its position. Past the end of a row, and
 * outside a range, they read what lies there, if that is between the stream's first element and its last.
 * Otherwise they get zeros. No result depends on either. */

static void load_copy(const worker *self, const instruction *each, char *into) {
    stream_read(&self->code->layout, self->code->streams, each->source, self->index, self->count, each->dtype,
                into);
    if (self->padded > self->count)
        memset(into + self->count * each->size, 0, (size_t)((self->padded - self->count) * each->size));
}

/* The bytes that a load reads where they lie, if it does. */
static inline uintptr_t span_of(const worker *self, const instruction *each) {
    return (uintptr_t)(each->motion == MOTION_DIRECT ? self->padded * each->size : 1);
}

static void load_clipped(const stream *from, uintptr_t address, uintptr_t bytes, char *into) {
    uintptr_t first = address > from->begin ? address : from->begin,
              end = address + bytes < from->end ? address + bytes : from->end;
    memset(into, 0, bytes);
    if (first < end)
        memcpy(into + (first - address), pointer_to(first), end - first);
}

static inline void *load(const worker *self, const instruction *each, char *into) {
    uintptr_t address = self->addresses[each->source];
    const stream *from = &self->code->streams[each->source];
    bool is_inside = address >= from->begin && address + span_of(self, each) <= from->end;
    if (is_inside && (each->motion == MOTION_DIRECT || (each->is_scalar && from->own.dtype == each->dtype)))
        return pointer_to(address);
    if (each->motion == MOTION_DIRECT)
        load_clipped(from, address, span_of(self, each), into);
    else if (each->motion == MOTION_FILLED)
        fill(each, into, pointer_to(is_inside ? address : from->begin), from->own.dtype,
             each->is_scalar ? 1 : self->padded);
    else
        load_copy(self, each, into);
    return into;
}

static inline void run_instructions(const worker *self, int64_t rows) {
    const fused *code = self->code;
    void **at = self->registers;
    bool is_whole = self->count == self->padded;
    for (const short *i = self->active; i < self->active_end; i++) {
        const instruction *each = &code->instructions[*i];
        char *out =
            each->is_at_home && is_whole ? pointer_to(self->addresses[each->home]) : buffer_of(self, each);
        at[*i] = each->action == FUSE_LOAD ? load(self, each, out) : out;
        if (each->segment >= 0) {
            if (each->runs_at == *i)
                code->function(each->segment, at, self->row_steps, code->parameters, rows, self->padded);
        } else if (each->action == FUSE_APPLY) {
            const void *in[] = {at[each->in[0]], at[each->in[1]], at[each->in[2]], at[each->in[3]]};
            each->loop(out, in, &code->parameters[*i], self->padded);
        } else if (each->action == FUSE_CONVERT) {
            const instruction *from = &code->instructions[each->in[0]];
            convert_rows(&(plane){out, each->dtype, 0, each->size},
                         &(plane){at[each->in[0]], from->dtype, 0, from->size}, 1, self->padded);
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

static void fold_block(const worker *self, int store, moth_dtype dtype, const void *block) {
    nest_fold fold = self->job->source->stores[store].fold;
    double *total = totals_of(self, store);
    if (fold != NEST_SUM || dtype != MOTH_FLOAT32)
        BEST_LEVEL(folds)->of[dtype]->rows[FOLDS[fold]](total, block, 0, 1, self->count);
    else if (!self->job->is_careful)
        *total += BEST_LEVEL(fuse_loops)->sum(block, self->count);
    else
        for (int64_t k = 0; k < self->count; k++)
            *total += ((const float *)block)[k];
}

static inline void store_block(const worker *self) {
    const fused *code = self->code;
    const nest *source = self->job->source;
    for (int i = 0; i < source->store_count; i++) {
        const nest_store *each = &source->stores[i];
        moth_dtype dtype = code->instructions[code->stored[i]].dtype;
        void *block = self->registers[code->stored[i]];
        int components = code->streams[each->stream].components;
        if (components) {
            void *blocks[MOST_SPACING] = {0};
            for (int k = 0; k < components; k++)
                blocks[k] = self->registers[code->stored[i + k]];
            BEST_LEVEL(fuse_loops)
                ->interleaved[components](pointer_to(self->addresses[each->stream]), blocks, self->count);
            i += components - 1;
        } else if (each->fold == NEST_EACH && (uintptr_t)block != self->addresses[each->stream])
            stream_write(&code->layout, &code->streams[each->stream], self->index, self->count, dtype, block);
        else if (each->fold != NEST_EACH && !code->folds_rows)
            fold_block(self, i, dtype, block);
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

/* Readies a run of blocks of `count` elements from the worker's index, `stride` apart along an axis. */
static void start_run(worker *self, int axis, int64_t stride, int64_t count) {
    const fused *code = self->code;
    self->count = count;
    self->padded = code->is_exact && !code->is_single ? count : divide_up(count, LANES) * LANES;
    for (int s = 0; s < self->job->source->stream_count; s++) {
        const stream *each = &code->streams[s];
        self->addresses[s] = each->is_plain ? (uintptr_t)each->own.data : 0;
        self->steps[s] = each->is_plain ? each->walk[axis] * stride : 0;
        for (int d = 0; each->is_plain && d < code->layout.walk_ndim; d++)
            self->addresses[s] += (uintptr_t)(self->index[d] * each->walk[d]);
    }
    for (int i = 0; i < code->count; i++) {
        const instruction *each = &code->instructions[i];
        int followed = each->is_at_home ? each->home : each->motion >= MOTION_DIRECT ? each->source : -1;
        self->row_steps[i] = followed < 0 ? 0 : self->steps[followed];
        if (each->motion == MOTION_FIXED)
            load_copy(self, each, buffer_of(self, each));
    }
}

/* How many of the next blocks, up to `most`, lie inside all their streams. */
static int64_t batch_size(const worker *self, int64_t most) {
    const fused *code = self->code;
    for (const short *i = code->active; i < code->active + code->active_count; i++) {
        const instruction *each = &code->instructions[*i];
        if (each->action != FUSE_LOAD || !code->streams[each->source].own.is_ranged)
            continue;
        const stream *from = &code->streams[each->source];
        uintptr_t address = self->addresses[each->source], end = address + span_of(self, each);
        if (address < from->begin || end > from->end)
            return 1;
        if (self->steps[each->source])
            most = smaller(most, (int64_t)(from->end - end) / self->steps[each->source] + 1);
    }
    return most;
}

static void run_blocks(worker *self, int axis, int64_t stride, int64_t blocks, int64_t count) {
    const fused *code = self->code;
    int64_t terms = !code->folds_rows ? blocks : self->job->is_careful ? 1 : NARROW_TERMS;
    start_run(self, axis, stride, count);
    if (code->folds_rows)
        pass_on_sums(self, true);
    for (; blocks > 0; blocks -= terms) {
        for (int64_t left = smaller(terms, blocks), rows; left > 0; left -= rows) {
            run_instructions(self, rows = code->is_batched ? batch_size(self, left) : 1);
            store_block(self);
            self->index[axis] += rows * stride;
            for (int s = 0; s < self->job->source->stream_count; s++)
                self->addresses[s] += (uintptr_t)(rows * self->steps[s]);
        }
        if (code->folds_rows)
            pass_on_sums(self, false);
    }
}

/* A run ends where a range does, so that the ranges are the same in all its blocks. */
static int64_t end_of_run(const worker *self, int axis, int64_t end) {
    for (const stream *each = self->code->streams;
         each < self->code->streams + self->job->source->stream_count; each++) {
        if (!each->is_range || !each->own.is_ranged)
            continue;
        int64_t next = each->own.low[axis] > self->index[axis] ? each->own.low[axis] : each->own.high[axis];
        end = next > self->index[axis] ? smaller(next, end) : end;
    }
    return end;
}

/* Runs the part of the walk from `low` to under `high`. */
static void run_box(worker *self, const int64_t *low, const int64_t *high) {
    int64_t block = self->code->block, *index = memcpy(self->index, low, sizeof self->index);
    int last = self->code->layout.walk_ndim - 1;
    if (last == 0) {
        if (*high - *low > block)
            run_blocks(self, 0, block, (*high - *low - 1) / block, block);
        run_blocks(self, 0, 0, 1, *high - *index);
        return;
    }
    for (int d = 0, along = last - 1; d >= 0;) {
        for (index[last] = low[last]; index[last] < high[last]; index[last] += block) {
            for (index[along] = low[along]; index[along] < high[along];)
                run_blocks(self, along, 1, end_of_run(self, along, high[along]) - index[along],
                           smaller(block, high[last] - index[last]));
        }
        for (d = last - 2; d >= 0 && ++index[d] == high[d]; d--)
            index[d] = low[d];
    }
}

static int64_t worker_bytes(const fused *code, const nest *source) {
    return code->buffer_count * code->block * code->element_bytes +
           (int64_t)(code->count + source->stream_count) * 2 * (int64_t)sizeof(int64_t);
}

/* Lays a worker out in its memory, and sets the constants. */
static void start_worker(worker *self, const job *work, char *memory) {
    const fused *code = work->code;
    *self =
        (worker){work, code, memory, code->active, code->active + code->active_count, .totals = work->totals};
    self->steps = (int64_t *)(memory + code->buffer_count * code->block * code->element_bytes);
    self->row_steps = self->steps + work->source->stream_count;
    self->addresses = (uintptr_t *)(self->row_steps + code->count);
    self->registers = (void **)(self->addresses + work->source->stream_count);
    for (int i = 0; i < code->count; i++) {
        const instruction *each = &code->instructions[i];
        self->registers[i] = buffer_of(self, each);
        if (each->motion != MOTION_CONSTANT)
            continue;
        const moth_value *number = &work->source->nodes[each->leaf].leaf;
        const nest_stream *from = each->source >= 0 ? &code->streams[each->source].own : NULL;
        fill(each, self->registers[i], from ? (const void *)from->data : &number->integer,
             from ? from->dtype : number_dtype(number), each->is_scalar ? 1 : code->block);
    }
}

static void run_task(const void *data, int64_t task, void *scratch) {
    const job *work = data;
    worker self;
    start_worker(&self, work, scratch);
    self.totals = work->pieces > 1 ? work->totals + task * work->code->layout.totals : work->totals;
    int64_t low[MOTH_MAX_DIMS] = {0}, high[MOTH_MAX_DIMS];
    memcpy(high, work->code->layout.walk, sizeof high);
    low[work->axis] = task * work->share;
    high[work->axis] = smaller(low[work->axis] + work->share, high[work->axis]);
    run_box(&self, low, high);
}

/* ---- Tasks ---- */

/* Each task has its own totals, or pieces of all. Where that shortens the blocks, there are few tasks. */
static void divide(job *self, int threads) {
    const layout *where = &self->code->layout;
    bool has_pieces = where->reduced && where->totals < FEW_TOTALS;
    int64_t wanted = has_pieces ? MOST_PIECES : threads > 1 ? 4 * threads : 1, most = 0;
    wanted = smaller(where->numel / GRAIN, wanted);
    for (int d = 0, last = where->walk_ndim - 1; wanted > 1 && most < wanted && d <= last; d++) {
        bool keeps_blocks = (has_pieces && !where->folds_rows) || last == 0;
        int64_t unit = d < last ? 1 : keeps_blocks ? self->code->block : LANES;
        int64_t units = divide_up(where->walk[d], unit);
        if ((where->reduced >> d & 1) != has_pieces || units <= most)
            continue;
        int64_t tasks = smaller(units, wanted);
        if (d == last && !keeps_blocks && where->walk[d] < tasks * self->code->block)
            tasks = smaller(tasks, threads);
        most = units;
        self->axis = d;
        self->share = divide_up(units, tasks) * unit;
        self->tasks = divide_up(where->walk[d], self->share);
        self->pieces = has_pieces ? self->tasks : 1;
    }
}

typedef struct kept_worker {
    worker own;
    int64_t bytes; /* that follow */
    short active[];
} kept_worker;

/* What is read where it lies stays there, so its load is needed only once. */
static void leave_loads_out(kept_worker *self) {
    short *end = self->active;
    for (const short *i = self->own.active; i < self->own.active_end; i++) {
        const instruction *each = &self->own.code->instructions[*i];
        char *buffer = buffer_of(&self->own, each);
        if (each->action != FUSE_LOAD || (self->own.registers[*i] = load(&self->own, each, buffer)) == buffer)
            *end++ = *i;
    }
    self->own.active = self->active;
    self->own.active_end = end;
}

/* Gives false if memory ran out. */
static bool keep_worker(const job *self, nest *source) {
    fused *code = source->program;
    kept_worker *kept = source->memory;
    int64_t bytes = code->active_count * (int64_t)sizeof(short) + CACHE_LINE + worker_bytes(code, source);
    if (!kept || kept->bytes < bytes) {
        moth_free(kept);
        if (!(kept = source->memory = moth_malloc(sizeof *kept + (size_t)bytes)))
            return false;
        kept->bytes = bytes;
    }
    char *memory = (char *)(kept->active + code->active_count);
    start_worker(&kept->own, self, memory + -(uintptr_t)memory % CACHE_LINE);
    start_run(&kept->own, 0, 0, code->layout.numel);
    leave_loads_out(kept);
    return code->has_worker = true;
}

static moth_status run_single(const job *self) {
    worker *kept = self->source->memory;
    kept->job = self;
    kept->totals = self->totals;
    run_instructions(kept, 1);
    store_block(kept);
    return MOTH_OK;
}

/* Not inlined, for its large frame. */
__attribute__((noinline)) static moth_status run_tasks(moth_call *call, const job *self) {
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

moth_status fuse_run(moth_call *call, nest *source) {
    enum { OWN_TOTALS = 16 };
    const fused *self = source->program;
    job work = {self, source, .share = *self->layout.walk, .tasks = 1, .pieces = 1};
    if (self->layout.numel / 2 >= GRAIN)
        divide(&work, moth_call_threads(call));
    if (self->is_single && !self->has_worker && !keep_worker(&work, source))
        return moth_fail_memory(call, worker_bytes(self, source));
    if (!source->reduced)
        return self->is_single ? run_single(&work) : run_tasks(call, &work);
    double few[OWN_TOTALS];
    void *totals = few;
    int64_t count = source->store_count * work.pieces * self->layout.totals;
    if (count > OWN_TOTALS)
        MOTH_TRY(moth_call_scratch(call, count, sizeof(double), &totals));
    work.totals = totals;
    do {
        start_totals(&work);
        MOTH_TRY(self->is_single ? run_single(&work) : run_tasks(call, &work));
    } while (merge_totals(&work) && (work.is_careful = true));
    for (int i = 0; i < source->store_count; i++) {
        if (source->stores[i].fold)
            store_totals(&work, i);
    }
    return MOTH_OK;
}

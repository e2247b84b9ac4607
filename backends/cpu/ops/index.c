/* Reading and writing by index tensors. */
#include "common/scalar.h"
#include "common/selection.h"
#include "cpu/simd/loops.h"
#include "cpu/strided.h"

#include <stdatomic.h>
#include <string.h>

/* Finds the offsets of up to BLOCK runs. Gives false if an index is out of range, and then sets `fault`. */
static bool locate_runs(const selection *self, int64_t start, int64_t count, int64_t *offsets,
                        complaint *fault) {
    strided base = strided_make(NULL, MOTH_UINT8, self->run_dims, self->shape, self->strides);
    int last = base.ndim - 1;
    for (int64_t done = 0, length; done < count; done += length) {
        int64_t first = 0, step = base.steps[last], rest = start + done;
        length = smaller(base.shape[last] - rest % base.shape[last], count - done);
        for (int d = last; d >= 0; rest /= base.shape[d--])
            first += rest % base.shape[d] * base.steps[d];
        for (int64_t i = 0; i < length; i++, first += step)
            offsets[done + i] = first;
    }
    block_buffer buffer;
    for (const index_tensor *index = self->indices; index < self->indices + self->index_count; index++) {
        strided in = strided_make(index->tensor->data, index->tensor->dtype, self->run_dims, self->shape,
                                  index->strides);
        const int64_t *positions = strided_read(&in, start, count, MOTH_INT64, &buffer);
        int64_t size = size_at(self->x, index->dim);
        if (loops->add_offsets(offsets, positions, count, size, stride_at(self->x, index->dim)))
            continue;
        while (*positions != 0 && *positions >= -size && *positions <= size)
            positions++;
        *fault = bad_index(index->dim, size, *positions);
        return false;
    }
    return true;
}

static moth_status tabulate(moth_call *call, const selection *self, int64_t **table) {
    void *memory;
    MOTH_TRY(moth_call_scratch(call, self->runs, sizeof(int64_t), &memory));
    *table = memory;
    complaint fault;
    for (int64_t start = 0; start < self->runs; start += BLOCK) {
        if (!locate_runs(self, start, smaller(BLOCK, self->runs - start), *table + start, &fault))
            return moth_fail(call, "%s", fault.text);
    }
    return MOTH_OK;
}

/* Takes out of a selection its first dimensions, along which no index changes, so that one table of offsets
 * serves for all their positions. Gives those positions in x, and how many there are. */
static int64_t take_outer_dims(selection *self, strided *outer) {
    int ndim = 0;
    for (bool same = self->runs > 0; same && ndim < self->run_dims; ndim += same) {
        for (int i = 0; i < self->index_count; i++)
            same &= self->indices[i].strides[ndim] == 0 || self->shape[ndim] == 1;
    }
    *outer = strided_make(self->x->data, self->x->dtype, ndim, self->shape, self->strides);
    int64_t count = 1;
    for (int d = 0; d < ndim; d++) {
        count *= self->shape[d];
        self->shape[d] = 1;
    }
    self->runs /= count;
    return count;
}

typedef struct taking {
    char *out;
    strided outer;
    const int64_t *offsets;
    int64_t runs, size, bytes; /* for each outer position; of an element; of a run */
    const selection *from;
    atomic_bool *has_failed;
} taking;

static inline void copy_runs(char *out, const char *x, const int64_t *offsets, int64_t count, int64_t size,
                             int64_t bytes) {
    for (int64_t i = 0; i < count; i++)
        memcpy(out + i * bytes, x + offsets[i] * size, (size_t)bytes);
}

/* With a constant length, memcpy is one move. */
static void take_runs(const void *data, int64_t start, int64_t end) {
    const taking *work = data;
    int64_t index[MOTH_MAX_DIMS], position = start / work->runs, first = start % work->runs;
    for (int64_t count; (count = smaller(work->runs - first, end - start)) > 0; start += count, first = 0) {
        char *out = work->out + start * work->bytes, *x = strided_locate(&work->outer, position++, index);
        if (work->bytes == 4 && work->size == 4)
            copy_runs(out, x, work->offsets + first, count, 4, 4);
        else if (work->bytes == 8)
            copy_runs(out, x, work->offsets + first, count, work->size, 8);
        else if (work->bytes == 2)
            copy_runs(out, x, work->offsets + first, count, work->size, 2);
        else
            copy_runs(out, x, work->offsets + first, count, work->size, work->bytes);
    }
}

/* Offsets that serve only once need no table, and so stay in the cache. */
static void take_blocks(const void *data, int64_t start, int64_t end) {
    const taking *work = data;
    int64_t offsets[BLOCK];
    taking block = *work;
    block.offsets = offsets;
    complaint fault;
    for (; (block.runs = smaller(BLOCK, end - start)) > 0; start += block.runs) {
        if (!locate_runs(work->from, start, block.runs, offsets, &fault)) {
            *work->has_failed = true;
            return;
        }
        block.out = work->out + start * work->bytes;
        take_runs(&block, 0, block.runs);
    }
}

static moth_status take(moth_call *call, selection self) {
    int64_t *offsets, size = moth_dtype_size(self.x->dtype), all = self.runs;
    atomic_bool has_failed = false;
    taking work = {call->results[0].tensor->data, .size = size, self.width * size, &self, &has_failed};
    if (take_outer_dims(&self, &work.outer) == 1 && self.width > 0 && all > BLOCK) {
        cpu_for_ranges(call, all, divide_up(GRAIN, self.width), take_blocks, &work);
        return has_failed ? tabulate(call, &self, &offsets) : MOTH_OK; /* which names the first bad index */
    }
    MOTH_TRY(tabulate(call, &self, &offsets));
    work.offsets = offsets, work.runs = self.runs;
    if (self.width > 0 && all > 0)
        cpu_for_ranges(call, all, divide_up(GRAIN, self.width), take_runs, &work);
    return MOTH_OK;
}

/* Adds run `first` of `source` to the target, and then each run that `next` leads to. */
static void add_runs(moth_dtype dtype, char *target, char *source, int64_t width, int64_t first,
                     const int64_t *next) {
    moth_dtype computing = computing_dtype(dtype);
    strided sum = strided_flat(target, dtype, width);
    block_buffer buffers[2];
    for (int64_t start = 0, count; (count = smaller(BLOCK, width - start)) > 0; start += count) {
        void *out = strided_read(&sum, start, count, computing, &buffers[0]);
        for (int64_t i = first; i >= 0; i = next[i]) {
            strided addend = strided_flat(source + i * width * moth_dtype_size(dtype), dtype, width);
            cpu_add_into(computing, out, strided_read(&addend, start, count, computing, &buffers[1]), count);
        }
        if (out == &buffers[0])
            strided_scatter(&sum, start, count, computing, out);
    }
}

/* A 16-bit total would saturate. So a hash table links the runs that have one offset, in order, and each such
 * list is added up in float32. */
static moth_status add_in_float32(moth_call *call, const selection *self, const int64_t *offsets,
                                  char *source) {
    int bits = 1;
    while (INT64_C(1) << bits < 2 * self->runs)
        bits++;
    int64_t slots = INT64_C(1) << bits;
    void *memory;
    MOTH_TRY(moth_call_scratch(call, slots + self->runs, sizeof(int64_t), &memory));
    int64_t *firsts = memset(memory, -1, (size_t)slots * sizeof(int64_t)), *next = firsts + slots;
    for (int64_t i = self->runs - 1; i >= 0; i--) {
        int64_t slot = (int64_t)((uint64_t)offsets[i] * UINT64_C(0x9e3779b97f4a7c15) >> (64 - bits));
        while (firsts[slot] >= 0 && offsets[firsts[slot]] != offsets[i])
            slot = (slot + 1) % slots;
        next[i] = firsts[slot];
        firsts[slot] = i;
    }
    for (const int64_t *first = firsts; first < firsts + slots; first++) {
        if (*first >= 0)
            add_runs(self->x->dtype, (char *)self->x->data + offsets[*first] * (int64_t)sizeof(uint16_t),
                     source, self->width, *first, next);
    }
    return MOTH_OK;
}

#define ADD_RUNS(T)                                                                                          \
    for (int64_t i = 0; i < runs; i++) {                                                                     \
        if (width == 1)                                                                                      \
            ((T *)target)[offsets[i]] += ((const T *)source)[i];                                             \
        else                                                                                                 \
            _Pragma("omp simd") for (int64_t k = 0; k < width; k++)((T *)target)[offsets[i] + k] +=          \
                ((const T *)source)[i * width + k];                                                          \
    }

/* Adds each run of `source` at its offset in `target`, in order. For any dtype but the 16-bit floats. */
static void add_at(moth_dtype dtype, char *target, const char *source, const int64_t *offsets, int64_t runs,
                   int64_t width) {
    if (dtype == MOTH_FLOAT32) {
        ADD_RUNS(float)
    } else if (dtype == MOTH_FLOAT64) {
        ADD_RUNS(double)
    } else if (dtype == MOTH_INT64) {
        ADD_RUNS(int64_t)
    } else if (dtype == MOTH_INT32) {
        ADD_RUNS(int32_t)
    } else if (dtype != MOTH_BOOL) {
        ADD_RUNS(uint8_t)
    } else {
        for (int64_t i = 0; i < runs * width; i++) {
            char *sum = target + offsets[i / width] + i % width;
            *sum = (char)(*sum || source[i]);
        }
    }
}

/* `self` selects from the result. Where indices repeat, the last value wins, or the values add up in order.
 */
static moth_status put(moth_call *call, selection *self, strided values, bool accumulate) {
    const moth_tensor *x = call->args[0].tensor, *out = self->x;
    int64_t size = moth_dtype_size(x->dtype), bytes = self->width * size, count = self->runs * self->width;
    bool widens = accumulate && size == sizeof(uint16_t);
    strided outer;
    int64_t *offsets, repeats = widens ? 0 : take_outer_dims(self, &outer), index[MOTH_MAX_DIMS];
    MOTH_TRY(tabulate(call, self, &offsets));
    void *source;
    MOTH_TRY(strided_dense(call, &values, count, x->dtype, &source));
    if (out != x) {
        strided copy = strided_of(out), original = strided_of(x);
        strided_copy(call, &copy, &original, x->numel);
    }
    if (widens && count > 0)
        return add_in_float32(call, self, offsets, source);
    for (int64_t repeat = 0; repeat < repeats && count > 0; repeat++) {
        char *target = strided_locate(&outer, repeat, index),
             *own = (char *)source + repeat * self->runs * bytes;
        if (accumulate)
            add_at(x->dtype, target, own, offsets, self->runs, self->width);
        for (int64_t i = 0; !accumulate && i < self->runs; i++)
            memcpy(target + offsets[i] * size, own + i * bytes, (size_t)bytes);
    }
    return MOTH_OK;
}

static moth_status index_read(moth_call *call) {
    return take(call, select_by_list(call->args, call->args[0].tensor));
}

static moth_status index_select(moth_call *call) {
    return take(call, select_along(call->args, call->args[0].tensor, false));
}

static moth_status gather(moth_call *call) {
    return take(call, select_along(call->args, call->args[0].tensor, true));
}

static moth_status index_put(moth_call *call) {
    selection self = select_by_list(call->args, call->results[0].tensor);
    return put(call, &self, strided_broadcast(&call->args[2], self.ndim, self.shape, NULL),
               call->args[3].boolean);
}

static moth_status index_add(moth_call *call) {
    selection self = select_along(call->args, call->results[0].tensor, false);
    return put(call, &self, strided_of(call->args[3].tensor), true);
}

/* The source may be larger than the index; walked in the index's shape, it gives its leading corner. */
static moth_status scatter(moth_call *call) {
    selection self = select_along(call->args, call->results[0].tensor, true);
    return put(call, &self, strided_broadcast(&call->args[3], self.ndim, self.shape, NULL),
               call->data != NULL);
}

typedef enum reduction { REDUCE_SUM, REDUCE_MEAN, REDUCE_PROD, REDUCE_AMAX, REDUCE_AMIN } reduction;

static reduction reduction_named(const char *name) {
    static const char names[][5] = {"sum", "mean", "prod", "amax", "amin"};
    int found = REDUCE_SUM;
    while (strcmp(names[found], name) != 0)
        found++;
    return (reduction)found;
}

#define REDUCED(how, a, b)                                                                                   \
    ((how) == REDUCE_AMAX   ? LARGER(a, b)                                                                   \
     : (how) == REDUCE_AMIN ? SMALLER(a, b)                                                                  \
     : (how) == REDUCE_PROD ? (a) * (b)                                                                      \
                            : (a) + (b))

typedef union wide_number {
    int64_t integer;
    double real;
} wide_number;

/* Reduces into a contiguous copy of x in float64 or int64, and counts the values that each element has had.
 */
static moth_status scatter_reduce(moth_call *call) {
    moth_tensor flat = *call->args[0].tensor;
    for (int64_t d = flat.ndim - 1, stride = 1; d >= 0; stride *= flat.shape[d--])
        flat.strides[d] = stride;
    selection self = select_along(call->args, &flat, true);
    moth_dtype wide = total_dtype(flat.dtype);
    reduction how = reduction_named(call->args[4].string);
    bool with_own = call->args[5].boolean;
    void *memory;
    int64_t *offsets;
    MOTH_TRY(tabulate(call, &self, &offsets));
    MOTH_TRY(moth_call_scratch(call, flat.numel, sizeof(wide_number) + sizeof(int64_t), &memory));
    wide_number *totals = memory, block[BLOCK];
    int64_t *counts = memset(totals + flat.numel, 0, (size_t)flat.numel * sizeof *counts);
    strided x = strided_of(call->args[0].tensor), copy = strided_flat(totals, wide, flat.numel);
    strided source = strided_broadcast(&call->args[3], self.ndim, self.shape, NULL);
    strided_copy(call, &copy, &x, flat.numel);
    for (int64_t start = 0, run = 0, within = 0, count;
         (count = smaller(BLOCK, self.runs * self.width - start)) > 0; start += count) {
        strided_gather(&source, start, count, wide, block);
        for (const wide_number *value = block; value < block + count; value++) {
            int64_t at = offsets[run] + within;
            if (counts[at]++ == 0 && !with_own)
                totals[at] = *value;
            else if (wide == MOTH_FLOAT64)
                totals[at].real = REDUCED(how, totals[at].real, value->real);
            else
                totals[at].integer = REDUCED(how, totals[at].integer, value->integer);
            if (++within == self.width)
                within = 0, run++;
        }
    }
    for (int64_t i = 0; how == REDUCE_MEAN && i < flat.numel; i++) {
        int64_t count = counts[i] ? counts[i] + with_own : 1;
        if (wide == MOTH_FLOAT64)
            totals[i].real /= (double)count;
        else
            totals[i].integer = integer_floor_divide(totals[i].integer, count);
    }
    strided out = strided_of(call->results[0].tensor);
    strided_copy(call, &out, &copy, flat.numel);
    return MOTH_OK;
}

static moth_status nonzero(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    strided in = strided_of(x);
    void *memory;
    MOTH_TRY(strided_dense(call, &in, x->numel, MOTH_BOOL, &memory));
    const uint8_t *set = memory;
    int64_t shape[] = {0, x->ndim};
    for (int64_t i = 0; i < x->numel; i++)
        shape[0] += set[i] != 0;
    MOTH_TRY(moth_call_output(call, 0, MOTH_INT64, 2, shape));
    int64_t *row = call->results[0].tensor->data;
    for (int64_t i = 0; i < x->numel; i++) {
        for (int64_t d = x->ndim - 1, rest = i; set[i] && d >= 0; rest /= x->shape[d--])
            row[d] = rest % x->shape[d] + 1;
        row += set[i] ? x->ndim : 0;
    }
    return MOTH_OK;
}

static moth_status one_hot(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor, *out = call->results[0].tensor;
    int64_t classes = call->args[1].integer, *row = out->data;
    strided in = strided_of(x);
    void *memory;
    MOTH_TRY(strided_dense(call, &in, x->numel, MOTH_INT64, &memory));
    memset(row, 0, (size_t)out->numel * sizeof *row);
    for (int64_t i = 0; i < x->numel; i++, row += classes) {
        int64_t label = ((const int64_t *)memory)[i];
        if (label < 1 || label > classes)
            return moth_fail(call, "%s", bad_class(classes, label).text);
        row[label - 1] = 1;
    }
    return MOTH_OK;
}

const moth_kernel_options cpu_index_kernels[] = {
    KERNEL("index", index_read, NULL),
    KERNEL("index_select", index_select, NULL),
    KERNEL("gather", gather, NULL),
    KERNEL("index_put", index_put, NULL),
    KERNEL("index_add", index_add, NULL),
    KERNEL("scatter", scatter, NULL),
    KERNEL("scatter_add", scatter, "accumulate"),
    KERNEL("scatter_reduce", scatter_reduce, NULL),
    KERNEL("nonzero", nonzero, NULL),
    KERNEL("one_hot", one_hot, NULL),
    {0},
};

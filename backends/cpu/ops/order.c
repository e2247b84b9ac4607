/* Ops that run along one dimension in order: running totals and extremes, and sorting. */
#include "common/scalar.h"
#include "cpu/simd/loops.h"
#include "cpu/strided.h"

typedef union number {
    uint64_t integer; /* unsigned, so that a sum wraps */
    double real;
} number;

/* A tensor as lines along one dimension. In a contiguous one, `inner` lines lie side by side. */
typedef struct lines {
    const moth_tensor *x;
    int dim;
    int64_t count, length, inner;
} lines;

/* `x` is not empty. */
static lines lines_along(const moth_tensor *x, int64_t dim) {
    lines self = {.x = x, .dim = moth_dim_offset(dim, x->ndim), .inner = 1};
    self.length = x->ndim ? x->shape[self.dim] : 1;
    self.count = x->numel / self.length;
    for (int d = self.dim + 1; d < x->ndim; d++)
        self.inner *= x->shape[d];
    return self;
}

/* Where a line starts in a contiguous tensor that is like x but for the length of its lines. */
static int64_t line_start(const lines *self, int64_t line, int64_t length) {
    return line / self->inner * length * self->inner + line % self->inner;
}

static strided line_at(const lines *self, int64_t line) {
    const moth_tensor *x = self->x;
    int64_t offset = 0;
    for (int d = x->ndim - 1; d >= 0; d--) {
        if (d != self->dim) {
            offset += line % x->shape[d] * x->strides[d];
            line /= x->shape[d];
        }
    }
    char *first = (char *)x->data + offset * moth_dtype_size(x->dtype);
    return strided_make(first, x->dtype, x->ndim > 0, &self->length, &x->strides[self->dim]);
}

/* ---- Running totals. A strip is up to BLOCK lines that lie side by side. ---- */

/* Replaces each element of a block of rows by the total so far of its column. */
typedef void (*block_scan)(number *block, number *totals, int64_t count, int64_t width);

#define BLOCK_SCAN(name, field, next)                                                                        \
    static void name(number *block, number *totals, int64_t count, int64_t width) {                          \
        for (int64_t column = 0; column < width; column++) {                                                 \
            __typeof__(totals->field) total = totals[column].field;                                          \
            for (int64_t i = column; i < count; i += width)                                                  \
                block[i].field = total = (next);                                                             \
            totals[column].field = total;                                                                    \
        }                                                                                                    \
    }

static double log_add_exp(double a, double b) {
    return LARGER(a, b) + log1p(exp(a == b ? 0 : -fabs(a - b)));
}

BLOCK_SCAN(add_reals, real, total + block[i].real)
BLOCK_SCAN(add_integers, integer, total + block[i].integer)
BLOCK_SCAN(multiply_reals, real, block[i].real *total)
BLOCK_SCAN(multiply_integers, integer, block[i].integer *total)
BLOCK_SCAN(add_exponentials, real, log_add_exp(total, block[i].real))

typedef struct scan {
    block_scan reals, integers;
    double identity;
} scan;

static const scan SUMS = {add_reals, add_integers, 0}, PRODUCTS = {multiply_reals, multiply_integers, 1},
                  LOG_SUMS = {add_exponentials, NULL, -INFINITY};

typedef struct scanning {
    lines lines;
    strided in, out;
    int64_t strips_across;
    const scan *how;
} scanning;

static void scan_strips(const void *data, int64_t strip, int64_t end) {
    const scanning *self = data;
    int64_t inner = self->lines.inner, length = self->lines.length;
    moth_dtype wide = total_dtype(self->out.dtype);
    bool is_real = wide == MOTH_FLOAT64;
    double identity = self->how->identity;
    number block[BLOCK], totals[BLOCK],
        start = is_real ? (number){.real = identity} : (number){(uint64_t)identity};
    for (; strip < end; strip++) {
        int64_t column = strip % self->strips_across * BLOCK, width = smaller(BLOCK, inner - column);
        int64_t first = strip / self->strips_across * length * inner + column;
        int64_t at_once = width == inner ? BLOCK / width : 1;
        for (int64_t i = 0; i < width; i++)
            totals[i] = start;
        for (int64_t row = 0, rows; (rows = smaller(at_once, length - row)) > 0; row += rows) {
            strided_gather(&self->in, first + row * inner, rows * width, wide, block);
            (is_real ? self->how->reals : self->how->integers)(block, totals, rows * width, width);
            strided_scatter(&self->out, first + row * inner, rows * width, wide, block);
        }
    }
}

static moth_status running_totals(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    if (x->numel == 0)
        return MOTH_OK;
    lines all = lines_along(x, call->args[1].integer);
    scanning self = {all, strided_of(x), strided_of(call->results[0].tensor), divide_up(all.inner, BLOCK),
                     call->data};
    cpu_for_ranges(call, all.count / all.inner * self.strips_across,
                   divide_up(GRAIN, all.length * smaller(all.inner, BLOCK)), scan_strips, &self);
    return MOTH_OK;
}

/* ---- Sorting. Each element becomes an unsigned key, and sort is topk that keeps them all. ---- */

enum { SHORT = 64, DIGIT_BITS = 9, DIGITS = 1 << DIGIT_BITS };

typedef struct entry {
    uint64_t key;
    int64_t index;
} entry;

typedef struct ranking {
    lines lines;
    int64_t kept;    /* of each line */
    uint64_t invert; /* all ones for a descending order */
    moth_value *results;
    int64_t tasks, room; /* each task has two lists of `room` entries */
    entry *lists;
} ranking;

/* The zeros at the end of a narrow float stay zeros, so they cost the radix sort no pass. */
static inline uint64_t key_of(number x, moth_dtype wide) {
    const uint64_t sign = UINT64_C(1) << 63;
    if (wide == MOTH_INT64)
        return x.integer ^ sign;
    uint64_t negative = 0 - (x.integer >> 63), magnitude = x.integer & ~sign;
    return isnan(x.real) ? UINT64_C(0xfff8) << 48 : sign + ((magnitude ^ negative) - negative);
}

static void insertion_sort(entry *list, int64_t count) {
    for (int64_t i = 1; i < count; i++) {
        entry moved = list[i];
        int64_t to = i;
        for (; to > 0 && list[to - 1].key > moved.key; to--)
            list[to] = list[to - 1];
        list[to] = moved;
    }
}

/* From the lowest digit up, and only over the bits in which the keys differ. */
static void radix_sort(entry *list, entry *spare, int64_t count) {
    uint64_t least = UINT64_MAX, varying = 0;
    for (int64_t i = 0; i < count; i++)
        least = list[i].key < least ? list[i].key : least;
    for (int64_t i = 0; i < count; i++)
        varying |= list[i].key - least;
    entry *from = list, *to = spare;
    while (varying) {
        int shift = __builtin_ctzll(varying);
        int64_t next[DIGITS + 1] = {0};
        for (int64_t i = 0; i < count; i++)
            next[((from[i].key - least) >> shift) % DIGITS + 1]++;
        for (int digit = 1; digit < DIGITS; digit++)
            next[digit] += next[digit - 1];
        for (int64_t i = 0; i < count; i++)
            to[next[((from[i].key - least) >> shift) % DIGITS]++] = from[i];
        varying &= ~((uint64_t)(DIGITS - 1) << shift);
        entry *sorted = to;
        to = from;
        from = sorted;
    }
    if (from != list)
        memcpy(list, from, (size_t)count * sizeof *list);
}

static void stable_sort(entry *list, entry *spare, int64_t count) {
    if (count <= SHORT)
        insertion_sort(list, count);
    else
        radix_sort(list, spare, count);
}

/* Leaves the best of a line at the start of `list`. Whenever the list is full it is sorted and cut back, and
 * from then on an element must beat the last that was kept. */
static void rank_line(const ranking *self, const strided *line, entry *list) {
    moth_dtype wide = total_dtype(line->dtype);
    int64_t held = 0, room = self->room, length = self->lines.length;
    uint64_t worst = UINT64_MAX, invert = self->invert;
    block_buffer buffer;
    for (int64_t start = 0, count; (count = smaller(BLOCK, length - start)) > 0; start += count) {
        const number *block = strided_read(line, start, count, wide, &buffer);
        for (int64_t i = 0; i < count; i++) {
            uint64_t key = key_of(block[i], wide) ^ invert;
            if (key >= worst && start + i >= room)
                continue;
            if (held == room) {
                stable_sort(list, list + room, held);
                held = self->kept;
                worst = list[held - 1].key;
            }
            list[held++] = (entry){key, start + i};
        }
    }
    stable_sort(list, list + room, held);
}

/* The values come from the input, as a key does not tell -0 from 0. */
static inline void store_line(const ranking *self, const strided *line, const entry *list, int64_t at,
                              int size) {
    char *values = self->results[0].tensor->data;
    int64_t *indices = self->results[1].tensor->data;
    for (int64_t i = 0; i < self->kept; i++, at += self->lines.inner) {
        memcpy(values + at * size, line->data + list[i].index * line->steps[0], (size_t)size);
        indices[at] = list[i].index + 1;
    }
}

static void rank_lines(void *data, int64_t task) {
    const ranking *self = data;
    entry *list = self->lists + task * 2 * self->room;
    int64_t share = divide_up(self->lines.count, self->tasks);
    for (int64_t i = task * share; i < smaller((task + 1) * share, self->lines.count); i++) {
        strided line = line_at(&self->lines, i);
        rank_line(self, &line, list);
        store_line(self, &line, list, line_start(&self->lines, i, self->kept), moth_dtype_size(line.dtype));
    }
}

static moth_status rank(moth_call *call, int64_t dim, bool descending) {
    const moth_tensor *x = call->args[0].tensor, *values = call->results[0].tensor;
    if (values->numel == 0)
        return MOTH_OK;
    ranking self = {lines_along(x, dim), .invert = descending ? UINT64_MAX : 0, .results = call->results};
    self.kept = values->numel / self.lines.count;
    self.room = smaller(self.lines.length, 2 * self.kept + SHORT / 4);
    self.tasks = smaller(smaller(moth_call_threads(call), self.lines.count), divide_up(x->numel, GRAIN / 4));
    void *memory;
    MOTH_TRY(moth_call_scratch(call, self.tasks * self.room, 2 * sizeof(entry), &memory));
    self.lists = memory;
    moth_call_parallel(call, self.tasks, rank_lines, &self);
    return MOTH_OK;
}

static moth_status sort(moth_call *call) {
    return rank(call, call->args[1].integer, call->args[2].boolean);
}

static moth_status topk(moth_call *call) {
    return rank(call, call->args[2].integer, call->args[3].boolean);
}

/* ---- Running extremes, by the keys of sorting. A NaN beats any number, and the last of equals wins. ---- */

static void follow_lines(const void *data, int64_t index, int64_t end) {
    const ranking *self = data;
    moth_dtype dtype = self->lines.x->dtype, wide = total_dtype(dtype);
    strided values = strided_of(self->results[0].tensor);
    int64_t *indices = self->results[1].tensor->data, length = self->lines.length, inner = self->lines.inner;
    number block[BLOCK];
    for (; index < end; index++) {
        strided line = line_at(&self->lines, index);
        int64_t first = line_start(&self->lines, index, length);
        strided out = strided_make(values.data + first * moth_dtype_size(dtype), dtype, 1, &length, &inner);
        entry best = {0};
        number value = {0};
        for (int64_t start = 0, count; (count = smaller(BLOCK, length - start)) > 0; start += count) {
            strided_gather(&line, start, count, wide, block);
            for (int64_t i = 0; i < count; i++) {
                bool is_nan = wide == MOTH_FLOAT64 && isnan(block[i].real);
                uint64_t key = is_nan ? UINT64_MAX : key_of(block[i], wide) ^ self->invert;
                if (key >= best.key) {
                    best = (entry){key, start + i};
                    value = block[i];
                }
                block[i] = value;
                indices[first + (start + i) * inner] = best.index + 1;
            }
            strided_scatter(&out, start, count, wide, block);
        }
    }
}

static moth_status running_extremes(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    if (x->numel == 0)
        return MOTH_OK;
    ranking self = {lines_along(x, call->args[1].integer), .invert = call->data ? UINT64_MAX : 0,
                    .results = call->results};
    cpu_for_ranges(call, self.lines.count, divide_up(GRAIN, self.lines.length), follow_lines, &self);
    return MOTH_OK;
}

const moth_kernel_options cpu_order_kernels[] = {
    KERNEL("cumsum", running_totals, &SUMS),
    KERNEL("cumprod", running_totals, &PRODUCTS),
    KERNEL("logcumsumexp", running_totals, &LOG_SUMS),
    KERNEL("cummax", running_extremes, NULL),
    KERNEL("cummin", running_extremes, "least"),
    KERNEL("sort", sort, NULL),
    KERNEL("topk", topk, NULL),
    {0},
};

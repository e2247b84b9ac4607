/* The order of a nest's loops, and moving blocks between its streams and buffers. See fuse.h. */
#include "cpu/convert.h"
#include "fuse.h"

#include <string.h>

/* A block of a reduction lies along the last axis if that has this many elements. */
enum { SHORTEST_FOLDED = 32 };

/* Shorter rows are walked flat. So are those of up to the second size, if they must be copied in any case. */
enum { SHORTEST_ROW = 48, SHORTEST_COPIED_ROW = 256 };

/* ---- The order ---- */

/* The longest of some axes, and of equal ones the last; or -1. */
static int longest_axis(const nest *source, unsigned axes) {
    int found = -1;
    for (int d = 0; d < source->ndim; d++)
        found = axes >> d & 1 && (found < 0 || source->shape[d] >= source->shape[found]) ? d : found;
    return found;
}

/* Adding up blocks costs less than adding up the elements of each, where the memory allows both. */
static int folded_block_axis(const nest *source) {
    enum { LONG_BLOCK = 256 };
    if (source->folds_pairs && source->reduced == 2 &&
        *source->shape >= smaller(LONG_BLOCK, source->shape[1]))
        return 0;
    return source->shape[source->ndim - 1] >= SHORTEST_FOLDED ? source->ndim - 1 : longest_axis(source, ~0U);
}

bool layout_folds_rows(const nest *source) {
    return source->reduced && !(source->reduced >> folded_block_axis(source) & 1);
}

/* The order of a reduction depends on its shape alone, and so do its bits. Other nests follow the memory of
 * their first store. */
static void choose_order(const nest *source, int *order) {
    if (source->reduced) {
        int last = folded_block_axis(source), count = 0;
        int before = longest_axis(source, layout_folds_rows(source) ? source->reduced : ~(1U << last));
        for (int d = 0; d < source->ndim; d++) {
            if (d != last && d != before)
                order[count++] = d;
        }
        if (before >= 0)
            order[count++] = before;
        order[count] = last;
        return;
    }
    const int64_t *steps = source->streams[source->stores->stream].steps;
    for (int d = 0; d < source->ndim; d++) {
        int i = d;
        for (; i > 0 && steps[order[i - 1]] < steps[d]; i--)
            order[i] = order[i - 1];
        order[i] = d;
    }
}

static bool continues(const nest *source, int outer, int inner) {
    bool all = !source->reduced;
    for (const nest_stream *each = source->streams; all && each < source->streams + source->stream_count;
         each++) {
        all = each->steps[outer] == each->steps[inner] * source->shape[inner] &&
              (!each->is_ranged || each->high[inner] - each->low[inner] == source->shape[inner]);
    }
    return all;
}

static void add_axis(layout *self, stream *streams, const nest *source, int axis, bool merges) {
    int d = merges ? self->ndim - 1 : self->ndim++;
    int64_t size = source->shape[axis];
    self->shape[d] = merges ? self->shape[d] * size : size;
    self->reduced |= (source->reduced >> axis & 1) << d;
    self->numel *= size;
    for (int i = 0; i < source->stream_count; i++) {
        const nest_stream *given = &source->streams[i];
        nest_stream *own = &streams[i].own;
        own->steps[d] = given->steps[axis];
        if (given->is_ranged) {
            own->low[d] = merges ? own->low[d] * size : given->low[axis];
            own->high[d] = merges ? own->high[d] * size : given->high[axis];
        }
    }
}

static bool has_short_rows(const layout *self, const stream *streams, const nest *source) {
    int64_t columns = self->shape[self->ndim - 1];
    bool is_copied = true;
    for (int i = 0; i < source->stream_count; i++)
        is_copied &= streams[i].own.steps[self->ndim - 1] != moth_dtype_size(source->streams[i].dtype);
    return !source->reduced && self->ndim > 1 && columns < (is_copied ? SHORTEST_COPIED_ROW : SHORTEST_ROW);
}

static void finish_stream(const layout *where, stream *self, const nest_stream *given) {
    static const float one = 1;
    nest_stream *own = &self->own;
    own->data = given->data ? given->data : (char *)&one;
    own->dtype = given->dtype;
    own->is_ranged = given->is_ranged;
    own->index = given->index;
    own->index_step = given->index_step;
    int64_t size = moth_dtype_size(own->dtype), strides[MOTH_MAX_DIMS];
    self->is_range = !given->data;
    self->is_plain = given->data && own->index < 0;
    self->begin = (uintptr_t)own->data;
    self->end = self->begin + (uintptr_t)size;
    for (int d = 0; d < where->ndim; d++) {
        int64_t low = own->is_ranged ? own->low[d] : 0,
                high = own->is_ranged ? own->high[d] : where->shape[d];
        self->walk[d] = own->steps[d];
        self->begin += (uintptr_t)(own->steps[d] * low);
        self->end += (uintptr_t)(own->steps[d] * (high - 1));
        self->is_plain &= low < high;
    }
    if (!where->is_flat)
        return;
    for (int d = 0; d < where->ndim; d++)
        strides[d] = own->steps[d] / size;
    self->linear = strided_make(own->data, own->dtype, where->ndim, where->shape, strides);
    self->walk[0] = self->linear.steps[0];
    self->is_plain &= self->linear.ndim == 1;
}

void layout_find(layout *self, stream *streams, const nest *source) {
    int order[MOTH_MAX_DIMS];
    choose_order(source, order);
    self->ndim = 0;
    self->reduced = 0;
    self->numel = self->totals = 1;
    for (int i = 0; i < source->ndim; i++)
        add_axis(self, streams, source, order[i], i > 0 && continues(source, order[i - 1], order[i]));
    self->is_flat = has_short_rows(self, streams, source);
    self->folds_rows = layout_folds_rows(source);
    self->walk_ndim = self->is_flat ? 1 : self->ndim;
    for (int d = self->ndim - 1; d >= 0; d--) {
        self->walk[d] = self->is_flat ? self->numel : self->shape[d];
        self->total_steps[d] = self->reduced >> d & 1 ? 0 : self->totals;
        self->totals *= self->reduced >> d & 1 ? 1 : self->shape[d];
    }
    for (int i = 0; i < source->stream_count; i++)
        finish_stream(self, &streams[i], &source->streams[i]);
}

/* ---- Moving blocks ---- */

static inline void copy_rows_of(size_t bytes, char *to, int64_t to_step, const char *from, int64_t from_step,
                                int64_t rows) {
#pragma GCC unroll 4
    for (int64_t row = 0; row < rows; row++)
        memcpy(to + row * to_step, from + row * from_step, bytes);
}

/* Gives false unless the rows are of a size that one or two instructions move. */
static inline bool copy_rows(int64_t bytes, char *to, int64_t to_step, const char *from, int64_t from_step,
                             int64_t rows) {
    switch (bytes) {
#define COPY_ROWS(size)                                                                                      \
    case size:                                                                                               \
        copy_rows_of(size, to, to_step, from, from_step, rows);                                              \
        return true;
        COPY_ROWS(4)
        COPY_ROWS(8)
        COPY_ROWS(12)
        COPY_ROWS(16)
        COPY_ROWS(24)
#undef COPY_ROWS
    default:
        return false;
    }
}

/* The short way for a field of an array of structs, and for a component of short rows. */
static bool move_field(const strided *self, int64_t start, int64_t count, char *buffer, bool writing) {
    int64_t size = moth_dtype_size(self->dtype), columns = self->ndim == 2 ? self->shape[1] : 1;
    if (self->ndim > 2 || (self->ndim == 2 && self->steps[1] != size) || self->dtype == MOTH_BOOL ||
        start % columns || count % columns)
        return false;
    char *first = self->data + start / columns * self->steps[0];
    int64_t bytes = columns * size, rows = count / columns;
    return writing ? copy_rows(bytes, first, self->steps[0], buffer, bytes, rows)
                   : copy_rows(bytes, buffer, bytes, first, self->steps[0], rows);
}

static void move_row(const plane *to, const plane *from, int64_t count) {
    int64_t size = moth_dtype_size(to->dtype);
    bool copies = to->dtype == from->dtype && to->dtype != MOTH_BOOL;
    if (copies && to->step == size && from->step == size) {
        if (!copy_rows(count * size, to->data, 0, from->data, 0, 1))
            memcpy(to->data, from->data, (size_t)(count * size));
    } else if (copies && size == 4 && to->step == 4 && from->step <= 4 * MOST_SPACING) {
        BEST_LEVEL(fuse_loops)->spaced[from->step / 4](to->data, from->data, count);
    } else if (!copies || !copy_rows(size, to->data, to->step, from->data, from->step, count)) {
        convert_rows(to, from, 1, count);
    }
}

static inline char *address_of(const layout *where, const nest_stream *own, const int64_t *index) {
    uintptr_t address = (uintptr_t)own->data;
    for (int d = 0; d < where->ndim; d++)
        address += (uintptr_t)(index[d] * own->steps[d]);
    return (char *)address; // NOLINT(performance-no-int-to-ptr): it may lie outside the range
}

/* Part of a row, from an index of the layout. */
static void read_row(const layout *where, const stream *all, const nest_stream *own, const int64_t *index,
                     int64_t count, plane into) {
    int last = where->ndim - 1;
    int64_t first = 0, end = count;
    if (own->is_ranged) {
        first = smaller(own->low[last] > index[last] ? own->low[last] - index[last] : 0, count);
        end = smaller(own->high[last] - index[last], count);
        for (int d = 0; d < last; d++)
            end = index[d] < own->low[d] || index[d] >= own->high[d] ? 0 : end;
        end = end > first ? end : first;
        memset(into.data, 0, (size_t)(first * into.step));
        memset(into.data + end * into.step, 0, (size_t)((count - end) * into.step));
    }
    if (end == first)
        return;
    const nest_stream *indices = own->index >= 0 ? &all[own->index].own : NULL;
    int64_t stretch = indices && indices->steps[last] ? 1 : end - first;
    uintptr_t row = (uintptr_t)address_of(where, own, index),
              chosen = indices ? (uintptr_t)address_of(where, indices, index) : 0;
    // NOLINTBEGIN(performance-no-int-to-ptr)
    for (int64_t i = first; i < end; i += stretch) {
        int64_t offset = indices ? (*(const int64_t *)(chosen + (uintptr_t)(i * indices->steps[last])) - 1) *
                                       own->index_step
                                 : 0;
        plane from = {(char *)(row + (uintptr_t)(i * own->steps[last] + offset)), own->dtype, 0,
                      stretch > 1 ? own->steps[last] : into.step};
        if (stretch == 1 && own->dtype == into.dtype && into.step == 4)
            memcpy(into.data + i * 4, from.data, 4);
        else
            move_row(&(plane){into.data + i * into.step, into.dtype, 0, into.step}, &from, stretch);
    }
    // NOLINTEND(performance-no-int-to-ptr)
}

void stream_read(const layout *where, const stream *all, int which, const int64_t *index, int64_t count,
                 moth_dtype dtype, void *buffer) {
    const stream *self = &all[which];
    plane into = {buffer, dtype, 0, moth_dtype_size(dtype)};
    if (!where->is_flat) {
        read_row(where, all, &self->own, index, count, into);
    } else if (self->is_plain && !self->own.is_ranged) {
        move_row(&into, &(plane){self->own.data + *index * *self->walk, self->own.dtype, 0, *self->walk},
                 count);
    } else if (!self->own.is_ranged && self->own.index < 0) {
        if (self->own.dtype != dtype || !move_field(&self->linear, *index, count, buffer, false))
            strided_gather(&self->linear, *index, count, dtype, buffer);
    } else {
        int64_t at[MOTH_MAX_DIMS] = {0}, position = *index;
        int last = where->ndim - 1;
        for (int d = last; d >= 0; position /= where->shape[d--])
            at[d] = position % where->shape[d];
        for (int64_t part; (part = smaller(count, where->shape[last] - at[last])) > 0; count -= part) {
            read_row(where, all, &self->own, at, part, into);
            into.data += part * into.step;
            at[last] = 0;
            for (int d = last - 1; d >= 0 && ++at[d] == where->shape[d]; d--)
                at[d] = 0;
        }
    }
}

void stream_write(const layout *where, const stream *self, const int64_t *index, int64_t count,
                  moth_dtype dtype, void *buffer) {
    const nest_stream *own = &self->own;
    if (self->is_plain) {
        char *first = where->is_flat ? own->data + *index * *self->walk : address_of(where, own, index);
        move_row(&(plane){first, own->dtype, 0, self->walk[where->walk_ndim - 1]},
                 &(plane){buffer, dtype, 0, moth_dtype_size(dtype)}, count);
    } else if (own->dtype != dtype || !move_field(&self->linear, *index, count, buffer, true)) {
        strided_scatter(&self->linear, *index, count, dtype, buffer);
    }
}

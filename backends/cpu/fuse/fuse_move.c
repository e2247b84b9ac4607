/* Moving blocks between a nest's streams and its buffers. See fuse.h. */
#include "cpu/convert.h"
#include "fuse.h"

#include <string.h>

static inline void copy_rows_of(size_t bytes, char *to, int64_t to_step, const char *from, int64_t from_step,
                                int64_t rows) {
#pragma GCC unroll 4
    for (int64_t row = 0; row < rows; row++)
        memcpy(to + row * to_step, from + row * from_step, bytes);
}

/* The sizes that one or two instructions move. */
#define EACH_ROW_SIZE(X) X(4) X(8) X(12) X(16) X(24)

/* Gives false for rows of another size. */
static inline bool copy_rows(int64_t bytes, char *to, int64_t to_step, const char *from, int64_t from_step,
                             int64_t rows) {
    switch (bytes) {
#define COPY_ROWS(size)                                                                                      \
    case size:                                                                                               \
        copy_rows_of(size, to, to_step, from, from_step, rows);                                              \
        return true;
        EACH_ROW_SIZE(COPY_ROWS)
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
    } else if (copies && size == 4 && to->step == 4 && from->step / 4 <= MOST_SPACING) {
        BEST_LEVEL(fuse_loops)->spaced[from->step / 4](to->data, from->data, count);
    } else if (!copies || !copy_rows(size, to->data, to->step, from->data, from->step, count)) {
        convert_rows(to, from, 1, count);
    }
}

static inline char *address_of(int ndim, const nest_stream *own, const int64_t *index) {
    uintptr_t address = (uintptr_t)own->data;
    for (int d = 0; d < ndim; d++)
        address += (uintptr_t)(index[d] * own->steps[d]);
    return (char *)address; // NOLINT(performance-no-int-to-ptr): it may lie outside the range
}

static inline void gather_rows_of(size_t bytes, char *to, const char *from, int64_t step, const char *indices,
                                  int64_t index_step, int64_t rows) {
    for (int64_t row = 0; row < rows; row++)
        memcpy(to + (size_t)row * bytes, from + (*(const int64_t *)(indices + row * index_step) - 1) * step,
               bytes);
}

/* The short way for a gather of single elements, or of whole short rows. */
static bool gather_rows(const layout *where, const stream *all, const nest_stream *own, const int64_t *index,
                        int64_t count, plane into) {
    const nest_stream *indices = &all[own->index].own;
    int along = where->walk_ndim - 1, inner = where->ndim - 1;
    int64_t columns = inner > along ? where->shape[inner] : 1;
    if (own->is_ranged || own->dtype != into.dtype || own->dtype == MOTH_BOOL || own->steps[along] ||
        inner > along + 1 || index[along] % columns || count % columns ||
        (inner > along && (own->steps[inner] != into.step || indices->steps[inner])))
        return false;
    const char *from = address_of(along, own, index),
               *first = address_of(along, indices, index) + index[along] / columns * indices->steps[along];
    switch (columns * into.step) {
#define GATHER_ROWS(size)                                                                                    \
    case size:                                                                                               \
        gather_rows_of(size, into.data, from, own->index_step, first, indices->steps[along],                 \
                       count / columns);                                                                     \
        return true;
        EACH_ROW_SIZE(GATHER_ROWS)
#undef GATHER_ROWS
    default:
        return false;
    }
}

/* Part of a row along axis `last`. */
static void read_row(int last, const stream *all, const nest_stream *own, const int64_t *index, int64_t count,
                     plane into) {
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
    uintptr_t row = (uintptr_t)address_of(last + 1, own, index),
              chosen = indices ? (uintptr_t)address_of(last + 1, indices, index) : 0;
    // NOLINTBEGIN(performance-no-int-to-ptr)
    for (int64_t i = first; i < end; i += stretch) {
        int64_t offset = indices ? (*(const int64_t *)(chosen + (uintptr_t)(i * indices->steps[last])) - 1) *
                                       own->index_step
                                 : 0;
        plane from = {(char *)(row + (uintptr_t)(i * own->steps[last] + offset)), own->dtype, 0,
                      stretch > 1 ? own->steps[last] : into.step};
        move_row(&(plane){into.data + i * into.step, into.dtype, 0, into.step}, &from, stretch);
    }
    // NOLINTEND(performance-no-int-to-ptr)
}

/* Part of a row of a flat walk, in as long pieces as the stream has. */
static void read_pieces(const layout *where, const stream *all, nest_stream own, const int64_t *index,
                        int64_t count, plane into) {
    int first = where->walk_ndim - 1, last = where->ndim - 1;
    int64_t at[MOTH_MAX_DIMS], shape[MOTH_MAX_DIMS], position = index[first];
    memcpy(at, index, sizeof at);
    memcpy(shape, where->shape, sizeof shape);
    for (; last > first && own.index < 0 && own.high[last] - own.low[last] == shape[last] &&
           own.steps[last - 1] == own.steps[last] * shape[last];
         last--) {
        own.steps[last - 1] = own.steps[last];
        own.low[last - 1] *= shape[last];
        own.high[last - 1] *= shape[last];
        shape[last - 1] *= shape[last];
    }
    for (int d = last; d >= first; position /= shape[d--])
        at[d] = position % shape[d];
    for (int64_t part; (part = smaller(count, shape[last] - at[last])) > 0; count -= part) {
        read_row(last, all, &own, at, part, into);
        into.data += part * into.step;
        at[last] = 0;
        for (int d = last - 1; d >= first && ++at[d] == shape[d]; d--)
            at[d] = 0;
    }
}

/* The row of a flat walk that a block lies in. */
static inline strided row_of(const layout *where, const stream *self, const int64_t *index) {
    strided row = self->linear;
    row.data = address_of(where->walk_ndim - 1, &self->own, index);
    return row;
}

static inline plane block_of(const layout *where, const stream *self, const int64_t *index) {
    int last = where->walk_ndim - 1;
    return (plane){address_of(last, &self->own, index) + index[last] * self->walk[last], self->own.dtype, 0,
                   self->walk[last]};
}

void stream_read(const layout *where, const stream *all, int which, const int64_t *index, int64_t count,
                 moth_dtype dtype, void *buffer) {
    const stream *self = &all[which];
    int last = where->walk_ndim - 1;
    plane into = {buffer, dtype, 0, moth_dtype_size(dtype)};
    if (self->own.index >= 0 && gather_rows(where, all, &self->own, index, count, into))
        return;
    if (self->is_plain && !self->own.is_ranged) {
        plane from = block_of(where, self, index);
        move_row(&into, &from, count);
    } else if (!where->is_flat) {
        read_row(last, all, &self->own, index, count, into);
    } else if (self->own.is_ranged || self->own.index >= 0) {
        read_pieces(where, all, self->own, index, count, into);
    } else {
        strided row = row_of(where, self, index);
        if (self->own.dtype != dtype || !move_field(&row, index[last], count, buffer, false))
            strided_gather(&row, index[last], count, dtype, buffer);
    }
}

void stream_write(const layout *where, const stream *self, const int64_t *index, int64_t count,
                  moth_dtype dtype, void *buffer) {
    if (self->is_plain) {
        plane to = block_of(where, self, index);
        move_row(&to, &(plane){buffer, dtype, 0, moth_dtype_size(dtype)}, count);
        return;
    }
    strided row = row_of(where, self, index);
    int64_t start = index[where->walk_ndim - 1];
    if (self->own.dtype != dtype || !move_field(&row, start, count, buffer, true))
        strided_scatter(&row, start, count, dtype, buffer);
}

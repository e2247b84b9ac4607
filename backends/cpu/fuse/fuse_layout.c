/* The order of a nest's loops. See fuse.h. */
#include "fuse.h"

/* A block of a reduction lies along the last axis if that has this many elements. */
enum { SHORTEST_FOLDED = 32 };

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
    int axis =
        source->shape[source->ndim - 1] >= SHORTEST_FOLDED ? source->ndim - 1 : longest_axis(source, ~0U);
    return axis > 0 && axis < MOTH_MAX_DIMS ? axis : 0;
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

/* A range needs no copying if it is the same in many rows, so a walk with ranges keeps rows. */
static int count_walk_axes(const layout *self, const nest *source) {
    if (source->reduced || self->shape[self->ndim - 1] >= SHORTEST_ROW)
        return self->ndim;
    bool has_ranges = false;
    for (int i = 0; i < source->stream_count; i++)
        has_ranges |= source->streams[i].is_ranged;
    int last = self->ndim - 1;
    for (int64_t columns = self->shape[last]; last > 0 && (columns < SHORTEST_ROW || !has_ranges);)
        columns *= self->shape[--last];
    return last + 1;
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
    int last = where->walk_ndim - 1;
    self->linear =
        strided_make(own->data, own->dtype, where->ndim - last, where->shape + last, strides + last);
    self->walk[last] = self->linear.steps[0];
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
    self->walk_ndim = count_walk_axes(self, source);
    self->is_flat = self->walk_ndim < self->ndim;
    self->folds_rows = layout_folds_rows(source);
    for (int d = self->ndim - 1; d >= 0; d--) {
        self->walk[d] =
            self->shape[d] * (d >= self->walk_ndim - 1 && d < self->ndim - 1 ? self->walk[d + 1] : 1);
        self->total_steps[d] = self->reduced >> d & 1 ? 0 : self->totals;
        self->totals *= self->reduced >> d & 1 ? 1 : self->shape[d];
    }
    for (int i = 0; i < source->stream_count; i++)
        finish_stream(self, &streams[i], &source->streams[i]);
}

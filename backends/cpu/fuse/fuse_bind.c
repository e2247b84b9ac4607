/* Fits a nest's instructions to the addresses, sizes and numbers of one run. See fuse.h. */
#include "common/nest_ops.h"
#include "cpu/convert.h"
#include "fuse.h"

#include <limits.h>

static bool keeps_its_buffer(const instruction *each) {
    return each->motion == MOTION_CONSTANT || each->motion == MOTION_FIXED || each->is_total;
}

/* A buffer is given again only after the instruction that last reads it. */
static void give_buffers(fused *self) {
    short *busy_until = self->active;
    self->element_bytes = 1;
    self->buffer_count = 0;
    for (int i = 0; i < self->count; i++) {
        instruction *each = &self->instructions[i];
        if (each->action == FUSE_NONE || each->is_inner)
            continue;
        int free = keeps_its_buffer(each) ? self->buffer_count : 0;
        while (free < self->buffer_count && busy_until[free] >= i)
            free++;
        self->buffer_count += free == self->buffer_count;
        busy_until[free] = (short)(keeps_its_buffer(each) ? SHRT_MAX : each->last_use);
        each->buffer = (short)free;
        if (each->size > self->element_bytes)
            self->element_bytes = each->size;
    }
    self->active_count = 0;
    for (int i = 0; i < self->count; i++) {
        const instruction *each = &self->instructions[i];
        bool is_idle = each->motion == MOTION_CONSTANT || each->motion == MOTION_FIXED ||
                       (each->is_inner && each->runs_at != i);
        if (each->action != FUSE_NONE && !is_idle)
            self->active[self->active_count++] = (short)i;
    }
}

/* The least multiple of `unit` that is one of `size` too, or 0 if that would be over MOST_UNIT. */
static int64_t common_multiple(int64_t unit, int64_t size) {
    enum { MOST_UNIT = 170 };
    for (int64_t multiple = unit; size > 0 && size <= MOST_UNIT && multiple <= MOST_UNIT; multiple += unit) {
        if (multiple % size == 0)
            return multiple;
    }
    return 0;
}

/* A flat block is whole periods of what repeats, which widens `*unit`. */
static motion motion_of(const fused *self, const instruction *load, int64_t *unit) {
    if (load->source < 0)
        return MOTION_CONSTANT;
    const layout *where = &self->layout;
    const stream *from = &self->streams[load->source];
    int last = where->walk_ndim - 1;
    if (from->is_range)
        return last > 0 || self->is_single ? MOTION_FIXED : MOTION_MOVED;
    bool is_constant = from->is_plain;
    for (int d = 0; d <= last; d++)
        is_constant &= from->walk[d] == 0;
    if (is_constant)
        return self->is_single ? MOTION_FILLED : MOTION_CONSTANT;
    if (from->is_plain && from->walk[last] == load->size && from->own.dtype == load->dtype &&
        !load->is_stored)
        return MOTION_DIRECT;
    if (from->is_plain && from->walk[last] == 0)
        return MOTION_FILLED;
    if (from->own.is_ranged || from->own.index >= 0)
        return MOTION_MOVED;
    if (last == 0 && where->is_flat && !self->is_single) {
        int64_t wider = common_multiple(*unit, strided_period(&from->linear));
        *unit = wider ? wider : *unit;
        return wider ? MOTION_FIXED : MOTION_MOVED;
    }
    return last > 0 && from->walk[last - 1] == 0 ? MOTION_FIXED : MOTION_MOVED;
}

/* A block is whole vectors, and an even share of a row. The buffers fit the first cache, unless blocks would
 * then be so short that calling the loops costs more. The bits of a total depend on the blocks that go into
 * it. */
static void choose_block(fused *self, int64_t unit) {
    enum { CACHE_BYTES = 32 << 10, LEAST_BLOCK = 256 };
    const layout *where = &self->layout;
    int buffers = self->buffer_count > 1 ? self->buffer_count : 1;
    int64_t most = smaller(CACHE_BYTES / self->element_bytes / buffers, self->is_exact ? 4 * BLOCK : BLOCK);
    most = (where->reduced && !where->folds_rows) || self->is_single ? BLOCK
           : most > LEAST_BLOCK                                      ? most
                                                                     : LEAST_BLOCK;
    int64_t columns = where->walk[where->walk_ndim - 1];
    self->block = divide_up(divide_up(columns, divide_up(columns, most / unit * unit)), unit) * unit;
}

static void bind_parameters(const instruction *each, parameters *into, const nest *source) {
    for (int i = 0; i < MAX_PARAMETERS; i++) {
        const moth_value *number =
            each->parameter_nodes[i] >= 0 ? &source->nodes[each->parameter_nodes[i]].leaf : NULL;
        if (number)
            convert_one((char *)into + (ptrdiff_t)i * each->size, each->dtype, &number->integer,
                        number_dtype(number));
    }
    if (each->is_total)
        convert_one(into, each->dtype, &(int64_t){1}, MOTH_INT64);
}

static bool copies_nothing(const fused *self, const nest *source) {
    bool is_so = self->is_exact && !self->is_single;
    for (int i = 0; is_so && i < self->active_count; i++) {
        const instruction *each = &self->instructions[self->active[i]];
        is_so = each->action != FUSE_LOAD || each->motion == MOTION_DIRECT ||
                (each->is_scalar && self->streams[each->source].own.dtype == each->dtype);
    }
    for (int i = 0; is_so && i < source->store_count; i++) {
        const instruction *each = &self->instructions[self->stored[i]];
        is_so = each->is_total ||
                (each->is_at_home && each->home == source->stores[i].stream && each->segment >= 0);
    }
    return is_so;
}

/* The stores of an unrolled dimension follow each other. */
static int count_components(const fused *self, const nest *source, int first) {
    const stream *own = &self->streams[source->stores[first].stream];
    int64_t count = own->walk[self->layout.walk_ndim - 1] / 4;
    if (count < 2 || count > MOST_SPACING || first + count > source->store_count)
        return 0;
    for (int k = 0; k < count; k++) {
        const nest_store *store = &source->stores[first + k];
        const stream *each = &self->streams[store->stream];
        const instruction *result = &self->instructions[self->stored[first + k]];
        if (store->fold || !each->is_plain || result->size != 4 || result->dtype != each->own.dtype ||
            each->own.data != own->own.data + (ptrdiff_t)4 * k ||
            memcmp(each->walk, own->walk, (size_t)self->layout.walk_ndim * sizeof *own->walk) != 0)
            return 0;
    }
    return (int)count;
}

void fuse_bind(fused *self, const nest *source) {
    layout *where = &self->layout;
    layout_find(where, self->streams, source);
    self->is_single = source->repeats && where->walk_ndim == 1 && where->numel <= BLOCK;
    self->has_worker = false;
    int64_t unit =
        where->is_flat && !self->is_single ? common_multiple(LANES, where->shape[where->ndim - 1]) : 0;
    bool has_changed = self->buffer_count == 0;
    unit = unit ? unit : LANES;
    self->scalars = 0;
    for (int i = 0; i < self->count; i++) {
        instruction *each = &self->instructions[i];
        if (each->action == FUSE_APPLY)
            bind_parameters(each, &self->parameters[i], source);
        each->is_at_home = each->home >= 0 && self->streams[each->home].is_plain &&
                           self->streams[each->home].walk[where->walk_ndim - 1] == each->size;
        if (each->action != FUSE_LOAD)
            continue;
        motion found = motion_of(self, each, &unit);
        bool is_one_value = found == MOTION_CONSTANT || found == MOTION_FILLED;
        has_changed |= found != each->motion;
        each->motion = found;
        each->is_scalar = is_one_value && !each->needs_block;
        self->scalars = is_one_value
                            ? (self->scalars + (uint64_t)each->leaf + 1) * UINT64_C(0x9e3779b97f4a7c15)
                            : self->scalars;
    }
    for (int i = 0; i < source->store_count; i++)
        self->streams[source->stores[i].stream].components = count_components(self, source, i);
    if (has_changed)
        give_buffers(self);
    choose_block(self, unit);
    self->is_batched = copies_nothing(self, source);
}

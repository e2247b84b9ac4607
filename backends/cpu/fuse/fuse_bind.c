/* Fits a chain's instructions to the addresses, sizes and numbers of one run. See fuse.h. */
#include "common/chain_ops.h"
#include "common/dims.h"
#include "cpu/convert.h"
#include "fuse.h"

#include <limits.h>

/* A buffer is given again only after the instruction that last reads it. */
static void give_buffers(fused *self) {
    short busy_until[self->count];
    busy_until[0] = -1;
    self->element_bytes = self->buffer_count = 1;
    for (int i = 0; i < self->count; i++) {
        instruction *each = &self->instructions[i];
        if (each->action == FUSE_NONE)
            continue;
        int free = 0; /* what repeats needs a buffer that nothing else has had */
        while (free < self->buffer_count && busy_until[free] >= (each->repeats ? 0 : i))
            free++;
        self->buffer_count += free == self->buffer_count;
        busy_until[free] = each->last_use;
        if (each->repeats)
            busy_until[free] = SHRT_MAX;
        each->buffer = (short)free;
        each->size = (short)moth_dtype_size(each->dtype);
        if (each->size > self->element_bytes)
            self->element_bytes = each->size;
    }
}

/* The least multiple of `unit` that is one of `size` too, or 0 if that would be over `most`. */
static int64_t common_multiple(int64_t unit, int64_t size, int64_t most) {
    for (int64_t multiple = unit; size > 0 && size <= most && multiple <= most; multiple += unit) {
        if (multiple % size == 0)
            return multiple;
    }
    return 0;
}

/* A block is whole vectors, and if there is room, whole rows and whole periods of what is broadcast. The
 * buffers fit the first cache, unless blocks would then be so short that calling the loops costs more. */
static void choose_block(fused *self) {
    enum { CACHE_BYTES = 32 << 10, LEAST_BLOCK = 256, MOST_UNIT = 170 };
    int64_t unit = common_multiple(LANES, self->columns, MOST_UNIT);
    unit = unit ? unit : LANES;
    for (instruction *each = self->instructions; each < self->instructions + self->count; each++) {
        int64_t wider = common_multiple(unit, each->period, MOST_UNIT);
        each->repeats = wider && each->home < 0;
        unit = wider ? wider : unit;
    }
    give_buffers(self);
    int64_t fitting = smaller(CACHE_BYTES / self->element_bytes / self->buffer_count, BLOCK);
    self->block = (fitting > LEAST_BLOCK ? fitting : LEAST_BLOCK) / unit * unit;
}

void fuse_bind(fused *self, const chain *source, const moth_tensor *model) {
    int order[MOTH_MAX_DIMS];
    memory_order(model, order);
    int64_t columns = model->shape[order[model->ndim - 1]];
    bool has_changed = columns != self->columns;
    self->columns = columns;
    for (const store *each = self->stores; each < self->stores + self->store_count; each++) {
        moth_value target = {MOTH_KIND_TENSOR, .tensor = source->nodes[each->stream].target};
        self->streams[each->stream] = strided_broadcast(&target, model->ndim, model->shape, order);
    }
    for (instruction *each = self->instructions; each < self->instructions + self->count; each++) {
        if (each->action == FUSE_LOAD) {
            strided *stream = &self->streams[each->source];
            *stream = strided_broadcast(&source->nodes[each->source].leaf, model->ndim, model->shape, order);
            has_changed |= each->period != strided_period(stream);
            each->period = strided_period(stream);
        }
        for (int i = 0; each->action == FUSE_APPLY && i < 3; i++) {
            if (each->parameter_nodes[i] < 0)
                continue;
            const moth_value *number = &source->nodes[each->parameter_nodes[i]].leaf;
            convert_one((char *)&each->parameters + (ptrdiff_t)i * moth_dtype_size(each->dtype), each->dtype,
                        &number->integer, number_dtype(number));
        }
    }
    if (has_changed)
        choose_block(self);
}

/* Binding a nest to the tensors and numbers of one run. See planned_nest.h. */
#include "core/dtype.h"
#include "nest_builder.h"

const implementation *nest_kernel_of(const moth_device *device) {
    const symbol *name = symbol_find(NEST_KERNEL);
    const implementation *found = name ? implementation_find(name, device->backend) : NULL;
    return found && found->builtin ? found : NULL;
}

/* The strings of pointwise ops differ in their first byte. */
uint64_t word_of_leaf(const moth_value *leaf) {
    if (leaf->kind == MOTH_KIND_INT || leaf->kind == MOTH_KIND_FLOAT)
        return (uint64_t)leaf->integer ^ (uint64_t)leaf->kind << 56;
    return leaf->kind == MOTH_KIND_STRING ? (uint64_t)leaf->string[0]
                                          : leaf->kind == MOTH_KIND_BOOL && leaf->boolean;
}

bool planned_nest_take_numbers(planned_nest *self, const tape *recorded) {
    for (const number_source *each = self->numbers.items; each < self->numbers.items + self->numbers.count;
         each++) {
        nest_node *node = &self->public.nodes[each->node];
        node->leaf = recorded->ops.items[each->op]->args[each->arg];
        if (node->is_fixed && word_of_leaf(&node->leaf) != each->word)
            return false;
    }
    return true;
}

void site_find_place(nest_site *self, const nest_site *all, const tape *recorded) {
    if (self->step == STEP_WHOLE) {
        place_whole(&self->at, loop_tensor(recorded, self->op), self->slot);
    } else if (self->step == STEP_SLOT) {
        place_slot(&self->at, &all[self->parent].at, recorded, self->op, self->slot);
    } else {
        const tape_access *access = slot_access(recorded, self->op, self->slot);
        const moth_tensor *whole = recorded->views.items[buffer_of(recorded, access)->first_view].tensor;
        view_map map;
        view_map_find(&map, whole, access->tensor);
        place_through(&self->at, &all[self->parent].at, &map, whole);
        self->is_shifted |= !map.is_whole;
    }
}

const tape_access *stream_access(const stream_source *source, const tape *recorded) {
    if (source->slot == SLOT_RANGE)
        return NULL;
    return source->slot == SLOT_TARGET ? target_of(recorded, source->op)
                                       : slot_access(recorded, source->op, source->slot);
}

/* `at` has the dimensions of `x`, and also the `absent` ones. The address may lie outside any object. */
static void lay_over(nest_stream *self, const moth_tensor *x, const placement *at, unsigned absent) {
    int64_t size = dtype_size(x->dtype), offset = 0;
    for (int d = 0, own = 0; d < at->ndim; d++) {
        if (absent >> d & 1) {
            own += x->ndim == at->ndim;
            continue;
        }
        int64_t step = x->strides[own++] * size;
        offset += at->start[d] * step;
        if (at->axis[d] >= 0)
            self->steps[at->axis[d]] = at->step[d] * step;
    }
    self->data = (char *)((uintptr_t)x->data + (uintptr_t)offset); // NOLINT(performance-no-int-to-ptr)
    self->dtype = x->dtype;
}

/* Along an axis where a range has one element, any step will do. One that continues the next axis lets a
 * backend merge the two, and read the part where it lies. */
static void choose_free_steps(nest_stream *self, const nest *over) {
    bool moves = false;
    for (int axis = 0; axis < over->ndim; axis++)
        moves |= self->steps[axis] != 0;
    for (int axis = over->ndim - 1; moves && axis >= 0; axis--) {
        if (self->high[axis] - self->low[axis] != 1)
            continue;
        int64_t step =
            axis == over->ndim - 1 ? dtype_size(self->dtype) : self->steps[axis + 1] * over->shape[axis + 1];
        uintptr_t address = (uintptr_t)self->data + (uintptr_t)(self->low[axis] * (self->steps[axis] - step));
        self->data = (char *)address; // NOLINT(performance-no-int-to-ptr)
        self->steps[axis] = step;
    }
}

static void bind_stream(planned_nest *self, const tape *recorded, int index) {
    const stream_source *source = &self->sources.items[index];
    const tape_access *access = stream_access(source, recorded);
    const tape_op *own = recorded->ops.items[source->op];
    const placement *at = &self->sites.items[source->site].at;
    nest *into = &self->public;
    nest_stream *stream = &into->streams[index];
    memset(stream->steps, 0, sizeof stream->steps);
    if (access)
        lay_over(stream, access->tensor, at,
                 source->slot == SLOT_TARGET && own->kind == KIND_LONG_FOLD ? own->reduced : 0);
    if (access && source->node >= 0)
        into->nodes[source->node].leaf = value_of_tensor(access->tensor);
    if (access && stream->index >= 0)
        stream->index_step = access->tensor->strides[__builtin_ctz(own->dims)] * dtype_size(stream->dtype);
    stream->is_ranged = false;
    for (int axis = 0; at->is_ranged && axis < into->ndim; axis++) {
        int64_t high = at->high[axis] < into->shape[axis] ? at->high[axis] : into->shape[axis];
        stream->high[axis] = high;
        stream->low[axis] = at->low[axis] < high ? at->low[axis] : high;
        stream->is_ranged |= high - stream->low[axis] < into->shape[axis];
    }
    if (access && stream->is_ranged)
        choose_free_steps(stream, into);
}

void planned_nest_bind(planned_nest *self, const tape *recorded) {
    nest *into = &self->public;
    const moth_tensor *model = loop_tensor(recorded, self->sites.items->op);
    into->ndim = long_sizes(model, into->shape);
    if (into->ndim == 0 || (!self->is_unrolled && tail_of(model) >= 0))
        into->shape[into->ndim++] = self->is_unrolled ? 1 : tail_size(model);
    into->is_repeated = false;
    for (int i = 0; i < self->sites.count; i++)
        site_find_place(&self->sites.items[i], self->sites.items, recorded);
    for (int i = 0; i < into->stream_count; i++)
        bind_stream(self, recorded, i);
    for (nest_store *each = into->stores; each < into->stores + into->store_count; each++) {
        int op = self->sources.items[each->stream].op;
        if (each->divisor > 1) /* it is a mean */
            each->divisor = loop_tensor(recorded, op)->numel / target_of(recorded, op)->tensor->numel;
    }
}

void planned_nest_free(planned_nest *self) {
    if (!self)
        return;
    moth_free(self->public.nodes);
    moth_free(self->public.streams);
    moth_free(self->public.stores);
    moth_free(self->public.program);
    moth_free(self->public.memory);
    moth_free(self->sites.items);
    moth_free(self->sources.items);
    moth_free(self->numbers.items);
    moth_free(self->ops.items);
    moth_free(self);
}

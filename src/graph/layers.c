#include "layers.h"

#include "core/exposure.h"
#include "core/packed.h"

static const char *name_of(const moth_op *op) {
    return (op->functional ? op->functional : op)->name;
}

static layer_op describe(const tape_op *own) {
    return (layer_op){name_of(own->op), own->args, own->op->schema->arg_count, {-1, -1, -1, -1}};
}

/* ---- Recording ---- */

bool layers_start_with(const layer_backend *backend, const moth_op *op, const moth_value *args) {
    return backend && op->tags & CAST_LOW && backend->head_of(op->name, args) != HEAD_NONE;
}

/* The head of the layer that has made a buffer, or -1. */
static int layer_of(const tape *recorded, const tape_buffer *buffer) {
    return buffer->maker >= 0 ? recorded->ops.items[buffer->maker]->layer : -1;
}

bool layer_computes(const tape *recorded, int head, const tape_access *access) {
    return layer_of(recorded, buffer_of(recorded, access)) == head;
}

/* The layer runs in the place of its last op, so nothing else may have been written since its head. */
static bool may_join(const tape *recorded, const layer_backend *backend, int head, int op) {
    const tape_op *first = recorded->ops.items[head], *own = recorded->ops.items[op];
    const moth_tensor *out = target_of(recorded, head)->tensor;
    bool may = first->steps_left > 0 && own->device == first->device && own->op->schema->result_count == 1 &&
               (recorded->last_write <= head || recorded->ops.items[recorded->last_write]->layer == head) &&
               tensor_has_shape(target_of(recorded, op)->tensor, out->ndim, out->shape);
    FOR_EACH_ACCESS(each, recorded, op) {
        bool is_own = layer_computes(recorded, head, each);
        may &= each->tensor->dtype == MOTH_FLOAT32 && each->tensor->device == own->device &&
               (is_own ? each->view == buffer_of(recorded, each)->first_view
                       : !each->writes || each->arg == AS_RESULT);
    }
    const layer_op step = describe(own);
    return may && backend->accepts(first->head, &step, out);
}

void layers_assign(tape *recorded, const layer_backend *backend) {
    int op = recorded->ops.count - 1;
    tape_op *own = recorded->ops.items[op];
    own->layer = -1;
    if (backend && !own->kind && !recorded->is_repeated && own->access_count > 1) {
        own->head = backend->head_of(own->op->name, own->args);
        int before = layer_of(recorded, buffer_of(recorded, accesses_of(recorded, op)));
        if (own->head == HEAD_POOLING && (before < 0 || recorded->ops.items[before]->head == HEAD_PRODUCT))
            own->head = HEAD_NONE;
        own->layer = own->head ? op : -1;
        own->steps_left = LAYER_STEPS;
        recorded->has_layers |= own->head != HEAD_NONE;
    }
    bool writes = false;
    FOR_EACH_ACCESS(each, recorded, op) {
        writes |= each->writes && each->arg != AS_RESULT;
        int head = recorded->has_layers ? layer_of(recorded, buffer_of(recorded, each)) : -1;
        if (head >= 0 && own->layer < 0 && backend && may_join(recorded, backend, head, op))
            recorded->ops.items[own->layer = head]->steps_left--;
        else if (head >= 0 && head != own->layer)
            recorded->ops.items[head]->steps_left = 0;
        buffer_of(recorded, each)->last_user = op;
    }
    recorded->last_write = writes ? op : recorded->last_write;
}

/* ---- Planning ---- */

int layers_members(const tape *recorded, int last, int members[1 + LAYER_STEPS]) {
    int head = recorded->ops.items[last]->layer, count = 0;
    for (int op = head; op <= last; op++) {
        if (recorded->ops.items[op]->layer == head)
            members[count++] = op;
    }
    return count;
}

/* If a layer can end with op `last`, as nothing else needs its other values, makes it do so. */
static void try_ending(tape *recorded, int last) {
    int members[1 + LAYER_STEPS], count = layers_members(recorded, last, members);
    const tape_buffer *result = buffer_of(recorded, target_of(recorded, last));
    for (int i = 0; i < count; i++) {
        const tape_buffer *value = buffer_of(recorded, target_of(recorded, members[i]));
        if (value != result && (is_stored(value) || value->last_user > last))
            return;
    }
    for (int i = 0; i < count; i++) {
        recorded->ops.items[members[i]]->last_step = last;
        recorded->ops.items[members[i]]->kind = KIND_ALONE;
    }
}

static bool is_in_image_layer(const tape *recorded, const tape_op *own) {
    return own->last_step >= 0 && recorded->ops.items[own->layer]->head != HEAD_PRODUCT;
}

/* Images lie with their channels last if only layers ever see them: whole, and not as weights. */
void layers_choose(plan *self, tape *recorded) {
    tape_op **ops = recorded->ops.items;
    for (int op = 0; op < recorded->ops.count; op++)
        ops[op]->last_step = -1;
    for (int op = recorded->ops.count - 1; op >= 0; op--) {
        if (ops[op]->layer >= 0 && ops[ops[op]->layer]->last_step < 0)
            try_ending(recorded, op);
    }
    for (int op = 0; op < recorded->ops.count; op++) {
        self->ops[op].is_channels_last =
            is_in_image_layer(recorded, ops[op]) && !is_stored(buffer_of(recorded, target_of(recorded, op)));
        FOR_EACH_ACCESS(each, recorded, op) {
            const tape_buffer *buffer = buffer_of(recorded, each);
            if (buffer->maker >= 0)
                self->ops[buffer->maker].is_channels_last &=
                    is_in_image_layer(recorded, ops[op]) && each->view == buffer->first_view &&
                    (each->arg <= 0 || ops[op]->op->tags & TAG_POINTWISE);
        }
    }
}

/* ---- Running ---- */

static bool is_channels_last(const plan *planned, const tape_buffer *buffer) {
    return buffer->maker >= 0 && planned->ops[buffer->maker].is_channels_last;
}

/* Whether a weight's version tells when it has changed. A mapped file, which has no `bytes`, can change
 * unseen, and the tape counts a write as it records it. */
static bool is_steady(const tape *recorded, const tape_access *weight) {
    const storage *over = tensor_of(weight->tensor)->storage;
    const tape_view *views = recorded->views.items;
    bool steady = !over->deferred && !storage_is_exposed(over) && over->bytes > 0;
    for (int i = buffer_of(recorded, weight)->newest_view; i >= 0; i = views[i].earlier)
        steady &= !views[i].is_written || tensor_of(views[i].tensor)->storage != over;
    return steady;
}

/* Gives the weight's packed copy, which the caller releases, or NULL. Memory that lacks for it is no error.
 */
static moth_tensor *packed_weight(moth_call *call, const layer_backend *backend, const layer *work,
                                  int64_t run) {
    const moth_tensor *weight = work->ops->args[1].tensor;
    packing how = backend->packing_of(work);
    packed_request wanted = {weight, how.form, how.bytes, run};
    bool is_due;
    moth_tensor *copy = packed_find(call->context->pool, &wanted, &is_due);
    if (!is_due || !(copy = tensor_new(call->context->pool, weight->device, MOTH_UINT8, 1, &how.bytes)))
        return copy;
    if (backend->pack(call, work, copy->data) != MOTH_OK) {
        moth_tensor_release(copy);
        return NULL;
    }
    packed_keep(&wanted, copy);
    return copy;
}

moth_status layer_run(moth_call *call, const plan *planned, const plan_kernel *kernel, const tape *recorded,
                      int64_t run) {
    const int *members = planned->lists.items + kernel->first_op;
    const tape_op *head = recorded->ops.items[*members];
    const tape_access *target = target_of(recorded, members[kernel->op_count - 1]);
    layer work = {.count = kernel->op_count,
                  target->tensor,
                  .is_channels_last = is_channels_last(planned, buffer_of(recorded, target))};
    for (int i = 0; i < work.count; i++) {
        layer_op *op = &work.ops[i];
        *op = describe(recorded->ops.items[members[i]]);
        FOR_EACH_ACCESS(each, recorded, members[i]) {
            if (each->arg == AS_RESULT || each->arg >= NEST_ARGS)
                continue;
            op->channels_last |= (unsigned)is_channels_last(planned, buffer_of(recorded, each)) << each->arg;
            for (int k = 0; k < i; k++)
                op->sources[each->arg] =
                    target_of(recorded, members[k])->view == each->view ? k : op->sources[each->arg];
        }
    }
    const layer_backend *backend = ((const nest_backend *)nest_kernel_of(head->device)->data)->layers;
    storage *made = buffer_of(recorded, target)->storage;
    if (!backend->gains(&work))
        return tape_op_run(call->context, head, &made);
    moth_tensor *out, *packed = NULL;
    MOTH_TRY(call_temporary_like(call, head->device, MOTH_FLOAT32, target->tensor, &out));
    work.out = out;
    const tape_access *weight = accesses_of(recorded, *members) + 1;
    if (head->head != HEAD_POOLING && is_steady(recorded, weight))
        packed = packed_weight(call, backend, &work, run);
    else if (head->head != HEAD_POOLING)
        packed_forget(tensor_of(weight->tensor)->storage);
    work.packed = packed ? packed->data : NULL;
    moth_status status = backend->run(call, &work);
    moth_tensor_release(packed);
    if (status == MOTH_OK) {
        pool_count_work(call->context->pool, out->numel);
        storage_take_elements(made, out);
    }
    return status;
}

#include "recipe.h"

#include "core/snapshot.h"
#include "recorder_state.h"

/* Versions only grow, so their sum shows any write. A write through a pointer would show nowhere. */
static int64_t versions_of(const tape_op *self) {
    int64_t sum = 0;
    FOR_EACH_TENSOR(each, self->args, self->op->schema->arg_count)
        sum += tensor_of(*each)->storage->version + tensor_of(*each)->storage->exposed;
    return sum;
}

bool recipe_hold_inputs(moth_context *context, tape_op *self, bool as_snapshots) {
    moth_tensor *inputs[MAX_ARGS] = {0};
    int count = 0;
    FOR_EACH_TENSOR(each, self->args, self->op->schema->arg_count) {
        if (count == MAX_ARGS || (as_snapshots && snapshot_take(context, *each, &inputs[count]) != MOTH_OK)) {
            while (count > 0)
                moth_tensor_release(inputs[--count]);
            return false;
        }
        if (!as_snapshots)
            inputs[count] = moth_tensor_retain(*each);
        count++;
    }
    moth_tensor **held = inputs;
    FOR_EACH_TENSOR(each, self->args, self->op->schema->arg_count)
        *each = *held++;
    self->versions = versions_of(self);
    return self->has_inputs = true;
}

void recipe_release_inputs(tape_op *self) {
    FOR_EACH_TENSOR(each, self->args, self->has_inputs ? self->op->schema->arg_count : 0)
        moth_tensor_release(*each);
    self->has_inputs = false;
}

static void release(void *recipe) {
    tape_op *self = recipe;
    recorder *owner = self->recorder;
    result_use *use = &self->plan->ops[self->index].use;
    *use = *use == USE_READ ? USE_READ : USE_DISCARDED;
    recipe_release_inputs(self);
    plan_release(self->plan);
    pool_give(owner->pool, self, self->bytes, (charge){0});
    owner->recipes--;
    if (owner->context)
        owner->context->unsettled--;
    else if (owner->recipes == 0)
        moth_free(owner);
}

void recipe_attach(recorder *owner, int index, storage *made) {
    tape_op *self = made->owner = owner->tape.ops.items[index];
    made->release = release;
    owner->tape.ops.items[index] = NULL;
    self->recorder = owner;
    self->plan = owner->running;
    self->index = index;
    self->plan->references++;
    owner->recipes++;
    owner->context->unsettled++;
}

void recipe_note_read(const storage *over) {
    const tape_op *self = over->release == release ? over->owner : NULL;
    if (self)
        self->plan->ops[self->index].use = USE_READ;
}

static moth_status compute(moth_context *context, const moth_tensor *x) {
    storage *over = tensor_of(x)->storage;
    if (over->data != NO_ELEMENTS)
        return MOTH_OK;
    if (over->release != release)
        return context_fail(context,
                            "this tensor has no elements, as a compiled function failed before it could "
                            "compute them");
    tape_op *self = over->owner;
    if (!self->has_inputs || versions_of(self) != self->versions)
        return context_fail(
            context,
            "a compiled function did not store this result of %s, of %lld elements, as earlier calls had not "
            "used "
            "it, and its inputs may have changed since; call keep() on it inside the function",
            self->op->name, (long long)(over->borrowed_bytes / moth_dtype_size(x->dtype)));
    FOR_EACH_TENSOR(each, self->args, self->op->schema->arg_count)
        MOTH_TRY(compute(context, *each));
    MOTH_TRY(tape_op_run(context, self, &over));
    recipe_release_inputs(self);
    return MOTH_OK;
}

moth_status recipe_use(moth_context *context, const moth_tensor *x) {
    recipe_note_read(tensor_of(x)->storage);
    MOTH_TRY(compute(context, x));
    storage_end_deferral(tensor_of(x)->storage);
    return MOTH_OK;
}

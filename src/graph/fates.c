/* Which results of a tape get elements. The script holds each until the collector or a scope frees it, so a
 * reference proves nothing. A result is stored if it is known to be needed, or is small. Otherwise it keeps a
 * recipe, and the plan learns whether the script reads it or discards it.
 *
 * A safe recipe has snapshots of its inputs, and so can always be computed. Once a plan has seen a result
 * discarded, and is past its first calls, it spares those copies when the function returns. */
#include "recipe.h"
#include "recorder_state.h"

/* Computing a recipe, and freeing it, recurse through its inputs. */
enum { DEEPEST_RECIPE = 200 };

typedef struct decision {
    recorder *recorder;
    tape *tape;
    plan *plan;
    bool has_returned, is_learning;
} decision;

static void find_holders(tape *recorded) {
    for (tape_buffer *each = recorded->buffers.items;
         each < recorded->buffers.items + recorded->buffers.count; each++) {
        each->is_held = each->maker >= 0 && each->storage->references > each->tensor_count;
    }
    for (int i = 0; i < recorded->tensors.count; i++) {
        const tensor *each = tensor_of(recorded->tensors.items[i]);
        if (each->storage->deferred && each->references > 1)
            tape_find(recorded, each->storage)->is_held = true;
    }
}

/* Whether an op's inputs will be, after the run, what they were for it. A safe recipe's snapshot keeps one
 * that the tape is yet to write, but the run must not have to write it first. */
static bool keeps_inputs(const tape *recorded, int op, bool is_safe) {
    FOR_EACH_ACCESS(each, recorded, op) {
        const tape_buffer *input = buffer_of(recorded, each);
        bool is_written_before = input->first_write >= 0 && input->first_write < op;
        if (input == &recorded->buffers.items[SHARED] || (is_safe && is_written_before) ||
            (input->last_write > op && (!is_safe || input->maker >= 0)))
            return false;
    }
    return true;
}

static bool must_be_stored(const decision *self, const tape_buffer *made) {
    const tape_op *maker = self->tape->ops.items[made->maker];
    const plan_op *planned = &self->plan->ops[made->maker];
    bool is_saved = made->storage->saved && !made->is_differentiated;
    return self->recorder->owner == &self->recorder->graphs || made->is_wanted || is_saved ||
           planned->use == USE_READ || maker->op->schema->result_count > 1 ||
           target_of(self->tape, made->maker)->tensor->numel < FEW_ELEMENTS;
}

/* A script clones in order to keep. A snapshot is contiguous, which changes the bits of any but a pointwise
 * op. And a recipe must not hold much more memory than it saves; a layer's weights live on in any case. */
static bool suits_a_recipe(const decision *self, const tape_buffer *made, bool is_safe) {
    const tape_op *maker = self->tape->ops.items[made->maker];
    if (op_may_fuse(maker->op) || maker->is_expanded)
        return maker->op != op_clone;
    enum { LAYER_SHRINKING = 16 };
    int64_t most = target_of(self->tape, made->maker)->tensor->numel * (maker->head ? LAYER_SHRINKING : 1);
    FOR_EACH_ACCESS(each, self->tape, made->maker) {
        if (each->tensor->numel > most && !(maker->head && each->arg > 0))
            return false;
    }
    return !is_safe;
}

/* A short reduction is stored while the script holds it, which depends on the collector. To store it always
 * costs less than to choose the kernels again and again. */
static bool is_stored_as_before(const decision *self, const tape_buffer *made) {
    const tape_op *maker = self->tape->ops.items[made->maker];
    return maker->kind == KIND_SHORT_FOLD && !maker->is_expanded && self->plan->ops[made->maker].was_stored &&
           self->recorder->owner != &self->recorder->graphs;
}

/* All the ops that read what a buffer holds in the end have been seen by now. */
static fate fate_of(const decision *self, const tape_buffer *made) {
    if (!made->is_held && made->recipe_depth == 0) {
        result_use *use = &self->plan->ops[made->maker].use;
        *use = *use == USE_READ ? USE_READ : USE_DISCARDED;
        return is_stored_as_before(self, made) ? FATE_STORED : FATE_DROPPED;
    }
    if (must_be_stored(self, made))
        return FATE_STORED;
    result_use use = self->plan->ops[made->maker].use;
    if (use == USE_UNKNOWN && !self->is_learning) /* the script may be collecting them */
        return FATE_WATCHED;
    bool is_safe = !self->has_returned || self->is_learning || made->needs_safe_recipe;
    if (!suits_a_recipe(self, made, is_safe))
        return FATE_WATCHED;
    if (made->last_write >= 0 || made->recipe_depth >= DEEPEST_RECIPE ||
        !keeps_inputs(self->tape, made->maker, is_safe) ||
        !recipe_hold_inputs(self->recorder->context, self->tape->ops.items[made->maker], is_safe))
        return is_safe ? FATE_WATCHED : FATE_RECIPE;
    FOR_EACH_ACCESS(each, self->tape, made->maker) {
        tape_buffer *input = buffer_of(self->tape, each);
        if (input != made && input->recipe_depth <= made->recipe_depth)
            input->recipe_depth = made->recipe_depth + 1;
        input->needs_safe_recipe |= is_safe;
    }
    return FATE_RECIPE;
}

static bool is_learning(const recorder *owner, const plan *planned) {
    return owner->owner->calls < planned->first_call + FIRST_CALLS;
}

int64_t fates_bytes_in_doubt(recorder *owner, const plan *planned, bool has_returned) {
    tape *recorded = &owner->tape;
    bool is_safe = !has_returned || is_learning(owner, planned);
    int64_t bytes = 0;
    find_holders(recorded);
    for (const tape_buffer *each = recorded->buffers.items;
         each < recorded->buffers.items + recorded->buffers.count; each++) {
        if (!each->is_held || each->is_wanted)
            continue;
        result_use use = planned->ops[each->maker].use;
        const tape_op *maker = recorded->ops.items[each->maker];
        if (use == USE_UNKNOWN || (use == USE_DISCARDED && (is_safe || (!maker->kind && maker->layer < 0))))
            bytes += each->storage->borrowed_bytes;
    }
    return bytes;
}

/* From the last op to the first, so that each recipe is known before those of its inputs. */
void fates_decide(recorder *owner, plan *planned, bool has_returned) {
    tape *recorded = &owner->tape;
    decision self = {owner, recorded, planned, has_returned, is_learning(owner, planned)};
    find_holders(recorded);
    for (int i = recorded->buffers.count - 1; i >= 0; i--) {
        tape_buffer *buffer = &recorded->buffers.items[i];
        if (buffer->maker >= 0 && buffer->fate == FATE_UNDECIDED)
            buffer->fate = fate_of(&self, buffer);
    }
}

/* Running a tape by its plan, a kernel at a time. A result gets its memory just before its kernel, and one
 * that is not stored gives it back after its last, so the pool hands the same memory to the next. The
 * recorder has all the state of a flush, which a coroutine or a finalizer may therefore continue. */
#include "core/dtype.h"
#include "core/snapshot.h"
#include "recipe.h"
#include "recorder_state.h"

static bool is_stored(const tape_buffer *made) {
    return made->fate == FATE_STORED || made->fate == FATE_WATCHED;
}

static void clear(recorder *self) {
    for (int i = 0; i < self->tape.ops.count; i++) {
        if (self->tape.ops.items[i])
            recipe_release_inputs(self->tape.ops.items[i]);
    }
    if (self->running)
        plan_release(self->running);
    self->running = NULL;
    self->context->unsettled -= self->tape.ops.count;
    tape_clear(&self->tape, self->pool);
}

void flush_abandon(recorder *self) {
    for (int i = 0; i < self->tape.buffers.count; i++) {
        const tape_buffer *each = &self->tape.buffers.items[i];
        if (each->maker >= 0 && each->storage->data != NO_ELEMENTS)
            storage_end_deferral(each->storage);
    }
    clear(self);
}

static void finish(recorder *self) {
    for (int i = 0; i < self->tape.buffers.count; i++) {
        const tape_buffer *each = &self->tape.buffers.items[i];
        if (each->fate == FATE_STORED)
            storage_end_deferral(each->storage);
        else if (each->fate == FATE_WATCHED || each->fate == FATE_RECIPE)
            recipe_attach(self, each->maker, each->storage);
    }
    clear(self);
}

/* ---- Kernels ---- */

static moth_status run_op(recorder *self, int op) {
    storage *made[MAX_RESULTS], **next = made;
    FOR_EACH_ACCESS(each, &self->tape, op) {
        if (each->arg == AS_RESULT)
            *next++ = tensor_of(each->tensor)->storage;
    }
    return tape_op_run(self->context, self->tape.ops.items[op], made);
}

/* Gives memory to a live op's result, if that outlasts the chain. */
static moth_status prepare_target(moth_call *call, const tape *recorded, int op) {
    moth_tensor *target = target_of(recorded, op)->tensor;
    const tape_buffer *buffer = buffer_of(recorded, target_of(recorded, op));
    if (buffer->maker < 0) {
        MOTH_TRY(snapshot_before_write(call->context, target));
    } else if (buffer->storage->data == NO_ELEMENTS && (is_stored(buffer) || buffer->spans_kernels)) {
        moth_tensor *elements;
        MOTH_TRY(call_temporary(call, target->device, target->dtype, target->numel, &elements));
        storage_take_elements(buffer->storage, elements);
    }
    if (target->data != NO_ELEMENTS)
        call->results[0] = value_of_tensor(target);
    return MOTH_OK;
}

static moth_status run_chain(recorder *self, plan_kernel *kernel, moth_call *call) {
    const int *ops = self->running->order + kernel->first;
    for (int i = 0; i < kernel->count; i++) {
        if (self->tape.ops.items[ops[i]]->is_live)
            MOTH_TRY(prepare_target(call, &self->tape, ops[i]));
    }
    MOTH_TRY(plan_bind(self->context, self->running, kernel, &self->tape));
    const moth_device *device = running(call)->device;
    const implementation *code = device == self->device ? self->chain_kernel : chain_kernel_of(device);
    call->data = &kernel->fused;
    pool_count_work(self->pool, call->results[0].tensor->numel);
    return code->function(call);
}

/* How many of a kernel's ops are live, and the last of them. */
static int count_live(const recorder *self, const plan_kernel *kernel, int *last) {
    int count = 0;
    for (const int *op = self->running->order + kernel->first, *end = op + kernel->count; op < end; op++) {
        if (self->tape.ops.items[*op]->is_live) {
            *last = *op;
            count++;
        }
    }
    return count;
}

/* Goes on to a kernel that has a live op, or else ends the flush. */
static void advance(recorder *self) {
    int last;
    do
        self->next_kernel++;
    while (self->next_kernel < self->running->kernel_count &&
           !count_live(self, &self->running->kernels[self->next_kernel], &last));
    if (self->next_kernel == self->running->kernel_count)
        finish(self);
}

/* An op that is alone runs best by its own kernel. */
static moth_status run_kernel(recorder *self) {
    plan_kernel *kernel = &self->running->kernels[self->next_kernel];
    tape *recorded = &self->tape;
    int last = 0;
    if (count_live(self, kernel, &last) == 1) {
        MOTH_TRY(run_op(self, last));
    } else {
        const tape_op *named = recorded->ops.items[last];
        moth_value result = {0};
        running_call call = {
            {self->context, named->op, .results = &result}, .backend = named->device->backend, named->device};
        moth_status status = run_chain(self, kernel, &call.public);
        call_end(&call.public);
        MOTH_TRY(status);
    }
    for (const int *op = self->running->order + kernel->first, *end = op + kernel->count; op < end; op++) {
        FOR_EACH_ACCESS(each, recorded, *op) {
            const tape_buffer *buffer = buffer_of(recorded, each);
            if (buffer->maker >= 0 && buffer->last_kernel == self->next_kernel && !is_stored(buffer) &&
                buffer->storage->data != NO_ELEMENTS)
                storage_drop_elements(buffer->storage);
        }
    }
    self->owner->kernels++;
    advance(self);
    return MOTH_OK;
}

/* ---- Flushing ---- */

/* Another context may have revoked host memory, or the script may have written to it. */
static moth_status check_host_memory(recorder *self) {
    const tape *recorded = &self->tape;
    for (int i = 0; recorded->buffers.items[SHARED].view_count && i < recorded->tensors.count; i++) {
        if (tensor_of(recorded->tensors.items[i])->storage->revoked)
            return context_fail(self->context,
                                "compile: host memory was revoked before a deferred op had used it");
    }
    return recorded->shares_all ? MOTH_OK : probe_check_samples(self->context, &self->owner->probe, recorded);
}

/* NULL if memory ran out. */
static plan *find_plan(recorder *self) {
    compiled *owner = self->owner;
    int64_t built = owner->plans.built;
    plan *found = plan_for(&self->planner, &owner->plans, &self->tape);
    if (owner->plans.built > built) {
        found->first_call = owner->calls;
        if (self->tape.buffers.items[SHARED].view_count && owner->calls > owner->probe.last_call + 1)
            owner->probe.calls = 0;
    }
    return found;
}

bool flush_may_waste(recorder *self, bool has_returned, int64_t bytes) {
    if (self->running || self->tape.made_bytes <= bytes)
        return false;
    const plan *found = find_plan(self);
    return found && fates_bytes_in_doubt(self, found, has_returned) > bytes;
}

static moth_status start(recorder *self, bool has_returned) {
    compiled *owner = self->owner;
    MOTH_TRY(check_host_memory(self));
    plan *found = find_plan(self);
    if (!found)
        return context_no_memory(self->context);
    fates_decide(self, found, has_returned);
    found->references++;
    owner->has_flushed = true;
    self->running = found;
    self->next_kernel = -1;
    advance(self);
    return MOTH_OK;
}

/* A finalizer that the collector runs may flush meanwhile, and fail in its turn. */
static moth_status attempt(recorder *self, bool is_start, bool has_returned, bool may_collect) {
    for (bool retried = false;;) {
        int64_t failures = self->failures;
        bool is_due = is_start ? !self->running && self->tape.ops.count : self->running != NULL;
        moth_status status = !is_due ? MOTH_OK : is_start ? start(self, has_returned) : run_kernel(self);
        if (status == MOTH_OK)
            return MOTH_OK;
        if (!may_collect || !context_should_retry(self->context, status, &retried) ||
            failures != self->failures) {
            self->failures++;
            flush_abandon(self);
            return status;
        }
    }
}

moth_status flush_begin(recorder *self, bool has_returned, bool may_collect) {
    return attempt(self, true, has_returned, may_collect);
}

moth_status flush_step(recorder *self, bool may_collect) {
    return attempt(self, false, false, may_collect);
}

moth_status flush_all(recorder *self, bool has_returned, bool may_collect) {
    while (self->tape.ops.count) {
        MOTH_TRY(flush_begin(self, has_returned, may_collect));
        MOTH_TRY(flush_step(self, may_collect));
    }
    return MOTH_OK;
}

moth_status flush_lone(recorder *self) {
    MOTH_TRY(run_op(self, 0));
    self->owner->kernels++;
    flush_abandon(self);
    return MOTH_OK;
}

/* Running a tape by its plan, a kernel at a time. A result gets its memory just before its kernel, and one
 * that is not stored gives it back after its last, so the pool hands the same memory to the next. The
 * recorder has all the state of a flush, which a coroutine or a finalizer may therefore continue. */
#include "core/dtype.h"
#include "core/packed.h"
#include "core/snapshot.h"
#include "layers.h"
#include "recipe.h"
#include "recorder_state.h"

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
        if (each->maker < 0 || each->storage->data == NO_ELEMENTS)
            continue;
        const plan *planned = self->running;
        if (planned && ((planned->last_kernels[i] >= self->next_kernel && each->last_write >= 0) ||
                        planned->ops[each->maker].is_channels_last))
            storage_drop_elements(each->storage); /* it may lack some writes, or lie in another order */
        else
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

/* Readies what a kernel writes. An op that runs by its own kernel makes the memory of its results itself. */
static moth_status prepare_targets(moth_call *call, const recorder *self, const plan_kernel *kernel) {
    FOR_EACH_KERNEL_ACCESS(each, self->running, kernel, &self->tape) {
        const tape_buffer *buffer = buffer_of(&self->tape, each);
        if (each->writes && buffer->maker < 0) {
            MOTH_TRY(snapshot_before_write(call->context, each->tensor));
        } else if (each->writes && buffer->storage->data == NO_ELEMENTS &&
                   (kernel->fused || each->arg != AS_RESULT)) {
            const moth_tensor *whole = self->tape.views.items[buffer->first_view].tensor;
            moth_tensor *elements;
            MOTH_TRY(call_temporary(call, whole->device, whole->dtype, whole->numel, &elements));
            storage_take_elements(buffer->storage, elements);
        }
    }
    return MOTH_OK;
}

static moth_status call_kernel(recorder *self, const plan_kernel *kernel, moth_call *call, bool is_bound) {
    if (kernel->is_layer)
        return layer_run(call, self->running, kernel, &self->tape, self->run);
    if (!is_bound)
        MOTH_TRY(prepare_targets(call, self, kernel));
    if (!kernel->fused)
        return run_op(self, self->running->lists.items[kernel->first_op]);
    if (!is_bound) {
        planned_nest_bind(kernel->fused, &self->tape);
        pool_count_work(self->pool, loop_tensor(&self->tape, kernel->fused->sites.items->op)->numel);
    }
    const moth_device *device = running(call)->device;
    kernel->fused->public.is_repeated = is_bound;
    call->data = &kernel->fused->public;
    return (device == self->device ? self->nest_kernel : nest_kernel_of(device))->function(call);
}

static moth_status run_kernel(recorder *self, const plan_kernel *kernel, bool is_bound) {
    const tape_op *named =
        self->tape.ops.items[self->running->lists.items[kernel->first_op + kernel->op_count - 1]];
    running_call call = {{self->context, named->op}, .backend = named->device->backend, named->device};
    moth_status status = call_kernel(self, kernel, &call.public, is_bound);
    if (call.temporaries)
        call_end(&call.public);
    return status;
}

/* NULL if the device has no such function. */
static const char *(*launch_holder_of(const moth_device *device))(int, bool) {
    const implementation *nests = device ? nest_kernel_of(device) : NULL;
    return nests ? ((const nest_backend *)nests->data)->hold_launches : NULL;
}

/* Ends the stretch of one GPU, and starts that of another. Either may be NULL. */
static moth_status hold_launches_on(recorder *self, const moth_device *next) {
    const moth_device *last = self->holding;
    if (!HAS_CUDA || next == last)
        return MOTH_OK;
    self->holding = NULL;
    const char *failure = last ? launch_holder_of(last)(last->index, false) : NULL;
    if (failure)
        return context_fail(self->context, "%s failed: %s", last->name, failure);
    if (launch_holder_of(next))
        launch_holder_of(self->holding = next)(next->index, true);
    return MOTH_OK;
}

/* A library's kernel may use the GPU's stream itself, so nothing is held back from it. */
static const moth_device *device_that_may_hold(const recorder *self, const plan_kernel *kernel) {
    const tape_op *first = self->tape.ops.items[self->running->lists.items[kernel->first_op]];
    if (!first->device->driver || kernel->fused)
        return first->device->driver ? first->device : NULL;
    const implementation *own = kernel_find(first->device->backend, first->op);
    return first->op->builtin && (!own || own->builtin) ? first->device : NULL;
}

static moth_status run_next(recorder *self, bool may_hold) {
    const plan *planned = self->running;
    const plan_kernel *kernel = &planned->kernels.items[self->next_kernel];
    if (HAS_CUDA && may_hold)
        MOTH_TRY(hold_launches_on(self, device_that_may_hold(self, kernel)));
    MOTH_TRY(run_kernel(self, kernel, false));
    FOR_EACH_KERNEL_ACCESS(each, planned, kernel, &self->tape) {
        const tape_buffer *buffer = buffer_of(&self->tape, each);
        if (planned->last_kernels[buffer - self->tape.buffers.items] == self->next_kernel &&
            !is_stored(buffer) && buffer->storage->data != NO_ELEMENTS)
            storage_drop_elements(buffer->storage);
    }
    self->owner->kernels++;
    if (++self->next_kernel == planned->kernels.count)
        finish(self);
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
    if (!plan_schedule(found, &self->tape))
        return context_no_memory(self->context);
    found->references++;
    owner->has_flushed = true;
    self->running = found;
    self->next_kernel = 0;
    self->run = self->tape.has_layers ? packed_next_run() : 0;
    if (found->kernels.count == 0 && !self->tape.is_repeated)
        finish(self);
    return MOTH_OK;
}

typedef enum stage { PLANNING, ONE_KERNEL, KERNEL_OF_MANY } stage;

/* A finalizer that the collector runs may flush meanwhile, and fail in its turn. */
static moth_status attempt(recorder *self, stage what, bool has_returned, bool may_collect) {
    for (bool retried = false;;) {
        int64_t failures = self->failures;
        bool is_due = what == PLANNING ? !self->running && self->tape.ops.count : self->running != NULL;
        moth_status status = !is_due            ? MOTH_OK
                             : what == PLANNING ? start(self, has_returned)
                                                : run_next(self, what == KERNEL_OF_MANY);
        if (status == MOTH_OK)
            return MOTH_OK;
        if (hold_launches_on(self, NULL) != MOTH_OK)
            status = MOTH_ERROR;
        if (!may_collect || !context_should_retry(self->context, status, &retried) ||
            failures != self->failures) {
            self->failures++;
            flush_abandon(self);
            return status;
        }
    }
}

moth_status flush_begin(recorder *self, bool has_returned, bool may_collect) {
    return attempt(self, PLANNING, has_returned, may_collect);
}

moth_status flush_step(recorder *self, bool may_collect) {
    return attempt(self, ONE_KERNEL, false, may_collect);
}

moth_status flush_all(recorder *self, bool has_returned, bool may_collect) {
    while (self->tape.ops.count) {
        MOTH_TRY(flush_begin(self, has_returned, may_collect));
        MOTH_TRY(attempt(self, KERNEL_OF_MANY, false, may_collect));
    }
    return hold_launches_on(self, NULL);
}

moth_status flush_lone(recorder *self) {
    MOTH_TRY(run_op(self, 0));
    self->owner->kernels++;
    flush_abandon(self);
    return MOTH_OK;
}

bool recorder_has_ops(const moth_context *context) {
    return context->recorder->tape.ops.count > 0;
}

moth_status recorder_run_kernel(moth_context *context) {
    MOTH_TRY(flush_begin(context->recorder, false, false));
    return flush_step(context->recorder, false);
}

void recorder_drop(moth_context *context) {
    flush_abandon(context->recorder);
    context->recorder->tape.is_repeated = false;
}

/* ---- Loops ---- */

void recorder_start_step(moth_context *context) {
    context->recorder->tape.is_repeated = true;
}

moth_status recorder_repeat(moth_context *context) {
    recorder *self = context->recorder;
    bool is_bound = self->running;
    if (self->tape.ops.count == 0)
        return MOTH_OK;
    if (!is_bound)
        MOTH_TRY(start(self, true));
    for (int k = 0; k < self->running->kernels.count; k++)
        MOTH_TRY(run_kernel(self, &self->running->kernels.items[k], is_bound));
    return MOTH_OK;
}

/* Deciding whether to defer a call, and recording it. */
#include "recorder_state.h"

#include "core/exposure.h"
#include "core/snapshot.h"
#include "layers.h"
#include "ops/rules.h"
#include "recipe.h"

#include <string.h>

/* From this size, an op gains from a plan's reuse of memory even if it cannot fuse. */
enum { MANY_ELEMENTS = 1 << 15 };

static void release(recorder *self) {
    flush_abandon(self);
    plan_cache_clear(&self->graphs.plans);
    planner_destroy(&self->planner);
    tape_destroy(&self->tape);
    self->context = NULL;
    if (self->recipes == 0)
        moth_free(self);
}

moth_status recorder_open(moth_context *context) {
    if (context->recorder)
        return MOTH_OK;
    recorder *self = context->recorder = moth_malloc(sizeof *self);
    if (!self)
        return context_no_memory(context);
    const moth_backend *meta = backend_first();
    while (!meta->options.shapes_only)
        meta = meta->next;
    *self =
        (recorder){.context = context, .pool = context->pool, .tape.generation = 1, .meta = &meta->device};
    context->release_recorder = release;
    return MOTH_OK;
}

void recorder_forget(recorder *self, compiled *function) {
    if (self && self->owner == function)
        self->owner = &self->graphs;
    plan_cache_clear(&function->plans);
    probe_destroy(&function->probe);
}

compiled *recorder_graphs(moth_context *context) {
    return &context->recorder->graphs;
}

void recorder_want(moth_context *context, const moth_tensor *x) {
    storage *over = tensor_of(x)->storage;
    tape_buffer *buffer = over->deferred ? tape_find(&context->recorder->tape, over) : NULL;
    if (buffer)
        buffer->is_wanted = true;
    else if (over->deferred)
        recipe_note_read(over);
}

/* Whether a tensor is deferred, and the tape will not compute it. */
static bool is_left_over(const recorder *self, const moth_tensor *x) {
    return tensor_of(x)->storage->deferred && !tape_find(&self->tape, tensor_of(x)->storage);
}

moth_status recorder_keep(moth_context *context, const moth_tensor *x) {
    recorder_want(context, x);
    return is_left_over(context->recorder, x) ? recipe_use(context, x) : MOTH_OK;
}

moth_status recorder_settle(moth_context *context, const moth_tensor *x) {
    recorder *self = context->recorder;
    if (x)
        recorder_want(context, x);
    MOTH_TRY(flush_all(self, false, false));
    return x ? recorder_keep(context, x) : MOTH_OK;
}

moth_status recorder_flush(moth_context *context, const compiled *returned) {
    return flush_all(context->recorder, context->recorder->owner == returned, true);
}

void recorder_note_borrowing(moth_context *context) {
    if (context->blocks.now.compiled)
        context->blocks.now.compiled->probe.has_seen_write = true;
}

void recorder_note_backward(moth_context *context) {
    context->recorder->differentiated = context->recorder->tape.ops.count;
}

bool recorder_is_done_with(moth_context *context, const moth_tensor *x) {
    return !tensor_of(x)->storage->deferred && !tape_precedes(&context->recorder->tape, x, false);
}

/* ---- Looking at a call ---- */

/* What the tensors of a call are like. */
typedef struct survey {
    bool follows_tape; /* the tape has an op that must run first */
    bool has_exposed, has_large_exposed;
    bool is_unusual; /* a tensor is sparse, or on another device, or is small host memory that gets written */
} survey;

/* It also computes the tensors that have only recipes. */
static moth_status survey_call(recorder *self, const moth_op *op, const moth_device *device,
                               const moth_value *args, survey *found) {
    for (int i = 0; i < op->schema->arg_count; i++) {
        FOR_EACH_TENSOR(each, &args[i], 1) {
            const moth_tensor *x = *each;
            storage *over = tensor_of(x)->storage;
            if (is_left_over(self, x))
                MOTH_TRY(recipe_use(self->context, x));
            if (self->tape.ops.count && !found->follows_tape)
                found->follows_tape = tape_precedes(&self->tape, x, writes_argument(op, args, i));
            found->is_unusual |= x->device != device && (x->ndim || x->device != device_default());
            if (storage_is_exposed(over)) {
                found->has_exposed = true;
                found->has_large_exposed |= x->numel >= FEW_HOST_ELEMENTS;
                found->is_unusual |= x->numel < FEW_HOST_ELEMENTS && writes_argument(op, args, i);
            }
        }
    }
    return MOTH_OK;
}

/* The elements of a pointwise op's result, if its operands broadcast; else some other number. */
static int64_t broadcast_size(const moth_op *op, const moth_value *args) {
    const moth_tensor *largest = NULL;
    double most = 1, size = 1;
    for (int i = 0; i < op->operand_count; i++) {
        if (args[i].kind == MOTH_KIND_TENSOR) {
            largest = largest && largest->ndim >= args[i].tensor->ndim ? largest : args[i].tensor;
            most *= (double)args[i].tensor->numel;
        }
    }
    if (!largest || most == (double)largest->numel || most < FEW_ELEMENTS)
        return (int64_t)most;
    for (int back = 1; back <= largest->ndim; back++) {
        int64_t along = 1;
        for (int i = 0; i < op->operand_count && along == 1; i++) {
            const moth_tensor *x = args[i].kind == MOTH_KIND_TENSOR ? args[i].tensor : NULL;
            along = x && x->ndim >= back ? x->shape[x->ndim - back] : 1;
        }
        size *= (double)along;
    }
    return size < MAX_ELEMENTS ? (int64_t)size : MAX_ELEMENTS;
}

/* About how many elements a call works on. */
static int64_t size_of_call(const moth_op *op, const moth_value *args) {
    if (op->tags & TAG_POINTWISE)
        return broadcast_size(op, args);
    if (op->tags & GATHERS && args[2].tensor->numel > args->tensor->numel)
        return args[2].tensor->numel;
    if (args->kind == MOTH_KIND_TENSOR)
        return args->tensor->numel;
    int64_t numel = 0;
    FOR_EACH_TENSOR(each, args, op->tags & JOINS ? 1 : 0)
        numel += numel < MAX_ELEMENTS ? (*each)->numel : 0;
    if (op->tags & COPIES)
        shape_check(args->count, args->integers, &numel);
    return numel;
}

/* Whether a call's result may be a view, so that only its shape rule can tell whether it reads anything. */
static bool may_be_view(const moth_op *op) {
    return !op->in_place && op->schema->results[0].alias;
}

/* Whether a call that runs later does what it would do now. In the step of a loop, every op waits its turn.
 */
static bool may_wait(const recorder *self, const moth_op *op, const moth_value *args) {
    if (op->portable == nothing_to_compute || self->tape.is_repeated)
        return op->portable != nothing_to_compute;
    return !(op->tags & (TAG_RANDOM | TAG_SIDE_EFFECTS)) &&
           (op->tags & COPIES || !(op->tags & TAG_FACTORY)) &&
           (!(op->tags & CHECKS_ELEMENTS) || kind_checks_indices(self, op, args));
}

/* Whether a call tells the script something of a tensor's elements, or changes a shape. */
static bool is_break(const moth_op *op, const moth_value *args) {
    for (int i = 0; op == op_index && i < args[1].count; i++) {
        if (args[1].tensors[i] && args[1].tensors[i]->dtype == MOTH_BOOL)
            return true;
    }
    return op->tags & (TAG_DATA_DEPENDENT | RESIZES);
}

/* ---- Recording ---- */

static void release_results(const moth_op *op, moth_value *results) {
    for (int i = 0; i < op->schema->result_count; i++)
        moth_value_release(&results[i]);
}

/* Runs the shape rule alone, in a call on meta whose arguments it may replace. Gives false if the call is
 * wrong, or if its check needs the elements. It is then to run at once, and raise by itself. */
static bool describe(const recorder *self, running_call *call) {
    const moth_op *op = call->public.op;
    moth_value *results = memset(call->public.results, 0, (size_t)op->schema->result_count * sizeof *results);
    bool is_described = op->rule(&call->public) == MOTH_OK &&
                        (!call->skipped_check || self->tape.is_repeated) &&
                        results->kind == MOTH_KIND_TENSOR && results->tensor->numel > 0;
    call_end(&call->public);
    if (!is_described)
        release_results(op, results);
    return is_described;
}

/* Whether a call's writes can be recorded. Those that would raise cannot. */
static bool writes_are_plain(const recorder *self, const moth_op *op, const moth_value *args) {
    for (int i = 0; op->tags & TAG_INPLACE && i < op->schema->arg_count; i++) {
        if (args[i].kind != MOTH_KIND_TENSOR || !writes_argument(op, args, i))
            continue;
        const storage *over = tensor_of(args[i].tensor)->storage;
        if (tensor_overlaps_itself(args[i].tensor) || tape_has_snapshot(&self->tape, over))
            return false;
        for (int k = 0; k < i; k++) {
            if (args[k].kind == MOTH_KIND_TENSOR && writes_argument(op, args, k) &&
                (tensor_of(args[k].tensor)->storage == over ||
                 tensors_clash(args[k].tensor, args[i].tensor) || storage_is_exposed(over)))
                return false;
        }
    }
    return true;
}

/* Copies of the small operands that lie in host memory, where the script may write before the tape runs. */
typedef struct copies {
    int count;
    moth_tensor *tensors[MAX_ARGS];
} copies;

/* Leaves `*suits` false if an operand cannot be copied now. A copy is contiguous, which may change the order
 * of a sum. */
static moth_status copy_exposed(recorder *self, const moth_op *op, moth_value *args, copies *made,
                                bool *suits) {
    *suits = false;
    for (moth_value *arg = args; arg < args + op->schema->arg_count; arg++) {
        FOR_EACH_TENSOR(each, arg, 1) {
            if (!storage_is_exposed(tensor_of(*each)->storage) || (*each)->numel >= FEW_HOST_ELEMENTS)
                continue;
            if (arg->kind != MOTH_KIND_TENSOR || tape_precedes(&self->tape, *each, false) ||
                !((*each)->contiguous || op_may_fuse(op)))
                return MOTH_OK;
            MOTH_TRY(snapshot_take(self->context, *each, each));
            made->tensors[made->count++] = *each;
        }
    }
    *suits = true;
    return MOTH_OK;
}

static moth_status append(recorder *self, compiled *owner, const running_call *described) {
    const moth_op *op = described->public.op;
    const moth_value *args = described->args, *results = described->public.results;
    tape *recorded = &self->tape;
    for (int i = 0; op->tags & TAG_INPLACE && i < op->schema->arg_count; i++) {
        if (args[i].kind == MOTH_KIND_TENSOR && writes_argument(op, args, i))
            MOTH_TRY(snapshot_before_write(self->context, args[i].tensor));
    }
    for (int i = 0; !op->in_place && i < op->schema->result_count; i++)
        tensor_defer(results[i].tensor, self->device);
    if (recorded->ops.count == 0) {
        self->owner = owner;
        self->started_at = pool_in_use(self->pool);
        self->differentiated = 0;
        recorded->shares_all = owner == &self->graphs;
    }
    int known_views = recorded->views.count;
    tape_op *added = tape_add(recorded, self->pool, op, args, results);
    if (!added)
        return context_no_memory(self->context);
    added->device = self->device;
    added->promoted = described->public.dtype;
    kind_assign(self, described->skipped_check);
    FOR_EACH_ACCESS(each, recorded, recorded->ops.count - 1) {
        if (each->writes && each->arg != AS_RESULT)
            storage_count_write(tensor_of(each->tensor)->storage);
        buffer_of(recorded, each)->is_differentiated |=
            buffer_of(recorded, each)->maker < self->differentiated;
    }
    if (!recorded->shares_all)
        probe_take_samples(recorded, known_views);
    self->context->unsettled++;
    self->recorded += owner != &self->graphs;
    return MOTH_OK;
}

/* Leaves `*outcome` as it is if the call cannot be deferred. */
static moth_status defer(recorder *self, compiled *owner, const moth_op *op, const moth_value *given,
                         const survey *found, moth_value *results, verdict *outcome) {
    moth_value args[MAX_ARGS];
    running_call call = {
        {self->context, op, args, op->schema->arg_count, results}, args, self->meta->backend, self->meta};
    size_t bytes = (size_t)op->schema->arg_count * sizeof *args;
    memcpy(args, given, bytes);
    if (!writes_are_plain(self, op, given) || !describe(self, &call))
        return MOTH_OK;
    if (may_be_view(op) && tensor_of(results->tensor)->storage == tensor_of(given->tensor)->storage) {
        *outcome = VERDICT_DONE;
        return MOTH_OK;
    }
    if (!(op->tags & TAG_POINTWISE) || call.skipped_check) /* only there are the replacements plain numbers */
        memcpy(args, given, bytes);
    copies made = {0};
    bool suits = true;
    moth_status status = found->has_exposed ? copy_exposed(self, op, args, &made, &suits) : MOTH_OK;
    if (status == MOTH_OK && suits && (status = append(self, owner, &call)) == MOTH_OK)
        *outcome = VERDICT_DONE;
    else
        release_results(op, results);
    while (made.count > 0)
        moth_tensor_release(made.tensors[--made.count]);
    return status;
}

/* ---- Offers ---- */

static verdict flush_for(recorder *self, const moth_op *op, const moth_value *args, verdict why) {
    FOR_EACH_TENSOR(each, args, op->schema->arg_count)
        recorder_want(self->context, *each);
    return why;
}

void recorder_excuse_break(moth_context *context) {
    context->recorder->is_excused = true;
}

/* For a call that may use any memory. A break is reported unless it is known, and has nothing to run. */
static moth_status interrupt(recorder *self, compiled *owner, const moth_op *op, const moth_value *args,
                             verdict *outcome) {
    bool is_reported = owner && owner != &self->graphs;
    bool is_news = is_reported && !self->is_excused &&
                   (owner->breaks == owner->most_breaks || owner->calls <= FIRST_CALLS);
    if (self->tape.ops.count || is_news || self->tape.is_repeated) {
        *outcome = flush_for(self, op, args, is_reported ? VERDICT_BREAK : VERDICT_FLUSH);
        return MOTH_OK;
    }
    self->is_excused = false;
    if (is_reported) {
        owner->most_breaks += owner->breaks++ == owner->most_breaks;
        probe_end_stretch(self->context, &owner->probe);
    }
    FOR_EACH_TENSOR(each, args, op->schema->arg_count)
        MOTH_TRY(recorder_settle(self->context, *each));
    return MOTH_OK;
}

static bool has_tensors(const moth_op *op, const moth_value *args) {
    FOR_EACH_TENSOR(each, args, op->schema->arg_count)
        return true;
    return false;
}

/* The tape keeps its inputs alive, also those that the script has freed, so it runs before they add up. */
static bool is_due(const recorder *self) {
    int64_t limit = self->pool->max_bytes / 8, grown = pool_in_use(self->pool) - self->started_at;
    return self->tape.is_full || grown > (limit && limit < CYCLE_BYTES ? limit : CYCLE_BYTES);
}

static bool has_mode(const blocks *state) {
    for (const mode_stack *each = state->top; each; each = each->outer) {
        for (const frame *block = each->frames; block < each->frames + each->depth; block++) {
            if (block->key && block->key->kind == KEY_MODE)
                return true;
        }
    }
    return state->now.count > 0;
}

/* Whether the tape is one op of no great size, which then has nothing to gain. A mode must see it run. */
static bool is_lone(const recorder *self) {
    return self->tape.ops.count == 1 && !self->tape.has_layers && !self->running &&
           !has_mode(&self->context->blocks) &&
           (self->tape.shares_all || !self->tape.buffers.items[SHARED].view_count) &&
           target_of(&self->tape, 0)->tensor->numel < MANY_ELEMENTS;
}

/* Runs a call here, where that shows what the caller could not tell. */
static moth_status run_now(recorder *self, compiled *owner, const moth_op *op, const choice *chosen,
                           const moth_value *given, moth_value *results, bool is_probed) {
    moth_value args[MAX_ARGS];
    memcpy(args, given, (size_t)op->schema->arg_count * sizeof *args);
    if (is_probed)
        probe_before(self->context, &owner->probe, op, given);
    MOTH_TRY(call_native(self->context, op, chosen->key->backend, chosen->device, args, results));
    if (is_probed)
        probe_after(self->context, &owner->probe, op, given);
    owner->kernels +=
        !may_be_view(op) || tensor_of(results->tensor)->storage != tensor_of(given->tensor)->storage;
    return MOTH_OK;
}

static moth_status offer_kernel(recorder *self, compiled *owner, const moth_op *op, const choice *chosen,
                                const moth_value *args, moth_value *results, verdict *outcome) {
    survey found = {0};
    if (!(op->tags & TAG_FACTORY)) /* which reads at most a shape */
        MOTH_TRY(survey_call(self, op, chosen->device, args, &found));
    if (chosen->device != self->device)
        self->nest_kernel = nest_kernel_of(self->device = chosen->device);
    bool is_graph = owner == &self->graphs, is_probed = false, gains = false;
    if (owner && self->nest_kernel) {
        const nest_backend *backend = self->nest_kernel->data;
        int64_t size = size_of_call(op, args);
        bool may_fuse =
            op_may_fuse(op) || op->tags & (JOINS | GATHERS) || (op->tags & FOLDS && found.follows_tape);
        gains = (may_fuse && size >= backend->least_elements) || self->tape.is_repeated ||
                layers_start_with(backend->layers, op, args) ||
                (HAS_CUDA && backend->hold_launches && !may_be_view(op));
        if (!gains && found.follows_tape && !may_be_view(op) && is_lone(self)) {
            MOTH_TRY(flush_lone(self));
            found.follows_tape = false;
        }
        bool is_composite = self->context->blocks.now.compiled == &self->graphs;
        gains |= is_graph ? found.follows_tape && (may_be_view(op) || self->tape.has_expanded ||
                                                   self->tape.has_layers || is_composite)
                          : found.follows_tape || size >= MANY_ELEMENTS;
        found.has_exposed &= !is_graph; /* no script runs between the ops of a graph */
        is_probed = found.has_exposed && probe_is_on(&owner->probe);
        gains &= !(found.has_exposed && found.has_large_exposed && !probe_trusts(&owner->probe));
    }
    bool is_waiting = self->tape.ops.count > 0;
    if (is_waiting &&
        (is_due(self) || ((gains || found.follows_tape) && (self->running || self->owner != owner)))) {
        *outcome = flush_for(self, op, args, VERDICT_FLUSH);
        return MOTH_OK;
    }
    if (gains && !found.is_unusual && may_wait(self, op, args))
        MOTH_TRY(defer(self, owner, op, args, &found, results, outcome));
    if (*outcome == VERDICT_DONE)
        return MOTH_OK;
    if (found.follows_tape || self->tape.is_repeated) {
        *outcome = flush_for(self, op, args, VERDICT_FLUSH);
    } else if (owner && (is_probed || may_be_view(op))) {
        *outcome = VERDICT_DONE;
        return run_now(self, owner, op, chosen, args, results, is_probed);
    } else if (owner) {
        owner->kernels += op->portable != nothing_to_compute;
    }
    return MOTH_OK;
}

moth_status recorder_offer(moth_context *context, compiled *owner, const moth_op *op, const choice *chosen,
                           const moth_value *args, moth_value *results, verdict *outcome) {
    recorder *self = context->recorder;
    *outcome = VERDICT_RUN;
    if (chosen->route != ROUTE_NATIVE) {
        bool is_kernel = chosen->route != ROUTE_COMPOSITE && chosen->key->backend && has_tensors(op, args);
        return chosen->route == ROUTE_LIBRARY || is_kernel ? interrupt(self, owner, op, args, outcome)
                                                           : MOTH_OK;
    }
    if (chosen->key->backend->layout)
        return interrupt(self, NULL, op, args, outcome);
    if (op->tags & TAG_VIEW && op->portable == nothing_to_compute)
        return MOTH_OK;
    if (is_break(op, args))
        return interrupt(self, owner, op, args, outcome);
    return offer_kernel(self, owner, op, chosen, args, results, outcome);
}

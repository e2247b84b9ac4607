/* Running a graph. Each value is released after its last use, so the pool gives its memory to the next. */
#include "core/call.h"
#include "core/invoke.h"
#include "graph.h"
#include "intrinsics.h"
#include "recorder.h"

#include <string.h>

typedef enum pace {
    AT_ONCE,
    IN_PIECES, /* a step returns early where the tape must run, and after each turn of a scan */
    RECORDING  /* the step of a loop, which fails at what cannot be deferred */
} pace;

/* One block of the pool, with the values and then the lists. */
struct runner {
    moth_context *context;
    const moth_graph *graph;
    moth_value *values;   /* each owns what it points to */
    moth_tensor **listed; /* room for the lists of one step */
    size_t bytes;
    pace pace;
    int next_step;
    bool must_flush;   /* before that step can run */
    struct loop *scan; /* that step, if it is under way */
};

FLATTEN static moth_status read_args(const runner *self, const step *each, arguments *into) {
    moth_tensor **listed = self->listed;
    for (int i = 0; i < each->op->schema->arg_count; i++) {
        const operand *arg = &self->graph->args.items[each->first_arg + i];
        into->values[i] = arg->from >= 0 ? self->values[arg->from] : arg->literal;
        if (arg->from != FROM_LIST)
            continue;
        into->values[i] = (moth_value){MOTH_KIND_TENSORS, arg->literal.count, .tensors = listed};
        for (int k = 0; k < arg->literal.count; k++) {
            int64_t from = arg->literal.integers[k];
            if (from >= 0 && self->values[from].kind != MOTH_KIND_TENSOR)
                return arguments_reject(self->context, each->op, i, "a list with an item that is no tensor");
            *listed++ = from >= 0 ? self->values[from].tensor : NULL;
        }
    }
    return arguments_bind(self->context, each->op, into);
}

/* A whole number is an integer, as it is once it has passed through Lua. */
static void settle_number(moth_value *value) {
    if (value->kind == MOTH_KIND_FLOAT)
        *value = value_of_lua_number(value->real);
}

/* `caller` may be NULL. */
static moth_status call_op(moth_context *context, const moth_op *op, const moth_value *args,
                           moth_value *results, runner *caller) {
    bool is_step = caller && caller->pace == RECORDING;
    choice chosen;
    verdict outcome = VERDICT_RUN;
    moth_status status;
    do {
        if (outcome >= VERDICT_FLUSH && caller && caller->pace == IN_PIECES) {
            caller->must_flush = true;
            return MOTH_OK;
        }
        if (outcome >= VERDICT_FLUSH) {
            MOTH_TRY(recorder_flush(context, NULL));
            MOTH_TRY(context_prepare(context));
        }
        MOTH_TRY(dispatch_choose(context, op, args, &chosen));
        status = recorder_offer(context, recorder_graphs(context), op, &chosen, args, results, &outcome);
        if (is_step && (status != MOTH_OK || outcome >= VERDICT_FLUSH || chosen.route != ROUTE_NATIVE))
            return MOTH_ERROR;
    } while (status == MOTH_OK && outcome >= VERDICT_FLUSH);
    if (status == MOTH_OK && outcome == VERDICT_RUN && chosen.route == ROUTE_NATIVE) {
        moth_value own[MAX_ARGS];
        memcpy(own, args, (size_t)op->schema->arg_count * sizeof *own);
        status = call_native(context, op, chosen.key->backend, chosen.device, own, results);
    }
    if (status == MOTH_OK ? chosen.route == ROUTE_NATIVE : status != MOTH_NO_MEMORY || !context->host)
        return status;
    FOR_EACH_TENSOR(x, args, op->schema->arg_count) /* `invoke` knows no recorder, but collects garbage */
        MOTH_TRY(recorder_settle(context, *x));
    moth_value made[MAX_RESULTS];
    MOTH_TRY(invoke(context, op, args, made));
    memcpy(results, made, (size_t)op->schema->result_count * sizeof *made);
    return context_prepare(context);
}

moth_status graph_call(moth_context *context, const moth_op *op, const moth_value *args,
                       moth_value *results) {
    return call_op(context, op, args, results, NULL);
}

/* Its large frame must not be part of `run`, which each scan inside another puts on the stack again. */
__attribute__((noinline)) static moth_status run_call(runner *self, const step *each) {
    arguments args;
    MOTH_TRY(read_args(self, each, &args));
    moth_value *results = &self->values[each->first_result];
    if (each->infers)
        return intrinsic_infer(self->context, each->op, args.values, results);
    return call_op(self->context, each->op, args.values, results, self);
}

static moth_status run_intrinsic(runner *self, const step *each) {
    if (each->body && self->pace == RECORDING)
        return MOTH_ERROR;
    if (each->body && self->pace == AT_ONCE)
        MOTH_TRY(recorder_flush(self->context, NULL));
    self->must_flush = each->body && !self->scan && recorder_has_ops(self->context);
    if (self->must_flush)
        return MOTH_OK;
    const operand *args = each->arg_count ? &self->graph->args.items[each->first_arg] : NULL;
    return intrinsic_run(&(intrinsic_call){self->context, each, args, self->values,
                                           self->pace == IN_PIECES ? &self->scan : NULL});
}

__attribute__((always_inline)) static inline moth_status run_step(runner *self) {
    const step *each = &self->graph->steps.items[self->next_step];
    MOTH_TRY(each->op ? run_call(self, each) : run_intrinsic(self, each));
    if (self->must_flush || self->scan)
        return MOTH_OK;
    for (int i = 0; i < each->result_count; i++)
        settle_number(&self->values[each->first_result + i]);
    for (int i = each->first_release; i >= 0; i = self->graph->next_release[i])
        moth_value_release(&self->values[i]);
    self->next_step++;
    return MOTH_OK;
}

static bool has_steps_left(const runner *self) {
    return self->next_step < self->graph->steps.count;
}

static moth_status copy_outputs(const runner *self, moth_value *outputs) {
    for (int i = 0; i < self->graph->outputs.count; i++) {
        const operand *each = &self->graph->outputs.items[i];
        const moth_value *value = each->from >= 0 ? &self->values[each->from] : &each->literal;
        if (moth_value_copy(self->context, value, &outputs[i]) != MOTH_OK) {
            while (i > 0)
                moth_value_release(&outputs[--i]);
            return MOTH_NO_MEMORY;
        }
    }
    return MOTH_OK;
}

moth_status runner_new(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                       runner **made) {
    MOTH_TRY(recorder_open(context));
    size_t value_bytes = (size_t)graph->value_count * sizeof(moth_value);
    size_t bytes = sizeof(runner) + value_bytes + (size_t)graph->most_listed * sizeof(moth_tensor *);
    runner *self = *made = pool_take(context->pool, bytes, (charge){0});
    if (!self)
        return context_no_memory(context);
    moth_value *values = memset(self + 1, 0, value_bytes);
    *self = (runner){context, graph, values, (moth_tensor **)(values + graph->value_count), bytes, IN_PIECES};
    int given = graph->inputs.count;
    for (int i = 0; i < given + graph->constants.count; i++) {
        values[i] = i < given ? inputs[i] : value_of_tensor(graph->constants.items[i - given].tensor);
        settle_number(&values[i]);
        if (values[i].kind == MOTH_KIND_TENSOR)
            moth_tensor_retain(values[i].tensor);
    }
    return MOTH_OK;
}

moth_status runner_advance(runner *self) {
    self->must_flush = (self->must_flush || !has_steps_left(self)) && recorder_has_ops(self->context);
    if (self->must_flush)
        return recorder_run_kernel(self->context);
    MOTH_TRY(context_prepare(self->context));
    return has_steps_left(self) ? run_step(self) : MOTH_OK;
}

bool runner_is_done(const runner *self) {
    return !has_steps_left(self) && !recorder_has_ops(self->context);
}

static void runner_free(runner *self) {
    if (self->scan)
        scan_free(self->scan);
    for (int i = 0; i < self->graph->value_count; i++) {
        if (self->values[i].kind != MOTH_KIND_NONE)
            moth_value_release(&self->values[i]);
    }
    pool_give(self->context->pool, self, self->bytes, (charge){0});
}

moth_status runner_end(runner *self, moth_status status, moth_value *outputs) {
    moth_context *context = self->context;
    bool is_step = self->pace == RECORDING;
    if (status == MOTH_OK)
        status = copy_outputs(self, outputs);
    runner_free(self);
    if (status != MOTH_OK && !is_step)
        recorder_flush(context, NULL); /* the writes before a step that failed */
    return status;
}

void runner_cancel(runner *self) {
    recorder_drop(self->context);
    runner_free(self);
}

static moth_status run(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                       moth_value *outputs, pace how) {
    runner *self;
    MOTH_TRY(runner_new(context, graph, inputs, &self));
    self->pace = how;
    moth_status status = MOTH_OK;
    while (status == MOTH_OK && has_steps_left(self))
        status = run_step(self);
    return runner_end(self, status, outputs);
}

moth_status graph_start(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                        moth_value *outputs) {
    return run(context, graph, inputs, outputs, AT_ONCE);
}

moth_status graph_complete(moth_context *context, const moth_graph *graph, moth_status status,
                           moth_value *outputs) {
    moth_status flushed = recorder_flush(context, NULL);
    status = status == MOTH_OK ? flushed : status;
    for (int i = 0; status != MOTH_OK && i < graph->outputs.count; i++)
        moth_value_release(&outputs[i]);
    return status;
}

moth_status graph_run(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                      moth_value *outputs) {
    MOTH_TRY(graph_start(context, graph, inputs, outputs));
    return graph_complete(context, graph, MOTH_OK, outputs);
}

bool graph_record_step(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                       moth_value *outputs) {
    return run(context, graph, inputs, outputs, RECORDING) == MOTH_OK;
}

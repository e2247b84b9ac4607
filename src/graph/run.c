/* Running a graph. Each value is released after its last use, so the pool gives its memory to the next. */
#include "core/call.h"
#include "core/invoke.h"
#include "graph.h"
#include "intrinsics.h"
#include "recorder.h"

#include <string.h>

/* One block of the pool, with the values and then the lists. */
typedef struct runner {
    moth_context *context;
    const moth_graph *graph;
    moth_value *values;   /* each owns what it points to */
    bool is_step;         /* of a loop: it is only recorded, and fails at what cannot be */
    moth_tensor **listed; /* room for the lists of one step */
} runner;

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

static moth_status call_op(moth_context *context, const moth_op *op, const moth_value *args,
                           moth_value *results, bool is_step) {
    choice chosen;
    verdict outcome = VERDICT_RUN;
    moth_status status;
    do {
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
    return call_op(context, op, args, results, false);
}

/* Its large frame must not be part of run_steps, which each scan inside another puts on the stack again. */
__attribute__((noinline)) static moth_status run_call(runner *self, const step *each) {
    arguments args;
    MOTH_TRY(read_args(self, each, &args));
    moth_value *results = &self->values[each->first_result];
    if (each->infers)
        return intrinsic_infer(self->context, each->op, args.values, results);
    return call_op(self->context, each->op, args.values, results, self->is_step);
}

static moth_status run_intrinsic(runner *self, const step *each) {
    if (each->body && self->is_step)
        return MOTH_ERROR;
    if (each->body)
        MOTH_TRY(recorder_flush(self->context, NULL));
    const operand *args = each->arg_count ? &self->graph->args.items[each->first_arg] : NULL;
    return intrinsic_run(&(intrinsic_call){self->context, each, args, self->values});
}

static moth_status run_steps(runner *self) {
    const moth_graph *graph = self->graph;
    for (int s = 0; s < graph->steps.count; s++) {
        const step *each = &graph->steps.items[s];
        MOTH_TRY(each->op ? run_call(self, each) : run_intrinsic(self, each));
        for (int i = 0; i < each->result_count; i++)
            settle_number(&self->values[each->first_result + i]);
        for (int i = each->first_release; i >= 0; i = graph->next_release[i])
            moth_value_release(&self->values[i]);
    }
    return MOTH_OK;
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

static moth_status run(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                       moth_value *outputs, bool is_step) {
    MOTH_TRY(recorder_open(context));
    size_t value_bytes = (size_t)graph->value_count * sizeof(moth_value);
    size_t bytes = sizeof(runner) + value_bytes + (size_t)graph->most_listed * sizeof(moth_tensor *);
    runner *self = pool_take(context->pool, bytes, (charge){0});
    if (!self)
        return context_no_memory(context);
    self->context = context;
    self->graph = graph;
    self->is_step = is_step;
    self->values = (moth_value *)(self + 1);
    self->listed = (moth_tensor **)(self->values + graph->value_count);
    memset(self->values, 0, value_bytes);
    int given = graph->inputs.count;
    for (int i = 0; i < given + graph->constants.count; i++) {
        self->values[i] = i < given ? inputs[i] : value_of_tensor(graph->constants.items[i - given].tensor);
        settle_number(&self->values[i]);
        if (self->values[i].kind == MOTH_KIND_TENSOR)
            moth_tensor_retain(self->values[i].tensor);
    }
    moth_status status = run_steps(self);
    if (status == MOTH_OK)
        status = copy_outputs(self, outputs);
    for (int i = 0; i < graph->value_count; i++) {
        if (self->values[i].kind != MOTH_KIND_NONE)
            moth_value_release(&self->values[i]);
    }
    if (status != MOTH_OK && !is_step)
        recorder_flush(context, NULL); /* the writes before a step that failed */
    pool_give(context->pool, self, bytes, (charge){0});
    return status;
}

moth_status graph_start(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                        moth_value *outputs) {
    return run(context, graph, inputs, outputs, false);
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
    return run(context, graph, inputs, outputs, true) == MOTH_OK;
}

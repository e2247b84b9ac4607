/* A host's run of a graph in slices of time. The results are stored before the last slice copies them into
 * the buffers, so the host never sees a buffer half written. */
#include "base/os.h"
#include "graph.h"

#include <math.h>
#include <string.h>

/* One block of the pool, with the values and then `seen`. */
typedef struct sliced_run {
    host_call call;
    runner *runner;
    moth_value *outputs; /* the host's array */
    size_t bytes;
    int held;            /* how many inputs and slots there are */
    moth_tensor *seen;   /* for each: what its tensor was like after the last slice */
    moth_value values[]; /* the inputs and the slots, which it owns, and then the results */
} sliced_run;

static void note_tensors(sliced_run *self) {
    for (int i = 0; i < self->held; i++) {
        if (self->values[i].kind == MOTH_KIND_TENSOR)
            self->seen[i] = *self->values[i].tensor;
    }
}

/* The deferred kernels were checked against the tensors as they were. */
static moth_status check_tensors(const sliced_run *self) {
    const moth_graph *graph = self->call.graph;
    for (int i = 0; i < self->held; i++) {
        if (self->values[i].kind != MOTH_KIND_TENSOR)
            continue;
        const moth_tensor *x = self->values[i].tensor, *was = &self->seen[i];
        bool is_revoked = tensor_of(x)->storage->revoked;
        if (!is_revoked && x->data == was->data && tensor_has_shape(x, was->ndim, was->shape) &&
            memcmp(x->strides, was->strides, (size_t)x->ndim * sizeof *x->strides) == 0)
            continue;
        int output = i - graph->inputs.count;
        return context_fail(self->call.context, "graph: %s '%.80s' was %s between two slices",
                            output < 0 ? "input" : "the buffer for output",
                            output < 0 ? graph->inputs.items[i].name : graph->output_types.items[output].name,
                            is_revoked ? "revoked" : "resized");
    }
    return MOTH_OK;
}

static void end(sliced_run *self) {
    moth_context *context = self->call.context;
    context->sliced = NULL;
    if (self->runner)
        runner_cancel(self->runner);
    for (int i = 0; i < self->held; i++)
        moth_value_release(&self->values[i]);
    pool_spare(context->pool, self, self->bytes, (charge){0});
}

moth_status moth_graph_begin(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                             int input_count, moth_value *outputs, int output_count) {
    if (context->host)
        return context_fail(context,
                            "moth_graph_begin: a Lua state's context cannot run a graph in slices; make "
                            "another with moth_context_new");
    if (context->sliced)
        return context_fail(context, "graph: " HAS_SLICED_RUN);
    MOTH_TRY(host_call_check(&(host_call){context, graph, inputs, outputs}, input_count, output_count));
    int held = input_count + output_count;
    size_t value_bytes = (size_t)(held + output_count) * sizeof(moth_value);
    size_t bytes = sizeof(sliced_run) + value_bytes + (size_t)held * sizeof(moth_tensor);
    sliced_run *self = pool_take(context->pool, bytes, (charge){0});
    if (!self)
        return context_no_memory(context);
    moth_value *values = self->values, *results = values + held;
    *self = (sliced_run){{context, graph, values, values + input_count, results},
                         .outputs = outputs,
                         bytes,
                         held,
                         (moth_tensor *)(results + output_count)};
    memset(values, 0, value_bytes);
    for (int i = 0; i < held; i++) {
        const moth_value *given = i < input_count ? &inputs[i] : &outputs[i - input_count];
        if (given->kind == MOTH_KIND_TENSOR)
            values[i] = value_of_tensor(moth_tensor_retain(given->tensor));
    }
    note_tensors(self);
    context->sliced = self;
    context->cancel_sliced = moth_graph_cancel;
    moth_status status = runner_new(context, graph, inputs, &self->runner);
    if (status != MOTH_OK)
        end(self);
    return status;
}

/* `status` is that of the last piece. */
static moth_status finish(sliced_run *self, moth_status status) {
    runner *ended = self->runner;
    self->runner = NULL;
    MOTH_TRY(runner_end(ended, status, self->call.results));
    MOTH_TRY(host_call_complete(&self->call));
    for (int i = 0; i < self->call.graph->outputs.count; i++) {
        if (self->call.slots[i].kind != MOTH_KIND_TENSOR)
            self->outputs[i] = self->call.results[i];
    }
    return MOTH_OK;
}

static moth_status run_slice(sliced_run *self, double seconds, bool *done) {
    if (isnan(seconds))
        return context_fail(self->call.context, "moth_graph_advance: seconds must be a number, got NaN");
    MOTH_TRY(check_tensors(self));
    double until = os_clock() + seconds;
    moth_status status;
    while ((status = runner_advance(self->runner)) == MOTH_OK && !runner_is_done(self->runner)) {
        if (os_clock() >= until) {
            note_tensors(self);
            return MOTH_OK;
        }
    }
    MOTH_TRY(finish(self, status));
    *done = true;
    return MOTH_OK;
}

moth_status moth_graph_advance(moth_context *context, double seconds, bool *done) {
    *done = false;
    if (!context->sliced || context->is_in_slice)
        return context_fail(context, "moth_graph_advance: %s",
                            context->sliced ? "an op of the run cannot advance it"
                                            : "the context has no run; start one with moth_graph_begin");
    context->is_in_slice = true;
    moth_status status = run_slice(context->sliced, seconds, done);
    context->is_in_slice = false;
    if (status != MOTH_OK || *done)
        end(context->sliced);
    return status;
}

void moth_graph_cancel(moth_context *context) {
    if (context->sliced && !context->is_in_slice)
        end(context->sliced);
}

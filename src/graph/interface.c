/* A graph as its caller sees it: the checks of its inputs and outputs, and runs into a host's buffers. */
#include "graph.h"
#include "tape.h"

#include <string.h>

int moth_graph_input_count(const moth_graph *graph) {
    return graph->inputs.count;
}

int moth_graph_output_count(const moth_graph *graph) {
    return graph->outputs.count;
}

const moth_graph_input *moth_graph_input_at(const moth_graph *graph, int index) {
    return index >= 0 && index < graph->inputs.count ? &graph->inputs.items[index] : NULL;
}

const moth_graph_output *moth_graph_output_at(const moth_graph *graph, int index) {
    return index >= 0 && index < graph->outputs.count ? &graph->output_types.items[index] : NULL;
}

static moth_status find(moth_context *context, const char *kind, const moth_graph_input *all, int count,
                        const char *name, int *index) {
    for (*index = 0; name && *index < count; ++*index) {
        if (strcmp(all[*index].name, name) == 0)
            return MOTH_OK;
    }
    *index = -1;
    context_report(context, "graph: it has no %s named '%.80s'", kind, name ? name : "");
    for (int i = 0; i < count; i++)
        context_explain(context, "%s'%.80s'", i ? ", " : "; it has ", all[i].name);
    return MOTH_ERROR;
}

moth_status moth_graph_find_input(moth_context *context, const moth_graph *graph, const char *name,
                                  int *index) {
    return find(context, "input", graph->inputs.items, graph->inputs.count, name, index);
}

moth_status moth_graph_find_output(moth_context *context, const moth_graph *graph, const char *name,
                                   int *index) {
    return find(context, "output", graph->output_types.items, graph->outputs.count, name, index);
}

/* ---- Inputs ---- */

bool graph_input_accepts(const moth_graph_input *wanted, const moth_value *given) {
    if (!wanted->device)
        return given->kind == MOTH_KIND_INT || given->kind == MOTH_KIND_FLOAT;
    const moth_tensor *x = given->kind == MOTH_KIND_TENSOR ? given->tensor : NULL;
    bool accepts = x && x->device == wanted->device && x->dtype == wanted->dtype && x->ndim == wanted->ndim;
    for (int d = 0; accepts && d < x->ndim; d++)
        accepts = x->shape[d] == wanted->shape[d] || wanted->names[d];
    return accepts;
}

/* Such as "float32 2x3", or "float32 [agents,3]" if a dimension is dynamic. */
static void explain_type(moth_context *context, const moth_graph_input *type) {
    bool is_dynamic = false;
    for (int d = 0; d < type->ndim; d++)
        is_dynamic |= type->names[d] != NULL;
    context_explain(context, "%s ", moth_dtype_name(type->dtype));
    for (int d = 0; is_dynamic && d < type->ndim; d++) {
        if (type->names[d])
            context_explain(context, "%c%.40s", d ? ',' : '[', *type->names[d] ? type->names[d] : "?");
        else
            context_explain(context, "%c%lld", d ? ',' : '[', (long long)type->shape[d]);
    }
    context_explain(context, "%s", is_dynamic ? "]" : SHAPE_OF(type));
}

static moth_status explain_given(moth_context *context, const moth_value *given) {
    const moth_tensor *x = given->kind == MOTH_KIND_TENSOR ? given->tensor : NULL;
    if (x)
        context_explain(context, ", got %s %s on %s", moth_dtype_name(x->dtype), SHAPE_OF(x),
                        x->device->name);
    else if (value_is_well_formed(given))
        context_explain(context, ", got %s", value_show(given).text);
    else
        context_explain(context, ", got a null pointer or a malformed value");
    return MOTH_ERROR;
}

static moth_status reject_input(moth_context *context, const moth_graph_input *wanted,
                                const moth_value *given) {
    context_report(context, "graph: input '%.80s' must be %s", wanted->name,
                   wanted->device ? "" : "a number");
    if (wanted->device) {
        explain_type(context, wanted);
        context_explain(context, " on %s", wanted->device->name);
    }
    return explain_given(context, given);
}

/* Finds the first dynamic dimension of the inputs that has a name. No dimension has the empty one. */
static bool find_dimension(const moth_graph *graph, const char *name, int *input, int *dim) {
    for (*input = 0; name && *name && *input < graph->inputs.count; ++*input) {
        const moth_graph_input *each = &graph->inputs.items[*input];
        for (*dim = 0; *dim < each->ndim; ++*dim) {
            if (each->names[*dim] && strcmp(each->names[*dim], name) == 0)
                return true;
        }
    }
    return false;
}

moth_status graph_check_inputs(moth_context *context, const moth_graph *graph, const moth_value *inputs) {
    for (int i = 0; i < graph->inputs.count; i++) {
        const moth_graph_input *wanted = &graph->inputs.items[i];
        if (!graph_input_accepts(wanted, &inputs[i]))
            return reject_input(context, wanted, &inputs[i]);
        for (int d = 0, first, dim; d < wanted->ndim; d++) {
            if (!find_dimension(graph, wanted->names[d], &first, &dim))
                continue;
            long long size = inputs[first].tensor->shape[dim], own = inputs[i].tensor->shape[d];
            if (size != own)
                return context_fail(context,
                                    "graph: '%.40s' is %lld in dimension %d of input '%.80s', but %lld in "
                                    "dimension %d of input '%.80s'",
                                    wanted->names[d], size, dim + 1, graph->inputs.items[first].name, own,
                                    d + 1, wanted->name);
        }
    }
    return MOTH_OK;
}

/* ---- Outputs ---- */

/* Fails unless `given` is a tensor of this dtype and shape, on any device. */
static moth_status check_type(moth_context *context, const char *subject, moth_graph_output type,
                              const moth_value *given) {
    if (given->kind == MOTH_KIND_TENSOR && given->tensor)
        type.device = given->tensor->device;
    if (graph_input_accepts(&type, given))
        return MOTH_OK;
    context_report(context, "graph: %s '%.80s' must be ", subject, type.name);
    explain_type(context, &type);
    return explain_given(context, given);
}

/* An output's description, with the sizes that these inputs give its named dimensions. */
static moth_graph_output expected(const moth_graph *graph, const moth_value *inputs, int index) {
    moth_graph_output type = graph->output_types.items[index];
    for (int d = 0, input, dim; d < type.ndim; d++) {
        if (find_dimension(graph, type.names[d], &input, &dim)) {
            type.shape[d] = inputs[input].tensor->shape[dim];
            type.names[d] = NULL;
        }
    }
    return type;
}

static bool is_buffer(const moth_value *slots, int index) {
    return slots && slots[index].kind == MOTH_KIND_TENSOR;
}

static moth_status reject_buffer(moth_context *context, const moth_graph *graph, int index, const char *why) {
    return context_fail(context, "graph: the buffer for output '%.80s' %s",
                        graph->output_types.items[index].name, why);
}

/* All that can be told before the run, which may change the graph's state. */
static moth_status check_buffer(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                                const moth_value *slots, int index) {
    const moth_tensor *buffer = slots[index].tensor;
    if (graph->output_types.items[index].device)
        MOTH_TRY(check_type(context, "the buffer for output", expected(graph, inputs, index), &slots[index]));
    if (!buffer)
        return reject_buffer(context, graph, index, "is a null pointer");
    if (tensor_of(buffer)->storage->revoked)
        return reject_buffer(context, graph, index, "is over host memory that was revoked");
    if (tensor_overlaps_itself(buffer))
        return reject_buffer(context, graph, index, "has elements that share memory");
    for (int i = 0; i < index; i++) {
        const moth_tensor *other = is_buffer(slots, i) ? slots[i].tensor : NULL;
        if (other && tensors_may_overlap(other, buffer) &&
            (other->data == buffer->data || tensors_clash(other, buffer)))
            return context_fail(context, "graph: the buffers for outputs '%.80s' and '%.80s' share memory",
                                graph->output_types.items[i].name, graph->output_types.items[index].name);
    }
    return MOTH_OK;
}

/* A host sizes its reads by the description, so a result that differs from that is an error too. */
static moth_status check_result(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                                const moth_value *slots, const moth_value *results, int index) {
    moth_graph_output type = expected(graph, inputs, index);
    if (type.device)
        MOTH_TRY(check_type(context, "by its file, output", type, &results[index]));
    if (!is_buffer(slots, index))
        return MOTH_OK;
    if (results[index].kind != MOTH_KIND_TENSOR)
        return reject_buffer(context, graph, index,
                             "is of no use, as that is no tensor; give MOTH_KIND_NONE");
    const moth_tensor *made = results[index].tensor;
    type = (moth_graph_output){made->device, made->dtype, made->ndim, .name = type.name};
    memcpy(type.shape, made->shape, sizeof type.shape);
    return check_type(context, "the buffer for output", type, &slots[index]);
}

/* A result may be a view of an input, and so lie where another output is about to be written. */
static moth_status save_from_buffers(moth_context *context, const moth_value *slots, int count,
                                     moth_value *result, int index) {
    for (int i = 0; result->kind == MOTH_KIND_TENSOR && i < count; i++) {
        if (i != index && is_buffer(slots, i) && tensors_may_overlap(slots[i].tensor, result->tensor)) {
            moth_value copy;
            MOTH_TRY(graph_call(context, op_clone, result, &copy));
            moth_value_release(result);
            *result = copy;
        }
    }
    return MOTH_OK;
}

/* The copies go on the tape like the graph's own steps. So a large result that fuses is computed straight
 * into its buffer, once nothing else holds it. */
static moth_status fill_buffers(moth_context *context, const moth_value *slots, int count,
                                moth_value *results) {
    for (int i = 0; i < count; i++)
        MOTH_TRY(save_from_buffers(context, slots, count, &results[i], i));
    for (int i = 0; i < count; i++) {
        if (!is_buffer(slots, i))
            continue;
        moth_value written;
        MOTH_TRY(graph_call(context, op_copy, (moth_value[]){slots[i], results[i]}, &written));
        moth_value_release(&written);
        moth_value_release(&results[i]);
    }
    return MOTH_OK;
}

/* ---- Runs ---- */

/* A host may write through a tensor's pointer between runs, so a plan must keep no packed copy of it. */
static void note_exposed(const moth_value *values, int count) {
    FOR_EACH_TENSOR(each, values, count)
        tensor_of(*each)->storage->exposed = true;
}

moth_status host_call_check(const host_call *self, int input_count, int output_count) {
    moth_context *context = self->context;
    const moth_graph *graph = self->graph;
    if (context->sliced && !context->is_in_slice)
        return context_fail(context, "graph: " HAS_SLICED_RUN);
    if (output_count != graph->outputs.count)
        return context_fail(context, "graph: gives %d outputs, got room for %d", graph->outputs.count,
                            output_count);
    if (input_count != graph->inputs.count)
        return context_fail(context, "graph: takes %d inputs, got %d", graph->inputs.count, input_count);
    MOTH_TRY(graph_check_inputs(context, graph, self->inputs));
    for (int i = 0; i < output_count; i++) {
        if (is_buffer(self->slots, i))
            MOTH_TRY(check_buffer(context, graph, self->inputs, self->slots, i));
    }
    note_exposed(self->inputs, input_count);
    return context_prepare(context);
}

moth_status host_call_complete(const host_call *self) {
    int count = self->graph->outputs.count;
    moth_status status = MOTH_OK;
    for (int i = 0; status == MOTH_OK && i < count; i++)
        status = check_result(self->context, self->graph, self->inputs, self->slots, self->results, i);
    if (status == MOTH_OK && self->slots)
        status = fill_buffers(self->context, self->slots, count, self->results);
    MOTH_TRY(graph_complete(self->context, self->graph, status, self->results));
    note_exposed(self->results, count);
    return MOTH_OK;
}

static moth_status run(const host_call *self, int input_count, int output_count) {
    for (int i = 0; i < self->graph->outputs.count; i++)
        self->results[i] = (moth_value){0};
    MOTH_TRY(host_call_check(self, input_count, output_count));
    MOTH_TRY(graph_start(self->context, self->graph, self->inputs, self->results));
    return host_call_complete(self);
}

moth_status moth_graph_run(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                           int count, moth_value *outputs) {
    return run(&(host_call){context, graph, inputs, NULL, outputs}, count, graph->outputs.count);
}

moth_status moth_graph_run_into(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                                int input_count, moth_value *outputs, int output_count) {
    size_t bytes = (size_t)graph->outputs.count * sizeof *outputs;
    moth_value *results = pool_take(context->pool, bytes, (charge){0});
    if (!results)
        return context_no_memory(context);
    moth_status status =
        run(&(host_call){context, graph, inputs, outputs, results}, input_count, output_count);
    for (int i = 0; output_count == graph->outputs.count && i < output_count; i++) {
        if (!is_buffer(outputs, i))
            outputs[i] = results[i];
    }
    pool_spare(context->pool, results, bytes, (charge){0});
    return status;
}

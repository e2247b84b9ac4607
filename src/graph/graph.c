/* Building a graph, and working out when each of its values is released. */
#include "graph.h"

#include "base/array.h"
#include "intrinsics.h"

#include <stdio.h>

#define RESERVE_ONE(list) ARRAY_RESERVE((list).items, (list).capacity, (list).count + 1)

moth_status graph_new(moth_context *context, moth_graph **graph) {
    *graph = moth_calloc(1, sizeof **graph);
    return *graph ? MOTH_OK : context_no_memory(context);
}

static void free_types(moth_graph_input *types, int count) {
    for (int i = 0; i < count; i++) {
        moth_free((void *)types[i].name);
        for (int d = 0; d < MOTH_MAX_DIMS; d++)
            moth_free((void *)types[i].names[d]);
    }
    moth_free(types);
}

void moth_graph_free(moth_graph *graph) {
    if (!graph)
        return;
    free_types(graph->inputs.items, graph->inputs.count);
    free_types(graph->output_types.items, graph->output_types.count);
    for (int i = 0; i < graph->steps.count; i++)
        moth_graph_free(graph->steps.items[i].body);
    for (int i = 0; i < graph->constants.count; i++)
        moth_tensor_release(graph->constants.items[i].tensor);
    for (int i = 0; i < graph->args.count; i++)
        moth_value_release(&graph->args.items[i].literal);
    for (int i = 0; i < graph->outputs.count; i++)
        moth_value_release(&graph->outputs.items[i].literal);
    moth_value_release(&graph->layout);
    moth_free(graph->constants.items);
    moth_free(graph->steps.items);
    moth_free(graph->args.items);
    moth_free(graph->outputs.items);
    moth_free(graph->next_release);
    moth_free(graph);
}

static moth_status add_values(moth_context *context, moth_graph *graph, int count) {
    if (count > MAX_VALUES - graph->value_count)
        return context_fail(context, "a graph has at most %d values", MAX_VALUES);
    graph->value_count += count;
    return MOTH_OK;
}

/* Leaves NULL as it is. */
static moth_status copy_name(moth_context *context, const char *name, const char **copy) {
    char *made = name ? moth_malloc(strlen(name) + 1) : NULL;
    *copy = made ? memcpy(made, name, strlen(name) + 1) : NULL;
    return name && !made ? context_no_memory(context) : MOTH_OK;
}

/* Copies the description of an input or an output. `position` counts from 1. */
static moth_status copy_type(moth_context *context, const char *kind, int position,
                             const moth_graph_input *type, moth_graph_input *copy) {
    *copy = (moth_graph_input){type->device, type->dtype, type->ndim};
    const char *error = type->device ? shape_check(type->ndim, type->shape, &(int64_t){0}) : NULL;
    if (error)
        return context_fail(context, "%s %d has a bad shape: %s", kind, position, error);
    for (int d = 0; d < type->ndim; d++) {
        copy->shape[d] = type->shape[d];
        MOTH_TRY(copy_name(context, type->names[d], &copy->names[d]));
    }
    char usual[24];
    snprintf(usual, sizeof usual, "%s%d", kind, position);
    return copy_name(context, type->name ? type->name : usual, &copy->name);
}

moth_status graph_add_input(moth_context *context, moth_graph *graph, const moth_graph_input *input) {
    int position = graph->inputs.count + 1;
    if (input->ndim == UNDESCRIBED)
        return context_fail(context, "input %d has no type", position);
    if (!RESERVE_ONE(graph->inputs))
        return context_no_memory(context);
    MOTH_TRY(copy_type(context, "input", position, input, &graph->inputs.items[graph->inputs.count++]));
    return add_values(context, graph, 1);
}

moth_status graph_add_constant(moth_context *context, moth_graph *graph, moth_tensor *added) {
    if (!RESERVE_ONE(graph->constants))
        return context_no_memory(context);
    constant *made = &graph->constants.items[graph->constants.count++];
    *made = (constant){moth_tensor_retain(added), {added->device, added->dtype, added->ndim}};
    memcpy(made->was.shape, added->shape, (size_t)added->ndim * sizeof *added->shape);
    return add_values(context, graph, 1);
}

/* The values that an operand uses, of which some may be -1: how many, and which. */
static int use_count(const operand *self) {
    return self->from == FROM_LIST ? self->literal.count : 1;
}

static int64_t use_at(const operand *self, int index) {
    return self->from == FROM_LIST ? self->literal.integers[index] : self->from;
}

static moth_status copy_operand(moth_context *context, const moth_graph *graph, operand from, operand *copy) {
    for (int i = 0; i < use_count(&from); i++) {
        if (use_at(&from, i) < -1 || use_at(&from, i) >= graph->value_count)
            return context_fail(context, "value %lld is used where there are only %d",
                                (long long)use_at(&from, i) + 1, graph->value_count);
    }
    copy->from = from.from;
    return moth_value_copy(context, &from.literal, &copy->literal);
}

moth_status graph_add_arg(moth_context *context, moth_graph *graph, operand added) {
    if (!RESERVE_ONE(graph->args))
        return context_no_memory(context);
    return copy_operand(context, graph, added, &graph->args.items[graph->args.count++]);
}

const char *graph_refusal(const moth_op *op) {
    const schema *signature = op->schema;
    for (int i = 0; i < signature->arg_count + signature->result_count; i++) {
        bool is_result = i >= signature->arg_count;
        const parameter *each =
            is_result ? &signature->results[i - signature->arg_count] : &signature->args[i];
        if (each->type == TYPE_ANY)
            return "it takes or returns a script's own value";
        if (is_result && each->list)
            return "it returns a list";
    }
    return NULL;
}

moth_status graph_add_step(moth_context *context, moth_graph *graph, const moth_op *op, int arg_count) {
    const schema *signature = op->schema;
    if (graph_refusal(op))
        return context_fail(context, "%s cannot be a step of a graph: %s", op->name, graph_refusal(op));
    if (arg_count > signature->arg_count)
        return context_fail(context, "%s: got %d arguments, too many for %s", op->name, arg_count,
                            signature->text);
    int first = graph->args.count - arg_count;
    int64_t listed = 0;
    for (int i = 0; i < signature->arg_count; i++) {
        if (i >= arg_count)
            MOTH_TRY(graph_add_arg(context, graph, (operand){FROM_LITERAL}));
        operand *arg = &graph->args.items[first + i];
        if (arg->from == FROM_LITERAL && arg->literal.kind == MOTH_KIND_NONE &&
            signature->args[i].has_default)
            MOTH_TRY(moth_value_copy(context, &signature->args[i].default_value, &arg->literal));
        listed += arg->from == FROM_LIST ? arg->literal.count : 0;
    }
    if (listed > MAX_VALUES || !RESERVE_ONE(graph->steps))
        return context_no_memory(context);
    graph->most_listed = listed > graph->most_listed ? (int)listed : graph->most_listed;
    graph->has_library_ops |= !op->builtin || !op->rule;
    graph->steps.items[graph->steps.count++] = (step){
        op, first, graph->value_count, signature->arg_count, signature->result_count, .first_release = -1};
    return add_values(context, graph, signature->result_count);
}

moth_status graph_add_intrinsic(moth_context *context, moth_graph *graph, const char *name, int arg_count,
                                int result_count) {
    const intrinsic *found = intrinsic_find(name);
    if (!found)
        return context_fail(context, "it needs the step '%.80s'; use a newer Moth", name);
    int first = graph->args.count - arg_count, least = (int)strcspn(found->args, "*");
    bool has_body = found->result_count < 0;
    bool suits = (found->args[least] ? arg_count >= least : arg_count == least) &&
                 (has_body || result_count == found->result_count);
    for (int i = 0; i < arg_count; i++)
        suits &= graph->args.items[first + i].from != FROM_LIST;
    if (!suits)
        return context_fail(context, "it has a step whose arguments or results do not suit %s", name);
    if (has_body && graph->depth == MAX_BODY_DEPTH)
        return context_fail(context, "scans nest at most %d deep in a graph", MAX_BODY_DEPTH);
    if (!RESERVE_ONE(graph->steps))
        return context_no_memory(context);
    step *added = &graph->steps.items[graph->steps.count++];
    *added = (step){NULL, first, graph->value_count, arg_count, result_count, found, .first_release = -1};
    if (has_body) {
        MOTH_TRY(graph_new(context, &added->body));
        added->body->depth = graph->depth + 1;
        added->body->version = graph->version;
    }
    return add_values(context, graph, result_count);
}

/* How many carries or xs a scan has; more than any graph has values, unless that is given as a literal. */
static int64_t scan_option(const moth_graph *graph, const step *scan, int index) {
    const operand *arg = &graph->args.items[scan->first_arg + index];
    bool is_count = arg->from == FROM_LITERAL && arg->literal.kind == MOTH_KIND_INT &&
                    (uint64_t)arg->literal.integer <= MAX_VALUES;
    return is_count ? arg->literal.integer : MAX_VALUES + 1;
}

static moth_status check_body(moth_context *context, moth_graph *graph, const step *scan) {
    const moth_graph *body = scan->body;
    int64_t carries = scan_option(graph, scan, SCAN_CARRIES);
    graph->has_library_ops |= body->has_library_ops;
    if (body->inputs.count != scan->arg_count - SCAN_OPTIONS || body->outputs.count != scan->result_count ||
        body->constants.count || carries > body->outputs.count ||
        carries + scan_option(graph, scan, SCAN_XS) > body->inputs.count)
        return context_fail(context, "it has a scan whose body does not suit it");
    return MOTH_OK;
}

moth_status graph_add_output(moth_context *context, moth_graph *graph, operand added,
                             const moth_graph_output *type) {
    int position = graph->outputs.count + 1;
    if (added.from == FROM_LIST || added.literal.kind > MOTH_KIND_STRING)
        return context_fail(context, "output %d is no tensor, number, boolean or string", position);
    if (!RESERVE_ONE(graph->outputs) || !RESERVE_ONE(graph->output_types))
        return context_no_memory(context);
    MOTH_TRY(copy_type(context, "output", position, type,
                       &graph->output_types.items[graph->output_types.count++]));
    return copy_operand(context, graph, added, &graph->outputs.items[graph->outputs.count++]);
}

enum { UNUSED = -2 };

/* Does nothing if a later step uses the value. */
static void release_after(moth_graph *graph, step *last, int64_t value) {
    if (value >= 0 && graph->next_release[value] == UNUSED) {
        graph->next_release[value] = last->first_release;
        last->first_release = (int)value;
    }
}

moth_status graph_finish(moth_context *context, moth_graph *graph) {
    if (!(graph->next_release = moth_calloc((size_t)graph->value_count + 1, sizeof(int))))
        return context_no_memory(context);
    for (int i = 0; i < graph->value_count; i++)
        graph->next_release[i] = UNUSED;
    for (int i = 0; i < graph->outputs.count; i++)
        release_after(graph, &(step){.first_release = -1}, graph->outputs.items[i].from);
    for (int s = graph->steps.count - 1; s >= 0; s--) {
        step *each = &graph->steps.items[s];
        if (each->body)
            MOTH_TRY(check_body(context, graph, each));
        for (int i = 0; i < each->result_count; i++)
            release_after(graph, each, each->first_result + i);
        for (int i = 0; i < each->arg_count; i++) {
            const operand *arg = &graph->args.items[each->first_arg + i];
            for (int k = 0; k < use_count(arg); k++)
                release_after(graph, each, use_at(arg, k));
        }
    }
    return MOTH_OK;
}

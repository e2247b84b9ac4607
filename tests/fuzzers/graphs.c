/* For libFuzzer: decodes a graph file, and runs it on zeros. See tools/fuzz.mk. */
#include "moth.h"

enum { MAX_VALUES = 16, MAX_BYTES = 1 << 22 };

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static moth_status make_input(moth_context *context, const moth_graph_input *wanted, moth_value *made) {
    const moth_op *zeros;
    moth_value args[] = {{MOTH_KIND_INTS, wanted->ndim, .integers = wanted->shape},
                         {MOTH_KIND_DTYPE, .dtype = wanted->dtype},
                         {MOTH_KIND_DEVICE, .device = wanted->device}};
    *made = (moth_value){.kind = MOTH_KIND_INT, .integer = 2};
    MOTH_TRY(moth_op_find(context, "zeros", &zeros));
    return wanted->device ? moth_op_call(context, zeros, args, 3, made) : MOTH_OK;
}

/* Runs it again, with a buffer for each output that the file describes as a tensor. */
static void run_into(moth_context *context, const moth_graph *graph, const moth_value *inputs, int count) {
    moth_value outputs[MAX_VALUES] = {0};
    for (int i = 0; i < moth_graph_output_count(graph); i++) {
        if (make_input(context, moth_graph_output_at(graph, i), &outputs[i]) != MOTH_OK)
            outputs[i] = (moth_value){0};
    }
    moth_graph_run_into(context, graph, inputs, count, outputs, moth_graph_output_count(graph));
    for (int i = 0; i < MAX_VALUES; i++)
        moth_value_release(&outputs[i]);
}

static void run(moth_context *context, const moth_graph *graph) {
    moth_value inputs[MAX_VALUES] = {0}, outputs[MAX_VALUES] = {0};
    int count = 0;
    while (count < moth_graph_input_count(graph) &&
           make_input(context, moth_graph_input_at(graph, count), &inputs[count]) == MOTH_OK)
        count++;
    moth_graph_run(context, graph, inputs, count, outputs);
    run_into(context, graph, inputs, count);
    for (int i = 0; i < MAX_VALUES; i++) {
        moth_value_release(&inputs[i]);
        moth_value_release(&outputs[i]);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    moth_context *context = moth_context_new();
    moth_graph *graph;
    moth_set_max_bytes(context, MAX_BYTES);
    moth_set_threads(context, 1);
    if (moth_graph_decode(context, bytes, size, NULL, &graph) == MOTH_OK &&
        moth_graph_input_count(graph) <= MAX_VALUES && moth_graph_output_count(graph) <= MAX_VALUES)
        run(context, graph);
    moth_graph_free(graph);
    moth_context_free(context);
    return 0;
}

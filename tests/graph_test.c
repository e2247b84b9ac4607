/* A saved graph, run with no Lua state. spec/graph/graph_files_spec.lua has the functions that the files came
 * from.
 */
#include "support.h"

#include <stdio.h>
#include <stdlib.h>

#define FIXTURE "spec/io/files/version_1.mothgraph"
#define SCAN_FIXTURE "spec/io/files/version_2.mothgraph"

/* Gives the first output, or -1. */
static float run_once(moth_context *context, const moth_graph *graph) {
    moth_value x = {0}, outputs[3];
    float total = -1;
    if (try_op(context, "ones", ARGS(INTS(3)), &x) == MOTH_OK &&
        moth_graph_run(context, graph, ARGS(x, REAL(4)), outputs) == MOTH_OK) {
        total = *(float *)outputs[0].tensor->data;
        assert_string_equal(outputs[2].string, "text");
        for (int i = 0; i < COUNT(outputs); i++)
            moth_value_release(&outputs[i]);
    }
    moth_value_release(&x);
    return total;
}

static void runs_and_keeps_its_state(void **state) {
    moth_graph *graph;
    assert_int_equal(moth_graph_load(*state, FIXTURE, NULL, &graph), MOTH_OK);
    assert_int_equal(moth_graph_input_count(graph), 2);
    assert_int_equal(moth_graph_output_count(graph), 3);
    assert_int_equal(moth_graph_input_at(graph, 0)->shape[0], 3);
    assert_null(moth_graph_input_at(graph, 1)->device);
    assert_null(moth_graph_input_at(graph, 2));
    assert_true(run_once(*state, graph) == 26);
    int64_t allocations = moth_memory_used(*state).allocations;
    assert_true(run_once(*state, graph) == 39);
    assert_int_equal(moth_memory_used(*state).allocations, allocations);
    moth_graph_free(graph);
}

static void names_what_is_wrong(void **state) {
    moth_graph *graph;
    moth_value outputs[3], wrong = TENSOR(run_op(*state, "ones", ARGS(INTS(4))));
    assert_int_equal(moth_graph_load(*state, "README.md", NULL, &graph), MOTH_ERROR);
    assert_contains(moth_error(*state), "load: README.md: it is no graph file");
    assert_null(graph);
    assert_int_equal(moth_graph_decode(*state, NULL, 0, NULL, &graph), MOTH_ERROR);
    assert_contains(moth_error(*state), "decode: it is cut off");
    assert_int_equal(moth_graph_load(*state, FIXTURE, NULL, &graph), MOTH_OK);
    assert_int_equal(moth_graph_run(*state, graph, ARGS(wrong), outputs), MOTH_ERROR);
    assert_contains(moth_error(*state), "takes 2 inputs, got 1");
    assert_int_equal(moth_graph_run(*state, graph, ARGS(wrong, INT(1)), outputs), MOTH_ERROR);
    assert_contains(moth_error(*state), "input 1 must be float32 3 on cpu, got float32 4 on cpu");
    assert_int_equal(moth_graph_run(*state, graph, ARGS(TENSOR(NULL), INT(1)), outputs), MOTH_ERROR);
    assert_contains(moth_error(*state), "got a null pointer");
    moth_value_release(&wrong);
    moth_graph_free(graph);
}

/* Runs the scan on ones, with a gain of 2. Gives the last stacked output, or -1. */
static float run_scan(moth_context *context, const moth_graph *graph, int agents, int steps, int columns) {
    moth_value start = {0}, pushes = {0}, outputs[2];
    float last = -1;
    if (try_op(context, "ones", ARGS(INTS(agents)), &start) == MOTH_OK &&
        try_op(context, "ones", ARGS(INTS(steps, columns)), &pushes) == MOTH_OK &&
        moth_graph_run(context, graph, ARGS(start, pushes, INT(2)), outputs) == MOTH_OK) {
        assert_int_equal(outputs[0].tensor->shape[0], agents);
        assert_int_equal(outputs[1].tensor->shape[0], steps);
        assert_true(*(float *)outputs[0].tensor->data == (float)((2 << steps) - 1) / (float)agents);
        last = ((float *)outputs[1].tensor->data)[steps - 1];
        for (int i = 0; i < COUNT(outputs); i++)
            moth_value_release(&outputs[i]);
    }
    moth_value_release(&start);
    moth_value_release(&pushes);
    return last;
}

static void runs_a_scan_of_any_sizes(void **state) {
    moth_graph *graph;
    assert_int_equal(moth_graph_load(*state, SCAN_FIXTURE, NULL, &graph), MOTH_OK);
    const moth_graph_input *pushes = moth_graph_input_at(graph, 1);
    assert_string_equal(pushes->names[0], "steps");
    assert_string_equal(pushes->names[1], "agents");
    assert_null(moth_graph_input_at(graph, 2)->names[0]);
    assert_true(run_scan(*state, graph, 1, 1, 1) == 1);
    assert_true(run_scan(*state, graph, 4096, 5, 4096) == 31 * 4096);
    int64_t allocations = moth_memory_used(*state).allocations;
    assert_true(run_scan(*state, graph, 4096, 5, 4096) == 31 * 4096);
    assert_int_equal(moth_memory_used(*state).allocations, allocations);
    assert_true(run_scan(*state, graph, 4, 5, 1) == -1);
    assert_contains(moth_error(*state),
                    "'agents' is 4 in dimension 1 of input 1, but 1 in dimension 2 of input 2");
    moth_value outputs[2], flat = TENSOR(run_op(*state, "ones", ARGS(INTS(4))));
    assert_int_equal(moth_graph_run(*state, graph, ARGS(flat, flat, INT(2)), outputs), MOTH_ERROR);
    assert_contains(moth_error(*state),
                    "input 2 must be float32 [steps,agents] on cpu, got float32 4 on cpu");
    moth_value_release(&flat);
    moth_graph_free(graph);
}

static int allowed = -1; /* allocations, before one fails; negative for no end */

static void *allocate(void *data, size_t size, size_t alignment) {
    (void)data;
    if (allowed == 0)
        return NULL;
    allowed -= allowed > 0;
    return aligned_alloc(alignment, (size + alignment - 1) / alignment * alignment);
}

static void release(void *data, void *memory, size_t size) {
    (void)data, (void)size;
    free(memory);
}

static float run_small_scan(moth_context *context, const moth_graph *graph) {
    return run_scan(context, graph, 2, 3, 2);
}

static float after_each_failure(void **state, const char *path,
                                float (*run)(moth_context *, const moth_graph *)) {
    float total = -1;
    for (int count = 0; total < 0; count++) {
        moth_graph *graph;
        assert_int_equal(open_context(state), 0);
        allowed = count;
        if (moth_graph_load(*state, path, NULL, &graph) == MOTH_OK)
            total = run(*state, graph);
        allowed = -1;
        if (total < 0)
            assert_contains(moth_error(*state), "out of memory");
        moth_graph_free(graph);
        assert_int_equal(close_context(state), 0);
    }
    return total;
}

static void survives_each_failed_allocation(void **state) {
    assert_true(after_each_failure(state, FIXTURE, run_once) == 26);
    assert_true(after_each_failure(state, SCAN_FIXTURE, run_small_scan) == 14);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(runs_and_keeps_its_state), CONTEXT_TEST(names_what_is_wrong),
        CONTEXT_TEST(runs_a_scan_of_any_sizes), cmocka_unit_test(survives_each_failed_allocation)};
    if (moth_init(&(moth_config){.allocator = {allocate, release}}) != MOTH_OK)
        return 1;
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    return failed || moth_shutdown() != MOTH_OK;
}

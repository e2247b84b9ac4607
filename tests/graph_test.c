/* A saved graph, run with no Lua state. spec/graph/graph_files_spec.lua has the function that the file came
 * from.
 */
#include "support.h"

#include <stdio.h>
#include <stdlib.h>

#define FIXTURE "spec/io/files/version_1.mothgraph"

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

static void survives_each_failed_allocation(void **state) {
    float total = -1;
    for (int count = 0; total < 0; count++) {
        moth_graph *graph;
        assert_int_equal(open_context(state), 0);
        allowed = count;
        if (moth_graph_load(*state, FIXTURE, NULL, &graph) == MOTH_OK)
            total = run_once(*state, graph);
        allowed = -1;
        if (total < 0)
            assert_contains(moth_error(*state), "out of memory");
        moth_graph_free(graph);
        assert_int_equal(close_context(state), 0);
    }
    assert_true(total == 26);
}

int main(void) {
    const struct CMUnitTest tests[] = {CONTEXT_TEST(runs_and_keeps_its_state),
                                       CONTEXT_TEST(names_what_is_wrong),
                                       cmocka_unit_test(survives_each_failed_allocation)};
    if (moth_init(&(moth_config){.allocator = {allocate, release}}) != MOTH_OK)
        return 1;
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    return failed || moth_shutdown() != MOTH_OK;
}

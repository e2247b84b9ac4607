/* Packed weights in a C host's graph. spec/graph/layers_spec.lua has the rest. */
#include "state.h"

#include <pthread.h>

enum { ROWS = 20, SIZE = 96, RUNS = 5, THREADS = 4 };

/* It gives ones times its input, times a constant of halves. */
static moth_graph *load_graph(moth_context *context) {
    lua_State *L = moth_state();
    run(L, "local x, halves = moth.ones({ 20, 96 }), moth.full({ 96, 96 }, 0.5)\n"
           "stem = os.tmpname() path = stem .. '.mothgraph'\n"
           "moth.save(path, moth.trace(function(w) return x:matmul(w):matmul(halves) end, halves:clone()))\n"
           "return path");
    moth_graph *graph;
    assert_int_equal(moth_graph_load(context, lua_tostring(L, -1), NULL, &graph), MOTH_OK);
    run(L, "os.remove(stem) os.remove(path)");
    lua_close(L);
    return graph;
}

/* Writes to its weight through the pointer between runs. Gives whether each result has followed that. */
static bool follows_writes(moth_context *context, const moth_graph *graph) {
    moth_value weight = {0}, result;
    bool follows = try_op(context, "zeros", ARGS(INTS(SIZE, SIZE)), &weight) == MOTH_OK;
    for (int i = 0; follows && i < RUNS; i++) {
        *(float *)weight.tensor->data = (float)(2 * i);
        follows = moth_graph_run(context, graph, ARGS(weight), &result) == MOTH_OK &&
                  ((float *)result.tensor->data)[ROWS * SIZE - 1] == (float)i;
        moth_value_release(&result);
    }
    moth_value_release(&weight);
    return follows;
}

static void keeps_a_constant_packed_and_no_input(void **state) {
    moth_graph *graph = load_graph(*state);
    int64_t before = moth_memory_used(*state).bytes;
    assert_true(follows_writes(*state, graph));
    assert_int_equal(moth_memory_used(*state).bytes - before, sizeof(float) * SIZE * SIZE);
    moth_graph_free(graph);
}

static void *run_in_own_context(void *graph) {
    moth_context *context = moth_context_new();
    bool follows = context && follows_writes(context, graph);
    moth_context_free(context);
    return follows ? graph : NULL;
}

static void shares_it_between_threads_whose_contexts_end_first(void **state) {
    moth_graph *graph = load_graph(*state);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, run_in_own_context, graph), 0);
    for (int i = 0; i < THREADS; i++) {
        void *result;
        pthread_join(threads[i], &result);
        assert_non_null(result);
    }
    assert_true(follows_writes(*state, graph));
    moth_graph_free(graph);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(keeps_a_constant_packed_and_no_input),
        CONTEXT_TEST(shares_it_between_threads_whose_contexts_end_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

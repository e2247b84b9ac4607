/* A saved graph, run with no Lua state. spec/graph/graph_files_spec.lua has the functions that the files came
 * from.
 */
#include "support.h"

#include <stdio.h>
#include <stdlib.h>

#define FIXTURE "spec/io/files/version_1.mothgraph"
#define SCAN_FIXTURE "spec/io/files/version_2.mothgraph"
#define NAMED_FIXTURE "spec/io/files/version_3.mothgraph"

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
    assert_contains(moth_error(*state), "input 'input1' must be float32 3 on cpu, got float32 4 on cpu");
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
                    "'agents' is 4 in dimension 1 of input 'input1', but 1 in dimension 2 of input 'input2'");
    moth_value outputs[2], flat = TENSOR(run_op(*state, "ones", ARGS(INTS(4))));
    assert_int_equal(moth_graph_run(*state, graph, ARGS(flat, flat, INT(2)), outputs), MOTH_ERROR);
    assert_contains(moth_error(*state),
                    "input 'input2' must be float32 [steps,agents] on cpu, got float32 4 on cpu");
    moth_value_release(&flat);
    moth_graph_free(graph);
}

/* ---- Names and buffers ---- */

enum { ACTION, BOTH, AGENT_COUNT, PREVIOUS, OUTPUT_COUNT };

static void describes_inputs_and_outputs(void **state) {
    moth_graph *graph;
    int index;
    assert_int_equal(moth_graph_load(*state, NAMED_FIXTURE, NULL, &graph), MOTH_OK);
    assert_int_equal(moth_graph_find_input(*state, graph, "gain", &index), MOTH_OK);
    assert_int_equal(index, 2);
    assert_int_equal(moth_graph_find_output(*state, graph, "previous", &index), MOTH_OK);
    assert_int_equal(index, PREVIOUS);
    assert_int_equal(moth_graph_find_input(*state, graph, "action", &index), MOTH_ERROR);
    assert_contains(moth_error(*state), "no input named 'action'; it has 'obs', 'state', 'gain'");
    assert_int_equal(moth_graph_find_output(*state, graph, NULL, &index), MOTH_ERROR);
    const moth_graph_output *action = moth_graph_output_at(graph, ACTION);
    assert_string_equal(action->name, "action");
    assert_true(action->dtype == MOTH_FLOAT32 && action->ndim == 2 && action->shape[1] == 2 &&
                !action->names[1]);
    assert_string_equal(action->names[0], "agents");
    assert_string_equal(moth_graph_output_at(graph, BOTH)->names[0], "");
    assert_true(!moth_graph_output_at(graph, AGENT_COUNT)->device &&
                !moth_graph_output_at(graph, AGENT_COUNT)->ndim);
    assert_true(!moth_graph_output_at(graph, -1) && !moth_graph_output_at(graph, OUTPUT_COUNT));
    moth_graph_free(graph);
}

static moth_value borrow(moth_context *context, float *data, int64_t rows, int64_t columns,
                         int64_t row_bytes) {
    moth_value made = TENSOR(NULL);
    moth_borrow_options options = {.byte_strides = (int64_t[]){row_bytes, sizeof *data}};
    moth_tensor_borrow(context, data, MOTH_FLOAT32, 2, (int64_t[]){rows, columns}, &options, &made.tensor);
    return made;
}

/* Releases the values. */
static moth_status run_into(moth_context *context, const moth_graph *graph, moth_value *inputs,
                            int input_count, moth_value *outputs, int output_count) {
    moth_status status = moth_graph_run_into(context, graph, inputs, input_count, outputs, output_count);
    for (int i = 0; i < input_count + output_count; i++)
        moth_value_release(i < input_count ? &inputs[i] : &outputs[i - input_count]);
    return status;
}

enum { MOST_AGENTS = 20000 };

static struct agent { float obs[3], state[2], action[2], previous[2]; } crowd[MOST_AGENTS];

static float both[2 * MOST_AGENTS][2];

/* Runs it on fields of an array of structs, with the action in place of the state or beside it. */
static void step_crowd(moth_context *context, const moth_graph *graph, int count, bool is_in_place) {
    for (int i = 0; i < count; i++)
        crowd[i] = (struct agent){{(float)i, 1, 2}, {(float)-i, 3}};
    moth_value inputs[] = {borrow(context, crowd->obs, count, 3, sizeof *crowd),
                           borrow(context, crowd->state, count, 2, sizeof *crowd), INT(2)};
    moth_value action = borrow(context, is_in_place ? crowd->state : crowd->action, count, 2, sizeof *crowd);
    moth_value outputs[] = {action, borrow(context, *both, count * INT64_C(2), 2, sizeof *both), NONE,
                            borrow(context, crowd->previous, count, 2, sizeof *crowd)};
    if (run_into(context, graph, inputs, COUNT(inputs), outputs, COUNT(outputs)) != MOTH_OK)
        fail_msg("%s", moth_error(context));
    for (int i = 0; i < count; i++) {
        const float *written = is_in_place ? crowd[i].state : crowd[i].action;
        assert_true(written[0] == (float)(i + 10) && written[1] == 25);
        assert_true(crowd[i].previous[0] == (float)-i && crowd[i].previous[1] == 3);
        assert_true(both[i][0] == (float)-i && both[count + i][0] == (float)-i && both[count + i][1] == 3);
    }
}

static void writes_into_buffers(void **state) {
    moth_graph *graph;
    assert_int_equal(moth_graph_load(*state, NAMED_FIXTURE, NULL, &graph), MOTH_OK);
    step_crowd(*state, graph, MOST_AGENTS, false);
    assert_in_range(moth_memory_used(*state).peak_bytes, 0,
                    MOST_AGENTS); /* no result was stored on the way */
    int counts[] = {0, 1, 2, 5, 1000, 3000, 5000, MOST_AGENTS};
    for (int i = 0; i < 2 * COUNT(counts); i++)
        step_crowd(*state, graph, counts[i / 2], i % 2);
    moth_graph_free(graph);
}

static void gives_the_outputs_that_have_no_buffer(void **state) {
    moth_graph *graph;
    float obs[] = {1, 2, 3}, kept[] = {4, 5};
    assert_int_equal(moth_graph_load(*state, NAMED_FIXTURE, NULL, &graph), MOTH_OK);
    moth_value inputs[] = {borrow(*state, obs, 1, 3, sizeof obs), borrow(*state, kept, 1, 2, sizeof kept),
                           INT(2)};
    moth_value outputs[OUTPUT_COUNT] = {inputs[1]};
    assert_int_equal(moth_graph_run_into(*state, graph, inputs, 3, outputs, OUTPUT_COUNT), MOTH_OK);
    assert_true(outputs[ACTION].tensor == inputs[1].tensor && kept[0] == 16 && kept[1] == 29);
    assert_true(outputs[AGENT_COUNT].integer == 1 && outputs[BOTH].tensor->shape[0] == 2);
    assert_true(*(float *)outputs[PREVIOUS].tensor->data == 4);
    for (int i = 0; i < OUTPUT_COUNT; i++)
        moth_value_release(&outputs[i]);
    moth_value_release(&inputs[0]);
    moth_graph_free(graph);
}

/* Runs it for 2 agents, with the buffers in `outputs`. */
static void refuses_buffers(moth_context *context, const moth_graph *graph, moth_value *outputs, int count,
                            const char *message) {
    float zeros[6] = {0};
    moth_value inputs[] = {borrow(context, zeros, 2, 3, 12), borrow(context, zeros, 2, 2, 8), INT(1)};
    assert_int_equal(run_into(context, graph, inputs, COUNT(inputs), outputs, count), MOTH_ERROR);
    assert_contains(moth_error(context), message);
}

static void names_a_wrong_buffer_and_writes_none(void **state) {
    moth_graph *graph;
    float room[12] = {0};
    assert_int_equal(moth_graph_load(*state, NAMED_FIXTURE, NULL, &graph), MOTH_OK);
#define REFUSES(message, ...) refuses_buffers(*state, graph, ARGS(__VA_ARGS__), message)
#define ROWS(count, start) borrow(*state, room + (start), count, 2, 8)
    REFUSES("gives 4 outputs, got room for 1", NONE);
    REFUSES("the buffer for output 'action' must be float32 2x2, got float32 3x2", ROWS(3, 0), NONE, NONE,
            NONE);
    REFUSES("'action' must be float32 2x2, got int32 2x2",
            TENSOR(run_op(*state, "ones", ARGS(INTS(2, 2), STRING("int32")))), NONE, NONE, NONE);
    REFUSES("the buffer for output 'both' must be float32 4x2, got float32 3x2", ROWS(2, 0), ROWS(3, 4), NONE,
            NONE);
    REFUSES("output 'count' is of no use, as that is no tensor", ROWS(2, 0), NONE, ROWS(1, 4), NONE);
    REFUSES("outputs 'action' and 'previous' share memory", ROWS(2, 0), NONE, NONE, ROWS(2, 3));
    REFUSES("outputs 'action' and 'previous' share memory", ROWS(2, 0), NONE, NONE, ROWS(2, 0));
    REFUSES("'previous' has elements that share memory", ROWS(2, 0), NONE, NONE,
            borrow(*state, room + 4, 2, 2, 0));
    REFUSES("got a null pointer", TENSOR(NULL), NONE, NONE, NONE);
    moth_value revoked = ROWS(2, 4);
    assert_int_equal(moth_tensor_revoke(*state, revoked.tensor), MOTH_OK);
    REFUSES("'previous' is over host memory that was revoked", ROWS(2, 0), NONE, NONE, revoked);
    assert_memory_equal(room, (float[12]){0}, sizeof room);
    moth_graph_free(graph);
}

/* Sets a file's checksum of its description. */
static void seal(unsigned char *bytes) {
    uint32_t size, crc = UINT32_MAX;
    memcpy(&size, bytes + 12, sizeof size);
    for (uint32_t bit = 0; bit < 8 * size; bit++)
        crc = crc >> 1 ^ ((crc ^ bytes[16 + bit / 8] >> bit % 8) & 1 ? 0xedb88320 : 0);
    memcpy(bytes + 16 + size, &(uint32_t){~crc}, sizeof crc);
}

static void refuses_an_output_that_is_not_as_described(void **state) {
    static const char type[] = "action\0\1cpu\0float32";
    unsigned char bytes[2048];
    FILE *file = fopen(NAMED_FIXTURE, "rb");
    size_t size = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    unsigned char *found = bytes;
    while (memcmp(found, type, sizeof type) != 0)
        assert_true(++found + sizeof type <= bytes + size);
    found[sizeof type + sizeof(uint32_t) + sizeof(int64_t)] = 9; /* its second size */
    seal(bytes);
    moth_graph *graph;
    assert_int_equal(moth_graph_decode(*state, bytes, size, NULL, &graph), MOTH_OK);
    REFUSES("by its file, output 'action' must be float32 2x9, got float32 2x2", NONE, NONE, NONE, NONE);
    moth_graph_free(graph);
}

static void fills_buffers_from_an_earlier_version(void **state) {
    moth_graph *graph;
    float total = 0;
    moth_value buffer = TENSOR(NULL), x = TENSOR(run_op(*state, "ones", ARGS(INTS(3))));
    assert_int_equal(moth_graph_load(*state, FIXTURE, NULL, &graph), MOTH_OK);
    assert_string_equal(moth_graph_input_at(graph, 1)->name, "input2");
    assert_string_equal(moth_graph_output_at(graph, 0)->name, "output1");
    assert_int_equal(moth_graph_output_at(graph, 0)->ndim, -1);
    assert_int_equal(moth_tensor_borrow(*state, &total, MOTH_FLOAT32, 1, &(int64_t){1}, NULL, &buffer.tensor),
                     MOTH_OK);
    assert_int_equal(run_into(*state, graph, ARGS(x, INT(4)), ARGS(buffer, NONE, NONE)), MOTH_OK);
    assert_true(total == 26);
    moth_graph_free(graph);
}

/* ---- Memory ---- */

static int64_t requests;
static int allowed = -1; /* allocations, before one fails; negative for no end */

static void *allocate(void *data, size_t size, size_t alignment) {
    (void)data;
    requests++;
    if (allowed == 0)
        return NULL;
    allowed -= allowed > 0;
    return allocate_aligned(size, alignment);
}

static void release(void *data, void *memory, size_t size) {
    (void)data, (void)size;
    free_aligned(memory);
}

static void allocates_nothing_for_a_changing_batch(void **state) {
    moth_graph *graph;
    assert_int_equal(moth_graph_load(*state, NAMED_FIXTURE, NULL, &graph), MOTH_OK);
    for (int count = 0; count <= MOST_AGENTS; count += count / 16 + 1)
        step_crowd(*state, graph, count, true);
    int64_t before = requests;
    for (int frame = 0; frame < 60; frame++)
        step_crowd(*state, graph, frame * 7919 % (frame % 2 ? 18000 : 300), true);
    assert_int_equal(requests, before);
    moth_graph_free(graph);
}

static float run_small_crowd(moth_context *context, const moth_graph *graph) {
    float obs[] = {1, 2, 3}, kept[] = {4, 5};
    moth_value inputs[] = {borrow(context, obs, 1, 3, 12), NONE, INT(2)}, outputs[OUTPUT_COUNT] = {0};
    if (!inputs[0].tensor || !(inputs[1] = borrow(context, kept, 1, 2, 8)).tensor) {
        moth_tensor_release(inputs[0].tensor);
        return -1;
    }
    outputs[ACTION] = TENSOR(moth_tensor_retain(inputs[1].tensor));
    return run_into(context, graph, inputs, 3, outputs, OUTPUT_COUNT) == MOTH_OK ? kept[0] : -1;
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
    assert_true(after_each_failure(state, NAMED_FIXTURE, run_small_crowd) == 16);
}

int main(void) {
    const struct CMUnitTest tests[] = {CONTEXT_TEST(runs_and_keeps_its_state),
                                       CONTEXT_TEST(names_what_is_wrong),
                                       CONTEXT_TEST(runs_a_scan_of_any_sizes),
                                       CONTEXT_TEST(describes_inputs_and_outputs),
                                       CONTEXT_TEST(writes_into_buffers),
                                       CONTEXT_TEST(gives_the_outputs_that_have_no_buffer),
                                       CONTEXT_TEST(names_a_wrong_buffer_and_writes_none),
                                       CONTEXT_TEST(refuses_an_output_that_is_not_as_described),
                                       CONTEXT_TEST(fills_buffers_from_an_earlier_version),
                                       CONTEXT_TEST(allocates_nothing_for_a_changing_batch),
                                       cmocka_unit_test(survives_each_failed_allocation)};
    if (moth_init(&(moth_config){.allocator = {allocate, release}}) != MOTH_OK)
        return 1;
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    return failed || moth_shutdown() != MOTH_OK;
}

/* A host's configuration, and starting and shutting down. Each test leaves Moth shut down. */
#include "allocator.h"
#include "state.h"

#include <pthread.h>
#include <stdio.h>

static ledger books;
static char logged[512];

static void write_log(void *data, moth_log_level level, const char *message) {
    snprintf(data, sizeof logged, "%d %s", (int)level, message);
}

static moth_status start(int64_t max_bytes) {
    moth_config config = config_of(&books);
    config.max_bytes = max_bytes;
    config.log = write_log;
    config.log_data = logged;
    return moth_init(&config);
}

static int start_afresh(void **state) {
    (void)state;
    books = (ledger){0};
    return start(0) != MOTH_OK;
}

static int shut_down(void **state) {
    (void)state;
    assert_shuts_down(&books);
    return 0;
}

static void rejects_a_bad_configuration(void **state) {
    (void)state;
    assert_int_equal(moth_init(&(moth_config){.allocator = {ledger_allocate}}), MOTH_ERROR);
    assert_contains(moth_error(NULL), "both allocate and release");
    assert_int_equal(moth_init(&(moth_config){.threads = -1}), MOTH_ERROR);
    assert_contains(moth_error(NULL), "got 0 and -1");
    assert_int_equal(start(1000), MOTH_NO_MEMORY);
    assert_int_equal(sum_to(4), 10);
    assert_int_equal(moth_init(NULL), MOTH_ERROR);
    assert_contains(moth_error(NULL), "running already");
    assert_shuts_down(&books);
    assert_shuts_down(&books);
}

static void allocates_as_the_c_library_does(void **state) {
    (void)state;
    int64_t before = books.bytes;
    char *text = moth_calloc(3, 2);
    assert_memory_equal(text, "\0\0\0\0\0", 6);
    text = moth_realloc(memcpy(text, "moths", 6), 1000);
    assert_null(moth_realloc(text, SIZE_MAX));
    assert_null(moth_calloc(SIZE_MAX / 2 + 2, 2));
    assert_string_equal(text, "moths");
    assert_true((uintptr_t)text % 16 == 0 && books.bytes >= before + 1000);
    assert_int_equal(moth_shutdown(), MOTH_ERROR);
    assert_contains(moth_error(NULL), "from moth_malloc");
    assert_int_equal(moth_init(NULL), MOTH_ERROR);
    moth_free(text);
    moth_free(NULL);
}

static void waits_for_all_that_the_host_holds(void **state) {
    (void)state;
    moth_context *context = moth_context_new();
    moth_tensor *x = run_op(context, "ones", ARGS(INT(100)));
    assert_int_equal(moth_shutdown(), MOTH_ERROR);
    assert_contains(logged, "2 moth_shutdown: 1 contexts or Lua states are still open");
    moth_context_free(context);
    assert_int_equal(moth_shutdown(), MOTH_ERROR);
    assert_contains(moth_error(NULL), "1 tensors and 0 objects are still alive");
    assert_int_equal(sum_to(4), 10);
    moth_tensor_release(x);
}

static void holds_all_contexts_to_one_limit(void **state) {
    (void)state;
    enum { LIMIT = 8 << 20, MOST = 1 << 20 }; /* as many floats as take half of it */
    assert_int_equal(start(LIMIT), MOTH_OK);
    moth_context *first = moth_context_new(), *second = moth_context_new();
    moth_tensor *x = run_op(first, "empty", ARGS(INT(MOST)));
    moth_set_max_bytes(second, 0);
    assert_op_fails(second, "empty", ARGS(INT(MOST)), "max_bytes at 8388608");
    moth_tensor_release(x); /* into the cache of the first */
    moth_tensor_release(run_op(second, "empty", ARGS(INT(MOST))));
    lua_State *L = moth_state();
    run(L, "moth.configure({ max_bytes = 2 ^ 40 })\n"
           "assert(not pcall(moth.empty, { 2 ^ 21 }))\n"
           "for _ = 1, 20 do moth.empty({ 2 ^ 19 }) end");
    assert_in_range(books.bytes, 1, LIMIT);
    lua_close(L);
    moth_context_free(first);
    moth_context_free(second);
    assert_shuts_down(&books);
}

MOTH_TYPED_CALL(call_answer, "life::answer", INT, INT)

static moth_status answer(moth_call *call) {
    call->results[0] = INT(call->args[0].integer * ((moth_tensor *)call->data)->numel);
    return MOTH_OK;
}

static void release_tensor(void *data) {
    moth_tensor_release(data);
}

static moth_status add_answer(moth_context *context, moth_registration *added) {
    moth_value held;
    MOTH_TRY(try_op(context, "empty", ARGS(INT(7)), &held));
    moth_kernel_options code = {"life::answer", answer, held.tensor, .release = release_tensor,
                                .registration = added};
    moth_status status = moth_handler_add(context, NULL, &code);
    if (status != MOTH_OK)
        moth_value_release(&held);
    return status;
}

/* One of each kind of registration. */
static moth_status start_life(moth_context *context) {
    moth_key *key;
    moth_class *type;
    moth_backend *backend;
    MOTH_TRY(moth_key_find(context, "autograd", &key));
    MOTH_TRY(moth_key_add(context, &(moth_key_options){"watch"}, &key));
    MOTH_TRY(moth_handler_add(context, key, &(moth_kernel_options){.fallthrough = true}));
    MOTH_TRY(moth_class_add(context, &(moth_class_options){"life::Cell"}, &type));
    MOTH_TRY(moth_backend_add(context, &(moth_backend_options){"dish"}, &backend));
    MOTH_TRY(moth_op_add(context, &(moth_op_options){"life::answer(int n) -> int"}));
    return add_answer(context, NULL);
}

static moth_status live(moth_context *context) {
    int64_t result = 0;
    MOTH_TRY(moth_library_add(context, &(moth_library_options){"life", start_life}));
    MOTH_TRY(call_answer(context, 6, &result));
    assert_int_equal(result, 42);
    return MOTH_OK;
}

/* In each round the op has another place, which the typed handle must not remember. */
static void starts_again_with_nothing_left(void **state) {
    (void)state;
    for (int round = 0; round < 3; round++) {
        assert_int_equal(start(0), MOTH_OK);
        moth_context *context = moth_context_new();
        if (round == 1)
            assert_int_equal(moth_op_add(context, &(moth_op_options){"early::op(int n) -> int"}), MOTH_OK);
        assert_int_equal(live(context), MOTH_OK);
        moth_context_free(context);
        assert_int_equal(sum_to(300000), INT64_C(150000) * 300001);
        assert_shuts_down(&books);
    }
}

/* The middle of the op table is more of the same, and is tried in steps. */
static void survives_the_failure_of_any_allocation(void **state) {
    (void)state;
    books = (ledger){0};
    assert_int_equal(start(0), MOTH_OK);
    int64_t to_start = books.requests;
    assert_shuts_down(&books);
    for (int64_t nth = 1, last = 1; nth <= last + 1; nth += nth < 20 || nth > to_start - 60 ? 1 : 29) {
        books = (ledger){.refused = nth};
        moth_status status = start(0);
        moth_context *context = status == MOTH_OK ? moth_context_new() : NULL;
        status = context ? live(context) : MOTH_NO_MEMORY;
        assert_int_not_equal(status, MOTH_ERROR);
        last = books.requests < nth ? 0 : nth + 29;
        moth_context_free(context);
        books.refused = 0;
        assert_int_equal(sum_to(4), 10);
        assert_shuts_down(&books);
    }
}

static void opens_again_after_running_out(void **state) {
    (void)state;
    lua_State *L = bare_state();
    int failures = 0;
    for (int64_t ahead = 1;; ahead += 1 + ahead, failures++) {
        books.refused = books.requests + ahead;
        moth_status status = moth_open(L);
        assert_int_equal(lua_gettop(L), 0);
        if (status == MOTH_OK)
            break;
        assert_int_equal(status, MOTH_NO_MEMORY);
        lua_gc(L, LUA_GCCOLLECT, 0);
    }
    books.refused = 0;
    assert_true(failures > 0);
    run(L, WORKOUT);
    lua_close(L);
}

static void names_a_library_that_the_state_lacks(void **state) {
    (void)state;
    lua_State *L = luaL_newstate();
    assert_int_equal(moth_open(L), MOTH_ERROR);
    assert_contains(moth_error(NULL), "the state has no 'require'");
    luaL_openlibs(L);
    run(L, "package.path, package.cpath = '', ''");
    assert_int_equal(moth_open(L), MOTH_OK);
    run(L, WORKOUT);
    lua_close(L);
}

static void adds_and_removes_in_constant_memory(void **state) {
    (void)state;
    moth_context *context = moth_context_new();
    assert_int_equal(live(context), MOTH_OK);
    int64_t warm = 0, result;
    for (int round = 0; round < 100; round++) {
        moth_registration added = {0};
        assert_int_equal(add_answer(context, &added), MOTH_OK);
        assert_true(call_answer(context, round, &result) == MOTH_OK && result == INT64_C(7) * round);
        moth_remove(added);
        warm = warm ? warm : books.bytes;
    }
    assert_int_equal(books.bytes, warm);
    moth_context_free(context);
}

/* LuaJIT would skip the finalizers of such a collection. */
static void finalizes_what_is_collected_on_a_full_stack(void **state) {
    (void)state;
    lua_State *L = moth_state();
    run(L, "collectgarbage('stop')\n"
           "for _ = 1, 20 do\n"
           "  moth.mode({ name = 'dead' })\n"
           "  moth.trace(moth.neg, moth.ones({ 2 }))(moth.ones({ 2 }))\n"
           "  moth.compile(function(x) return x * 2 + 1 end)(moth.ones({ 9999 }))\n"
           "  coroutine.wrap(moth.scope)(coroutine.yield)\n"
           "end\n"
           "local tries = 50\n"
           "local function dive()\n"
           "  pcall(dive)\n"
           "  tries = tries - 1\n"
           "  if tries > 0 then pcall(collectgarbage) end\n"
           "end\n"
           "dive()\n"
           "assert(coroutine.wrap(moth.scope)(moth.ones, {}):item() == 1)");
    lua_close(L);
}

static void *remove_registration(void *registration) {
    moth_remove(*(moth_registration *)registration);
    return NULL;
}

static void wait_for_a_removal(void *registration) {
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, remove_registration, registration), 0);
    pthread_join(thread, NULL);
}

static void lets_a_destructor_wait_for_another_thread(void **state) {
    (void)state;
    moth_context *context = moth_context_new();
    moth_registration op, closure;
    const moth_op *found;
    assert_int_equal(
        moth_op_add(context, &(moth_op_options){"life::answer(int n) -> int", .registration = &op}), MOTH_OK);
    moth_kernel_options code = {"life::answer", answer, &op, .release = wait_for_a_removal,
                                .registration = &closure};
    assert_int_equal(moth_handler_add(context, NULL, &code), MOTH_OK);
    moth_remove(closure);
    assert_int_equal(moth_op_find(context, "life::answer", &found), MOTH_ERROR);
    moth_context_free(context);
}

#define HOSTED_TEST(test) cmocka_unit_test_setup_teardown(test, start_afresh, shut_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rejects_a_bad_configuration),
        cmocka_unit_test(holds_all_contexts_to_one_limit),
        cmocka_unit_test(starts_again_with_nothing_left),
        cmocka_unit_test(survives_the_failure_of_any_allocation),
        HOSTED_TEST(allocates_as_the_c_library_does),
        HOSTED_TEST(waits_for_all_that_the_host_holds),
        HOSTED_TEST(opens_again_after_running_out),
        HOSTED_TEST(names_a_library_that_the_state_lacks),
        HOSTED_TEST(adds_and_removes_in_constant_memory),
        HOSTED_TEST(finalizes_what_is_collected_on_a_full_stack),
        HOSTED_TEST(lets_a_destructor_wait_for_another_thread),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

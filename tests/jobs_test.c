/* Moth on the host's job system. tests/manners_test.c shows that it then starts no thread. */
#include "state.h"

#include <fenv.h>
#include <pthread.h>
#include <stdatomic.h>

enum { THREADS = 4, MANY = 1 << 18 };

typedef struct job_system {
    atomic_int calls, faults;
} job_system;

typedef struct helper {
    pthread_t thread;
    job_system *system;
    void (*job)(void *work, int index);
    void *work;
    int index;
} helper;

static _Thread_local bool is_helper;

/* Its thread rounds upwards, and must do so after the job as well. */
static void *help(void *data) {
    helper *self = data;
    is_helper = true;
    fesetround(FE_UPWARD);
    self->job(self->work, self->index);
    self->system->faults += fegetround() != FE_UPWARD;
    return NULL;
}

/* The caller only waits, as on a system of fibers. */
static void on_new_threads(void *data, int count, void (*job)(void *work, int index), void *work) {
    job_system *self = data;
    helper helpers[THREADS];
    self->calls++;
    self->faults += is_helper || count < 2 || count > THREADS;
    for (int i = 0; i < count && i < THREADS; i++) {
        helpers[i] = (helper){.system = self, job, work, i};
        self->faults += pthread_create(&helpers[i].thread, NULL, help, &helpers[i]) != 0;
    }
    for (int i = 0; i < count && i < THREADS; i++)
        pthread_join(helpers[i].thread, NULL);
}

static void backwards(void *data, int count, void (*job)(void *work, int index), void *work) {
    ((job_system *)data)->calls++;
    while (count > 0)
        job(work, --count);
}

static const char MANY_KERNELS[] =
    "moth.seed(1)\n"
    "local x = moth.rand({ 300, 300 })\n"
    "local fused = moth.compile(function() return ((x / 3 + 1):sqrt() * x):sum(2) end)\n"
    "local image = moth.conv2d(x:view({ 1, 4, 150, 150 }), moth.rand({ 4, 4, 3, 3 }))\n"
    "local parts = { x:matmul(x), x:exp(), x:softmax(2), (x:sort(2)), x:sum(), fused(), image }\n"
    "for i, part in ipairs(parts) do parts[i] = part:flatten() end\n"
    "return moth.cat(parts)";

static void expect_the_bits_of_one_thread(moth_config config) {
    job_system system = {0};
    config.parallel_data = &system;
    assert_int_equal(moth_init(&config), MOTH_OK);
    lua_State *L = moth_state();
    assert_int_equal(luaL_loadstring(L, MANY_KERNELS), 0);
    lua_setglobal(L, "work");
    run(L, "moth.configure({ threads = 1 }) alone = work()");
    assert_int_equal(system.calls, 0);
    run(L, "moth.configure({ threads = 0 }) assert(work():equal(alone))");
    assert_true(system.calls >= 7);
    assert_int_equal(system.faults, 0);
    lua_close(L);
    assert_int_equal(moth_shutdown(), MOTH_OK);
}

static void gives_the_same_bits_on_the_threads_of_the_host(void **state) {
    (void)state;
    expect_the_bits_of_one_thread((moth_config){.threads = THREADS, .parallel_for = on_new_threads});
}

static void finishes_if_the_jobs_run_one_after_another(void **state) {
    (void)state;
    expect_the_bits_of_one_thread((moth_config){.threads = THREADS, .parallel_for = backwards});
}

static atomic_int inner_tasks;

static void inner_task(void *data, int64_t index) {
    (void)data, (void)index;
    inner_tasks++;
}

static void outer_task(void *call, int64_t index) {
    (void)index;
    moth_call_parallel(call, 5, inner_task, NULL);
}

static moth_status nest(moth_call *call) {
    moth_call_parallel(call, 7, outer_task, call);
    return MOTH_OK;
}

static void posts_no_job_from_a_job(void **state) {
    (void)state;
    job_system system = {0};
    assert_int_equal(moth_init(&(moth_config){
                         .threads = THREADS, .parallel_for = on_new_threads, .parallel_data = &system}),
                     MOTH_OK);
    moth_context *context = moth_context_new();
    assert_int_equal(moth_op_add(context, &(moth_op_options){"game::nest() -> ()"}), MOTH_OK);
    assert_int_equal(moth_handler_add(context, NULL, &(moth_kernel_options){"game::nest", nest}), MOTH_OK);
    assert_int_equal(try_op(context, "game::nest", NULL, 0, NULL), MOTH_OK);
    assert_true(inner_tasks == 35 && system.calls == 1 && system.faults == 0);
    moth_context_free(context);
    assert_int_equal(moth_shutdown(), MOTH_OK);

    assert_int_equal(sum_to(MANY), (int64_t)MANY * (MANY + 1) / 2);
    assert_int_equal(system.calls, 1); /* the configuration has been forgotten */
    assert_int_equal(moth_shutdown(), MOTH_OK);
}

static void serves_a_host_whose_header_had_no_parallel_for(void **state) {
    (void)state;
    struct {
        struct {
            moth_allocator allocator;
            int64_t max_bytes;
            int threads;
            void (*log)(void *data, moth_log_level level, const char *message);
            void *log_data;
        } config;
        char after[64];
    } host = {.config.threads = 2};
    memset(host.after, 0xA5, sizeof host.after);
    assert_int_equal(moth_init_sized((const moth_config *)&host, sizeof host.config), MOTH_OK);
    assert_int_equal(sum_to(MANY), (int64_t)MANY * (MANY + 1) / 2);
    moth_context *context = moth_context_new();
    assert_false(moth_is_deterministic(context));
    moth_context_free(context);
    assert_int_equal(moth_shutdown(), MOTH_OK);
}

static void keeps_contexts_deterministic_if_the_host_says_so(void **state) {
    (void)state;
    assert_int_equal(moth_init(&(moth_config){.deterministic = 1}), MOTH_OK);
    lua_State *L = moth_state();
    moth_context *context = moth_lua_context(L);
    assert_int_equal(moth_set_deterministic(context, false), MOTH_ERROR);
    assert_contains(moth_error(context), "the host has set it in moth_config");
    run(L, "moth.configure({ deterministic = true }) assert(not pcall(moth.configure, { deterministic = "
           "false }))");
    assert_true(moth_is_deterministic(context));
    lua_close(L);
    assert_int_equal(moth_shutdown(), MOTH_OK);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gives_the_same_bits_on_the_threads_of_the_host),
        cmocka_unit_test(finishes_if_the_jobs_run_one_after_another),
        cmocka_unit_test(posts_no_job_from_a_job),
        cmocka_unit_test(serves_a_host_whose_header_had_no_parallel_for),
        cmocka_unit_test(keeps_contexts_deterministic_if_the_host_says_so),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* What Moth leaves alone in its host's process. The first test is the first use of BLAS in this program. */
#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <tlhelp32.h>
#endif

#include "state.h"

#include <dirent.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#ifdef _WIN32
static int count_threads(void) {
    HANDLE snapshot = CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0);
    THREADENTRY32 each = {sizeof each};
    int count = 0;
    for (bool more = Thread32First(snapshot, &each); more; more = Thread32Next(snapshot, &each))
        count += each.th32OwnerProcessID == GetCurrentProcessId();
    assert_true(CloseHandle(snapshot) && count > 0);
    return count;
}
#else
static int count_threads(void) {
    DIR *folder = opendir("/proc/self/task");
    int count = 0;
    for (const struct dirent *each; folder && (each = readdir(folder));)
        count += each->d_name[0] != '.';
    assert_true(folder && closedir(folder) == 0);
    return count;
}
#endif

static void work_out(void) {
    lua_State *L = moth_state();
    run(L, "moth.configure({ threads = 3 })");
    run(L, WORKOUT);
    lua_close(L);
}

static bool has_blas;

static void note_blas(void *data, moth_log_level level, const char *message) {
    (void)data;
    has_blas |= level == MOTH_LOG_INFO && strstr(message, "OpenBLAS");
}

static void starts_no_thread_when_given_one(void **state) {
    (void)state;
    int before = count_threads();
    assert_int_equal(moth_init(&(moth_config){.threads = 1, .log = note_blas}), MOTH_OK);
    work_out();
    assert_true(has_blas);
    assert_int_equal(count_threads(), before);
    assert_int_equal(moth_shutdown(), MOTH_OK);
}

static int job_count, most_threads;

static void run_jobs_here(void *data, int count, void (*job)(void *work, int index), void *work) {
    (void)data;
    for (int i = 0; i < count; i++, job_count++) {
        job(work, i);
        int now = count_threads();
        most_threads = now > most_threads ? now : most_threads;
    }
}

/* OpenBLAS could start threads of its own, for a product or a factorisation. */
static void starts_no_thread_when_given_a_parallel_for(void **state) {
    (void)state;
    int before = count_threads();
    assert_int_equal(moth_init(&(moth_config){.threads = 4, .parallel_for = run_jobs_here}), MOTH_OK);
    lua_State *L = moth_state();
    run(L, WORKOUT);
    run(L, "local x = moth.rand({ 2, 300, 300 }) + moth.eye(300) * 300\n"
           "moth.linalg.inv(x:matmul(x))");
    lua_close(L);
    assert_true(job_count > 0);
    assert_int_equal(most_threads, before);
    assert_int_equal(count_threads(), before);
    assert_int_equal(moth_shutdown(), MOTH_OK);
}

/* The system lists a thread for a moment after it has been joined. */
static void ends_its_threads_on_shutdown(void **state) {
    (void)state;
    int before = count_threads();
    work_out();
    int after = count_threads() - 2; /* a sanitizer may have started one of its own */
    assert_true(after >= before);
    assert_int_equal(moth_shutdown(), MOTH_OK);
    for (int tries = 0; tries < 10000 && count_threads() > after; tries++)
        usleep(1000);
    assert_int_equal(count_threads(), after);
}

/* Pushes a function that fails if a global, or a field of a standard library, has changed. */
static const char WATCH_GLOBALS[] =
    "require('table.new') require('table.clear') -- LuaJIT adds these to `table` for whoever asks\n"
    "local function list()\n"
    "  local found = { getmetatable(_G), getmetatable('').__index, package.path, package.cpath, "
    "debug.gethook() }\n"
    "  for name, value in pairs(_G) do\n"
    "    found[name] = value\n"
    "    for field, item in pairs(type(value) == 'table' and value or {}) do found[name .. '.' .. field] = "
    "item end\n"
    "  end\n"
    "  return found\n"
    "end\n"
    "local before = list()\n"
    "return function()\n"
    "  local now = list()\n"
    "  for name, value in pairs(now) do assert(before[name] == value, name) end\n"
    "  for name in pairs(before) do assert(now[name] ~= nil, name) end\n"
    "end";

static const char LOAD_EVERY_MODULE[] =
    "local names = {}\n"
    "for name in pairs(package.preload) do names[#names + 1] = name:match('^moth%..*') end\n"
    "for _, name in ipairs(names) do pcall(require, name) end -- one may need a library that is not here\n"
    "assert(#names > 50)";

static void adds_no_global_name(void **state) {
    (void)state;
    lua_State *L = bare_state();
    run(L, WATCH_GLOBALS);
    assert_int_equal(moth_open(L), MOTH_OK);
    run(L, WORKOUT);
    run(L, LOAD_EVERY_MODULE);
    if (lua_pcall(L, 0, 0, 0))
        fail_msg("%s", lua_tostring(L, -1));
    lua_close(L);
}

/* LuaJIT tells only some of its settings, so its functions that change them are taken away too. */
static void leaves_the_settings_of_lua_alone(void **state) {
    (void)state;
    for (int compiling = 0; compiling < 2; compiling++) {
        lua_State *L = bare_state();
        run(L, compiling ? "jit.opt.start('-fuse')" : "jit.off()");
        run(L, "status = table.concat({ tostring(jit.status()), select(2, jit.status()) })\n"
               "collectgarbage('setpause', 150) collectgarbage('setstepmul', 300) collectgarbage('stop')\n"
               "jit.opt.start, jit.flush, jit.attach = error, error, error");
        assert_int_equal(moth_open(L), MOTH_OK);
        run(L, WORKOUT);
        run(L, "assert(status == table.concat({ tostring(jit.status()), select(2, jit.status()) }))\n"
               "assert(collectgarbage('setpause', 200) == 150 and collectgarbage('setstepmul', 200) == 300)");
        assert_false(lua_gc(L, LUA_GCISRUNNING, 0));
        lua_close(L);
    }
}

typedef struct signals {
    void (*handlers[NSIG])(int);
    int blocked[NSIG];
} signals;

static void read_signals(signals *into) {
    memset(into, 0, sizeof *into);
#ifdef _WIN32
    static const int NUMBERS[] = {SIGINT, SIGILL, SIGFPE, SIGSEGV, SIGTERM, SIGABRT};
    for (int i = 0; i < COUNT(NUMBERS); i++)
        (void)signal(NUMBERS[i], into->handlers[i] = signal(NUMBERS[i], SIG_DFL));
#else
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        into->handlers[number] = sigaction(number, NULL, &action) == 0 ? action.sa_handler : NULL;
        into->blocked[number] = sigismember(&mask, number);
    }
#endif
}

static void leaves_signals_alone(void **state) {
    (void)state;
    signals before, after;
    assert_int_equal(moth_shutdown(), MOTH_OK);
    read_signals(&before);
    work_out();
    read_signals(&after);
    assert_memory_equal(&before, &after, sizeof before);
}

static void writes_nothing(void **state) {
    (void)state;
    FILE *capture = tmpfile();
    int saved[] = {dup(STDOUT_FILENO), dup(STDERR_FILENO)};
    fflush(NULL);
    dup2(fileno(capture), STDOUT_FILENO);
    dup2(fileno(capture), STDERR_FILENO);
    lua_State *L = bare_state();
    bool worked = moth_open(L) == MOTH_OK && !luaL_dostring(L, WORKOUT) && moth_shutdown() == MOTH_ERROR;
    lua_close(L);
    worked &= moth_shutdown() == MOTH_OK;
    fflush(NULL);
    for (int i = 0; i < 2; i++) {
        dup2(saved[i], STDOUT_FILENO + i);
        close(saved[i]);
    }
    assert_true(worked);
    assert_int_equal(lseek(fileno(capture), 0, SEEK_END), 0);
    fclose(capture);
}

/* The modes of rounding, flushing to zero and trapping, without the bits that note what has happened. */
static uint64_t float_controls(void) {
#ifdef __x86_64__
    return (_mm_getcsr() & ~(unsigned)_MM_EXCEPT_MASK) | (uint64_t)fegetround() << 32;
#else
    fenv_t now;
    fegetenv(&now);
    return now.__fpcr;
#endif
}

static float last_third(moth_context *context, int threads) {
    enum { MANY = 1 << 20 };
    moth_set_threads(context, threads);
    moth_tensor *ones = run_op(context, "ones", ARGS(INT(MANY)));
    moth_tensor *thirds = run_op(context, "div", ARGS(TENSOR(ones), INT(3)));
    const float *each = thirds->data, last = each[MANY - 1];
    int same = 0;
    for (int i = 0; i < MANY; i++)
        same += each[i] == last;
    assert_int_equal(same, MANY);
    moth_tensor_release(ones);
    moth_tensor_release(thirds);
    return last;
}

static void keeps_and_shares_the_floating_point_modes(void **state) {
    uint64_t before = float_controls();
    work_out();
    assert_int_equal(float_controls(), before);
    float nearest = last_third(*state, 3);
    fesetround(FE_DOWNWARD);
    float alone = last_third(*state, 1), together = last_third(*state, 3);
    int mode = fegetround();
    fesetround(FE_TONEAREST);
    assert_true(mode == FE_DOWNWARD && alone == together && alone < nearest);
}

static void *train_in_a_state(void *sum) {
    lua_State *L = bare_state();
    if (moth_open(L) == MOTH_OK && !luaL_dostring(L, WORKOUT) &&
        !luaL_dostring(L, "return require('moth').rand({ 1e5 }):sum():item()"))
        *(double *)sum = lua_tonumber(L, -1);
    lua_close(L);
    return NULL;
}

static void runs_many_states_at_once(void **state) {
    (void)state;
    pthread_t threads[4];
    double sums[COUNT(threads)] = {0}, alone = 0;
    assert_int_equal(moth_shutdown(), MOTH_OK);
    for (int i = 0; i < COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, train_in_a_state, &sums[i]), 0);
    train_in_a_state(&alone);
    for (int i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < COUNT(threads); i++)
        assert_true(alone > 0 && sums[i] == alone);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(starts_no_thread_when_given_one),
        cmocka_unit_test(starts_no_thread_when_given_a_parallel_for),
        cmocka_unit_test(ends_its_threads_on_shutdown),
        cmocka_unit_test(adds_no_global_name),
        cmocka_unit_test(leaves_the_settings_of_lua_alone),
        cmocka_unit_test(leaves_signals_alone),
        cmocka_unit_test(writes_nothing),
        CONTEXT_TEST(keeps_and_shares_the_floating_point_modes),
        cmocka_unit_test(runs_many_states_at_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

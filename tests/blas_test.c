/* OpenBLAS where it is missing, found by its name alone, or short of address space. A process loads it once,
 * so each scenario runs in a child. */
#include "base/os.h"
#include "state.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SKIPPED = 77 };

static enum { INSTALLED, ONLY_BY_NAME, MISSING, ANOTHER_LIBRARY } openblas;
static int attempts, warnings;
static char last_line[512];

/* Takes the place of the C library's, to stand for a machine that has OpenBLAS elsewhere or not at all. */
void *dlopen(const char *path, int mode) {
    void *(*real)(const char *, int);
    *(void **)&real = dlsym(RTLD_NEXT, "dlopen");
    if (!path || !strstr(path, "libopenblas"))
        return real(path, mode);
    attempts++;
    if (openblas == MISSING || (openblas == ONLY_BY_NAME && strchr(path, '/')))
        path = "/nonexistent/libopenblas.so.0";
    return real(openblas == ANOTHER_LIBRARY ? "libm.so.6" : path, mode);
}

static void note(void *data, moth_log_level level, const char *message) {
    (void)data;
    warnings += level == MOTH_LOG_WARNING;
    snprintf(last_line, sizeof last_line, "%s", message);
}

/* Gives the status that the scenario returns. A failed assertion aborts the child, and so does a hang. */
static int in_child(int (*scenario)(void)) {
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        setenv("CMOCKA_TEST_ABORT", "1", true);
        alarm(300);
        assert_int_equal(moth_init(&(moth_config){.threads = 3, .log = note}), MOTH_OK);
        _exit(scenario());
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFEXITED(status));
    if (WEXITSTATUS(status) == SKIPPED)
        skip();
    return WEXITSTATUS(status);
}

/* The elements are small integers, so each product must equal that of int64, which never goes to BLAS. */
static const char CHECK_PRODUCTS[] =
    "local a, b = moth.randint(-3, 3, { 540, 300 }), moth.randint(-3, 3, { 90, 300 })\n"
    "local expected = a:matmul(b:t())\n"
    "for _, dtype in ipairs({ 'float32', 'float64' }) do\n"
    "  local x, weight = a:to(dtype), b:to(dtype)\n"
    "  assert(moth.linear(x, weight, moth.ones({ 90 }, { dtype = dtype })):to('int64'):equal(expected + 1))\n"
    "  assert(x:t():contiguous():t():matmul(weight:t():contiguous()):to('int64'):equal(expected))\n"
    "  assert(x:view({ 2, 270, 300 }):matmul(weight:t():expand({ 2, 300, 90 })):to('int64'):view({ 540, 90 "
    "}):equal(expected))\n"
    "end";

static int multiply_without_it(void) {
    lua_State *L = moth_state();
    run(L, CHECK_PRODUCTS);
    int first_attempts = attempts;
    run(L, CHECK_PRODUCTS);
    assert_int_equal(attempts, first_attempts);
    assert_int_equal(warnings, 1);
    assert_contains(last_line, openblas == MISSING ? "libopenblas.so.0: cannot open" : "cblas_sgemm");
    run(L, "return require('moth.internal.native').describe_backend('cpu')");
    assert_contains(lua_tostring(L, -1), "Moth's own loops");
    run(L, "assert(moth.linalg.svdvals(moth.eye(4)):sum():item() == 4)\n"
           "return select(2, pcall(moth.linalg.inv, moth.eye(5)))");
    assert_contains(lua_tostring(L, -1), "needs the LAPACK of OpenBLAS: OpenBLAS cannot be loaded");
    return 0;
}

static void uses_its_own_loops_where_openblas_cannot_load(void **state) {
    (void)state;
    for (openblas = MISSING; openblas <= ANOTHER_LIBRARY; openblas++)
        assert_int_equal(in_child(multiply_without_it), 0);
}

/* ---- The address space ---- */

/* Leaves room for tensors and threads, but not for a buffer of OpenBLAS. An emulator may ignore the limit. */
static bool limit_address_space(void) {
    char pages[32] = "";
    struct rlimit limit;
    FILE *sizes = fopen("/proc/self/statm", "r");
    assert_true(sizes && fgets(pages, sizeof pages, sizes) && fclose(sizes) == 0);
    getrlimit(RLIMIT_AS, &limit);
    limit.rlim_cur = strtoul(pages, NULL, 10) * (rlim_t)getpagesize() + (60 << 20);
    return setrlimit(RLIMIT_AS, &limit) == 0 && !os_can_map(128 << 20);
}

static void lift_the_limit(void) {
    struct rlimit limit;
    getrlimit(RLIMIT_AS, &limit);
    limit.rlim_cur = limit.rlim_max;
    assert_int_equal(setrlimit(RLIMIT_AS, &limit), 0);
}

/* Such a product of float32 would be a layer, which needs no BLAS. */
#define OPERANDS "a, b = moth.randn({ 1100, 600 }):to('float64'), moth.randn({ 600, 600 }):to('float64') "

static int run_short_before_loading(void) {
    lua_State *L = moth_state();
    if (!limit_address_space())
        return SKIPPED;
    run(L, CHECK_PRODUCTS);
    run(L, OPERANDS "first = a:matmul(b)");
    assert_contains(last_line, "address space");
    lift_the_limit();
    run(L, "assert(a:matmul(b):equal(first))");
    assert_int_equal(attempts, 0);
    return 0;
}

static int run_short_after_loading(void) {
    lua_State *L = moth_state();
    run(L, OPERANDS "moth.configure({ threads = 1 }) first = a:matmul(b) moth.configure({ threads = 3 })");
    assert_contains(last_line, "loaded OpenBLAS");
    if (!limit_address_space())
        return SKIPPED;
    run(L, "for _ = 1, 3 do assert(a:matmul(b):equal(first)) end");
    return 0;
}

static void keeps_the_same_bits_under_a_limit_on_the_address_space(void **state) {
    (void)state;
    openblas = INSTALLED;
    assert_int_equal(in_child(run_short_before_loading), 0);
    assert_int_equal(in_child(run_short_after_loading), 0);
}

/* ---- The host's OpenMP ---- */

static int openmp_threads(void) {
    int (*get_threads)(void);
    void *runtime = dlopen("libgomp.so.1", RTLD_LAZY);
    assert_non_null(runtime);
    *(void **)&get_threads = dlsym(runtime, "omp_get_max_threads");
    return get_threads() % 64; /* fits an exit status */
}

static void multiply_with_it(void) {
    cpu_set_t before, after;
    sched_getaffinity(0, sizeof before, &before);
    run(moth_state(), CHECK_PRODUCTS);
    sched_getaffinity(0, sizeof after, &after);
    assert_contains(last_line, "loaded OpenBLAS");
    assert_true(CPU_EQUAL(&before, &after));
}

static int load_openmp_first(void) {
    openmp_threads();
    multiply_with_it();
    return openmp_threads();
}

static int load_openmp_last(void) {
    multiply_with_it();
    return openmp_threads();
}

/* With this variable, libgomp binds the thread that loads it. */
static int load_openmp_last_with_binding(void) {
    setenv("OMP_PROC_BIND", "true", true);
    return load_openmp_last();
}

static void *multiply_on_one_processor(void *unused) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    multiply_with_it();
    return unused;
}

static int load_openmp_after_a_pinned_thread(void) {
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, multiply_on_one_processor, NULL), 0);
    pthread_join(thread, NULL);
    return openmp_threads();
}

static void leaves_openmp_as_it_would_be_without_moth(void **state) {
    (void)state;
    int expected = in_child(openmp_threads);
    for (openblas = INSTALLED; openblas <= ONLY_BY_NAME; openblas++) {
        assert_int_equal(in_child(load_openmp_first), expected);
        assert_int_equal(in_child(load_openmp_last), expected);
        assert_int_equal(in_child(load_openmp_last_with_binding), expected);
        assert_int_equal(in_child(load_openmp_after_a_pinned_thread), expected);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(uses_its_own_loops_where_openblas_cannot_load),
        cmocka_unit_test(keeps_the_same_bits_under_a_limit_on_the_address_space),
        cmocka_unit_test(leaves_openmp_as_it_would_be_without_moth),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

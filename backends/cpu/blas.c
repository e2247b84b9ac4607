/* The library is opened by the first large product or factorisation, because linking it would cost every
 * program several milliseconds at start-up and, with its pthread build, a set of idle threads. */
#include "blas.h"

#include "base/os.h"

#include <stdio.h>

/* The Makefile gives the file that pkg-config found. */
#define BLAS_SONAME "libopenblas.so.0"
#ifndef BLAS_PATH
#define BLAS_PATH BLAS_SONAME
#endif

/* The values that the CBLAS standard fixes, and those of openblas_get_parallel. */
enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112 };
enum { SERIAL_BUILD, PTHREAD_BUILD, OPENMP_BUILD };

/* OpenBLAS maps a buffer of up to this size for each call that runs at once, and hangs or exits if it cannot.
 */
static const int64_t BUFFER_BYTES = 136 << 20;
enum { MAX_BUFFERS = 64 };

static struct {
    void (*sgemm)(int, int, int, int, int, int, float, const void *, int, const void *, int, float, void *,
                  int);
    void (*dgemm)(int, int, int, int, int, int, double, const void *, int, const void *, int, double, void *,
                  int);
    const char *(*get_config)(void);
    int (*get_parallel)(void);
    void (*set_threads)(int);
    void *(*take_buffer)(int);
    void (*give_buffer)(void *);
    int (*omp_get_threads)(void);
    void (*omp_set_threads)(int);
    int build;
    void *library;
} blas;

static os_mutex mutex = OS_MUTEX;
static enum { UNTRIED, LOADED, UNUSABLE } state;
static char failure[200];

/* Note [Buffers]. No more calls run at once than OpenBLAS has buffers, so it never maps one by itself. Where
 * the address space has no room for another, calls take turns, which changes no bits. */
static struct {
    int count, most; /* that OpenBLAS is known to have, and that it may get */
    int wanted;      /* the most callers that there have been at once */
    int callers, running;
    os_condition freed;
} buffers = {.freed = OS_CONDITION};

static bool can_map_buffers(int64_t count) {
    return os_can_map((size_t)(count * BUFFER_BYTES));
}

static bool lacks_buffers(void) {
    return buffers.count < buffers.wanted && buffers.count < buffers.most;
}

/* Has OpenBLAS map those that are wanted, as far as there is room. No call may be running. */
static void add_buffers(void) {
    int count = buffers.wanted < buffers.most ? buffers.wanted : buffers.most;
    while (count > buffers.count && !can_map_buffers(count - buffers.count))
        buffers.most = --count;
    void *taken[MAX_BUFFERS];
    for (int i = 0; i < count && blas.take_buffer; i++)
        taken[i] = blas.take_buffer(0);
    for (int i = 0; i < count && blas.take_buffer; i++)
        blas.give_buffer(taken[i]);
    buffers.count = count;
}

int blas_enter(void) {
    os_lock(&mutex);
    if (++buffers.callers > buffers.wanted)
        buffers.wanted = buffers.callers;
    while (buffers.running == buffers.count || (buffers.running > 0 && lacks_buffers()))
        os_wait(&buffers.freed, &mutex);
    if (lacks_buffers())
        add_buffers();
    buffers.running++;
    os_unlock(&mutex);
    if (blas.build != OPENMP_BUILD)
        return 0;
    int host_threads = blas.omp_get_threads(); /* the setting is this thread's, and the host gets it back */
    blas.omp_set_threads(1);
    return host_threads;
}

void blas_leave(int host_threads) {
    if (blas.build == OPENMP_BUILD)
        blas.omp_set_threads(host_threads);
    os_lock(&mutex);
    buffers.callers--;
    buffers.running--;
    os_wake_all(&buffers.freed);
    os_unlock(&mutex);
}

static void forget_callers(void) {
    mutex = (os_mutex)OS_MUTEX;
    buffers.freed = (os_condition)OS_CONDITION;
    buffers.callers = buffers.running = 0;
}

#define OWN_LOOPS "by Moth's own loops, as "

static bool fail(const char *cause) {
    snprintf(failure, sizeof failure, OWN_LOOPS "OpenBLAS cannot be loaded: %s", cause);
    return false;
}

#define FIND(field, name) (*(void **)&blas.field = os_library_symbol(library, name))

static const char NO_ROOM[] = "the address space has no room for its buffers";

static bool start(void *library) {
    if (!FIND(sgemm, "cblas_sgemm") || !FIND(dgemm, "cblas_dgemm") ||
        !FIND(get_config, "openblas_get_config") || !FIND(get_parallel, "openblas_get_parallel") ||
        !FIND(set_threads, "openblas_set_num_threads"))
        return fail(os_library_error());
    if (!FIND(take_buffer, "blas_memory_alloc") || !FIND(give_buffer, "blas_memory_free"))
        blas.take_buffer = NULL;
    blas.library = library;
    blas.build = blas.get_parallel();
    if (blas.build == OPENMP_BUILD &&
        !(FIND(omp_get_threads, "omp_get_max_threads") && FIND(omp_set_threads, "omp_set_num_threads")))
        blas.build = PTHREAD_BUILD;
    if (blas.build == PTHREAD_BUILD)
        blas.set_threads(1);
    /* The serial build has no locks of its own, and gives wrong results if calls run at once. */
    buffers.most = blas.build == SERIAL_BUILD ? 1 : MAX_BUFFERS;
    buffers.wanted = 1;
    add_buffers();
    return buffers.count > 0 || fail(NO_ROOM);
}

/* The pthread build starts a thread for each further processor that it sees, so it is shown one. */
static bool load_from(const char *path) {
    void *library = os_library_open_alone(path);
    if (!library)
        return fail(os_library_error());
    bool started = start(library);
    if (!started)
        os_library_close(library);
    return started;
}

/* Which build a file holds is known only once it has loaded. So OpenMP starts first, as it would in the host,
 * and goes again unless that build needs it. */
static bool load(void) {
    int processors = os_all_processors(); /* as it loads, it may map a buffer for each */
    if (!can_map_buffers((processors < MAX_BUFFERS ? processors : MAX_BUFFERS) + 1))
        return fail(NO_ROOM);
    if (!os_after_fork(forget_callers))
        return fail("out of memory");
    void *openmp = os_openmp_open();
    bool loaded = load_from(BLAS_PATH);
    if (!loaded)
        loaded = load_from(BLAS_SONAME);
    if (openmp)
        os_library_close(openmp);
    return loaded;
}

bool blas_is_usable(void) {
    os_lock(&mutex);
    if (state == UNTRIED) {
        state = load() ? LOADED : UNUSABLE;
        if (state == LOADED)
            moth_log(MOTH_LOG_INFO, "loaded %s", blas.get_config());
        else
            moth_log(MOTH_LOG_WARNING, "large products run %s", failure);
    }
    bool usable = state == LOADED;
    os_unlock(&mutex);
    return usable;
}

const char *blas_describe(void) {
    return blas_is_usable() ? blas.get_config() : failure;
}

const char *blas_failure(void) {
    return failure + sizeof OWN_LOOPS - 1;
}

bool blas_find(const char *name, void **function) {
    *function = os_library_symbol(blas.library, name);
    return *function;
}

void blas_multiply(moth_dtype dtype, matrix c, matrix a, matrix b, int m, int n, int k, bool accumulate) {
    bool a_as_is = a.column_stride == 1 && a.row_stride >= k,
         b_as_is = b.column_stride == 1 && b.row_stride >= n;
    int a_form = a_as_is ? AS_IS : TRANSPOSED, lda = (int)(a_as_is ? a.row_stride : a.column_stride);
    int b_form = b_as_is ? AS_IS : TRANSPOSED, ldb = (int)(b_as_is ? b.row_stride : b.column_stride);
    int ldc = (int)c.row_stride, host_threads = blas_enter();
    if (dtype == MOTH_FLOAT32)
        blas.sgemm(ROW_MAJOR, a_form, b_form, m, n, k, 1, a.data, lda, b.data, ldb, accumulate, c.data, ldc);
    else
        blas.dgemm(ROW_MAJOR, a_form, b_form, m, n, k, 1, a.data, lda, b.data, ldb, accumulate, c.data, ldc);
    blas_leave(host_threads);
}

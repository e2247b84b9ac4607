/* The library is opened by the first large product, because linking it would cost every program several
 * milliseconds at start-up and, with its pthread build, a set of idle threads. */
#include "blas.h"

#include "os.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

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
} blas;

static os_mutex mutex = OS_MUTEX;
static bool loaded;
static atomic_int buffers; /* how many OpenBLAS is known to have */
static char failure[200];

static bool can_map_buffers(int64_t count) {
    return os_can_map((size_t)(count * BUFFER_BYTES));
}

/* The pthread build starts a thread for each further processor that it sees. The OpenMP build starts none,
 * and must see them all, as the host may come to share its runtime. */
static void *open_library(const char *path) {
    return strstr(path, "openmp") ? os_library_open(path) : os_library_open_alone(path);
}

#define FIND(field, name) (*(void **)&blas.field = os_library_symbol(library, name))

static moth_status load(void) {
    if (loaded)
        return MOTH_OK;
    int processors = os_all_processors(); /* as it loads, it may map a buffer for each */
    if (!can_map_buffers((processors < MAX_BUFFERS ? processors : MAX_BUFFERS) + 1)) {
        snprintf(failure, sizeof failure, "out of memory");
        return MOTH_NO_MEMORY;
    }
    void *library = open_library(BLAS_PATH);
    if (!library)
        library = open_library(BLAS_SONAME);
    if (!library || !FIND(sgemm, "cblas_sgemm") || !FIND(dgemm, "cblas_dgemm") ||
        !FIND(get_config, "openblas_get_config") || !FIND(get_parallel, "openblas_get_parallel") ||
        !FIND(set_threads, "openblas_set_num_threads")) {
        snprintf(failure, sizeof failure, "%s", os_library_error());
        return MOTH_ERROR;
    }
    if (!FIND(take_buffer, "blas_memory_alloc") || !FIND(give_buffer, "blas_memory_free"))
        blas.take_buffer = NULL;
    blas.build = blas.get_parallel();
    if (blas.build == OPENMP_BUILD &&
        !(FIND(omp_get_threads, "omp_get_max_threads") && FIND(omp_set_threads, "omp_set_num_threads")))
        blas.build = PTHREAD_BUILD;
    if (blas.build == PTHREAD_BUILD)
        blas.set_threads(1);
    loaded = true;
    moth_log(MOTH_LOG_INFO, "loaded %s", blas.get_config());
    return MOTH_OK;
}

/* Has OpenBLAS map its buffers now, while a failure can still be reported. */
static moth_status reserve_buffers(int count) {
    if (count <= buffers)
        return MOTH_OK;
    if (!can_map_buffers(count - buffers))
        return MOTH_NO_MEMORY;
    void *taken[MAX_BUFFERS];
    for (int i = 0; i < count && blas.take_buffer; i++)
        taken[i] = blas.take_buffer(0);
    for (int i = 0; i < count && blas.take_buffer; i++)
        blas.give_buffer(taken[i]);
    buffers = count;
    return MOTH_OK;
}

moth_status blas_prepare(const moth_call *call, int threads) {
    threads = threads < MAX_BUFFERS ? threads : MAX_BUFFERS;
    if (threads <= buffers)
        return MOTH_OK;
    os_lock(&mutex);
    moth_status status = load();
    if (status == MOTH_OK)
        status = reserve_buffers(threads);
    if (status == MOTH_NO_MEMORY)
        moth_fail_memory(call, threads * BUFFER_BYTES);
    else if (status != MOTH_OK)
        moth_fail(call, "cannot load OpenBLAS: %s", failure);
    os_unlock(&mutex);
    return status;
}

const char *blas_describe(void) {
    os_lock(&mutex);
    const char *description = load() == MOTH_OK ? blas.get_config() : failure;
    os_unlock(&mutex);
    return description;
}

void blas_multiply(moth_dtype dtype, matrix c, matrix a, matrix b, int m, int n, int k, bool accumulate) {
    bool a_as_is = a.column_stride == 1 && a.row_stride >= k,
         b_as_is = b.column_stride == 1 && b.row_stride >= n;
    int a_form = a_as_is ? AS_IS : TRANSPOSED, lda = (int)(a_as_is ? a.row_stride : a.column_stride);
    int b_form = b_as_is ? AS_IS : TRANSPOSED, ldb = (int)(b_as_is ? b.row_stride : b.column_stride);
    int ldc = (int)c.row_stride, host_threads = 0;
    if (blas.build == SERIAL_BUILD) /* which has no locks of its own, and gives wrong results without one */
        os_lock(&mutex);
    if (blas.build == OPENMP_BUILD) { /* the setting is this thread's, and the host gets it back */
        host_threads = blas.omp_get_threads();
        blas.omp_set_threads(1);
    }
    if (dtype == MOTH_FLOAT32)
        blas.sgemm(ROW_MAJOR, a_form, b_form, m, n, k, 1, a.data, lda, b.data, ldb, accumulate, c.data, ldc);
    else
        blas.dgemm(ROW_MAJOR, a_form, b_form, m, n, k, 1, a.data, lda, b.data, ldb, accumulate, c.data, ldc);
    if (blas.build == OPENMP_BUILD)
        blas.omp_set_threads(host_threads);
    if (blas.build == SERIAL_BUILD)
        os_unlock(&mutex);
}

/* Linear algebra by the LAPACK in OpenBLAS. LAPACK stores by columns, so a matrix that is stored by rows is
 * its transpose there. Fortran takes every argument by address, and then the length of each string. */
#include "base/os.h"
#include "cpu/blas.h"
#include "problem.h"

#include <string.h>

typedef const int *integer;
typedef const char *letter;

typedef struct lapack {
    void (*getrf)(integer m, integer n, void *a, integer lda, int *swaps, int *info);
    void (*getrs)(letter form, integer n, integer width, const void *lu, integer lda, integer swaps, void *b,
                  integer ldb, int *info, size_t);
    void (*trsm)(letter side, letter half, letter form, letter diagonal, integer m, integer n,
                 const void *factor, const void *a, integer lda, void *b, integer ldb, size_t, size_t, size_t,
                 size_t);
    void (*potrf)(letter half, integer n, void *a, integer lda, int *info, size_t);
    void (*geqrf)(integer m, integer n, void *a, integer lda, void *tau, void *work, integer count,
                  int *info);
    void (*orgqr)(integer m, integer n, integer k, void *a, integer lda, const void *tau, void *work,
                  integer count, int *info);
    void (*syevd)(letter wanted, letter half, integer n, void *a, integer lda, void *values, void *work,
                  integer count, int *integers, integer integer_count, int *info, size_t, size_t);
    void (*gesdd)(letter wanted, integer m, integer n, void *a, integer lda, void *values, void *u,
                  integer ldu, void *vh, integer ldvh, void *work, integer count, int *integers, int *info,
                  size_t);
} lapack;

static lapack singles, doubles;

#define FIND(name)                                                                                           \
    (blas_find("s" #name "_", (void **)&singles.name) && blas_find("d" #name "_", (void **)&doubles.name))

const char *lapack_load(void) {
    static os_mutex mutex = OS_MUTEX;
    static bool is_loaded;
    if (!blas_is_usable())
        return blas_failure();
    os_lock(&mutex);
    bool found = is_loaded || (FIND(getrf) && FIND(getrs) && FIND(trsm) && FIND(potrf) && FIND(geqrf) &&
                               FIND(orgqr) && FIND(syevd) && FIND(gesdd));
    is_loaded = found;
    os_unlock(&mutex);
    return found ? NULL : "this OpenBLAS was built without it";
}

static const lapack *lapack_for(const problem *job) {
    return job->dtype == MOTH_FLOAT32 ? &singles : &doubles;
}

static size_t bytes_of(const problem *job, int64_t count) {
    return (size_t)count * (job->dtype == MOTH_FLOAT32 ? sizeof(float) : sizeof(double));
}

/* ---- Scratch memory ---- */

/* LAPACK's documented least, and room for its blocks. Its own answer is a float, which may round down. */
static double work_count(const problem *job) {
    enum { BLOCK = 32, TRIANGLE = 65 * 64 };
    double k = shorter_side(job), blocks = fmin(k, BLOCK) * ((double)job->rows + job->columns) + TRIANGLE;
    if (job->kind == QR)
        return fmin(k, BLOCK) * fmax(job->columns, job->width);
    if (job->kind == EIGH || job->kind == SVD)
        return blocks + 10 * k + (job->width ? (job->kind == EIGH ? 2 : 4) * k * k : 0);
    return 0;
}

enum { ALIGNMENT = 64, INTEGERS_A_ROW = 8 };

double lapack_scratch(const problem *job) {
    double count = work_count(job), k = shorter_side(job);
    if (job->kind == TRIANGULAR || job->kind == CHOLESKY)
        return 0;
    return count > INT_MAX ? -1
                           : (count + (double)job->rows * job->columns) * (double)bytes_of(job, 1) +
                                 k * (sizeof(double) + INTEGERS_A_ROW * sizeof(int)) + 4 * ALIGNMENT;
}

typedef struct workspace {
    const void **factored; /* the matrix whose LU is in `copy` */
    double *diagonal;
    int *integers, count;
    char *copy, *work;
} workspace;

static char *after(void *start, size_t bytes) {
    return (char *)start + (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static workspace workspace_of(const problem *job) {
    size_t k = (size_t)shorter_side(job);
    workspace own = {job->scratch, (double *)after(job->scratch, sizeof(void *))};
    own.integers = (int *)after(own.diagonal, k * sizeof(double));
    own.copy = after(own.integers, k * INTEGERS_A_ROW * sizeof(int));
    own.work = after(own.copy, bytes_of(job, (int64_t)job->rows * job->columns));
    own.count = (int)work_count(job);
    return own;
}

static void *copy_input(const problem *job, void *to) {
    return memcpy(to, job->a, bytes_of(job, (int64_t)job->rows * job->columns));
}

/* ---- The routines ---- */

/* Divides the transposed right sides by a triangle of `a`, from the right. */
static void divide(const problem *job, const void *a, letter half, bool unit) {
    const void *one = job->dtype == MOTH_FLOAT32 ? (const void *)&(float){1} : &(double){1};
    lapack_for(job)->trsm("R", half, "N", unit ? "U" : "N", &job->width, &job->rows, one, a, &job->rows,
                          job->out[0], &job->width, 1, 1, 1, 1);
}

static void swap_bytes(char *restrict a, char *restrict b, size_t count) {
    for (size_t i = 0; i < count; i++) {
        char first = a[i];
        a[i] = b[i];
        b[i] = first;
    }
}

static void substitute(const problem *job, const workspace *own) {
    int n = job->rows, info;
    if (job->width == 1) {
        lapack_for(job)->getrs("T", &n, &job->width, own->copy, &n, own->integers, job->out[0], &n, &info, 1);
        return;
    }
    divide(job, own->copy, "U", false);
    divide(job, own->copy, "L", true);
    size_t row = bytes_of(job, job->width);
    for (int i = n - 1; i >= 0; i--) {
        if (own->integers[i] - 1 != i)
            swap_bytes((char *)job->out[0] + i * row, (char *)job->out[0] + (own->integers[i] - 1) * row,
                       row);
    }
}

static int by_lu(const problem *job) {
    workspace own = workspace_of(job);
    int n = job->rows, info;
    if (*own.factored != job->a) /* a matrix that is broadcast is factorised once */
        lapack_for(job)->getrf(&n, &n, copy_input(job, own.copy), &n, own.integers, &info);
    *own.factored = job->a;
    double sign = 1;
    for (int64_t i = 0; i < n; i++) {
        own.diagonal[i] = number_at(job, own.copy, i * n + i);
        sign = own.integers[i] - 1 == i ? sign : -sign;
        if (own.diagonal[i] == 0 && job->kind == SOLVE)
            return 0;
    }
    if (job->kind == DETERMINANT) {
        store_determinant(job, n, own.diagonal, sign);
        return 1;
    }
    if (job->kind == ADJUGATE) {
        start_adjugate(job, n, own.diagonal, sign);
        for (int64_t i = 0; i < n; i++)
            set_number(job, own.copy, i * n + i, own.diagonal[i]);
    }
    substitute(job, &own);
    return 1;
}

static int triangular(const problem *job) {
    divide(job, job->a, job->upper ? "L" : "U", job->unit);
    return 1;
}

static int cholesky(const problem *job) {
    int n = job->rows, info;
    char *out = copy_input(job, job->out[0]);
    lapack_for(job)->potrf(job->upper ? "L" : "U", &n, out, &n, &info, 1);
    for (int64_t i = 0; i < n; i++) {
        if (!(number_at(job, out, i * n + i) > 0)) /* OpenBLAS lets NaN pass */
            return 0;
        memset(out + bytes_of(job, job->upper ? i * n : i * n + i + 1), 0,
               bytes_of(job, job->upper ? i : n - 1 - i));
    }
    return info == 0;
}

static int qr(const problem *job) {
    workspace own = workspace_of(job);
    int m = job->rows, n = job->columns, k = shorter_side(job), info;
    lapack_for(job)->geqrf(&m, &n, copy_input(job, own.copy), &m, own.diagonal, own.work, &own.count, &info);
    memset(job->out[1], 0, bytes_of(job, (int64_t)job->height * n));
    for (int64_t j = 0; j < n; j++)
        memcpy((char *)job->out[1] + bytes_of(job, j * job->height), own.copy + bytes_of(job, j * m),
               bytes_of(job, j < k ? j + 1 : k));
    if (job->width) {
        memcpy(job->out[0], own.copy, bytes_of(job, (int64_t)m * k));
        lapack_for(job)->orgqr(&m, &job->width, &k, job->out[0], &m, own.diagonal, own.work, &own.count,
                               &info);
    }
    return 1;
}

static int eigh(const problem *job) {
    workspace own = workspace_of(job);
    int n = job->rows, info;
    lapack_for(job)->syevd(job->width ? "V" : "N", job->upper ? "U" : "L", &n,
                           copy_input(job, job->width ? job->out[1] : own.copy), &n, job->out[0], own.work,
                           &own.count, own.integers, &(int){INTEGERS_A_ROW * n}, &info, 1, 1);
    return info == 0;
}

static int svd(const problem *job) {
    workspace own = workspace_of(job);
    int m = job->rows, n = job->columns, info;
    letter wanted = !job->width ? "N" : job->width == job->height ? "S" : "A";
    lapack_for(job)->gesdd(wanted, &m, &n, copy_input(job, own.copy), &m, job->out[1], job->out[0], &m,
                           job->out[2], job->height ? &job->height : &n, own.work, &own.count, own.integers,
                           &info, 1);
    return info == 0;
}

const routine lapack_routines[] = {[SOLVE] = by_lu,
                                   [ADJUGATE] = by_lu,
                                   [TRIANGULAR] = triangular,
                                   [CHOLESKY] = cholesky,
                                   [DETERMINANT] = by_lu,
                                   [QR] = qr,
                                   [EIGH] = eigh,
                                   [SVD] = svd};

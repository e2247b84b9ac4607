/* The kernels of moth.linalg. They lay a batch out for the routines of problem.h, and share it among the
 * threads. One matrix runs on one thread. */
#include "cpu/blas.h"
#include "cpu/dense.h"
#include "cpu/linalg/problem.h"

#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <string.h>

typedef struct batch {
    problem each;
    routine run;
    bool uses_lapack;
    bool by_columns; /* the routine gets the transposes of all matrices */
    strided inputs;  /* the first byte of each one's matrix */
    dense out[3];
    int64_t count, grain;
    _Atomic int64_t first_failure;
} batch;

/* ---- Running a batch ---- */

/* LAPACK's iterations need not end on other numbers. */
static bool is_finite(const problem *job) {
    bool finite = true;
    for (int64_t j = 0; j < job->columns; j++) {
        int64_t first = job->kind == EIGH && !job->upper ? j : 0;
        int64_t end = job->kind == EIGH && job->upper ? j + 1 : job->rows;
        for (int64_t i = first; i < end; i++)
            finite &= isfinite(number_at(job, job->a, j * job->rows + i)) != 0;
    }
    return finite;
}

/* The orthogonal factors of a matrix without elements. */
static int identities(const problem *job) {
    for (int64_t i = 0; i < (int64_t)job->rows * job->width; i++)
        set_number(job, job->out[0], i, i % (job->rows + 1) == 0);
    for (int64_t i = 0; i < (int64_t)job->height * job->columns; i++)
        set_number(job, job->out[2], i, i % (job->height + 1) == 0);
    return 1;
}

static void run_some(const void *data, int64_t task, void *scratch) {
    batch *all = (batch *)data;
    problem jobs[SMALL_LANES] = {all->each, all->each};
    jobs->scratch = scratch;
    int64_t item = task * all->grain, end = smaller(item + all->grain, all->count);
    int64_t index[MOTH_MAX_DIMS], steps[3];
    for (int i = 0; i < 3; i++)
        steps[i] = all->out[i].count / all->count * all->out[i].size;
    int host_threads = HAS_BLAS && all->uses_lapack ? blas_enter() : 0;
    int lanes = !all->uses_lapack && jobs->kind <= DETERMINANT ? SMALL_LANES : 1;
    for (int solved = lanes; item < end && solved == lanes; item += solved) {
        for (int lane = 0; lane < lanes; lane++) {
            int64_t own = smaller(item + lane, end - 1);
            jobs[lane].a = strided_locate(&all->inputs, own, index);
            for (int i = 0; i < 3; i++)
                jobs[lane].out[i] = steps[i] ? all->out[i].data + own * steps[i] : NULL;
        }
        solved = jobs->kind >= EIGH && !is_finite(jobs) ? 0 : all->run(jobs);
    }
    if (HAS_BLAS && all->uses_lapack)
        blas_leave(host_threads);
    int64_t known = all->first_failure;
    while (item < end && item < known && !atomic_compare_exchange_weak(&all->first_failure, &known, item)) {
    }
}

static moth_status choose_routine(const moth_call *call, batch *all, double *scratch) {
    const problem *job = &all->each;
    bool is_small = job->rows <= SMALL_SIDE && job->columns <= SMALL_SIDE;
    all->run = is_small ? small_routines[job->kind] : identities;
    all->uses_lapack = !is_small && shorter_side(job) > 0;
    if (!all->uses_lapack)
        return MOTH_OK;
    const char *failure = HAS_BLAS ? lapack_load() : "it " LEFT_OUT "; build with BLAS=yes";
    if (!HAS_BLAS || failure)
        return moth_fail(call, "a matrix larger than 4x4 needs the LAPACK of OpenBLAS: %s", failure);
    all->run = lapack_routines[job->kind];
    *scratch = lapack_scratch(job);
    return *scratch < 0 ? moth_fail(call, "the matrix is too large for LAPACK's 32-bit sizes") : MOTH_OK;
}

static moth_status report(const moth_call *call, const batch *all) {
    const char *cause = all->each.kind == SOLVE      ? "is singular; lstsq and pinv take such matrices"
                        : all->each.kind == CHOLESKY ? "is not positive definite"
                                                     : "has NaN or infinity, or its iteration diverged";
    if (all->count == 1)
        return moth_fail(call, "the matrix %s", cause);
    return moth_fail(call, "matrix %" PRId64 " of the batch %s", all->first_failure + 1, cause);
}

static strided laid_out(const batch *all, const moth_tensor *x, bool is_matrix) {
    return all->by_columns && is_matrix && x->ndim > 1 ? strided_moved(x, x->ndim - 1, x->ndim - 2)
                                                       : strided_of(x);
}

/* Reads the first argument, whose matrices are broadcast to a batch of this shape. */
static moth_status read_inputs(moth_call *call, batch *all, int ndim, const int64_t *shape) {
    const moth_tensor *a = call->args[0].tensor;
    dense input;
    MOTH_TRY(dense_read(call, laid_out(all, a, true), a->dtype, &input));
    int64_t steps[MOTH_MAX_DIMS] = {0}, step = input.size * all->each.rows * all->each.columns;
    for (int d = ndim - 1, own = a->ndim - 3; own >= 0; d--, step *= a->shape[own--])
        steps[d] = a->shape[own] > 1 ? step : 0;
    all->inputs = strided_make(input.data, MOTH_UINT8, ndim, shape, steps);
    all->first_failure = all->count = 1;
    for (int d = 0; d < ndim; d++)
        all->first_failure = all->count *= shape[d];
    return MOTH_OK;
}

/* Gives the routine memory for the results, which start as the right sides if there are any. */
__attribute__((noinline)) static moth_status lay_out(moth_call *call, batch *all, int results, int ndim) {
    const moth_tensor *a = call->args[0].tensor, *first = call->results[0].tensor;
    bool solves = all->each.kind == SOLVE || all->each.kind == TRIANGULAR;
    MOTH_TRY(read_inputs(call, all, ndim, solves ? first->shape : a->shape));
    for (int i = 0; i < results; i++) {
        const moth_tensor *out = call->results[i].tensor;
        MOTH_TRY(dense_start(call, laid_out(all, out, out->ndim == ndim + 2), a->dtype, &all->out[i]));
    }
    if (all->each.kind == ADJUGATE)
        memset(all->out[0].data, 0, (size_t)(first->numel * all->out[0].size));
    if (solves) {
        int order[MOTH_MAX_DIMS];
        for (int d = 0; d < first->ndim; d++)
            order[d] = all->by_columns && d >= ndim ? ndim + first->ndim - 1 - d : d;
        strided sides = strided_broadcast(&call->args[1], first->ndim, first->shape, order);
        strided target = strided_flat(all->out[0].data, a->dtype, first->numel);
        strided_copy(call, &target, &sides, first->numel);
    }
    return MOTH_OK;
}

/* `ndim` counts the dimensions of the batch. */
static moth_status run(moth_call *call, batch *all, int results, int ndim, int64_t width, int64_t height) {
    const moth_tensor *a = call->args[0].tensor;
    int64_t rows = a->shape[a->ndim - 2], columns = a->shape[a->ndim - 1], elements = 0;
    for (int i = 0; i < results; i++)
        elements += call->results[i].tensor->numel;
    if (elements == 0)
        return MOTH_OK;
    if ((rows | columns | width) > INT_MAX)
        return moth_fail(call, "the matrix is too large for LAPACK's 32-bit sizes");
    problem *job = &all->each;
    job->dtype = a->dtype;
    job->rows = (int)rows;
    job->columns = (int)columns;
    job->width = (int)width;
    job->height = (int)height;
    double scratch = 0;
    MOTH_TRY(choose_routine(call, all, &scratch));
    MOTH_TRY(lay_out(call, all, results, ndim));
    double cost = (double)(rows * columns) * (double)(shorter_side(job) + width);
    all->grain = grain_for((int64_t)fmin(cost, GRAIN));
    MOTH_TRY(cpu_for_tasks(call, divide_up(all->count, all->grain),
                           threads_for(call, cost * (double)all->count), scratch, run_some, all));
    if (all->first_failure < all->count)
        return report(call, all);
    for (int i = 0; i < results; i++) {
        if (all->out[i].count)
            dense_finish(call, &all->out[i]);
    }
    return MOTH_OK;
}

/* ---- The ops ---- */

/* A size of a result, from the end; 0 if it is a factor that is not wanted. */
static int64_t size_of(const moth_call *call, int result, int back) {
    const moth_tensor *out = call->results[result].tensor;
    return out->ndim < 2 ? 0 : out->shape[out->ndim - back];
}

static moth_status run_each(moth_call *call, batch *all, int results, int64_t width, int64_t height) {
    return run(call, all, results, call->args[0].tensor->ndim - 2, width, height);
}

/* X A = B is the transpose of a problem with A on the left. */
static moth_status solve(moth_call *call) {
    bool left = call->args[2].boolean;
    batch all = {{SOLVE}, .by_columns = !left};
    if (call->results[0].tensor->ndim < call->args[0].tensor->ndim) /* the right sides are vectors */
        return run_each(call, &all, 1, 1, 0);
    return run(call, &all, 1, call->results[0].tensor->ndim - 2, size_of(call, 0, left ? 1 : 2), 0);
}

static moth_status solve_triangular(moth_call *call) {
    bool left = call->args[3].boolean;
    batch all = {{TRIANGULAR, .upper = call->args[2].boolean == left, .unit = call->args[4].boolean},
                 .by_columns = !left};
    return run(call, &all, 1, call->results[0].tensor->ndim - 2, size_of(call, 0, left ? 1 : 2), 0);
}

static moth_status adjugate(moth_call *call) {
    return run_each(call, &(batch){{ADJUGATE}}, 1, size_of(call, 0, 1), 0);
}

static moth_status cholesky(moth_call *call) {
    return run_each(call, &(batch){{CHOLESKY, .upper = call->args[1].boolean}}, 1, 0, 0);
}

static moth_status det(moth_call *call) {
    return run_each(call, &(batch){{DETERMINANT}}, 1, 0, 0);
}

static moth_status slogdet(moth_call *call) {
    return run_each(call, &(batch){{DETERMINANT}}, 2, 0, 0);
}

static moth_status qr(moth_call *call) {
    return run_each(call, &(batch){{QR}, .by_columns = true}, 2, size_of(call, 0, 1), size_of(call, 1, 2));
}

static moth_status eigh(moth_call *call) {
    batch all = {{EIGH, .upper = strcmp(call->args[1].string, "U") == 0}, .by_columns = true};
    return run_each(call, &all, 2, size_of(call, 1, 1), 0);
}

static moth_status svd(moth_call *call) {
    return run_each(call, &(batch){{SVD}, .by_columns = true}, 3, size_of(call, 0, 1), size_of(call, 2, 2));
}

const moth_kernel_options cpu_linalg_kernels[] = {
    KERNEL("linalg_solve", solve, NULL),
    KERNEL("linalg_solve_triangular", solve_triangular, NULL),
    KERNEL("linalg_adjugate", adjugate, NULL),
    KERNEL("linalg_cholesky", cholesky, NULL),
    KERNEL("linalg_det", det, NULL),
    KERNEL("linalg_slogdet", slogdet, NULL),
    KERNEL("linalg_qr", qr, NULL),
    KERNEL("linalg_eigh", eigh, NULL),
    KERNEL("linalg_svd", svd, NULL),
    {0},
};

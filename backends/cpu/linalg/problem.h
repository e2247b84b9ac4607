/* What a linear-algebra kernel asks for one matrix of a batch, and the two sets of routines that do it. */
#ifndef MOTH_PROBLEM_H
#define MOTH_PROBLEM_H

#include "moth.h"

#include <math.h>

/* All matrices are dense. Those of QR, EIGH and SVD are stored by columns, and the others by rows. */
typedef enum problem_kind {
    SOLVE,       /* out[0] has `width` right sides, and gets the solutions. Fails if a is singular */
    ADJUGATE,    /* out[0] has zeros, and gets det(a) inv(a), which a singular matrix has too */
    DETERMINANT, /* or its sign and its logarithm, if there is an out[1] */
    TRIANGULAR,  /* as SOLVE, for one triangle of a, and never fails */
    CHOLESKY,    /* fails unless a is positive definite */
    QR,          /* Q has `width` columns, and R `height` rows */
    EIGH,        /* the values, and `width` vectors. a is finite */
    SVD,         /* U has `width` columns, and Vh `height` rows. a is finite */
    PROBLEM_KINDS
} problem_kind;

typedef struct problem {
    problem_kind kind;
    moth_dtype dtype;  /* float32 or float64 */
    int rows, columns; /* of a */
    int width, height; /* 0 for a factor that is not wanted */
    bool upper, unit;  /* the triangle to read; whether its diagonal counts as ones */
    const void *a;
    void *out[3];
    void *scratch; /* starts as zeros, and lasts from one matrix of a batch to the next */
} problem;

/* Gives how many problems it solved before one failed. It takes one, unless it says otherwise. */
typedef int (*routine)(const problem *job);

/* Moth's own loops, for up to SMALL_SIDE rows and columns. Those up to DETERMINANT take SMALL_LANES problems,
 * which may be the same. */
enum { SMALL_SIDE = 4, SMALL_LANES = 2 };
extern const routine small_routines[PROBLEM_KINDS];

/* These take no empty matrix. They run between blas_enter and blas_leave, once lapack_load has given NULL
 * rather than the reason why it cannot. */
extern const routine lapack_routines[PROBLEM_KINDS];
const char *lapack_load(void);
/* The bytes of scratch memory that they need, or -1 if LAPACK's integers cannot count that far. */
double lapack_scratch(const problem *job);

static inline double number_at(const problem *job, const void *data, int64_t index) {
    return job->dtype == MOTH_FLOAT32 ? ((const float *)data)[index] : ((const double *)data)[index];
}

static inline void set_number(const problem *job, void *data, int64_t index, double value) {
    if (job->dtype == MOTH_FLOAT32)
        ((float *)data)[index] = (float)value;
    else
        ((double *)data)[index] = value;
}

static inline int shorter_side(const problem *job) {
    return job->rows < job->columns ? job->rows : job->columns;
}

/* Writes the results of DETERMINANT, given the diagonal of LU and the sign of its permutation. */
static inline void store_determinant(const problem *job, int n, const double *pivots, double sign) {
    double logarithm = 0;
    for (int i = 0; i < n; i++) {
        sign *= job->out[1] ? (pivots[i] > 0) - (pivots[i] < 0) : pivots[i];
        logarithm += job->out[1] ? log(fabs(pivots[i])) : 0;
    }
    set_number(job, job->out[0], 0, sign + 0); /* never -0 */
    if (job->out[1])
        set_number(job, job->out[1], 0, logarithm);
}

/* Turns ADJUGATE into SOLVE, with the determinant on the diagonal of the right side. The adjugate is
 * continuous, so a pivot of 0 is replaced by one that is negligible beside the others. */
static inline void start_adjugate(const problem *job, int n, double *pivots, double sign) {
    double least = 1;
    for (int i = 0; i < n; i++)
        least = pivots[i] != 0 && fabs(pivots[i]) < least ? fabs(pivots[i]) : least;
    for (int i = 0; i < n; i++) {
        if (pivots[i] == 0)
            pivots[i] = least * (job->dtype == MOTH_FLOAT32 ? 0x1p-30 : 0x1p-60);
        sign *= pivots[i];
    }
    for (int64_t i = 0; i < n; i++)
        set_number(job, job->out[0], i * n + i, sign);
}

#endif

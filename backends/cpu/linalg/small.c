/* Linear algebra on matrices of up to 4x4, where a call of LAPACK would cost more than the arithmetic. It
 * computes in float64. */
#include "problem.h"

#include "cpu/math/arithmetic.h"

/* A line is a row or a column, as the problem's matrices are stored. */
typedef double lines[SMALL_SIDE][SMALL_SIDE];

static void load(const problem *job, int count, int length, lines a) {
    for (int i = 0; i < count; i++) {
        for (int j = 0; j < length; j++)
            a[i][j] = number_at(job, job->a, i * length + j);
    }
}

static void store(const problem *job, void *out, int count, int length, lines a) {
    for (int i = 0; i < count; i++) {
        for (int j = 0; j < length; j++)
            set_number(job, out, i * length + j, a[i][j]);
    }
}

static void swap(double *a, double *b) {
    double first = *a;
    *a = *b;
    *b = first;
}

static void transpose(lines a) {
    for (int i = 0; i < SMALL_SIDE; i++) {
        for (int j = 0; j < i; j++)
            swap(&a[i][j], &a[j][i]);
    }
}

/* ---- Elimination ---- */

/* Elimination is one long chain of divisions, so two matrices go through it side by side. */
typedef double pair __attribute__((vector_size(SMALL_LANES * sizeof(double))));
typedef int64_t pair_bits __attribute__((vector_size(sizeof(pair))));

/* Which row has the largest pivot cannot be predicted, so rows are swapped without a branch. */
ALWAYS_INLINE void swap_where(pair_bits mask, pair *a, pair *b) {
    pair_bits change = ((pair_bits)*a ^ (pair_bits)*b) & mask;
    *a = (pair)((pair_bits)*a ^ change);
    *b = (pair)((pair_bits)*b ^ change);
}

ALWAYS_INLINE pair magnitude(pair x) {
    return (pair)((pair_bits)x & INT64_MAX);
}

/* LU with partial pivoting. `swaps[r][i]` tells whether row r changed places with row i. Gives the sign of
 * that permutation. */
ALWAYS_INLINE pair eliminate(int n, pair lu[][SMALL_SIDE], pair_bits swaps[][SMALL_SIDE]) {
    pair_bits sign = (pair_bits)(pair){1, 1};
    UNROLLED for (int i = 0; i < n - 1; i++) {
        UNROLLED for (int r = i + 1; r < n; r++) {
            swaps[r][i] = magnitude(lu[r][i]) > magnitude(lu[i][i]);
            sign ^= swaps[r][i] & INT64_MIN;
            UNROLLED for (int j = i; j < n; j++) swap_where(swaps[r][i], &lu[r][j], &lu[i][j]);
        }
        UNROLLED for (int r = i + 1; r < n; r++) {
            lu[r][i] = (pair)((pair_bits)(lu[r][i] / lu[i][i]) & (lu[i][i] != 0));
            UNROLLED for (int j = i + 1; j < n; j++) lu[r][j] -= lu[r][i] * lu[i][j];
        }
    }
    return (pair)sign;
}

ALWAYS_INLINE void substitute(const problem *job, int n, pair lu[][SMALL_SIDE], pair_bits swaps[][SMALL_SIDE],
                              int64_t column) {
    void *first = job[0].out[0], *second = job[1].out[0];
    pair x[SMALL_SIDE];
    int64_t width = job->width;
    UNROLLED for (int i = 0; i < n; i++) {
        x[i] = (pair){number_at(job, first, i * width + column), number_at(job, second, i * width + column)};
    }
    UNROLLED for (int i = 0; i < n - 1; i++) {
        UNROLLED for (int r = i + 1; r < n; r++) swap_where(swaps[r][i], &x[r], &x[i]);
        UNROLLED for (int r = i + 1; r < n; r++) x[r] -= lu[r][i] * x[i];
    }
    UNROLLED for (int i = n - 1; i >= 0; i--) {
        UNROLLED for (int j = n - 1; j > i; j--) x[i] -= lu[i][j] * x[j];
        /* A reciprocal need not wait for x, and float32 does not show its rounding. */
        x[i] = job->dtype == MOTH_FLOAT32 ? x[i] * (1 / lu[i][i]) : x[i] / lu[i][i];
        set_number(job, first, i * width + column, x[i][0]);
        set_number(job, second, i * width + column, x[i][1]);
    }
}

ALWAYS_INLINE int by_lu_of_size(const problem *job, int n) {
    pair lu[SMALL_SIDE][SMALL_SIDE];
    pair_bits swaps[SMALL_SIDE][SMALL_SIDE], is_singular = {0};
    UNROLLED for (int i = 0; i < n; i++) {
        UNROLLED for (int j = 0; j < n; j++) {
            lu[i][j] = (pair){number_at(job, job[0].a, i * n + j), number_at(job, job[1].a, i * n + j)};
        }
    }
    pair sign = eliminate(n, lu, swaps);
    UNROLLED for (int i = 0; i < n; i++) is_singular |= lu[i][i] == 0;
    if (job->kind == SOLVE && (is_singular[0] | is_singular[1]))
        return !is_singular[0];
    UNROLLED for (int lane = 0; lane < SMALL_LANES; lane++) {
        double pivots[SMALL_SIDE] = {0};
        UNROLLED for (int i = 0; i < n; i++) pivots[i] = lu[i][i][lane];
        if (job->kind == DETERMINANT)
            store_determinant(&job[lane], n, pivots, sign[lane]);
        if (job->kind == ADJUGATE) {
            start_adjugate(&job[lane], n, pivots, sign[lane]);
            UNROLLED for (int i = 0; i < n; i++) lu[i][i][lane] = pivots[i];
        }
    }
    for (int64_t column = 0; column < job->width; column++)
        substitute(job, n, lu, swaps, column);
    return SMALL_LANES;
}

static int by_lu(const problem *job) {
    switch (job->rows) {
    case 0:
        return by_lu_of_size(job, 0);
    case 1:
        return by_lu_of_size(job, 1);
    case 2:
        return by_lu_of_size(job, 2);
    case 3:
        return by_lu_of_size(job, 3);
    default:
        return by_lu_of_size(job, SMALL_SIDE);
    }
}

static int triangular(const problem *job) {
    int n = job->rows, first = job->upper ? n - 1 : 0, step = job->upper ? -1 : 1;
    double x[SMALL_SIDE];
    for (int64_t column = 0, width = job->width; column < width; column++) {
        for (int i = first; i >= 0 && i < n; i += step) {
            double rest = number_at(job, job->out[0], i * width + column);
            for (int j = first; j != i; j += step)
                rest -= number_at(job, job->a, i * n + j) * x[j];
            x[i] = job->unit ? rest : rest / number_at(job, job->a, i * n + i);
            set_number(job, job->out[0], i * width + column, x[i]);
        }
    }
    return 1;
}

static int cholesky(const problem *job) {
    int n = job->rows, down = job->upper ? 1 : n, across = job->upper ? n : 1;
    lines factor;
    for (int i = 0; i < n; i++) {
        for (int j = 0; j <= i; j++) {
            double rest = number_at(job, job->a, i * down + j * across);
            for (int k = 0; k < j; k++)
                rest -= factor[i][k] * factor[j][k];
            if (i == j && !(rest > 0))
                return 0;
            factor[i][j] = i == j ? sqrt(rest) : rest / factor[j][j];
            set_number(job, job->out[0], j * down + i * across, 0);
            set_number(job, job->out[0], i * down + j * across, factor[i][j]);
        }
    }
    return 1;
}

/* ---- Reflections and rotations, on columns that are padded with zeros ---- */

#define IDENTITY                                                                                             \
    {                                                                                                        \
        {1}, {0, 1}, {0, 0, 1}, {                                                                            \
            0, 0, 0, 1                                                                                       \
        }                                                                                                    \
    }

/* A product of two elements below this is lost beside those of a matrix that went through `moderate`. */
static const double NEGLIGIBLE = 1e-140;

static void scale(lines a, int exponent) {
    for (int i = 0; exponent && i < SMALL_SIDE; i++) {
        for (int j = 0; j < SMALL_SIDE; j++)
            a[i][j] = ldexp(a[i][j], exponent);
    }
}

/* Scales a matrix whose fourth powers could overflow or vanish. Gives the exponent that undoes it. */
static int moderate(lines a) {
    double largest = 0;
    int exponent = 0;
    for (int i = 0; i < SMALL_SIDE; i++) {
        for (int j = 0; j < SMALL_SIDE; j++)
            largest = fabs(a[i][j]) > largest ? fabs(a[i][j]) : largest;
    }
    if (largest < 1e-20 || (largest > 1e20 && isfinite(largest)))
        frexp(largest, &exponent);
    scale(a, -exponent);
    return exponent;
}

static double dot(const double *a, const double *b) {
    return (a[0] * b[0] + a[2] * b[2]) + (a[1] * b[1] + a[3] * b[3]);
}

static void reflect(double *x, const double *normal, double weight) {
    double along = dot(x, normal) * weight;
    for (int i = 0; i < SMALL_SIDE; i++)
        x[i] -= along * normal[i];
}

/* Householder's QR, with LAPACK's signs. `a` becomes R, and `q`, which is the identity, becomes Q. */
static void triangulate(int rows, int columns, lines a, lines q) {
    for (int k = 0; k < columns && k < rows - 1; k++) {
        double normal[SMALL_SIDE] = {0}, top = a[k][k];
        for (int i = k + 1; i < rows; i++)
            swap(&normal[i], &a[k][i]);
        double below = dot(normal, normal);
        if (below < NEGLIGIBLE * NEGLIGIBLE)
            continue;
        a[k][k] = -copysign(sqrt(top * top + below), top);
        normal[k] = top - a[k][k];
        double weight = -1 / (a[k][k] * normal[k]);
        for (int j = k + 1; j < columns; j++)
            reflect(a[j], normal, weight);
        for (int j = 0; j < rows; j++)
            reflect(q[j], normal, weight);
    }
    transpose(q);
}

static int qr(const problem *job) {
    lines a = {{0}}, q = IDENTITY;
    load(job, job->columns, job->rows, a);
    int exponent = moderate(a);
    triangulate(job->rows, job->columns, a, q);
    scale(a, exponent);
    store(job, job->out[0], job->width, job->rows, q);
    store(job, job->out[1], job->columns, job->height, a);
    return 1;
}

/* Jacobi's method converges quadratically, in about five. */
enum { MOST_SWEEPS = 40 };

typedef struct rotation {
    double cosine, sine, tangent;
} rotation;

/* Finds the rotation that makes a symmetric 2x2 matrix diagonal. Gives false if it is so already. */
static bool find_rotation(const problem *job, double first, double second, double between, rotation *by) {
    double tolerance = job->dtype == MOTH_FLOAT32 ? 0x1p-28 : 0x1p-51, half = (second - first) / 2;
    if (between * between <= tolerance * tolerance * fabs(first * second) || fabs(between) < NEGLIGIBLE)
        return false;
    by->tangent = between / (half + copysign(sqrt(half * half + between * between), half));
    by->cosine = 1 / sqrt(1 + by->tangent * by->tangent);
    by->sine = by->tangent * by->cosine;
    return true;
}

static void rotate(double *restrict x, double *restrict y, rotation by) {
    for (int i = 0; i < SMALL_SIDE; i++) {
        double first = x[i];
        x[i] = by.cosine * first - by.sine * y[i];
        y[i] = by.sine * first + by.cosine * y[i];
    }
}

/* Sorts `keys` upwards, and the columns of two matrices with them. */
static void sort_columns(int count, double *keys, lines a, lines b) {
    for (int i = 1; i < count; i++) {
        for (int j = i; j > 0 && keys[j] < keys[j - 1]; j--) {
            swap(&keys[j], &keys[j - 1]);
            for (int k = 0; k < SMALL_SIDE; k++) {
                swap(&a[j][k], &a[j - 1][k]);
                swap(&b[j][k], &b[j - 1][k]);
            }
        }
    }
}

static int eigh(const problem *job) {
    int n = job->rows;
    lines a = {{0}}, vectors = IDENTITY, values = {{0}};
    for (int j = 0; j < n; j++) {
        for (int i = j; i < n; i++)
            a[i][j] = a[j][i] = number_at(job, job->a, job->upper ? i * n + j : j * n + i);
    }
    int exponent = moderate(a);
    rotation by;
    for (int sweep = 0, turns = 1; turns && sweep < MOST_SWEEPS; sweep++) {
        turns = 0;
        for (int p = 0; p < n; p++) {
            for (int q = p + 1; q < n; q++) {
                double first = a[p][p], second = a[q][q], between = a[p][q];
                if (!find_rotation(job, first, second, between, &by))
                    continue;
                rotate(a[p], a[q], by);
                rotate(vectors[p], vectors[q], by);
                a[p][p] = first - by.tangent * between;
                a[q][q] = second + by.tangent * between;
                a[p][q] = a[q][p] = 0;
                for (int i = 0; i < n; i++) {
                    a[i][p] = a[p][i];
                    a[i][q] = a[q][i];
                }
                turns++;
            }
        }
    }
    for (int i = 0; i < n; i++)
        values[0][i] = a[i][i];
    sort_columns(n, values[0], vectors, a);
    scale(values, exponent);
    store(job, job->out[0], 1, n, values);
    store(job, job->out[1], job->width, n, vectors);
    return 1;
}

/* Rotates the columns of a tall matrix until they are orthogonal. QR then gives their directions, and further
 * ones where the rank is short. */
static int svd(const problem *job) {
    bool is_wide = job->rows < job->columns;
    int n = shorter_side(job);
    lines a = {{0}}, left = IDENTITY, right = IDENTITY, values = {{0}};
    load(job, job->columns, job->rows, a);
    if (is_wide)
        transpose(a);
    int exponent = moderate(a);
    rotation by;
    for (int sweep = 0, turns = 1; turns && sweep < MOST_SWEEPS; sweep++) {
        turns = 0;
        for (int p = 0; p < n; p++) {
            for (int q = p + 1; q < n; q++) {
                if (!find_rotation(job, dot(a[p], a[p]), dot(a[q], a[q]), dot(a[p], a[q]), &by))
                    continue;
                rotate(a[p], a[q], by);
                rotate(right[p], right[q], by);
                turns++;
            }
        }
    }
    for (int i = 0; i < n; i++)
        values[0][i] = -sqrt(dot(a[i], a[i]));
    sort_columns(n, values[0], a, right);
    if (job->width)
        triangulate(is_wide ? job->columns : job->rows, n, a, left);
    for (int i = 0; i < n; i++) {
        values[0][i] = -values[0][i];
        for (int j = 0; j < SMALL_SIDE; j++)
            left[i][j] *= copysign(1, a[i][i]);
    }
    scale(values, exponent);
    transpose(is_wide ? left : right);
    store(job, job->out[0], job->width, job->rows, is_wide ? right : left);
    store(job, job->out[1], 1, n, values);
    store(job, job->out[2], job->columns, job->height, is_wide ? left : right);
    return 1;
}

const routine small_routines[] = {[SOLVE] = by_lu,
                                  [ADJUGATE] = by_lu,
                                  [TRIANGULAR] = triangular,
                                  [CHOLESKY] = cholesky,
                                  [DETERMINANT] = by_lu,
                                  [QR] = qr,
                                  [EIGH] = eigh,
                                  [SVD] = svd};

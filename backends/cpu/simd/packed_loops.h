/* Products of float32 by a right side that has been packed into **panels**, each k rows of two vectors. */
#ifndef MOTH_PACKED_LOOPS_H
#define MOTH_PACKED_LOOPS_H

#include "cpu/blas.h"
#include "levels.h"

/* c = start + a b, for one panel. The terms are summed in runs of `depth`, each added to the result in turn.
 */
typedef struct panel_product {
    float *c;
    const float *a, *b;
    const float *start; /* rows like those of c, or NULL for zeros */
    int64_t c_stride, a_stride, start_stride;
    int64_t m, k, depth;
    const char *ahead; /* memory that is fetched meanwhile */
    int64_t ahead_bytes;
    int64_t width;        /* of c: two vectors or, without `terms`, one */
    const float *bounds;  /* NULL, or the least and the greatest result */
    const int64_t *terms; /* NULL, or a has contiguous columns at these offsets, and m counts whole tiles */
} panel_product;

/* `from` has `rows` by `columns` elements. */
typedef void (*matrix_copy)(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                            int64_t rows, int64_t columns);

typedef struct packed_loops {
    int64_t columns; /* of a panel */
    /* c = a b, or c += a b. c and a have contiguous rows, and b is contiguous, as panels x k x columns. */
    void (*multiply)(matrix c, matrix a, const float *b, int64_t m, int64_t panels, int64_t k,
                     bool accumulate);
} packed_loops;

/* What layers need besides. A **tile** is a matrix without gaps, of a `width` of one vector or two. */
typedef struct panel_loops {
    int64_t rows, columns; /* that are best multiplied at once */
    void (*multiply)(const panel_product *product);
    matrix_copy copy, transpose;
    /* out = (x - by[0]) * by[1] + by[2], for tiles. The three rows of `by` are `stride` apart. */
    void (*rescale)(float *out, const float *x, int64_t rows, int64_t width, const float *by, int64_t stride);
} panel_loops;

DECLARE_LEVELS(const packed_loops, packed);
DECLARE_LEVELS(const panel_loops, panel_loops);

#endif

/* The inner loops of convolution, for int64, float32 and float64. */
#ifndef MOTH_TILE_LOOPS_H
#define MOTH_TILE_LOOPS_H

#include "common/window.h"
#include "levels.h"

/* `multiply` reads up to this many elements past the end of a row of `b`, and ignores them. */
enum { OVERREAD = 16 };

/* A product of a, m by k, and b. The rows of `b` lie at any offsets, in elements, so that they may overlap as
 * the windows of a convolution do. */
typedef struct tile_product {
    void *c;
    const void *a, *b;
    int64_t c_stride, a_stride;
    const int64_t *b_rows;
    int64_t m, n, k;
} tile_product;

/* Lays out a rectangle of samples of each of `channels` images, with zeros for the padding. */
typedef struct sampling {
    void *out;
    const void *images;
    int64_t channels, out_stride; /* from one channel to the next */
    int64_t height, width;        /* of an image */
    int64_t top, row_step, rows;
    int64_t left, column_step, columns;
} sampling;

typedef struct tile_loops {
    /* c = start + a b, with one element of `start` for each row; if that is NULL, c += a b. */
    void (*multiply)(const tile_product *product, const void *start);
    /* c += a b', where b is n by k. */
    void (*multiply_transposed)(const tile_product *product);
    void (*sample)(const sampling *job);
} tile_loops;

typedef struct tile_loop_set {
    const tile_loops *of[MOTH_FLOAT64 + 1];
} tile_loop_set;

DECLARE_LEVELS(const tile_loop_set, tile_loops);

#endif

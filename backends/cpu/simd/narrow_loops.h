/* The inner loops for 16-bit floats and quantised blocks. */
#ifndef MOTH_NARROW_LOOPS_H
#define MOTH_NARROW_LOOPS_H

#include "cpu/narrow.h"
#include "levels.h"

typedef struct narrow_loops {
    /* Widens the first `count` elements of some lines, into rows that are `stride` apart. */
    void (*widen)(float *out, int64_t stride, narrow_matrix in, int64_t lines, int64_t count);
    /* Rounds to a 16-bit format, to the nearest and ties to even. */
    void (*round)(uint16_t *out, narrow_format format, const float *in, int64_t count);
    /* As narrow_multiply, where a has contiguous rows, and b's lines are columns of at least BLOCK_LENGTH. */
    void (*dots)(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, int64_t k, bool accumulate);
    /* As narrow_multiply, where a has contiguous rows, b is STREAMS rows, and n is a multiple of
     * BLOCK_LENGTH. */
    void (*streams)(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, bool accumulate);
    int most_dot_rows; /* that `dots` takes */
} narrow_loops;

DECLARE_LEVELS(const narrow_loops, narrow);

#endif

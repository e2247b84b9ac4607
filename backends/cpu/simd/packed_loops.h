/* Products of float32 by a right side that is used many times, and so was packed beforehand. */
#ifndef MOTH_PACKED_LOOPS_H
#define MOTH_PACKED_LOOPS_H

#include "cpu/blas.h"
#include "levels.h"

typedef struct packed_loops {
    int64_t columns; /* of a panel */
    /* c = a b, or c += a b. c and a have contiguous rows, and b is contiguous, as panels x k x columns. */
    void (*multiply)(matrix c, matrix a, const float *b, int64_t m, int64_t panels, int64_t k,
                     bool accumulate);
} packed_loops;

DECLARE_LEVELS(const packed_loops, packed);

#endif

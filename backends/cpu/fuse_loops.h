/* The loops that only chains need. In a chain a bool stays as wide as what was tested, as packing it into a
 * byte and widening it again would take longer than the test. */
#ifndef MOTH_FUSE_LOOPS_H
#define MOTH_FUSE_LOOPS_H

#include "loops.h"

typedef struct chain_loops {
    pointwise_loop test[POINTWISE_COUNT];   /* gives 0 or 1 in the dtype of its operands */
    pointwise_loop select[POINTWISE_COUNT]; /* where(test(in[0], in[1]), in[2], in[3]) */
} chain_loops;

typedef struct chain_loop_set {
    const chain_loops *of[MOTH_FLOAT64 + 1];
} chain_loop_set;

DECLARE_LEVELS(const chain_loop_set, chain_loops);

#endif

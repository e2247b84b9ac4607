/* The loops of nests, for the ops that are so cheap that the loop itself counts. They take four operands and
 * whole vectors. A bool stays as wide as what was tested, as packing it into a byte and widening it again
 * would take longer than the test. */
#ifndef MOTH_FUSE_LOOPS_H
#define MOTH_FUSE_LOOPS_H

#include "cpu/simd/loops.h"

typedef struct typed_fuse_loops {
    pointwise_loop map[POINTWISE_COUNT];    /* NULL for a costlier op; a test gives 0 or 1 */
    pointwise_loop select[POINTWISE_COUNT]; /* where(test(in[0], in[1]), in[2], in[3]) */
    /* For floats, where(test(in[0], q), -in[2], in[2]), and the same with p * in[2]: a reflection, and a leak
     * or a bounce. They read half as much, and reading is what bounds a loop. */
    pointwise_loop negated[POINTWISE_COUNT], scaled[POINTWISE_COUNT];
    /* in[0] + p * (in[1] + q * in[2]), by whether the outer op subtracts, and whether the inner one does. */
    pointwise_loop sums[2][2];
} typed_fuse_loops;

enum { MOST_SPACING = 4 };

typedef struct fuse_loop_set {
    /* By n: copies every nth element of 4 bytes, or with 0 repeats the first. They take any count. */
    void (*spaced[MOST_SPACING + 1])(void *out, const void *in, int64_t count);
    /* By n, from 2: takes an element of 4 bytes from each of n blocks in turn. */
    void (*interleaved[MOST_SPACING + 1])(void *out, void *const *in, int64_t count);
    /* Adds up to 8 floats at a time, and those sums in float64, in the same order at every SIMD level. */
    double (*sum)(const float *x, int64_t count);
    const typed_fuse_loops *of[MOTH_FLOAT64 + 1];
} fuse_loop_set;

DECLARE_LEVELS(const fuse_loop_set, fuse_loops);

#endif

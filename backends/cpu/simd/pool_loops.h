/* The inner loops of pooling, for int64, float32 and float64. Rows of windows are short and have edges, so
 * the lanes of a vector hold the same window of several images instead. */
#ifndef MOTH_POOL_LOOPS_H
#define MOTH_POOL_LOOPS_H

#include "common/window.h"
#include "levels.h"

/* Contiguous images. Of `x`, the input of the forward op, and `grad`, a loop reads those that its
 * op has. A backward loop adds to the result. */
typedef struct pool_images {
    void *result;
    const void *x, *grad;
    int count;
} pool_images;

typedef void (*pool_loop)(pool_images images, const pooling_geometry *shape);

typedef enum pool_id { POOL_MAX, POOL_MAX_BACKWARD, POOL_AVERAGE, POOL_AVERAGE_BACKWARD, POOL_COUNT } pool_id;

typedef struct pool_loops {
    int images; /* the most that a loop takes */
    pool_loop run[POOL_COUNT];
} pool_loops;

typedef struct pool_loop_set {
    const pool_loops *of[MOTH_FLOAT64 + 1];
} pool_loop_set;

DECLARE_LEVELS(const pool_loop_set, pool_loops);

#endif

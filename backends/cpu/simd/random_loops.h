/* The inner loops of random floats. They give the same bits at every SIMD level. */
#ifndef MOTH_RANDOM_LOOPS_H
#define MOTH_RANDOM_LOOPS_H

#include "levels.h"

#include <stdint.h>

/* Each writes the numbers at `count` positions of a stream, from `first` on. */
typedef struct random_loops {
    int step; /* `count` is a multiple of it, which spares the code of a tail; 1 at the portable level */
    void (*uniform)(double *out, uint64_t seed, uint64_t first, int64_t count, int digits);
    void (*normal)(double *out, uint64_t seed, uint64_t first, int64_t count);
} random_loops;

DECLARE_LEVELS(const random_loops, random_loops);

#endif

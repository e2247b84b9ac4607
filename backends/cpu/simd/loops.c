/* The pointwise loops of one SIMD level. */
#include "loops.h"

#include "map_loops.h"

#define T int32_t
#include "typed_loops.h"

#define T int64_t
#include "typed_loops.h"

#define T float
#define IS_FLOAT
#include "typed_loops.h"

#define T double
#define IS_FLOAT
#include "typed_loops.h"

static bool add_offsets(int64_t *offsets, const int64_t *positions, int64_t count, int64_t size,
                        int64_t stride) {
    int64_t signs = 0;
#pragma omp simd reduction(| : signs)
    for (int64_t i = 0; i < count; i++) {
        int64_t offset = positions[i] + (positions[i] < 0 ? size : -1);
        signs |= offset | (size - 1 - offset);
        offsets[i] += offset * stride;
    }
    return signs >= 0;
}

const loop_set THIS_LEVEL(loops) = {
    MOTH_QUOTE(LEVEL),
    {
        LOOPS_FOR(INT32, &all_int32_t),
        LOOPS_FOR(INT64, &all_int64_t),
        LOOPS_FOR(FLOAT32, &all_float),
        LOOPS_FOR(FLOAT64, &all_double),
    },
    add_offsets,
};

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

const loop_set THIS_LEVEL(loops) = {
    MOTH_QUOTE(LEVEL),
    {
        LOOPS_FOR(INT32, &all_int32_t),
        LOOPS_FOR(INT64, &all_int64_t),
        LOOPS_FOR(FLOAT32, &all_float),
        LOOPS_FOR(FLOAT64, &all_double),
    },
};

/* The pointwise loops of lockstep, for one SIMD level. */
#define IN_LOCKSTEP
#include "cpu/math/arithmetic.h"
#include "lockstep.h"

#define IS_SHARED_avx512 1

#if !defined(IS_PLAIN_LEVEL) && !(JOIN(IS_SHARED, LEVEL) && defined(BUILD_WITH_avx2))
#include "cpu/simd/map_loops.h"

#define T float
#include "typed_pointwise.h"

#define T double
#include "typed_pointwise.h"

const loop_set THIS_LEVEL(lockstep_loops) = {
    .of = {LOOPS_FOR(FLOAT32, &all_float), LOOPS_FOR(FLOAT64, &all_double)}};
#endif

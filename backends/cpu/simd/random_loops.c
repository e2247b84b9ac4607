/* The loops of random floats, for one SIMD level. */
#define IN_LOCKSTEP /* normal numbers are the same everywhere, in any context */
#include "random_loops.h"

#include "cpu/cpu.h"
#include "cpu/math/elementary.h"
#include "simd.h"

#undef cos /* its angle is within one turn, and a test for a far one would keep the loop scalar */
#define cos(x) cos_of_double(near_angle_double(x))
#include "common/philox.h"

#if defined(__AVX2__)
enum { STEP = 16 };
#else
enum { STEP = 1 };
#endif

static void uniform(double *out, uint64_t seed, uint64_t first, int64_t count, int digits) {
    for (int64_t i = 0; i < (count & -STEP); i++)
        out[i] = random_uniform(philox(seed, first + (uint64_t)i).low, digits);
}

static void normal(double *out, uint64_t seed, uint64_t first, int64_t count) {
    for (int64_t i = 0; i < (count & -STEP); i++)
        out[i] = random_normal(philox(seed, first + (uint64_t)i));
}

const random_loops THIS_LEVEL(random_loops) = {STEP, KEEPS_OP("rand") ? uniform : NULL,
                                               KEEPS_OP("randn") ? normal : NULL};

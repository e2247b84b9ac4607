/* The pointwise loops of one SIMD level. */
#include "loops.h"

#include "cpu/cpu.h"
#include "simd.h"

#include "gaussian.h"

#undef erf
#undef NORMAL_CDF
#undef NORMAL_DENSITY
#define erf(x) _Generic(x, float : erf_float, default : erf)(x)
#define NORMAL_CDF(x)                                                                                        \
    _Generic(x, float : normal_cdf_float((float)(x)), default : (1 + erf((x)*M_SQRT1_2)) / 2)
#define NORMAL_DENSITY(x)                                                                                    \
    _Generic(x, float                                                                                        \
             : normal_density_float((float)(x)), default                                                     \
             : M_2_SQRTPI *M_SQRT1_2 / 2 * exp((x) * (x) / -2))

/* A loop stays for its own op, and for the kernels that borrow it. */
#define IS_LOOP(name, other) (POINTWISE_##name == POINTWISE_##other)
#define OR_KEPT_FORM(name, op, index, condition, function) || (KEEPS_OP(#op) && IS_LOOP(name, function))
#define KEEPS_LOOP(name) (KEEPS_OP(#name) || IS_LOOP(name, add) EACH_FORM(OR_KEPT_FORM, name))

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

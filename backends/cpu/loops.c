/* Compiled once for each SIMD level, with -DLEVEL=portable, avx2 or avx512 and the flags for it. */
#include "loops.h"

#include "../scalar.h"

#include <float.h>

/* Told that these have vector forms, GCC calls those of glibc's libmvec, which has all of them from 2.35 on.
 */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#if __GLIBC_PREREQ(2, 35)
#define VECTORISED __attribute__((simd("notinbranch")))
#define UNARY(name)                                                                                          \
    VECTORISED double name(double);                                                                          \
    VECTORISED float name##f(float);
#define BINARY(name)                                                                                         \
    VECTORISED double name(double, double);                                                                  \
    VECTORISED float name##f(float, float);
/* clang-format off */
UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(log2) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin)
UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(erf) BINARY(pow) BINARY(atan2)
/* clang-format on */
#endif
#endif

#include <tgmath.h>

#ifndef LEVEL
#define LEVEL portable
#endif

#define PASTE(a, b) a##_##b
#define JOIN(a, b) PASTE(a, b)

#define T int32_t
#define WIDE int64_t
#include "typed_loops.h"

#define T int64_t
#define WIDE int64_t
#include "typed_loops.h"

#define T float
#define WIDE double
#define SMALLEST_NORMAL FLT_MIN
#include "typed_loops.h"

#define T double
#define WIDE double
#define SMALLEST_NORMAL DBL_MIN
#include "typed_loops.h"

        const loop_set JOIN(loops, LEVEL) = {
            MOTH_QUOTE(LEVEL),
            {
                [MOTH_INT32] = &all_int32_t,
                [MOTH_INT64] = &all_int64_t,
                [MOTH_FLOAT32] = &all_float,
                [MOTH_FLOAT64] = &all_double,
            },
};

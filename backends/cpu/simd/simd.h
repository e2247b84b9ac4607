/* The start of each file named *loops.c. Those are compiled once for each SIMD level, with -DLEVEL=portable,
 * avx2 or avx512 and the flags for it. */
#ifndef MOTH_SIMD_H
#define MOTH_SIMD_H

#include "base/build.h"
#include "common/scalar.h"
#include "levels.h"

/* The functions of <tgmath.h> that have vector forms in glibc's libmvec, from 2.35 on. Told so, GCC calls
 * those, for any op that uses one. */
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
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(cbrt)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(erf) UNARY(erfc)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(atan2) BINARY(hypot)
/* clang-format on */
#endif
#endif

#include "exponential.h"

#include <tgmath.h>

#undef exp
#undef tanh
#define exp(x) _Generic(x, float : exp_float, default : exp)(x)
#define tanh(x) _Generic(x, float : tanh_float, default : tanh)(x)

#ifndef LEVEL
#define LEVEL portable
#endif

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#define PASTE(a, b) a##_##b
#define JOIN(a, b) PASTE(a, b)
#define THIS_LEVEL(name) JOIN(name, LEVEL)
#define TYPED(name) JOIN(name, T)

/* A table's entry for a dtype that loops compute in, if the build keeps a dtype that is computed in it. */
#define LOOPS_FOR(dtype, loops) [MOTH_##dtype] = (BUILD_DTYPES & COMPUTED_IN_##dtype) ? (loops) : NULL
#define COMPUTED_IN_INT32 ((1 << (MOTH_INT64 + 1)) - 1)
#define COMPUTED_IN_INT64 COMPUTED_IN_INT32
#define COMPUTED_IN_FLOAT32 (1 << MOTH_FLOAT16 | 1 << MOTH_BFLOAT16 | 1 << MOTH_FLOAT32)
#define COMPUTED_IN_FLOAT64 (1 << MOTH_FLOAT64)

/* For a loop of a few rounds, known at compile time, whose arrays are to live in registers. With a
 * sanitizer's checks in each round, that would take minutes to compile. */
#ifdef __SANITIZE_ADDRESS__
#define UNROLLED
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

#endif

/* What inner loops and Moth's own maths functions are written with. */
#ifndef MOTH_ARITHMETIC_H
#define MOTH_ARITHMETIC_H

#include <tgmath.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))

#define PASTE(a, b) a##_##b
#define JOIN(a, b) PASTE(a, b)
#define TYPED(name) JOIN(name, T)

/* a * b + c, with one rounding where the processor can do that. So the last bit depends on the SIMD level,
 * unless the file has first defined IN_LOCKSTEP. */
#if (defined(__FMA__) || defined(__ARM_FEATURE_FMA)) && !defined(IN_LOCKSTEP)
#define HAS_FMA
#define MULTIPLY_ADD(a, b, c) _Generic((a) * (b), float : __builtin_fmaf, default : __builtin_fma)(a, b, c)
#else
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif

/* For a loop of a few rounds, known at compile time, whose arrays are to live in registers. With a
 * sanitizer's checks in each round, that would take minutes to compile. */
#ifdef __SANITIZE_ADDRESS__
#define UNROLLED
#elif defined(__clang__) /* which would use up a count before inlining has told it the rounds */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

#endif

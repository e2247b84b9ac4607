/* SIMD levels. A file named *loops.c is compiled once for each, and gives a table of its functions:
 *
 *     DECLARE_LEVELS(const window_loops, window);           in its header
 *     const window_loops THIS_LEVEL(window) = {...};        in the file itself
 *     BEST_LEVEL(window)->unfold(...);                      in a kernel */
#ifndef MOTH_LEVELS_H
#define MOTH_LEVELS_H

typedef enum simd_level { SIMD_PORTABLE, SIMD_AVX2, SIMD_AVX512 } simd_level;

/* The best for this processor. */
extern simd_level cpu_level;

/* Whether this file is compiled with neither FMA nor wide vectors. For a file that is no *loops.c, so is the
 * portable level, whose loops then serve lockstep too. */
#if defined(__x86_64__) && !defined(__FMA__) && !defined(__AVX2__)
#define IS_PLAIN_LEVEL
#endif

#define DECLARE_LEVELS(type, name) extern type name##_portable, name##_avx2, name##_avx512

/* The Makefile says which levels beyond the portable one it compiles. */
#ifdef BUILD_WITH_avx2
#define IF_AVX2(name) cpu_level >= SIMD_AVX2 ? &name##_avx2:
#else
#define IF_AVX2(name)
#endif
#ifdef BUILD_WITH_avx512
#define IF_AVX512(name) cpu_level == SIMD_AVX512 ? &name##_avx512:
#else
#define IF_AVX512(name)
#endif

#define BEST_LEVEL(name) (IF_AVX512(name) IF_AVX2(name) & name##_portable)

#endif

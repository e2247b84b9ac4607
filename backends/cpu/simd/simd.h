/* The start of each file named *loops.c. Those are compiled once for each SIMD level, with -DLEVEL=portable,
 * avx2 or avx512 and the flags for it. */
#ifndef MOTH_SIMD_H
#define MOTH_SIMD_H

#include "base/build.h"
#include "common/scalar.h"
#include "cpu/math/arithmetic.h"
#include "levels.h"

#ifndef LEVEL
#define LEVEL portable
#endif

#ifndef VECTOR_BYTES
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif

#define THIS_LEVEL(name) JOIN(name, LEVEL)

/* A table's entry for a dtype that loops compute in, if the build keeps a dtype that is computed in it. */
#define LOOPS_FOR(dtype, loops) [MOTH_##dtype] = (BUILD_DTYPES & COMPUTED_IN_##dtype) ? (loops) : NULL
#define COMPUTED_IN_INT32 ((1 << (MOTH_INT64 + 1)) - 1)
#define COMPUTED_IN_INT64 COMPUTED_IN_INT32
#define COMPUTED_IN_FLOAT32 (1 << MOTH_FLOAT16 | 1 << MOTH_BFLOAT16 | 1 << MOTH_FLOAT32)
#define COMPUTED_IN_FLOAT64 (1 << MOTH_FLOAT64)

#endif

/* The matrix products of one SIMD level. Like BLAS, they use FMA where there is one, except in lockstep. */
#if defined(__clang__) && !defined(IN_LOCKSTEP)
#pragma clang fp contract(on)
#elif !defined(IN_LOCKSTEP)
#pragma GCC optimize("fp-contract=fast")
#endif

#include "cpu/cpu.h"
#include "products.h"
#include "simd.h"

#include <string.h>

/* A tile keeps 12 vectors of sums, which with their operands fill 16 registers. AVX-512 has more. */
enum { TILE_ROWS = VECTOR_BYTES == 64 ? 8 : 6, DOT_ROWS = 3, DOT_COLUMNS = 4 };

/* A product with no side longer than this is made an element at a time. */
enum { TINY_SIDE = 4 };

enum {
    DEPTH = 256,           /* terms that a tile sums before it adds them to the result */
    BLOCK_DEPTH = 48,      /* the same for a right side that comes from memory */
    CACHED_BYTES = 1 << 17 /* a larger right side is taken to come from memory */
};

/* The DEPTH of dot products, which spread their terms over a vector. A narrow one would lose more digits. */
enum { DOT_DEPTH = VECTOR_BYTES > 16 ? 4096 : 2048 };

/* A small build has the narrow vectors, where this would add kilobytes. */
#if VECTOR_BYTES > 16
#define DOTS_UNROLLED _Pragma("GCC unroll 4")
#else
#define DOTS_UNROLLED
#endif

/* Whether products of many rows fetch ahead. Only wide vectors of floats are fast enough to wait for memory.
 */
#define FETCHES (VECTOR_BYTES > 16 && (T)0.5 != 0)

/* The even or the odd elements of two vectors of T. The indices count lanes of 4 bytes. */
typedef int32_t lanes __attribute__((vector_size(VECTOR_BYTES)));
#define LANE(j, odd) (2 * (j) - (j) % (int)(sizeof(T) / 4) + (odd) * (int)(sizeof(T) / 4))
#define LANES_16(j, odd) LANE(j, odd), LANE((j) + 1, odd), LANE((j) + 2, odd), LANE((j) + 3, odd)
#define LANES_32(j, odd) LANES_16(j, odd), LANES_16((j) + 4, odd)
#define LANES_64(j, odd) LANES_32(j, odd), LANES_32((j) + 8, odd)
#define EVERY_OTHER(a, b, odd) ((VECTOR)SHUFFLE((lanes)(a), (lanes)(b), JOIN(LANES, VECTOR_BYTES)(0, odd)))
#define ADD_PAIRS(a, b) (EVERY_OTHER(a, b, 0) + EVERY_OTHER(a, b, 1))
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (lanes){__VA_ARGS__})
#endif

#define T int32_t
#include "typed_products.h"

#define T int64_t
#include "typed_products.h"

#define T float
#include "typed_products.h"

#define T double
#include "typed_products.h"

#if defined(IN_LOCKSTEP) || defined(IS_PLAIN_LEVEL)
const product_loops THIS_LEVEL(lockstep_products) = {
    .of = {LOOPS_FOR(FLOAT32, in_order_float), LOOPS_FOR(FLOAT64, in_order_double)}};
#endif

#ifndef IN_LOCKSTEP
const product_loops THIS_LEVEL(products) = {.most_rows =
                                                {
                                                    [MOTH_FLOAT16] = VECTOR_BYTES > 16 ? 0 : FEW_ROWS,
                                                    [MOTH_BFLOAT16] = VECTOR_BYTES > 16 ? 0 : FEW_ROWS,
                                                    [MOTH_FLOAT32] = VECTOR_BYTES > 16 ? 256 : FEW_ROWS,
                                                    [MOTH_FLOAT64] = VECTOR_BYTES > 16 ? 256 : FEW_ROWS,
                                                },
                                            .of = {
                                                LOOPS_FOR(INT32, multiply_int32_t),
                                                LOOPS_FOR(INT64, multiply_int64_t),
                                                LOOPS_FOR(FLOAT32, multiply_float),
                                                LOOPS_FOR(FLOAT64, multiply_double),
                                            }};
#endif

/* The matrix products of one SIMD level. Like BLAS, they use FMA where there is one. */
#ifdef __clang__
#pragma clang fp contract(on)
#else
#pragma GCC optimize("fp-contract=fast")
#endif

#include "cpu/cpu.h"
#include "products.h"
#include "simd.h"

#include <string.h>

/* Each kind of tile keeps 12 vectors of sums, which with their operands fill 16 registers. */
enum { TILE_ROWS = 6, DOT_ROWS = 3, DOT_COLUMNS = 4 };

enum {
    DEPTH = 256,           /* terms that a tile sums before it adds them to the result */
    TURNED = 8,            /* rows of a transposed right side that are packed together; a power of two */
    BLOCK_DEPTH = 48,      /* the same for a right side that comes from memory */
    CACHED_BYTES = 1 << 17 /* a larger right side is taken to come from memory */
};

/* The DEPTH of dot products, which spread their terms over a vector. A narrow one would lose more digits. */
enum { DOT_DEPTH = VECTOR_BYTES > 16 ? 4096 : 2048 };

#define T int32_t
#include "typed_products.h"

#define T int64_t
#include "typed_products.h"

#define T float
#include "typed_products.h"

#define T double
#include "typed_products.h"

const product_loops THIS_LEVEL(products) = {{
    LOOPS_FOR(INT32, multiply_int32_t),
    LOOPS_FOR(INT64, multiply_int64_t),
    LOOPS_FOR(FLOAT32, multiply_float),
    LOOPS_FOR(FLOAT64, multiply_double),
}};

/* The loops of convolution, for one SIMD level. Like BLAS, they use FMA where there is one. */
#ifdef __clang__
#pragma clang fp contract(on)
#else
#pragma GCC optimize("fp-contract=fast")
#endif

#include "tile_loops.h"

#include "simd.h"

/* The totals of a tile fill 12 of the 16 registers of AVX2: TILE_ROWS by two vectors, or DOT_ROWS by
 * DOT_COLUMNS. */
enum { TILE_ROWS = 6, DOT_ROWS = 4, DOT_COLUMNS = 3 };

#define T int64_t
#include "typed_tile_loops.h"

#define T float
#include "typed_tile_loops.h"

#define T double
#include "typed_tile_loops.h"

const tile_loop_set THIS_LEVEL(tile_loops) = {
    {LOOPS_FOR(INT64, &all_int64_t), LOOPS_FOR(FLOAT32, &all_float), LOOPS_FOR(FLOAT64, &all_double)}};

/* The loops of a deterministic context, which give the same bits on every machine. They are the usual ones,
 * compiled without FMA, and kept from choosing an order of summation by the batch or the width of a vector.
 * Loops that are not here give the same bits in any case. */
#ifndef MOTH_LOCKSTEP_H
#define MOTH_LOCKSTEP_H

#include "cpu/simd/loops.h"
#include "cpu/simd/products.h"
#include "cpu/simd/row_loops.h"
#include "cpu/simd/tile_loops.h"

/* lockstep_loops has only the pointwise loops that call the functions of elementary.h. */
DECLARE_LEVELS(const loop_set, lockstep_loops);
DECLARE_LEVELS(const product_loops, lockstep_products);
/* Short rows are folded across a vector, so these have one width. */
extern const row_loop_set row_loops_lockstep;

/* Where a build has both, those of AVX2 serve AVX-512 too, which saves 90 KB. */
#ifdef BUILD_WITH_avx2
#define lockstep_loops_avx512 lockstep_loops_avx2
#endif

#ifdef IS_PLAIN_LEVEL
#define lockstep_loops_portable loops_portable
#define row_loops_lockstep row_loops_portable
#endif

static inline bool in_lockstep(const moth_call *call) {
    return moth_is_deterministic(call->context);
}

static inline pointwise_loop pointwise_loop_for(bool is_lockstep, moth_dtype dtype, int function) {
    const typed_loops *own = is_lockstep ? BEST_LEVEL(lockstep_loops)->of[dtype] : NULL;
    return (own && own->pointwise[function] ? own : loops->of[dtype])->pointwise[function];
}

static inline product_loop product_loop_for(const moth_call *call, moth_dtype dtype) {
    bool differs = dtype >= MOTH_FLOAT32 && in_lockstep(call);
    return (differs ? BEST_LEVEL(lockstep_products) : BEST_LEVEL(products))->of[dtype];
}

static inline const row_loops *row_loops_for(const moth_call *call, moth_dtype dtype) {
    return (in_lockstep(call) ? &row_loops_lockstep : BEST_LEVEL(row_loops))->of[dtype];
}

const tile_loops *tile_loops_for(const moth_call *call, moth_dtype dtype);

#endif

/* The loops of chains, for one SIMD level. */
#include "fuse_loops.h"

#include "cpu/cpu.h"
#include "cpu/simd/simd.h"

#ifdef __SANITIZE_ADDRESS__
#define ROUNDS_UNROLLED
#else
#define ROUNDS_UNROLLED _Pragma("GCC unroll 2")
#endif

#define FOR_FLOATS(loop) ((T)0.5 != 0 ? (loop) : NULL)

#define T int32_t
#include "fuse_typed_loops.h"

#define T int64_t
#include "fuse_typed_loops.h"

#define T float
#include "fuse_typed_loops.h"

#define T double
#include "fuse_typed_loops.h"

const chain_loop_set THIS_LEVEL(chain_loops) = {{
    [MOTH_INT32] = &all_int32_t,
    [MOTH_INT64] = &all_int64_t,
    [MOTH_FLOAT32] = &all_float,
    [MOTH_FLOAT64] = &all_double,
}};

/* The matrix products of lockstep, for one SIMD level. */
#define IN_LOCKSTEP
#include "cpu/simd/levels.h"

#ifndef IS_PLAIN_LEVEL
#include "cpu/simd/product_loops.c" // NOLINT(bugprone-suspicious-include)
#endif

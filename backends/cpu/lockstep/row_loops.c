/* The row loops of lockstep, where those of the portable level will not do. */
#define IN_LOCKSTEP
#define VECTOR_BYTES 16
#include "cpu/simd/simd.h"

#define IS_FIRST_portable 1

#if JOIN(IS_FIRST, LEVEL) && !defined(IS_PLAIN_LEVEL)
#undef LEVEL
#define LEVEL lockstep
#include "cpu/simd/row_loops.c" // NOLINT(bugprone-suspicious-include)
#endif

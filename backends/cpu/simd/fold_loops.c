/* The reduction loops of one SIMD level. */
#include "fold_loops.h"

#include "cpu/cpu.h"
#include "loops.h"
#include "simd.h"

#define T int32_t
#define WIDE int64_t
#include "typed_folds.h"

#define T int64_t
#define WIDE int64_t
#include "typed_folds.h"

#define T float
#define WIDE double
#define IS_FLOAT
#include "typed_folds.h"

#define T double
#define WIDE double
#define IS_FLOAT
#include "typed_folds.h"

const fold_set THIS_LEVEL(folds) = {{
    [MOTH_INT32] = &all_int32_t,
    [MOTH_INT64] = &all_int64_t,
    [MOTH_FLOAT32] = &all_float,
    [MOTH_FLOAT64] = &all_double,
}};

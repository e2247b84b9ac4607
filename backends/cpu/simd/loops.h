/* The inner loops, over contiguous elements. loops.c is compiled once for each SIMD level. They compute in
 * int32, int64, float32 or float64, and the iterator converts the other dtypes on the way in and out. */
#ifndef MOTH_LOOPS_H
#define MOTH_LOOPS_H

#include "common/adam.h"
#include "common/pointwise.h"
#include "levels.h"

/* No vector is longer than this, so a loop over a multiple of it has no scalar tail. */
enum { LANES = 16 };

/* `out` may be one of the inputs. `parameters` has MAX_PARAMETERS elements. */
typedef void (*pointwise_loop)(void *out, const void *const *in, const void *parameters, int64_t count);

typedef struct typed_loops {
    pointwise_loop pointwise[POINTWISE_COUNT];
    /* The tensors are the parameter, its gradient and its two averages. For floats only. */
    void (*adam)(void *const *tensors, const adam_factors *factors, int64_t count);
} typed_loops;

typedef struct loop_set {
    const char *name;
    const typed_loops *of[MOTH_FLOAT64 + 1];
    /* Adds the offset of each position in a dimension. Gives false if one is out of range. */
    bool (*add_offsets)(int64_t *offsets, const int64_t *positions, int64_t count, int64_t size,
                        int64_t stride);
} loop_set;

DECLARE_LEVELS(const loop_set, loops);

/* BEST_LEVEL(loops), kept for small ops. */
extern const loop_set *loops;

static inline moth_dtype computing_dtype(moth_dtype dtype) {
    return dtype <= MOTH_INT32                               ? MOTH_INT32
           : dtype == MOTH_FLOAT16 || dtype == MOTH_BFLOAT16 ? MOTH_FLOAT32
                                                             : dtype;
}

/* Where sums of a dtype are kept. */
static inline moth_dtype total_dtype(moth_dtype dtype) {
    return moth_dtype_is_float(dtype) ? MOTH_FLOAT64 : MOTH_INT64;
}

/* Adds `count` elements to those of `sums`, in one of the dtypes that loops compute in. */
void cpu_add_into(moth_dtype dtype, void *sums, const void *terms, int64_t count);

#endif

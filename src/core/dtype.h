/* Element types, and PyTorch's rules for mixing them. */
#ifndef MOTH_DTYPE_H
#define MOTH_DTYPE_H

#include "moth.h"

enum { DTYPE_COUNT = MOTH_FLOAT64 + 1 };

#define DTYPE_NAMES "bool, uint8, int8, int32, int64, float16, bfloat16, float32 and float64"

static inline int dtype_size(moth_dtype dtype) {
    static const unsigned char sizes[DTYPE_COUNT] = {1, 1, 1, 4, 8, 2, 2, 4, 8};
    return sizes[dtype];
}

/* 0 for bool, 1 for integers, 2 for floats. A value may be written only to its own category or a higher. */
static inline int dtype_category(moth_dtype dtype) {
    return (dtype > MOTH_BOOL) + (dtype > MOTH_INT64);
}

bool dtype_from_name(const char *name, moth_dtype *dtype);
moth_dtype dtype_promote(moth_dtype a, moth_dtype b);

/* Whether `number`, truncated, is in the range of `dtype`. A float or a bool holds any number. */
bool dtype_holds(moth_dtype dtype, double number);

#endif

/* Products whose right side is **narrow**: 16-bit floats or quantised blocks. It is read where it lies, and
 * widened to float32 in registers or a few kilobytes at a time. Totals are float32. */
#ifndef MOTH_NARROW_H
#define MOTH_NARROW_H

#include "base/build.h"
#include "blas.h"
#include "quantized_format.h"

typedef enum narrow_format { NARROW_FLOAT16, NARROW_BFLOAT16, NARROW_8_BITS, NARROW_4_BITS } narrow_format;

/* A matrix of contiguous **lines**, which are its columns or, for 16-bit floats only, its rows. */
typedef struct narrow_matrix {
    const char *data;
    int64_t step; /* from line to line, in bytes */
    narrow_format format;
    bool has_rows;
} narrow_matrix;

/* The bytes of BLOCK_LENGTH elements. */
static inline int64_t narrow_block_bytes(narrow_format format) {
    return format <= NARROW_BFLOAT16 ? 2 * BLOCK_LENGTH
                                     : quantized_block_bytes(format == NARROW_4_BITS ? 4 : 8);
}

static inline bool is_narrow(moth_dtype dtype) {
    return (KEEPS_DTYPE(MOTH_FLOAT16) && dtype == MOTH_FLOAT16) ||
           (KEEPS_DTYPE(MOTH_BFLOAT16) && dtype == MOTH_BFLOAT16);
}

static inline narrow_format narrow_format_of(moth_dtype dtype) {
    return dtype == MOTH_FLOAT16 ? NARROW_FLOAT16 : NARROW_BFLOAT16;
}

enum { NARROW_SCRATCH_BYTES = 1 << 15 };

/* c = a b, or c += a b. c is m by n with contiguous rows, and a is m by k, of float32. With FEW_ROWS or
 * fewer, those of a are contiguous too. */
void narrow_multiply(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, int64_t k, bool accumulate,
                     void *scratch);

#endif

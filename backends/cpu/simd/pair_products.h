/* Products by the extensions of AVX-512 whose one instruction multiplies **pairs** of 16-bit terms, and adds
 * both to a 32-bit total: VNNI for integers, and BF16. Each does twice the work of an FMA. */
#ifndef MOTH_PAIR_PRODUCTS_H
#define MOTH_PAIR_PRODUCTS_H

#include "cpu/narrow.h"

#ifdef BUILD_WITH_avx512
enum { HAS_PAIRS = 1 };
#else
enum { HAS_PAIRS = 0 };
#endif

/* Each has those before it. */
typedef enum pair_level { NO_PAIRS, PAIRS_OF_INTEGERS, PAIRS_OF_BFLOAT16 } pair_level;

/* The best for this processor. */
extern pair_level cpu_pairs;

/* These products pack their right side, which pays only from so many rows. */
enum { LEAST_BFLOAT16_ROWS = 5, LEAST_INTEGER_ROWS = 9 };

/* As narrow_multiply, but a is bfloat16 like b, and has contiguous rows. */
void bfloat16_pairs_multiply(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, int64_t k,
                             bool accumulate);

/* Floats in fixed point: each is its level times `scale`, to within 2^-14 of the largest. */
typedef struct fixed_block {
    int16_t levels[BLOCK_LENGTH];
    float scale;
} fixed_block;

/* Converts a row, and pads it with zeros. Gives false if a block is not finite, or too small for a scale. */
bool fixed_from_floats(fixed_block *out, const float *row, int64_t count);

/* As narrow_multiply, but b is quantised, and a has rows of fixed_block, which its stride counts. */
void integer_pairs_multiply(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, int64_t k,
                            bool accumulate);

#endif

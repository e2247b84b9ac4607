/* Products of two bfloat16 matrices by AVX-512 BF16, whose one instruction multiplies **pairs** of terms and
 * adds both to a float32 total. */
#ifndef MOTH_PAIR_PRODUCTS_H
#define MOTH_PAIR_PRODUCTS_H

#include "cpu/narrow.h"

/* Whether the processor has the instruction, and gains by it. */
extern bool cpu_multiplies_pairs;

/* As narrow_multiply, but a is bfloat16 too, and has contiguous rows. */
void pairs_multiply(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, int64_t k, bool accumulate);

#ifdef BUILD_WITH_avx512
enum { HAS_PAIRS = KEEPS_DTYPE(MOTH_BFLOAT16) };
#else
enum { HAS_PAIRS = 0 };
#endif

#endif

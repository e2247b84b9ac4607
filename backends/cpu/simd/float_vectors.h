/* Vectors of float32, for the loops of layers. A row may end in the middle of one. */
#ifndef MOTH_FLOAT_VECTORS_H
#define MOTH_FLOAT_VECTORS_H

#include "cpu/cpu.h"
#include "simd.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define T float
#include "typed_vector.h"

typedef int32_t lanes __attribute__((vector_size(VECTOR_BYTES)));

ALWAYS_INLINE lanes lane_numbers(void) {
    lanes numbers = {0};
    UNROLLED for (int i = 0; i < WIDTH; i++) numbers[i] = i;
    return numbers;
}

/* With masks, a part of a vector is as fast as a whole one, and needs no loop of its own. */
enum { HAS_MASKS = VECTOR_BYTES == 64 };

/* The first `count` elements at `from`, and then zeros. `count` is positive, and may exceed a vector. */
ALWAYS_INLINE VECTOR load_first(const float *from, int64_t count) {
#if VECTOR_BYTES == 64
    return _mm512_maskz_loadu_ps((__mmask16)((1U << smaller(count, WIDTH)) - 1), from);
#else
    if (count >= WIDTH)
        return *(const VECTOR *)from;
#if VECTOR_BYTES == 32
    return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < (int32_t)count));
#else
    return (VECTOR){from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0};
#endif
#endif
}

ALWAYS_INLINE void store_first(float *to, VECTOR x, int64_t count) {
#if VECTOR_BYTES == 64
    _mm512_mask_storeu_ps(to, (__mmask16)((1U << smaller(count, WIDTH)) - 1), x);
#else
    if (count >= WIDTH) {
        *(VECTOR *)to = x;
        return;
    }
#if VECTOR_BYTES == 32
    _mm256_maskstore_ps(to, (__m256i)(lane_numbers() < (int32_t)count), x);
#else
    UNROLLED for (int i = 0; i < WIDTH - 1; i++) {
        if (i < count)
            to[i] = x[i];
    }
#endif
#endif
}

/* As hardtanh, from bounds[0] to bounds[1], which are in order. NaN stays. */
ALWAYS_INLINE VECTOR clamped(VECTOR x, const float *bounds) {
    const VECTOR low = bounds[0] - (VECTOR){0}, high = bounds[1] - (VECTOR){0};
#if VECTOR_BYTES == 64
    return _mm512_min_ps(high, _mm512_max_ps(low, x));
#elif VECTOR_BYTES == 32
    return _mm256_min_ps(high, _mm256_max_ps(low, x));
#else
    const lanes under = x<low, over = x> high;
    return (VECTOR)((under & (lanes)low) | (over & (lanes)high) | (~(under | over) & (lanes)x));
#endif
}

#endif

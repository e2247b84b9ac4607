/* Loads that widen narrow elements to vectors of float32, by the instructions of this SIMD level. Compilers
 * do not find these by themselves. */
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define T float
#include "typed_vector.h"

typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));
typedef int32_t integers __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t sixteen_bytes __attribute__((vector_size(16), aligned(1), may_alias));

enum { PARTS = BLOCK_LENGTH / WIDTH }; /* the vectors of a block */

/* 16-bit elements, each in the low half of a word. */
ALWAYS_INLINE words load_halves(const char *in) {
#if defined(__AVX512F__)
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)in));
#elif defined(__AVX2__)
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)in));
#else
    uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));
    memcpy(&halves, in, sizeof halves);
    return __builtin_convertvector(halves, words);
#endif
}

ALWAYS_INLINE VECTOR load_float16(const char *in) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)in));
#elif defined(__F16C__) && defined(__AVX2__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)in));
#elif defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const void *)in)));
#else /* float16_to_float, without branches */
    words halves = load_halves(in);
    integers rest = (integers)(halves & 0x7fff), is_subnormal = rest < 0x400;
    integers normal = (rest << 13) + ((127 - 15) << 23) + ((rest >= 0x7c00) & (128 - 16) << 23);
    integers subnormal = (integers)(__builtin_convertvector(rest, VECTOR) * 0x1p-24F);
    return (VECTOR)((halves & 0x8000) << 16 | (words)((is_subnormal & subnormal) | (~is_subnormal & normal)));
#endif
}

ALWAYS_INLINE void store_float16(uint16_t *out, const float *in) {
#if defined(__AVX512F__)
    _mm256_storeu_si256((void *)out, _mm512_cvtps_ph(_mm512_loadu_ps(in), _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__) && defined(__AVX2__)
    _mm_storeu_si128((void *)out, _mm256_cvtps_ph(_mm256_loadu_ps(in), _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    vst1_u16(out, vreinterpret_u16_f16(vcvt_f16_f32(vld1q_f32(in))));
#else
    for (int i = 0; i < WIDTH; i++)
        out[i] = float16_from_float(in[i]);
#endif
}

/* Widens 16 signed bytes, and scales them. */
ALWAYS_INLINE void widen_levels(VECTOR *out, sixteen_bytes levels, VECTOR scale) {
#if defined(__AVX512F__)
    out[0] = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32((__m128i)levels)) * scale;
#elif defined(__AVX2__)
    out[0] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32((__m128i)levels)) * scale;
    out[1] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_srli_si128((__m128i)levels, 8))) * scale;
#else
    typedef int8_t all_bytes __attribute__((vector_size(16)));
    typedef int16_t all_shorts __attribute__((vector_size(32)));
    typedef int32_t all_integers __attribute__((vector_size(64)));
    union {
        all_integers whole;
        integers parts[4];
    } wide = {__builtin_convertvector(__builtin_convertvector((all_bytes)levels, all_shorts), all_integers)};
    UNROLLED for (int i = 0; i < 4; i++) {
        out[i] = __builtin_convertvector(wide.parts[i], VECTOR) * scale;
    }
#endif
}

ALWAYS_INLINE void widen_nibbles(VECTOR *out, sixteen_bytes codes, VECTOR scale) {
#if defined(__AVX512F__) /* a permutation reads only the low 4 bits of each index */
    VECTOR values = (VECTOR){FOUR_BIT_LEVELS} * scale;
    __m512i indices = _mm512_cvtepu8_epi32((__m128i)codes);
    out[0] = _mm512_permutexvar_ps(indices, values);
    out[1] = _mm512_permutexvar_ps(_mm512_srli_epi32(indices, 4), values);
#else
    static const int8_t levels[] = {FOUR_BIT_LEVELS};
    UNROLLED for (int half = 0; half < 2; half++) {
        sixteen_bytes found = codes >> 4 * half & 15;
#if defined(__AVX2__)
        found = (sixteen_bytes)_mm_shuffle_epi8(_mm_loadu_si128((const void *)levels), (__m128i)found);
#elif defined(__aarch64__)
        found = (sixteen_bytes)vqtbl1q_s8(vld1q_s8(levels), found);
#else
#pragma GCC unroll 1
        for (int i = 0; i < 16; i++)
            found[i] = (uint8_t)levels[found[i]];
#endif
        widen_levels(out + half * PARTS / 2, found, scale);
    }
#endif
}

ALWAYS_INLINE VECTOR load_16_bits(narrow_format format, const char *in) {
    return format == NARROW_FLOAT16 ? load_float16(in) : (VECTOR)(load_halves(in) << 16);
}

/* Widens BLOCK_LENGTH elements. `format` is a constant. */
ALWAYS_INLINE void load_block(VECTOR out[PARTS], narrow_format format, const char *in) {
    if (format <= NARROW_BFLOAT16) {
        UNROLLED for (int64_t i = 0; i < PARTS; i++) {
            out[i] = load_16_bits(format, in + 2 * WIDTH * i);
        }
        return;
    }
    uint32_t last; /* the scale is its high half, so a broadcast from memory nearly gives it */
    memcpy(&last, in + narrow_block_bytes(format) - sizeof last, sizeof last);
    words spread = (words){0} + last;
#ifdef __AVX2__
    __asm__("" : "+v"(spread)); /* or GCC would mask it in a scalar register */
#endif
    VECTOR scale = (VECTOR)(spread & 0xffff0000);
    if (format == NARROW_4_BITS) {
        widen_nibbles(out, *(const sixteen_bytes *)in, scale);
    } else {
        widen_levels(out, *(const sixteen_bytes *)in, scale);
        widen_levels(out + PARTS / 2, *(const sixteen_bytes *)(in + 16), scale);
    }
}

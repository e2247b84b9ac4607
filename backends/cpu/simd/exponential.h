/* exp and tanh of a float without branches, tables or calls, so that a loop inlines and vectorises them. */
#ifndef MOTH_EXPONENTIAL_H
#define MOTH_EXPONENTIAL_H

#include "common/scalar.h"

#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* a * b + c, with one rounding where the processor can do that. So the last bit depends on the SIMD level. */
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define HAS_FMA
#define MULTIPLY_ADD(a, b, c) _Generic((a) * (b), float : fmaf, default : fma)(a, b, c)
#else
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif

/* Splits e^x into 2^power * (1 + result). The polynomial has the least greatest relative error, 3e-9, for
 * |rest| <= log(2) / 2. */
ALWAYS_INLINE float split_exponential(float x, int32_t *power) {
    const float rounder = 0x1.8p23F; /* the last place of a sum with it is 1 */
    const float log2_high = 0x1.62e4p-1F, log2_low = 0x1.7f7d1cp-20F;
    float shifted = MULTIPLY_ADD(x, (float)M_LOG2E, rounder), whole = shifted - rounder;
    float rest = MULTIPLY_ADD(whole, -log2_low, MULTIPLY_ADD(whole, -log2_high, x));
    float series = MULTIPLY_ADD(rest, 0.00138145604F, 0.0083687352F);
    series = MULTIPLY_ADD(rest, series, 0.041668389F);
    series = MULTIPLY_ADD(rest, series, 0.166665211F);
    series = MULTIPLY_ADD(rest, series, 0.49999994F);
    *power = (int32_t)(float_bits(shifted) - float_bits(rounder));
    return MULTIPLY_ADD(rest * rest, series, rest);
}

ALWAYS_INLINE float power_of_two(int32_t power) {
    return float_from_bits((uint32_t)(power + 127) << 23);
}

/* The power is applied in two halves, so that the result overflows and underflows as it should. */
ALWAYS_INLINE float exp_float(float x) {
    const float limit = 170;
    int32_t power;
    float fraction = split_exponential(fabsf(x) > limit ? copysignf(limit, x) : x, &power);
    float half = power_of_two(power >> 1);
    return MULTIPLY_ADD(fraction, half, half) * power_of_two(power - (power >> 1));
}

/* From e^2x - 1, which keeps the digits of a small x. */
ALWAYS_INLINE float tanh_float(float x) {
    const float limit = 20;
    int32_t power;
    float twice = 2 * fabsf(x), fraction = split_exponential(twice > limit ? limit : twice, &power);
    float scale = power_of_two(power), growth = MULTIPLY_ADD(fraction, scale, scale - 1);
    return copysignf(growth / (growth + 2), x);
}

#endif

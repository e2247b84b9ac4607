/* erf and the normal distribution of a float, without branches, tables or calls, as in exponential.h. The
 * polynomials were fitted to the relative error in float arithmetic, so the tails keep their digits. */
#ifndef MOTH_GAUSSIAN_H
#define MOTH_GAUSSIAN_H

#include "exponential.h"

#define BELL_TOP                                                                                             \
    0.398948133F /* makes both polynomials of tail_ratio monic, which saves a product in each                \
                  */

/* |x|, up to where bell is 0. Comparing the bits is faster, but loses a NaN. GELU gets that from its factor
 * x. */
ALWAYS_INLINE float bell_argument(float x) {
    uint32_t size = float_bits(fabsf(x)), end = float_bits(13.26F);
    return float_from_bits(size < end ? size : end);
}

/* BELL_TOP * e^(-t^2 / 2), or 0 where that is subnormal. The square is taken in two parts,
 * since rounding it would cost up to 64 units in the last place. */
ALWAYS_INLINE float bell(float t) {
    const float rounder = 0x1.8p23F + 127;   /* a sum with it ends in the exponent bits of a power of two */
    const float period = (float)(2 * M_LN2); /* of the square, for a factor of two */
    float square = t * t, shifted = MULTIPLY_ADD(square, (float)(-M_LOG2E / 2), rounder);
#ifdef HAS_FMA
    float rest = fmaf(shifted - rounder, period, square) + fmaf(t, t, -square);
#else
    float rest = (float)((shifted - rounder) * (double)period + (double)t * t);
#endif
    float series = MULTIPLY_ADD(rest, -0.000103392347F, 0.00104463054F);
    series = MULTIPLY_ADD(rest, series, -0.00831179693F);
    series = MULTIPLY_ADD(rest, series, 0.0498675704F);
    series = MULTIPLY_ADD(rest, series, -0.199474022F);
    return MULTIPLY_ADD(rest, series, BELL_TOP) * float_from_bits(float_bits(shifted) << 23);
}

/* The mass of the normal distribution above t, over bell(t). */
ALWAYS_INLINE float tail_ratio(float t) {
    float above = MULTIPLY_ADD(t, t + 9.97265816F, 45.2980194F);
    above = MULTIPLY_ADD(t, above, 108.999878F);
    float below = MULTIPLY_ADD(t, t + 9.97355843F, 46.2818871F);
    below = MULTIPLY_ADD(t, below, 119.192589F);
    below = MULTIPLY_ADD(t, below, 166.731949F);
    return MULTIPLY_ADD(t, above, 125.286964F) / MULTIPLY_ADD(t, below, 99.9660034F);
}

ALWAYS_INLINE float normal_density_float(float x) {
    return bell(bell_argument(x)) * (float)(M_2_SQRTPI * M_SQRT1_2 / 2 / BELL_TOP);
}

ALWAYS_INLINE float normal_cdf_float(float x) {
    float t = bell_argument(x), tail = bell(t) * tail_ratio(t);
    return x > 0 ? 1 - tail : tail;
}

/* Below 1 it is a polynomial, and from 4 on it rounds to 1. */
ALWAYS_INLINE float erf_float(float x) {
    float t = fabsf(x) > 4 ? 4 : fabsf(x), square = t * t;
    float series = MULTIPLY_ADD(square, 7.89869155e-05F, -0.00080248178F);
    series = MULTIPLY_ADD(square, series, 0.00519016245F);
    series = MULTIPLY_ADD(square, series, -0.0268549155F);
    series = MULTIPLY_ADD(square, series, 0.112836175F);
    series = MULTIPLY_ADD(square, series, -0.376126289F);
    series = MULTIPLY_ADD(square, series, (float)(M_2_SQRTPI - 1));
    float tail = bell(t * (float)M_SQRT2) * tail_ratio(t * (float)M_SQRT2);
    return copysignf(t < 1 ? MULTIPLY_ADD(t, series, t) : MULTIPLY_ADD(tail, -2.0F, 1.0F), x);
}

#endif

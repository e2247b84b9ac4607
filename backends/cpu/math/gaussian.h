/* erf, and the normal distribution. See elementary.h, which includes this. The polynomials for a float were
 * fitted to the relative error in float arithmetic, so the tails keep their digits. */
#ifndef MOTH_GAUSSIAN_H
#define MOTH_GAUSSIAN_H

/* With this factor taken out, both polynomials of tail_ratio are monic, which saves a product in each. */
#define BELL_TOP 0.398948133F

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

/* erfc(t) is (1 + growth / 8)^-8, for a polynomial growth. Each squaring works on the excess over 1, which
 * keeps the digits of a small t. */
ALWAYS_INLINE double erf_double(double x) {
    static const double terms[] = {
        /* clang-format off */
        0.12837916709551256, 0.716197243913539, 0.19630756274141684, 0.02716215958720895,
        0.010167694294051812, 0.0027504342223411754, -0.0002305205749364963, 0.00013093121850390666,
        5.28340074711913e-05, -2.6943038700746895e-05, 5.321931694436474e-06, 2.4569604738733884e-06,
        -2.2026476505496225e-06, 8.751064698529959e-07, -1.9886541821305892e-07, 1.3907688635253187e-08,
        8.288121766063706e-09, -3.818733827777781e-09, 8.914249748501596e-10, -1.3368517616712917e-10,
        1.3019077714303219e-11, -7.559170549260251e-13, 1.9980606828124464e-14
        /* clang-format on */
    };
    double t = size_up_to_double(x, 6), growth = MULTIPLY_ADD(t, polynomial_double(t, terms, 23), t);
    growth = MULTIPLY_ADD(growth / 16, growth, growth);
    growth = MULTIPLY_ADD(growth / 8, growth, growth);
    growth = MULTIPLY_ADD(growth / 4, growth, growth);
    return copysign(growth / (growth + 1), x);
}

ALWAYS_INLINE double normal_density_double(double x) {
    return M_2_SQRTPI * M_SQRT1_2 / 2 * exp_double(x * x / -2);
}

ALWAYS_INLINE double normal_cdf_double(double x) {
    return (1 + erf_double(x * M_SQRT1_2)) / 2;
}

#endif

/* The logarithms and the inverse hyperbolic functions, for one type T. See elementary.h. */

/* Splits a positive normal x into 2^power * (1 + result), where 1 + result is from sqrt(1/2) to sqrt(2). The
 * power is given plus `more`. */
ALWAYS_INLINE T TYPED(split_normal)(T x, T more, T *power) {
    const BITS least = BITS_OF((T)M_SQRT1_2), one = (BITS)1 << FRACTION_BITS;
    BITS bits = BITS_OF(x) + (BITS_OF(1) - least);
    *power = FROM_BITS(bits >> FRACTION_BITS | BITS_OF(ROUNDER)) - (ROUNDER + EXPONENT_BIAS - more);
    return FROM_BITS((bits & (one - 1)) + least) - 1;
}

/* As split_normal, for a subnormal x too. */
ALWAYS_INLINE T TYPED(split_logarithm)(T x, T *power) {
    bool is_tiny = x < LEAST_NORMAL;
    return TYPED(split_normal)(x * (is_tiny ? (T)0x1p64 : 1), is_tiny ? -64 : 0, power);
}

/* log(1 + f) - f, for an f from split_normal. */
ALWAYS_INLINE T TYPED(log_excess)(T f) {
#ifdef IS_DOUBLE
    /* (2 atanh(s) / s - 2) / s^2, in s^2. The logarithm is 2 atanh(s), and 2s is f - sf. */
    static const T terms[] = {0.6666666666666735,  0.3999999999941081,  0.2857142874317078,
                              0.22222198494728712, 0.18183568471992978, 0.15313940229120324,
                              0.14797111295718993};
    T s = f / (2 + f), half_square = f * f / 2;
    return MULTIPLY_ADD(s, MULTIPLY_ADD(s * s, POLYNOMIAL(s * s, terms), half_square), -half_square);
#else
    static const T terms[] = {-0.499999881F, 0.333333254F,  -0.250016004F, 0.200019881F,  -0.166087613F,
                              0.141815409F,  -0.132449642F, 0.12906161F,   -0.0761920661F};
    return f * f * POLYNOMIAL(f, terms);
#endif
}

/* `result`, which is finite, if x is positive and finite; else the logarithm of x. */
ALWAYS_INLINE T TYPED(if_in_domain)(T x, T result) {
    T above = x < (T)INFINITY ? result : x, below = x < 0 ? (T)NAN : -(T)INFINITY;
    return x <= 0 ? below : above;
}

/* power * log(2) + log(1 + f) + tail */
ALWAYS_INLINE T TYPED(join_logarithm)(T power, T f, T tail) {
    T small = MULTIPLY_ADD(power, TYPED(LN2_LOW), TYPED(log_excess)(f) + tail);
    return MULTIPLY_ADD(power, TYPED(LN2_HIGH), f + small);
}

ALWAYS_INLINE T TYPED(log)(T x) {
    T power, f = TYPED(split_logarithm)(x, &power);
    return TYPED(if_in_domain)(x, TYPED(join_logarithm)(power, f, (T)-0.0));
}

ALWAYS_INLINE T TYPED(log2)(T x) {
    T power, f = TYPED(split_logarithm)(x, &power);
    return TYPED(if_in_domain)(x, MULTIPLY_ADD(f + TYPED(log_excess)(f), (T)M_LOG2E, power));
}

/* With log10(2) in two parts, a power of ten gives an integer. */
ALWAYS_INLINE T TYPED(log10)(T x) {
    const T high = BY_TYPE(0x1.344p-2F, 0x1.34413509f8p-2);
    const T low = BY_TYPE(0x1.3509f8p-18F, -0x1.80433b83b532ap-44);
    T power, f = TYPED(split_logarithm)(x, &power);
    T small = MULTIPLY_ADD(f + TYPED(log_excess)(f), (T)M_LOG10E, power * low);
    return TYPED(if_in_domain)(x, MULTIPLY_ADD(power, high, small));
}

/* log((1 + x) * 2^more), corrected for the rounding of that sum. */
ALWAYS_INLINE T TYPED(scaled_log1p)(T x, T more) {
    T sum = 1 + x, power, f = TYPED(split_normal)(sum, more, &power);
    return TYPED(if_in_domain)(sum, TYPED(join_logarithm)(power, f, (x - (sum - 1)) / sum));
}

ALWAYS_INLINE T TYPED(log1p)(T x) {
    return copysign(TYPED(scaled_log1p)(x, 0), x);
}

/* From here on, asinh(x) and acosh(x) round to log(2x). */
static const T TYPED(HYPERBOLIC_END) = (T)0x1p60;

ALWAYS_INLINE T TYPED(asinh)(T x) {
    T t = fabs(x), near = t + t * t / (1 + sqrt(MULTIPLY_ADD(t, t, (T)1)));
    bool is_far = t > TYPED(HYPERBOLIC_END);
    return copysign(TYPED(scaled_log1p)(is_far ? t : near, is_far ? 1 : 0), x);
}

ALWAYS_INLINE T TYPED(acosh)(T x) {
    T t = x < 1 ? (T)NAN : x - 1, near = t + sqrt(MULTIPLY_ADD(t, t, 2 * t));
    bool is_far = t > TYPED(HYPERBOLIC_END);
    return TYPED(scaled_log1p)(is_far ? t : near, is_far ? 1 : 0);
}

ALWAYS_INLINE T TYPED(atanh)(T x) {
    T t = fabs(x);
    return copysign(TYPED(scaled_log1p)(2 * t / (1 - t), 0) / 2, x);
}

/* The exponential, the hyperbolic functions and erfc, for one type T. See elementary.h. */

/* (e^r - 1 - r) / r^2, for |r| up to log(2) / 2. */
static const T TYPED(EXP_TERMS)[] = {
/* clang-format off */
#ifdef IS_DOUBLE
    0.5000000000000006, 0.16666666666666602, 0.041666666666573524, 0.008333333333380119,
    0.0013888888932430503, 0.00019841269741986415, 2.480150436367962e-05, 2.7557385168789243e-06,
    2.762636668974601e-07, 2.5061346950941152e-08
#else
    0.49999994F, 0.166665211F, 0.041668389F, 0.0083687352F, 0.00138145604F
#endif
    /* clang-format on */
};

/* log(2) in two parts, of which the first is short enough that its product with any power is exact. */
static const T TYPED(LN2_HIGH) = BY_TYPE(0x1.62e4p-1F, 0x1.62e42fefa4p-1);
static const T TYPED(LN2_LOW) = BY_TYPE(0x1.7f7d1cp-20F, -0x1.8432a1b0e2634p-43);

/* Splits e^(x + tail) into 2^power * (1 + result). A tail of -0 costs nothing. */
ALWAYS_INLINE T TYPED(split_exponential)(T x, T tail, BITS *power) {
    T shifted = MULTIPLY_ADD(x, (T)M_LOG2E, ROUNDER), whole = shifted - ROUNDER;
    T rest = MULTIPLY_ADD(whole, -TYPED(LN2_LOW), MULTIPLY_ADD(whole, -TYPED(LN2_HIGH), x) + tail);
    *power = BITS_OF(shifted) - BITS_OF(ROUNDER);
    return MULTIPLY_ADD(rest * rest, POLYNOMIAL(rest, TYPED(EXP_TERMS)), rest);
}

/* Past this, an exponential is 0 or infinite. */
static const T TYPED(EXP_LIMIT) = BY_TYPE(170, 1400);

/* factor * e^(x + tail), for |x| up to EXP_LIMIT. The power is applied in two halves, so that the result
 * overflows and underflows as it should. */
ALWAYS_INLINE T TYPED(scaled_exp)(T factor, T x, T tail) {
    BITS power;
    T fraction = TYPED(split_exponential)(x, tail, &power), half = TYPED(power_of_two)(power >> 1) * factor;
    return MULTIPLY_ADD(fraction, half, half) * TYPED(power_of_two)(power - (power >> 1));
}

ALWAYS_INLINE T TYPED(exp)(T x) {
    return TYPED(scaled_exp)(1, fabs(x) > TYPED(EXP_LIMIT) ? copysign(TYPED(EXP_LIMIT), x) : x, (T)-0.0);
}

/* The exponential of a number up to 0. What would be subnormal may be 0, which saves a third of the work. */
ALWAYS_INLINE T TYPED(decay)(T x) {
    const T least = BY_TYPE(-88, -709); /* its power of two has the bits of 0 */
    BITS power;
    T fraction = TYPED(split_exponential)(least > x ? least : x, (T)-0.0, &power);
    return MULTIPLY_ADD(fraction, TYPED(power_of_two)(power), TYPED(power_of_two)(power));
}

/* Past this, sinh overflows. */
static const T TYPED(SINH_LIMIT) = BY_TYPE(89.6F, 710.6);

/* (e^x - 1) / 4, which is finite up to SINH_LIMIT. It loses digits where it is subnormal. */
ALWAYS_INLINE T TYPED(quarter_expm1)(T x) {
    BITS power;
    T fraction = TYPED(split_exponential)(x, (T)-0.0, &power), scale = TYPED(power_of_two)(power - 2);
    return MULTIPLY_ADD(fraction, scale, scale - (T)0.25);
}

ALWAYS_INLINE T TYPED(expm1)(T x) {
    T raised = -40 > x ? -40 : x;
    T growth = 4 * TYPED(quarter_expm1)(TYPED(SINH_LIMIT) < raised ? TYPED(SINH_LIMIT) : raised);
    return fabs(x) < 8 * LEAST_NORMAL ? x : growth;
}

ALWAYS_INLINE T TYPED(sinh)(T x) {
    T quarter = TYPED(quarter_expm1)(TYPED(size_up_to)(x, TYPED(SINH_LIMIT)));
    T size = MULTIPLY_ADD(quarter / (quarter + (T)0.25), (T)0.5, 2 * quarter);
    return fabs(x) < 8 * LEAST_NORMAL ? x : copysign(size, x);
}

ALWAYS_INLINE T TYPED(cosh)(T x) {
    BITS power;
    T fraction = TYPED(split_exponential)(TYPED(size_up_to)(x, TYPED(SINH_LIMIT)), (T)-0.0, &power);
    T scale = TYPED(power_of_two)(power - 2), quarter = MULTIPLY_ADD(fraction, scale, scale);
    return MULTIPLY_ADD(quarter, (T)2, (T)0.125 / quarter);
}

/* From e^2x - 1, which keeps the digits of a small x. */
ALWAYS_INLINE T TYPED(tanh)(T x) {
    BITS power;
    T fraction = TYPED(split_exponential)(TYPED(size_up_to)(2 * x, BY_TYPE(20, 40)), (T)-0.0, &power);
    T scale = TYPED(power_of_two)(power), growth = MULTIPLY_ADD(fraction, scale, scale - 1);
    return copysign(growth / (growth + 2), x);
}

/* (1 + 2t) e^(t^2) erfc(t) - 1, in (t - middle) / (t + middle), as by Shepherd and Laframboise. */
static const T TYPED(ERFC_TERMS)[] = {
/* clang-format off */
#ifdef IS_DOUBLE
    0.23299511862555256, -0.13962111684056322, 0.015379652102606693, 0.06809705425476768,
    -0.10103906603560253, 0.09373283499607395, -0.06633036582736893, 0.037167515567875134,
    -0.01619773388758239, 0.005031969768359044, -0.0007577744114329154, -0.00019925591952205313,
    0.0001506262881863203, -2.440055423800886e-05, -1.1234076544239938e-05, 5.709565416976829e-06,
    3.135813157428705e-07, -8.204917509439466e-07, 5.530056916675689e-08, 1.0167286347610128e-07,
    -8.038827413049763e-09, -8.398410019900545e-09
#else
    0.276978403F, -0.0927639827F, -0.166031659F, 0.164055318F, -0.0542027168F, -0.00805928651F, 0.0086275693F,
    0.00131116377F, -0.00122626789F, -0.000397866359F
#endif
    /* clang-format on */
};

ALWAYS_INLINE T TYPED(erfc)(T x) {
    const T middle = BY_TYPE(2, 4);
    T t = TYPED(size_up_to)(x, BY_TYPE(10.1F, 27.3)), square = t * t,
      place = MULTIPLY_ADD(t / (t + middle), (T)2, (T)-1);
    T ratio = (1 + POLYNOMIAL(place, TYPED(ERFC_TERMS))) / (1 + 2 * t);
    T tail = TYPED(scaled_exp)(ratio, -square, -TYPED(product_error)(t, t, square));
    return x < 0 ? 2 - tail : tail;
}

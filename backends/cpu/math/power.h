/* pow, as e^(y log |x|) with more digits than its type has. See elementary.h, which includes this. */
#ifndef MOTH_POWER_H
#define MOTH_POWER_H

/* Defines with_sign_T, which gives pow(x, y) from `size`, which is |x|^y wherever that is no special case. */
/* NOLINTBEGIN(bugprone-macro-parentheses): T is a type */
#define DEFINE_WITH_SIGN(T, least_whole)                                                                     \
    ALWAYS_INLINE bool is_whole_##T(T size) {                                                                \
        return (size >= (least_whole)) | (size + (least_whole) - (least_whole) == size);                     \
    }                                                                                                        \
                                                                                                             \
    ALWAYS_INLINE T with_sign_##T(T size, T x, T y) {                                                        \
        T sign = is_whole_##T(fabs(y) / 2) ? 1 : copysign((T)1, x);                                          \
        T of_fraction = ((x < 0) & (x != -(T)INFINITY)) ? (T)NAN : 1;                                        \
        T result = ((fabs(x) == 1) & (y == y)) ? 1 : size;                                                   \
        result *= is_whole_##T(fabs(y)) ? sign : of_fraction;                                                \
        return ((y == 0) | (x == 1)) ? 1 : result;                                                           \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

DEFINE_WITH_SIGN(float, 0x1p23F)
DEFINE_WITH_SIGN(double, 0x1p52)

#undef DEFINE_WITH_SIGN

/* In double, by polynomials that have about 30 bits. */
ALWAYS_INLINE float pow_float(float x, float y) {
    static const double log_terms[] = {2, 0.666666656395194, 0.4000033658129655, 0.2853721487317183,
                                       0.23584030584353663};
    static const double exp_terms[] = {
        /* clang-format off */
        1, 1, 0.49999993431913686, 0.1666652012110944, 0.04166838146497002, 0.008368776113851444,
        0.0013815884870241775
        /* clang-format on */
    };
    float power, f = split_logarithm_float(fabs(x), &power);
    float bounded = if_in_domain_float(fabs(x), power);
    double s = f / (2.0 + f), rough = s * horner_double(s * s, log_terms, 5, 0, 1);
    double twos = y * MULTIPLY_ADD(rough, M_LOG2E, (double)bounded);
    twos = 200 < twos ? 200 : twos;
    twos = -200 > twos ? -200 : twos;
    double shifted = twos + 0x1.8p52, rest = (twos - (shifted - 0x1.8p52)) * M_LN2;
    double size = horner_double(rest, exp_terms, 7, 0, 1) * power_of_two_double(bits_of_double(shifted));
    return with_sign_float((float)size, x, y);
}

/* Gives a + b, where |a| is the larger or is 0, and adds what that lacks to `tail`. */
ALWAYS_INLINE double add_exactly(double a, double b, double *tail) {
    double sum = a + b;
    *tail += a - sum + b;
    return sum;
}

/* log(x) to about 64 bits, as the sum of the result and `tail`. It is 2s + 2s^3 / 3 + ..., and the first two
 * terms have tails of their own. */
ALWAYS_INLINE double long_logarithm(double x, double *tail) {
    static const double terms[] = {0.40000000000002284, 0.2857142857008635,  0.2222222252225916,
                                   0.1818178416396967,  0.15386766674422173, 0.13256599750810283,
                                   0.13198361186453084};
    const double two_thirds = 0x1.5555555555555p-1, two_thirds_tail = 0x1.5555555555555p-55;
    double power, f = split_logarithm_double(x, &power), below = 2 + f, inverse = 1 / below;
    double s = f * inverse, back = s * below;
    double s_tail = (f - back - product_error_double(s, below, back) - s * (2 - below + f)) * inverse;
    double square = s * s, cube = square * s, third = cube * two_thirds;
    double cube_tail =
        MULTIPLY_ADD(product_error_double(s, s, square), s, product_error_double(square, s, cube));
    double small = MULTIPLY_ADD(cube, two_thirds_tail, product_error_double(cube, two_thirds, third));
    small = MULTIPLY_ADD(cube_tail, two_thirds, MULTIPLY_ADD(power, LN2_LOW_double, small));
    small = MULTIPLY_ADD(2 * s_tail, MULTIPLY_ADD(square, square, square) + 1, small);
    small = MULTIPLY_ADD(cube * square, polynomial_double(square, terms, 7), small);
    double sum = add_exactly(power * LN2_HIGH_double, 2 * s, &small);
    sum = add_exactly(sum, third, &small);
    *tail = -0.0;
    return add_exactly(sum, small, tail);
}

ALWAYS_INLINE double pow_double(double x, double y) {
    double tail, logarithm = if_in_domain_double(fabs(x), long_logarithm(fabs(x), &tail));
    double product = y * logarithm;
    tail = MULTIPLY_ADD(y, tail, product_error_double(y, logarithm, product));
    bool is_beyond = fabs(product) > EXP_LIMIT_double;
    double size =
        scaled_exp_double(1, is_beyond ? copysign(EXP_LIMIT_double, product) : product, is_beyond ? 0 : tail);
    return with_sign_double(size, x, y);
}

#endif

/* The functions of elementary.h for one type T. IS_DOUBLE is defined if T is double. */

ALWAYS_INLINE BITS TYPED(bits_of)(T x) {
    BITS bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

ALWAYS_INLINE T TYPED(from_bits)(BITS bits) {
    T x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* A power is signed, and wraps. */
ALWAYS_INLINE T TYPED(power_of_two)(BITS power) {
    return FROM_BITS((power + EXPONENT_BIAS) << FRACTION_BITS);
}

/* Horner's rule on every `step`th term from `first`. */
ALWAYS_INLINE T TYPED(horner)(T x, const T *terms, int count, int first, int step) {
    int last = first + (count - 1 - first) / step * step;
    T sum = terms[last];
    UNROLLED for (int i = last - step; i >= first; i -= step) {
        sum = MULTIPLY_ADD(x, sum, terms[i]);
    }
    return sum;
}

/* In a long polynomial the even and the odd terms are two chains, whose steps overlap. */
ALWAYS_INLINE T TYPED(polynomial)(T x, const T *terms, int count) {
    if (count < 7)
        return TYPED(horner)(x, terms, count, 0, 1);
    T odd = TYPED(horner)(x * x, terms, count, 1, 2), even = TYPED(horner)(x * x, terms, count, 2, 2);
    return MULTIPLY_ADD(x, MULTIPLY_ADD(x, even, odd), terms[0]);
}

/* What the rounded `product` of a and b lacks. Without FMA, it is found from their halves, as by Dekker. */
ALWAYS_INLINE T TYPED(product_error)(T a, T b, T product) {
#ifdef HAS_FMA
    return MULTIPLY_ADD(a, b, -product);
#else
    const BITS upper = ~(BITS)0 << (FRACTION_BITS / 2 + 1);
    T a_high = FROM_BITS(BITS_OF(a) & upper), b_high = FROM_BITS(BITS_OF(b) & upper);
    T a_low = a - a_high, b_low = b - b_high;
    return a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low;
#endif
}

/* |x|, but no more than `limit`. */
ALWAYS_INLINE T TYPED(size_up_to)(T x, T limit) {
    return limit < fabs(x) ? limit : fabs(x);
}

/* Scales both by a power of two, so that their squares neither overflow nor vanish. */
ALWAYS_INLINE T TYPED(hypot)(T x, T y) {
    const T large = BY_TYPE(0x1p50F, 0x1p500), shrink = BY_TYPE(0x1p-88F, 0x1p-600);
    T size = fabs(x) + fabs(y);
    T scale = size > large ? shrink : size < 1 / large ? 1 / shrink : 1;
    T a = x * scale, b = y * scale, inverse = FROM_BITS(2 * BITS_OF(1) - BITS_OF(scale));
    T length = sqrt(MULTIPLY_ADD(a, a, b * b)) * inverse;
    const T across = fabs(x), down = fabs(y);
    return ((across == (T)INFINITY) | (down == (T)INFINITY)) ? (T)INFINITY : length;
}

#include "typed_exponential.h"
#include "typed_logarithm.h"
#include "typed_trigonometry.h"

#undef T
#undef BITS
#undef IS_DOUBLE

/* The circular functions and their inverses, for one type T. See elementary.h. */
#include "far_angle.h"

/* An angle, as so many quarter turns, of which two bits count, and a rest of up to an eighth of a turn. */
typedef struct {
    BITS quarters;
    T rest;
} TYPED(angle);

/* Up to here an angle is **near**. Any other takes a branch and a call, which keeps a loop from being
 * vectorised, so the pointwise loops look for those first. */
static const T TYPED(NEAR_ANGLE) = BY_TYPE(0x1p13F, 0x1p26);

static inline bool TYPED(are_near)(const T *angles, int64_t count) {
    BITS gaps = 0; /* the sign of one is set if its angle is far */
#pragma omp simd reduction(| : gaps)
    for (int64_t i = 0; i < count; i++)
        gaps |= BITS_OF(TYPED(NEAR_ANGLE)) - BITS_OF(fabs(angles[i]));
    return !(gaps >> SIGN_BIT);
}

/* Subtracts multiples of pi / 2 in parts, whose products are exact or negligible, as by Cody and Waite. They
 * are all positive, so that a zero keeps its sign. */
ALWAYS_INLINE TYPED(angle) TYPED(near_angle)(T x) {
    static const T parts[] = {
    /* clang-format off */
#if defined(HAS_FMA) && defined(IS_DOUBLE)
        0x1.921fb54442d18p+0, 0x1.1a62633145c06p-54, 0x1.c1cd129024e09p-107
#elif defined(HAS_FMA)
        0x1.921fb4p+0F, 0x1.4442dp-24F, 0x1.84698ap-48F
#elif defined(IS_DOUBLE)
        0x1.921fb54p+0, 0x1.10b461p-30, 0x1.a62633p-58, 0x1.45c06e0e68948p-86
#else
        0x1.92p+0F, 0x1.fb4p-12F, 0x1.444p-24F, 0x1.68c234p-39F
#endif
        /* clang-format on */
    };
    T shifted = MULTIPLY_ADD(x, (T)M_2_PI, ROUNDER), whole = shifted - ROUNDER;
    UNROLLED for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        x = MULTIPLY_ADD(whole, -parts[i], x);
    }
    return (TYPED(angle)){BITS_OF(shifted), x};
}

ALWAYS_INLINE TYPED(angle) TYPED(any_angle)(T x) {
    if (!(fabs(x) > TYPED(NEAR_ANGLE)))
        return TYPED(near_angle)(x);
    unsigned quarters;
    T rest = (T)far_angle(fabs(x), &quarters);
    return x < 0 ? (TYPED(angle)){0 - quarters, -rest} : (TYPED(angle)){quarters, rest};
}

ALWAYS_INLINE T TYPED(sine_of_rest)(T r) {
    /* sin(r) / r, in r^2 */
    static const T terms[] = {
    /* clang-format off */
#ifdef IS_DOUBLE
        1, -0.1666666666666663, 0.008333333333321848, -0.00019841269829358438, 2.755731353534198e-06,
        -2.505073335162737e-08, 1.5895341877678445e-10
#else
        1, -0.166666552F, 0.00833218638F, -0.000195175759F
#endif
        /* clang-format on */
    };
    return r * POLYNOMIAL(r * r, terms);
}

ALWAYS_INLINE T TYPED(cosine_of_rest)(T r) {
    /* in r^2 */
    static const T terms[] = {
    /* clang-format off */
#ifdef IS_DOUBLE
        1, -0.5, 0.04166666666666659, -0.0013888888888872238, 2.4801587288350254e-05, -2.7557314035699075e-07,
        2.0875681372735817e-09, -1.1357527021897706e-11
#else
        1, -0.5F, 0.0416666456F, -0.0013887306F, 2.44316507e-05F
#endif
        /* clang-format on */
    };
    return POLYNOMIAL(r * r, terms);
}

/* Negates x if the lowest bit of `flag` is set. */
ALWAYS_INLINE T TYPED(negated_if)(T x, BITS flag) {
    return FROM_BITS(BITS_OF(x) ^ flag << SIGN_BIT);
}

/* The first if the lowest bit of `flag` is set, and else the second. */
ALWAYS_INLINE T TYPED(either)(BITS flag, T first, T second) {
    return FROM_BITS(BITS_OF(second) ^ ((BITS_OF(first) ^ BITS_OF(second)) & (0 - (flag & 1))));
}

ALWAYS_INLINE T TYPED(sin_of)(TYPED(angle) a) {
    T size = TYPED(either)(a.quarters, TYPED(cosine_of_rest)(a.rest), TYPED(sine_of_rest)(a.rest));
    return TYPED(negated_if)(size, a.quarters >> 1);
}

ALWAYS_INLINE T TYPED(cos_of)(TYPED(angle) a) {
    return TYPED(sin_of)((TYPED(angle)){a.quarters + 1, a.rest});
}

ALWAYS_INLINE T TYPED(tan_of)(TYPED(angle) a) {
    T sine = TYPED(sine_of_rest)(a.rest), cosine = TYPED(cosine_of_rest)(a.rest);
    T ratio = TYPED(either)(a.quarters, cosine, sine) / TYPED(either)(a.quarters, sine, cosine);
    return TYPED(negated_if)(ratio, a.quarters);
}

ALWAYS_INLINE T TYPED(sin)(T x) {
    return TYPED(sin_of)(TYPED(any_angle)(x));
}

ALWAYS_INLINE T TYPED(cos)(T x) {
    return TYPED(cos_of)(TYPED(any_angle)(x));
}

ALWAYS_INLINE T TYPED(tan)(T x) {
    return TYPED(tan_of)(TYPED(any_angle)(x));
}

/* eighths * pi / 4 + x + tail. The first part of pi / 4 is short, so that its product is exact. */
ALWAYS_INLINE T TYPED(add_eighths)(T eighths, T x, T tail) {
    const T high = BY_TYPE(0x1.921fb8p-1F, 0x1.921fb54442d18p-1);
    const T low = BY_TYPE(-0x1.5dde98p-24F, 0x1.1a62633145c07p-55);
    return MULTIPLY_ADD(eighths, high, x + MULTIPLY_ADD(eighths, low, tail));
}

/* `x` if the sign of `test` is set, and else 0. With a comparison, GCC would divide once for each outcome. */
ALWAYS_INLINE T TYPED(if_negative)(T test, T x) {
    return FROM_BITS(BITS_OF(x) & (0 - (BITS_OF(test) >> SIGN_BIT)));
}

/* The angle of (side * x, y), where x and y are not negative. The point is first turned back by
 * the nearest multiple of pi / 4. */
ALWAYS_INLINE T TYPED(direction)(T y, T x, T side) {
    /* (atan(t) / t - 1) / t^2, in t^2, for |t| up to 1/2 */
    static const T terms[] = {
    /* clang-format off */
#ifdef IS_DOUBLE
        -0.33333333333332993, 0.19999999999905768, -0.14285714276600064, 0.11111110668191095,
        -0.09090896443143952, 0.07692076807543323, -0.06663838308313046, 0.058584751724082014,
        -0.051227456112899535, 0.04188471474460657, -0.027464974760219026, 0.010136886583379695
#else
        -0.33333236F, 0.199942946F, -0.141758442F, 0.101640046F, -0.0513915084F
#endif
        /* clang-format on */
    };
    T flat = x - (y + y), steep = y - (x + x); /* negative above 27 degrees; below 63 */
    T t = side * (TYPED(if_negative)(steep, y) - TYPED(if_negative)(flat, x)) /
          (TYPED(if_negative)(steep, x) + TYPED(if_negative)(flat, y));
    T from_top = TYPED(if_negative)(flat, 1) - TYPED(if_negative)(steep, 1) - 1; /* in eighths */
    return TYPED(add_eighths)(2 + side * from_top, t, t * t * t * POLYNOMIAL(t * t, terms));
}

ALWAYS_INLINE T TYPED(atan)(T x) {
    return x != x ? x : copysign(TYPED(direction)(fabs(x), 1, 1), x);
}

ALWAYS_INLINE T TYPED(atan2)(T y, T x) {
    T scale = fabs(x) + fabs(y) == (T)INFINITY ? (T)0.25 : 1, up = fabs(y) * scale, across = fabs(x) * scale;
    bool is_tie = up == across; /* as two zeros and two infinities are, which have no ratio */
    T size = TYPED(direction)(is_tie ? (up == 0 ? (T)0 : 1) : up, is_tie ? 1 : across, copysign((T)1, x));
    return ((x != x) | (y != y)) ? x + y : copysign(size, y);
}

/* asin(t) for t up to 1/2, and above that half of acos(t), as the sum of the result and `tail`. */
ALWAYS_INLINE T TYPED(arc)(T t, T *tail) {
    /* (asin(s) / s - 1) / s^2, in s^2 */
    static const T terms[] = {
    /* clang-format off */
#ifdef IS_DOUBLE
        0.16666666666665378, 0.0750000000034368, 0.04464285682318058, 0.030381959339514864,
        0.022371753372935663, 0.017359773028884987, 0.013884580993217809, 0.01217339108093454,
        0.0065103658257744, 0.01957527848611568, -0.016296311562929346, 0.0319605673002558
#else
        0.166667536F, 0.0749524981F, 0.0454764478F, 0.0241497159F, 0.042216301F
#endif
        /* clang-format on */
    };
    T half_gap = (1 - t) / 2, square = half_gap < t * t ? half_gap : t * t, root = sqrt(half_gap);
    T s = root < t ? root : t;
    *tail = s * square * POLYNOMIAL(square, terms);
    return s;
}

ALWAYS_INLINE T TYPED(asin)(T x) {
    T tail, t = fabs(x) > 1 ? (T)NAN : fabs(x), s = TYPED(arc)(t, &tail), factor = t > (T)0.5 ? -2 : 1;
    return copysign(TYPED(add_eighths)(t > (T)0.5 ? 2 : 0, factor * s, factor * tail), x);
}

ALWAYS_INLINE T TYPED(acos)(T x) {
    T tail, t = fabs(x) > 1 ? (T)NAN : fabs(x), s = TYPED(arc)(t, &tail), sign = copysign((T)1, x);
    T factor = (t > (T)0.5 ? (T)2 : -1) * sign;
    return TYPED(add_eighths)(t > (T)0.5 ? 2 - 2 * sign : 2, factor * s, factor * tail);
}

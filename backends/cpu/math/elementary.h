/* Moth's own exp, log, sin and the rest, for float and double. In what follows this header they replace those
 * of <tgmath.h>.
 *
 * They have no branches, tables or calls, so a loop inlines and vectorises them with any compiler and C
 * library. They use only operations that IEEE 754 defines to the last bit, so without FMA they give the same
 * bits everywhere. Each is within 5 units in the last place, most within 2, and treats zeros, infinities and
 * NaN as C does.
 *
 * A polynomial has the least greatest relative error on its range, given coefficients that its type holds. */
#ifndef MOTH_ELEMENTARY_H
#define MOTH_ELEMENTARY_H

#include "arithmetic.h"
#include "common/scalar.h"

#include <float.h>
#include <stdbool.h>

/* In the typed headers, T is float or double, and BITS an unsigned integer of its size. */
#define BY_TYPE(narrow, wide) _Generic((T)0, float : (narrow), default : (wide))
#define FRACTION_BITS BY_TYPE(23, 52)
#define EXPONENT_BIAS BY_TYPE(127, 1023)
#define SIGN_BIT BY_TYPE(31, 63)
#define LEAST_NORMAL BY_TYPE(FLT_MIN, DBL_MIN)
#define BITS_OF(x) TYPED(bits_of)(x)
#define FROM_BITS(bits) TYPED(from_bits)(bits)

/* The last place of a sum with this is 1, so its low bits are the other term, rounded to an integer. */
#define ROUNDER BY_TYPE(0x1.8p23F, 0x1.8p52)

/* `terms` is an array of coefficients, from the constant one up. */
#define POLYNOMIAL(x, terms) TYPED(polynomial)(x, terms, (int)(sizeof(terms) / sizeof(T)))

#define T float
#define BITS uint32_t
#include "typed_elementary.h"

#define T double
#define BITS uint64_t
#define IS_DOUBLE
#include "typed_elementary.h"

#include "gaussian.h"
#include "power.h"

#undef exp
#undef expm1
#undef log
#undef log1p
#undef log2
#undef log10
#undef pow
#undef hypot
#undef sin
#undef cos
#undef tan
#undef asin
#undef acos
#undef atan
#undef atan2
#undef sinh
#undef cosh
#undef tanh
#undef asinh
#undef acosh
#undef atanh
#undef erf
#undef erfc

#define FOR_TYPE_OF(x, name) _Generic(x, float : name##_float, default : name##_double)
#define exp(x) FOR_TYPE_OF(x, exp)(x)
#define expm1(x) FOR_TYPE_OF(x, expm1)(x)
#define log(x) FOR_TYPE_OF(x, log)(x)
#define log1p(x) FOR_TYPE_OF(x, log1p)(x)
#define log2(x) FOR_TYPE_OF(x, log2)(x)
#define log10(x) FOR_TYPE_OF(x, log10)(x)
#define pow(x, y) FOR_TYPE_OF((x) + (y), pow)(x, y)
#define hypot(x, y) FOR_TYPE_OF((x) + (y), hypot)(x, y)
#define sin(x) FOR_TYPE_OF(x, sin)(x)
#define cos(x) FOR_TYPE_OF(x, cos)(x)
#define tan(x) FOR_TYPE_OF(x, tan)(x)
#define asin(x) FOR_TYPE_OF(x, asin)(x)
#define acos(x) FOR_TYPE_OF(x, acos)(x)
#define atan(x) FOR_TYPE_OF(x, atan)(x)
#define atan2(y, x) FOR_TYPE_OF((x) + (y), atan2)(y, x)
#define sinh(x) FOR_TYPE_OF(x, sinh)(x)
#define cosh(x) FOR_TYPE_OF(x, cosh)(x)
#define tanh(x) FOR_TYPE_OF(x, tanh)(x)
#define asinh(x) FOR_TYPE_OF(x, asinh)(x)
#define acosh(x) FOR_TYPE_OF(x, acosh)(x)
#define atanh(x) FOR_TYPE_OF(x, atanh)(x)
#define erf(x) FOR_TYPE_OF(x, erf)(x)
#define erfc(x) FOR_TYPE_OF(x, erfc)(x)

#endif

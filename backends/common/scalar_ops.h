/* The scalar function of each pointwise op, for all backends. The file that includes this one defines
 *
 *     ANY_OP(name, operands, result)           for floats and integers
 *     SPLIT_OP(name, operands, real, integer)  likewise, with a result for each
 *     FLOAT_OP(name, operands, result)         for floats
 *     TEST_OP(name, operands, result)          for floats and integers, giving a bool
 *
 * The operands are a, b and c and the parameters p, q and r, in schema order, all of the type T in which the
 * op computes. The maths functions are generic: by macros in C, and by overloading in CUDA. */

/* These call a function that IEEE 754 does not define to the last bit. The including file may tell them
 * apart: a circular op is sin, cos or tan, and a special op has branches, so it is not vectorised. */
#ifndef MATH_OP
#define MATH_OP FLOAT_OP
#define CIRCULAR_OP FLOAT_OP
#define SPECIAL_OP FLOAT_OP
#define SPLIT_MATH_OP SPLIT_OP
#endif

/* On integers these wrap around, and unsigned ones give the same bits. CUDA has no -fwrapv, and so needs
 * those. */
#ifndef WRAPPING_OP
#define WRAPPING_OP ANY_OP
#endif

/* The normal distribution, unless the including file has its own. These two stay defined. */
#ifndef NORMAL_CDF
#define NORMAL_CDF(x) ((1 + erf((x) * (T)M_SQRT1_2)) / 2)
#define NORMAL_DENSITY(x) ((T)(M_2_SQRTPI * M_SQRT1_2 / 2) * exp((x) * (x) / -2))
#endif

/* GELU's approximation of the normal distribution: (1 + tanh(u)) / 2 is the sigmoid of 2u. */
#define ROUGH_SLOPE(x, cubic) ((T)(M_2_SQRTPI * M_SQRT2) * (1 + (T)((cubic)*0.044715) * (x) * (x)))
#define ROUGH_CDF(x) (1 / (1 + exp(-(x)*ROUGH_SLOPE(x, 1))))
#define ROUGH_DENSITY(x) (ROUGH_CDF(x) * (1 - ROUGH_CDF(x)) * ROUGH_SLOPE(x, 3))

/* x to the power of 1.5. As for pow, that of minus infinity is infinity. */
#define ROOT_CUBED(x) ((x) == -(T)INFINITY ? -(x) : (x)*sqrt(x))

/* The shape rule of such an op refuses floats. */
#define INTEGER_OP(name, operands, result) SPLIT_OP(name, operands, a, result)

/* clang-format off */
SPLIT_OP(abs, 1, fabs(a), a < 0 ? (T)(0 - (uint64_t)a) : a)
WRAPPING_OP(neg, 1, -a)
ANY_OP(sign, 1, (T)((a > 0) - (a < 0)))
WRAPPING_OP(square, 1, a * a)
ANY_OP(relu, 1, a < 0 ? 0 : a)
SPLIT_OP(floor, 1, floor(a), a)
SPLIT_OP(ceil, 1, ceil(a), a)
SPLIT_OP(round, 1, rint(a), a)
SPLIT_OP(trunc, 1, trunc(a), a)
FLOAT_OP(sqrt, 1, sqrt(a))
FLOAT_OP(rsqrt, 1, 1 / sqrt(a))
FLOAT_OP(reciprocal, 1, 1 / a)
WRAPPING_OP(pow_3, 1, a * a * a)
SPLIT_OP(pow_minus_1, 1, 1 / a, integer_power(a, -1))
SPLIT_OP(pow_minus_2, 1, 1 / (a * a), integer_power(a, -2))
FLOAT_OP(pow_1_5, 1, ROOT_CUBED(a))
FLOAT_OP(pow_minus_1_5, 1, 1 / ROOT_CUBED(a))
FLOAT_OP(pow_minus_2_5, 1, 1 / (ROOT_CUBED(a) * fabs(a)))
MATH_OP(exp, 1, exp(a))
MATH_OP(expm1, 1, expm1(a))
MATH_OP(log, 1, log(a))
MATH_OP(log1p, 1, log1p(a))
MATH_OP(log2, 1, log2(a))
MATH_OP(log10, 1, log10(a))
CIRCULAR_OP(sin, 1, sin(a))
CIRCULAR_OP(cos, 1, cos(a))
CIRCULAR_OP(tan, 1, tan(a))
MATH_OP(asin, 1, asin(a))
MATH_OP(acos, 1, acos(a))
MATH_OP(atan, 1, atan(a))
MATH_OP(sinh, 1, sinh(a))
MATH_OP(cosh, 1, cosh(a))
MATH_OP(tanh, 1, tanh(a))
MATH_OP(asinh, 1, asinh(a))
MATH_OP(acosh, 1, acosh(a))
MATH_OP(atanh, 1, atanh(a))
MATH_OP(erf, 1, erf(a))
MATH_OP(erfc, 1, erfc(a))
MATH_OP(erfinv, 1, float_erfinv(a, sizeof(T) == sizeof(float) ? 2 : 3))
FLOAT_OP(lgamma, 1, float_lgamma(a))
SPECIAL_OP(digamma, 1, float_digamma(a))
MATH_OP(sigmoid, 1, 1 / (1 + exp(-a)))
MATH_OP(silu, 1, a / (1 + exp(-a)))
FLOAT_OP(leaky_relu, 1, a > 0 ? a : p * a)
MATH_OP(elu, 1, a > 0 ? a : p * expm1(a))
MATH_OP(gelu, 1, a * NORMAL_CDF(a))
MATH_OP(gelu_tanh, 1, a * ROUGH_CDF(a))
MATH_OP(softplus, 1, a * p > q ? a : log1p(exp(a * p)) / p)
ANY_OP(hardtanh, 1, a < p ? p : a > q ? q : a)
SPLIT_OP(nan_to_num, 1, a != a ? p : a == (T)INFINITY ? q : a == -(T)INFINITY ? r : a, a)
TEST_OP(isnan, 1, a != a)
TEST_OP(isinf, 1, (a == a) & (a - a != 0))
TEST_OP(isfinite, 1, a - a == 0)
TEST_OP(logical_not, 1, a == 0)

WRAPPING_OP(add, 2, a + p * b)
WRAPPING_OP(sub, 2, a - p * b)
WRAPPING_OP(mul, 2, a * b)
FLOAT_OP(div, 2, a / b)
SPLIT_MATH_OP(pow, 2, pow(a, b), integer_power(a, b))
SPLIT_OP(remainder, 2, float_remainder(a, b), integer_remainder(a, b))
SPLIT_OP(floor_divide, 2, float_floor_divide(a, b), integer_floor_divide(a, b))
SPLIT_OP(fmod, 2, fmod(a, b), b == -1 ? 0 : a % b)
MATH_OP(atan2, 2, atan2(a, b))
MATH_OP(hypot, 2, hypot(a, b))
FLOAT_OP(copysign, 2, copysign(a, b == b ? b : 1)) /* the sign of 0 / 0 differs by processor */
MATH_OP(logaddexp, 2, LARGER(a, b) + log1p(exp(a == b ? 0 : -fabs(a - b))))
MATH_OP(xlogy, 2, a * log(((a == 0) & (b == b)) ? 1 : b))
INTEGER_OP(bitwise_and, 2, a & b)
INTEGER_OP(bitwise_or, 2, a | b)
INTEGER_OP(bitwise_xor, 2, a ^ b)
INTEGER_OP(bitwise_left_shift, 2, (uint64_t)b < 64 ? (uint64_t)a << b : 0)
INTEGER_OP(bitwise_right_shift, 2, (int64_t)a >> ((uint64_t)b < 64 ? b : 63))
ANY_OP(maximum, 2, LARGER(a, b))
ANY_OP(minimum, 2, SMALLER(a, b))
FLOAT_OP(relu_backward, 2, b <= 0 ? 0 : a)
FLOAT_OP(tanh_backward, 2, a * (1 - b * b))
FLOAT_OP(sigmoid_backward, 2, a * b * (1 - b))
MATH_OP(gelu_backward, 2, a * (NORMAL_CDF(b) + b * NORMAL_DENSITY(b)))
MATH_OP(gelu_tanh_backward, 2, a * (ROUGH_CDF(b) + b * ROUGH_DENSITY(b)))
TEST_OP(eq, 2, a == b)
TEST_OP(ne, 2, a != b)
TEST_OP(lt, 2, a < b)
TEST_OP(le, 2, a <= b)
TEST_OP(gt, 2, a > b)
TEST_OP(ge, 2, a >= b)
TEST_OP(logical_and, 2, (a != 0) & (b != 0))
TEST_OP(logical_or, 2, (a != 0) | (b != 0))
TEST_OP(logical_xor, 2, (a != 0) ^ (b != 0))

ANY_OP(where, 3, a != 0 ? b : c)
ANY_OP(clamp, 3, SMALLER(LARGER(a, b), c))
FLOAT_OP(lerp, 3, c < (T)0.5 ? a + c * (b - a) : b - (1 - c) * (b - a))
ANY_OP(masked_fill, 3, b != 0 ? c : a)
/* clang-format on */

#undef INTEGER_OP
#undef ROOT_CUBED
#undef ROUGH_SLOPE
#undef ROUGH_CDF
#undef ROUGH_DENSITY
#undef ANY_OP
#undef WRAPPING_OP
#undef SPLIT_OP
#undef FLOAT_OP
#undef TEST_OP
#undef MATH_OP
#undef CIRCULAR_OP
#undef SPECIAL_OP
#undef SPLIT_MATH_OP

/* Arithmetic on single elements, written so that C and CUDA can both compile it. */
#ifndef MOTH_SCALAR_H
#define MOTH_SCALAR_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define SCALAR static inline __host__ __device__
#else
#define SCALAR static inline
#endif

SCALAR uint32_t float_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

SCALAR float float_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

SCALAR float bfloat16_to_float(uint16_t x) {
    return float_from_bits((uint32_t)x << 16);
}

/* Both narrowing conversions round to the nearest, and ties to even. */
SCALAR uint16_t bfloat16_from_float(float x) {
    uint32_t bits = float_bits(x);
    return (uint16_t)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

SCALAR float float16_to_float(uint16_t x) {
    uint32_t sign = (uint32_t)(x & 0x8000) << 16, rest = x & 0x7fff;
    if (rest < 0x400) /* subnormal: a count of 2^-24 */
        return float_from_bits(sign | float_bits((float)rest * 0x1p-24F));
    uint32_t rebias = rest >= 0x7c00 ? 255 - 31 : 127 - 15;
    return float_from_bits(sign | ((rest << 13) + (rebias << 23)));
}

SCALAR uint16_t float16_from_float(float x) {
    uint32_t sign = float_bits(x) >> 16 & 0x8000, rest = float_bits(x) & 0x7fffffff;
    if (rest >= float_bits(65520.0F))
        return (uint16_t)(sign | (x != x ? 0x7e00 : 0x7c00));
    /* Beside 0.5, a float's last place is 2^-24, so the sum rounds a subnormal. */
    if (rest < float_bits(0x1p-14F))
        return (uint16_t)(sign | (float_bits(float_from_bits(rest) + 0.5F) - float_bits(0.5F)));
    return (uint16_t)(sign | (rest - ((127 - 15) << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}

/* Drops the fraction. C leaves the other cases undefined; here NaN gives 0, and the rest saturate. */
SCALAR int64_t integer_from_float(double x) {
    return x != x ? 0 : x >= 0x1p63 ? INT64_MAX : x <= -0x1p63 ? INT64_MIN : (int64_t)x;
}

/* The remainders take the sign of the divisor, as Lua's do. An integer divisor is not 0. */
SCALAR double float_remainder(double a, double b) {
    double rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

SCALAR double float_floor_divide(double a, double b) {
    if (b == 0)
        return a / b;
    double rest = fmod(a, b);
    return rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}

SCALAR int64_t integer_remainder(int64_t a, int64_t b) {
    int64_t rest = b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

SCALAR int64_t integer_floor_divide(int64_t a, int64_t b) {
    return b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

SCALAR int64_t integer_power(int64_t base, int64_t exponent) {
    if (exponent < 0 && base != 1 && base != -1)
        return 0;
    uint64_t result = 1, factor = (uint64_t)base;
    for (uint64_t rest = (uint64_t)exponent; rest; rest >>= 1, factor *= factor)
        result *= rest & 1 ? factor : 1;
    return (int64_t)result;
}

/* A NaN on either side is the result. The tests are added: where one of these takes another's result, GCC
 * would turn `|` into branches, which it cannot vectorise. */
#define LARGER(a, b) ((((a) > (b)) + ((a) != (a))) ? (a) : (b))
#define SMALLER(a, b) ((((a) < (b)) + ((a) != (a))) ? (a) : (b))

#endif

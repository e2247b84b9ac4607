/* The special functions of scalar_ops.h, for C and CUDA. They are made of whichever exp, log, tan, erf and
 * erfc the including file has. */
#ifndef MOTH_SPECIAL_H
#define MOTH_SPECIAL_H

#include "scalar.h"

/* A CPU's loop is vectorised only with all of its function inside it. */
#ifdef __CUDACC__
#define INLINED SCALAR
#else
#define INLINED SCALAR __attribute__((always_inline))
#endif

/* The C library's lgamma writes a global variable, so threads cannot share it. Windows has no other. */
SCALAR double float_lgamma(double x) {
#if defined(__CUDA_ARCH__) || defined(_WIN32)
    return lgamma(x);
#else
    int sign;
    return lgamma_r(x, &sign);
#endif
}

/* Reflects a negative x, raises it to 10 by the recurrence, and there sums the asymptotic series. */
SCALAR double float_digamma(double x) {
    if (x <= 0 && x == floor(x))
        return x == 0 ? -1 / x : (double)NAN;
    double total = x < 0 ? -M_PI / tan(M_PI * (x - rint(x))) : 0;
    x = x < 0 ? 1 - x : x;
    while (x < 10)
        total -= 1 / x++;
    double z = 1 / (x * x), tail = 1.0 / 240 - z * (1.0 / 132 - z * (691.0 / 32760 - z / 12));
    return total + log(x) - 0.5 / x - z * (1.0 / 12 - z * (1.0 / 120 - z * (1.0 / 252 - z * tail)));
}

/* A step of Halley's method, which triples the digits. */
INLINED double refine_erfinv(double x, double size) {
    double below = erf(x) - size, above = (1 - size) - erfc(x), excess = size < 0.5 ? below : above;
    return x - excess / (M_2_SQRTPI * exp(-x * x) + x * excess);
}

/* Refines Winitzki's estimate by two or three steps. */
INLINED double float_erfinv(double y, int steps) {
    const double a = 0.147;
    double size = fabs(y), logarithm = log((1 - size) * (1 + size)), middle = 2 / (M_PI * a) + logarithm / 2;
    double x = size < 0.001 ? size / M_2_SQRTPI : sqrt(sqrt(middle * middle - logarithm / a) - middle);
    x = refine_erfinv(refine_erfinv(x, size), size);
    x = steps > 2 ? refine_erfinv(x, size) : x;
    return size == 1 ? y * (double)INFINITY : copysign(x, y);
}

#endif

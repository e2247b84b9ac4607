/* Adam's update of one element, written so that C and CUDA can both compile it. */
#ifndef MOTH_ADAM_H
#define MOTH_ADAM_H

#include "moth.h"
#include "scalar.h"

#include <float.h>

typedef struct adam_factors {
    double step_size, beta1, beta2, correction, eps;
    double decay;  /* the share of the parameter that is added to its gradient */
    double shrink; /* what AdamW multiplies the parameter by instead */
} adam_factors;

/* By squaring, as the bits of pow depend on the C library. */
static inline double whole_power(double base, int64_t exponent) {
    double result = 1;
    for (; exponent > 0; exponent /= 2) {
        result *= exponent % 2 ? base : 1;
        base *= base;
    }
    return result;
}

/* From the arguments of adam_step_, on the host. */
static inline adam_factors adam_factors_of(const moth_value *args) {
    int64_t step = args[4].integer;
    double lr = args[5].real, weight_decay = args[9].real;
    bool decoupled = args[10].boolean;
    adam_factors factors;
    factors.beta1 = args[6].real;
    factors.beta2 = args[7].real;
    factors.eps = args[8].real;
    factors.step_size = lr / (1 - whole_power(factors.beta1, step));
    factors.correction = 1 / sqrt(1 - whole_power(factors.beta2, step));
    factors.decay = decoupled ? 0 : weight_decay;
    factors.shrink = decoupled ? 1 - lr * weight_decay : 1;
    return factors;
}

/* Defines adam_update_float and adam_update_double. The averages of a weight whose gradient stays 0 decay
 * into subnormals, which are slow; they become 0. */
/* NOLINTBEGIN(bugprone-macro-parentheses): T is a type */
#define DEFINE_ADAM_UPDATE(T, square_root, smallest_normal)                                                  \
    SCALAR void adam_update_##T(T *param, T grad, T *average, T *average_square, adam_factors factors) {     \
        T g = grad + (T)factors.decay * *param;                                                              \
        T m = *average + (T)(1 - factors.beta1) * (g - *average);                                            \
        T v = (T)factors.beta2 * *average_square + (T)(1 - factors.beta2) * g * g;                           \
        m = ((m < (smallest_normal)) & (-m < (smallest_normal))) ? 0 : m;                                    \
        v = v < (smallest_normal) ? 0 : v;                                                                   \
        *param = (T)factors.shrink * *param -                                                                \
                 (T)factors.step_size * m / (square_root(v) * (T)factors.correction + (T)factors.eps);       \
        *average = m;                                                                                        \
        *average_square = v;                                                                                 \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

DEFINE_ADAM_UPDATE(float, sqrtf, FLT_MIN)
DEFINE_ADAM_UPDATE(double, sqrt, DBL_MIN)

#undef DEFINE_ADAM_UPDATE

#endif

/* How a line of scalar_ops.h becomes a loop over elements of the type T. */
#ifndef MOTH_MAP_LOOPS_H
#define MOTH_MAP_LOOPS_H

#include "cpu/cpu.h"
#include "cpu/math/elementary.h"
#include "loops.h"
#include "simd.h"

#include "common/special.h"

#undef NORMAL_CDF
#undef NORMAL_DENSITY
#define NORMAL_CDF(x) FOR_TYPE_OF(x, normal_cdf)(x)
#define NORMAL_DENSITY(x) FOR_TYPE_OF(x, normal_density)(x)

/* A loop stays for its own op, and for the kernels that borrow it. */
#define IS_LOOP(name, other) (POINTWISE_##name == POINTWISE_##other)
#define OR_KEPT_FORM(name, op, index, condition, function) || (KEEPS_OP(#op) && IS_LOOP(name, function))
#define KEEPS_LOOP(name) (KEEPS_OP(#name) || IS_LOOP(name, add) EACH_FORM(OR_KEPT_FORM, name))
#define LIST_LOOP(name, ...) .pointwise[POINTWISE_##name] = KEEPS_LOOP(name) ? TYPED(map_##name) : NULL,

#define LOOP_START(function, operands, Out)                                                                  \
    static void TYPED(function)(void *output, const void *const *in, const void *parameters,                 \
                                int64_t count) {                                                             \
        __typeof__(Out) *out = output;                                                                       \
        const T *first = in[0], *second = in[(operands) > 1], *third = in[(operands)-1];                     \
        const T *given = parameters, p = given[0], q = given[1], r = given[2];

#define LOOP_STEP(index, Out, result)                                                                        \
    const T a = first[index], b = second[index], c = third[index];                                           \
    (void)b, (void)c, (void)p, (void)q, (void)r;                                                             \
    out[index] = (Out)(result)

#define POINTWISE_LOOP(function, operands, Out, result)                                                      \
    LOOP_START(function, operands, Out)                                                                      \
    _Pragma("omp simd") for (int64_t i = 0; i < count; i++) {                                                \
        LOOP_STEP(i, Out, result);                                                                           \
    }                                                                                                        \
    }

#define SCALAR_LOOP(function, operands, result)                                                              \
    LOOP_START(function, operands, T)                                                                        \
    for (int64_t i = 0; i < count; i++) {                                                                    \
        LOOP_STEP(i, T, result);                                                                             \
    }                                                                                                        \
    }

/* For a long formula, whose scalar tail would cost both code and time. */
#define VECTOR_LOOP(function, operands, result)                                                              \
    LOOP_START(function, operands, T)                                                                        \
    const int64_t whole = count & -(int64_t)(VECTOR_BYTES / sizeof(T));                                      \
    _Pragma("omp simd") for (int64_t i = 0; i < whole; i++) {                                                \
        LOOP_STEP(i, T, result);                                                                             \
    }                                                                                                        \
    if (whole < count)                                                                                       \
        run_tail(TYPED(function), output, in, operands, parameters, count, sizeof(T));                       \
    }

#define MATH_LOOP(name, operands, result) VECTOR_LOOP(map_##name, operands, result)
#define SPECIAL_LOOP(name, operands, result) SCALAR_LOOP(map_##name, operands, result)

/* Runs the elements after the last whole vector as one more. */
__attribute__((noinline, unused)) static void run_tail(pointwise_loop loop, char *out, const void *const *in,
                                                       int operands, const void *parameters, int64_t count,
                                                       size_t size) {
    size_t end = (size_t)count * size, start = end - end % VECTOR_BYTES;
    _Alignas(VECTOR_BYTES) char padded[MAX_OPERANDS][VECTOR_BYTES] = {0};
    for (int i = 0; i < operands; i++)
        memcpy(padded[i], (const char *)in[i] + start, end - start);
    loop(padded[0], (const void *[]){padded[0], padded[1], padded[2]}, parameters,
         (int64_t)(VECTOR_BYTES / size));
    memcpy(out + start, padded[0], end - start);
}

/* A stretch of near angles takes the vector loop, and any other the scalar one, which gives the same bits. */
#define CIRCULAR_LOOP(name, operands, result)                                                                \
    SCALAR_LOOP(far_##name, 1, result)                                                                       \
    VECTOR_LOOP(near_##name, 1, TYPED(name##_of)(TYPED(near_angle)(a)))                                      \
    static void TYPED(map_##name)(void *out, const void *const *in, const void *parameters, int64_t count) { \
        enum { STRETCH = 512 };                                                                              \
        for (int64_t start = 0, length; (length = smaller(STRETCH, count - start)) > 0; start += length) {   \
            const void *angles = (const T *)in[0] + start;                                                   \
            (TYPED(are_near)(angles, length) ? TYPED(near_##name) : TYPED(far_##name))(                      \
                (T *)out + start, &angles, parameters, length);                                              \
        }                                                                                                    \
    }

#endif

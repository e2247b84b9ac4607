/* The pointwise loops for one type T. IS_FLOAT is defined if T is a float. */

#define ANY_OP(name, operands, result) POINTWISE_LOOP(map_##name, operands, T, result)
#define TEST_OP(name, operands, result) POINTWISE_LOOP(map_##name, operands, uint8_t, result)
#ifdef IS_FLOAT
#define SPLIT_OP(name, operands, real, integer) POINTWISE_LOOP(map_##name, operands, T, real)
#define FLOAT_OP(name, operands, result) POINTWISE_LOOP(map_##name, operands, T, result)
#define MATH_OP MATH_LOOP
#define CIRCULAR_OP CIRCULAR_LOOP
#define SPECIAL_OP SPECIAL_LOOP
#define SPLIT_MATH_OP(name, operands, real, integer) MATH_LOOP(name, operands, real)
#else
#define SPLIT_OP(name, operands, real, integer) POINTWISE_LOOP(map_##name, operands, T, integer)
#define FLOAT_OP(name, operands, result)
#endif
#include "common/scalar_ops.h"

#ifdef IS_FLOAT
static void TYPED(adam)(void *const *tensors, const adam_factors *factors, int64_t count) {
    T *param = tensors[0], *grad = tensors[1], *average = tensors[2], *average_square = tensors[3];
    const adam_factors own = *factors;
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        TYPED(adam_update)(&param[i], grad[i], &average[i], &average_square[i], own);
}
#endif

static const typed_loops TYPED(all) = {
#define ANY_OP LIST_LOOP
#define SPLIT_OP ANY_OP
#define TEST_OP ANY_OP
#ifdef IS_FLOAT
#define FLOAT_OP ANY_OP
    .adam = IF_KEPT("adam_step_", TYPED(adam)),
#else
#define FLOAT_OP(name, ...)
#endif
#include "common/scalar_ops.h"
};

#undef T
#undef IS_FLOAT

/* The loops of fuse_loops.h for one type T. */

#define FUSE_LOOP(function, second_operand, result)                                                          \
    static void TYPED(function)(void *output, const void *const *in, const void *parameters,                 \
                                int64_t count) {                                                             \
        __typeof__(T) *out = output;                                                                         \
        const T *first = in[0], *second = in[1], *third = in[2], *fourth = in[3];                            \
        const T *given = parameters, p = given[0], q = given[1], r = given[2];                               \
        FOR_ROUNDS(count, {                                                                                  \
            const T a = first[i], b = (second_operand), c = third[i], d = fourth[i];                         \
            (void)second, (void)b, (void)c, (void)d, (void)p, (void)q, (void)r;                              \
            out[i] = (T)(result);                                                                            \
        })                                                                                                   \
    }

#define ANY_OP(name, operands, result) FUSE_LOOP(map_##name, second[i], result)
#define SPLIT_OP(...)
#define FLOAT_OP(...)
#define TEST_OP(name, operands, result)                                                                      \
    FUSE_LOOP(map_##name, second[i], (result) ? 1 : 0)                                                       \
    FUSE_LOOP(select_##name, second[i], (result) ? c : d)                                                    \
    FUSE_LOOP(negated_##name, q, (result) ? -c : c)                                                          \
    FUSE_LOOP(scaled_##name, q, (result) ? p *c : c)
#include "common/scalar_ops.h"

FUSE_LOOP(add_sum, second[i], a + p * (b + q * c))
FUSE_LOOP(add_difference, second[i], a + p * (b - q * c))
FUSE_LOOP(sub_sum, second[i], a - p * (b + q * c))
FUSE_LOOP(sub_difference, second[i], a - p * (b - q * c))

static const typed_fuse_loops TYPED(all) = {
    .sums = {{TYPED(add_sum), TYPED(add_difference)}, {TYPED(sub_sum), TYPED(sub_difference)}},
#define ANY_OP(name, ...) .map[POINTWISE_##name] = TYPED(map_##name),
#define SPLIT_OP(...)
#define FLOAT_OP(...)
#define TEST_OP(name, ...)                                                                                   \
    .map[POINTWISE_##name] = TYPED(map_##name), .select[POINTWISE_##name] = TYPED(select_##name),            \
    .negated[POINTWISE_##name] = FOR_FLOATS(TYPED(negated_##name)),                                          \
    .scaled[POINTWISE_##name] = FOR_FLOATS(TYPED(scaled_##name)),
#include "common/scalar_ops.h"
};

#undef T

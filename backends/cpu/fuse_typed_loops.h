/* The loops of fuse_loops.h for one type T. */

#define CHAIN_LOOP(function, result)                                                                         \
    static void TYPED(function)(void *output, const void *const *in, const void *parameters,                 \
                                int64_t count) {                                                             \
        __typeof__(T) *out = output;                                                                         \
        const T *first = in[0], *second = in[1], *third = in[2], *fourth = in[3];                            \
        (void)parameters;                                                                                    \
        _Pragma("omp simd") for (int64_t i = 0; i < count; i++) {                                            \
            const T a = first[i], b = second[i], yes = third[i], no = fourth[i];                             \
            (void)b, (void)yes, (void)no;                                                                    \
            out[i] = result;                                                                                 \
        }                                                                                                    \
    }

#define ANY_OP(...)
#define SPLIT_OP(...)
#define FLOAT_OP(...)
#define TEST_OP(name, operands, result)                                                                      \
    CHAIN_LOOP(test_##name, (result) ? 1 : 0)                                                                \
    CHAIN_LOOP(select_##name, (result) ? yes : no)
#include "../scalar_ops.h"

static const chain_loops TYPED(all) = {
#define ANY_OP(...)
#define SPLIT_OP(...)
#define FLOAT_OP(...)
#define TEST_OP(name, ...)                                                                                   \
    .test[POINTWISE_##name] = TYPED(test_##name), .select[POINTWISE_##name] = TYPED(select_##name),
#include "../scalar_ops.h"
};

#undef T

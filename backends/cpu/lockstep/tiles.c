/* The inner loops of convolution in lockstep. They gather blocks of the unfolded input for its product. */
#include "lockstep.h"

/* A block has SIDE rows or columns of the right side, and DEPTH terms of each sum. */
enum { SIDE = 32, DEPTH = 64 };

/* c += a b, or c += a b'. */
static void add_product(const tile_product *job, moth_dtype dtype, bool is_transposed) {
    _Alignas(CACHE_LINE) double block[SIDE * DEPTH];
    const int64_t size = moth_dtype_size(dtype), width = is_transposed ? DEPTH : SIDE;
    const matrix b = {(char *)block, is_transposed ? 1 : width, is_transposed ? width : 1};
    for (int64_t left = 0, n; (n = smaller(SIDE, job->n - left)) > 0; left += n) {
        for (int64_t top = 0, k; (k = smaller(DEPTH, job->k - top)) > 0; top += k) {
            const int64_t *rows = job->b_rows + (is_transposed ? left : top),
                          first = is_transposed ? top : left;
            for (int64_t i = 0; i < (is_transposed ? n : k); i++)
                memcpy(b.data + i * width * size, (const char *)job->b + (rows[i] + first) * size,
                       (size_t)((is_transposed ? k : n) * size));
            matrix c = {(char *)job->c + left * size, job->c_stride, 1},
                   a = {(char *)job->a + top * size, job->a_stride, 1};
            BEST_LEVEL(lockstep_products)->of[dtype](c, a, b, job->m, n, k, true);
        }
    }
}

/* NOLINTBEGIN(bugprone-macro-parentheses): T is a type */
#define DEFINE_TILE_LOOPS(T, dtype)                                                                          \
    static void multiply_##T(const tile_product *job, const void *start) {                                   \
        for (int64_t row = 0; start && row < job->m; row++) {                                                \
            for (int64_t column = 0; column < job->n; column++)                                              \
                ((T *)job->c)[row * job->c_stride + column] = ((const T *)start)[row];                       \
        }                                                                                                    \
        add_product(job, dtype, false);                                                                      \
    }                                                                                                        \
                                                                                                             \
    static void multiply_transposed_##T(const tile_product *job) {                                           \
        add_product(job, dtype, true);                                                                       \
    }                                                                                                        \
                                                                                                             \
    static void sample_##T(const sampling *job) {                                                            \
        BEST_LEVEL(tile_loops)->of[dtype]->sample(job);                                                      \
    }                                                                                                        \
                                                                                                             \
    static const tile_loops all_##T = {multiply_##T, multiply_transposed_##T, sample_##T};
/* NOLINTEND(bugprone-macro-parentheses) */

DEFINE_TILE_LOOPS(float, MOTH_FLOAT32)
DEFINE_TILE_LOOPS(double, MOTH_FLOAT64)

const tile_loops *tile_loops_for(const moth_call *call, moth_dtype dtype) {
    if (!in_lockstep(call) || !moth_dtype_is_float(dtype))
        return BEST_LEVEL(tile_loops)->of[dtype];
    return dtype == MOTH_FLOAT32 ? &all_float : &all_double;
}

/* The loops of nests, for one SIMD level. */
#include "fuse_loops.h"

#include "cpu/cpu.h"
#include "cpu/simd/simd.h"

/* Runs a block for each `i` of whole rounds of LANES. Clang would unroll a round before it looks for
 * vectors, and then no longer know that the lanes are independent. */
#if defined(__SANITIZE_ADDRESS__) || defined(__clang__)
#define FOR_ROUNDS(count, ...)                                                                               \
    _Pragma("omp simd") for (int64_t i = 0; i < (((count) + LANES - 1) & -(int64_t)LANES); i++) __VA_ARGS__
#else
#define FOR_ROUNDS(count, ...)                                                                               \
    _Pragma("GCC unroll 2") for (int64_t start = 0; start < (count); start += LANES) {                       \
        _Pragma("omp simd") for (int lane = 0; lane < LANES; lane++) {                                       \
            const int64_t i = start + lane;                                                                  \
            __VA_ARGS__                                                                                      \
        }                                                                                                    \
    }
#endif

#define FOR_FLOATS(loop) ((T)0.5 != 0 ? (loop) : NULL)

#define T int32_t
#include "fuse_typed_loops.h"

#define T int64_t
#include "fuse_typed_loops.h"

#define T float
#include "fuse_typed_loops.h"

#define T double
#include "fuse_typed_loops.h"

typedef uint32_t word __attribute__((may_alias));

#define SPACED_LOOP(spacing)                                                                                 \
    static void spaced_##spacing(void *out, const void *in, int64_t count) {                                 \
        word *restrict to = out;                                                                             \
        const word *restrict from = in;                                                                      \
        for (int64_t i = 0; i < count; i++)                                                                  \
            to[i] = from[i * (spacing)];                                                                     \
    }

SPACED_LOOP(0)
SPACED_LOOP(1)
SPACED_LOOP(2)
SPACED_LOOP(3)
SPACED_LOOP(4)

#define INTERLEAVING_LOOP(width)                                                                             \
    static void interleaved_##width(void *out, void *const *in, int64_t count) {                             \
        word *restrict to = out;                                                                             \
        const word *from[] = {in[0], in[1], in[2], in[3]};                                                   \
        _Pragma("omp simd") for (int64_t i = 0; i < count; i++) {                                            \
            for (int k = 0; k < (width); k++)                                                                \
                to[i * (width) + k] = from[k][i];                                                            \
        }                                                                                                    \
    }

INTERLEAVING_LOOP(2)
INTERLEAVING_LOOP(3)
INTERLEAVING_LOOP(4)

static double sum(const float *x, int64_t count) {
    double wide[LANES] = {0};
    float rest[LANES] = {0};
    const int64_t gap = LANES;
    for (; count >= 8 * gap; count -= 8 * gap, x += 8 * gap) {
#pragma omp simd
        for (int k = 0; k < LANES; k++) {
            const float *at = x + k;
            wide[k] += ((at[0] + at[gap]) + (at[2 * gap] + at[3 * gap])) +
                       ((at[4 * gap] + at[5 * gap]) + (at[6 * gap] + at[7 * gap]));
        }
    }
    for (; count >= LANES; count -= LANES, x += LANES) {
#pragma omp simd
        for (int k = 0; k < LANES; k++)
            rest[k] += x[k];
    }
#pragma omp simd
    for (int k = 0; k < LANES; k++)
        wide[k] += rest[k] + (k < (int)count ? x[k] : 0);
    UNROLLED for (int half = LANES / 2; half > 0; half /= 2) {
        for (int k = 0; k < half; k++)
            wide[k] += wide[k + half];
    }
    return wide[0];
}

const fuse_loop_set THIS_LEVEL(fuse_loops) = {
    .spaced = {spaced_0, spaced_1, spaced_2, spaced_3, spaced_4},
    .interleaved = {NULL, NULL, interleaved_2, interleaved_3, interleaved_4},
    .sum = sum,
    .of = {[MOTH_INT32] = &all_int32_t,
           [MOTH_INT64] = &all_int64_t,
           [MOTH_FLOAT32] = &all_float,
           [MOTH_FLOAT64] = &all_double},
};

/* The loops of softmax, cross entropy and the norms, for one SIMD level. */
#include "row_loops.h"

#include "cpu/cpu.h"
#include "cpu/math/elementary.h"
#include "simd.h"

#include <string.h>

/* A row is folded in PARTS interleaved parts, which hide the latency of an addition. A sum moves on to
 * float64 after each CHUNK elements, so that its error does not grow with the row. */
enum { PARTS = 32, CHUNK = 2048 };

ALWAYS_INLINE void fetch(const void *ahead, int64_t offset, int bytes) {
    for (int line = 0; ahead && line < bytes; line += CACHE_LINE)
        __builtin_prefetch((const char *)ahead + offset + line);
}

/* Runs a statement for each `i` from `first` up to `end`, with its part in `k`. Meanwhile it fetches the same
 * elements of `ahead`, unless that is NULL, so that memory is busy while a row is worked on in the cache. */
#define FOR_PARTS(first, end, ahead, statement)                                                              \
    do {                                                                                                     \
        int64_t block = (first);                                                                             \
        for (; block + PARTS <= (end); block += PARTS) {                                                     \
            fetch((ahead), block *(int64_t)sizeof(T), sizeof(T[PARTS]));                                     \
            _Pragma("omp simd") for (int k = 0; k < PARTS; k++) {                                            \
                const int64_t i = block + k;                                                                 \
                statement;                                                                                   \
            }                                                                                                \
        }                                                                                                    \
        _Pragma("omp simd") for (int64_t k = 0; k < (end)-block; k++) {                                      \
            const int64_t i = block + k;                                                                     \
            statement;                                                                                       \
        }                                                                                                    \
    } while (0)

/* Folds the parts into the first. */
#define FOLD_PARTS(parts, fold)                                                                              \
    _Pragma("GCC unroll 5") for (int half = PARTS / 2; half > 0; half /= 2) {                                \
        _Pragma("omp simd") for (int k = 0; k < half; k++)(parts)[k] = fold((parts)[k], (parts)[k + half]);  \
    }
#define PLUS(a, b) ((a) + (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

/* Adds a term to a double for each `i` below `count`. The parts start at -0, since for 0 GCC calls on a
 * string instruction, which takes longer than a short row does. */
#define ADD_UP(total, count, term) ADD_UP_FETCHING(total, count, NULL, term)
#define ADD_UP_FETCHING(total, count, ahead, term)                                                           \
    for (int64_t chunk = 0; chunk < (count); chunk += CHUNK) {                                               \
        const int64_t chunk_end = chunk + CHUNK < (count) ? chunk + CHUNK : (count);                         \
        T parts[PARTS];                                                                                      \
        FOR_EACH(PARTS) parts[i] = (T)-0.0;                                                                  \
        FOR_PARTS(chunk, chunk_end, ahead, parts[k] += (term));                                              \
        FOLD_PARTS(parts, PLUS)                                                                              \
        (total) += parts[0];                                                                                 \
    }

#define FOR_EACH(count) _Pragma("omp simd") for (int64_t i = 0; i < (count); i++)

/* Runs a statement for each element of some runs, with its offset in `at` and its column in `i`. */
#define FOR_CELLS(where, statement)                                                                          \
    for (int64_t run = 0; run < (where).count; run++) {                                                      \
        FOR_EACH((where).length) {                                                                           \
            const int64_t at = run * (where).stride + i;                                                     \
            statement;                                                                                       \
        }                                                                                                    \
    }

#define T float
#include "typed_row_loops.h"

#define T double
#include "typed_row_loops.h"

const row_loop_set THIS_LEVEL(row_loops) = {
    {LOOPS_FOR(FLOAT32, &all_float), LOOPS_FOR(FLOAT64, &all_double)}};

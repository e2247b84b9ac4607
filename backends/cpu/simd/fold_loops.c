/* The reduction loops of one SIMD level. */
#include "fold_loops.h"

#include "cpu/cpu.h"
#include "loops.h"
#include "simd.h"

#include <string.h>

/* With this, a maximum gives what LARGER does in half the time. Adding -0 changes no number, and GCC would
 * not vectorise a second choice. */
#define WITH_NAN_OF(x, extreme) ((extreme) + ((x) != (x) ? (x) : (__typeof__(x))-0.0))

#define T int32_t
#define WIDE int64_t
#include "typed_folds.h"

#define T int64_t
#define WIDE int64_t
#include "typed_folds.h"

#define T float
#define WIDE double
#define IS_FLOAT
#include "typed_folds.h"

#define T double
#define WIDE double
#define IS_FLOAT
#include "typed_folds.h"

/* An integer in the order of the floats, which `sign` can reverse. NaN is above all, and -0 equals 0. */
static inline int32_t rank_of(const float *x, int32_t sign) {
    int32_t bits;
    memcpy(&bits, x, sizeof bits);
    int32_t size = bits & INT32_MAX, rank = (bits ^ sign) < 0 ? -size : size;
    return size > 0x7f800000 ? INT32_MAX : rank;
}

/* Finds the best rank of each part, and then looks for it in the first of the best parts. */
static int64_t search(const float *x, int64_t count, bool smallest) {
    enum { PART_LENGTH = 256 };
    int32_t sign = smallest ? INT32_MIN : 0, best = INT32_MIN, at = PART_LENGTH;
    int64_t first = 0;
    for (int64_t start = 0; start < count; start += PART_LENGTH) {
        int32_t top = best, length = (int32_t)smaller(PART_LENGTH, count - start);
#pragma omp simd reduction(max : top)
        for (int32_t i = 0; i < length; i++) {
            int32_t rank = rank_of(x + start + i, sign);
            top = rank > top ? rank : top;
        }
        first = top > best ? start : first;
        best = top;
    }
    int32_t length = (int32_t)smaller(PART_LENGTH, count - first);
#pragma omp simd reduction(min : at)
    for (int32_t i = 0; i < length; i++) {
        int32_t place = rank_of(x + first + i, sign) == best ? i : PART_LENGTH;
        at = place < at ? place : at;
    }
    return first + at;
}

const fold_set THIS_LEVEL(folds) = {
    .of = {[MOTH_INT32] = &all_int32_t,
           [MOTH_INT64] = &all_int64_t,
           [MOTH_FLOAT32] = &all_float,
           [MOTH_FLOAT64] = &all_double},
    .search = search,
};

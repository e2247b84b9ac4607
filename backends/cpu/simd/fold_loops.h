/* The inner loops of reductions, over contiguous elements. */
#ifndef MOTH_FOLD_LOOPS_H
#define MOTH_FOLD_LOOPS_H

#include "levels.h"
#include "moth.h"

typedef enum fold_id { FOLD_SUM, FOLD_PROD, FOLD_MAX, FOLD_MIN, FOLD_ANY, FOLD_ALL, FOLD_COUNT } fold_id;

/* Folds a matrix, whose rows are `stride` apart, into `totals`, which are int64 or float64. */
typedef void (*fold_loop)(void *totals, const void *in, int64_t stride, int64_t rows, int64_t columns);

typedef struct typed_folds {
    fold_loop rows[FOLD_COUNT];    /* one total for each row */
    fold_loop columns[FOLD_COUNT]; /* one total for each column */
} typed_folds;

/* Every build has them for all four dtypes that loops compute in, as totals are wider than elements. */
typedef struct fold_set {
    const typed_folds *of[MOTH_FLOAT64 + 1];
    /* The index, from 0, of the first NaN or else of the first largest or smallest element. */
    int64_t (*search)(const float *x, int64_t count, bool smallest);
} fold_set;

DECLARE_LEVELS(const fold_set, folds);

#endif

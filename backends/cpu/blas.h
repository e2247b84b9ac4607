/* OpenBLAS, run on Moth's threads: each call of it is one tile of a product, or one factorisation, on one
 * thread. */
#ifndef MOTH_BLAS_H
#define MOTH_BLAS_H

#include "moth.h"

/* Without it, Moth's own loops run every product. */
#ifdef BUILD_WITHOUT_BLAS
#define HAS_BLAS false
#else
#define HAS_BLAS true
#endif

/* One of the strides is 1, and the other at least the size along it. */
typedef struct matrix {
    char *data;
    int64_t row_stride, column_stride;
} matrix;

/* Tries to load the library, once. The answer holds for the life of the process, so that a product gives the
 * same bits on every call. */
bool blas_is_usable(void);

/* c = a b, or c += a b. c is m by n with contiguous rows, and a is m by k. The sizes and strides fit an int.
 */
void blas_multiply(moth_dtype dtype, matrix c, matrix a, matrix b, int m, int n, int k, bool accumulate);

const char *blas_describe(void);

/* Why the library is not usable. */
const char *blas_failure(void);

/* Looks up a further function of the library, which is usable. */
bool blas_find(const char *name, void **function);

/* Calls of such functions go between these two, which keep them on one thread and within OpenBLAS's buffers.
 * The second takes what the first gave. */
int blas_enter(void);
void blas_leave(int host_threads);

#endif

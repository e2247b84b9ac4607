/* Moth's own matrix products, for integers and wherever BLAS would spend longer packing than multiplying. */
#ifndef MOTH_PRODUCTS_H
#define MOTH_PRODUCTS_H

#include "cpu/blas.h"
#include "levels.h"

/* A product with at most this many rows is as fast as its right side can be read from memory. */
enum { FEW_ROWS = 16 };

/* As blas_multiply, but a and b may have any strides. k is at least 1. */
typedef void (*product_loop)(matrix c, matrix a, matrix b, int64_t m, int64_t n, int64_t k, bool accumulate);

typedef struct product_loops {
    product_loop of[MOTH_FLOAT64 + 1]; /* for the dtypes that loops compute in */
    /* Up to which they beat BLAS, whatever the other sizes, by the dtype of b. It is 0 if they always do. */
    int16_t most_rows[MOTH_FLOAT64 + 1];
} product_loops;

DECLARE_LEVELS(const product_loops, products);

#endif

/* Moth's own matrix products, for integers and wherever BLAS would spend longer packing than multiplying. */
#ifndef MOTH_PRODUCTS_H
#define MOTH_PRODUCTS_H

#include "cpu/blas.h"
#include "cpu/cpu.h"
#include "levels.h"

/* A product with at most this many rows is as fast as its right side can be read from memory. */
enum { FEW_ROWS = 16 };

/* How many tasks such a product has, if the `n` columns of its right side are contiguous. A power of two
 * gives threads even shares, and large tasks give long streams. */
static inline int64_t column_tiles(int64_t n, int64_t k) {
    enum { LEAST_WEIGHTS = 1 << 17, MOST_TILES = 64 };
    int64_t tiles = 1;
    while (tiles < MOST_TILES && n / (2 * tiles) * k >= LEAST_WEIGHTS)
        tiles *= 2;
    return tiles;
}

/* The columns in a tile of `m` rows, for a narrow right side. They are whole panels, and enough to outweigh
 * reading the left side. */
static inline int64_t narrow_tile_columns(int64_t m, int64_t n, int64_t k) {
    enum { PANEL = 32, MOST_COLUMNS = 512, MOST_COST = 1024 };
    int64_t tiles = column_tiles(n, m > FEW_ROWS ? smaller(k * m / FEW_ROWS, MOST_COST) : k);
    int64_t columns = divide_up(divide_up(n, tiles), PANEL) * PANEL;
    return m > FEW_ROWS ? smaller(columns, MOST_COLUMNS) : columns;
}

/* As blas_multiply, but a and b may have any strides. k is at least 1. */
typedef void (*product_loop)(matrix c, matrix a, matrix b, int64_t m, int64_t n, int64_t k, bool accumulate);

typedef struct product_loops {
    product_loop of[MOTH_FLOAT64 + 1]; /* for the dtypes that loops compute in */
    /* Up to which they beat BLAS, whatever the other sizes, by the dtype of b. It is 0 if they always do. */
    int16_t most_rows[MOTH_FLOAT64 + 1];
} product_loops;

DECLARE_LEVELS(const product_loops, products);

#endif

/* The loops of tile_loops.h, for one type T. */

#include "typed_vector.h"

/* One tile, in registers. `rows` and `vectors` are constants. */
ALWAYS_INLINE void TYPED(multiply_tile)(const tile_product *job, const T *start, int64_t row, int64_t column,
                                        int rows, int vectors) {
    const T *a = (const T *)job->a + row * job->a_stride, *b = (const T *)job->b + column;
    VECTOR totals[TILE_ROWS][2] = {0};
    for (int64_t k = 0; k < job->k; k++) {
        const VECTOR *across = (const VECTOR *)(b + job->b_rows[k]);
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int v = 0; v < vectors; v++) totals[i][v] += a[i * job->a_stride + k] * across[v];
        }
    }
    const int64_t columns = job->n - column, stride = job->c_stride;
    T *c = (T *)job->c + row * stride + column;
    if (columns >= vectors * WIDTH) {
        UNROLLED for (int i = 0; i < rows; i++) {
            VECTOR *out = (VECTOR *)(c + i * stride);
            UNROLLED for (int v = 0; v < vectors; v++) out[v] =
                start ? totals[i][v] + start[row + i] : totals[i][v] + out[v];
        }
        return;
    }
    VECTOR edge[TILE_ROWS][2];
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int v = 0; v < vectors; v++) edge[i][v] = totals[i][v];
    }
    for (int i = 0; i < rows; i++, c += stride) {
        for (int64_t j = 0; j < columns; j++)
            c[j] = ((const T *)edge[i])[j] + (start ? start[row + i] : c[j]);
    }
}

/* All rows, for one strip of b, which so stays in the cache. The last ones go by 4 where they can, as fewer
 * would leave the processor waiting. */
ALWAYS_INLINE void TYPED(multiply_strip)(const tile_product *job, const T *start, int64_t column,
                                         int vectors) {
    int64_t row = 0;
    for (; job->m - row >= TILE_ROWS && job->m - row != 8; row += TILE_ROWS)
        TYPED(multiply_tile)(job, start, row, column, TILE_ROWS, vectors);
    for (; job->m - row >= 4; row += 4)
        TYPED(multiply_tile)(job, start, row, column, 4, vectors);
    for (; job->m - row >= 2; row += 2)
        TYPED(multiply_tile)(job, start, row, column, 2, vectors);
    if (row < job->m)
        TYPED(multiply_tile)(job, start, row, column, 1, vectors);
}

static void TYPED(multiply)(const tile_product *product, const void *start) {
    const tile_product job = *product;
    int64_t column = 0;
    for (; job.n - column > WIDTH; column += 2 * WIDTH)
        TYPED(multiply_strip)(&job, start, column, 2);
    if (column < job.n)
        TYPED(multiply_strip)(&job, start, column, 1);
}

/* A vector of elements, with zeros in the lanes before `skipped`. */
ALWAYS_INLINE VECTOR TYPED(load_from)(const T *x, int64_t skipped) {
    VECTOR lanes = {0};
    UNROLLED for (int lane = 0; lane < WIDTH; lane++) lanes[lane] = (T)lane;
    __typeof__(lanes > 0) kept = lanes >= (T)skipped;
    return (VECTOR)(kept & (__typeof__(kept))*(const VECTOR *)x);
}

/* The dot products of `rows` rows of a, which is a constant, with DOT_COLUMNS rows of b. The last vector
 * overlaps the one before. */
ALWAYS_INLINE void TYPED(dot_tile)(const tile_product *job, int64_t row, int64_t column, int rows) {
    const T *a = (const T *)job->a + row * job->a_stride, *b[DOT_COLUMNS];
    const int64_t last = job->k - WIDTH, skipped = -job->k & (WIDTH - 1);
    VECTOR totals[DOT_ROWS][DOT_COLUMNS] = {0};
    UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) {
        b[j] = (const T *)job->b + job->b_rows[column + j < job->n ? column + j : column];
        UNROLLED for (int i = 0; i < rows; i++) totals[i][j] =
            TYPED(load_from)(a + i * job->a_stride + last, skipped) * TYPED(load_from)(b[j] + last, skipped);
    }
    for (int64_t k = 0; k < last; k += WIDTH) {
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) totals[i][j] +=
                *(const VECTOR *)(a + i * job->a_stride + k) * *(const VECTOR *)(b[j] + k);
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) {
            if (column + j < job->n)
                ((T *)job->c)[(row + i) * job->c_stride + column + j] += TYPED(sum_lanes)(totals[i][j]);
        }
    }
}

/* For rows that are shorter than a vector. */
static void TYPED(short_dots)(const tile_product *job) {
    for (int64_t row = 0; row < job->m; row++) {
        const T *a = (const T *)job->a + row * job->a_stride, *b = job->b;
        T *c = (T *)job->c + row * job->c_stride;
        for (int64_t k = 0; k < job->k; k++) {
            for (int64_t column = 0; column < job->n; column++)
                c[column] += a[k] * b[job->b_rows[column] + k];
        }
    }
}

static void TYPED(multiply_transposed)(const tile_product *product) {
    const tile_product job = *product;
    if (job.k < WIDTH) {
        TYPED(short_dots)(&job);
        return;
    }
    for (int64_t row = 0; row < job.m; row += job.m - row >= DOT_ROWS ? DOT_ROWS : 1) {
        for (int64_t column = 0; column < job.n; column += DOT_COLUMNS) {
            if (job.m - row >= DOT_ROWS)
                TYPED(dot_tile)(&job, row, column, DOT_ROWS);
            else
                TYPED(dot_tile)(&job, row, column, 1);
        }
    }
}

/* Rows are short, so the last piece overlaps the one before, in place of a loop over the rest. `step` and
 * `piece` are constants. */
ALWAYS_INLINE void TYPED(copy_pieces)(T *restrict out, const T *restrict x, int64_t count, int64_t step,
                                      int piece) {
    for (int64_t done = 0; done < count; done += piece) {
        int64_t at = done + piece < count ? done : count - piece;
        UNROLLED for (int i = 0; i < piece; i++) out[at + i] = x[(at + i) * step];
    }
}

ALWAYS_INLINE void TYPED(sample_by)(const sampling *given, int64_t step, int piece) {
    const sampling job = *given;
    window_span rows = window_within(job.top, job.row_step, job.rows, job.height);
    window_span columns = window_within(job.left, step, job.columns, job.width);
    int64_t count = columns.end - columns.first;
    bool padded = count < job.columns || rows.end - rows.first < job.rows;
    for (int64_t channel = 0; channel < job.channels; channel++) {
        T *out = (T *)job.out + channel * job.out_stride;
        const T *image = (const T *)job.images + channel * job.height * job.width;
        if (padded)
            memset(out, 0, (size_t)(job.rows * job.columns) * sizeof(T));
        for (int64_t row = rows.first; row < rows.end && count > 0; row++) {
            int64_t at = (job.top + row * job.row_step) * job.width + job.left + columns.first * step;
            TYPED(copy_pieces)(out + row * job.columns + columns.first, image + at, count, step, piece);
        }
    }
}

static void TYPED(sample)(const sampling *job) {
    window_span columns = window_within(job->left, job->column_step, job->columns, job->width);
    int64_t count = columns.end - columns.first;
    if (job->column_step == 1 && count >= 8)
        TYPED(sample_by)(job, 1, 8);
    else if (job->column_step == 1 && count >= 4)
        TYPED(sample_by)(job, 1, 4);
    else if (job->column_step == 2 && count >= 4)
        TYPED(sample_by)(job, 2, 4);
    else
        TYPED(sample_by)(job, job->column_step, 1);
}

static const tile_loops TYPED(all) = {TYPED(multiply), TYPED(multiply_transposed), TYPED(sample)};

#undef T

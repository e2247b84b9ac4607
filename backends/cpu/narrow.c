#include "narrow.h"

#include "cpu.h"
#include "cpu/simd/narrow_loops.h"
#include "cpu/simd/products.h"

/* The rows of a piece of b, which has BLOCK_LENGTH columns. Widened, it stays in the first cache. */
enum { PIECE_DEPTH = NARROW_SCRATCH_BYTES / sizeof(float) / BLOCK_LENGTH };

/* The terms that a dot product sums before it adds them to the result. */
enum { DOT_DEPTH = 4096 };

static matrix floats_from(matrix x, int64_t row, int64_t column) {
    x.data += (row * x.row_stride + column * x.column_stride) * (int64_t)sizeof(float);
    return x;
}

/* Along a line, the part starts at a whole block. */
static narrow_matrix narrow_from(narrow_matrix x, int64_t row, int64_t column) {
    x.data += (x.has_rows ? row : column) * x.step +
              (x.has_rows ? column : row) / BLOCK_LENGTH * narrow_block_bytes(x.format);
    return x;
}

/* Gives b to the loops for float32, a piece at a time. */
static void by_pieces(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, int64_t k, bool accumulate,
                      float *wide) {
    int64_t depth = divide_up(divide_up(k, divide_up(k, PIECE_DEPTH)), BLOCK_LENGTH) * BLOCK_LENGTH;
    for (int64_t top = 0; top < k; top += depth) {
        for (int64_t left = 0; left < n; left += BLOCK_LENGTH) {
            int64_t rows = smaller(depth, k - top), columns = smaller(BLOCK_LENGTH, n - left);
            int64_t length = b.has_rows ? columns : rows;
            if (b.format > NARROW_BFLOAT16) /* it is padded, and whole blocks are quicker */
                length = divide_up(length, BLOCK_LENGTH) * BLOCK_LENGTH;
            BEST_LEVEL(narrow)->widen(wide, length, narrow_from(b, top, left), b.has_rows ? rows : columns,
                                      length);
            matrix right = {(char *)wide, b.has_rows ? length : 1, b.has_rows ? 1 : length};
            BEST_LEVEL(products)->of[MOTH_FLOAT32](floats_from(c, 0, left), floats_from(a, 0, top), right, m,
                                                   columns, rows, accumulate || top > 0);
        }
    }
}

static void by_dots(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, int64_t k, bool accumulate) {
    for (int64_t top = 0, depth; top < k; top += depth) {
        depth = k - top < DOT_DEPTH + BLOCK_LENGTH ? k - top : DOT_DEPTH;
        BEST_LEVEL(narrow)->dots(c, floats_from(a, 0, top), narrow_from(b, top, 0), m, n, depth,
                                 accumulate || top > 0);
    }
}

/* Each pass takes STREAMS rows of b that lie far apart, and the next pass takes those that follow them. */
static void by_streams(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, int64_t k, bool accumulate,
                       float *wide) {
    int64_t passes = k / STREAMS, rows = passes * STREAMS, columns = n - n % BLOCK_LENGTH;
    float factors[FEW_ROWS * STREAMS];
    for (int64_t pass = 0; pass < passes; pass++) {
        for (int64_t i = 0; i < m * STREAMS; i++)
            factors[i] = *(float *)floats_from(a, i / STREAMS, pass + i % STREAMS * passes).data;
        narrow_matrix right = {b.data + pass * b.step, passes * b.step, b.format, true};
        BEST_LEVEL(narrow)->streams(c, (matrix){(char *)factors, STREAMS, 1}, right, m, columns,
                                    accumulate || pass > 0);
    }
    if (rows < k)
        by_pieces(c, floats_from(a, 0, rows), narrow_from(b, rows, 0), m, columns, k - rows, true, wide);
    by_pieces(floats_from(c, 0, columns), a, narrow_from(b, 0, columns), m, n - columns, k, accumulate, wide);
}

void narrow_multiply(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, int64_t k, bool accumulate,
                     void *scratch) {
    if (b.has_rows && m <= FEW_ROWS && k >= STREAMS && n >= BLOCK_LENGTH)
        by_streams(c, a, b, m, n, k, accumulate, scratch);
    else if (!b.has_rows && m <= BEST_LEVEL(narrow)->most_dot_rows && k >= BLOCK_LENGTH)
        by_dots(c, a, b, m, n, k, accumulate);
    else
        by_pieces(c, a, b, m, n, k, accumulate, scratch);
}

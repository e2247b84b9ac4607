/* The products by a packed right side, for one SIMD level. Like BLAS, they use FMA where there is one. */
#ifdef __clang__
#pragma clang fp contract(on)
#else
#pragma GCC optimize("fp-contract=fast")
#endif

#include "packed_loops.h"

#include "float_vectors.h"

/* A single row takes GROUP panels at once, to have enough sums under way. */
enum { TILE_ROWS = VECTOR_BYTES == 64 ? 8 : 6, GROUP = 4 };

/* Some rows of the product, in registers. `rows` and `vectors` are constants. Over two vectors reach into the
 * panels that follow. */
ALWAYS_INLINE void multiply_rows(const panel_product *job, int64_t row, int64_t ahead_step, int rows,
                                 int vectors, bool has_terms) {
    const int64_t a_stride = has_terms ? 1 : job->a_stride;
    const float *a = job->a + row * a_stride;
    const VECTOR *b = (const VECTOR *)job->b;
    const char *ahead = job->ahead + row * job->k * ahead_step;
    float *c = job->c + row * job->c_stride;
    const float *start = job->start ? job->start + row * job->start_stride : NULL;
    for (int64_t i = 0, stride = job->start_stride; i < job->k; start = c, stride = job->c_stride) {
        VECTOR sums[8][2 * GROUP];
        UNROLLED for (int n = 0; n < rows * vectors; n++) sums[n / vectors][n % vectors] = (VECTOR){0};
        for (int64_t end = smaller(i + job->depth, job->k); i < end; i++, ahead += rows * ahead_step) {
            __builtin_prefetch(ahead, 0, 2);
            UNROLLED for (int r = 0; r < rows; r++) {
                const float left = a[r * a_stride + (has_terms ? job->terms[i] : i)];
                UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] +=
                    left * b[2 * (v / 2 * job->k + i) + v % 2];
            }
        }
        if (start) {
            UNROLLED for (int n = 0; n < rows * vectors; n++) sums[n / vectors][n % vectors] +=
                ((const VECTOR *)(start + n / vectors * stride))[n % vectors];
        }
        if (job->bounds && i == job->k) {
            UNROLLED for (int n = 0; n < rows * vectors; n++) sums[n / vectors][n % vectors] =
                clamped(sums[n / vectors][n % vectors], job->bounds);
        }
        const int64_t c_stride = job->c_stride;
        UNROLLED for (int n = 0; n < rows * vectors; n++)(
            (VECTOR *)(c + n / vectors * c_stride))[n % vectors] = sums[n / vectors][n % vectors];
    }
}

#define ROWS(name, ...)                                                                                      \
    __attribute__((noinline)) static void name(const panel_product *job, int64_t row, int64_t ahead_step) {  \
        multiply_rows(job, row, ahead_step, __VA_ARGS__);                                                    \
    }

ROWS(most_rows, TILE_ROWS, 2, false)
ROWS(four_rows, 4, 2, false)
ROWS(two_rows, 2, 2, false)
ROWS(one_row, 1, 2, false)
ROWS(one_wide_row, 1, 2 * GROUP, false)
ROWS(narrow_rows, 8, 1, false)
ROWS(one_narrow_row, 1, 1, false)
ROWS(rows_by_terms, TILE_ROWS, 2, true)

/* The bytes to fetch for each term of each row. */
static int64_t ahead_step_of(const panel_product *job) {
    return divide_up(job->ahead_bytes, job->m * job->k);
}

static void multiply_panel(const panel_product *job) {
    int64_t row = 0, m = job->m, step = ahead_step_of(job);
    for (; row + TILE_ROWS <= m && (TILE_ROWS == 8 || m - row != 8); row += TILE_ROWS)
        most_rows(job, row, step);
    for (; row + 4 <= m; row += 4)
        four_rows(job, row, step);
    for (; row + 2 <= m; row += 2)
        two_rows(job, row, step);
    if (row < m)
        one_row(job, row, step);
}

static void multiply(matrix c, matrix a, const float *b, int64_t m, int64_t panels, int64_t k,
                     bool accumulate) {
    for (int64_t panel = 0, count; panel < panels; panel += count) {
        float *out = (float *)c.data + 2 * WIDTH * panel;
        const panel_product job = {out,
                                   (float *)a.data,
                                   b + 2 * WIDTH * k * panel,
                                   accumulate ? out : NULL,
                                   c.row_stride,
                                   a.row_stride,
                                   c.row_stride,
                                   m,
                                   k,
                                   k,
                                   (const char *)b};
        count = m == 1 && panel + GROUP <= panels ? GROUP : 1;
        if (count == GROUP)
            one_wide_row(&job, 0, 0);
        else
            multiply_panel(&job);
    }
}

const packed_loops THIS_LEVEL(packed) = {2 * WIDTH, multiply};

/* ---- For layers ---- */

/* The last rows of a narrow tile overlap those before. */
static void multiply_tile(const panel_product *job) {
    if (job->terms) {
        for (int64_t row = 0; row < job->m; row += TILE_ROWS)
            rows_by_terms(job, row, 0);
    } else if (job->width > WIDTH) {
        multiply_panel(job);
    } else {
        int64_t rows = job->m < 8 ? 1 : 8;
        for (int64_t row = 0, step = ahead_step_of(job); row < job->m; row += rows)
            (rows == 1 ? one_narrow_row : narrow_rows)(job, smaller(row, job->m - rows), step);
    }
}

static void copy(float *to, int64_t to_stride, const float *from, int64_t from_stride, int64_t rows,
                 int64_t columns) {
    if (columns == 2 * WIDTH) {
        for (; rows > 0; rows--, to += to_stride, from += from_stride) {
            UNROLLED for (int v = 0; v < 2; v++)((VECTOR *)to)[v] = ((const VECTOR *)from)[v];
        }
    }
    for (; rows > 0; rows--, to += to_stride, from += from_stride) {
        for (int64_t j = 0; j < columns; j += WIDTH)
            store_first(to + j, load_first(from + j, columns - j), columns - j);
    }
}

/* The lanes of `a` and then `b` that `chosen` numbers. */
ALWAYS_INLINE VECTOR shuffle(VECTOR a, VECTOR b, lanes chosen) {
#ifdef __clang__
    VECTOR mixed = {0};
    UNROLLED for (int i = 0; i < WIDTH; i++) mixed[i] = (chosen[i] < WIDTH ? a : b)[chosen[i] % WIDTH];
    return mixed;
#else
    return __builtin_shuffle(a, b, chosen);
#endif
}

/* Up to a square of vectors. Each round exchanges one bit of the row's number with that of the column's. */
ALWAYS_INLINE void transpose_square(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                                    int64_t rows, int64_t columns) {
    VECTOR square[WIDTH];
    UNROLLED for (int i = 0; i < WIDTH; i++) square[i] =
        i < rows ? load_first(from + i * from_stride, columns) : (VECTOR){0};
    UNROLLED for (int round = 0; round < __builtin_ctz(WIDTH); round++) {
        const int bit = 1 << round;
        const lanes low = lane_numbers() + (((lane_numbers() & bit) != 0) & (int)(WIDTH - bit));
        UNROLLED for (int i = 0; i < WIDTH; i++) {
            const VECTOR a = square[i], b = square[i | bit];
            if (!(i & bit)) {
                square[i] = shuffle(a, b, low);
                square[i | bit] = shuffle(a, b, low + bit);
            }
        }
    }
    UNROLLED for (int i = 0; i < WIDTH; i++) {
        if (i < columns)
            store_first(to + i * to_stride, square[i], rows);
    }
}

static void transpose(float *to, int64_t to_stride, const float *from, int64_t from_stride, int64_t rows,
                      int64_t columns) {
    for (int64_t j = 0; j < columns; j += WIDTH) {
        for (int64_t i = 0; i < rows; i += WIDTH) {
            float *out = to + j * to_stride + i;
            const float *in = from + i * from_stride + j;
            if (!HAS_MASKS && i + WIDTH <= rows && j + WIDTH <= columns)
                transpose_square(out, to_stride, in, from_stride, WIDTH, WIDTH);
            else
                transpose_square(out, to_stride, in, from_stride, rows - i, columns - j);
        }
    }
}

/* It rounds as batch_norm's own loop does. */
static void rescale(float *out, const float *x, int64_t rows, int64_t width, const float *by,
                    int64_t stride) {
    for (int64_t j = 0; j < width; j += WIDTH) {
        const VECTOR mean = *(const VECTOR *)(by + j), scale = *(const VECTOR *)(by + stride + j),
                     shift = *(const VECTOR *)(by + 2 * stride + j);
        for (int64_t at = j; at < rows * width; at += width) {
            const VECTOR centered = *(const VECTOR *)(x + at) - mean;
            VECTOR result = {0};
            UNROLLED for (int i = 0; i < WIDTH; i++) result[i] =
                MULTIPLY_ADD(centered[i], scale[i], shift[i]);
            *(VECTOR *)(out + at) = result;
        }
    }
}

const panel_loops THIS_LEVEL(panel_loops) = {TILE_ROWS, 2 * WIDTH, multiply_tile, copy, transpose, rescale};

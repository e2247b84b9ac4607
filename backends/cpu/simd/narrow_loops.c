/* The loops for narrow elements, for one SIMD level. Like BLAS, they use FMA where there is one. */
#ifdef __clang__
#pragma clang fp contract(on)
#else
#pragma GCC optimize("fp-contract=fast")
#ifdef __AVX2__ /* every processor that has AVX2 has F16C too */
#pragma GCC target("f16c")
#endif
#endif

#include "narrow_loops.h"

#include "cpu/cpu.h"
#include "products.h"
#include "simd.h"

#include "narrow_vectors.h"

/* Calls a function with the format as a constant. */
#define FOR_16_BITS(format, function, ...)                                                                   \
    ((format) == NARROW_FLOAT16 ? function(NARROW_FLOAT16, __VA_ARGS__)                                      \
                                : function(NARROW_BFLOAT16, __VA_ARGS__))
#define FOR_FORMAT(format, function, ...)                                                                    \
    ((format) == NARROW_4_BITS   ? function(NARROW_4_BITS, __VA_ARGS__)                                      \
     : (format) == NARROW_8_BITS ? function(NARROW_8_BITS, __VA_ARGS__)                                      \
                                 : FOR_16_BITS(format, function, __VA_ARGS__))

/* Dot products take LINES lines of b at once, and one row of a or DOT_ROWS. Narrow vectors would need many
 * kilobytes of code for either. */
enum { LINES = VECTOR_BYTES > 16 ? 2 : 1, DOT_ROWS = VECTOR_BYTES > 16 ? 4 : 1 };

/* The bytes by which a line is fetched ahead. The processor's own fetching stops at each page. */
enum { AHEAD = 4096 };

/* ---- Conversions ---- */

ALWAYS_INLINE void widen_blocks(narrow_format format, float *out, const char *in, int64_t blocks) {
    for (int64_t i = 0; i < blocks; i++) {
        VECTOR parts[PARTS];
        load_block(parts, format, in + i * narrow_block_bytes(format));
        UNROLLED for (int p = 0; p < PARTS; p++) {
            ((VECTOR *)out)[i * PARTS + p] = parts[p];
        }
    }
}

__attribute__((noinline)) static void widen_line(narrow_format format, float *out, const char *in,
                                                 int64_t blocks) {
    FOR_FORMAT(format, widen_blocks, out, in, blocks);
}

/* Widens the elements past a line's whole blocks. Nothing past the line is read or written. */
static void widen_rest(narrow_format format, float *out, const char *in, int64_t count) {
    int64_t whole = count - count % BLOCK_LENGTH;
    if (format > NARROW_BFLOAT16) {
        float block[BLOCK_LENGTH];
        widen_line(format, block, in + whole / BLOCK_LENGTH * narrow_block_bytes(format), 1);
        memcpy(out + whole, block, (size_t)(count - whole) * sizeof *block);
    } else if (whole) {
        widen_line(format, out + count - BLOCK_LENGTH, in + 2 * (count - BLOCK_LENGTH), 1);
    } else {
        const uint16_t *halves = (const uint16_t *)in;
#pragma GCC unroll 1
        for (int64_t i = 0; i < count; i++)
            out[i] = format == NARROW_FLOAT16 ? float16_to_float(halves[i]) : bfloat16_to_float(halves[i]);
    }
}

static void widen(float *out, int64_t stride, narrow_matrix in, int64_t lines, int64_t count) {
    if (in.format <= NARROW_BFLOAT16 && stride == count && in.step == 2 * count) {
        count *= lines;
        lines = 1;
    }
    for (; lines > 0; lines--, out += stride, in.data += in.step) {
        widen_line(in.format, out, in.data, count / BLOCK_LENGTH);
        if (count % BLOCK_LENGTH)
            widen_rest(in.format, out, in.data, count);
    }
}

static void round_to(uint16_t *out, narrow_format format, const float *in, int64_t count) {
    int64_t i = 0;
    if (format == NARROW_BFLOAT16) {
        for (; i < count; i++)
            out[i] = bfloat16_from_float(in[i]);
    }
    for (; i + WIDTH <= count; i += WIDTH)
        store_float16(out + i, in + i);
#pragma GCC unroll 1
    for (; i < count; i++)
        out[i] = float16_from_float(in[i]);
}

/* ---- Products of few rows ---- */

/* The dot products of some rows of a with some lines of b. */
typedef struct dot_tile {
    const VECTOR *rows[DOT_ROWS];
    const char *lines[LINES];
    int64_t blocks;
    VECTOR totals[DOT_ROWS][LINES];
} dot_tile;

/* `rows` is a constant. A single row has several sums for each line, to have enough under way. */
ALWAYS_INLINE void dot_blocks(narrow_format format, int rows, dot_tile *tile) {
    enum { SUMS = 4 };
    VECTOR sums[LINES][SUMS];
    UNROLLED for (int i = 0; i < LINES * SUMS; i++) {
        sums[i / SUMS][i % SUMS] = (VECTOR){0};
    }
    for (int64_t i = 0; i < tile->blocks; i++) {
        UNROLLED for (int j = 0; j < LINES; j++) {
            const char *block = tile->lines[j] + i * narrow_block_bytes(format);
            VECTOR parts[PARTS];
            __builtin_prefetch(block + AHEAD);
            load_block(parts, format, block);
            UNROLLED for (int term = 0; term < rows * PARTS; term++) {
                sums[j][term % SUMS] += parts[term / rows] * tile->rows[term % rows][i * PARTS + term / rows];
            }
        }
    }
    UNROLLED for (int i = 0; i < LINES * rows; i++) {
        const VECTOR *own = sums[i / rows];
        tile->totals[i % rows][i / rows] = own[i % rows];
        if (rows == 1)
            tile->totals[0][i] = (own[0] + own[1]) + (own[2] + own[3]);
    }
}

__attribute__((noinline)) static void dot_one_row(narrow_format format, dot_tile *tile) {
    FOR_FORMAT(format, dot_blocks, 1, tile);
}

__attribute__((noinline)) static void dot_rows(narrow_format format, dot_tile *tile) {
    FOR_FORMAT(format, dot_blocks, DOT_ROWS, tile);
}

/* `dots` for one row of whole blocks, as in decoding. Its lines are short, so their totals stay in registers.
 */
ALWAYS_INLINE void dot_lines_in(narrow_format format, float *c, const float *a, narrow_matrix b, int64_t n,
                                int64_t blocks) {
    for (int64_t first = 0, gap = n / LINES; first < gap; first++) {
        dot_tile tile;
        tile.rows[0] = (const VECTOR *)a;
        tile.blocks = blocks;
        UNROLLED for (int j = 0; j < LINES; j++) {
            tile.lines[j] = b.data + (first + j * gap) * b.step;
        }
        dot_blocks(format, 1, &tile);
        UNROLLED for (int j = 0; j < LINES; j++) {
            c[first + j * gap] = TYPED(sum_lanes)(tile.totals[0][j]);
        }
    }
}

__attribute__((noinline)) static void dot_lines(float *c, const float *a, narrow_matrix b, int64_t n,
                                                int64_t blocks) {
    FOR_FORMAT(b.format, dot_lines_in, c, a, b, n, blocks);
}

/* The terms past a line's whole blocks, as one more block. Of 16-bit floats it overlaps the one before it, so
 * that nothing past the line is read. */
typedef struct tail {
    int64_t offset; /* in a line */
    uint32_t
        mask[BLOCK_LENGTH]; /* of the terms that count. Zeros in a alone would turn an infinity into NaN */
    float a[FEW_ROWS][BLOCK_LENGTH];
} tail;

static void fill_tail(tail *self, matrix a, narrow_format format, int64_t m, int64_t k) {
    int64_t rest = k % BLOCK_LENGTH, overlap = format <= NARROW_BFLOAT16 ? BLOCK_LENGTH - rest : 0;
    self->offset = k / BLOCK_LENGTH * narrow_block_bytes(format) - 2 * overlap;
    memset(self->mask, 0, sizeof self->mask);
    memset(self->mask + overlap, 0xff, (size_t)rest * sizeof *self->mask);
    memset(self->a, 0, (size_t)m * sizeof *self->a);
    for (int64_t r = 0; r < m; r++)
        memcpy(self->a[r] + overlap, (float *)a.data + r * a.row_stride + k - rest,
               (size_t)rest * sizeof(float));
}

/* The lines that are taken together lie far apart, as streams. Past the last row or line, a tile repeats it.
 */
static void dots(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, int64_t k, bool accumulate) {
    bool has_tail = k % BLOCK_LENGTH;
    if (LINES > 1 && m == 1 && n % LINES == 0 && !has_tail && !accumulate) {
        dot_lines((float *)c.data, (const float *)a.data, b, n, k / BLOCK_LENGTH);
        return;
    }
    tail last;
    if (has_tail)
        fill_tail(&last, a, b.format, m, k);
    dot_tile tile = {.blocks = k / BLOCK_LENGTH};
    for (int64_t first = 0, gap = divide_up(n, LINES); first < gap; first++) {
        VECTOR ends[LINES][PARTS];
        for (int j = 0; j < LINES; j++) {
            tile.lines[j] = b.data + smaller(first + j * gap, n - 1) * b.step;
            if (has_tail)
                widen_line(b.format, (float *)ends[j], tile.lines[j] + last.offset, 1);
        }
        for (int64_t top = 0, rows; top < m; top += rows) {
            rows = m - top > 2 ? smaller(DOT_ROWS, m - top) : 1;
            for (int r = 0; r < DOT_ROWS; r++)
                tile.rows[r] = (const VECTOR *)((float *)a.data + smaller(top + r, m - 1) * a.row_stride);
            (rows > 1 ? dot_rows : dot_one_row)(b.format, &tile);
#pragma GCC unroll 1
            for (int64_t r = 0; r < rows; r++) {
                float *out = (float *)c.data + (top + r) * c.row_stride + first;
                for (int64_t j = 0; j < LINES && first + j * gap < n; j++) {
                    VECTOR total = tile.totals[r][j];
                    for (int p = 0; has_tail && p < PARTS; p++)
                        total += (VECTOR)((words)ends[j][p] & ((words *)last.mask)[p]) *
                                 ((VECTOR *)last.a[top + r])[p];
                    out[j * gap] = (accumulate ? out[j * gap] : 0) + TYPED(sum_lanes)(total);
                }
            }
        }
    }
}

ALWAYS_INLINE void streams_in(narrow_format format, matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n,
                              bool accumulate) {
    for (int64_t j = 0; j < n; j += WIDTH) {
        VECTOR right[STREAMS];
        UNROLLED for (int i = 0; i < STREAMS; i++) {
            right[i] = load_16_bits(format, b.data + i * b.step + 2 * j);
        }
#pragma GCC unroll 1
        for (int64_t r = 0; r < m; r++) {
            const float *left = (const float *)a.data + r * a.row_stride;
            VECTOR sum = {0}, *out = (VECTOR *)((float *)c.data + r * c.row_stride + j);
            UNROLLED for (int i = 0; i < STREAMS; i++) {
                sum += left[i] * right[i];
            }
            if (accumulate)
                sum += *out;
            *out = sum;
        }
    }
}

static void streams(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, bool accumulate) {
    FOR_16_BITS(b.format, streams_in, c, a, b, m, n, accumulate);
}

const narrow_loops THIS_LEVEL(narrow) = {widen, round_to, dots, streams, DOT_ROWS > 1 ? FEW_ROWS : 2};

/* The loops for narrow elements, for one SIMD level. Like BLAS, they use FMA where there is one. */
#ifdef __clang__
#pragma clang fp contract(on)
#else
#pragma GCC optimize("fp-contract=fast")
#ifdef __AVX2__
#pragma GCC target("f16c")
#endif
#endif

#include "narrow_loops.h"

#include "cpu/cpu.h"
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

#ifndef AHEAD
#define AHEAD 1024
#endif
#ifndef LINES
#define LINES (VECTOR_BYTES > 16 ? 4 : 1)
#endif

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

static void widen(float *out, int64_t stride, narrow_matrix in, int64_t lines, int64_t count) {
    int64_t blocks = count / BLOCK_LENGTH, rest = count % BLOCK_LENGTH;
    for (; lines > 0; lines--, out += stride, in.data += in.step) {
        widen_line(in.format, out, in.data, blocks);
        if (rest == 0)
            continue;
        const char *last = in.data + blocks * narrow_block_bytes(in.format);
        uint16_t padded[BLOCK_LENGTH] = {0};
        float wide[BLOCK_LENGTH];
        if (in.format <= NARROW_BFLOAT16)
            last = memcpy(padded, last, (size_t)rest * sizeof *padded);
        widen_line(in.format, wide, last, 1);
        memcpy(out + count - rest, wide, (size_t)rest * sizeof *wide);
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

/* The end of a row of a, where k is no multiple of BLOCK_LENGTH, laid over the last block of a line. Of
 * 16-bit floats that block overlaps the one before it, so that nothing past the line is read. */
typedef struct tail {
    float a[BLOCK_LENGTH];
    uint32_t counts[BLOCK_LENGTH]; /* a mask, as an infinity times 0 would be NaN */
    int64_t offset;                /* in a line */
} tail;

/* The lines that are taken together lie far apart, as streams. */
ALWAYS_INLINE void dots_in(narrow_format format, float *c, const float *a, narrow_matrix b, int64_t n,
                           int64_t blocks, const tail *last, bool accumulate) {
    enum { SUMS = 8 / LINES < PARTS ? 8 / LINES : PARTS };
    int64_t gap = divide_up(n, LINES);
    for (int64_t first = 0; first < gap; first++) {
        const char *lines[LINES];
        VECTOR sums[LINES][SUMS], parts[PARTS];
        UNROLLED for (int j = 0; j < LINES; j++) {
            lines[j] = b.data + smaller(first + j * gap, n - 1) * b.step;
            UNROLLED for (int p = 0; p < SUMS; p++) {
                sums[j][p] = (VECTOR){0};
            }
        }
        for (int64_t i = 0; i < blocks; i++) {
            UNROLLED for (int j = 0; j < LINES; j++) {
                const char *block = lines[j] + i * narrow_block_bytes(format);
                if (AHEAD)
                    __builtin_prefetch(block + AHEAD);
                load_block(parts, format, block);
                UNROLLED for (int p = 0; p < PARTS; p++) {
                    sums[j][p % SUMS] += parts[p] * ((const VECTOR *)a)[i * PARTS + p];
                }
            }
        }
        VECTOR totals[LINES];
        UNROLLED for (int j = 0; j < LINES; j++) {
            totals[j] = sums[j][0];
            UNROLLED for (int p = 1; p < SUMS; p++) {
                totals[j] += sums[j][p];
            }
        }
#pragma GCC unroll 1
        for (int64_t j = 0, column = first; j < LINES && column < n; j++, column += gap) {
            VECTOR total = totals[j];
            if (last) {
                load_block(parts, format, b.data + column * b.step + last->offset);
                UNROLLED for (int p = 0; p < PARTS; p++) {
                    total += (VECTOR)((words)parts[p] & ((const words *)last->counts)[p]) *
                             ((const VECTOR *)last->a)[p];
                }
            }
            c[column] = (accumulate ? c[column] : 0) + TYPED(sum_lanes)(total);
        }
    }
}

static void dots(float *c, const float *a, narrow_matrix b, int64_t n, int64_t k, bool accumulate) {
    int64_t blocks = k / BLOCK_LENGTH, rest = k % BLOCK_LENGTH;
    int64_t overlap = b.format <= NARROW_BFLOAT16 ? BLOCK_LENGTH - rest : 0;
    tail last = {.offset = blocks * narrow_block_bytes(b.format) - 2 * overlap};
    if (rest) {
        memcpy(last.a + overlap, a + k - rest, (size_t)rest * sizeof *a);
        memset(last.counts + overlap, 0xff, (size_t)rest * sizeof *last.counts);
    }
    FOR_FORMAT(b.format, dots_in, c, a, b, n, blocks, rest ? &last : NULL, accumulate);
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

const narrow_loops THIS_LEVEL(narrow) = {widen, round_to, dots, streams};

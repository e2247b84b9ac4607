/* Only the AVX-512 level has these loops.
 *
 * The instruction takes subnormal numbers for zero, in its operands and in its totals. So the least
 * magnitudes of both sides are watched, and where a subnormal number could arise, the tile uses FMA instead.
 */
#include "pair_products.h"

#include "cpu/cpu.h"
#include "simd.h"

#ifdef __AVX512F__
#include <immintrin.h>

/* A panel is PANEL columns of b, in two vectors for each pair of its rows. */
enum { TILE_ROWS = 8, PANEL = 32, HALVES = 32, DEPTH = 512 };

typedef struct tile {
    float *c;
    const uint16_t *a;
    const __m512i *panel;
    int64_t c_stride, a_stride, rows, depth;
    __mmask32 columns;
    bool accumulate;
} tile;

static __mmask32 first_of(int64_t count) {
    return count >= HALVES ? ~0U : (1U << count) - 1;
}

/* ---- Watching for small numbers ---- */

/* Keeps the least of twice each magnitude, less 1, in which a zero wraps to the top. */
static __m512i least_with(__m512i least, __m512i halves) {
    return _mm512_min_epu16(least, _mm512_add_epi16(_mm512_add_epi16(halves, halves), _mm512_set1_epi16(-1)));
}

/* At most the biased exponent of any nonzero number that was seen. */
static int least_exponent(__m512i least) {
    __m512i odd = _mm512_srli_epi32(least, 16), even = _mm512_and_si512(least, _mm512_set1_epi32(0xffff));
    return (int)(_mm512_reduce_min_epu32(_mm512_min_epu32(odd, even)) >> 8);
}

static int least_in_rows(const uint16_t *a, int64_t stride, int64_t rows, int64_t count) {
    __m512i least = _mm512_set1_epi16(-1);
    for (int64_t r = 0; r < rows; r++) {
        for (int64_t i = 0; i < count; i += HALVES)
            least = least_with(least, _mm512_maskz_loadu_epi16(first_of(count - i), a + r * stride + i));
    }
    return least_exponent(least);
}

/* Whether each product, with its 14 bits of fraction, is a multiple of the least normal number, 2^-126. Each
 * total is then one too. */
static bool stays_normal(int a, int b) {
    return a > 0 && b > 0 && (a - 127) + (b - 127) - 14 >= -126;
}

/* ---- Packing. Both functions give the least exponent ---- */

static int pack_rows(__m512i *panel, narrow_matrix b, int64_t columns, int64_t depth) {
    static const uint16_t order[HALVES] = {0, 32, 1, 33, 2,  34, 3,  35, 4,  36, 5,  37, 6,  38, 7,  39,
                                           8, 40, 9, 41, 10, 42, 11, 43, 12, 44, 13, 45, 14, 46, 15, 47};
    __m512i left = _mm512_loadu_si512(order), right = _mm512_add_epi16(left, _mm512_set1_epi16(16));
    __m512i least = _mm512_set1_epi16(-1);
    for (int64_t i = 0; i < depth; i += 2) {
        __m512i upper = _mm512_maskz_loadu_epi16(first_of(columns), b.data + i * b.step), lower = {0};
        if (i + 1 < depth)
            lower = _mm512_maskz_loadu_epi16(first_of(columns), b.data + (i + 1) * b.step);
        least = least_with(least_with(least, upper), lower);
        panel[i] = _mm512_permutex2var_epi16(upper, left, lower);
        panel[i + 1] = _mm512_permutex2var_epi16(upper, right, lower);
    }
    return least_exponent(least);
}

/* Transposes squares of 16 pairs, as pack_turned does. Past `columns`, the last column is repeated. */
static int pack_columns(__m512i *panel, narrow_matrix b, int64_t columns, int64_t depth) {
    __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1)), least = _mm512_set1_epi16(-1);
    for (int64_t half = 0; half < 2; half++) {
        for (int64_t i = 0; i < depth; i += HALVES) {
            __m512i steps[2][16];
            UNROLLED for (int j = 0; j < 16; j++) {
                const char *line = b.data + smaller(16 * half + j, columns - 1) * b.step;
                steps[0][j] = _mm512_maskz_loadu_epi16(first_of(depth - i), line + 2 * i);
                least = least_with(least, steps[0][j]);
            }
            UNROLLED for (int step = 0; step < 4; step++) {
                const __m512i *from = steps[step % 2];
                UNROLLED for (int64_t j = 0; j < 16; j++) {
                    steps[!(step % 2)][j] =
                        _mm512_permutex2var_epi32(from[j % 8 * 2], j < 8 ? even : odd, from[j % 8 * 2 + 1]);
                }
            }
            UNROLLED for (int64_t j = 0; j < 16; j++) {
                panel[i + 2 * j + half] = steps[0][j];
            }
        }
    }
    return least_exponent(least);
}

/* ---- Tiles ---- */

#define WITH_PAIRS __attribute__((target("avx512bf16,avx512bw,avx512dq")))

WITH_PAIRS ALWAYS_INLINE __m512 add_pairs(bool may_flush, __m512 sums, __m512i a, __m512i b) {
    if (may_flush)
        return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
    __m512i high = _mm512_set1_epi32(-0x10000); /* the instruction adds the second term first */
    sums = _mm512_fmadd_ps((__m512)(a & high), (__m512)(b & high), sums);
    return _mm512_fmadd_ps((__m512)_mm512_slli_epi32(a, 16), (__m512)_mm512_slli_epi32(b, 16), sums);
}

/* Past the tile's rows, the last one is repeated and not stored. */
WITH_PAIRS ALWAYS_INLINE void run_tile(bool may_flush, const tile *job) {
    const uint16_t *rows[TILE_ROWS];
    __m512 sums[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
        rows[r] = job->a + smaller(r, job->rows - 1) * job->a_stride;
        sums[r][0] = sums[r][1] = _mm512_setzero_ps();
        __builtin_prefetch(job->c + smaller(r, job->rows - 1) * job->c_stride);
        __builtin_prefetch(job->c + smaller(r, job->rows - 1) * job->c_stride + 16);
        __builtin_prefetch(job->c + smaller(r, job->rows - 1) * job->c_stride + 31);
    }
    int64_t i = 0;
    for (; i + 1 < job->depth; i += 2) {
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            int32_t pair;
            memcpy(&pair, rows[r] + i, sizeof pair);
            sums[r][0] = add_pairs(may_flush, sums[r][0], _mm512_set1_epi32(pair), job->panel[i]);
            sums[r][1] = add_pairs(may_flush, sums[r][1], _mm512_set1_epi32(pair), job->panel[i + 1]);
        }
    }
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
        UNROLLED for (int64_t half = 0; half < 2; half++) {
            if (r >= job->rows)
                continue;
            __mmask16 stored = (__mmask16)(job->columns >> 16 * half);
            float *out = job->c + r * job->c_stride + 16 * half;
            __m512 total = sums[r][half];
            if (i < job->depth)
                total = add_pairs(may_flush, total, _mm512_set1_epi32(rows[r][i]), job->panel[i + half]);
            _mm512_mask_storeu_ps(out, stored,
                                  total + _mm512_maskz_loadu_ps(job->accumulate ? stored : 0, out));
        }
    }
}

WITH_PAIRS __attribute__((noinline)) static void tile_by_pairs(const tile *job) {
    run_tile(true, job);
}

WITH_PAIRS __attribute__((noinline)) static void tile_by_terms(const tile *job) {
    run_tile(false, job);
}

/* Fetches lines `first` to `last` of a panel that is yet to be packed. */
static void fetch(narrow_matrix b, int64_t first, int64_t last, int64_t count) {
    for (int64_t line = first; line < last; line++) {
        for (int64_t i = 0; i < count; i += HALVES)
            __builtin_prefetch(b.data + line * b.step + 2 * i, 0, 2);
    }
}

void pairs_multiply(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, int64_t k, bool accumulate) {
    __m512i panel[DEPTH];
    int64_t depth = divide_up(divide_up(k, divide_up(k, DEPTH)), HALVES) * HALVES;
    int64_t down = b.has_rows ? b.step : 2, across = b.has_rows ? 2 : b.step;
    for (int64_t top = 0; top < k; top += depth) {
        const uint16_t *part = (const uint16_t *)a.data + top;
        tile job = {.panel = panel,
                    .c_stride = c.row_stride,
                    .a_stride = a.row_stride,
                    .depth = smaller(depth, k - top),
                    .accumulate = accumulate || top > 0};
        int least_of_a = least_in_rows(part, a.row_stride, m, job.depth);
        narrow_matrix source = {b.data + top * down, b.step};
        for (int64_t left = 0; left < n; left += PANEL) {
            int least_of_b =
                (b.has_rows ? pack_rows : pack_columns)(panel, source, smaller(PANEL, n - left), job.depth);
            job.columns = first_of(n - left);
            source.data += PANEL * across;
            int64_t lines = left + PANEL >= n ? 0
                            : b.has_rows      ? job.depth
                                              : PANEL,
                    share = divide_up(lines, divide_up(m, TILE_ROWS));
            for (int64_t row = 0, line = 0; row < m; row += TILE_ROWS, line += share) {
                fetch(source, line, smaller(line + share, lines), b.has_rows ? PANEL : job.depth);
                job.c = (float *)c.data + row * c.row_stride + left;
                job.a = part + row * a.row_stride;
                job.rows = smaller(TILE_ROWS, m - row);
                (stays_normal(least_of_a, least_of_b) ? tile_by_pairs : tile_by_terms)(&job);
            }
        }
    }
}
#endif

/* The products by pairs. Only the AVX-512 level has them. */
#include "pair_products.h"

#include "cpu/cpu.h"
#include "simd.h"

#ifdef __AVX512F__
#include <immintrin.h>

/* A panel is PANEL columns of b, up to DEPTH deep, in two vectors for each pair of its rows. */
enum { PANEL = 32, HALVES = 32, DEPTH = 512 };

/* Some rows of the result, from a panel. Where it has fewer than its kind allows, the last one is repeated,
 * and not stored. */
typedef struct tile {
    float *c;
    const char *a;
    const __m512i *panel;
    int64_t c_stride, a_step, rows, depth;
    const char *next; /* is fetched meanwhile, a step further for each pair */
    int64_t next_step;
    __mmask32 columns;
    bool accumulate;
} tile;

static __mmask32 first_of(int64_t count) {
    return count >= HALVES ? ~0U : (1U << count) - 1;
}

/* Transposes HALVES terms of 16 columns into half a panel, by the steps of pack_turned. */
__attribute__((noinline)) static void turn(__m512i *panel, const __m512i *columns) {
    __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1)), steps[4][16];
    UNROLLED for (int step = 0; step < 4; step++) {
        const __m512i *from = step ? steps[step - 1] : columns;
        UNROLLED for (int64_t j = 0; j < 16; j++) {
            steps[step][j] =
                _mm512_permutex2var_epi32(from[j % 8 * 2], j < 8 ? even : odd, from[j % 8 * 2 + 1]);
        }
    }
    UNROLLED for (int64_t j = 0; j < 16; j++) {
        panel[2 * j] = steps[3][j];
    }
}

static void fetch_result(const tile *job) {
    for (int64_t r = 0; r < job->rows; r++) {
        for (int64_t column = 0; column <= PANEL; column += 16)
            __builtin_prefetch(job->c + r * job->c_stride + column);
    }
}

/* `totals` has two vectors for each row. */
__attribute__((noinline)) static void store(const tile *job, const __m512 *totals) {
    __mmask32 stored = job->columns, loaded = job->accumulate ? stored : 0;
    for (int64_t r = 0; r < job->rows; r++) {
        float *out = job->c + r * job->c_stride;
        __m512 left = totals[2 * r] + _mm512_maskz_loadu_ps((__mmask16)loaded, out);
        __m512 right = totals[2 * r + 1] + _mm512_maskz_loadu_ps((__mmask16)(loaded >> 16), out + 16);
        _mm512_mask_storeu_ps(out, (__mmask16)stored, left);
        _mm512_mask_storeu_ps(out + 16, (__mmask16)(stored >> 16), right);
    }
}

ALWAYS_INLINE __m512i spread_pair(const void *at) {
    int32_t pair;
    memcpy(&pair, at, sizeof pair);
    return _mm512_set1_epi32(pair);
}

static int64_t even_depth(int64_t k) {
    return divide_up(divide_up(k, divide_up(k, DEPTH)), HALVES) * HALVES;
}

/* ---- bfloat16 ----
 *
 * The instruction takes subnormal numbers for zero, in its operands and in its totals. So the least
 * magnitudes of both sides are watched, and where a subnormal number could arise, the tile uses FMA instead.
 */

enum { BFLOAT16_ROWS = 8 };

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

/* This and pack_columns give the least exponent. */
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

/* Past `columns`, the last column is repeated. */
static int pack_columns(__m512i *panel, narrow_matrix b, int64_t columns, int64_t depth) {
    __m512i least = _mm512_set1_epi16(-1), square[16];
    for (int64_t half = 0; half < 2; half++) {
        for (int64_t i = 0; i < depth; i += HALVES) {
#pragma GCC unroll 1
            for (int j = 0; j < 16; j++) {
                const char *line = b.data + smaller(16 * half + j, columns - 1) * b.step;
                square[j] = _mm512_maskz_loadu_epi16(first_of(depth - i), line + 2 * i);
                least = least_with(least, square[j]);
            }
            turn(panel + i + half, square);
        }
    }
    return least_exponent(least);
}

/* Adds the terms of a tile from `first` on, by FMA. */
__attribute__((noinline)) static void add_terms(const tile *job, __m512 *restrict totals, int64_t first) {
    for (int64_t i = first; i < job->depth; i++) {
        __m512 terms[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            __m512i pairs = job->panel[i - i % 2 + half];
            terms[half] = (__m512)(_mm512_sll_epi32(pairs, _mm_cvtsi32_si128(i % 2 ? 0 : 16)) &
                                   _mm512_set1_epi32(-0x10000));
        }
        UNROLLED for (int j = 0; j < 2 * BFLOAT16_ROWS; j++) {
            const int16_t *row = (const int16_t *)(job->a + smaller(j / 2, job->rows - 1) * job->a_step);
            totals[j] = _mm512_fmadd_ps((__m512)_mm512_slli_epi32(_mm512_set1_epi16(row[i]), 16),
                                        terms[j % 2], totals[j]);
        }
    }
}

/* Sums the first `count` terms of a tile, which are whole pairs. */
__attribute__((noinline, target("avx512bf16"))) static void sum_pairs(const tile *job, __m512 *totals,
                                                                      int64_t count) {
    const char *rows[BFLOAT16_ROWS], *next = job->next;
    __m512 sums[2 * BFLOAT16_ROWS];
    UNROLLED for (int64_t r = 0; r < BFLOAT16_ROWS; r++) {
        rows[r] = job->a + smaller(r, job->rows - 1) * job->a_step;
        sums[2 * r] = sums[2 * r + 1] = _mm512_setzero_ps();
    }
    for (int64_t i = 0; i < count; i += 2, next += job->next_step) {
        __builtin_prefetch(next, 0, 2);
        __builtin_prefetch(next + job->next_step / 2, 0, 2);
        UNROLLED for (int j = 0; j < 2 * BFLOAT16_ROWS; j++) {
            sums[j] = _mm512_dpbf16_ps(sums[j], (__m512bh)spread_pair(rows[j / 2] + 2 * i),
                                       (__m512bh)job->panel[i + j % 2]);
        }
    }
    UNROLLED for (int j = 0; j < 2 * BFLOAT16_ROWS; j++) {
        totals[j] = sums[j];
    }
}

/* The first one or two tiles of a part of a panel fetch as much of the next panel, where that is one run of
 * memory or of rows. */
void bfloat16_pairs_multiply(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, int64_t k,
                             bool accumulate) {
    __m512i panel[DEPTH];
    int64_t depth = even_depth(k), down = b.has_rows ? b.step : 2, across = b.has_rows ? 2 : b.step;
    int64_t fetch_step = b.has_rows ? b.step : b.step < 4 * k ? CACHE_LINE : 0;
    fetch_step *= m > BFLOAT16_ROWS ? 1 : 2;
    int least_of_a = least_in_rows((const uint16_t *)a.data, a.row_stride, m, k);
    tile job = {.panel = panel, .c_stride = c.row_stride, .a_step = 2 * a.row_stride};
    for (int64_t left = 0; left < n; left += PANEL) {
        job.columns = first_of(n - left);
        job.next = b.data + (left + PANEL) * across + CACHE_LINE - 1;
        for (int64_t top = 0; top < k; top += depth) {
            narrow_matrix part = {b.data + top * down + left * across, b.step};
            job.depth = smaller(depth, k - top);
            job.accumulate = accumulate || top > 0;
            int least_of_b =
                (b.has_rows ? pack_rows : pack_columns)(panel, part, smaller(PANEL, n - left), job.depth);
            int64_t paired = stays_normal(least_of_a, least_of_b) ? job.depth - job.depth % 2 : 0;
            for (int64_t row = 0; row < m; row += BFLOAT16_ROWS) {
                __m512 totals[2 * BFLOAT16_ROWS];
                job.c = (float *)c.data + row * c.row_stride + left;
                job.a = a.data + row * job.a_step + 2 * top;
                job.rows = smaller(BFLOAT16_ROWS, m - row);
                job.next_step = row <= BFLOAT16_ROWS ? fetch_step : 0;
                fetch_result(&job);
                sum_pairs(&job, totals, paired);
                if (paired < job.depth)
                    add_terms(&job, totals, paired);
                store(&job, totals);
                job.next += paired / 2 * job.next_step;
            }
        }
    }
}

/* ---- Quantised blocks ----
 *
 * A block's products are summed as integers, and then scaled into the float32 total. In a panel, the pairs of
 * each block are followed by two vectors of its scales. */

enum { INTEGER_ROWS = 6, PACKED_BLOCK = BLOCK_LENGTH + 2 };

bool fixed_from_floats(fixed_block *out, const float *row, int64_t count) {
    for (; count > 0; count -= BLOCK_LENGTH, row += BLOCK_LENGTH, out++) {
        __mmask32 used = first_of(count);
        __m512 x[] = {_mm512_maskz_loadu_ps((__mmask16)used, row),
                      _mm512_maskz_loadu_ps((__mmask16)(used >> 16), row + 16)};
        uint32_t largest = _mm512_reduce_max_epu32(
            _mm512_max_epu32((__m512i)_mm512_abs_ps(x[0]), (__m512i)_mm512_abs_ps(x[1])));
        uint32_t exponent = largest ? largest >> 23 : 127;
        if (exponent <= 14 || exponent == 255)
            return false;
        out->scale =
            float_from_bits((exponent - 14) << 23); /* a power of two, so that dividing by it is exact */
        for (int64_t half = 0; half < 2; half++)
            _mm256_storeu_si256((void *)(out->levels + 16 * half),
                                _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(x[half] * (1 / out->scale))));
    }
    return true;
}

static __m512i levels_of(const char *block, narrow_format format) {
    static const int16_t LEVELS[HALVES] = {FOUR_BIT_LEVELS, FOUR_BIT_LEVELS}; /* an index has 5 bits */
    if (format == NARROW_8_BITS)
        return _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)block));
    __m512i twice = _mm512_cvtepu8_epi16(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)block)));
    return _mm512_permutexvar_epi16(_mm512_mask_srli_epi16(twice, 0xffff0000, twice, 4),
                                    _mm512_loadu_si512(LEVELS));
}

static void pack_blocks(__m512i *panel, narrow_matrix b, int64_t columns, int64_t blocks) {
    int64_t bytes = narrow_block_bytes(b.format);
    for (int64_t i = 0; i < 2 * blocks; i++) {
        __m512i square[16], *packed = panel + i / 2 * PACKED_BLOCK + i % 2;
#pragma GCC unroll 1
        for (int j = 0; j < 16; j++) {
            const char *block = b.data + smaller(i % 2 * 16 + j, columns - 1) * b.step + i / 2 * bytes;
            uint16_t stored;
            memcpy(&stored, block + bytes - SCALE_BYTES, sizeof stored);
            memcpy((float *)(packed + BLOCK_LENGTH) + j, &(float){bfloat16_to_float(stored)}, sizeof(float));
            square[j] = levels_of(block, b.format);
        }
        turn(packed, square);
    }
}

__attribute__((noinline, target("avx512vnni"))) static void sum_blocks(const tile *job, __m512 *totals) {
    const fixed_block *rows[INTEGER_ROWS];
    const char *next = job->next;
    __m512 scaled[2 * INTEGER_ROWS];
    UNROLLED for (int64_t r = 0; r < INTEGER_ROWS; r++) {
        rows[r] = (const fixed_block *)(job->a + smaller(r, job->rows - 1) * job->a_step);
        scaled[2 * r] = scaled[2 * r + 1] = _mm512_setzero_ps();
    }
    for (int64_t block = 0; block < job->depth / BLOCK_LENGTH; block++) {
        const __m512i *pairs = job->panel + block * PACKED_BLOCK;
        __m512i sums[2 * INTEGER_ROWS];
        UNROLLED for (int j = 0; j < 2 * INTEGER_ROWS; j++) {
            sums[j] = _mm512_setzero_si512();
        }
#pragma GCC unroll 1
        for (int64_t i = 0; i < BLOCK_LENGTH; i += 2, next += job->next_step) {
            __builtin_prefetch(next, 0, 2);
            UNROLLED for (int j = 0; j < 2 * INTEGER_ROWS;
                          j++) { /* with the intrinsic, GCC 12 copies each sum twice */
                __asm__("vpdpwssd %2, %1, %0"
                        : "+v"(sums[j])
                        : "v"(spread_pair(rows[j / 2][block].levels + i)), "v"(pairs[i + j % 2]));
            }
        }
        UNROLLED for (int j = 0; j < 2 * INTEGER_ROWS; j++) {
            __m512 sum = _mm512_cvtepi32_ps(sums[j]) * (__m512)pairs[BLOCK_LENGTH + j % 2];
            scaled[j] = _mm512_fmadd_ps(sum, _mm512_set1_ps(rows[j / 2][block].scale), scaled[j]);
        }
    }
    UNROLLED for (int j = 0; j < 2 * INTEGER_ROWS; j++) {
        totals[j] = scaled[j];
    }
}

/* The first two tiles of a part of a panel fetch as much of the next panel. */
void integer_pairs_multiply(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, int64_t k,
                            bool accumulate) {
    __m512i panel[DEPTH / BLOCK_LENGTH * PACKED_BLOCK];
    int64_t depth = even_depth(k) / BLOCK_LENGTH, blocks = divide_up(k, BLOCK_LENGTH),
            bytes = narrow_block_bytes(b.format);
    tile job = {
        .panel = panel, .c_stride = c.row_stride, .a_step = a.row_stride * (int64_t)sizeof(fixed_block)};
    for (int64_t left = 0; left < n; left += PANEL) {
        job.columns = first_of(n - left);
        job.next = b.data + (left + PANEL) * b.step;
        for (int64_t top = 0; top < blocks; top += depth) {
            narrow_matrix part = {b.data + top * bytes + left * b.step, b.step, b.format};
            job.depth = smaller(depth, blocks - top) * BLOCK_LENGTH;
            job.accumulate = accumulate || top > 0;
            pack_blocks(panel, part, smaller(PANEL, n - left), job.depth / BLOCK_LENGTH);
            for (int64_t row = 0; row < m; row += INTEGER_ROWS) {
                __m512 totals[2 * INTEGER_ROWS];
                job.c = (float *)c.data + row * c.row_stride + left;
                job.a = (const char *)((const fixed_block *)a.data + row * a.row_stride + top);
                job.rows = smaller(INTEGER_ROWS, m - row);
                job.next_step = row <= INTEGER_ROWS ? bytes : 0;
                fetch_result(&job);
                sum_blocks(&job, totals);
                store(&job, totals);
                job.next += job.depth / 2 * job.next_step;
            }
        }
    }
}
#endif

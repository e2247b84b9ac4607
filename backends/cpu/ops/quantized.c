/* Making quantised blocks, reading them, and multiplying by them. quantized_format.h has their format. */
#include "common/scalar.h"
#include "cpu/dense.h"
#include "cpu/simd/narrow_loops.h"
#include "cpu/simd/pair_products.h"
#include "cpu/simd/products.h"

#include <stdatomic.h>

/* ---- Making blocks. One portable loop serves, so that every processor makes the same ---- */

static const int16_t LEVELS[] = {FOUR_BIT_LEVELS},
                     CODES[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

/* The search is in fixed point, where the element of the largest magnitude is ONE. That element is put at a
 * **place** among the levels, in units of 1 / PLACE. */
enum { ONE = 1 << 14, PLACE = 128 };

/* Gives for each element the entry of LEVELS or CODES for its nearest level. */
static inline void find_nearest(int16_t *restrict found, const int16_t *table, const int16_t *x,
                                int16_t place) {
    typedef int16_t eight __attribute__((vector_size(16), aligned(2), may_alias));
    eight *all = (eight *)found;
    for (int i = 0; i < BLOCK_LENGTH; i++)
        found[i] = (int16_t)(x[i] * place >> 16); /* in units of 4 / PLACE */
    for (int i = 0; i < BLOCK_LENGTH / 8; i++) {
        eight entries = (eight){0} + table[0];
#pragma GCC unroll 15
        for (int j = 1; j < 16; j++)
            entries += (all[i] > (int16_t)((LEVELS[j - 1] + LEVELS[j]) * (PLACE / 8) - 1)) &
                       (int16_t)(table[j] - table[j - 1]);
        all[i] = entries;
    }
}

/* The scale of least squared error, over the largest element. It tries some places near each end of the
 * levels, and fits a scale to the codes that result. */
static float best_scale(const int16_t *x) {
    static const int16_t TRIED[] = {-141, -134, -127, -120, -113, 99, 106, 113};
    float best = 0, best_fit = 0;
    for (size_t attempt = 0; attempt < sizeof TRIED / sizeof *TRIED; attempt++) {
        int16_t levels[BLOCK_LENGTH];
        int32_t products = 0, squares = 0;
        find_nearest(levels, LEVELS, x, (int16_t)(TRIED[attempt] * PLACE));
        for (int i = 0; i < BLOCK_LENGTH; i++) {
            products += levels[i] * x[i];
            squares += levels[i] * levels[i];
        }
        float scale = (float)products / (float)squares, fit = scale * (float)products;
        best = fit > best_fit ? scale : best;
        best_fit = fit > best_fit ? fit : best_fit;
    }
    return best / ONE;
}

static uint16_t limited(uint32_t scale, uint16_t limit) {
    return (uint16_t)((scale & 0x7fff) > limit ? (scale & 0x8000) | limit : scale);
}

/* Both write the codes of elements that are at most `largest` in magnitude, and give the scale. */
static uint16_t code_in_4_bits(uint8_t *restrict codes, const float *x, float largest, uint16_t limit) {
    int32_t has_it = 0;
    for (int i = 0; i < BLOCK_LENGTH; i++)
        has_it |= x[i] == largest;
    float extreme = has_it ? largest : -largest;
    int16_t fixed[BLOCK_LENGTH], found[BLOCK_LENGTH];
    for (int i = 0; i < BLOCK_LENGTH; i++)
        fixed[i] = (int16_t)(x[i] / extreme * ONE);
    uint16_t scale = limited(bfloat16_from_float(best_scale(fixed) * extreme), limit);
    float place = extreme / bfloat16_to_float(scale) * PLACE;
    place = place < INT16_MAX ? place : INT16_MAX;
    find_nearest(found, CODES, fixed, (int16_t)(place > INT16_MIN ? place : INT16_MIN));
    for (int i = 0; i < BLOCK_LENGTH / 2; i++)
        codes[i] = (uint8_t)(found[i] | found[BLOCK_LENGTH / 2 + i] << 4);
    return scale;
}

static uint16_t code_in_8_bits(uint8_t *restrict codes, const float *x, float largest, uint16_t limit) {
    const float ROUNDER = 0x1.8p23F; /* beside it, a float's last place is 1 */
    uint16_t scale = limited((float_bits(largest / INT8_MAX) + 0xffff) >> 16, limit); /* rounded up */
    for (int i = 0; i < BLOCK_LENGTH; i++) {
        float level = x[i] / bfloat16_to_float(scale);
        level = level < INT8_MAX ? level : INT8_MAX;
        codes[i] = (uint8_t)float_bits((level > -INT8_MAX ? level : -INT8_MAX) + ROUNDER);
    }
    return scale;
}

/* A block with a NaN or an infinity gets a scale of NaN. One of subnormal numbers becomes zeros. */
static void make_block(uint8_t *block, const float *x, int bits, moth_dtype dtype) {
    /* Up to this scale, no level overflows the dtype. */
    uint16_t limit = bfloat16_from_float(dtype == MOTH_FLOAT16 ? 0x1p9F : 0x1p121F);
    int32_t magnitude = 0;
    for (int i = 0; i < BLOCK_LENGTH; i++) {
        int32_t own = (int32_t)(float_bits(x[i]) & 0x7fffffff);
        magnitude = own > magnitude ? own : magnitude;
    }
    float largest = float_from_bits((uint32_t)magnitude);
    int length = quantized_block_bytes(bits) - SCALE_BYTES;
    uint16_t scale = isfinite(largest) ? 0 : bfloat16_from_float(NAN);
    if (scale || largest < 0x1p-126F)
        memset(block, 0, (size_t)length);
    else
        scale =
            bits == 4 ? code_in_4_bits(block, x, largest, limit) : code_in_8_bits(block, x, largest, limit);
    block[length] = (uint8_t)scale;
    block[length + 1] = (uint8_t)(scale >> 8);
}

/* ---- Conversions. A range is of blocks, counted through all rows ---- */

typedef struct conversion {
    strided elements;
    uint8_t *blocks;
    int64_t width, blocks_in_row;
    int bits;
} conversion;

static int bits_of(const moth_tensor *blocks) {
    return (int)(blocks->shape[blocks->ndim - 1] - SCALE_BYTES) * 8 / BLOCK_LENGTH;
}

static narrow_format format_of(int bits) {
    return bits == 4 ? NARROW_4_BITS : NARROW_8_BITS;
}

/* The elements of some blocks of one row, from block `start` and before `end`. Gives their count. */
static int64_t next_stretch(const conversion *job, int64_t start, int64_t end, int64_t *first) {
    int64_t column = start % job->blocks_in_row * BLOCK_LENGTH;
    *first = start / job->blocks_in_row * job->width + column;
    return smaller(smaller(BLOCK, job->width - column), (end - start) * BLOCK_LENGTH);
}

static void quantize_range(const void *data, int64_t start, int64_t end) {
    const conversion *job = data;
    float x[BLOCK + BLOCK_LENGTH];
    while (start < end) {
        int64_t first, count = next_stretch(job, start, end, &first);
        strided_gather(&job->elements, first, count, MOTH_FLOAT32, x);
        memset(x + count, 0, BLOCK_LENGTH * sizeof *x);
        for (int64_t i = 0; i < count; i += BLOCK_LENGTH, start++)
            make_block(job->blocks + start * quantized_block_bytes(job->bits), x + i, job->bits,
                       job->elements.dtype);
    }
}

static void dequantize_range(const void *data, int64_t start, int64_t end) {
    const conversion *job = data;
    float buffer[BLOCK];
    while (start < end) {
        int64_t first, count = next_stretch(job, start, end, &first);
        float *direct = strided_direct(&job->elements, first, count, MOTH_FLOAT32);
        narrow_matrix line = {(char *)job->blocks + start * quantized_block_bytes(job->bits), 0,
                              format_of(job->bits)};
        BEST_LEVEL(narrow)->widen(direct ? direct : buffer, 0, line, 1, count);
        if (!direct)
            strided_scatter(&job->elements, first, count, MOTH_FLOAT32, buffer);
        start += divide_up(count, BLOCK_LENGTH);
    }
}

static moth_status convert(moth_call *call, const moth_tensor *x, const moth_tensor *blocks,
                           range_work work) {
    dense bytes;
    MOTH_TRY(dense_read(call, strided_of(blocks), MOTH_UINT8, &bytes));
    conversion job = {strided_of(x), (uint8_t *)bytes.data, x->shape[x->ndim - 1], blocks->shape[x->ndim - 1],
                      bits_of(blocks)};
    cpu_for_ranges(call, blocks->numel / blocks->shape[x->ndim], GRAIN / BLOCK_LENGTH, work, &job);
    return MOTH_OK;
}

static moth_status quantize(moth_call *call) {
    return convert(call, call->args[0].tensor, call->results[0].tensor, quantize_range);
}

static moth_status dequantize(moth_call *call) {
    return convert(call, call->results[0].tensor, call->args[0].tensor, dequantize_range);
}

/* ---- Products ---- */

enum { TILE = 512 };

typedef struct product {
    dense x, out;
    fixed_block *fixed; /* x in fixed point, for a product by pairs */
    _Atomic bool *is_fixed;
    narrow_matrix weight;
    int64_t m, n, k, tile_m, tile_n;
    bool accumulate;
} product;

/* There is no hurry in float64, so the weights are widened a small square at a time. */
static void multiply_doubles(matrix c, matrix a, narrow_matrix b, int64_t m, int64_t n, int64_t k,
                             bool accumulate, double *square) {
    float *floats = (float *)(square + (ptrdiff_t)BLOCK_LENGTH * BLOCK_LENGTH);
    for (int64_t top = 0; top < k; top += BLOCK_LENGTH, b.data += narrow_block_bytes(b.format)) {
        for (int64_t left = 0; left < n; left += BLOCK_LENGTH) {
            int64_t columns = smaller(BLOCK_LENGTH, n - left), depth = smaller(BLOCK_LENGTH, k - top);
            BEST_LEVEL(narrow)->widen(floats, BLOCK_LENGTH,
                                      (narrow_matrix){b.data + left * b.step, b.step, b.format}, columns,
                                      BLOCK_LENGTH);
            for (int64_t i = 0; i < columns * BLOCK_LENGTH; i++)
                square[i] = floats[i];
            matrix out = {c.data + left * sizeof(double), c.row_stride, 1},
                   part = {a.data + top * sizeof(double), a.row_stride, 1};
            BEST_LEVEL(products)->of[MOTH_FLOAT64](out, part, (matrix){(char *)square, 1, BLOCK_LENGTH}, m,
                                                   columns, depth, accumulate || top > 0);
        }
    }
}

static void multiply_tile(const void *data, int64_t tile, void *scratch) {
    const product *job = data;
    int64_t across = divide_up(job->n, job->tile_n);
    int64_t row = tile / across * job->tile_m, column = tile % across * job->tile_n;
    int64_t m = smaller(job->tile_m, job->m - row), n = smaller(job->tile_n, job->n - column);
    matrix c = {dense_at(&job->out, row * job->n + column), job->n, 1},
           a = {dense_at(&job->x, row * job->k), job->k, 1};
    narrow_matrix b = {job->weight.data + column * job->weight.step, job->weight.step, job->weight.format};
    if (HAS_PAIRS && *job->is_fixed) {
        int64_t blocks = divide_up(job->k, BLOCK_LENGTH);
        integer_pairs_multiply(c, (matrix){(char *)(job->fixed + row * blocks), blocks, 1}, b, m, n, job->k,
                               job->accumulate);
    } else if (job->x.dtype == MOTH_FLOAT64) {
        multiply_doubles(c, a, b, m, n, job->k, job->accumulate, scratch);
    } else {
        narrow_multiply(c, a, b, m, n, job->k, job->accumulate, scratch);
    }
}

static void fix_rows(const void *data, int64_t start, int64_t end) {
    const product *job = data;
    for (int64_t row = start; HAS_PAIRS && row < end; row++) {
        if (!fixed_from_floats(job->fixed + row * divide_up(job->k, BLOCK_LENGTH),
                               dense_at(&job->x, row * job->k), job->k))
            *job->is_fixed = false;
    }
}

static moth_status multiply(moth_call *call, product job) {
    _Atomic bool is_fixed = cpu_pairs >= PAIRS_OF_INTEGERS && job.x.dtype == MOTH_FLOAT32 &&
                            job.m >= LEAST_INTEGER_ROWS && job.n >= BLOCK_LENGTH;
    job.is_fixed = &is_fixed;
    if (is_fixed) {
        void *fixed;
        MOTH_TRY(
            moth_call_scratch(call, job.m * divide_up(job.k, BLOCK_LENGTH), sizeof(fixed_block), &fixed));
        job.fixed = fixed;
        cpu_for_ranges(call, job.m, grain_for(job.k), fix_rows, &job);
    }
    job.tile_m = divide_up(job.m, divide_up(job.m, TILE));
    job.tile_n = narrow_tile_columns(job.tile_m, job.n, job.k);
    int64_t tiles = divide_up(job.m, job.tile_m) * divide_up(job.n, job.tile_n);
    return cpu_for_uncleared_tasks(call, tiles, moth_call_threads(call), NARROW_SCRATCH_BYTES, multiply_tile,
                                   &job);
}

static moth_status quantized_linear(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor, *blocks = call->args[1].tensor,
                      *out = call->results[0].tensor;
    moth_dtype dtype = computing_dtype(x->dtype);
    if (!KEEPS_DTYPE(x->dtype))
        return cpu_refuse_dtype(call, x->dtype);
    if (out->numel == 0)
        return MOTH_OK;
    product job = {.n = blocks->shape[0], .k = x->shape[x->ndim - 1]};
    dense bytes;
    MOTH_TRY(dense_read(call, strided_of(blocks), MOTH_UINT8, &bytes));
    MOTH_TRY(dense_read(call, strided_of(x), dtype, &job.x));
    MOTH_TRY(dense_start(call, strided_of(out), dtype, &job.out));
    job.weight = (narrow_matrix){bytes.data, bytes.count / job.n, format_of(bits_of(blocks))};
    job.m = out->numel / job.n;
    bool has_bias = call->args[2].kind == MOTH_KIND_TENSOR;
    job.accumulate = has_bias || job.k == 0;
    if (job.accumulate) {
        static const moth_value zero = {.kind = MOTH_KIND_INT};
        strided totals = strided_flat(job.out.data, dtype, out->numel);
        strided start = strided_broadcast(has_bias ? &call->args[2] : &zero, out->ndim, out->shape, NULL);
        strided_copy(call, &totals, &start, out->numel);
    }
    if (job.k > 0)
        MOTH_TRY(multiply(call, job));
    dense_finish(call, &job.out);
    return MOTH_OK;
}

const moth_kernel_options cpu_quantized_kernels[] = {
    KERNEL("quantize", quantize, NULL),
    KERNEL("dequantize", dequantize, NULL),
    KERNEL("quantized_linear", quantized_linear, NULL),
    {0},
};

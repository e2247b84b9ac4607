/* The loops of window_loops.h, for one SIMD level. They use FMA where there is one. */
#ifdef __clang__
#pragma clang fp contract(on)
#else
#pragma GCC optimize("fp-contract=fast")
#endif

#include "window_loops.h"

#include "float_vectors.h"

enum { TOGETHER = 4 }; /* windows, whose sums are under way at once */

/* `vectors` vectors of `channels` channels from `column` on, for all windows. Without weights it takes the
 * first of the greatest, or the first NaN, as max_pool2d's own loop does. */
ALWAYS_INLINE void fold_windows(const window_tile *given, const float *weights, const float *bias,
                                bool is_sum, int64_t column, int vectors, int64_t channels) {
    const window_tile job = *given;
    for (int64_t first = 0; first < job.count; first += TOGETHER) {
        VECTOR totals[TOGETHER][2];
        const float *const *taps[TOGETHER];
        UNROLLED for (int i = 0; i < TOGETHER; i++) {
            taps[i] = job.taps + smaller(first + i, job.count - 1) * job.tap_count;
            UNROLLED for (int v = 0; v < vectors; v++) totals[i][v] = (VECTOR){0} - (is_sum ? 0 : INFINITY);
        }
        for (int64_t tap = 0; tap < job.tap_count; tap++) {
            UNROLLED for (int n = 0; n < TOGETHER * vectors; n++) {
                const int i = n / vectors, v = n % vectors;
                const VECTOR x = load_first(taps[i][tap] + job.first + column + v * WIDTH, channels),
                             best = totals[i][v];
                const lanes wins = ~(x <= best) & (best >= -INFINITY);
                if (is_sum)
                    totals[i][v] += x * ((const VECTOR *)(weights + column))[2 * tap + v];
                else
                    totals[i][v] = (VECTOR)((wins & (lanes)x) | (~wins & (lanes)best));
            }
        }
        UNROLLED for (int n = 0; n < TOGETHER * vectors; n++) {
            float *out = job.out + smaller(first + n / vectors, job.count - 1) * job.stride + column;
            if (is_sum)
                totals[n / vectors][n % vectors] += ((const VECTOR *)(bias + column))[n % vectors];
            if (is_sum && job.bounds)
                totals[n / vectors][n % vectors] = clamped(totals[n / vectors][n % vectors], job.bounds);
            ((VECTOR *)out)[n % vectors] = totals[n / vectors][n % vectors];
        }
    }
}

ALWAYS_INLINE void fold_tile(const window_tile *tile, const float *weights, const float *bias, bool is_sum) {
    if (is_sum && tile->channels == 2 * WIDTH) {
        fold_windows(tile, weights, bias, is_sum, 0, 2, WIDTH);
        return;
    }
    for (int64_t column = 0; column < tile->channels; column += WIDTH)
        fold_windows(tile, weights, bias, is_sum, column, 1, tile->channels - column);
}

static void depthwise(const window_tile *tile, const float *weights, const float *bias) {
    fold_tile(tile, weights, bias, true);
}

static void filter(float *out, const float *x, const int64_t *offsets, const float *weights, int64_t taps,
                   float bias, int64_t count) {
    enum { VECTORS = 8 };
    for (int64_t at = 0; at < count; at += VECTORS * WIDTH) {
        VECTOR totals[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) totals[v] = (VECTOR){0};
        for (int64_t tap = 0; tap < taps; tap++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) totals[v] +=
                weights[tap] * ((const VECTOR *)(x + offsets[tap] + at))[v];
        }
        UNROLLED for (int v = 0; v < VECTORS; v++)((VECTOR *)(out + at))[v] = totals[v] + bias;
    }
}

static void maximum(const window_tile *tile) {
    fold_tile(tile, NULL, NULL, false);
}

/* ---- Winograd ----
 *
 * Along one axis, with inputs d and weights g, the products are (d0 - d2) g0, (d1 + d2) (g0 + g1 + g2) / 2,
 * (d2 - d1) (g0 - g1 + g2) / 2 and (d1 - d3) g2. The results are p0 + p1 + p2 and p1 - p2 - p3. So neither
 * depends on an input outside its own window. Each transform runs down the columns, and then along the rows.
 */

ALWAYS_INLINE void spread_weights(VECTOR *out, int64_t step, VECTOR g0, VECTOR g1, VECTOR g2) {
    out[0] = g0;
    out[step] = (g0 + g2 + g1) * 0.5F;
    out[2 * step] = (g0 + g2 - g1) * 0.5F;
    out[3 * step] = g2;
}

static void winograd_weights(float *points, int64_t stride, const float *weights, int64_t count) {
    for (int64_t n = 0; n < 2 * count; n++) {
        const VECTOR *g = (const VECTOR *)weights + n / 2 * 18 + n % 2;
        VECTOR tall[4 * 3];
        UNROLLED for (int64_t j = 0; j < 3; j++)
            spread_weights(tall + j, 3, g[2 * j], g[2 * j + 6], g[2 * j + 12]);
        UNROLLED for (int64_t i = 0; i < 4; i++)
            spread_weights((VECTOR *)(points + 4 * i * stride) + n, stride / WIDTH, tall[3 * i],
                           tall[3 * i + 1], tall[3 * i + 2]);
    }
}

ALWAYS_INLINE void spread_inputs(VECTOR *out, int64_t step, const VECTOR *d) {
    out[0] = d[0] - d[2];
    out[step] = d[1] + d[2];
    out[2 * step] = d[2] - d[1];
    out[3 * step] = d[1] - d[3];
}

ALWAYS_INLINE void spread_window(float *points, int64_t stride, const float *const *taps, int64_t first,
                                 int64_t channels) {
    VECTOR half[WINOGRAD_POINTS], column[4];
    UNROLLED for (int j = 0; j < 4; j++) {
        UNROLLED for (int i = 0; i < 4; i++) column[i] = load_first(taps[4 * i + j] + first, channels);
        spread_inputs(half + j, 4, column);
    }
    UNROLLED for (int64_t i = 0; i < 4; i++)
        spread_inputs((VECTOR *)(points + 4 * i * stride + first), stride / WIDTH, half + 4 * i);
}

static void winograd_window(float *points, int64_t stride, const float *const *taps, int64_t channels) {
    int64_t first = 0;
    for (; !HAS_MASKS && first + WIDTH <= channels; first += WIDTH)
        spread_window(points, stride, taps, first, WIDTH);
    for (; first < channels; first += WIDTH)
        spread_window(points, stride, taps, first, channels - first);
}

static bool winograd_results(float *out, const float *points, int64_t stride, int64_t count, int64_t width,
                             const float *bias) {
    VECTOR zeros = {0};
    const int64_t step = stride / WIDTH;
    for (int64_t column = 0; column < width; column += WIDTH) {
        const VECTOR start = *(const VECTOR *)(bias + column);
        for (int64_t at = 0; at < count * width; at += width) {
            VECTOR half[2][4], check = {0};
            UNROLLED for (int j = 0; j < 4; j++) {
                const VECTOR *p = (const VECTOR *)(points + at + column) + j * step;
                half[0][j] = p[0] + p[4 * step] + p[8 * step];
                half[1][j] = p[4 * step] - p[8 * step] - p[12 * step];
            }
            UNROLLED for (int i = 0; i < 2; i++) {
                const VECTOR *p = half[i], left = p[0] + p[1] + p[2] + start,
                             right = p[1] - p[2] - p[3] + start;
                float *pair = out + 2 * (i * count * width + at) + column;
                *(VECTOR *)pair = left;
                *(VECTOR *)(pair + width) = right;
                check += left + right;
            }
            zeros += check * 0;
        }
    }
    return sum_lanes_float(zeros) == 0;
}

const window_loops THIS_LEVEL(window_loops) = {depthwise,        filter,          maximum,
                                               winograd_weights, winograd_window, winograd_results};

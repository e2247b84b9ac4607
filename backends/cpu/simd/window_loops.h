/* The loops of layers over windows of float32 images whose channels are last. A window is a list of `taps`:
 * pointers to the channels of its pixels, row by row. See packed_loops.h for panels and tiles. */
#ifndef MOTH_WINDOW_LOOPS_H
#define MOTH_WINDOW_LOOPS_H

#include "levels.h"

#include <stdbool.h>
#include <stdint.h>

/* Winograd's F(2x2, 3x3) gets 2x2 results from a window of 4x4, by so many products in place of 36. */
enum { WINOGRAD_POINTS = 16 };

enum { FILTER_RUN = 128 };

/* Each of `count` windows gives a row of `out`, in whole vectors, from `channels` channels at `first`. */
typedef struct window_tile {
    float *out;
    const float *const *taps;
    int64_t count, tap_count, first, channels, stride;
    const float *bounds; /* NULL, or the least and the greatest result of `depthwise` */
} window_tile;

typedef struct window_loops {
    /* The weights are a panel, with a row for each tap. */
    void (*depthwise)(const window_tile *tile, const float *weights, const float *bias);
    /* For one channel that lies by itself: out[i] = bias + the sum of weights[t] * x[offsets[t] + i]. It runs
     * over `count`, by less than FILTER_RUN. */
    void (*filter)(float *out, const float *x, const int64_t *offsets, const float *weights, int64_t taps,
                   float bias, int64_t count);
    void (*maximum)(const window_tile *tile);
    /* From a panel with 9 rows for each of `count` channels to one for each point. Those lie `stride` apart.
     */
    void (*winograd_weights)(float *points, int64_t stride, const float *weights, int64_t count);
    /* From one window to a row for each point, padded to whole vectors. */
    void (*winograd_window)(float *points, int64_t stride, const float *const *taps, int64_t channels);
    /* From a tile of `count` rows for each point to a tile of the upper pixels, and then the lower ones.
     * Gives whether all are finite. */
    bool (*winograd_results)(float *out, const float *points, int64_t stride, int64_t count, int64_t width,
                             const float *bias);
} window_loops;

DECLARE_LEVELS(const window_loops, window_loops);

#endif

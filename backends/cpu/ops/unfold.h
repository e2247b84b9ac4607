/* Makes a convolution a matrix product, a piece at a time, so that each piece stays in the cache.
 *
 * The product needs one row for each channel and tap, holding what that tap sees from each window. A band is
 * a run of windows: whole rows of the result, or a part of one row. For each column of the kernel, the input
 * under the band is sampled into a plane as wide as the band. Taps that are one above the other then see the
 * same plane, some rows apart, so a 3x3 kernel takes 3 copies of its input and not 9. With a stride, there is
 * a plane for each phase of it. */
#ifndef MOTH_UNFOLD_H
#define MOTH_UNFOLD_H

#include "cpu/dense.h"
#include "cpu/simd/tile_loops.h"

typedef struct unfolding {
    const tile_loops *loops;
    convolution_geometry geometry;
    int64_t size; /* of an element */
    int64_t taps;
    int64_t channels;      /* the most that are unfolded at once */
    int64_t rows, columns; /* the most in a band */
    int64_t bands;         /* in one image */
    int64_t period, shift; /* a tap sees the plane of the one `period` above, `shift` rows on */
    int64_t plane;         /* elements from one plane to the next */
    double bytes;          /* of the memory that unfold needs */
} unfolding;

typedef struct band {
    int64_t row, column, rows, columns;
    int64_t first, count; /* of its windows, in the flattened result */
} band;

/* Taps `period` apart fall on the same phase of the stride, `shift` windows apart. */
typedef struct tap_cycle {
    int64_t period, shift;
} tap_cycle;

tap_cycle tap_cycle_of(window_axis axis);

/* How many channels are summed in one run: an even part, whose strip two vectors wide fits the first cache.
 */
static inline int64_t unfolding_depth(int64_t channels, int64_t taps) {
    enum { DEPTH = 192 };
    return taps > DEPTH ? 1 : divide_up(channels, divide_up(channels, DEPTH / taps));
}

/* There are channels and windows. */
unfolding unfolding_plan(convolution_geometry geometry, moth_dtype dtype);

band unfolding_band(const unfolding *plan, int64_t index);

/* The rows of a matrix, at offsets in elements. */
typedef struct unfolded {
    void *data;
    const int64_t *rows;
} unfolded;

/* Unfolds a band of the first `channels` of `images`, into `memory`. */
unfolded unfold(const unfolding *plan, band where, const void *images, int64_t channels, void *memory);

#endif

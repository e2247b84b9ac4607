/* The loops of pooling, for one SIMD level. */
#include "pool_loops.h"

#include "simd.h"

#define CHOOSE(mask, a, b) (((mask) & (a)) | (~(mask) & (b)))

/* The first of equal elements wins, and so does the first NaN. */
#define BEATS(next, best) (~((next) <= (best)) & ((best) >= LOWEST))

/* Whether the windows are the usual ones of max pooling, side by side in pairs, and enough to fill a vector.
 */
static bool is_halving(window_axis axis) {
    return axis.kernel == 2 && axis.stride == 2 && axis.dilation == 1 && axis.padding == 0 &&
           axis.count >= 4 && 2 * axis.count <= axis.size;
}

/* The elements of a window that are in the image: a grid from offset `first`. */
typedef struct grid {
    int64_t first;
    int64_t rows, row_step, columns, column_step;
} grid;

/* How many elements a window has along one axis, and the first of them. */
ALWAYS_INLINE int64_t elements_along(window_axis axis, int64_t window, int64_t *first) {
    window_span span = axis.kernel ? window_taps_inside(axis, window) : window_cover(axis, window, false);
    *first = axis.kernel ? window_position(axis, window, span.first) : span.first;
    return span.end - span.first;
}

ALWAYS_INLINE grid grid_of(const pooling_geometry *shape, int64_t row, int64_t column) {
    int64_t top, left;
    grid elements = {.rows = elements_along(shape->down, row, &top),
                     .row_step = shape->down.dilation * shape->across.size,
                     .columns = elements_along(shape->across, column, &left),
                     .column_step = shape->across.dilation};
    elements.first = top * shape->across.size + left;
    return elements;
}

ALWAYS_INLINE int64_t grid_at(grid elements, int64_t row, int64_t column) {
    return elements.first + row * elements.row_step + column * elements.column_step;
}

#define T int64_t
#define INDEX int64_t
#define LOWEST INT64_MIN
#include "typed_pool_loops.h"

#define T float
#define INDEX int32_t
#define LOWEST (-INFINITY)
#include "typed_pool_loops.h"

#define T double
#define INDEX int64_t
#define LOWEST (-INFINITY)
#include "typed_pool_loops.h"

const pool_loop_set THIS_LEVEL(pool_loops) = {
    {LOOPS_FOR(INT64, &all_int64_t), LOOPS_FOR(FLOAT32, &all_float), LOOPS_FOR(FLOAT64, &all_double)}};

#include "unfold.h"

enum { WINDOWS = 448 }; /* in a band, for which the planes and the results fit the second cache */

tap_cycle tap_cycle_of(window_axis axis) {
    int64_t common = axis.stride;
    for (int64_t other = axis.dilation; other > 0;) {
        int64_t rest = common % other;
        common = other;
        other = rest;
    }
    return (tap_cycle){axis.stride / common, axis.dilation / common};
}

static int64_t table_bytes(const unfolding *plan) {
    return divide_up(plan->channels * plan->taps * (int64_t)sizeof(int64_t), CACHE_LINE) * CACHE_LINE;
}

unfolding unfolding_plan(convolution_geometry geometry, moth_dtype dtype) {
    window_axis down = geometry.down, across = geometry.across;
    unfolding plan = {BEST_LEVEL(tile_loops)->of[dtype], geometry, moth_dtype_size(dtype),
                      down.kernel * across.kernel};
    plan.channels = unfolding_depth(geometry.inputs, plan.taps);
    plan.columns = smaller(across.count, WINDOWS);
    plan.rows = smaller(down.count, WINDOWS / plan.columns);
    plan.bands = divide_up(down.count, plan.rows) * divide_up(across.count, plan.columns);
    tap_cycle cycle = tap_cycle_of(down);
    plan.period = cycle.shift < plan.rows ? smaller(cycle.period, down.kernel) : down.kernel;
    plan.shift = cycle.shift;
    int64_t rows = plan.rows + (down.kernel - 1) / plan.period * plan.shift;
    /* An odd number of lines spreads the planes over all sets of the cache. */
    plan.plane = (divide_up(rows * plan.columns * plan.size, CACHE_LINE) | 1) * CACHE_LINE / plan.size;
    double planes = (double)(plan.channels * plan.period * across.kernel);
    plan.bytes = (double)table_bytes(&plan) + (planes * (double)plan.plane + OVERREAD) * (double)plan.size;
    return plan;
}

band unfolding_band(const unfolding *plan, int64_t index) {
    int64_t height = plan->geometry.down.count, width = plan->geometry.across.count;
    int64_t across = divide_up(width, plan->columns);
    band where = {index / across * plan->rows, index % across * plan->columns};
    where.rows = smaller(plan->rows, height - where.row);
    where.columns = smaller(plan->columns, width - where.column);
    where.first = where.row * width + where.column;
    where.count = where.rows * where.columns;
    return where;
}

/* Under a 1x1 kernel the images are the matrix already. Its rows must have room to be read past their end,
 * and must not all fall into the same few sets of the cache. */
static bool is_unfolded(const unfolding *plan, band where) {
    enum { FEW_SETS = 1024 };
    window_axis down = plan->geometry.down, across = plan->geometry.across;
    int64_t pixels = down.size * across.size;
    return IS_FOR_SPEED && plan->taps == 1 && down.stride == 1 && across.stride == 1 &&
           down.padding + across.padding == 0 && where.first + where.count + OVERREAD <= pixels &&
           pixels * plan->size % FEW_SETS != 0;
}

unfolded unfold(const unfolding *plan, band where, const void *images, int64_t channels, void *memory) {
    window_axis down = plan->geometry.down, across = plan->geometry.across;
    int64_t *rows = memory, stride = plan->period * across.kernel * plan->plane;
    char *planes = (char *)memory + table_bytes(plan);
    if (is_unfolded(plan, where)) {
        for (int64_t channel = 0; channel < channels; channel++)
            rows[channel] = channel * down.size * across.size + where.first;
        return (unfolded){(void *)images, rows};
    }
    for (int64_t i = 0; i < down.kernel; i++) {
        for (int64_t j = 0; j < across.kernel; j++) {
            int64_t plane = (i % plan->period * across.kernel + j) * plan->plane;
            rows[i * across.kernel + j] = plane + i / plan->period * plan->shift * where.columns;
            if (i >= plan->period)
                continue;
            plan->loops->sample(
                &(sampling){planes + plane * plan->size, images, channels, stride, down.size, across.size,
                            .top = window_position(down, where.row, i), .row_step = down.stride,
                            .rows = where.rows + (down.kernel - 1 - i) / plan->period * plan->shift,
                            .left = window_position(across, where.column, j), .column_step = across.stride,
                            .columns = where.columns});
        }
    }
    for (int64_t row = plan->taps; row < channels * plan->taps; row++)
        rows[row] = rows[row - plan->taps] + stride;
    return (unfolded){planes, rows};
}

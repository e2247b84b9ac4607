/* A band of a channel is copied with its padding, into a plane for each phase of the strides. Taken as one
 * long row, the result is then a sum of shifted planes, with some columns too many. */
#include "depthwise.h"

#include "cpu/dense.h"
#include "cpu/simd/packed_loops.h"
#include "cpu/simd/tile_loops.h"
#include "cpu/simd/window_loops.h"

typedef struct job {
    convolution_geometry shape;
    const float *x, *weight, *bias;
    float *out;
    int64_t rows, bands;    /* of results in a band, and how many of those an image has */
    int64_t margin, width;  /* the rows that a plane has besides, and its columns */
    int64_t plane;          /* elements from one to the next */
    int64_t channels;       /* that a task takes in turn */
    const int64_t *offsets; /* of the taps */
} job;

/* Large strides and dilations would make planes that are mostly not read. */
static bool suits_axis(window_axis axis) {
    return axis.stride <= smaller(axis.kernel, 4) && (axis.kernel - 1) * axis.dilation <= 2 * axis.size;
}

/* With more outputs, a matrix product reads the planes less often. */
bool depthwise_suits(const convolution_geometry *shape) {
    return shape->inputs == 1 && shape->outputs < 4 && suits_axis(shape->down) && suits_axis(shape->across);
}

static void filter_band(const void *data, int64_t index, void *scratch) {
    const job *work = data;
    const convolution_geometry *shape = &work->shape;
    const window_axis down = shape->down, across = shape->across;
    const int64_t top = index % work->bands * work->rows, rows = smaller(work->rows, down.count - top);
    const int64_t first = index / work->bands * work->channels, taps = down.kernel * across.kernel;
    float *sums = scratch, *planes = sums + work->plane;
    for (int64_t item = first; item < smaller(first + work->channels, shape->batch * shape->groups); item++) {
        for (int64_t phase = 0; phase < down.stride * across.stride; phase++)
            BEST_LEVEL(tile_loops)
                ->of[MOTH_FLOAT32]
                ->sample(&(sampling){planes + phase * work->plane, work->x + item * down.size * across.size,
                                     1, 0, down.size, across.size,
                                     .top = window_position(down, top, 0) + phase / across.stride,
                                     .row_step = down.stride, .rows = rows + work->margin,
                                     .left = phase % across.stride - across.padding,
                                     .column_step = across.stride, .columns = work->width});
        for (int64_t i = 0; i < shape->outputs; i++) {
            int64_t output = item % shape->groups * shape->outputs + i;
            float *out = work->out + ((item * shape->outputs + i) * down.count + top) * across.count;
            BEST_LEVEL(window_loops)
                ->filter(sums, planes, work->offsets, work->weight + output * taps, taps, work->bias[output],
                         rows * work->width);
            BEST_LEVEL(panel_loops)->copy(out, across.count, sums, work->width, rows, across.count);
        }
    }
}

moth_status depthwise_run(moth_call *call, const convolution_geometry *shape, const float *x,
                          const float *weight, const float *bias, float *out) {
    enum { PLANE = 4096 }; /* elements, which fit the first cache with their sums */
    const window_axis down = shape->down, across = shape->across;
    job work = {*shape,
                x,
                weight,
                bias,
                out,
                .margin = (down.kernel - 1) * down.dilation / down.stride,
                .width = across.count + (across.kernel - 1) * across.dilation / across.stride};
    work.rows = divide_up(down.count, divide_up(down.count, PLANE / work.width + 2 * work.margin + 1));
    work.bands = divide_up(down.count, work.rows);
    work.plane = divide_up((work.rows + work.margin + 1) * work.width + FILTER_RUN, LANES) * LANES;
    work.channels = divide_up(PLANE, work.plane);
    void *offsets;
    MOTH_TRY(moth_call_scratch(call, down.kernel * across.kernel, sizeof(int64_t), &offsets));
    work.offsets = offsets;
    for (int64_t tap = 0; tap < down.kernel * across.kernel; tap++) {
        int64_t i = tap / across.kernel * down.dilation, j = tap % across.kernel * across.dilation;
        ((int64_t *)offsets)[tap] = (i % down.stride * across.stride + j % across.stride) * work.plane +
                                    i / down.stride * work.width + j / across.stride;
    }
    int64_t items = shape->batch * shape->groups;
    double products = (double)(items * down.count * across.count) * (double)(down.kernel * across.kernel);
    return cpu_for_tasks(call, divide_up(items, work.channels) * work.bands, threads_for(call, products),
                         (double)((1 + down.stride * across.stride) * work.plane) * sizeof *x, filter_band,
                         &work);
}

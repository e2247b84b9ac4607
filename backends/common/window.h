/* The geometry of convolution and pooling, written so that C and CUDA can both compile it. Positions count
 * from 0, and the arguments have passed their shape rule. */
#ifndef MOTH_WINDOW_H
#define MOTH_WINDOW_H

#include "moth.h"
#include "scalar.h"

/* How `count` windows slide along an axis of `size`. A kernel of 0 makes them adaptive. */
typedef struct window_axis {
    int64_t size, count;
    int64_t kernel, stride, padding, dilation;
} window_axis;

/* The positions from `first` up to, but without, `end`. */
typedef struct window_span {
    int64_t first, end;
} window_span;

/* Where a tap of a window lies, which may be in the padding. */
SCALAR int64_t window_position(window_axis axis, int64_t window, int64_t tap) {
    return window * axis.stride - axis.padding + tap * axis.dilation;
}

/* Of the indices i below `count`, those for which start + i * step is from 0 up to `size`. */
SCALAR window_span window_within(int64_t start, int64_t step, int64_t count, int64_t size) {
    window_span all = {0, count};
    if (start >= 0 && start + (count - 1) * step < size) /* the usual case, which needs no division */
        return all;
    int64_t first = start < 0 ? -start : 0, end = start < size ? size - start : 0;
    if (step > 1) {
        first = (first + step - 1) / step;
        end = (end + step - 1) / step;
    }
    window_span span = {first < count ? first : count, end < count ? end : count};
    span.end = span.end > span.first ? span.end : span.first;
    return span;
}

/* The taps of a window that are not in the padding. */
SCALAR window_span window_taps_inside(window_axis axis, int64_t window) {
    return window_within(window_position(axis, window, 0), axis.dilation, axis.kernel, axis.size);
}

/* The positions that a window of average pooling covers, with or without those in the padding. */
SCALAR window_span window_cover(window_axis axis, int64_t window, bool with_padding) {
    if (!axis.kernel) {
        window_span adaptive = {window * axis.size / axis.count,
                                ((window + 1) * axis.size + axis.count - 1) / axis.count};
        return adaptive;
    }
    int64_t margin = with_padding ? axis.padding : 0, first = window_position(axis, window, 0);
    window_span span = {first > -margin ? first : -margin,
                        first + axis.kernel < axis.size + margin ? first + axis.kernel : axis.size + margin};
    return span;
}

/* The rest is for the host. Each takes the shapes of the forward op's input and result, of `ndim` 3 or 4. */

typedef struct convolution_geometry {
    int64_t batch, groups;
    int64_t inputs, outputs; /* channels, in one group */
    window_axis down, across;
} convolution_geometry;

/* `args` are those of conv2d or of one of its backward ops, and `weight` is the weight's shape. */
static inline convolution_geometry convolution_geometry_of(const moth_value *args, int ndim,
                                                           const int64_t *in, const int64_t *weight,
                                                           const int64_t *out) {
    const int64_t *stride = args[3].integers, *padding = args[4].integers, *dilation = args[5].integers;
    convolution_geometry geometry = {
        ndim == 4 ? in[0] : 1,
        args[6].integer,
        weight[1],
        weight[0] / args[6].integer,
        {in[ndim - 2], out[ndim - 2], weight[2], stride[0], padding[0], dilation[0]},
        {in[ndim - 1], out[ndim - 1], weight[3], stride[1], padding[1], dilation[1]}};
    return geometry;
}

typedef enum pooling_kind { POOLING_MAX, POOLING_AVERAGE, POOLING_ADAPTIVE } pooling_kind;

typedef struct pooling_geometry {
    int64_t planes;
    window_axis down, across;
    bool with_padding; /* an average counts the padding */
    int64_t divisor;   /* of an average, if it is not 0 */
} pooling_geometry;

/* `options` are the arguments from kernel_size on, of a pooling op or its backward op. The shape rule has
 * filled in the stride. */
static inline pooling_geometry pooling_geometry_of(pooling_kind kind, const moth_value *options, int ndim,
                                                   const int64_t *in, const int64_t *out) {
    pooling_geometry geometry = {
        ndim == 4 ? in[0] * in[1] : in[0],
        {in[ndim - 2], out[ndim - 2], 0, 1, 0, 1},
        {in[ndim - 1], out[ndim - 1], 0, 1, 0, 1},
        kind == POOLING_AVERAGE && options[4].boolean,
        kind == POOLING_AVERAGE && options[5].kind == MOTH_KIND_INT ? options[5].integer : 0};
    for (int d = 0; d < 2 && kind != POOLING_ADAPTIVE; d++) {
        window_axis *axis = d ? &geometry.across : &geometry.down;
        axis->kernel = options[0].integers[d];
        axis->stride = options[1].integers[d];
        axis->padding = options[2].integers[d];
        axis->dilation = kind == POOLING_MAX ? options[3].integers[d] : 1;
    }
    return geometry;
}

/* What the sum over a window is divided by. */
SCALAR int64_t pooling_divisor(const pooling_geometry *geometry, int64_t row, int64_t column) {
    window_span down = window_cover(geometry->down, row, geometry->with_padding);
    window_span across = window_cover(geometry->across, column, geometry->with_padding);
    return geometry->divisor ? geometry->divisor : (down.end - down.first) * (across.end - across.first);
}

#endif

/* Pooling. In a backward op each element gathers from the windows over it, so no two threads write one place.
 */
#include "common/window.h"
#include "copy.cuh"
#include "cuda/runtime/strided.cuh"
#include "cuda/runtime/warp.cuh"

namespace {

struct place {
    int64_t plane, row, column;
};

/* Contiguous planes, with one item of work for each element. */
struct planes {
    int64_t count;
    divisor rows, columns;

    __device__ place locate(int64_t i) const {
        int64_t column = columns.split(i), row = rows.split(i);
        return {i, row, column};
    }

    __device__ int64_t offset(int64_t plane, int64_t row, int64_t column) const {
        return (plane * rows.size + row) * columns.size + column;
    }
};

planes planes_of(const moth_tensor *x) {
    return {x->numel, divisor(x->shape[x->ndim - 2]), divisor(x->shape[x->ndim - 1])};
}

struct pooling {
    pooling_geometry shape;
    planes in, out;
    divisor stride_down, stride_across;
};

/* The options start at argument `first`. */
pooling pooling_of(const job &on, pooling_kind kind, int first, const moth_tensor *in,
                   const moth_tensor *out) {
    pooling_geometry shape = pooling_geometry_of(kind, on.args + first, in->ndim, in->shape, out->shape);
    return {shape, planes_of(in), planes_of(out), divisor(shape.down.stride), divisor(shape.across.stride)};
}

/* The windows between whose first and last taps a position lies. */
__device__ window_span windows_over(const window_axis &axis, const divisor &stride, int64_t position) {
    if (!axis.kernel)
        return {position * axis.count / axis.size, divide_up((position + 1) * axis.count, axis.size)};
    int64_t first = larger(position - window_position(axis, 0, axis.kernel - 1), 0) + axis.stride - 1,
            last = position + axis.padding;
    stride.split(first), stride.split(last);
    return {first, smaller(last + 1, axis.count)};
}

/* Gives either each window's maximum, or its offset in `x`. A window that is all padding has `lowest`, at -1.
 */
template <class S, class T = computing<S>>
__global__ void find_maxima(S *maxima, int64_t *winners, const S *x, IN_PLACE pooling work, T lowest) {
    const window_axis &down = work.shape.down, &across = work.shape.across;
    FOR_EACH(i, work.out.count) {
        place window = work.out.locate(i);
        window_span rows = window_taps_inside(down, window.row),
                    columns = window_taps_inside(across, window.column);
        const S *row = x + work.in.offset(window.plane, window_position(down, window.row, rows.first),
                                          window_position(across, window.column, columns.first));
        const S *winner = rows.first < rows.end && columns.first < columns.end ? row : nullptr;
        T best = lowest;
#pragma unroll 1
        for (int64_t a = rows.end - rows.first; a > 0; a--, row += down.dilation * across.size) {
            const S *tap = row;
#pragma unroll 1
            for (int64_t b = columns.end - columns.first; b > 0; b--, tap += across.dilation) {
                T value = convert<T>(*tap);
                if (!(value <= best) && !is_nan(best))
                    best = value, winner = tap;
            }
        }
        if (winners)
            winners[i] = winner ? winner - x : -1;
        else
            maxima[i] = convert<S>(best);
    }
}

/* `width` threads, a warp at most, share each window, and take its columns in turn. */
template <class T>
__global__ void find_averages(elements averages, elements x, IN_PLACE pooling work, int width) {
    FOR_EACH(thread, divide_up(work.out.count * width, WARP) * WARP) {
        int64_t i = thread / width, lane = thread % width;
        place window = work.out.locate(smaller(i, work.out.count - 1));
        window_span rows = window_cover(work.shape.down, window.row, false),
                    columns = window_cover(work.shape.across, window.column, false);
        wrapping<T> total = 0;
        for (int64_t row = rows.first; row < rows.end; row++) {
            for (int64_t column = columns.first + lane; column < columns.end; column += width)
                total += x.load<T>(work.in.offset(window.plane, row, column));
        }
        total = join_group(total, width, [](auto a, auto b) { return a + b; });
        auto count = (T)pooling_divisor(&work.shape, window.row, window.column);
        if (lane == 0 && i < work.out.count) /* the least integer over -1 is undefined */
            averages.store(i, count == -1 ? (T)-total : (T)total / count);
    }
}

/* The gradient of a maximum, from `winners`, or that of an average. */
template <class S, bool OF_MAXIMA, class T = computing<S>>
__global__ void gather_slopes(S *slopes, const S *grad, const int64_t *winners, IN_PLACE pooling work) {
    FOR_EACH(i, work.in.count) {
        place own = work.in.locate(i);
        window_span rows = windows_over(work.shape.down, work.stride_down, own.row),
                    columns = windows_over(work.shape.across, work.stride_across, own.column);
        T total = 0;
#pragma unroll 1
        for (int64_t row = rows.first; row < rows.end; row++) {
#pragma unroll 1
            for (int64_t column = columns.first; column < columns.end; column++) {
                int64_t window = work.out.offset(own.plane, row, column);
                if (!OF_MAXIMA)
                    total += convert<T>(grad[window]) / (T)pooling_divisor(&work.shape, row, column);
                else if (winners[window] == i)
                    total += convert<T>(grad[window]);
            }
        }
        slopes[i] = convert<S>(total);
    }
}

moth_status maximize(const job &on, const pooling &work, const moth_tensor *input, const moth_tensor *maxima,
                     int64_t *winners) {
    moth_tensor x;
    MOTH_TRY(make_dense(on, input, input->dtype, &x));
    double lowest = moth_dtype_is_float(x.dtype) ? -HUGE_VAL
                    : x.dtype == MOTH_UINT8      ? 0
                                                 : -ldexp(1, 8 * size_of(x.dtype) - 1);
    return with_dtype(x.dtype, [&](auto element) {
        using S = decltype(element);
        return on.launch_over(work.out.count, find_maxima<S>, (S *)elements_of(maxima).data, winners,
                              (const S *)x.data, work, (computing<S>)lowest);
    });
}

moth_status spread_gradient(const job &on, const pooling &work, const int64_t *winners) {
    moth_tensor grad;
    MOTH_TRY(make_dense(on, on.tensor(0), on.result()->dtype, &grad));
    return with_float(grad.dtype, [&](auto element) {
        using S = decltype(element);
        return on.launch_over(work.in.count, winners ? gather_slopes<S, true> : gather_slopes<S, false>,
                              (S *)on.result()->data, (const S *)grad.data, winners, work);
    });
}

moth_status max_pool2d(const job &on) {
    return maximize(on, pooling_of(on, POOLING_MAX, 1, on.tensor(0), on.result()), on.tensor(0), on.result(),
                    nullptr);
}

moth_status max_pool2d_backward(const job &on) {
    pooling work = pooling_of(on, POOLING_MAX, 2, on.result(), on.tensor(0));
    int64_t *winners;
    MOTH_TRY(on.scratch(work.out.count, &winners));
    MOTH_TRY(maximize(on, work, on.tensor(1), nullptr, winners));
    return spread_gradient(on, work, winners);
}

template <pooling_kind KIND> moth_status average(const job &on) {
    if (on.result()->numel == 0)
        return MOTH_OK;
    moth_tensor x;
    MOTH_TRY(make_dense(on, on.tensor(0), on.result()->dtype, &x));
    pooling work = pooling_of(on, KIND, 1, &x, on.result());
    window_span columns = window_cover(work.shape.across, 0, true);
    int width = group_width((columns.end - columns.first) / 2, WARP);
    return on.launch_over(work.out.count * width,
                          moth_dtype_is_float(x.dtype) ? find_averages<double> : find_averages<int64_t>,
                          elements_of(on.result()), elements_of(&x), work, width);
}

template <pooling_kind KIND> moth_status average_backward(const job &on) {
    return spread_gradient(on, pooling_of(on, KIND, 2, on.result(), on.tensor(0)), nullptr);
}

} // namespace

const moth_kernel_options cuda_pooling_kernels[] = {
    KERNEL("max_pool2d", max_pool2d),
    KERNEL("max_pool2d_backward", max_pool2d_backward),
    KERNEL("avg_pool2d", average<POOLING_AVERAGE>),
    KERNEL("avg_pool2d_backward", average_backward<POOLING_AVERAGE>),
    KERNEL("adaptive_avg_pool2d", average<POOLING_ADAPTIVE>),
    KERNEL("adaptive_avg_pool2d_backward", average_backward<POOLING_ADAPTIVE>),
    {},
};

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
};

/* The options start at argument `first`. */
pooling pooling_of(const job &on, pooling_kind kind, int first, const moth_tensor *in,
                   const moth_tensor *out) {
    return {pooling_geometry_of(kind, on.args + first, in->ndim, in->shape, out->shape), planes_of(in),
            planes_of(out)};
}

/* The windows between whose first and last taps a position lies. */
__device__ window_span windows_over(const window_axis &axis, int64_t position) {
    if (!axis.kernel)
        return {position * axis.count / axis.size, divide_up((position + 1) * axis.count, axis.size)};
    int64_t last_tap = window_position(axis, 0, axis.kernel - 1);
    return window_within(last_tap - position, axis.stride, axis.count, last_tap + axis.padding + 1);
}

/* Gives either each window's maximum, or its offset in `x`. A window that is all padding has `lowest`, at -1.
 */
template <class T>
__global__ void find_maxima(elements maxima, int64_t *winners, elements x, IN_PLACE pooling work, T lowest) {
    const window_axis &down = work.shape.down, &across = work.shape.across;
    FOR_EACH(i, work.out.count) {
        place window = work.out.locate(i);
        window_span rows = window_taps_inside(down, window.row),
                    columns = window_taps_inside(across, window.column);
        int64_t winner = -1;
        T best = lowest;
        for (int64_t a = rows.first; a < rows.end; a++) {
            for (int64_t b = columns.first; b < columns.end; b++) {
                int64_t at = work.in.offset(window.plane, window_position(down, window.row, a),
                                            window_position(across, window.column, b));
                T value = x.load<T>(at);
                if (winner < 0 || value > best || (is_nan(value) && !is_nan(best))) {
                    best = value;
                    winner = at;
                }
            }
        }
        if (winners)
            winners[i] = winner;
        else
            maxima.store(i, best);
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

/* With `winners` it is the gradient of a maximum, and without them that of an average. */
template <class T>
__global__ void gather_slopes(elements slopes, elements grad, const int64_t *winners, IN_PLACE pooling work) {
    FOR_EACH(i, work.in.count) {
        place own = work.in.locate(i);
        window_span rows = windows_over(work.shape.down, own.row),
                    columns = windows_over(work.shape.across, own.column);
        T total = 0;
        for (int64_t row = rows.first; row < rows.end; row++) {
            for (int64_t column = columns.first; column < columns.end; column++) {
                int64_t window = work.out.offset(own.plane, row, column);
                if (!winners)
                    total += grad.load<T>(window) / (T)pooling_divisor(&work.shape, row, column);
                else if (winners[window] == i)
                    total += grad.load<T>(window);
            }
        }
        slopes.store(i, total);
    }
}

moth_status maximize(const job &on, const pooling &work, const moth_tensor *input, const moth_tensor *maxima,
                     int64_t *winners) {
    moth_tensor x;
    MOTH_TRY(make_dense(on, input, input->dtype, &x));
    double lowest = moth_dtype_is_float(x.dtype) ? -HUGE_VAL
                    : x.dtype == MOTH_UINT8      ? 0
                                                 : -ldexp(1, 8 * size_of(x.dtype) - 1);
    return with_computing(x.dtype, [&](auto element) {
        using T = decltype(element);
        return on.launch_over(work.out.count, find_maxima<T>, elements_of(maxima), winners, elements_of(&x),
                              work, (T)lowest);
    });
}

moth_status spread_gradient(const job &on, const pooling &work, const int64_t *winners) {
    moth_tensor grad;
    MOTH_TRY(make_dense(on, on.tensor(0), on.result()->dtype, &grad));
    return on.launch_over(work.in.count,
                          grad.dtype == MOTH_FLOAT64 ? gather_slopes<double> : gather_slopes<float>,
                          elements_of(on.result()), elements_of(&grad), winners, work);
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

/* Convolution by cuDNN, or else as matrix products. The windows of all images are numbered in one sequence. A
 * chunk of them is unfolded into columns, {groups, inputs * taps, windows}, which the weights of each group
 * multiply. */
#include "chunks.cuh"
#include "common/window.h"
#include "cuda/runtime/cudnn.cuh"
#include "cuda/runtime/strided.cuh"

namespace {

/* The windows from `first` on, `count.size` of them. */
struct chunk {
    int64_t first;
    divisor count;
};

/* Contiguous images, and the windows over them. */
struct images {
    int64_t channels;
    window_axis down, across;
    divisor rows, columns; /* of windows */
};

images images_of(int64_t channels, window_axis down, window_axis across) {
    return {channels, down, across, divisor(down.count), divisor(across.count)};
}

template <class Bits>
__global__ void unfold_windows(Bits *columns, const Bits *data, IN_PLACE images from, chunk part) {
    FOR_EACH(i, from.channels * part.count.size) {
        int64_t channel = i, column = part.count.split(channel), image = part.first + column;
        int64_t across = from.columns.split(image), down = from.rows.split(image);
        const Bits *plane = data + (image * from.channels + channel) * from.down.size * from.across.size;
        int64_t at = channel * from.down.kernel * from.across.kernel * part.count.size + column;
        for (int64_t a = 0; a < from.down.kernel; a++) {
            int64_t y = window_position(from.down, down, a);
            for (int64_t b = 0; b < from.across.kernel; b++, at += part.count.size) {
                int64_t x = window_position(from.across, across, b);
                bool inside = y >= 0 && y < from.down.size && x >= 0 && x < from.across.size;
                columns[at] = inside ? plane[y * from.across.size + x] : 0;
            }
        }
    }
}

/* The window that has `tap` at a position, or -1. */
__device__ int64_t window_with(const window_axis &axis, const divisor &stride, int64_t position,
                               int64_t tap) {
    int64_t window = position - window_position(axis, 0, tap);
    return window >= 0 && stride.split(window) == 0 && window < axis.count ? window : -1;
}

/* The images that a chunk reaches. */
struct folding {
    images into;
    chunk part;
    int64_t first_image, count; /* of elements */
    divisor width, height, channels, stride_down, stride_across;
};

/* Each element gathers its copies from the columns. An image that began in an earlier chunk is added to. */
template <class T> __global__ void fold_windows(elements out, const T *columns, IN_PLACE folding work) {
    const window_axis &down = work.into.down, &across = work.into.across;
    int64_t length = work.part.count.size;
    FOR_EACH(i, work.count) {
        int64_t image = i, x = work.width.split(image), y = work.height.split(image),
                channel = work.channels.split(image);
        int64_t start = (work.first_image + image) * down.count * across.count - work.part.first;
        int64_t at = work.first_image * work.channels.size * down.size * across.size + i;
        T total = start < 0 ? out.load<T>(at) : 0;
        for (int64_t a = 0; a < down.kernel; a++) {
            int64_t row = window_with(down, work.stride_down, y, a);
            for (int64_t b = 0; row >= 0 && b < across.kernel; b++) {
                int64_t column = window_with(across, work.stride_across, x, b),
                        window = start + row * across.count + column;
                if (column >= 0 && window >= 0 && window < length)
                    total += columns[((channel * down.kernel + a) * across.kernel + b) * length + window];
            }
        }
        out.store(at, total);
    }
}

/* From {channels, windows of the chunk} to {images, channels, windows of an image}. `bias` may have no data.
 */
template <class T>
__global__ void place_results(elements out, elements products, elements bias, int64_t channels,
                              divisor windows, chunk part) {
    FOR_EACH(i, channels * part.count.size) {
        int64_t channel = i, image = part.first + part.count.split(channel), window = windows.split(image);
        out.store((image * channels + channel) * windows.size + window,
                  products.load<T>(i) + (bias.data ? bias.load<T>(channel) : 0));
    }
}

/* Fills each channel of the result with its element of `bias`. */
moth_status assign_channels(const job &on, const moth_tensor *bias) {
    const int64_t shape[] = {bias->shape[0], 1, 1}, strides[] = {bias->strides[0], 0, 0};
    moth_tensor planes = view_of(bias, 3, shape, strides);
    return assign(on, on.result(), value_of(&planes));
}

class convolution {
  public:
    /* None of the three shapes is empty. */
    convolution(const job &call, const moth_tensor *in, const moth_tensor *weight, const moth_tensor *out)
        : on(call), dtype(in->dtype),
          shape(convolution_geometry_of(on.args, in->ndim, in->shape, weight->shape, out->shape)),
          depth(shape.inputs * shape.down.kernel * shape.across.kernel),
          windows(shape.down.count * shape.across.count),
          inputs(images_of(shape.groups * shape.inputs, shape.down, shape.across)),
          outputs(
              images_of(shape.groups * shape.outputs, single_taps(shape.down), single_taps(shape.across))) {
        int64_t fitting =
            larger(chunk_bytes(on) / size_of(widened(dtype)) / shape.groups / (depth + shape.outputs), 1);
        longest = smaller(fitting < windows ? fitting : fitting - fitting % windows, shape.batch * windows);
    }

    moth_status forward(const moth_tensor &x, const moth_tensor &weight, const moth_tensor &bias) {
        bool is_done = false;
        if (prefers_cudnn() && bias.data)
            MOTH_TRY(assign_channels(on, &bias));
        if (prefers_cudnn())
            MOTH_TRY(try_cudnn(on, shape, {on.result(), &x, &weight}, OUTPUTS, bias.data, &is_done));
        if (is_done)
            return MOTH_OK;
        MOTH_TRY(make_room(dtype, widened(dtype)));
        return each_chunk([&](const chunk &part) {
            int64_t n = part.count.size;
            MOTH_TRY(unfold(x, inputs, part, columns));
            MOTH_TRY(multiply(on, {results_of(n), weights_of(weight), columns_of(n), shape.groups,
                                   shape.outputs, n, depth, dtype, results.dtype}));
            return with_computing(dtype, [&](auto element) {
                return on.launch_over(outputs.channels * n, place_results<wrapping<decltype(element)>>,
                                      elements_of(on.result()), elements_of(&results), elements_of(&bias),
                                      outputs.channels, divisor(windows), part);
            });
        });
    }

    moth_status backward_input(const moth_tensor &grad, const moth_tensor &weight) {
        bool is_done = false;
        if (prefers_cudnn())
            MOTH_TRY(try_cudnn(on, shape, {&grad, on.result(), &weight}, INPUTS, false, &is_done));
        if (is_done)
            return MOTH_OK;
        MOTH_TRY(make_room(widened(dtype), dtype));
        return each_chunk([&](const chunk &part) {
            int64_t n = part.count.size;
            MOTH_TRY(unfold(grad, outputs, part, results));
            MOTH_TRY(multiply(on, {columns_of(n), transposed(weights_of(weight)), results_of(n), shape.groups,
                                   depth, n, shape.outputs, dtype, columns.dtype}));
            return dtype == MOTH_FLOAT64 ? fold<double>(part) : fold<float>(part);
        });
    }

    moth_status backward_weight(const moth_tensor &grad, const moth_tensor &x) {
        bool is_done = false;
        if (prefers_cudnn())
            MOTH_TRY(try_cudnn(on, shape, {&grad, &x, on.result()}, WEIGHTS, false, &is_done));
        if (is_done)
            return MOTH_OK;
        moth_tensor totals;
        MOTH_TRY(make_room(dtype, dtype));
        MOTH_TRY(open_totals(on, on.result(), &totals));
        auto add_chunk = [&](const chunk &part) {
            int64_t n = part.count.size;
            MOTH_TRY(unfold(x, inputs, part, columns));
            MOTH_TRY(unfold(grad, outputs, part, results));
            return multiply(on, {weights_of(totals), results_of(n), transposed(columns_of(n)), shape.groups,
                                 shape.outputs, depth, n, dtype, totals.dtype, part.first > 0});
        };
        MOTH_TRY(each_chunk(add_chunk));
        return close_totals(on, on.result(), totals);
    }

  private:
    bool prefers_cudnn() const {
        return moth_dtype_is_float(dtype) && cudnn_is_available();
    }

    /* With these, unfolding a result only puts its channels first. */
    static window_axis single_taps(const window_axis &axis) {
        return {axis.count, axis.count, 1, 1, 0, 1};
    }

    moth_status make_room(moth_dtype of_columns, moth_dtype of_results) {
        const int64_t sizes[] = {shape.groups * depth * longest, outputs.channels * longest};
        MOTH_TRY(on.scratch(of_columns, 1, &sizes[0], &columns));
        return on.scratch(of_results, 1, &sizes[1], &results);
    }

    template <class Use> moth_status each_chunk(Use use) const {
        for (int64_t first = 0, all = shape.batch * windows; first < all; first += longest)
            MOTH_TRY(use(chunk{first, divisor(smaller(longest, all - first))}));
        return MOTH_OK;
    }

    matrices weights_of(const moth_tensor &weight) const {
        return dense_matrices(weight.data, shape.outputs, depth);
    }

    matrices columns_of(int64_t count) const {
        return dense_matrices(columns.data, depth, count);
    }

    matrices results_of(int64_t count) const {
        return dense_matrices(results.data, shape.outputs, count);
    }

    moth_status unfold(const moth_tensor &source, const images &from, const chunk &part,
                       const moth_tensor &target) const {
        return with_bits(dtype, [&](auto bits) {
            using Bits = decltype(bits);
            return on.launch_over(from.channels * part.count.size, unfold_windows<Bits>, (Bits *)target.data,
                                  (const Bits *)source.data, from, part);
        });
    }

    template <class T> moth_status fold(const chunk &part) const {
        int64_t first = part.first / windows, end = divide_up(part.first + part.count.size, windows);
        folding work = {inputs,
                        part,
                        first,
                        (end - first) * inputs.channels * shape.down.size * shape.across.size,
                        divisor(shape.across.size),
                        divisor(shape.down.size),
                        divisor(inputs.channels),
                        divisor(shape.down.stride),
                        divisor(shape.across.stride)};
        return on.launch_over(work.count, fold_windows<wrapping<T>>, elements_of(on.result()),
                              (const wrapping<T> *)columns.data, work);
    }

    const job &on;
    moth_dtype dtype;
    convolution_geometry shape;
    int64_t depth, windows; /* in a column of one group, and in one image */
    images inputs, outputs;
    int64_t longest; /* chunk, which is of whole images if one fits */
    moth_tensor columns = {}, results = {};
};

/* Each op has two tensors to begin with. If one is empty, every sum has no terms. */
template <class Run> moth_status with_factors(const job &on, Run run) {
    if (on.result()->numel == 0)
        return MOTH_OK;
    if (on.tensor(0)->numel == 0 || on.tensor(1)->numel == 0)
        return on.tensor(2) ? assign_channels(on, on.tensor(2)) : assign(on, on.result(), value_of(0.0));
    moth_tensor first, second;
    MOTH_TRY(make_dense(on, on.tensor(0), on.result()->dtype, &first));
    MOTH_TRY(make_dense(on, on.tensor(1), first.dtype, &second));
    return run(first, second);
}

moth_status conv2d(const job &on) {
    return with_factors(on, [&](const moth_tensor &x, const moth_tensor &weight) {
        moth_tensor bias;
        MOTH_TRY(make_dense(on, on.tensor(2), x.dtype, &bias));
        return convolution(on, &x, &weight, on.result()).forward(x, weight, bias);
    });
}

moth_status conv2d_backward_input(const job &on) {
    return with_factors(on, [&](const moth_tensor &grad, const moth_tensor &weight) {
        return convolution(on, on.result(), &weight, &grad).backward_input(grad, weight);
    });
}

moth_status conv2d_backward_weight(const job &on) {
    return with_factors(on, [&](const moth_tensor &grad, const moth_tensor &x) {
        return convolution(on, &x, on.result(), &grad).backward_weight(grad, x);
    });
}

} // namespace

const moth_kernel_options cuda_convolution_kernels[] = {
    KERNEL("conv2d", conv2d),
    KERNEL("conv2d_backward_input", conv2d_backward_input),
    KERNEL("conv2d_backward_weight", conv2d_backward_weight),
    {},
};

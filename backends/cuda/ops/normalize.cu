/* Layer norm, RMS norm and batch norm. A backward op finds the statistics again, which costs less than to
 * keep them. */
#include "copy.cuh"
#include "rows.cuh"

namespace {

/* ---- Sums for each channel ---- */

/* Of the deviations d of x from some origin, and of the gradients g. */
struct moments {
    double d, dd, g, gd;

    __device__ void add(const moments &more) {
        d += more.d;
        dd += more.dd;
        g += more.g;
        gd += more.gd;
    }
};

/* What brings elements to mean 0 and variance 1. */
template <class T> struct standard {
    T mean, scale;

    __device__ T of(T x) const {
        return (x - mean) * scale;
    }
};

/* A vector with an element for each channel, which may be absent. */
struct parameter {
    elements memory;
    int64_t stride;

    __device__ double get(int64_t channel, double otherwise = 0) const {
        return memory.data ? memory.load<double>(channel * stride) : otherwise;
    }

    __device__ void set(int64_t channel, double value) const {
        if (memory.data)
            memory.store(channel * stride, value);
    }
};

parameter parameter_of(const moth_tensor *x) {
    return {elements_of(x), x && x->ndim == 1 ? x->strides[0] : 1};
}

/* Contiguous tensors, seen as {outer, channels, inner}. The elements of each channel are summed in parts, a
 * block for each, and the parts are added in order. */
struct channel_sums {
    int64_t channels, count; /* of elements in one channel */
    divisor inner;
    int parts;
    moments *partial; /* {parts, channels} */

    __device__ moments total(int64_t channel) const {
        moments sum = {};
        for (int part = 0; part < parts; part++)
            sum.add(partial[part * channels + channel]);
        return sum;
    }
};

/* Where a channel's deviations are taken from: its mean if that is given, and else its first element. The
 * latter is near enough to the mean that the variance needs no second pass. */
struct origins {
    parameter given, first;

    __device__ double of(int64_t channel) const {
        double origin = given.get(channel, first.get(channel));
        return given.memory.data || isfinite(origin) ? origin : 0;
    }
};

/* A block takes `across` adjacent channels. `grad` may be NULL. With `by_row`, a deviation is standardised.
 */
template <class S>
__global__ void sum_channels(IN_PLACE channel_sums work, int across, const S *x, const S *grad,
                             IN_PLACE origins from, const standard<computing<S>> *by_row) {
    __shared__ moments of_threads[THREADS];
    int thread = (int)threadIdx.x, lanes = (int)blockDim.x / across;
    for (int64_t tile = blockIdx.x; tile * across < work.channels; tile += gridDim.x) {
        int64_t channel = tile * across + thread % across, count = channel < work.channels ? work.count : 0;
        double origin = count ? from.of(channel) : 0;
        moments sum = {};
#pragma unroll 2
        for (int64_t i = blockIdx.y * lanes + thread / across; i < count; i += (int64_t)work.parts * lanes) {
            int64_t outer = i, offset = work.inner.split(outer);
            offset += (outer * work.channels + channel) * work.inner.size;
            auto value = convert<computing<S>>(x[offset]);
            double d = by_row ? by_row[outer].of(value) : value - origin,
                   g = grad ? convert<double>(grad[offset]) : 0;
            sum.add({d, d * d, g, g * d});
        }
        for (int half = (int)blockDim.x / 2; half >= across; half /= 2) {
            if (thread >= half && thread < 2 * half)
                of_threads[thread] = sum;
            __syncthreads();
            if (thread < half)
                sum.add(of_threads[thread + half]);
        }
        __syncthreads();
        if (thread < across && channel < work.channels)
            work.partial[blockIdx.y * work.channels + channel] = sum;
    }
}

enum { WANTED_BLOCKS = 1024, MAX_PARTS = 64, LEAST_TERMS = 8 /* for one thread */ };

/* Fills in the parts of `work`. */
template <class S>
moth_status sum_parts(const job &on, channel_sums *work, const void *x, const void *grad, const origins &from,
                      const standard<computing<S>> *by_row) {
    int across = work->inner.size == 1 ? group_width(work->channels, WARP) : 1;
    int lanes = group_width(divide_up(work->count, LEAST_TERMS), THREADS / across);
    int64_t tiles = divide_up(work->channels, across);
    work->parts = (int)smaller(divide_up(work->count, (int64_t)lanes * LEAST_TERMS),
                               smaller(divide_up(WANTED_BLOCKS, tiles), MAX_PARTS));
    MOTH_TRY(on.scratch(work->parts * work->channels, &work->partial));
    return on.launch(sum_channels<S>, dim3(on.blocks_for(tiles), work->parts), across * lanes, *work, across,
                     (const S *)x, (const S *)grad, from, by_row);
}

/* ---- Layer norm, and RMS norm, which does not centre and has no bias ---- */

template <class S, class Row>
__device__ standard<computing<S>> standard_of(const row_group<S> &group, const Row &row, int64_t length,
                                              double eps, bool centres) {
    using T = computing<S>;
    T mean = centres ? group.sum([](int64_t, T x) { return x; }, row) / (T)length : 0;
    T variance = group.sum([&](int64_t, T x) { return (x - mean) * (x - mean); }, row) / (T)length;
    return {mean, 1 / sqrt(variance + (T)eps)};
}

template <class S, class Parameter, class T = computing<S>>
__global__ void __launch_bounds__(MAX_ROW_THREADS)
    normalize_rows(rows all, S *out, const S *in, const Parameter *weight, const Parameter *bias, double eps,
                   bool centres) {
    row_group<S> group(all);
    auto row = group.hold(in);
    standard<T> unit = standard_of(group, row, all.length, eps, centres);
    group.write(
        out,
        [&](int64_t i, T x) {
            return unit.of(x) * (weight ? convert<T>(weight[i]) : 1) + (bias ? convert<T>(bias[i]) : 0);
        },
        row);
}

template <class S, class T = computing<S>>
__global__ void __launch_bounds__(MAX_ROW_THREADS)
    row_slopes(rows all, S *slopes, standard<T> *by_row, const S *grad, const S *in, const T *weight,
               double eps, bool centres) {
    row_group<S> group(all);
    auto row = group.hold(in);
    auto grads = group.hold(grad, [=](int64_t i, T g) { return weight ? g * weight[i] : g; });
    standard<T> unit = standard_of(group, row, all.length, eps, centres);
    T along_mean = centres ? group.sum([](int64_t, T g) { return g; }, grads) / (T)all.length : 0;
    T along_x = group.sum([&](int64_t, T g, T x) { return g * unit.of(x); }, grads, row) / (T)all.length;
    group.write(
        slopes, [&](int64_t, T g, T x) { return (g - along_mean - unit.of(x) * along_x) * unit.scale; },
        grads, row);
    if (group.leads())
        by_row[group.index()] = unit;
}

__global__ void finish_layer(IN_PLACE channel_sums sums, elements of_weight, elements of_bias) {
    FOR_EACH(i, sums.channels) {
        moments sum = sums.total(i);
        of_weight.store(i, sum.gd);
        if (of_bias.data)
            of_bias.store(i, sum.g);
    }
}

/* Each row has the last `sizes.count` dimensions of x. */
rows layer_rows(const moth_tensor &x, const moth_value &sizes) {
    int64_t length = 1;
    for (int d = 0; d < sizes.count; d++)
        length *= sizes.integers[d];
    return {length ? x.numel / length : 0, length, divisor(), 0};
}

/* The last argument, or for none the precision that is computed in. */
double eps_of(const job &on) {
    const moth_value &eps = on.args[on.call->count - 1];
    return eps.kind != MOTH_KIND_NONE           ? eps.real
           : on.result()->dtype == MOTH_FLOAT64 ? DBL_EPSILON
                                                : FLT_EPSILON;
}

template <bool CENTRES> moth_status layer_norm(const job &on) {
    moth_tensor x, weight, bias;
    MOTH_TRY(make_dense(on, on.tensor(0), on.result()->dtype, &x));
    const moth_tensor *given[] = {on.tensor(2), CENTRES ? on.tensor(3) : nullptr};
    bool are_like_x = (!given[0] || given[0]->dtype == x.dtype) && (!given[1] || given[1]->dtype == x.dtype);
    MOTH_TRY(make_dense(on, given[0], are_like_x ? x.dtype : widened(x.dtype), &weight));
    MOTH_TRY(make_dense(on, given[1], are_like_x ? x.dtype : widened(x.dtype), &bias));
    return with_float(x.dtype, [&](auto element) {
        using S = decltype(element);
        auto launch = [&](auto parameter) {
            using P = decltype(parameter);
            return launch_rows<S>(on, layer_rows(x, on.args[1]), normalize_rows<S, P>, (S *)on.result()->data,
                                  (const S *)x.data, (const P *)weight.data, (const P *)bias.data, eps_of(on),
                                  CENTRES);
        };
        return are_like_x ? launch(S{}) : launch(computing<S>{});
    });
}

template <bool CENTRES> moth_status layer_norm_backward(const job &on) {
    moth_tensor grad, x, weight;
    MOTH_TRY(make_dense(on, on.tensor(0), on.result()->dtype, &grad));
    MOTH_TRY(make_dense(on, on.tensor(1), grad.dtype, &x));
    MOTH_TRY(make_dense(on, on.tensor(3), widened(x.dtype), &weight));
    rows all = layer_rows(x, on.args[2]);
    if (all.length == 0)
        return MOTH_OK;
    return with_float(x.dtype, [&](auto element) {
        using S = decltype(element);
        using T = computing<S>;
        standard<T> *by_row;
        channel_sums sums = {all.length, all.count, divisor(), 0, nullptr};
        MOTH_TRY(on.scratch(all.count, &by_row));
        MOTH_TRY(launch_rows<S>(on, all, row_slopes<S>, (S *)on.result()->data, by_row, (const S *)grad.data,
                                (const S *)x.data, (const T *)weight.data, eps_of(on), CENTRES));
        MOTH_TRY(sum_parts<S>(on, &sums, x.data, grad.data, {}, by_row));
        return on.launch_over(all.length, finish_layer, sums, elements_of(on.result(1)),
                              elements_of(CENTRES ? on.result(2) : nullptr));
    });
}

/* ---- Batch norm ---- */

/* In both directions, an element of the result is ((x - mean) * of_x + grad + shift) * factor. */
template <class T> struct affine { T mean, of_x, shift, factor; };

struct batch {
    channel_sums sums;
    origins from;
    parameter running_mean, running_var, weight;
    bool training;
    double eps;

    struct statistics {
        double mean, variance, scale;
        double offset; /* of the mean from the origin */
    };

    __device__ statistics statistics_of(int64_t channel, const moments &sum) const {
        auto count = (double)sums.count;
        double offset = training ? sum.d / count : 0;
        double variance = training ? LARGER(sum.dd / count - offset * offset, 0.0) : running_var.get(channel);
        return {from.of(channel) + offset, variance, 1 / sqrt(variance + eps), offset};
    }
};

template <class T>
__global__ void plan_forward(affine<T> *plans, IN_PLACE batch work, parameter bias, double momentum) {
    FOR_EACH(c, work.sums.channels) {
        auto now = work.statistics_of(c, work.sums.total(c));
        plans[c] = {(T)now.mean, (T)(now.scale * work.weight.get(c, 1)), (T)bias.get(c), 1};
        if (!work.training)
            continue;
        double unbiased = now.variance * (double)work.sums.count / (double)(work.sums.count - 1);
        work.running_mean.set(c, work.running_mean.get(c) * (1 - momentum) + now.mean * momentum);
        work.running_var.set(c, work.running_var.get(c) * (1 - momentum) + unbiased * momentum);
    }
}

template <class T>
__global__ void plan_backward(affine<T> *plans, IN_PLACE batch work, T *of_weight, T *of_bias) {
    FOR_EACH(c, work.sums.channels) {
        moments sum = work.sums.total(c);
        auto now = work.statistics_of(c, sum);
        double along_x = (work.training ? sum.gd - now.offset * sum.g : sum.gd) * now.scale,
               factor = now.scale * work.weight.get(c, 1);
        auto count = (double)work.sums.count;
        plans[c] = {(T)now.mean, (T)(-along_x / count * now.scale), (T)(work.training ? -sum.g / count : 0),
                    (T)factor};
        of_weight[c] = (T)along_x;
        of_bias[c] = (T)sum.g;
    }
}

/* `x` or `grad` may be NULL, and then has no term. */
template <class S, class T = computing<S>>
__global__ void apply_plans(S *out, int64_t count, divisor inner, divisor channels, const affine<T> *plans,
                            const S *x, const S *grad) {
    FOR_EACH(i, count) {
        int64_t plane = i;
        inner.split(plane);
        affine<T> plan = plans[channels.split(plane)];
        T from_x = x ? (convert<T>(x[i]) - plan.mean) * plan.of_x : 0;
        out[i] = convert<S>((from_x + (grad ? convert<T>(grad[i]) : 0) + plan.shift) * plan.factor);
    }
}

/* `x` is the dense form of argument `first`, and is not empty. */
batch batch_of(const job &on, const moth_tensor &x, int first, double eps) {
    batch self = {{x.shape[1], x.numel / x.shape[1], divisor(x.strides[1]), 0, nullptr},
                  {},
                  parameter_of(on.tensor(first + 1)),
                  parameter_of(on.tensor(first + 2)),
                  parameter_of(on.tensor(first + 3)),
                  on.args[5].boolean,
                  eps};
    self.from = {self.training ? parameter{} : self.running_mean, {elements_of(&x), x.strides[1]}};
    return self;
}

moth_status batch_norm(const job &on) {
    if (on.result()->numel == 0)
        return MOTH_OK;
    moth_tensor x;
    MOTH_TRY(make_dense(on, on.tensor(0), on.result()->dtype, &x));
    batch work = batch_of(on, x, 0, on.args[7].real);
    return with_float(x.dtype, [&](auto element) {
        using S = decltype(element);
        using T = computing<S>;
        affine<T> *plans;
        MOTH_TRY(on.scratch(x.shape[1], &plans));
        if (work.training)
            MOTH_TRY(sum_parts<S>(on, &work.sums, x.data, nullptr, work.from, nullptr));
        MOTH_TRY(on.launch_over(x.shape[1], plan_forward<T>, plans, work, parameter_of(on.tensor(4)),
                                on.args[6].real));
        return on.launch_over(x.numel, apply_plans<S>, (S *)on.result()->data, x.numel, work.sums.inner,
                              divisor(x.shape[1]), plans, (const S *)x.data, nullptr);
    });
}

moth_status batch_norm_backward(const job &on) {
    if (on.result()->numel == 0) {
        MOTH_TRY(assign(on, on.result(1), value_of(0.0)));
        return assign(on, on.result(2), value_of(0.0));
    }
    moth_tensor grad, x;
    MOTH_TRY(make_dense(on, on.tensor(0), on.result()->dtype, &grad));
    MOTH_TRY(make_dense(on, on.tensor(1), grad.dtype, &x));
    batch work = batch_of(on, x, 1, on.args[6].real);
    return with_float(x.dtype, [&](auto element) {
        using S = decltype(element);
        using T = computing<S>;
        affine<T> *plans;
        MOTH_TRY(on.scratch(x.shape[1], &plans));
        MOTH_TRY(sum_parts<S>(on, &work.sums, x.data, grad.data, work.from, nullptr));
        MOTH_TRY(on.launch_over(x.shape[1], plan_backward<T>, plans, work, (T *)on.result(1)->data,
                                (T *)on.result(2)->data));
        return on.launch_over(x.numel, apply_plans<S>, (S *)on.result()->data, x.numel, work.sums.inner,
                              divisor(x.shape[1]), plans, work.training ? (const S *)x.data : nullptr,
                              (const S *)grad.data);
    });
}

} // namespace

const moth_kernel_options cuda_normalize_kernels[] = {
    KERNEL("layer_norm", layer_norm<true>),
    KERNEL("layer_norm_backward", layer_norm_backward<true>),
    KERNEL("rms_norm", layer_norm<false>),
    KERNEL("rms_norm_backward", layer_norm_backward<false>),
    KERNEL("batch_norm", batch_norm),
    KERNEL("batch_norm_backward", batch_norm_backward),
    {},
};

/* Softmax and cross entropy. */
#include "copy.cuh"
#include "rows.cuh"

#include <cstring>

namespace {

template <class S>
__global__ void __launch_bounds__(MAX_ROW_THREADS)
    softmax_rows(rows all, S *out, const S *in, bool logarithm) {
    using T = computing<S>;
    row_group<S> group(all);
    auto row = group.hold(in);
    softmax_terms<T> terms = softmax_terms_of(group, row);
    if (logarithm) {
        T shift = log(terms.total);
        group.write(
            out, [&](int64_t, T x) { return x - terms.top - shift; }, row);
    } else {
        T factor = 1 / terms.total;
        group.write(
            out, [&](int64_t, T x) { return exp(x - terms.top) * factor; }, row);
    }
}

template <class S>
__global__ void __launch_bounds__(MAX_ROW_THREADS)
    softmax_slopes(rows all, S *slopes, const S *grad, const S *out, bool logarithm) {
    using T = computing<S>;
    row_group<S> group(all);
    auto grads = group.hold(grad), outs = group.hold(out);
    T total = group.sum([&](int64_t, T g, T y) { return logarithm ? g : g * y; }, grads, outs);
    group.write(
        slopes, [&](int64_t, T g, T y) { return logarithm ? g - exp(y) * total : y * (g - total); }, grads,
        outs);
}

rows rows_of_result(const job &on, int dim_argument) {
    const moth_tensor *out = on.result();
    return rows_along(out, moth_dim_offset(on.args[dim_argument].integer, out->ndim));
}

template <bool LOGARITHM> moth_status softmax(const job &on) {
    if (on.result()->numel == 0)
        return MOTH_OK;
    moth_tensor x;
    MOTH_TRY(make_dense(on, on.tensor(0), on.result()->dtype, &x));
    return with_float(x.dtype, [&](auto element) {
        using S = decltype(element);
        return launch_rows<S>(on, rows_of_result(on, 1), softmax_rows<S>, (S *)on.result()->data,
                              (const S *)x.data, LOGARITHM);
    });
}

template <bool LOGARITHM> moth_status softmax_backward(const job &on) {
    if (on.result()->numel == 0)
        return MOTH_OK;
    moth_tensor grad, out;
    MOTH_TRY(make_dense(on, on.tensor(0), on.result()->dtype, &grad));
    MOTH_TRY(make_dense(on, on.tensor(1), grad.dtype, &out));
    return with_float(grad.dtype, [&](auto element) {
        using S = decltype(element);
        return launch_rows<S>(on, rows_of_result(on, 2), softmax_slopes<S>, (S *)on.result()->data,
                              (const S *)grad.data, (const S *)out.data, LOGARITHM);
    });
}

/* ---- Cross entropy ---- */

/* The loss of a sample is minus the sum of its log-probabilities, each times its share. */
template <class S> struct targets {
    using T = computing<S>;

    const int64_t *classes; /* or else `chances`, which are laid out as the scores */
    const S *chances;
    const T *weights; /* may be NULL */
    int64_t samples, class_count, ignored;
    T kept, spread; /* of label smoothing: what the target keeps, and what every class gets */
    element_check check;

    /* Counted from 0. It is -1 if the sample is ignored or has chances. */
    __device__ int64_t class_of(int64_t sample) const {
        if (!classes || classes[sample] == ignored)
            return -1;
        if (classes[sample] >= 1 && classes[sample] <= class_count)
            return classes[sample] - 1;
        check.raise(classes[sample]);
        return -1;
    }

    __device__ T weight_of(int64_t i) const {
        return weights ? weights[i] : 1;
    }

    /* Whether only the sample's own class has a share. */
    __device__ bool is_sharp() const {
        return classes && spread == 0;
    }

    __device__ T share_of(const row_group<S> &group, int64_t own, int64_t i) const {
        if (is_sharp())
            return i == own ? weight_of(i) : 0;
        return weight_of(i) *
               ((classes ? (T)(i == own) : convert<T>(chances[group.offset(i)])) * kept + spread);
    }
};

template <class S>
__global__ void __launch_bounds__(MAX_ROW_THREADS)
    sample_losses(rows all, elements losses, const S *scores, IN_PLACE targets<S> target) {
    using T = computing<S>;
    row_group<S> group(all);
    auto row = group.hold(scores);
    int64_t own = target.class_of(group.index());
    softmax_terms<T> terms = softmax_terms_of(group, row);
    T shift = log(terms.total), loss = 0;
    auto surprise = [&](T x) { return shift - (x - terms.top); };
    if (!target.is_sharp())
        loss = group.sum(
            [&](int64_t i, T x) {
                T share = target.share_of(group, own, i);
                return share == 0 && x == (T)-INFINITY ? 0 : share * surprise(x);
            },
            row);
    else if (own >= 0)
        loss = target.weight_of(own) * surprise(convert<T>(scores[group.offset(own)]));
    if (group.leads())
        losses.store(group.index(), target.classes && own < 0 ? 0 : loss);
}

/* The gradient of each sample's loss is grad[sample * grad_stride], over `*mean_of` if that is given. */
template <class S>
__global__ void __launch_bounds__(MAX_ROW_THREADS)
    sample_slopes(rows all, S *slopes, const S *scores, IN_PLACE targets<S> target, const S *grad,
                  int grad_stride, const double *mean_of) {
    using T = computing<S>;
    row_group<S> group(all);
    auto row = group.hold(scores);
    int64_t own = target.class_of(group.index());
    softmax_terms<T> terms = softmax_terms_of(group, row);
    T shares = own >= 0 ? target.weight_of(own) : 0;
    if (!target.is_sharp())
        shares = group.sum([&](int64_t i, T) { return target.share_of(group, own, i); }, row);
    T factor = convert<T>(grad[group.index() * grad_stride]) / (mean_of ? (T)*mean_of : 1);
    T scale = shares / terms.total;
    bool ignored = target.classes && own < 0;
    group.write(
        slopes,
        [&](int64_t i, T x) {
            return ignored ? 0 : (exp(x - terms.top) * scale - target.share_of(group, own, i)) * factor;
        },
        row);
}

enum total_kind { SUM, MEAN, DIVISOR /* of the mean, which needs no losses */ };

/* Adds up the losses of the samples, in one block. */
template <class S>
__global__ void __launch_bounds__(MAX_ROW_THREADS)
    total_loss(elements out, const computing<S> *losses, IN_PLACE targets<S> target, total_kind kind) {
    double total = 0, weight = 0;
    FOR_EACH(sample, target.samples) {
        int64_t own = target.class_of(sample);
        total += kind == DIVISOR ? 0 : losses[sample];
        weight += own >= 0 ? target.weight_of(own) : !target.classes && target.class_count > 0;
    }
    auto add = [](double a, double b) { return a + b; };
    total = join_group(total, (int)blockDim.x, add);
    weight = join_group(weight, (int)blockDim.x, add);
    if (threadIdx.x == 0)
        out.store(0, kind == DIVISOR ? weight : kind == MEAN ? total / weight : total);
}

/* The arguments that both ops have, from the scores on. */
template <class S> struct classification {
    const S *scores;
    rows samples;
    targets<S> target;
    bool reduced, mean;

    moth_status read(const job &on, int first) {
        const moth_tensor *given = on.tensor(first + 1);
        bool has_classes = !moth_dtype_is_float(given->dtype);
        moth_tensor x, wanted, weights;
        MOTH_TRY(make_dense(on, on.tensor(first), on.tensor(first)->dtype, &x));
        MOTH_TRY(make_dense(on, given, has_classes ? MOTH_INT64 : x.dtype, &wanted));
        MOTH_TRY(make_dense(on, on.tensor(first + 3), widened(x.dtype), &weights));
        double smoothing = on.args[first + 5].real;
        scores = (const S *)x.data;
        samples = rows_along(&x, x.ndim > 1);
        target = {has_classes ? (const int64_t *)wanted.data : nullptr,
                  (const S *)wanted.data,
                  (const computing<S> *)weights.data,
                  samples.count,
                  samples.length,
                  on.args[first + 4].integer,
                  (computing<S>)(1 - smoothing),
                  (computing<S>)(smoothing / (double)larger(samples.length, 1)),
                  has_classes ? on.start_check(BAD_CLASS, samples.length) : element_check{}};
        reduced = strcmp(on.args[first + 2].string, "none") != 0;
        mean = strcmp(on.args[first + 2].string, "mean") == 0;
        return MOTH_OK;
    }

    moth_status total(const job &on, elements out, const computing<S> *losses, total_kind kind) const {
        int threads = group_width(larger(samples.count, WARP), MAX_ROW_THREADS);
        return on.launch(total_loss<S>, 1, threads, out, losses, target, kind);
    }

    moth_status check_classes(const job &on) const {
        return target.check.flags ? on.end_check(target.check) : MOTH_OK;
    }
};

moth_status cross_entropy(const job &on) {
    return with_float(on.result()->dtype, [&](auto element) {
        using S = decltype(element);
        classification<S> work;
        MOTH_TRY(work.read(on, 0));
        moth_tensor losses = *on.result();
        if (work.reduced)
            MOTH_TRY(on.scratch(widened(losses.dtype), 1, &work.samples.count, &losses));
        MOTH_TRY(launch_rows<S>(on, work.samples, sample_losses<S>, elements_of(&losses), work.scores,
                                work.target));
        if (work.reduced)
            MOTH_TRY(work.total(on, elements_of(on.result()), (const computing<S> *)losses.data,
                                work.mean ? MEAN : SUM));
        return work.check_classes(on);
    });
}

moth_status cross_entropy_backward(const job &on) {
    return with_float(on.result()->dtype, [&](auto element) {
        using S = decltype(element);
        classification<S> work;
        moth_tensor grad;
        double *mean_of = nullptr;
        MOTH_TRY(work.read(on, 1));
        MOTH_TRY(make_dense(on, on.tensor(0), on.result()->dtype, &grad));
        if (work.mean) {
            MOTH_TRY(on.scratch(1, &mean_of));
            MOTH_TRY(work.total(on, {mean_of, MOTH_FLOAT64}, nullptr, DIVISOR));
        }
        MOTH_TRY(launch_rows<S>(on, work.samples, sample_slopes<S>, (S *)on.result()->data, work.scores,
                                work.target, (const S *)grad.data, work.reduced ? 0 : 1, mean_of));
        return work.check_classes(on);
    });
}

} // namespace

const moth_kernel_options cuda_softmax_kernels[] = {
    KERNEL("softmax", softmax<false>),
    KERNEL("log_softmax", softmax<true>),
    KERNEL("softmax_backward", softmax_backward<false>),
    KERNEL("log_softmax_backward", softmax_backward<true>),
    KERNEL("cross_entropy", cross_entropy),
    KERNEL("cross_entropy_backward", cross_entropy_backward),
    {},
};

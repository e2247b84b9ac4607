/* What each reduction does with its elements. A fold has the total of no elements, that of one, and a
 * commutative join of two totals. It also says on which types it is common enough to be worth fast kernels.
 */
#ifndef MOTH_FOLDS_CUH
#define MOTH_FOLDS_CUH

#include "cuda/runtime/elements.cuh"

/* Where totals go. */
struct outputs {
    elements values;
    int64_t *indices; /* of max and min */
    double divisor;   /* of a sum of floats: the count for mean, and otherwise 1 */
};

/* T is int64_t or double. */
template <class T> struct sum_fold {
    template <class S> static constexpr bool is_common = !std::is_same_v<S, int8_t>;
    using element = T;
    using total = T;
    __device__ static T empty() {
        return 0;
    }
    __device__ static T of(T x, int64_t) {
        return x;
    }
    __device__ static T join(T a, T b) {
        return (T)((wrapping<T>)a + (wrapping<T>)b);
    }
    __device__ static void store(const outputs &out, int64_t at, T sum) {
        out.values.store(at, is_float<T> ? sum / (T)out.divisor : sum);
    }
};

template <class T> struct product_fold : sum_fold<T> {
    template <class S> static constexpr bool is_common = false;
    __device__ static T empty() {
        return 1;
    }
    __device__ static T join(T a, T b) {
        return (T)((wrapping<T>)a * (wrapping<T>)b);
    }
};

template <class T, bool Largest> struct extreme_fold {
    template <class S> static constexpr bool is_common = is_float<S>;
    using element = T;
    using total = T;
    __device__ static T empty() {
        return convert<T>(Largest ? -INFINITY : INFINITY);
    }
    __device__ static T of(T x, int64_t) {
        return x;
    }
    __device__ static T join(T a, T b) {
        return Largest ? LARGER(a, b) : SMALLER(a, b);
    }
    __device__ static void store(const outputs &out, int64_t at, T extreme) {
        out.values.store(at, extreme);
    }
};

template <bool Any> struct truth_fold {
    template <class S> static constexpr bool is_common = std::is_same_v<S, boolean>;
    using element = boolean;
    using total = int;
    __device__ static int empty() {
        return !Any;
    }
    __device__ static int of(boolean x, int64_t) {
        return x.bits != 0;
    }
    __device__ static int join(int a, int b) {
        return Any ? a | b : a & b;
    }
    __device__ static void store(const outputs &out, int64_t at, int truth) {
        out.values.store(at, truth);
    }
};

template <class T> struct ranked {
    T value;
    int64_t position;
};

/* The first of equal extremes wins, and so does the first NaN. */
template <class T, bool Largest> struct search_fold {
    template <class S> static constexpr bool is_common = is_float<S> && sizeof(S) < 8;
    using element = T;
    using total = ranked<T>;
    __device__ static total empty() {
        return {extreme_fold<T, Largest>::empty(), INT64_MAX};
    }
    __device__ static total of(T x, int64_t position) {
        return {x, position};
    }
    __device__ static total join(total a, total b) {
        bool a_is_nan = is_nan(a.value), tie = a.value == b.value || (a_is_nan && is_nan(b.value));
        return (tie ? a.position < b.position : a_is_nan || (Largest ? a.value > b.value : a.value < b.value))
                   ? a
                   : b;
    }
    __device__ static void store(const outputs &out, int64_t at, total best) {
        out.values.store(at, best.value);
        out.indices[at] = best.position + 1;
    }
};

template <class S> using sum_of = sum_fold<wide<S>>;
template <class S> using product_of = product_fold<wide<S>>;
template <class S> using largest_of = extreme_fold<computing<S>, true>;
template <class S> using smallest_of = extreme_fold<computing<S>, false>;
template <class S> using any_of = truth_fold<true>;
template <class S> using all_of = truth_fold<false>;
template <class S> using largest_in = search_fold<computing<S>, true>;
template <class S> using smallest_in = search_fold<computing<S>, false>;

#endif

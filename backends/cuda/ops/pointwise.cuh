/* The scalar functions of scalar_ops.h, as types that kernels are made from. */
#ifndef MOTH_POINTWISE_CUH
#define MOTH_POINTWISE_CUH

#include "common/pointwise.h"
#include "common/special.h"
#include "map.cuh"

template <pointwise_id Id> struct scalar_op;

#define DEFINE_OP(name, count, is_test, has_integers, real, integer, does_wrap)                              \
    template <> struct scalar_op<POINTWISE_##name> {                                                         \
        static constexpr int operands = (count);                                                             \
        static constexpr bool gives_bool = (is_test), takes_integers = (has_integers), wraps = (does_wrap);  \
        template <class T>                                                                                   \
        __device__ static T of([[maybe_unused]] T a, [[maybe_unused]] T b, [[maybe_unused]] T c,             \
                               [[maybe_unused]] T p, [[maybe_unused]] T q, [[maybe_unused]] T r) {           \
            if constexpr (is_float<T>) /* NOLINT(bugprone-branch-clone): most ops have one form */           \
                return (T)(real);                                                                            \
            else                                                                                             \
                return (T)(integer);                                                                         \
        }                                                                                                    \
    };
#define ANY_OP(name, count, result) DEFINE_OP(name, count, false, true, result, result, false)
#define WRAPPING_OP(name, count, result) DEFINE_OP(name, count, false, true, result, result, true)
#define SPLIT_OP(name, count, real, integer) DEFINE_OP(name, count, false, true, real, integer, false)
#define FLOAT_OP(name, count, result) DEFINE_OP(name, count, false, false, result, 0, false)
#define TEST_OP(name, count, result) DEFINE_OP(name, count, true, true, result, result, false)
#include "common/scalar_ops.h"
#undef DEFINE_OP

template <pointwise_id Id, class T> __device__ T apply_op(T a, T b, T c, T p, T q, T r) {
    using U = std::conditional_t<scalar_op<Id>::wraps, wrapping<T>, T>;
    return (T)scalar_op<Id>::template of<U>(a, b, c, p, q, r);
}

/* One op's function, with its parameters. */
template <pointwise_id Id, class T> struct one_op {
    T p, q, r;

    template <int N> __device__ T operator()(const T (&values)[N]) const {
        return apply_op<Id>(values[0], values[N > 1], values[N - 1], p, q, r);
    }
};

template <class T> T parameter(const scalar_call &op, int index) {
    return index < op.count ? host_number<T>(op.args[index]) : 0;
}

template <pointwise_id Id, class S>
bool try_packed_op(const job &on, const scalar_call &op, moth_status *status) {
    using T = computing<S>;
    constexpr int N = scalar_op<Id>::operands;
    using Out = std::conditional_t<scalar_op<Id>::gives_bool, boolean, S>;
    using First = std::conditional_t<Id == POINTWISE_where, boolean, S>;
    using Second = std::conditional_t<Id == POINTWISE_masked_fill, boolean, S>;
    auto work = mapping_of<T, N>(on, on.result(), op.args);
    one_op<Id, T> function = {parameter<T>(op, N), parameter<T>(op, N + 1), parameter<T>(op, N + 2)};
    if constexpr (N == 1)
        return try_packs<Out, S>(on, work, function, status);
    else if constexpr (N == 2)
        return try_packs<Out, S, S>(on, work, function, status);
    else
        return try_packs<Out, First, Second, S>(on, work, function, status);
}

/* Queues the op's own kernel, if its tensors are all of S and lie in packs, and says whether it did. */
template <class S> bool try_packed(const job &on, const scalar_call &op, moth_status *status) {
    switch (op.function->id) {
#define ANY_OP(name, ...)                                                                                    \
    case POINTWISE_##name:                                                                                   \
        if constexpr (is_float<S> || scalar_op<POINTWISE_##name>::takes_integers)                            \
            return try_packed_op<POINTWISE_##name, S>(on, op, status);                                       \
        break;
#define SPLIT_OP ANY_OP
#define FLOAT_OP ANY_OP
#define TEST_OP ANY_OP
#include "common/scalar_ops.h"
    default:
        break;
    }
    return false;
}

/* These are many kernels, so packed.cu is compiled once for each type, side by side. */
extern template bool try_packed<int32_t>(const job &, const scalar_call &, moth_status *);
extern template bool try_packed<int64_t>(const job &, const scalar_call &, moth_status *);
extern template bool try_packed<float16>(const job &, const scalar_call &, moth_status *);
extern template bool try_packed<bfloat16>(const job &, const scalar_call &, moth_status *);
extern template bool try_packed<float>(const job &, const scalar_call &, moth_status *);
extern template bool try_packed<double>(const job &, const scalar_call &, moth_status *);

#endif

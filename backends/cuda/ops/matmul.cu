/* matmul and linear, as one stack of products. */
#include "copy.cuh"
#include "cuda/runtime/blas.cuh"
#include "cuda/runtime/strided.cuh"

#include <utility>

namespace {

/* A vector becomes one row. */
moth_tensor as_stack(const moth_tensor *x) {
    const int64_t shape[] = {1, x->shape[0]}, strides[] = {0, x->strides[0]};
    return x->ndim > 1 ? *x : view_of(x, 2, shape, strides);
}

moth_tensor transposed(moth_tensor x) {
    std::swap(x.shape[x.ndim - 2], x.shape[x.ndim - 1]);
    std::swap(x.strides[x.ndim - 2], x.strides[x.ndim - 1]);
    return view_of(&x, x.ndim, x.shape, x.strides);
}

/* Against a single matrix, a stack is one tall matrix, once its rows are evenly spaced. */
moth_status merge_rows(const job &on, moth_tensor *x) {
    int last = x->ndim - 1;
    if (strided_over(last, x->shape, x->strides).ndim > 1)
        MOTH_TRY(make_dense(on, x, x->dtype, x));
    strided<1> rows = strided_over(last, x->shape, x->strides);
    const int64_t shape[] = {rows.count, x->shape[last]}, strides[] = {rows.strides[0][0], x->strides[last]};
    *x = view_of(x, 2, shape, strides);
    return MOTH_OK;
}

/* `x`, broadcast to the matrices that `other` adds to its own. */
moth_tensor broadcast_stack(const moth_tensor &x, const moth_tensor &other) {
    int ndim = (int)larger(x.ndim, other.ndim);
    int64_t shape[MOTH_MAX_DIMS], strides[MOTH_MAX_DIMS];
    for (int back = 1; back <= ndim; back++) {
        int64_t own = back <= x.ndim ? x.shape[x.ndim - back] : 1;
        shape[ndim - back] =
            own == 1 && back > 2 && back <= other.ndim ? other.shape[other.ndim - back] : own;
        strides[ndim - back] = stride_along(&x, ndim - back, ndim);
    }
    return view_of(&x, ndim, shape, strides);
}

/* `bias` may be NULL. */
moth_status multiply_into_result(const job &on, bool transpose_b, const moth_tensor *bias) {
    const moth_tensor *out = on.result();
    moth_tensor a = as_stack(on.tensor(0)), b = as_stack(on.tensor(1));
    b = transpose_b ? transposed(b) : b;
    int64_t k = a.shape[a.ndim - 1], n = b.shape[b.ndim - 1];
    bool is_row =
        bias && bias->numel == n && bias->ndim == 1 && bias->contiguous && bias->dtype == out->dtype;
    if ((bias && !is_row) || k == 0)
        MOTH_TRY(assign(on, out, bias ? value_of(bias) : value_of(0.0)));
    if (out->numel == 0 || k == 0)
        return MOTH_OK;
    if (b.ndim == 2 && a.ndim > 2)
        MOTH_TRY(merge_rows(on, &a));
    int64_t m = a.shape[a.ndim - 2];
    product work = {{out->data, n, 1, m * n},
                    {},
                    {},
                    out->numel / (m * n),
                    m,
                    n,
                    k,
                    out->dtype,
                    out->dtype,
                    bias && !is_row,
                    1,
                    is_row ? bias->data : nullptr};
    MOTH_TRY(make_usable(on, broadcast_stack(a, b), &work.a));
    MOTH_TRY(make_usable(on, broadcast_stack(b, a), &work.b));
    return multiply(on, work);
}

moth_status matmul(const job &on) {
    return multiply_into_result(on, on.tensor(1)->ndim == 1, nullptr);
}

moth_status linear(const job &on) {
    return multiply_into_result(on, true, on.tensor(2));
}

} // namespace

const moth_kernel_options cuda_matmul_kernels[] = {KERNEL("matmul", matmul), KERNEL("linear", linear), {}};

/* Ops that run along one dimension in order: running totals and extremes, and sorting. */
#include "rules.h"

static moth_status totals(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    int dim;
    moth_dtype dtype;
    MOTH_TRY(resolve_dim(call, call->args[1].integer, x->ndim, &dim));
    MOTH_TRY(resolve_total_dtype(call, &call->args[2], &dtype));
    return moth_call_output(call, 0, dtype, x->ndim, x->shape);
}

static moth_status logcumsumexp(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    int dim;
    MOTH_TRY(check_float(call, x->dtype));
    MOTH_TRY(resolve_dim(call, call->args[1].integer, x->ndim, &dim));
    return output_like(call, x);
}

static moth_status output_ranked(moth_call *call, int ndim, const int64_t *shape) {
    MOTH_TRY(moth_call_output(call, 0, call->args[0].tensor->dtype, ndim, shape));
    return moth_call_output(call, 1, MOTH_INT64, ndim, shape);
}

static moth_status ranked(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    int dim;
    MOTH_TRY(resolve_dim(call, call->args[1].integer, x->ndim, &dim));
    return output_ranked(call, x->ndim, x->shape);
}

static moth_status topk(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    int dim;
    MOTH_TRY(resolve_dim(call, call->args[2].integer, x->ndim, &dim));
    int64_t k = call->args[1].integer, size = x->ndim ? x->shape[dim] : 1;
    if (k > size || k < (x->ndim == 0))
        return moth_fail(call, "cannot take %" PRId64 " of %" PRId64 " elements", k, size);
    layout out = tensor_layout(x);
    out.shape[dim] = k;
    return output_ranked(call, out.ndim, out.shape);
}

#define RANKED " -> (Tensor values, Tensor indices)"

/* In sorting, equal elements keep their order, whatever `stable` and `sorted` say. NaN is the largest, and -0
 * equals 0.
 */
const op_row order_ops[] = {
    OP("cumsum(Tensor x, dim dim, *, dtype? dtype=None) -> Tensor", TAG_ALONG_DIM | CAST_FLOAT32 | SAME_BITS,
       totals),
    OP("cumprod(Tensor x, dim dim, *, dtype? dtype=None) -> Tensor", TAG_ALONG_DIM | CAST_FLOAT32 | SAME_BITS,
       totals),
    OP("logcumsumexp(Tensor x, dim dim) -> Tensor", TAG_ALONG_DIM | CAST_FLOAT32, logcumsumexp),
    OP("cummax(Tensor x, dim dim)" RANKED, TAG_ALONG_DIM | SAME_BITS, ranked),
    OP("cummin(Tensor x, dim dim)" RANKED, TAG_ALONG_DIM | SAME_BITS, ranked),
    OP("sort(Tensor x, dim dim=-1, bool descending=False, *, bool stable=False)" RANKED,
       TAG_ALONG_DIM | SAME_BITS, ranked),
    OP("topk(Tensor x, int k, dim dim=-1, bool largest=True, bool sorted=True)" RANKED,
       TAG_ALONG_DIM | SAME_BITS, topk),
    {0},
};

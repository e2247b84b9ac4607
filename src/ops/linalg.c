/* Matrix products. */
#include "rules.h"

static moth_status check_factors(const moth_call *call, const moth_tensor *a, const moth_tensor *b) {
    if (a->ndim == 0 || b->ndim == 0)
        return moth_fail(call, "cannot multiply %s by %s; use * for a 0-d tensor", SHAPE_OF(a), SHAPE_OF(b));
    if (a->dtype == MOTH_BOOL)
        return moth_fail(call, "is not defined for bool; convert with :to()");
    return check_same_dtype(call, a, b);
}

static moth_status matmul(moth_call *call) {
    const moth_tensor *a = call->args[0].tensor, *b = call->args[1].tensor;
    MOTH_TRY(check_factors(call, a, b));
    int64_t across = a->shape[a->ndim - 1], down = b->shape[b->ndim > 1 ? b->ndim - 2 : 0];
    if (across != down)
        return moth_fail(call,
                         "cannot multiply %s by %s (%" PRId64 " ~= %" PRId64 "); is one side transposed?",
                         SHAPE_OF(a), SHAPE_OF(b), across, down);
    layout out = {0};
    if (a->ndim > 2)
        MOTH_TRY(broadcast_with(call, &out, a->ndim - 2, a->shape));
    if (b->ndim > 2)
        MOTH_TRY(broadcast_with(call, &out, b->ndim - 2, b->shape));
    if (a->ndim > 1)
        out.shape[out.ndim++] = a->shape[a->ndim - 2];
    if (b->ndim > 1)
        out.shape[out.ndim++] = b->shape[b->ndim - 1];
    return output_in_shape(call, &out);
}

static moth_status linear(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor, *weight = call->args[1].tensor;
    MOTH_TRY(check_factors(call, x, weight));
    if (weight->ndim > 2 || x->shape[x->ndim - 1] != weight->shape[weight->ndim - 1])
        return moth_fail(call, "an input of %s needs a weight of Nx%" PRId64 ", got %s", SHAPE_OF(x),
                         x->shape[x->ndim - 1], SHAPE_OF(weight));
    layout out = tensor_layout(x), where;
    out.shape[x->ndim - 1] = weight->shape[0];
    out.ndim -= weight->ndim == 1;
    if (call->args[2].kind == MOTH_KIND_TENSOR) {
        const moth_tensor *bias = call->args[2].tensor;
        MOTH_TRY(check_same_dtype(call, x, bias));
        if (!broadcast_to(bias, out.ndim, out.shape, &where))
            return moth_fail(call, "a bias of %s does not fit a result of %s", SHAPE_OF(bias),
                             SHAPE_OF(&out));
    }
    return output_in_shape(call, &out);
}

const op_row linalg_ops[] = {
    OP("matmul(Tensor a, Tensor b) -> Tensor", CAST_LOW, matmul),
    OP("linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor", CAST_LOW, linear),
    {0},
};

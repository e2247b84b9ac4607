/* Ops that reduce dimensions. */
#include "rules.h"

#include <string.h>

/* `needs_element`: the op has no value for an empty set. */
static moth_status output_reduced(moth_call *call, int index, moth_dtype dtype, bool needs_element) {
    const moth_tensor *x = call->args[0].tensor;
    moth_value dims = call->args[1];
    if (dims.kind == MOTH_KIND_INT)
        dims = (moth_value){MOTH_KIND_INTS, 1, .integers = &call->args[1].integer};
    unsigned reduced;
    MOTH_TRY(resolve_dims(call, &dims, x->ndim, &reduced));
    layout out = {0};
    for (int d = 0; d < x->ndim; d++) {
        bool gone = reduced & 1U << d;
        if (gone && needs_element && x->shape[d] == 0)
            return moth_fail(call, "dimension %d of %s is empty, so it has no extreme", d + 1, SHAPE_OF(x));
        if (!gone || call->args[2].boolean)
            out.shape[out.ndim++] = gone ? 1 : x->shape[d];
    }
    return moth_call_output(call, index, dtype, out.ndim, out.shape);
}

static moth_status accumulating(moth_call *call) {
    moth_dtype dtype;
    MOTH_TRY(resolve_total_dtype(call, &call->args[3], &dtype));
    return output_reduced(call, 0, dtype, false);
}

static moth_status mean(moth_call *call) {
    moth_dtype dtype = dtype_or(&call->args[3], call->args[0].tensor->dtype);
    MOTH_TRY(check_float(call, dtype));
    return output_reduced(call, 0, dtype, false);
}

static moth_status extreme(moth_call *call) {
    return output_reduced(call, 0, call->args[0].tensor->dtype, true);
}

static moth_status extreme_and_index(moth_call *call) {
    MOTH_TRY(extreme(call));
    return output_reduced(call, 1, MOTH_INT64, true);
}

static moth_dtype truth_dtype(const moth_call *call) {
    return call->args[0].tensor->dtype == MOTH_UINT8 ? MOTH_UINT8 : MOTH_BOOL;
}

static moth_status truth(moth_call *call) {
    return output_reduced(call, 0, truth_dtype(call), false);
}

static moth_status verdict(moth_call *call) {
    return moth_call_output(call, 0, truth_dtype(call), 0, NULL);
}

/* How a composite checks elements. `item` would shut out tensors on meta, and wrappers that have no elements
 * yet. */
static moth_status assert_all(moth_call *call) {
    moth_tensor *truths;
    MOTH_TRY(copy_to_host(call, call->args[0].tensor, MOTH_BOOL, &truths));
    if (truths->numel && memchr(truths->data, 0, (size_t)truths->numel))
        return moth_context_fail(call->context, "%s", call->args[1].string);
    return write_into(call, call->results[0].tensor, (moth_value){.kind = MOTH_KIND_BOOL, .boolean = true});
}

#define OVER_DIMS "(Tensor x, dim[]? dim=None, bool keepdim=False"
#define OVER_DIM "(Tensor x, dim? dim=None, bool keepdim=False) -> (Tensor values, Tensor indices)"

const op_row reduce_ops[] = {
    OP("sum" OVER_DIMS ", *, dtype? dtype=None) -> Tensor", TAG_REDUCTION | CAST_FLOAT32 | FOLDS | SAME_BITS,
       accumulating),
    OP("prod" OVER_DIMS ", *, dtype? dtype=None) -> Tensor", TAG_REDUCTION | CAST_FLOAT32 | SAME_BITS,
       accumulating),
    OP("mean" OVER_DIMS ", *, dtype? dtype=None) -> Tensor", TAG_REDUCTION | FOLDS | SAME_BITS, mean),
    OP("amax" OVER_DIMS ") -> Tensor", TAG_REDUCTION | FOLDS | SAME_BITS, extreme),
    OP("amin" OVER_DIMS ") -> Tensor", TAG_REDUCTION | FOLDS | SAME_BITS, extreme),
    OP("any" OVER_DIMS ") -> Tensor", TAG_REDUCTION | TAG_DISCRETE | SAME_BITS, truth),
    OP("all" OVER_DIMS ") -> Tensor", TAG_REDUCTION | TAG_DISCRETE | SAME_BITS, truth),
    OP("max" OVER_DIM, TAG_REDUCTION | SAME_BITS, extreme_and_index),
    OP("min" OVER_DIM, TAG_REDUCTION | SAME_BITS, extreme_and_index),
    PORTABLE_OP("assert_all(Tensor x, str message) -> Tensor", TAG_DISCRETE | TAG_SIDE_EFFECTS | SAME_BITS,
                verdict, assert_all),
    {0},
};

/* Losses. */
#include "networks.h"

#include <string.h>

/* Turns the shape of the losses into that of their reduction. */
static moth_status reduce_losses(const moth_call *call, const char *reduction, layout *loss) {
    if (strcmp(reduction, "mean") == 0 || strcmp(reduction, "sum") == 0)
        loss->ndim = 0;
    else if (strcmp(reduction, "none") != 0)
        return moth_fail(call, "reduction must be \"mean\", \"sum\" or \"none\", got \"%.40s\"", reduction);
    return MOTH_OK;
}

/* x is argument `first`, before the other arguments of cross_entropy. Gives the shape of the loss. */
static moth_status check_classes(moth_call *call, int first, layout *loss) {
    const moth_value *args = call->args + first;
    const moth_tensor *x = args[0].tensor, *target = args[1].tensor;
    MOTH_TRY(check_float(call, x->dtype));
    if (x->ndim == 0)
        return moth_fail(call, "needs scores of {classes} or {batch, classes, ...}, got 0-d");
    int dim = x->ndim > 1;
    *loss = (layout){0};
    for (int d = 0; d < x->ndim; d++) {
        if (d != dim)
            loss->shape[loss->ndim++] = x->shape[d];
    }
    if (moth_dtype_is_float(target->dtype) && tensor_has_shape(target, x->ndim, x->shape))
        MOTH_TRY(check_same_dtype(call, x, target));
    else if (dtype_category(target->dtype) != 1 || !tensor_has_shape(target, loss->ndim, loss->shape))
        return moth_fail(
            call, "scores of %s need integer classes of %s, or probabilities of %s, got %s of %s",
            SHAPE_OF(x), SHAPE_OF(loss), SHAPE_OF(x), moth_dtype_name(target->dtype), SHAPE_OF(target));
    MOTH_TRY(check_parameter(call, first + 3, x, 1, &x->shape[dim]));
    if (!(args[5].real >= 0 && args[5].real <= 1))
        return moth_fail(call, "label_smoothing must be from 0 to 1, got %g", args[5].real);
    return reduce_losses(call, args[2].string, loss);
}

static moth_status cross_entropy(moth_call *call) {
    return output_forward(call, check_classes);
}

static moth_status cross_entropy_backward(moth_call *call) {
    return output_backward(call, check_classes);
}

/* The operands broadcast and promote as those of sub do: beside dimensions, a 0-d float has no say. */
static moth_status mse_loss(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor, *target = call->args[1].tensor;
    const moth_tensor *larger = x->ndim ? x : target;
    bool one_decides = (x->ndim == 0) != (target->ndim == 0) && moth_dtype_is_float(larger->dtype);
    moth_dtype dtype = one_decides ? larger->dtype : dtype_promote(x->dtype, target->dtype);
    layout loss = tensor_layout(x);
    int64_t numel;
    MOTH_TRY(broadcast_with(call, &loss, target->ndim, target->shape));
    MOTH_TRY(call_check_shape(call, loss.ndim, loss.shape, &numel));
    MOTH_TRY(check_float(call, dtype));
    MOTH_TRY(reduce_losses(call, call->args[2].string, &loss));
    return moth_call_output(call, 0, dtype, loss.ndim, loss.shape);
}

#define OPTIONS                                                                                              \
    "str reduction=\"mean\", Tensor? weight=None, int ignore_index=-100, float label_smoothing=0) -> Tensor"

const op_row loss_ops[] = {
    OP("cross_entropy(Tensor x, Tensor target, *, " OPTIONS, CAST_FLOAT32 | CHECKS_ELEMENTS | SAME_BITS,
       cross_entropy),
    OP("cross_entropy_backward(Tensor grad, Tensor x, Tensor target, " OPTIONS,
       CAST_WIDEST | CHECKS_ELEMENTS | SAME_BITS, cross_entropy_backward),
    OP("mse_loss(Tensor x, Tensor target, *, str reduction=\"mean\") -> Tensor", CAST_FLOAT32 | SAME_BITS,
       mse_loss),
    {0},
};

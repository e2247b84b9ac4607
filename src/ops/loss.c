/* Losses. */
#include "networks.h"

#include <string.h>

/* x is argument `first`, before the other arguments of cross_entropy. Gives the shape of the loss. */
static moth_status check_classes(moth_call *call, int first, layout *loss) {
    const moth_value *args = call->args + first;
    const moth_tensor *x = args[0].tensor, *target = args[1].tensor;
    const char *reduction = args[2].string;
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
    if (strcmp(reduction, "mean") == 0 || strcmp(reduction, "sum") == 0)
        loss->ndim = 0;
    else if (strcmp(reduction, "none") != 0)
        return moth_fail(call, "reduction must be \"mean\", \"sum\" or \"none\", got \"%.40s\"", reduction);
    return MOTH_OK;
}

static moth_status cross_entropy(moth_call *call) {
    return output_forward(call, check_classes);
}

static moth_status cross_entropy_backward(moth_call *call) {
    return output_backward(call, check_classes);
}

#define OPTIONS                                                                                              \
    "str reduction=\"mean\", Tensor? weight=None, int ignore_index=-100, float label_smoothing=0) -> Tensor"

const op_row loss_ops[] = {
    OP("cross_entropy(Tensor x, Tensor target, *, " OPTIONS, CAST_FLOAT32, cross_entropy),
    OP("cross_entropy_backward(Tensor grad, Tensor x, Tensor target, " OPTIONS, CAST_WIDEST,
       cross_entropy_backward),
    {0},
};

/* The loop over time of a recurrent layer. Projecting its input, and stacking layers, are left to lua/nn. */
#include "networks.h"

#include <string.h>

/* How many blocks of H make up the inputs of a step, what it saves, its gradient, and `c`. */
typedef struct cell {
    char name[5];
    uint8_t gates, saved, gradients, memory;
} cell;

/* The arguments from `first` on are h, c, the weight and, last of all, the cell. `steps` is a sequence of T x
 * B.
 */
static moth_status check_state(const moth_call *call, int first, const moth_tensor *steps, cell *kind) {
    static const cell cells[] = {
        {"tanh", 1, 0, 1}, {"relu", 1, 0, 1}, {"lstm", 4, 5, 4, 1}, {"gru", 3, 4, 6}};
    const char *name = call->args[call->count - 1].string;
    const moth_tensor *h = call->args[first].tensor;
    for (int i = 0; i < 4; i++)
        *kind = strcmp(name, cells[i].name) == 0 ? cells[i] : *kind;
    if (!kind->gates)
        return moth_fail(call, "the cell must be \"tanh\", \"relu\", \"lstm\" or \"gru\", got \"%s\"", name);
    MOTH_TRY(check_float(call, steps->dtype));
    for (int i = 1; i < call->count; i++) {
        if (call->args[i].kind == MOTH_KIND_TENSOR)
            MOTH_TRY(check_same_dtype(call, steps, call->args[i].tensor));
    }
    if (steps->ndim != 3 || h->ndim != 2 || steps->shape[0] == 0 || steps->shape[1] != h->shape[0])
        return moth_fail(call, "needs at least one step, as {T, B, ...}, and an 'h' of {B, H}, got %s and %s",
                         SHAPE_OF(steps), SHAPE_OF(h));
    if ((call->args[first + 1].kind == MOTH_KIND_TENSOR) != kind->memory)
        return moth_fail(call, "the cell \"%s\" %s 'c'", name, kind->memory ? "needs" : "takes no");
    MOTH_TRY(check_argument_shape(call, first + 1, 2, h->shape));
    return check_argument_shape(call, first + 2, 2, (int64_t[]){kind->gates * h->shape[1], h->shape[1]});
}

static moth_status recurrence(moth_call *call) {
    const moth_tensor *inputs = call->args[0].tensor;
    cell kind = {0};
    MOTH_TRY(check_state(call, 1, inputs, &kind));
    int64_t steps = inputs->shape[0], batch = inputs->shape[1], size = call->args[1].tensor->shape[1];
    MOTH_TRY(check_argument_shape(call, 0, 3, (int64_t[]){steps, batch, kind.gates * size}));
    MOTH_TRY(check_argument_shape(call, 4, 1, inputs->shape + 2));
    MOTH_TRY(moth_call_output(call, 0, inputs->dtype, 3, (int64_t[]){steps, batch, size}));
    MOTH_TRY(moth_call_output(call, 1, inputs->dtype, 2, (int64_t[]){batch, kind.memory * size}));
    return moth_call_output(call, 2, inputs->dtype, 4, (int64_t[]){steps, kind.saved, batch, size});
}

static moth_status recurrence_backward(moth_call *call) {
    const moth_tensor *grad = call->args[0].tensor;
    cell kind = {0};
    MOTH_TRY(check_state(call, 4, grad, &kind));
    int64_t steps = grad->shape[0], batch = grad->shape[1], size = call->args[4].tensor->shape[1];
    const int64_t output[] = {steps, batch, size}, memory[] = {batch, kind.memory * size};
    MOTH_TRY(check_argument_shape(call, 0, 3, output));
    MOTH_TRY(check_argument_shape(call, 1, 2, memory));
    MOTH_TRY(check_argument_shape(call, 2, 3, output));
    MOTH_TRY(check_argument_shape(call, 3, 4, (int64_t[]){steps, kind.saved, batch, size}));
    MOTH_TRY(moth_call_output(call, 0, grad->dtype, 3, (int64_t[]){steps, batch, kind.gradients * size}));
    MOTH_TRY(moth_call_output(call, 1, grad->dtype, 2, output + 1));
    return moth_call_output(call, 2, grad->dtype, 2, memory);
}

const op_row recurrence_ops[] = {
    OP("recurrence(Tensor inputs, Tensor h, Tensor? c, Tensor weight, Tensor? bias, str cell) -> "
       "(Tensor output, Tensor c, Tensor saved)",
       CAST_LOW | SAME_BITS, recurrence),
    OP("recurrence_backward(Tensor grad, Tensor? grad_c, Tensor output, Tensor saved, Tensor h, Tensor? c, "
       "Tensor weight, str cell) -> (Tensor, Tensor, Tensor)",
       CAST_WIDEST | SAME_BITS, recurrence_backward),
    {0},
};

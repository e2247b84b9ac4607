/* A plugin with one op, which halves a tensor. */
#include <moth.h>

MOTH_TYPED_CALL(scale, "mul", TENSOR, TENSOR, FLOAT)

static moth_status damp(moth_call *call) {
    MOTH_TRY(scale(call->context, call->args[0].tensor, 0.5, &call->results[0].tensor));
    call->results[0].kind = MOTH_KIND_TENSOR;
    return MOTH_OK;
}

static moth_status start(moth_context *context) {
    MOTH_TRY(moth_op_add(context, &(moth_op_options){.schema = "game::damp(Tensor x) -> Tensor"}));
    return moth_handler_add(context, NULL, &(moth_kernel_options){.op = "game::damp", .kernel = damp});
}

MOTH_LIBRARY("game", start);

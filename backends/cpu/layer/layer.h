/* Layers (see graph/nest.h): float32 convolutions, and products of many rows by one matrix. The plain ops are
 * layers without steps, which pack their weights as they go, so a plan's results have the same bits. */
#ifndef MOTH_LAYER_H
#define MOTH_LAYER_H

#include "base/build.h"
#include "graph/nest.h"

#define HAS_LAYERS_OF(op) (IS_FOR_SPEED && KEEPS_DTYPE(MOTH_FLOAT32) && KEEPS_OP(op))
#define HAS_LAYERS (HAS_LAYERS_OF("conv2d") || HAS_LAYERS_OF("matmul") || HAS_LAYERS_OF("linear"))

extern const layer_backend cpu_layers;

bool layer_is_for(const moth_call *call);

/* Whether a call of conv2d, matmul or linear is for layer_run_call. */
static inline bool layer_suits(const moth_call *call) {
    return HAS_LAYERS && !moth_is_deterministic(call->context) && layer_is_for(call);
}

moth_status layer_run_call(moth_call *call);

#endif

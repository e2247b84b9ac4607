/* Attention. Broadcasting, grouped queries and dropout are left to scaled_dot_product_attention. */
#include "networks.h"

#include <math.h>

/* The query is argument `first`, before the other arguments of attention. Gives the shape of the result, and
 * fills in the scale for the kernel. */
static moth_status check_attention(moth_call *call, int first, layout *out) {
    const moth_value *args = call->args + first;
    const moth_tensor *query = args[0].tensor, *keys = args[1].tensor, *value = args[2].tensor;
    int last = query->ndim - 1;
    MOTH_TRY(check_float(call, query->dtype));
    MOTH_TRY(check_same_dtype(call, query, keys));
    MOTH_TRY(check_same_dtype(call, query, value));
    bool fits = last > 0 && keys->ndim == query->ndim && value->ndim == query->ndim &&
                keys->shape[last] == query->shape[last] && value->shape[last - 1] == keys->shape[last - 1];
    for (int d = 0; fits && d < last - 1; d++)
        fits = keys->shape[d] == query->shape[d] && value->shape[d] == query->shape[d];
    if (!fits)
        return moth_fail(call,
                         "needs a query of {..., L, E}, a key of {..., S, E} and a value of {..., S, V}, "
                         "got %s, %s and %s",
                         SHAPE_OF(query), SHAPE_OF(keys), SHAPE_OF(value));
    *out = tensor_layout(query);
    out->shape[last] = keys->shape[last - 1];
    if (args[3].kind == MOTH_KIND_TENSOR) {
        const moth_tensor *mask = args[3].tensor;
        layout where;
        if (mask->dtype != MOTH_BOOL && mask->dtype != MOTH_FLOAT32 && mask->dtype != query->dtype)
            return moth_fail(call, "the mask must be bool, float32 or of the query's dtype, got %s",
                             moth_dtype_name(mask->dtype));
        if (!broadcast_to(mask, out->ndim, out->shape, &where))
            return moth_fail(call, "a mask of %s does not fit scores of %s", SHAPE_OF(mask), SHAPE_OF(out));
    }
    out->shape[last] = value->shape[last];
    if (args[5].kind == MOTH_KIND_NONE) {
        double scale = 1 / sqrt(fmax((double)query->shape[last], 1));
        call_replace(call, first + 5, (moth_value){MOTH_KIND_FLOAT, .real = scale});
    }
    return MOTH_OK;
}

static moth_status attention(moth_call *call) {
    return output_forward(call, check_attention);
}

static moth_status attention_backward(moth_call *call) {
    return output_backward(call, check_attention);
}

#define ARGUMENTS                                                                                            \
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, bool is_causal=False, float? "          \
    "scale=None)"

const op_row attention_ops[] = {
    OP("attention(" ARGUMENTS " -> Tensor", CAST_LOW | SAME_BITS, attention),
    OP("attention_backward(Tensor grad, " ARGUMENTS " -> (Tensor, Tensor, Tensor)", CAST_WIDEST | SAME_BITS,
       attention_backward),
    {0},
};

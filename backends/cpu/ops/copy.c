/* Copying, filling and reading elements. */
#include "common/dims.h"
#include "cpu/convert.h"
#include "cpu/strided.h"

static moth_status copy(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    int order[MOTH_MAX_DIMS];
    memory_order(x, order);
    strided target = strided_broadcast(&call->args[0], x->ndim, x->shape, order);
    strided source = strided_broadcast(&call->args[1], x->ndim, x->shape, order);
    strided_copy(call, &target, &source, x->numel);
    return MOTH_OK;
}

static moth_status item(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    moth_value *result = &call->results[0];
    result->kind = x->dtype == MOTH_BOOL           ? MOTH_KIND_BOOL
                   : moth_dtype_is_float(x->dtype) ? MOTH_KIND_FLOAT
                                                   : MOTH_KIND_INT;
    convert_one(&result->integer, number_dtype(result), x->data, x->dtype);
    return MOTH_OK;
}

const moth_kernel_options cpu_copy_kernels[] = {
    KERNEL("copy_", copy, NULL),
    KERNEL("fill_", copy, NULL),
    KERNEL("item", item, NULL),
    {0},
};

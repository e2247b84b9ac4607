/* Copying, filling, joining and reading elements. */
#include "common/dims.h"
#include "cpu/convert.h"
#include "cpu/strided.h"

static moth_status copy(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    const moth_value *given = &call->args[1];
    const moth_tensor *from = given->kind == MOTH_KIND_TENSOR ? given->tensor : NULL;
    if (IS_FOR_SPEED && x->contiguous && x->numel > 0 && x->numel <= BLOCK &&
        (!from || (from->contiguous && from->numel == x->numel))) {
        plane source = from ? (plane){from->data, from->dtype, 0, moth_dtype_size(from->dtype)}
                            : (plane){(char *)&given->integer, number_dtype(given)};
        convert_rows(&(plane){x->data, x->dtype, 0, moth_dtype_size(x->dtype)}, &source, 1, x->numel);
        return MOTH_OK;
    }
    int order[MOTH_MAX_DIMS];
    memory_order(x, order);
    strided target = strided_broadcast(&call->args[0], x->ndim, x->shape, order);
    strided source = strided_broadcast(&call->args[1], x->ndim, x->shape, order);
    strided_copy(call, &target, &source, x->numel);
    return MOTH_OK;
}

/* For cat and stack. The result is a matrix, of which each part fills some columns. */
static moth_status join(moth_call *call) {
    const moth_tensor *out = call->results[0].tensor;
    if (out->numel == 0)
        return MOTH_OK;
    int64_t rows = 1, size = moth_dtype_size(out->dtype);
    for (int d = moth_dim_offset(call->args[1].integer, out->ndim); d-- > 0;)
        rows *= out->shape[d];
    int64_t strides[] = {out->numel / rows, 1};
    plane place = {out->data, out->dtype, strides[0] * size, size};
    for (int i = 0; i < call->args[0].count; i++) {
        const moth_tensor *part = call->args[0].tensors[i];
        int64_t columns = part->numel / rows, own = moth_dtype_size(part->dtype);
        if (columns == 0)
            continue;
        if (part->contiguous && part->numel <= GRAIN) {
            convert_rows(&place, &(plane){part->data, part->dtype, columns * own, own}, rows, columns);
        } else {
            strided target = strided_make(place.data, out->dtype, 2, (int64_t[]){rows, columns}, strides);
            strided source = strided_of(part);
            strided_copy(call, &target, &source, part->numel);
        }
        place.data += columns * size;
    }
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
    KERNEL("copy_", copy, NULL), KERNEL("fill_", copy, NULL), KERNEL("cat", join, NULL),
    KERNEL("stack", join, NULL), KERNEL("item", item, NULL),  {0},
};

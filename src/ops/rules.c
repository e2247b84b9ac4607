#include "rules.h"

moth_status nothing_to_compute(moth_call *call) {
    (void)call;
    return MOTH_OK;
}

moth_status resolve_dim(const moth_call *call, int64_t dim, int ndim, int *offset) {
    int count = ndim > 0 ? ndim : 1;
    *offset = 0;
    if (dim == 0)
        return moth_fail(call, "dimensions start at 1, got 0");
    if (dim > count || dim < -count)
        return moth_fail(call, "dimension %" PRId64 " is out of range for %d dimension%s", dim, ndim,
                         ndim == 1 ? "" : "s");
    *offset = moth_dim_offset(dim, ndim);
    return MOTH_OK;
}

moth_status resolve_dims(const moth_call *call, const moth_value *dims, int ndim, unsigned *chosen) {
    int count = dims->kind == MOTH_KIND_INTS ? dims->count : 0;
    *chosen = count ? 0 : ~0U;
    for (int i = 0, offset; i < count; i++) {
        MOTH_TRY(resolve_dim(call, dims->integers[i], ndim, &offset));
        if (*chosen & 1U << offset)
            return moth_fail(call, "dimension %d is given twice", offset + 1);
        *chosen |= 1U << offset;
    }
    return MOTH_OK;
}

moth_status resolve_total_dtype(const moth_call *call, const moth_value *option, moth_dtype *dtype) {
    moth_dtype own = call->args[0].tensor->dtype;
    *dtype = dtype_or(option, moth_dtype_is_float(own) ? own : MOTH_INT64);
    return *dtype == MOTH_BOOL ? moth_fail(call, "cannot accumulate in bool; use any or all") : MOTH_OK;
}

moth_status broadcast_with(const moth_call *call, layout *shape, int ndim, const int64_t *other) {
    int wide = shape->ndim > ndim ? shape->ndim : ndim;
    int64_t sizes[MOTH_MAX_DIMS];
    for (int back = 1; back <= wide; back++) {
        int64_t a = back <= shape->ndim ? shape->shape[shape->ndim - back] : 1;
        int64_t b = back <= ndim ? other[ndim - back] : 1;
        if (a != b && a != 1 && b != 1)
            return moth_fail(call, "cannot broadcast %s with %s (%" PRId64 " ~= %" PRId64 ")",
                             SHAPE_OF(shape), shape_show(ndim, other).text, a, b);
        sizes[wide - back] = a == 1 ? b : a;
    }
    shape->ndim = wide;
    for (int d = 0; d < wide; d++)
        shape->shape[d] = sizes[d];
    return MOTH_OK;
}

bool broadcast_to(const moth_tensor *source, int ndim, const int64_t *shape, layout *where) {
    int added = ndim - source->ndim;
    *where = (layout){.ndim = ndim};
    for (int d = 0; d < ndim && added >= 0; d++) {
        where->shape[d] = shape[d];
        if (d >= added && source->shape[d - added] == shape[d])
            where->strides[d] = source->strides[d - added];
        else if (d >= added && source->shape[d - added] != 1)
            return false;
    }
    return added >= 0;
}

moth_status check_fits(const moth_call *call, const moth_value *value, moth_dtype dtype) {
    bool is_number = value->kind == MOTH_KIND_FLOAT || (value->kind == MOTH_KIND_INT && dtype != MOTH_INT64);
    if (is_number && !dtype_holds(dtype, value_as_number(value)))
        return moth_fail(call, "%.17g does not fit in %s", value_as_number(value), moth_dtype_name(dtype));
    return MOTH_OK;
}

moth_status check_written(const moth_call *call, const moth_value *value, moth_dtype dtype) {
    MOTH_TRY(check_fits(call, value, dtype));
    if (value->kind == MOTH_KIND_FLOAT && value->count == FROM_LUA_NUMBER && dtype_category(dtype) == 1 &&
        value->real != (double)(int64_t)value->real)
        return moth_fail(call, "%.17g does not fit in %s; round it, or convert the tensor with :to()",
                         value->real, moth_dtype_name(dtype));
    return MOTH_OK;
}

moth_status check_same_dtype(const moth_call *call, const moth_tensor *a, const moth_tensor *b) {
    if (a->dtype != b->dtype)
        return moth_fail(call, "got %s and %s, which must be the same; convert one with :to()",
                         moth_dtype_name(a->dtype), moth_dtype_name(b->dtype));
    return MOTH_OK;
}

moth_status check_float(const moth_call *call, moth_dtype dtype) {
    if (!moth_dtype_is_float(dtype))
        return moth_fail(call, "needs a float dtype, got %s", moth_dtype_name(dtype));
    return MOTH_OK;
}

moth_status output_alias(moth_call *call) {
    layout where = tensor_layout(call->args[0].tensor);
    return call_output_view(call, call->args[0].tensor, &where);
}

moth_status write_into(moth_call *call, moth_tensor *target, moth_value source) {
    moth_value args[] = {value_of_tensor(target), source};
    moth_tensor *written;
    int64_t version = tensor_of(target)->storage->version;
    MOTH_TRY(call_inner(call, source.kind == MOTH_KIND_TENSOR ? op_copy : op_fill, args, &written));
    tensor_of(target)->storage->version = version; /* a step of another op is no write of its own */
    return MOTH_OK;
}

moth_status copy_to_host(moth_call *call, moth_tensor *x, moth_dtype dtype, moth_tensor **copy) {
    MOTH_TRY(call_temporary_like(call, device_default(), dtype, x, copy));
    return write_into(call, *copy, value_of_tensor(x));
}

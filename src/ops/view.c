/* Ops that give another layout over the same storage. Their rules do all the work, on every backend. */
#include "rules.h"

static void append_dim(layout *where, int64_t size, int64_t stride) {
    where->shape[where->ndim] = size;
    where->strides[where->ndim++] = stride;
}

static layout without_dims(const moth_tensor *x, unsigned dropped) {
    layout where = {0};
    for (int d = 0; d < x->ndim; d++) {
        if (!(dropped & 1U << d))
            append_dim(&where, x->shape[d], x->strides[d]);
    }
    return where;
}

static moth_status check_rank(const moth_call *call, int ndim) {
    if (ndim > MOTH_MAX_DIMS)
        return moth_fail(call, "a tensor has at most %d dimensions, got %d", MOTH_MAX_DIMS, ndim);
    return MOTH_OK;
}

/* Works out a size of -1, and checks that the shape has as many elements as x. */
static moth_status complete_shape(const moth_call *call, layout *where) {
    const moth_tensor *x = call->args[0].tensor;
    const moth_value *given = &call->args[1];
    MOTH_TRY(check_rank(call, given->count));
    int64_t shape[MOTH_MAX_DIMS] = {0}, known;
    int unknown = -1;
    for (int d = 0; d < given->count; d++) {
        if (given->integers[d] == -1 && unknown >= 0)
            return moth_fail(call, "only one size may be -1");
        unknown = given->integers[d] == -1 ? d : unknown;
        shape[d] = unknown == d ? 1 : given->integers[d];
    }
    const char *error = shape_check(given->count, shape, &known);
    if (error)
        return moth_fail(call, "bad shape %s: %s", shape_show(given->count, given->integers).text, error);
    if (unknown < 0 ? known != x->numel : known == 0 || x->numel % known != 0)
        return moth_fail(call, "cannot arrange %s, of %" PRId64 " elements, as %s", SHAPE_OF(x), x->numel,
                         shape_show(given->count, given->integers).text);
    if (unknown >= 0)
        shape[unknown] = x->numel / known;
    *where = layout_contiguous(given->count, shape);
    return MOTH_OK;
}

/* Finds strides for the shape of `where`. From the last dimension, x falls into runs of evenly spaced
 * elements, and the new dimensions must cover each run exactly. */
static bool restride(const moth_tensor *x, layout *where) {
    if (x->contiguous)
        return true;
    int64_t run = 1, stride = 1; /* what is left to cover of the current run, and its spacing */
    int next = x->ndim - 1;
    for (int d = where->ndim - 1; d >= 0; d--) {
        for (; next >= 0 && (run == 1 || x->shape[next] == 1 || x->strides[next] == stride * run); next--) {
            stride = run == 1 ? x->strides[next] : stride;
            run *= x->shape[next];
        }
        if (run % where->shape[d] != 0)
            return false;
        where->strides[d] = stride;
        stride *= where->shape[d];
        run /= where->shape[d];
    }
    return true;
}

static moth_status view(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    layout where = {0};
    MOTH_TRY(complete_shape(call, &where));
    if (!restride(x, &where))
        return moth_fail(call, "the strides of this %s tensor allow no view as %s; use reshape", SHAPE_OF(x),
                         SHAPE_OF(&where));
    return call_output_view(call, x, &where);
}

static moth_status reshape(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    layout where = {0};
    MOTH_TRY(complete_shape(call, &where));
    if (restride(x, &where))
        return call_output_view(call, x, &where);
    return output_in_shape(call, &where);
}

static moth_status copy_reshaped(moth_call *call) {
    moth_tensor *x = call->args[0].tensor, *out = call->results[0].tensor;
    if (tensor_of(out)->storage == tensor_of(x)->storage)
        return MOTH_OK;
    layout where = layout_contiguous(x->ndim, x->shape);
    MOTH_TRY(call_temporary_view(call, out, &where, &out));
    return write_into(call, out, call->args[0]);
}

static moth_status squeeze(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    unsigned dropped = 0;
    if (call->args[1].kind == MOTH_KIND_NONE || call->args[1].count > 0)
        MOTH_TRY(resolve_dims(call, &call->args[1], x->ndim, &dropped));
    for (int d = 0; d < x->ndim; d++)
        dropped &= x->shape[d] == 1 ? ~0U : ~(1U << d);
    layout where = without_dims(x, dropped);
    return call_output_view(call, x, &where);
}

static moth_status unsqueeze(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    int added;
    MOTH_TRY(check_rank(call, x->ndim + 1));
    MOTH_TRY(resolve_dim(call, call->args[1].integer, x->ndim + 1, &added));
    layout where = {0};
    for (int d = 0; d <= x->ndim; d++) {
        if (d == added)
            append_dim(&where, 1, d < x->ndim ? x->shape[d] * x->strides[d] : 1);
        if (d < x->ndim)
            append_dim(&where, x->shape[d], x->strides[d]);
    }
    return call_output_view(call, x, &where);
}

static moth_status transpose(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    int a, b;
    MOTH_TRY(resolve_dim(call, call->args[1].integer, x->ndim, &a));
    MOTH_TRY(resolve_dim(call, call->args[2].integer, x->ndim, &b));
    layout where = {0};
    for (int d = 0; d < x->ndim; d++) {
        int from = d == a ? b : d == b ? a : d;
        append_dim(&where, x->shape[from], x->strides[from]);
    }
    return call_output_view(call, x, &where);
}

static moth_status permute(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    const moth_value *dims = &call->args[1];
    if (dims->count != x->ndim)
        return moth_fail(call, "got an order of %d dimensions for a tensor of %d", dims->count, x->ndim);
    unsigned seen;
    MOTH_TRY(resolve_dims(call, dims, x->ndim, &seen));
    layout where = {0};
    for (int d = 0; d < x->ndim; d++) {
        int from = moth_dim_offset(dims->integers[d], x->ndim);
        append_dim(&where, x->shape[from], x->strides[from]);
    }
    return call_output_view(call, x, &where);
}

static moth_status expand(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    const moth_value *given = &call->args[1];
    MOTH_TRY(check_rank(call, given->count));
    int64_t shape[MOTH_MAX_DIMS];
    for (int d = 0, added = given->count - x->ndim; d < given->count; d++)
        shape[d] = given->integers[d] == -1 && d >= added ? x->shape[d - added] : given->integers[d];
    layout where;
    if (!broadcast_to(x, given->count, shape, &where))
        return moth_fail(call, "cannot expand %s to %s; only a size of 1 can grow", SHAPE_OF(x),
                         shape_show(given->count, given->integers).text);
    return call_output_view(call, x, &where);
}

static moth_status resolve_real_dim(const moth_call *call, int arg, int *offset) {
    MOTH_TRY(resolve_dim(call, call->args[arg].integer, call->args[0].tensor->ndim, offset));
    return call->args[0].tensor->ndim ? MOTH_OK
                                      : moth_fail(call, "a 0-d tensor has no dimension; use :item()");
}

static moth_status select_one(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    int dim;
    MOTH_TRY(resolve_real_dim(call, 1, &dim));
    int64_t index = call->args[2].integer, size = x->shape[dim];
    if (index == 0)
        return moth_fail(call, "indices start at 1, got 0");
    if (index > size || index < -size)
        return moth_fail(call, "index %" PRId64 " is out of range for dimension %d of %s", index, dim + 1,
                         SHAPE_OF(x));
    layout where = without_dims(x, 1U << dim);
    where.offset = (index > 0 ? index - 1 : index + size) * x->strides[dim];
    return call_output_view(call, x, &where);
}

static moth_status slice(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    int dim;
    MOTH_TRY(resolve_real_dim(call, 1, &dim));
    int64_t size = x->shape[dim], first = call->args[2].integer, last = call->args[3].integer;
    int64_t step = call->args[4].integer;
    if (step < 1)
        return moth_fail(call, "the step must be at least 1, got %" PRId64, step);
    first = first < 0 ? first + size + 1 : first;
    first = first < 1 ? 1 : first;
    last = last < 0 ? last + size + 1 : last > size ? size : last;
    layout where = tensor_layout(x);
    where.shape[dim] = first <= last ? (last - first) / step + 1 : 0;
    where.offset = first <= last ? (first - 1) * x->strides[dim] : 0;
    where.strides[dim] *= where.shape[dim] > 1 ? step : 1;
    return call_output_view(call, x, &where);
}

static moth_status diagonal(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    int a, b;
    MOTH_TRY(resolve_real_dim(call, 2, &a));
    MOTH_TRY(resolve_real_dim(call, 3, &b));
    if (a == b)
        return moth_fail(call, "dimension %d is given twice", a + 1);
    int64_t offset = call->args[1].integer;
    int64_t rows = x->shape[a] + (offset < 0 ? offset : 0), columns = x->shape[b] - (offset > 0 ? offset : 0);
    int64_t size = rows < columns ? rows : columns;
    layout where = without_dims(x, 1U << a | 1U << b);
    append_dim(&where, size > 0 ? size : 0, x->strides[a] + x->strides[b]);
    if (size > 0)
        where.offset = offset > 0 ? offset * x->strides[b] : -offset * x->strides[a];
    return call_output_view(call, x, &where);
}

static moth_status unfold(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    int dim;
    MOTH_TRY(resolve_dim(call, call->args[1].integer, x->ndim, &dim));
    MOTH_TRY(check_rank(call, x->ndim + 1));
    int64_t size = call->args[2].integer, step = call->args[3].integer, length = x->ndim ? x->shape[dim] : 1;
    if (step < 1)
        return moth_fail(call, "the step must be at least 1, got %" PRId64, step);
    if (size < 0 || size > length)
        return moth_fail(call, "a window of %" PRId64 " does not fit a dimension of size %" PRId64, size,
                         length);
    layout where = tensor_layout(x);
    if (x->ndim) {
        where.shape[dim] = (length - size) / step + 1;
        where.strides[dim] *= where.shape[dim] > 1 ? step : 1;
    }
    append_dim(&where, size, x->ndim ? x->strides[dim] : 1);
    return call_output_view(call, x, &where);
}

static moth_status as_strided(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    const moth_value *shape = &call->args[1], *strides = &call->args[2];
    int64_t numel, last = call->args[3].integer, span;
    MOTH_TRY(call_check_shape(call, shape->count, shape->integers, &numel));
    if (strides->count != shape->count)
        return moth_fail(call, "needs a stride for each of %d sizes, got %d", shape->count, strides->count);
    if (!x->contiguous)
        return moth_fail(call, "needs a contiguous tensor; call :contiguous() first");
    layout where = {.offset = numel ? last : 0};
    bool fits = last >= 0;
    for (int d = 0; d < shape->count; d++) {
        int64_t size = shape->integers[d], stride = strides->integers[d];
        fits = fits && stride >= 0 && !__builtin_mul_overflow(numel ? size - 1 : 0, stride, &span) &&
               !__builtin_add_overflow(last, span, &last);
        append_dim(&where, size, numel && size > 1 ? stride : 1);
    }
    if (!fits || (numel && last >= x->numel))
        return moth_fail(
            call, "the offset and the strides must be from 0, and stay within the %" PRId64 " elements",
            x->numel);
    return call_output_view(call, x, &where);
}

static moth_status detach(moth_call *call) {
    MOTH_TRY(output_alias(call));
    tensor_detach(tensor_of(call->results[0].tensor));
    return MOTH_OK;
}

#define VIEW(schema, rule) PORTABLE_OP(schema " -> Tensor(a)", TAG_VIEW | SAME_BITS, rule, nothing_to_compute)

const op_row view_ops[] = {
    VIEW("view(Tensor(a) x, int[] shape)", view),
    PORTABLE_OP("reshape(Tensor(a) x, int[] shape) -> Tensor(a)", TAG_VIEW | SAME_BITS, reshape,
                copy_reshaped),
    VIEW("squeeze(Tensor(a) x, dim[]? dim=None)", squeeze),
    VIEW("unsqueeze(Tensor(a) x, dim dim)", unsqueeze),
    VIEW("transpose(Tensor(a) x, dim dim0, dim dim1)", transpose),
    VIEW("permute(Tensor(a) x, dim[] dims)", permute),
    VIEW("expand(Tensor(a) x, int[] shape)", expand),
    VIEW("select(Tensor(a) x, dim dim, int index)", select_one),
    VIEW("slice(Tensor(a) x, dim dim, int first=1, int last=-1, int step=1)", slice),
    VIEW("diagonal(Tensor(a) x, int offset=0, dim dim1=1, dim dim2=2)", diagonal),
    VIEW("unfold(Tensor(a) x, dim dimension, int size, int step)", unfold),
    VIEW("as_strided(Tensor(a) x, int[] size, int[] stride, int offset=0)", as_strided),
    VIEW("detach(Tensor(a) x)", detach),
    {0},
};

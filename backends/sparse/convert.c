/* Making sparse tensors, reading their parts, and copying and rearranging them. */
#include "coo.h"

#include <inttypes.h>

static coo blank(steps *work, int ndim, const int64_t *shape) {
    coo parts = {0};
    if (ndim == 0)
        STEPS_FAIL(work, "a sparse tensor needs at least one dimension");
    CALL(work, "empty", INTS(shape, ndim), DTYPE(MOTH_BOOL),
         (moth_value){MOTH_KIND_STRING, .string = "meta"});
    for (; !work->status && parts.ndim < ndim; parts.ndim++)
        parts.shape[parts.ndim] = shape[parts.ndim];
    return parts;
}

static moth_status check_parts(const moth_call *call, const moth_tensor *indices, const moth_tensor *values,
                               int ndim) {
    if (indices->dtype != MOTH_INT64 && indices->dtype != MOTH_INT32)
        return moth_fail(call,
                         "indices must be int64 or int32, got %s; pass { dtype = \"int64\" } or use :to()",
                         moth_dtype_name(indices->dtype));
    if (indices->ndim != 2 || values->ndim != 1)
        return moth_fail(call, "needs 2-d indices and 1-d values, got %d-d and %d-d", indices->ndim,
                         values->ndim);
    if (indices->shape[0] != ndim || indices->shape[1] != values->numel)
        return moth_fail(call,
                         "the indices must be %dx%" PRId64 ", a row for each dimension and a column for each "
                         "value, got %" PRId64 "x%" PRId64,
                         ndim, values->numel, indices->shape[0], indices->shape[1]);
    return MOTH_OK;
}

static int64_t extreme(steps *work, const char *op, moth_tensor *x) {
    return CALL(work, "item", TENSOR(RUN(work, op, TENSOR(x))))->integer;
}

/* Checks the indices of one dimension, and counts the negative ones from its end. */
static void resolve_row(steps *work, coo parts, int d) {
    moth_tensor *row = RUN(work, "select", TENSOR(parts.indices), INT(1), INT(d + 1));
    int64_t size = parts.shape[d], low = extreme(work, "amin", row), high = extreme(work, "amax", row);
    if (low < -size || high > size)
        STEPS_FAIL(work, "index %" PRId64 " is out of range for dimension %d, of size %" PRId64,
                   high > size ? high : low, d + 1, size);
    if (low > 0)
        return;
    if (extreme(work, "amin", RUN(work, "abs", TENSOR(row))) == 0)
        STEPS_FAIL(work, "indices start at 1, got 0");
    CALL(work, "add_", TENSOR(row), TENSOR(RUN(work, "lt", TENSOR(row), INT(0))), INT(size + 1));
}

static moth_status sparse_coo(moth_call *call) {
    const moth_value *args = call->args;
    steps work = {call, check_parts(call, args[0].tensor, args[1].tensor, args[2].count)};
    coo parts = blank(&work, args[2].count, args[2].integers);
    parts.indices = RUN(&work, "to", args[0], DTYPE(MOTH_INT64), BOOL(true));
    parts.values = RUN(&work, "clone", args[1]);
    for (int d = 0; d < parts.ndim && parts.values->numel; d++)
        resolve_row(&work, parts, d);
    return coo_return(&work, parts);
}

static moth_status to_sparse(moth_call *call) {
    moth_tensor *x = call->args[0].tensor;
    steps work = {call};
    coo parts = blank(&work, x->ndim, x->shape);
    moth_tensor *positions = RUN(&work, "nonzero", TENSOR(x));
    parts.indices = RUN(&work, "clone", TENSOR(RUN(&work, "transpose", TENSOR(positions), INT(1), INT(2))));
    parts.values = coo_gather(&work, parts, x);
    parts.coalesced = true;
    return coo_return(&work, parts);
}

const moth_kernel_options sparse_makers[] = {
    HANDLER("sparse_coo", sparse_coo), HANDLER("to_sparse", to_sparse), {0}};

static moth_status to_dense(moth_call *call) {
    steps work = {call};
    return steps_return(&work, coo_to_dense(&work, coo_of(call->args[0].tensor)));
}

static moth_status alias(moth_call *call) {
    return coo_return(&(steps){call}, coo_of(call->args[0].tensor));
}

static moth_status coalesce(moth_call *call) {
    steps work = {call};
    return coo_return(&work, coo_coalesce(&work, coo_of(call->args[0].tensor)));
}

static moth_status is_coalesced(moth_call *call) {
    call->results[0] = BOOL(coo_of(call->args[0].tensor).coalesced);
    return MOTH_OK;
}

static moth_status indices(moth_call *call) {
    steps work = {call};
    return steps_return(&work, RUN(&work, "clone", TENSOR(coo_of(call->args[0].tensor).indices)));
}

static moth_status values(moth_call *call) {
    steps work = {call};
    moth_tensor *own = coo_of(call->args[0].tensor).values;
    return steps_return(&work, RUN(&work, "view", TENSOR(own), INT(own->numel)));
}

/* For an op that does to the values what it is to do to the tensor. */
static moth_status of_values(moth_call *call) {
    steps work = {call};
    coo parts = coo_of(call->args[0].tensor);
    parts.values = steps_repeat(&work, &TENSOR(parts.values));
    return coo_return(&work, parts);
}

/* Both forms end with the dtype and `copy`. */
static moth_status to(moth_call *call) {
    const moth_value *dtype = &call->args[call->count - 2], *copy = dtype + 1;
    moth_value device = DEVICE(moth_call_device(call));
    steps work = {call};
    coo parts = coo_of(call->args[0].tensor);
    if (dtype->kind == MOTH_KIND_DTYPE)
        parts = coo_convert(&work, parts, dtype->dtype);
    parts.indices = RUN(&work, "to.device", TENSOR(parts.indices), device);
    parts.values = RUN(&work, "to.device", TENSOR(parts.values), device, (moth_value){0}, *copy);
    return coo_return(&work, parts);
}

/* Dimension d of the result is dimension from[d] of the argument, both counted from 0. */
static moth_status reorder(steps *work, const int *from) {
    const moth_tensor *x = work->call->args[0].tensor;
    coo parts = coo_of(x);
    moth_tensor *rows[MOTH_MAX_DIMS];
    for (int d = 0; d < x->ndim; d++) {
        rows[d] = RUN(work, "slice", TENSOR(parts.indices), INT(1), INT(from[d] + 1), INT(from[d] + 1));
        parts.shape[d] = x->shape[from[d]];
        parts.coalesced &= from[d] == d;
    }
    parts.indices = RUN(work, "cat", TENSORS(rows, x->ndim));
    return coo_return(work, parts);
}

static moth_status transpose(moth_call *call) {
    steps work = {call};
    int ndim = steps_infer(&work)->ndim, from[MOTH_MAX_DIMS] = {0};
    int a = moth_dim_offset(call->args[1].integer, ndim), b = moth_dim_offset(call->args[2].integer, ndim);
    for (int d = 0; d < ndim; d++)
        from[d] = d == a ? b : d == b ? a : d;
    return reorder(&work, from);
}

static moth_status permute(moth_call *call) {
    steps work = {call};
    int ndim = steps_infer(&work)->ndim, from[MOTH_MAX_DIMS] = {0};
    for (int d = 0; d < ndim; d++)
        from[d] = moth_dim_offset(call->args[1].integers[d], ndim);
    return reorder(&work, from);
}

const moth_kernel_options sparse_conversions[] = {
    HANDLER("to_dense", to_dense),
    HANDLER("to_sparse", alias),
    HANDLER("coalesce", coalesce),
    HANDLER("is_coalesced", is_coalesced),
    HANDLER("indices", indices),
    HANDLER("values", values),
    HANDLER("clone", of_values),
    HANDLER("detach", of_values),
    HANDLER("to", to),
    HANDLER("to.device", to),
    HANDLER("transpose", transpose),
    HANDLER("permute", permute),
    {0},
};

/* Ops that read or write elements at the positions in index tensors. The kernels check the positions. */
#include "overflow.h"
#include "rules.h"

#include <string.h>

static moth_status check_index_dtype(const moth_call *call, const moth_tensor *index) {
    if (index->dtype != MOTH_INT64 && index->dtype != MOTH_INT32)
        return moth_fail(call,
                         "indices must be int64 or int32, got %s; pass { dtype = \"int64\" } or use :to()",
                         moth_dtype_name(index->dtype));
    return MOTH_OK;
}

/* Turns a mask, which stands for the dimensions from `dim` on, into an index tensor for each of them. */
static moth_status expand_mask(moth_call *call, moth_tensor *mask, int dim, moth_tensor **indices) {
    const moth_tensor *x = call->args[0].tensor;
    if (mask->ndim == 0 || !tensor_has_shape(mask, mask->ndim, x->shape + dim))
        return moth_fail(call, "a mask of %s does not match %s from dimension %d", SHAPE_OF(mask),
                         SHAPE_OF(x), dim + 1);
    moth_value argument = value_of_tensor(mask);
    moth_tensor *positions;
    MOTH_TRY(call_inner(call, op_nonzero, &argument, &positions));
    for (int d = 0; d < mask->ndim; d++) {
        layout column = {1, d, {positions->shape[0]}, {positions->strides[0]}};
        MOTH_TRY(call_temporary_view(call, positions, &column, &indices[dim + d]));
    }
    return MOTH_OK;
}

/* Gives the kernel one integer tensor, or none, for each dimension of x, and finds the shape that they share.
 */
static moth_status normalise_indices(moth_call *call, layout *shared) {
    const moth_tensor *x = call->args[0].tensor;
    moth_value given = call->args[1];
    void *memory;
    MOTH_TRY(moth_call_scratch(call, MOTH_MAX_DIMS, sizeof(moth_tensor *), &memory));
    moth_tensor **indices = memory;
    for (int d = 0; d < x->ndim; d++)
        indices[d] = NULL;
    for (int i = 0, dim = 0; i < given.count; i++) {
        moth_tensor *index = given.tensors[i];
        bool is_mask = index && index->dtype == MOTH_BOOL;
        int covered = is_mask ? index->ndim : 1;
        if (dim + covered > x->ndim)
            return moth_fail(call, "too many indices for a tensor of shape %s", SHAPE_OF(x));
        if (is_mask)
            MOTH_TRY(expand_mask(call, index, dim, indices));
        else if ((indices[dim] = index))
            MOTH_TRY(check_index_dtype(call, index));
        if (index)
            MOTH_TRY(broadcast_with(call, shared, indices[dim]->ndim, indices[dim]->shape));
        dim += covered;
    }
    call_replace(call, 1, (moth_value){MOTH_KIND_TENSORS, x->ndim, .tensors = indices});
    return MOTH_OK;
}

/* The indices' shape stands in for the indexed dimensions if those are adjacent, and otherwise comes first.
 */
static moth_status indexed_shape(moth_call *call, layout *out) {
    const moth_tensor *x = call->args[0].tensor;
    layout shared = {0};
    MOTH_TRY(normalise_indices(call, &shared));
    moth_tensor *const *indices = call->args[1].tensors;
    int kept = 0, runs = 0, position = 0;
    for (int d = 0; d < x->ndim; d++) {
        if (indices[d] && (d == 0 || !indices[d - 1]))
            position = ++runs == 1 ? d : 0;
        kept += !indices[d];
    }
    if (kept + shared.ndim > MOTH_MAX_DIMS)
        return moth_fail(call, "a tensor has at most %d dimensions, got %d", MOTH_MAX_DIMS,
                         kept + shared.ndim);
    for (int d = 0; d < x->ndim; d++) {
        for (int k = 0; d == position && k < shared.ndim; k++)
            out->shape[out->ndim++] = shared.shape[k];
        if (!indices[d])
            out->shape[out->ndim++] = x->shape[d];
    }
    return MOTH_OK;
}

static moth_status index_read(moth_call *call) {
    layout out = {0};
    MOTH_TRY(indexed_shape(call, &out));
    return output_in_shape(call, &out);
}

static moth_status check_values(const moth_call *call, const moth_value *values) {
    if (values->kind == MOTH_KIND_TENSOR)
        return check_same_dtype(call, call->args[0].tensor, values->tensor);
    return check_written(call, values, call->args[0].tensor->dtype);
}

static moth_status index_put(moth_call *call) {
    const moth_value *values = &call->args[2];
    layout target = {0}, where;
    int64_t numel;
    MOTH_TRY(indexed_shape(call, &target));
    MOTH_TRY(check_values(call, values));
    const char *error = shape_check(target.ndim, target.shape, &numel);
    if (error)
        return moth_fail(call, "the indices select %s: %s", SHAPE_OF(&target), error);
    if (values->kind == MOTH_KIND_TENSOR && !broadcast_to(values->tensor, target.ndim, target.shape, &where))
        return moth_fail(call, "cannot put %s where the indices select %s", SHAPE_OF(values->tensor),
                         SHAPE_OF(&target));
    MOTH_TRY(output_like(call, call->args[0].tensor));
    return call->args[3].boolean ? check_accumulation(call, op_index, 2) : MOTH_OK;
}

static moth_status selected_shape(const moth_call *call, layout *out) {
    const moth_tensor *x = call->args[0].tensor, *index = call->args[2].tensor;
    int dim;
    MOTH_TRY(resolve_dim(call, call->args[1].integer, x->ndim, &dim));
    MOTH_TRY(check_index_dtype(call, index));
    if (index->ndim > 1 || (x->ndim == 0 && index->numel != 1))
        return moth_fail(call, "cannot index one dimension of %s with %s", SHAPE_OF(x), SHAPE_OF(index));
    *out = tensor_layout(x);
    out->shape[dim] = index->numel;
    return MOTH_OK;
}

static moth_status index_select(moth_call *call) {
    layout out = {0};
    MOTH_TRY(selected_shape(call, &out));
    return output_in_shape(call, &out);
}

static moth_status index_add(moth_call *call) {
    const moth_tensor *source = call->args[3].tensor;
    layout wanted = {0};
    MOTH_TRY(selected_shape(call, &wanted));
    MOTH_TRY(check_values(call, &call->args[3]));
    if (!tensor_has_shape(source, wanted.ndim, wanted.shape))
        return moth_fail(call, "the source must be %s, got %s", SHAPE_OF(&wanted), SHAPE_OF(source));
    return output_like(call, call->args[0].tensor);
}

/* Whether `index` has the rank of `other`, a 0-d tensor counting as 1-d, and is nowhere larger but in `free`.
 */
static bool lies_within(const moth_tensor *index, const moth_tensor *other, int free) {
    if (index->ndim != other->ndim && index->ndim + other->ndim != 1)
        return false;
    for (int d = 0; d == 0 || d < index->ndim; d++) {
        if (d != free && (index->ndim ? index->shape[d] : 1) > (other->ndim ? other->shape[d] : 1))
            return false;
    }
    return true;
}

static moth_status check_elementwise_index(const moth_call *call) {
    const moth_tensor *x = call->args[0].tensor, *index = call->args[2].tensor;
    int dim;
    MOTH_TRY(resolve_dim(call, call->args[1].integer, x->ndim, &dim));
    MOTH_TRY(check_index_dtype(call, index));
    if (!lies_within(index, x, dim))
        return moth_fail(call,
                         "an index of %s does not fit %s: it needs as many dimensions, none larger but %d",
                         SHAPE_OF(index), SHAPE_OF(x), dim + 1);
    return MOTH_OK;
}

static moth_status gather(moth_call *call) {
    const moth_tensor *index = call->args[2].tensor;
    MOTH_TRY(check_elementwise_index(call));
    return moth_call_output(call, 0, call->args[0].tensor->dtype, index->ndim, index->shape);
}

static moth_status scatter(moth_call *call) {
    const moth_tensor *index = call->args[2].tensor;
    const moth_value *source = &call->args[3];
    MOTH_TRY(check_elementwise_index(call));
    MOTH_TRY(check_values(call, source));
    if (source->kind == MOTH_KIND_TENSOR && !lies_within(index, source->tensor, -1))
        return moth_fail(call, "a source of %s does not cover an index of %s", SHAPE_OF(source->tensor),
                         SHAPE_OF(index));
    return output_like(call, call->args[0].tensor);
}

static moth_status scatter_add(moth_call *call) {
    MOTH_TRY(scatter(call));
    return check_accumulation(call, op_gather, 3);
}

static moth_status scatter_reduce(moth_call *call) {
    const char *reduce = call->args[4].string;
    bool is_mean = strcmp(reduce, "mean") == 0;
    if (!is_mean && strcmp(reduce, "sum") != 0 && strcmp(reduce, "prod") != 0 &&
        strcmp(reduce, "amax") != 0 && strcmp(reduce, "amin") != 0)
        return moth_fail(
            call, "reduce must be \"sum\", \"prod\", \"mean\", \"amax\" or \"amin\", got \"%.40s\"", reduce);
    if (is_mean && call->args[0].tensor->dtype == MOTH_BOOL)
        return moth_fail(call, "there is no mean of bool; convert with :to()");
    return scatter(call);
}

static moth_status one_hot(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    MOTH_TRY(check_index_dtype(call, x));
    int64_t shape[MOTH_MAX_DIMS + 1];
    for (int d = 0; d <= x->ndim; d++)
        shape[d] = d < x->ndim ? x->shape[d] : call->args[1].integer;
    return moth_call_output(call, 0, MOTH_INT64, x->ndim + 1, shape);
}

const op_row index_ops[] = {
    OP("index(Tensor x, Tensor?[] indices) -> Tensor", CHECKS_ELEMENTS | SAME_BITS, index_read),
    OP("index_put(Tensor x, Tensor?[] indices, Tensor|Scalar values, bool accumulate=False) -> Tensor",
       WITH_INPLACE | CAST_WIDEST | CHECKS_ELEMENTS | SAME_BITS, index_put),
    OP("index_select(Tensor x, dim dim, Tensor index) -> Tensor", CHECKS_ELEMENTS | GATHERS | SAME_BITS,
       index_select),
    OP("index_add(Tensor x, dim dim, Tensor index, Tensor source) -> Tensor",
       WITH_INPLACE | CAST_WIDEST | CHECKS_ELEMENTS | SAME_BITS, index_add),
    OP("gather(Tensor x, dim dim, Tensor index) -> Tensor", CHECKS_ELEMENTS | SAME_BITS, gather),
    OP("scatter(Tensor x, dim dim, Tensor index, Tensor|Scalar src) -> Tensor",
       WITH_INPLACE | CAST_WIDEST | CHECKS_ELEMENTS | SAME_BITS, scatter),
    OP("scatter_add(Tensor x, dim dim, Tensor index, Tensor|Scalar src) -> Tensor",
       WITH_INPLACE | CAST_WIDEST | CHECKS_ELEMENTS | SAME_BITS, scatter_add),
    OP("scatter_reduce(Tensor x, dim dim, Tensor index, Tensor src, str reduce, *, bool include_self=True) "
       "-> Tensor",
       WITH_INPLACE | CAST_WIDEST | CHECKS_ELEMENTS | SAME_BITS, scatter_reduce),
    OP("nonzero(Tensor x) -> Tensor", TAG_DATA_DEPENDENT | TAG_DISCRETE | SAME_BITS, nothing_to_compute),
    OP("one_hot(Tensor x, int num_classes) -> Tensor", TAG_DISCRETE | CHECKS_ELEMENTS | SAME_BITS, one_hot),
    {0},
};

/* Which calls can be part of a loop nest, and how. */
#include "core/exposure.h"
#include "layers.h"
#include "recorder_state.h"

#include <string.h>

/* An op is expanded if it has this many times the elements that it is computed from. */
enum { EXPANSION = 8 };

bool kind_checks_indices(const recorder *self, const moth_op *op, const moth_value *args) {
    if (!(op->tags & GATHERS) || self->tape.is_repeated)
        return false;
    const moth_tensor *x = args[0].tensor, *index = args[2].tensor;
    int64_t dim = args[1].integer < 0 ? args[1].integer + x->ndim : args[1].integer - 1;
    if (dim < 0 || dim >= x->ndim || index->ndim != 1 || index->dtype != MOTH_INT64 ||
        index->device != device_default() || x->device != index->device ||
        storage_is_exposed(tensor_of(index)->storage) || !recorder_is_done_with(self->context, index))
        return false;
    bool fits = true;
    for (int64_t i = 0; i < index->numel; i++)
        fits &= (uint64_t)((const int64_t *)index->data)[i * index->strides[0]] - 1 < (uint64_t)x->shape[dim];
    return fits;
}

static bool is_wide_float(moth_dtype dtype) {
    return dtype == MOTH_FLOAT32 || dtype == MOTH_FLOAT64;
}

/* The elements that a tensor has in memory. */
static int64_t distinct_elements(const moth_tensor *x) {
    int64_t count = 1;
    for (int d = 0; d < x->ndim; d++)
        count *= x->strides[d] ? x->shape[d] : 1;
    return count;
}

static int64_t footprint_of(const tape *recorded, const tape_access *access) {
    int64_t own = distinct_elements(access->tensor), computed = buffer_of(recorded, access)->footprint;
    return computed && computed < own ? computed : own;
}

/* A reduction is fused only with ops that are. Along a long dimension, its nest must then have long rows to
 * fold, or save much memory. */
static op_kind fold_kind(const tape *recorded, tape_op *own, const nest_backend *backend,
                         const moth_tensor *result) {
    const tape_access *input = &recorded->accesses.items[own->first_access];
    const moth_tensor *x = input->tensor;
    const moth_value *dims = &own->args[1];
    own->reduced = dims->kind == MOTH_KIND_INTS && dims->count ? 0 : (1U << x->ndim) - 1;
    for (int i = 0; dims->kind == MOTH_KIND_INTS && i < dims->count && x->ndim; i++)
        own->reduced |= 1U << moth_dim_offset(dims->integers[i], x->ndim);
    for (int d = 0; d < x->ndim; d++)
        own->dims |= x->shape[d] > 1 ? own->reduced & 1U << d : 0;
    bool counts = x->dtype == MOTH_BOOL && result->dtype == MOTH_INT64;
    if (!(counts || (is_wide_float(x->dtype) && result->dtype == x->dtype)) || x->numel == 0 ||
        !(recorded->is_repeated || buffer_of(recorded, input)->footprint))
        return KIND_ALONE;
    if (own->dims == 0 || own->dims == tail_bit(x))
        return KIND_SHORT_FOLD;
    enum { LONG_ROW = 64 };
    int64_t sizes[MOTH_MAX_DIMS];
    int count = long_sizes(x, sizes);
    int64_t footprint = footprint_of(recorded, input);
    own->folds_pairs = count == 2 && footprint <= LONGEST_TAIL * (sizes[0] > sizes[1] ? sizes[0] : sizes[1]);
    bool has_long_rows = x->contiguous && count && sizes[count - 1] >= LONG_ROW &&
                         (tail_of(x) < 0 || footprint <= x->numel / 2);
    bool pays = recorded->is_repeated || has_long_rows || footprint <= x->numel / EXPANSION;
    return pays && result->numel >= backend->least_totals ? KIND_LONG_FOLD : KIND_ALONE;
}

/* Whether a nest gives the very bits of a reduction's own kernel: it does for a count, and for a sum of a few
 * terms. It may add more terms in another order, and take the other zero as an extreme. */
static bool folds_as_kernel(const tape_op *own) {
    bool is_sum = strcmp(own->op->name, "sum") == 0 || strcmp(own->op->name, "mean") == 0;
    return own->args->tensor->dtype == MOTH_BOOL || (own->kind == KIND_SHORT_FOLD && is_sum);
}

/* The elements from the last of some dimensions on, or all if there are none. */
static int64_t row_from(const moth_tensor *x, unsigned dims) {
    int64_t row = 1;
    for (int d = x->ndim - 1; d >= 0; d--) {
        row *= x->shape[d];
        if (dims >> d & 1)
            break;
    }
    return row;
}

/* A join of short rows, and a gather of long ones, are faster by their own kernels. */
static op_kind kind_of(const tape *recorded, int index, const nest_backend *backend) {
    tape_op *own = recorded->ops.items[index];
    const moth_op *op = own->op;
    const moth_tensor *result = target_of(recorded, index)->tensor;
    int64_t size = op->tags & FOLDS ? own->args->tensor->numel : result->numel;
    if (size < backend->least_elements && !recorded->is_repeated)
        return KIND_ALONE;
    if (op->tags & FOLDS)
        return fold_kind(recorded, own, backend, result);
    if (op->tags & GATHERS && !recorded->is_repeated) {
        own->dims = 1U << moth_dim_offset(own->args[1].integer, result->ndim);
        int64_t taken = row_from(result, own->dims) / own->args[2].tensor->numel;
        return taken <= LONGEST_TAIL || !backend->shortest_row ? KIND_GATHER : KIND_ALONE;
    }
    bool suits = op->tags & JOINS
                     ? is_wide_float(result->dtype) && own->access_count - 1 <= NEST_ARGS && result->ndim
                     : op_may_fuse(op) && !(op->tags & CHECKS_ELEMENTS);
    if (op->tags & JOINS && own->args->kind == MOTH_KIND_TENSOR) /* pad, whose other modes are no joins */
        suits &= strcmp(own->args[2].string, "constant") == 0;
    FOR_EACH_ACCESS(each, recorded, index) {
        suits &= !(op->in_place && tensors_clash(result, each->tensor));
        suits &= !(op->tags & JOINS) || (each->tensor->dtype == result->dtype && each->tensor->numel > 0 &&
                                         each->tensor->device == result->device);
    }
    if (!suits || !(op->tags & JOINS))
        return suits ? KIND_MAP : KIND_ALONE;
    own->dims = joined_dims(own->args, result);
    enum { FEW_ROWS = 16 };
    unsigned long_dims = own->dims & ~tail_bit(result);
    int64_t row = row_from(result, long_dims);
    return row >= backend->shortest_row || result->numel <= FEW_ROWS * row ? KIND_JOIN : KIND_ALONE;
}

void kind_assign(recorder *self, bool checks_elements) {
    tape *recorded = &self->tape;
    int index = recorded->ops.count - 1;
    tape_op *own = recorded->ops.items[index];
    const nest_backend *backend = self->nest_kernel->data;
    own->kind = checks_elements ? KIND_ALONE : kind_of(recorded, index, backend);
    bool in_lockstep = self->context->deterministic;
    if (in_lockstep && own->op->tags & FOLDS && !folds_as_kernel(own))
        own->kind = KIND_ALONE;
    layers_assign(recorded, checks_elements || in_lockstep ? NULL : backend->layers);
    int64_t footprint = 1;
    FOR_EACH_ACCESS(each, recorded, index) {
        bool is_read = each->arg != AS_RESULT && !(each->writes && own->op->tags & COPIES);
        if (own->kind && is_read && footprint_of(recorded, each) > footprint)
            footprint = footprint_of(recorded, each);
    }
    FOR_EACH_ACCESS(each, recorded, index) {
        tape_buffer *buffer = buffer_of(recorded, each);
        bool is_computed = own->kind && own->kind != KIND_LONG_FOLD && buffer->maker >= 0 &&
                           each->view == buffer->first_view;
        if (each->writes)
            buffer->footprint = is_computed ? footprint : 0;
        own->is_expanded |= each->writes && is_computed && footprint <= each->tensor->numel / EXPANSION;
    }
    recorded->has_expanded |= own->is_expanded && footprint > 1;
}

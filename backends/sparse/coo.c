#include "coo.h"
#include "sparse.h"

#include <string.h>

static const char LAYOUT[] = "sparse_coo";

static struct {
    const char *device, *name;
    moth_key *key;
} backends[] = {{"cpu", "sparse_cpu"}, {"cuda", "sparse_cuda"}};

enum { BACKEND_COUNT = sizeof backends / sizeof *backends };

/* What a sparse tensor holds beside its values. */
typedef struct pattern {
    moth_tensor *indices;
    bool coalesced;
} pattern;

static void release_pattern(void *data) {
    moth_tensor_release(((pattern *)data)->indices);
    moth_free(data);
}

/* NULL if the device has no sparse backend. */
static moth_key *key_for(const moth_device *device) {
    const char *name = moth_device_name(device);
    size_t length = strcspn(name, ":");
    for (int i = 0; i < BACKEND_COUNT; i++) {
        if (strncmp(name, backends[i].device, length) == 0 && !backends[i].device[length])
            return backends[i].key;
    }
    return NULL;
}

bool is_sparse(const moth_value *value) {
    return value->kind == MOTH_KIND_TENSOR && moth_tensor_layout(value->tensor) == LAYOUT;
}

coo coo_of(const moth_tensor *x) {
    void *data;
    moth_tensor *values = moth_tensor_unwrap(x, key_for(x->device), &data);
    const pattern *own = data;
    coo parts = {own->indices, values, own->coalesced, x->ndim};
    memcpy(parts.shape, x->shape, (size_t)x->ndim * sizeof *x->shape);
    return parts;
}

static moth_status pack(moth_call *call, coo parts) {
    moth_key *key = key_for(parts.values->device);
    if (!key)
        return moth_fail(call, "there are no sparse tensors on %s", moth_device_name(parts.values->device));
    pattern *own = moth_malloc(sizeof *own);
    if (!own)
        return moth_fail_memory(call, sizeof *own);
    *own = (pattern){moth_tensor_retain(parts.indices), parts.coalesced || parts.values->numel <= 1};
    moth_status status =
        moth_tensor_pack(call->context, key, parts.values, parts.ndim, parts.shape,
                         &(moth_wrap_options){own, release_pattern}, &call->results[0].tensor);
    if (status == MOTH_OK)
        call->results[0].kind = MOTH_KIND_TENSOR;
    else
        release_pattern(own);
    return status;
}

moth_status coo_return(steps *work, coo parts) {
    if (!work->status)
        work->status = pack(work->call, parts);
    return steps_end(work);
}

/* The indices as the op `index` takes them. */
static moth_value split_rows(steps *work, coo parts, moth_tensor **rows) {
    for (int d = 0; d < parts.ndim; d++)
        rows[d] = RUN(work, "select", TENSOR(parts.indices), INT(1), INT(d + 1));
    return TENSORS(rows, parts.ndim);
}

moth_tensor *coo_gather(steps *work, coo parts, moth_tensor *dense) {
    moth_tensor *rows[MOTH_MAX_DIMS];
    moth_value indices = split_rows(work, parts, rows);
    dense = RUN(work, "expand", TENSOR(dense), INTS(parts.shape, parts.ndim));
    return RUN(work, "index", TENSOR(dense), indices);
}

moth_tensor *coo_to_dense(steps *work, coo parts) {
    moth_tensor *rows[MOTH_MAX_DIMS];
    moth_tensor *dense = RUN(work, "zeros", INTS(parts.shape, parts.ndim), DTYPE(parts.values->dtype),
                             DEVICE(parts.values->device));
    parts = coo_coalesce(work, parts);
    moth_value indices = split_rows(work, parts, rows);
    return RUN(work, "index_put_", TENSOR(dense), indices, TENSOR(parts.values));
}

/* A number for each column, in the order of a strided tensor's elements. It fits, as those are at most 2^53.
 */
static moth_tensor *ranks_of(steps *work, coo parts) {
    moth_tensor *rows[MOTH_MAX_DIMS], *ranks = NULL;
    split_rows(work, parts, rows);
    for (int d = 0; d < parts.ndim; d++)
        ranks = d ? RUN(work, "add", TENSOR(rows[d]), TENSOR(ranks), INT(parts.shape[d])) : rows[d];
    return ranks;
}

moth_tensor *coo_merge(steps *work, coo *parts) {
    const moth_value *sorted = CALL(work, "sort", TENSOR(ranks_of(work, *parts)));
    moth_value ranks = TENSOR(sorted[0].tensor), order = TENSOR(sorted[1].tensor);
    moth_tensor *is_new =
        RUN(work, "ones", INT(ranks.tensor->numel), DTYPE(MOTH_BOOL), DEVICE(ranks.tensor->device));
    moth_tensor *later = RUN(work, "slice", ranks, INT(1), INT(2));
    moth_tensor *earlier = RUN(work, "slice", ranks, INT(1), INT(1), INT(-2));
    moth_tensor *differs = RUN(work, "ne", TENSOR(later), TENSOR(earlier));
    CALL(work, "copy_", TENSOR(RUN(work, "slice", TENSOR(is_new), INT(1), INT(2))), TENSOR(differs));
    moth_tensor *firsts = RUN(work, "index", order, TENSORS(&is_new, 1));
    parts->indices = RUN(work, "index_select", TENSOR(parts->indices), INT(2), TENSOR(firsts));
    parts->coalesced = true;
    moth_tensor *slots = RUN(work, "cumsum", TENSOR(is_new), INT(1));
    return RUN(work, "scatter", TENSOR(slots), INT(1), order, TENSOR(slots));
}

moth_tensor *sum_by_slot(steps *work, moth_tensor *values, moth_tensor *slots, int64_t count) {
    moth_value wide = DTYPE(moth_dtype_is_float(values->dtype) ? MOTH_FLOAT64 : values->dtype);
    moth_tensor *sums = RUN(work, "zeros", INT(count), wide, DEVICE(values->device));
    moth_tensor *terms = RUN(work, "to", TENSOR(values), wide);
    CALL(work, "index_add_", TENSOR(sums), INT(1), TENSOR(slots), TENSOR(terms));
    return RUN(work, "to", TENSOR(sums), DTYPE(values->dtype));
}

coo coo_coalesce(steps *work, coo parts) {
    if (!parts.coalesced) {
        moth_tensor *slots = coo_merge(work, &parts);
        parts.values = sum_by_slot(work, parts.values, slots, parts.indices->shape[1]);
    }
    return parts;
}

coo coo_convert(steps *work, coo parts, moth_dtype dtype) {
    if (dtype != parts.values->dtype) {
        parts = coo_coalesce(work, parts);
        parts.values = RUN(work, "to", TENSOR(parts.values), DTYPE(dtype));
    }
    return parts;
}

static moth_status add_handlers(moth_context *context, moth_key *key, const moth_kernel_options *rows) {
    for (; rows->op; rows++)
        MOTH_TRY(moth_handler_add(context, key, rows));
    return MOTH_OK;
}

moth_status sparse_add_backends(moth_context *context) {
    for (int i = 0; i < BACKEND_COUNT; i++) {
        moth_backend *backend;
        moth_key *strided;
        moth_backend_options options = {backends[i].name, .source = MOTH_SOURCE};
        MOTH_TRY(moth_backend_add(context, &options, &backend));
        MOTH_TRY(moth_backend_set_layout(context, backend, LAYOUT));
        MOTH_TRY(moth_key_find(context, backends[i].name, &backends[i].key));
        MOTH_TRY(moth_key_find(context, backends[i].device, &strided));
        MOTH_TRY(add_handlers(context, strided, sparse_makers));
        MOTH_TRY(add_handlers(context, backends[i].key, sparse_conversions));
        MOTH_TRY(add_handlers(context, backends[i].key, sparse_arithmetic));
        MOTH_TRY(moth_kernel_add(context, backend, &sparse_matmul));
    }
    return MOTH_OK;
}

/* Reading and writing by index tensors. Each op describes the elements that it selects. That becomes a table
 * of offsets, one for each run of adjacent elements, and so every index is checked before anything is
 * written. */
#include "convert.h"
#include "loops.h"
#include "strided.h"

#include <inttypes.h>
#include <string.h>

typedef struct index_tensor {
    const moth_tensor *tensor;
    int dim;                        /* of x */
    int64_t strides[MOTH_MAX_DIMS]; /* along the selection's dimensions */
} index_tensor;

typedef struct selection {
    const moth_tensor *x;
    int ndim, index_count;
    int64_t shape[MOTH_MAX_DIMS];
    int64_t strides[MOTH_MAX_DIMS]; /* through x; 0 where the indices lead */
    index_tensor indices[MOTH_MAX_DIMS];
    int64_t runs, width; /* the table: so many runs of so many elements */
    int64_t *offsets;
} selection;

/* Here a 0-d tensor counts as 1-d. */
static int64_t size_at(const moth_tensor *x, int dim) {
    return dim < x->ndim ? x->shape[dim] : 1;
}

static int64_t stride_at(const moth_tensor *x, int dim) {
    return dim < x->ndim ? x->strides[dim] : 0;
}

/* For index_select and index_add, or, if `elementwise`, for gather and scatter. */
static selection select_along(const moth_call *call, const moth_tensor *x, bool elementwise) {
    const moth_tensor *index = call->args[2].tensor;
    int dim = moth_dim_offset(call->args[1].integer, x->ndim);
    selection self = {x, x->ndim ? x->ndim : 1, 1, .indices = {{index, dim}}};
    for (int d = 0; d < self.ndim; d++) {
        self.shape[d] = elementwise ? size_at(index, d) : d == dim ? index->numel : size_at(x, d);
        self.strides[d] = d == dim ? 0 : stride_at(x, d);
        self.indices[0].strides[d] = elementwise ? stride_at(index, d) : d == dim ? stride_at(index, 0) : 0;
    }
    return self;
}

/* For index and index_put. The indices' dimensions go where the indexed ones were if those are adjacent. */
static selection select_by_list(const moth_call *call, const moth_tensor *x) {
    moth_tensor *const *indices = call->args[1].tensors;
    selection self = {x};
    int shared = 0, first = 0, groups = 0;
    for (int d = 0; d < x->ndim; d++) {
        if (indices[d] && (d == 0 || !indices[d - 1]))
            first = ++groups == 1 ? d : 0;
        shared = indices[d] && indices[d]->ndim > shared ? indices[d]->ndim : shared;
    }
    for (int d = 0; d < x->ndim; d++) {
        for (int k = 0; d == first && k < shared; k++)
            self.shape[self.ndim++] = 1;
        if (!indices[d]) {
            self.shape[self.ndim] = x->shape[d];
            self.strides[self.ndim++] = x->strides[d];
            continue;
        }
        index_tensor *added = &self.indices[self.index_count++];
        *added = (index_tensor){indices[d], d};
        for (int k = 0, at = first + shared - indices[d]->ndim; k < indices[d]->ndim; k++, at++) {
            if (indices[d]->shape[k] != 1) {
                self.shape[at] = indices[d]->shape[k];
                added->strides[at] = indices[d]->strides[k];
            }
        }
    }
    return self;
}

static moth_status add_index(const moth_call *call, selection *self, int ndim, const index_tensor *index) {
    strided in = strided_make(index->tensor->data, index->tensor->dtype, ndim, self->shape, index->strides);
    int64_t size = size_at(self->x, index->dim), stride = stride_at(self->x, index->dim);
    block_buffer buffer;
    for (int64_t start = 0, count; (count = smaller(BLOCK, self->runs - start)) > 0; start += count) {
        const int64_t *positions = strided_read(&in, start, count, MOTH_INT64, &buffer);
        for (int64_t i = 0; i < count; i++) {
            int64_t position = positions[i];
            if (position == 0)
                return moth_fail(call, "indices start at 1, got 0");
            if (position > size || position < -size)
                return moth_fail(call, "index %" PRId64 " is out of range for dimension %d, of size %" PRId64,
                                 position, index->dim + 1, size);
            self->offsets[start + i] += (position > 0 ? position - 1 : position + size) * stride;
        }
    }
    return MOTH_OK;
}

static bool continues_run(const selection *self, int dim) {
    bool same_index = true;
    for (int i = 0; i < self->index_count; i++)
        same_index &= self->indices[i].strides[dim] == 0;
    return self->shape[dim] == 1 || (same_index && self->strides[dim] == self->width);
}

static moth_status tabulate(moth_call *call, selection *self) {
    int ndim = self->ndim;
    for (self->width = 1; ndim > 0 && continues_run(self, ndim - 1); ndim--)
        self->width *= self->shape[ndim - 1];
    self->runs = 1;
    for (int d = 0; d < ndim; d++)
        self->runs *= self->shape[d];
    void *memory;
    MOTH_TRY(moth_call_scratch(call, self->runs, sizeof(int64_t), &memory));
    self->offsets = memory;
    if (self->runs == 0)
        return MOTH_OK;
    self->offsets[0] = 0;
    int64_t filled = 1; /* each dimension repeats the table of those after it */
    for (int d = ndim - 1; d >= 0; filled *= self->shape[d--]) {
        for (int64_t i = filled; i < filled * self->shape[d]; i++)
            self->offsets[i] = self->offsets[i - filled] + self->strides[d];
    }
    for (int i = 0; i < self->index_count; i++)
        MOTH_TRY(add_index(call, self, ndim, &self->indices[i]));
    return MOTH_OK;
}

static moth_status take(moth_call *call, selection self) {
    MOTH_TRY(tabulate(call, &self));
    int64_t size = moth_dtype_size(self.x->dtype), bytes = self.width * size;
    char *out = call->results[0].tensor->data;
    for (int64_t i = 0; i < self.runs && bytes; i++)
        memcpy(out + i * bytes, (const char *)self.x->data + self.offsets[i] * size, (size_t)bytes);
    return MOTH_OK;
}

static void add_run(moth_dtype dtype, char *target, const char *source, int64_t width) {
    moth_dtype computing = computing_dtype(dtype);
    strided sum = strided_flat(target, dtype, width), addend = strided_flat((char *)source, dtype, width);
    _Alignas(8) char alpha[16] = {0};
    convert_one(alpha, computing, &(int64_t){1}, MOTH_INT64);
    block_buffer buffers[2];
    for (int64_t start = 0, count; (count = smaller(BLOCK, width - start)) > 0; start += count) {
        void *out = strided_read(&sum, start, count, computing, &buffers[0]);
        const void *in[] = {out, strided_read(&addend, start, count, computing, &buffers[1])};
        loops->of[computing]->pointwise[POINTWISE_add](out, in, alpha, count);
        if (out == &buffers[0])
            strided_scatter(&sum, start, count, computing, out);
    }
}

/* `self` selects from the result. Where indices repeat, the last value wins, or the values add up in order.
 */
static moth_status put(moth_call *call, selection *self, strided values, bool accumulate) {
    const moth_tensor *x = call->args[0].tensor, *out = self->x;
    MOTH_TRY(tabulate(call, self));
    void *source;
    MOTH_TRY(strided_dense(call, &values, self->runs * self->width, x->dtype, &source));
    if (out != x) {
        strided copy = strided_of(out), original = strided_of(x);
        strided_copy(call, &copy, &original, x->numel);
    }
    int64_t size = moth_dtype_size(x->dtype), bytes = self->width * size;
    for (int64_t i = 0; i < self->runs && bytes; i++) {
        char *target = (char *)out->data + self->offsets[i] * size, *run = (char *)source + i * bytes;
        if (accumulate && bytes == sizeof(float) && x->dtype == MOTH_FLOAT32)
            *(float *)target += *(const float *)run;
        else if (accumulate)
            add_run(x->dtype, target, run, self->width);
        else
            memcpy(target, run, (size_t)bytes);
    }
    return MOTH_OK;
}

static moth_status index_read(moth_call *call) {
    return take(call, select_by_list(call, call->args[0].tensor));
}

static moth_status index_select(moth_call *call) {
    return take(call, select_along(call, call->args[0].tensor, false));
}

static moth_status gather(moth_call *call) {
    return take(call, select_along(call, call->args[0].tensor, true));
}

static moth_status index_put(moth_call *call) {
    selection self = select_by_list(call, call->results[0].tensor);
    return put(call, &self, strided_broadcast(&call->args[2], self.ndim, self.shape, NULL),
               call->args[3].boolean);
}

static moth_status index_add(moth_call *call) {
    selection self = select_along(call, call->results[0].tensor, false);
    return put(call, &self, strided_of(call->args[3].tensor), true);
}

/* The source may be larger than the index; walked in the index's shape, it gives its leading corner. */
static moth_status scatter(moth_call *call) {
    selection self = select_along(call, call->results[0].tensor, true);
    return put(call, &self, strided_broadcast(&call->args[3], self.ndim, self.shape, NULL),
               call->data != NULL);
}

static moth_status nonzero(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    strided in = strided_of(x);
    void *memory;
    MOTH_TRY(strided_dense(call, &in, x->numel, MOTH_BOOL, &memory));
    const uint8_t *set = memory;
    int64_t shape[] = {0, x->ndim};
    for (int64_t i = 0; i < x->numel; i++)
        shape[0] += set[i] != 0;
    MOTH_TRY(moth_call_output(call, 0, MOTH_INT64, 2, shape));
    int64_t *row = call->results[0].tensor->data;
    for (int64_t i = 0; i < x->numel; i++) {
        for (int64_t d = x->ndim - 1, rest = i; set[i] && d >= 0; rest /= x->shape[d--])
            row[d] = rest % x->shape[d] + 1;
        row += set[i] ? x->ndim : 0;
    }
    return MOTH_OK;
}

static moth_status one_hot(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor, *out = call->results[0].tensor;
    int64_t classes = call->args[1].integer, *row = out->data;
    strided in = strided_of(x);
    void *memory;
    MOTH_TRY(strided_dense(call, &in, x->numel, MOTH_INT64, &memory));
    memset(row, 0, (size_t)out->numel * sizeof *row);
    for (int64_t i = 0; i < x->numel; i++, row += classes) {
        int64_t label = ((const int64_t *)memory)[i];
        if (label < 1 || label > classes)
            return moth_fail(call, "classes run from 1 to %" PRId64 ", got %" PRId64 "%s", classes, label,
                             label == 0 ? "; labels that count from 0 need + 1" : "");
        row[label - 1] = 1;
    }
    return MOTH_OK;
}

const moth_kernel_options cpu_index_kernels[] = {
    KERNEL("index", index_read, NULL),
    KERNEL("index_select", index_select, NULL),
    KERNEL("gather", gather, NULL),
    KERNEL("index_put", index_put, NULL),
    KERNEL("index_add", index_add, NULL),
    KERNEL("scatter", scatter, NULL),
    KERNEL("scatter_add", scatter, "accumulate"),
    KERNEL("nonzero", nonzero, NULL),
    KERNEL("one_hot", one_hot, NULL),
    {0},
};

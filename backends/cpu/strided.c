#include "strided.h"

#include "common/dims.h"
#include "convert.h"

strided strided_make(void *data, moth_dtype dtype, int ndim, const int64_t *shape, const int64_t *strides) {
    int size = moth_dtype_size(dtype), last = -1;
    strided self = strided_flat(data, dtype, 1);
    for (int d = 0; d < ndim; d++) {
        if (shape[d] == 1)
            continue;
        int64_t step = strides[d] * size;
        if (last >= 0 && self.steps[last] == step * shape[d])
            self.shape[last] *= shape[d];
        else
            self.shape[++last] = shape[d];
        self.steps[last] = step;
    }
    self.ndim = last < 0 ? 1 : last + 1;
    return self;
}

FLATTEN strided strided_broadcast(const moth_value *operand, int ndim, const int64_t *shape,
                                  const int *order) {
    const moth_tensor *x = operand->kind == MOTH_KIND_TENSOR ? operand->tensor : NULL;
    int64_t sizes[MOTH_MAX_DIMS], strides[MOTH_MAX_DIMS];
    for (int i = 0; i < ndim; i++) {
        int d = order ? order[i] : i;
        sizes[i] = shape[d];
        strides[i] = stride_along(x, d, ndim);
    }
    if (x)
        return strided_make(x->data, x->dtype, ndim, sizes, strides);
    return strided_make((void *)&operand->integer, number_dtype(operand), ndim, sizes, strides);
}

int64_t strided_period(const strided *self) {
    int64_t period = self->steps[0] == 0;
    for (int d = 1; d < self->ndim; d++)
        period *= self->shape[d];
    return period;
}

void *strided_direct(const strided *self, int64_t start, int64_t count, moth_dtype dtype) {
    int last = self->ndim - 1;
    if (self->dtype != dtype || self->steps[last] != moth_dtype_size(dtype) || count > self->shape[last])
        return NULL;
    int64_t index[MOTH_MAX_DIMS];
    char *address = strided_locate(self, start, index);
    return index[last] + count <= self->shape[last] ? address : NULL;
}

/* Moves elements between the tensor and a buffer, in rectangles of the last two dimensions. */
static void transfer(const strided *self, int64_t start, int64_t count, moth_dtype dtype, char *buffer,
                     bool writing) {
    int last = self->ndim - 1, size = moth_dtype_size(dtype);
    while (count > 0) {
        int64_t index[MOTH_MAX_DIMS], rows = 1;
        plane own = {strided_locate(self, start, index), self->dtype, 0, self->steps[last]};
        int64_t columns = smaller(self->shape[last] - index[last], count);
        if (last > 0 && columns == self->shape[last]) {
            rows = smaller(count / columns, self->shape[last - 1] - index[last - 1]);
            own.row_step = self->steps[last - 1];
        }
        plane flat = {buffer, dtype, columns * size, size};
        convert_rows(writing ? &own : &flat, writing ? &flat : &own, rows, columns);
        buffer += rows * columns * size;
        start += rows * columns;
        count -= rows * columns;
    }
}

void strided_gather(const strided *self, int64_t start, int64_t count, moth_dtype dtype, void *buffer) {
    transfer(self, start, count, dtype, buffer, false);
}

void strided_scatter(const strided *self, int64_t start, int64_t count, moth_dtype dtype,
                     const void *buffer) {
    transfer(self, start, count, dtype, (char *)buffer, true);
}

typedef struct copy_job {
    const strided *target, *source;
} copy_job;

static void copy_range(const void *data, int64_t start, int64_t end) {
    const copy_job *job = data;
    moth_dtype dtype = job->target->dtype;
    void *direct = strided_direct(job->target, start, end - start, dtype);
    if (direct) {
        strided_gather(job->source, start, end - start, dtype, direct);
        return;
    }
    direct = strided_direct(job->source, start, end - start, job->source->dtype);
    if (direct) {
        strided_scatter(job->target, start, end - start, job->source->dtype, direct);
        return;
    }
    block_buffer buffer;
    for (int64_t count; (count = smaller(BLOCK, end - start)) > 0; start += count)
        strided_scatter(job->target, start, count, dtype,
                        strided_read(job->source, start, count, dtype, &buffer));
}

void strided_copy(const moth_call *call, const strided *target, const strided *source, int64_t count) {
    if (!strided_transpose(call, target, source, count))
        cpu_for_ranges(call, count, GRAIN, copy_range, &(copy_job){target, source});
}

moth_status strided_dense(moth_call *call, const strided *self, int64_t count, moth_dtype dtype,
                          void **data) {
    *data = count ? strided_direct(self, 0, count, dtype) : self->data;
    if (*data)
        return MOTH_OK;
    MOTH_TRY(moth_call_scratch(call, count, moth_dtype_size(dtype), data));
    strided dense = strided_flat(*data, dtype, count);
    strided_copy(call, &dense, self, count);
    return MOTH_OK;
}

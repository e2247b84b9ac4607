#include "dense.h"

#include <stdatomic.h>
#include <string.h>

strided strided_moved(const moth_tensor *x, int from, int to) {
    int64_t shape[MOTH_MAX_DIMS], strides[MOTH_MAX_DIMS];
    for (int d = 0, other = 0; d < x->ndim; d++) {
        other += other == from;
        int own = d == to ? from : other++;
        shape[d] = x->shape[own];
        strides[d] = x->strides[own];
    }
    return strided_make(x->data, x->dtype, x->ndim, shape, strides);
}

static dense describe(const strided *tensor, moth_dtype dtype) {
    dense self = {.dtype = dtype, .size = moth_dtype_size(dtype), .count = 1, .tensor = *tensor};
    for (int d = 0; d < tensor->ndim; d++)
        self.count *= tensor->shape[d];
    return self;
}

moth_status dense_read(moth_call *call, strided tensor, moth_dtype dtype, dense *input) {
    void *data;
    *input = describe(&tensor, dtype);
    MOTH_TRY(strided_dense(call, &tensor, input->count, dtype, &data));
    input->data = data;
    return MOTH_OK;
}

moth_status dense_read_or(moth_call *call, const moth_value *given, int64_t count, bool ones,
                          moth_dtype dtype, dense *input) {
    if (given->kind == MOTH_KIND_TENSOR)
        return dense_read(call, strided_of(given->tensor), dtype, input);
    static const uint8_t constants[] = {0, 1};
    return dense_read(call, strided_make((void *)&constants[ones], MOTH_UINT8, 1, &count, &(int64_t){0}),
                      dtype, input);
}

moth_status dense_start(moth_call *call, strided tensor, moth_dtype dtype, dense *output) {
    *output = describe(&tensor, dtype);
    void *data = output->count ? strided_direct(&tensor, 0, output->count, dtype) : NULL;
    if (!data)
        MOTH_TRY(moth_call_scratch(call, output->count, (int)output->size, &data));
    output->data = data;
    return MOTH_OK;
}

/* The copy walks the tensor through memory, which a transposing one needs to be fast. */
void dense_finish(const moth_call *call, const dense *output) {
    const strided *tensor = &output->tensor;
    if (output->data == tensor->data)
        return;
    strided target = *tensor, source = {output->data, output->dtype, tensor->ndim};
    for (int64_t d = tensor->ndim - 1, step = output->size; d >= 0; step *= tensor->shape[d--]) {
        int place = 0;
        for (int other = 0; other < tensor->ndim; other++)
            place += tensor->steps[other] > tensor->steps[d] ||
                     (tensor->steps[other] == tensor->steps[d] && other < d);
        target.shape[place] = source.shape[place] = tensor->shape[d];
        target.steps[place] = tensor->steps[d];
        source.steps[place] = step;
    }
    strided_copy(call, &target, &source, output->count);
}

void dense_store(const moth_call *call, const moth_tensor *tensor, double *numbers) {
    strided target = strided_of(tensor), source = strided_flat(numbers, MOTH_FLOAT64, tensor->numel);
    strided_copy(call, &target, &source, tensor->numel);
}

typedef struct tasks {
    scratch_work work;
    const void *data;
    int64_t count;
    bool clears;
    char *scratch;
    int64_t bytes;
    _Atomic int64_t next;
} tasks;

static void take_tasks(void *data, int64_t thread) {
    tasks *all = data;
    char *scratch = all->scratch + thread * all->bytes;
    if (all->clears)
        memset(scratch, 0, (size_t)all->bytes);
    for (int64_t index; (index = atomic_fetch_add(&all->next, 1)) < all->count;)
        all->work(all->data, index, scratch);
}

static moth_status run_tasks(moth_call *call, tasks *all, int threads, double bytes) {
    if (bytes > 0x1p53)
        return moth_fail_memory(call, INT64_MAX);
    all->bytes = divide_up((int64_t)bytes, CACHE_LINE) * CACHE_LINE;
    void *scratch;
    threads = (int)smaller(threads, all->count);
    MOTH_TRY(moth_call_scratch(call, all->bytes, threads, &scratch));
    all->scratch = scratch;
    moth_call_parallel(call, threads, take_tasks, all);
    return MOTH_OK;
}

moth_status cpu_for_tasks(moth_call *call, int64_t count, int threads, double bytes, scratch_work work,
                          const void *data) {
    return run_tasks(call, &(tasks){work, data, count, .clears = true}, threads, bytes);
}

moth_status cpu_for_uncleared_tasks(moth_call *call, int64_t count, int threads, double bytes,
                                    scratch_work work, const void *data) {
    return run_tasks(call, &(tasks){work, data, count}, threads, bytes);
}

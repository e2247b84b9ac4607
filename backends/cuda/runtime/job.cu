#include "job.cuh"

#include "cuda/ops/copy.cuh"

moth_status job::fail(cudaError_t error, const char *failure) const {
    moth_fail(call, "%s failed: %s", moth_device_name(place), failure);
    return error == cudaErrorMemoryAllocation ? make_room() : MOTH_ERROR;
}

moth_status job::scratch(moth_dtype dtype, int ndim, const int64_t *shape, moth_tensor *made) const {
    *made = tensor_over(nullptr, dtype, ndim, shape);
    made->device = place;
    return moth_call_device_scratch(call, place, made->numel, size_of(dtype), &made->data);
}

namespace {

bool is_stray(const moth_tensor *x, const moth_device *place) {
    return x && x->device != place;
}

bool has_strays(const job &on) {
    for (const moth_value *each = on.args; each < on.args + on.call->count; each++) {
        if (each->kind == MOTH_KIND_TENSOR && is_stray(each->tensor, on.place))
            return true;
        for (int i = 0; each->kind == MOTH_KIND_TENSORS && i < each->count; i++) {
            if (is_stray(each->tensors[i], on.place))
                return true;
        }
    }
    return false;
}

template <class T> moth_status host_copy(const job &on, const T *items, int count, T **copy) {
    MOTH_TRY(
        moth_call_scratch(on.call, count, sizeof(T), (void **)copy)); /* NOLINT(bugprone-sizeof-expression) */
    for (int i = 0; i < count; i++)
        (*copy)[i] = items[i];
    return MOTH_OK;
}

moth_status fetch(const job &on, moth_tensor **x) {
    if (!is_stray(*x, on.place))
        return MOTH_OK;
    moth_value original = value_of(*x);
    MOTH_TRY(host_copy(on, original.tensor, 1, x));
    MOTH_TRY(on.scratch(original.tensor->dtype, 0, nullptr, *x));
    return assign(on, *x, original);
}

moth_status fetch_strays(job &on) {
    moth_value *args;
    MOTH_TRY(host_copy(on, on.args, on.call->count, &args));
    for (moth_value *each = args; each < args + on.call->count; each++) {
        if (each->kind == MOTH_KIND_TENSOR)
            MOTH_TRY(fetch(on, &each->tensor));
        if (each->kind != MOTH_KIND_TENSORS)
            continue;
        moth_tensor **items;
        MOTH_TRY(host_copy(on, each->tensors, each->count, &items));
        for (int i = 0; i < each->count; i++)
            MOTH_TRY(fetch(on, &items[i]));
        each->tensors = items;
    }
    on.args = args;
    return MOTH_OK;
}

} // namespace

moth_status run_job(moth_call *call, job_kernel kernel) {
    job on(call, moth_call_device(call));
    if (has_strays(on))
        MOTH_TRY(fetch_strays(on));
    return kernel(on);
}

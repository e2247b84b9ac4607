/* copy_, fill_ and item: moving elements to a GPU, from one, and between two. What crosses is always
 * contiguous, and the GPU does the converting. Each crossing waits, so the host may then change its memory.
 */
#include "cuda/ops/copy.cuh"

namespace {

bool is_on_host(const moth_tensor *x) {
    return moth_device_index(x->device) < 0;
}

size_t bytes_of(const moth_tensor *x) {
    return (size_t)x->numel * (size_t)size_of(x->dtype);
}

/* Calls `visit` on each element of a host tensor from dimension `dim` on, in the order of their indices. */
template <class Bits, class Visit> void walk(const moth_tensor *x, Bits *first, int dim, Visit &visit) {
    for (int64_t i = 0; i < x->shape[dim]; i++) {
        if (dim == x->ndim - 1)
            visit(first[i * x->strides[dim]]);
        else
            walk(x, first + i * x->strides[dim], dim + 1, visit);
    }
}

/* Moves the elements of a host tensor that is not contiguous to `flat`, or back. */
void shuttle(const moth_tensor *x, void *flat, bool to_flat) {
    with_bits(x->dtype, [&](auto bits) {
        auto *next = (decltype(bits) *)flat;
        auto visit = [&](auto &element) { to_flat ? *next++ = element : element = *next++; };
        walk(x, (decltype(bits) *)x->data, 0, visit);
        return 0;
    });
}

/* Host memory for the elements of `x` in order: its own, or scratch memory. */
moth_status flat_memory(moth_call *call, const moth_tensor *x, void **flat) {
    *flat = x->data;
    return x->contiguous ? MOTH_OK : moth_call_scratch(call, x->numel, size_of(x->dtype), flat);
}

/* Has `bring` queue a copy of the contiguous elements of `source` to an address on the target's GPU. */
template <class Bring>
moth_status receive(moth_call *call, const moth_tensor *target, const moth_tensor *source, Bring bring) {
    job on(call, target->device);
    bool direct = target->contiguous && target->dtype == source->dtype && target->numel == source->numel;
    moth_tensor landing = *target;
    if (!direct)
        MOTH_TRY(on.scratch(source->dtype, source->ndim, source->shape, &landing));
    MOTH_TRY(on.check(bring(landing.data, on.stream())));
    MOTH_TRY(on.wait());
    return direct ? MOTH_OK : assign(on, target, value_of(&landing));
}

moth_status upload(moth_call *call, const moth_tensor *target, const moth_tensor *source) {
    void *flat;
    MOTH_TRY(flat_memory(call, source, &flat));
    if (flat != source->data)
        shuttle(source, flat, true);
    return receive(call, target, source, [&](void *to, cudaStream_t stream) {
        return cudaMemcpyAsync(to, flat, bytes_of(source), cudaMemcpyHostToDevice, stream);
    });
}

moth_status download(moth_call *call, const moth_tensor *target, const moth_tensor *source) {
    job on(call, source->device);
    moth_tensor ready = *source;
    if (!source->contiguous || source->dtype != target->dtype || source->numel != target->numel) {
        MOTH_TRY(on.scratch(target->dtype, target->ndim, target->shape, &ready));
        MOTH_TRY(assign(on, &ready, value_of(source)));
    }
    void *flat;
    MOTH_TRY(flat_memory(call, target, &flat));
    MOTH_TRY(
        on.check(cudaMemcpyAsync(flat, ready.data, bytes_of(target), cudaMemcpyDeviceToHost, on.stream())));
    MOTH_TRY(on.wait());
    if (flat != target->data)
        shuttle(target, flat, false);
    return MOTH_OK;
}

/* A copy holds one GPU at a time, so two threads that copy in opposite directions cannot deadlock. */
moth_status cross(moth_call *call, const moth_tensor *target, const moth_tensor *source) {
    moth_tensor ready;
    {
        job on(call, source->device);
        MOTH_TRY(make_dense(on, source, source->dtype, &ready));
        MOTH_TRY(on.wait());
    }
    return receive(call, target, source, [&](void *to, cudaStream_t stream) {
        return cudaMemcpyPeerAsync(to, moth_device_index(target->device), ready.data,
                                   moth_device_index(source->device), bytes_of(source), stream);
    });
}

moth_status copy(moth_call *call) {
    const moth_tensor *target = call->args[0].tensor;
    const moth_tensor *source = call->args[1].kind == MOTH_KIND_TENSOR ? call->args[1].tensor : nullptr;
    if (target->numel == 0)
        return MOTH_OK;
    if (!source || source->device == target->device || (is_on_host(source) && source->ndim == 0))
        return assign(job(call, target->device), target, call->args[1]);
    if (is_on_host(target))
        return download(call, target, source);
    return is_on_host(source) ? upload(call, target, source) : cross(call, target, source);
}

moth_status item(const job &on) {
    const moth_tensor *x = on.tensor(0);
    elements arrived = {&on.device.mail->element, x->dtype};
    MOTH_TRY(
        on.check(cudaMemcpyAsync(arrived.data, x->data, bytes_of(x), cudaMemcpyDeviceToHost, on.stream())));
    MOTH_TRY(on.wait());
    moth_value &result = on.call->results[0];
    if (x->dtype == MOTH_BOOL) {
        result.kind = MOTH_KIND_BOOL;
        result.boolean = arrived.load<int64_t>(0);
    } else if (moth_dtype_is_float(x->dtype)) {
        result = value_of(arrived.load<double>(0));
    } else {
        result.kind = MOTH_KIND_INT;
        result.integer = arrived.load<int64_t>(0);
    }
    return MOTH_OK;
}

} // namespace

const moth_kernel_options cuda_transfer_kernels[] = {
    {"copy_", copy, nullptr, MOTH_SOURCE},
    {"fill_", copy, nullptr, MOTH_SOURCE},
    KERNEL("item", item),
    {},
};

/* Adam's update, in one pass over the parameter. */
#include "common/adam.h"
#include "cuda/runtime/job.cuh"
#include "cuda/runtime/strided.cuh"

namespace {

enum { PARAMETER, GRADIENT, AVERAGE, AVERAGE_SQUARE, TENSORS };

struct update {
    strided<TENSORS> layout;
    void *data[TENSORS];
    adam_factors factors;
};

template <class S> __global__ void adam(IN_PLACE update work) {
    FOR_EACH(i, work.layout.count) {
        int64_t offsets[TENSORS];
        work.layout.locate(i, offsets);
        using T = computing<S>; /* the dtype of the averages */
        S *parameter = (S *)work.data[PARAMETER] + offsets[PARAMETER];
        T x = convert<T>(*parameter), grad = convert<T>(((const S *)work.data[GRADIENT])[offsets[GRADIENT]]);
        T *average = (T *)work.data[AVERAGE] + offsets[AVERAGE];
        T *average_square = (T *)work.data[AVERAGE_SQUARE] + offsets[AVERAGE_SQUARE];
        if constexpr (std::is_same_v<S, double>)
            adam_update_double(&x, grad, average, average_square, work.factors);
        else
            adam_update_float(&x, grad, average, average_square, work.factors);
        *parameter = convert<S>(x);
    }
}

moth_status adam_step(const job &on) {
    const moth_tensor *tensors[TENSORS] = {on.tensor(0), on.tensor(1), on.tensor(2), on.tensor(3)};
    update work = {strided_together(tensors), {}, adam_factors_of(on.args)};
    for (int k = 0; k < TENSORS; k++)
        work.data[k] = tensors[k]->data;
    return with_float(on.call->dtype,
                      [&](auto x) { return on.launch_over(work.layout.count, adam<decltype(x)>, work); });
}

} // namespace

const moth_kernel_options cuda_adam_kernels[] = {KERNEL("adam_step_", adam_step), {}};

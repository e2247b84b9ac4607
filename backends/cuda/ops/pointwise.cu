/* Runs the scalar functions of scalar_ops.h over tensors: by the op's own kernel where dtypes and strides
 * allow, and otherwise by one that serves all ops. */
#include "pointwise.cuh"

namespace {

template <class T> struct any_op {
    pointwise_id id;
    T p, q, r;

    __device__ T operator()(const T (&values)[MAX_OPERANDS]) const {
        switch (id) {
#define ANY_OP(name, ...)                                                                                    \
    case POINTWISE_##name:                                                                                   \
        return apply_op<POINTWISE_##name>(values[0], values[1], values[2], p, q, r);
#define SPLIT_OP ANY_OP
#define FLOAT_OP ANY_OP
#define TEST_OP ANY_OP
#include "common/scalar_ops.h"
        default:
            return 0;
        }
    }
};

template <class T> moth_status run_any(const job &on, const scalar_call &op) {
    int count = op.function->operands;
    any_op<T> function = {op.function->id, parameter<T>(op, count), parameter<T>(op, count + 1),
                          parameter<T>(op, count + 2)};
    return launch_any(on, mapping_of<T, MAX_OPERANDS>(on, on.result(), op.args, count), function);
}

moth_status run(const job &on, const scalar_call &op) {
    if (on.result()->numel == 0)
        return MOTH_OK;
    return with_dtype(on.call->dtype, [&](auto x) {
        using S = decltype(x);
        moth_status status = MOTH_OK;
        if constexpr (sizeof(S) > 1) {
            if (try_packed<S>(on, op, &status))
                return status;
        }
        return run_any<computing<S>>(on, op);
    });
}

moth_status comparison(const job &on, scalar_call op) {
    moth_value *args = op.args;
    moth_tensor narrowed[2];
    moth_dtype dtype = on.call->dtype;
    for (int i = 0; i < 2 && (dtype == MOTH_FLOAT16 || dtype == MOTH_BFLOAT16); i++) {
        if (!on.resident(args[i])) {
            args[i] = value_of(with_float(
                dtype, [&](auto x) { return convert<double>(host_number<decltype(x)>(args[i])); }));
        } else if (args[i].tensor->ndim == 0) {
            MOTH_TRY(make_dense(on, args[i].tensor, dtype, &narrowed[i]));
            args[i] = value_of(&narrowed[i]);
        }
    }
    return run(on, op);
}

__global__ void find_zero(elements in, IN_PLACE strided<1> layout, IN_PLACE element_check check) {
    FOR_EACH(i, layout.count) {
        if (in.load<int64_t>(layout.offset(i)) == 0)
            check.raise(0);
    }
}

moth_status check_divisor(const job &on) {
    if (moth_dtype_is_float(on.call->dtype) || on.result()->numel == 0)
        return MOTH_OK;
    if (!on.resident(on.args[1]))
        return host_number<int64_t>(on.args[1]) == 0 ? moth_fail(on.call, "integer division by zero")
                                                     : MOTH_OK;
    element_check check = on.start_check(ZERO_DIVISOR);
    MOTH_TRY(on.launch_over(on.tensor(1)->numel, find_zero, elements_of(on.tensor(1)),
                            strided_of(on.tensor(1)), check));
    return on.end_check(check);
}

/* A 0-d tensor on the host is read there, with no copy to the GPU. */
moth_status pointwise(moth_call *call) {
    job on(call, moth_call_device(call));
    pointwise_id id = ((const scalar_function *)call->data)->id;
    scalar_call op;
    scalar_call_start(&op, id, call->args, call->count);
    if (pointwise_divides(id))
        MOTH_TRY(check_divisor(on));
    return pointwise_compares(id) ? comparison(on, op) : run(on, op);
}

} // namespace

moth_status cuda_add_pointwise_kernels(moth_context *context, moth_backend *backend) {
    for (const scalar_function &op : scalar_functions) {
        moth_kernel_options row = {op.name, pointwise, &op, MOTH_SOURCE};
        if (pointwise_is_op(op.id))
            MOTH_TRY(moth_kernel_add(context, backend, &row));
    }
    return MOTH_OK;
}

/* Copies within one GPU, and descriptions of tensors that exist only for the length of a kernel. */
#ifndef MOTH_COPY_CUH
#define MOTH_COPY_CUH

#include "cuda/runtime/job.cuh"

/* Describes contiguous memory, or with `strides` any other. Set its device before it is an operand. */
moth_tensor tensor_over(void *data, moth_dtype dtype, int ndim, const int64_t *shape,
                        const int64_t *strides = nullptr);

/* Other sizes and strides over the memory of `x`. */
inline moth_tensor view_of(const moth_tensor *x, int ndim, const int64_t *shape,
                           const int64_t *strides = nullptr) {
    moth_tensor view = tensor_over(x->data, x->dtype, ndim, shape, strides);
    view.device = x->device;
    return view;
}

inline moth_value value_of(const moth_tensor *x) {
    moth_value value = {MOTH_KIND_TENSOR};
    value.tensor = const_cast<moth_tensor *>(x);
    return value;
}

inline moth_value value_of(double number) {
    moth_value value = {MOTH_KIND_FLOAT};
    value.real = number;
    return value;
}

/* A number, or the element of a 0-d tensor on the host. */
template <class T> T host_number(const moth_value &value) {
    switch (value.kind) {
    case MOTH_KIND_TENSOR:
        return elements_of(value.tensor).load<T>(0);
    case MOTH_KIND_BOOL:
        return convert<T>((uint8_t)value.boolean);
    case MOTH_KIND_INT:
        return convert<T>(value.integer);
    default:
        return convert<T>(value.real);
    }
}

/* Writes a number, a 0-d tensor of the host, or a tensor of this GPU into `target`, broadcast and converted.
 */
moth_status assign(const job &on, const moth_tensor *target, const moth_value &source);

/* `x`, contiguous and in `dtype`: itself if it is so, and otherwise a copy in scratch memory. Of no tensor,
 * it has no data. */
moth_status make_dense(const job &on, const moth_tensor *x, moth_dtype dtype, moth_tensor *dense);

#endif

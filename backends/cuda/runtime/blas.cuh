/* Stacks of matrix products. */
#ifndef MOTH_BLAS_CUH
#define MOTH_BLAS_CUH

#include "job.cuh"

/* The strides are in elements. A batch stride of 0 repeats one matrix. */
struct matrices {
    void *data;
    int64_t row_stride, column_stride, batch_stride;
};

/* c = scale a b, or with `accumulate` c += scale a b. c is m by n with contiguous rows, and a is m by k. */
struct product {
    matrices c, a, b;
    int64_t batch, m, n, k;
    moth_dtype dtype, out_dtype; /* the same, or a 16-bit float and float32 */
    bool accumulate = false;
    double scale = 1; /* for floats only */
    void *bias =
        nullptr; /* n contiguous elements of c's dtype, which are added to each row; not with `accumulate` */
};

/* The last two dimensions of a tensor whose matrices are evenly spaced. */
matrices matrices_of(const moth_tensor &x);

/* Copies a factor unless its matrices are evenly spaced, and cuBLAS can read them. */
moth_status make_usable(const job &on, moth_tensor x, matrices *usable);

/* By cuBLAS, or by a simple kernel: for small products of float32, where that is faster, and for integers,
 * other strides and sizes past 2^31, where it is far slower. */
moth_status multiply(const job &on, const product &work);

#endif

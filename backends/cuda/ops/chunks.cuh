/* For ops that are matrix products over a temporary too large to make at once. */
#ifndef MOTH_CHUNKS_CUH
#define MOTH_CHUNKS_CUH

#include "copy.cuh"
#include "cuda/runtime/blas.cuh"

/* The temporaries of one chunk stay within this, which is still enough to keep every multiprocessor busy. */
inline int64_t chunk_bytes(const job &on) {
    return (int64_t)on.device.multiprocessors << 20;
}

inline matrices dense_matrices(void *data, int64_t rows, int64_t columns) {
    return {data, columns, 1, rows * columns};
}

inline matrices transposed(const matrices &x) {
    return {x.data, x.column_stride, x.row_stride, x.batch_stride};
}

/* Where the chunks add up a result: in itself, or for a 16-bit float in float32, so that it is rounded once.
 */
inline moth_status open_totals(const job &on, const moth_tensor *result, moth_tensor *totals) {
    *totals = *result;
    moth_dtype dtype = widened(result->dtype);
    return dtype == result->dtype ? MOTH_OK : on.scratch(dtype, result->ndim, result->shape, totals);
}

inline moth_status close_totals(const job &on, const moth_tensor *result, const moth_tensor &totals) {
    return totals.dtype == result->dtype ? MOTH_OK : assign(on, result, value_of(&totals));
}

#endif

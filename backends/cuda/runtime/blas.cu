#include "blas.cuh"

#include "cuda/ops/copy.cuh"
#include "strided.cuh"

#include <climits>
#include <cublas_v2.h>

namespace {

enum { TILE = 16 };

/* A block makes a tile of the result, from tiles of the factors in shared memory. */
template <class T> __global__ void multiply_tiles(IN_PLACE product work) {
    __shared__ T left[TILE][TILE], right[TILE][TILE];
    elements a = {work.a.data, work.dtype}, b = {work.b.data, work.dtype}, c = {work.c.data, work.out_dtype};
    int x = (int)threadIdx.x % TILE, y = (int)threadIdx.x / TILE;
    int64_t across = divide_up(work.n, TILE), down = divide_up(work.m, TILE);
    for (int64_t tile = blockIdx.x; tile < work.batch * down * across; tile += gridDim.x) {
        int64_t item = tile / across / down, row = tile / across % down * TILE + y,
                column = tile % across * TILE + x;
        int64_t a_row = item * work.a.batch_stride + row * work.a.row_stride;
        int64_t b_column = item * work.b.batch_stride + column * work.b.column_stride;
        T total = 0;
        for (int64_t k = 0; k < work.k; k += TILE) {
            left[y][x] =
                row < work.m && k + x < work.k ? a.load<T>(a_row + (k + x) * work.a.column_stride) : 0;
            right[y][x] =
                column < work.n && k + y < work.k ? b.load<T>(b_column + (k + y) * work.b.row_stride) : 0;
            __syncthreads();
            for (int i = 0; i < TILE; i++)
                total += left[y][i] * right[i][x];
            __syncthreads();
        }
        int64_t at = item * work.c.batch_stride + row * work.c.row_stride + column;
        if (row < work.m && column < work.n)
            c.store(at, (T)work.scale * total + (work.accumulate ? c.load<T>(at) : 0));
    }
}

/* cuBLAS counts in columns, and so sees the transpose of a matrix that lies by rows. */
struct blas_view {
    cublasOperation_t operation;
    int64_t leading; /* 0 if it lies neither way */
};

/* How cuBLAS is to read the transpose of `x`. A stride along a size of 1 is moot. */
blas_view transposed_view(const matrices &x, int64_t rows, int64_t columns) {
    if ((columns == 1 || x.column_stride == 1) && (rows == 1 || x.row_stride >= columns))
        return {CUBLAS_OP_N, rows == 1 ? columns : x.row_stride};
    if ((rows == 1 || x.row_stride == 1) && (columns == 1 || x.column_stride >= rows))
        return {CUBLAS_OP_T, columns == 1 ? rows : x.column_stride};
    return {CUBLAS_OP_N, 0};
}

cudaDataType type_of(moth_dtype dtype) {
    return dtype == MOTH_FLOAT16    ? CUDA_R_16F
           : dtype == MOTH_BFLOAT16 ? CUDA_R_16BF
           : dtype == MOTH_FLOAT32  ? CUDA_R_32F
                                    : CUDA_R_64F;
}

moth_status check(const job &on, cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS)
        return MOTH_OK;
    cudaGetLastError();
    moth_fail(on.call, "cuBLAS failed on %s: %s", moth_device_name(on.place), cublasGetStatusString(status));
    return status == CUBLAS_STATUS_ALLOC_FAILED ? on.make_room() : MOTH_ERROR;
}

/* float32 is multiplied in full, and 16-bit floats on the tensor cores with totals in float32 throughout. */
moth_status prepare(const job &on) {
    gpu &device = on.device;
    MOTH_TRY(on.check(cudaSetDevice(device.index))); /* cuBLAS needs a context, which a new thread lacks */
    if (!device.blas) {
        cublasHandle_t made;
        MOTH_TRY(check(on, cublasCreate(&made)));
        device.blas = made;
        MOTH_TRY(check(on, cublasSetMathMode(made, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)));
    }
    if (device.blas_stream != device.stream)
        MOTH_TRY(check(on, cublasSetStream(device.blas, device.stream)));
    device.blas_stream = device.stream;
    return MOTH_OK;
}

/* The transpose of the result is the product of the transposes, in the other order. */
template <class T>
cublasStatus_t run_blas(const job &on, const product &work, blas_view a, blas_view b, int ldc) {
    T alpha = (T)work.scale, beta = work.accumulate;
    cudaDataType in = type_of(work.dtype), out = type_of(work.out_dtype);
    cublasComputeType_t totals = sizeof(T) == sizeof(double) ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
    int m = (int)work.m, n = (int)work.n, k = (int)work.k, lda = (int)a.leading, ldb = (int)b.leading;
    if (work.batch == 1)
        return cublasGemmEx(on.device.blas, b.operation, a.operation, n, m, k, &alpha, work.b.data, in, ldb,
                            work.a.data, in, lda, &beta, work.c.data, out, ldc, totals, CUBLAS_GEMM_DEFAULT);
    return cublasGemmStridedBatchedEx(on.device.blas, b.operation, a.operation, n, m, k, &alpha, work.b.data,
                                      in, ldb, work.b.batch_stride, work.a.data, in, lda, work.a.batch_stride,
                                      &beta, work.c.data, out, ldc, work.c.batch_stride, (int)work.batch,
                                      totals, CUBLAS_GEMM_DEFAULT);
}

/* Whether cuBLAS can read such matrices: by rows or by columns, which do not overlap. */
bool blas_can_read(const matrices &x, int64_t rows, int64_t columns) {
    return transposed_view(x, rows, columns).leading > 0;
}

} // namespace

matrices matrices_of(const moth_tensor &x) {
    return {x.data, x.strides[x.ndim - 2], x.strides[x.ndim - 1],
            strided_over(x.ndim - 2, x.shape, x.strides).strides[0][0]};
}

moth_status make_usable(const job &on, moth_tensor x, matrices *usable) {
    if (strided_over(x.ndim - 2, x.shape, x.strides).ndim > 1 ||
        !blas_can_read(matrices_of(x), x.shape[x.ndim - 2], x.shape[x.ndim - 1]))
        MOTH_TRY(make_dense(on, &x, x.dtype, &x));
    *usable = matrices_of(x);
    return MOTH_OK;
}

moth_status multiply(const job &on, const product &work) {
    if (work.batch == 0 || work.m == 0 || work.n == 0)
        return MOTH_OK;
    blas_view a = transposed_view(work.a, work.m, work.k), b = transposed_view(work.b, work.k, work.n);
    int64_t ldc = work.m == 1 ? work.n : work.c.row_stride;
    if (moth_dtype_is_float(work.dtype) && work.k > 0 && a.leading > 0 && b.leading > 0 &&
        (work.batch | work.m | work.n | work.k | a.leading | b.leading | ldc) <= INT_MAX) {
        MOTH_TRY(prepare(on));
        cublasStatus_t status = work.dtype == MOTH_FLOAT64 ? run_blas<double>(on, work, a, b, (int)ldc)
                                                           : run_blas<float>(on, work, a, b, (int)ldc);
        bool is_lacking = status == CUBLAS_STATUS_ARCH_MISMATCH || status == CUBLAS_STATUS_NOT_SUPPORTED;
        if (!is_lacking || work.dtype != MOTH_BFLOAT16) /* which a GPU before sm_80 may lack */
            return check(on, status);
    }
    unsigned blocks = on.blocks_for(work.batch * divide_up(work.m, TILE) * divide_up(work.n, TILE));
    if (work.dtype == MOTH_BFLOAT16)
        return on.launch(multiply_tiles<float>, blocks, TILE * TILE, work);
    if (moth_dtype_is_float(work.dtype))
        return on.launch(multiply_tiles<double>, blocks, TILE * TILE, work);
    return on.launch(multiply_tiles<uint64_t>, blocks, TILE * TILE, work);
}

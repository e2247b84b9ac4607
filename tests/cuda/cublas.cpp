/* cuBLAS's matrix products as plain loops. */
#include "common/scalar.h"
#include "emulator.h"

#include <cublas_v2.h>

#include <algorithm>
#include <vector>

using namespace emulator;

struct cublasContext {
    int device;
    cudaStream_t stream;
};

namespace {

size_t size_of(cudaDataType type) {
    return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2;
}

/* A batch of column-major matrices, as stored. */
struct Matrices {
    const void *data;
    cudaDataType type;
    int64_t rows, columns, leading, stride;
    bool transposed;

    /* `height` and `width` are those of the matrix once `op` has been applied. */
    static Matrices of(const void *data, cudaDataType type, cublasOperation_t op, int height, int width,
                       int leading, int64_t stride) {
        bool transposed = op != CUBLAS_OP_N;
        return {data,   type,      transposed ? width : height, transposed ? height : width, leading,
                stride, transposed};
    }

    bool valid() const {
        return rows >= 0 && columns >= 0 && leading >= std::max<int64_t>(rows, 1);
    }

    Span extent(int batches) const {
        if (!rows || !columns)
            return {nullptr, 0, 1};
        int64_t last = (batches - 1) * stride;
        return {static_cast<const char *>(data) + std::min<int64_t>(last, 0) * (int64_t)size_of(type),
                (size_t)(std::abs(last) + (columns - 1) * leading + rows), size_of(type)};
    }

    UNCHECKED int64_t offset(int64_t batch, int64_t row, int64_t column) const {
        return batch * stride + (transposed ? column + row * leading : row + column * leading);
    }

    UNCHECKED double get(int64_t batch, int64_t row, int64_t column) const {
        int64_t i = offset(batch, row, column);
        if (type == CUDA_R_64F)
            return static_cast<const double *>(data)[i];
        if (type == CUDA_R_32F)
            return static_cast<const float *>(data)[i];
        uint16_t bits = static_cast<const uint16_t *>(data)[i];
        return type == CUDA_R_16F ? float16_to_float(bits) : bfloat16_to_float(bits);
    }

    UNCHECKED void set(int64_t batch, int64_t row, int64_t column, double value) const {
        int64_t i = offset(batch, row, column);
        void *elements = const_cast<void *>(data);
        if (type == CUDA_R_64F)
            static_cast<double *>(elements)[i] = value;
        else if (type == CUDA_R_32F)
            static_cast<float *>(elements)[i] = (float)value;
        else
            static_cast<uint16_t *>(elements)[i] =
                type == CUDA_R_16F ? float16_from_float((float)value) : bfloat16_from_float((float)value);
    }
};

struct Product {
    Matrices a, b, c;
    int64_t m, n, k, batches;
    double alpha, beta;
};

/* `packed` has room for op(A), and `sums` for a column of C. */
template <class T> UNCHECKED void multiply(const Product &p, int64_t batch, T *packed, T *sums) {
    for (int64_t l = 0; l < p.k; l++)
        for (int64_t i = 0; i < p.m; i++)
            packed[l * p.m + i] = (T)p.a.get(batch, i, l);
    for (int64_t j = 0; j < p.n; j++) {
        memset(sums, 0, p.m * sizeof(T));
        for (int64_t l = 0; l < p.k; l++) {
            T factor = (T)p.b.get(batch, l, j);
            for (int64_t i = 0, m = p.m; i < m; i++)
                sums[i] += packed[l * m + i] * factor;
        }
        for (int64_t i = 0; i < p.m; i++) {
            T old = p.beta == 0 ? 0 : (T)p.beta * (T)p.c.get(batch, i, j);
            p.c.set(batch, i, j, (T)p.alpha * sums[i] + old);
        }
    }
}

template <class T> void multiply_all(const Product &product) {
    std::vector<T> packed(product.m * product.k), sums(product.m);
    for (int64_t batch = 0; batch < product.batches; batch++)
        multiply(product, batch, packed.data(), sums.data());
}

bool supported(cudaDataType a, cudaDataType b, cudaDataType c, cublasComputeType_t compute) {
    if (a != b || (compute == CUBLAS_COMPUTE_64F) != (a == CUDA_R_64F))
        return false;
    return c == a || (size_of(a) == 2 && c == CUDA_R_32F);
}

} // namespace

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    cudaError_t error = enter([&] {
        *handle =
            &immortal<std::deque<cublasContext>>().emplace_back(cublasContext{current_device(), nullptr});
        return cudaSuccess;
    });
    return error == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_INITIALIZED;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    if (!handle)
        return CUBLAS_STATUS_NOT_INITIALIZED;
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

/* The loops here always sum in the compute type, which every mode allows. */
cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t /* mode */) {
    return handle ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_INITIALIZED;
}

const char *cublasGetStatusString(cublasStatus_t status) {
    switch (status) {
    case CUBLAS_STATUS_SUCCESS:
        return "success";
    case CUBLAS_STATUS_NOT_INITIALIZED:
        return "the library was not initialized";
    case CUBLAS_STATUS_ALLOC_FAILED:
        return "the resource allocation failed";
    case CUBLAS_STATUS_INVALID_VALUE:
        return "an unsupported value or parameter was passed to the function";
    case CUBLAS_STATUS_ARCH_MISMATCH:
        return "the function requires an architectural feature absent from the device";
    case CUBLAS_STATUS_EXECUTION_FAILED:
        return "the function failed to launch on the GPU";
    case CUBLAS_STATUS_NOT_SUPPORTED:
        return "the requested functionality is not supported";
    }
    return "unknown status";
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_op, cublasOperation_t b_op, int m,
                            int n, int k, const void *alpha, const void *a, cudaDataType a_type, int lda,
                            const void *b, cudaDataType b_type, int ldb, const void *beta, void *c,
                            cudaDataType c_type, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t algo) {
    return cublasGemmStridedBatchedEx(handle, a_op, b_op, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb,
                                      0, beta, c, c_type, ldc, 0, 1, compute, algo);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t a_op,
                                          cublasOperation_t b_op, int m, int n, int k, const void *alpha,
                                          const void *a, cudaDataType a_type, int lda, long long a_stride,
                                          const void *b, cudaDataType b_type, int ldb, long long b_stride,
                                          const void *beta, void *c, cudaDataType c_type, int ldc,
                                          long long c_stride, int batches, cublasComputeType_t compute,
                                          cublasGemmAlgo_t /* algo */) {
    if (!handle)
        return CUBLAS_STATUS_NOT_INITIALIZED;
    if (handle->device != current_device())
        fault("a cuBLAS handle of device %d was used on device %d", handle->device, current_device());
    Product p = {Matrices::of(a, a_type, a_op, m, k, lda, a_stride),
                 Matrices::of(b, b_type, b_op, k, n, ldb, b_stride),
                 Matrices::of(c, c_type, CUBLAS_OP_N, m, n, ldc, c_stride),
                 m,
                 n,
                 k,
                 batches,
                 0,
                 0};
    if (!p.a.valid() || !p.b.valid() || !p.c.valid() || batches < 0 || !alpha || !beta)
        return CUBLAS_STATUS_INVALID_VALUE;
    if (!supported(a_type, b_type, c_type, compute))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    if (a_type == CUDA_R_16BF && capability() < 80)
        return CUBLAS_STATUS_ARCH_MISMATCH;
    if (!m || !n || !batches)
        return CUBLAS_STATUS_SUCCESS;
    emulated_products++;
    if (batches > 1 && std::abs(c_stride) < m)
        fault("the results of a batch of matrix products overlap");
    bool wide = compute == CUBLAS_COMPUTE_64F;
    p.alpha = wide ? *static_cast<const double *>(alpha) : *static_cast<const float *>(alpha);
    p.beta = wide ? *static_cast<const double *>(beta) : *static_cast<const float *>(beta);
    cudaError_t error = call_library("cuBLAS", handle->stream,
                                     {p.a.extent(batches), p.b.extent(batches), p.c.extent(batches)},
                                     [=] { wide ? multiply_all<double>(p) : multiply_all<float>(p); });
    return error == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

/* cuBLAS's matrix products as plain loops. */
#include "common/scalar.h"
#include "emulator.h"

#include <cublasLt.h>

#include <algorithm>
#include <vector>

using namespace emulator;

struct cublasLtContext {
    int device;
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

    static Matrices of(const void *data, LtLayout as, cublasOperation_t op) {
        return {data, as->type, as->rows, as->columns, as->leading, as->stride, op != CUBLAS_OP_N};
    }

    /* Once the operation has been applied. */
    int64_t height() const {
        return transposed ? columns : rows;
    }

    int64_t width() const {
        return transposed ? rows : columns;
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
    Matrices a, b, c, bias;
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
            p.c.set(batch, i, j, (T)p.alpha * sums[i] + old + (p.bias.data ? (T)p.bias.get(0, i, 0) : 0));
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

cublasStatus_t set(void *object, int attribute, const void *value, size_t bytes) {
    if (bytes != (attribute & 255U))
        fault("an attribute of cuBLAS was given %zu bytes", bytes);
    memcpy(static_cast<char *>(object) + (attribute >> 8), value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

} // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    cudaError_t error = enter([&] {
        *handle = &immortal<std::deque<cublasLtContext>>().emplace_back(cublasLtContext{current_device()});
        return cudaSuccess;
    });
    return error == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_INITIALIZED;
}

cublasStatus_t cublasLtMatrixLayoutInit(LtLayout layout, cudaDataType type, uint64_t rows, uint64_t columns,
                                        int64_t leading) {
    *layout = {type, (int64_t)rows, (int64_t)columns, leading, 0, 1};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescInit(LtProduct product, cublasComputeType_t compute,
                                      cudaDataType /* scale */) {
    *product = {compute, CUBLAS_OP_N, CUBLAS_OP_N, CUBLASLT_EPILOGUE_DEFAULT, nullptr};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceInit(LtPreference preference) {
    *preference = {0, ~0U, {256, 256, 256, 256}};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(LtLayout of, cublasLtMatrixLayoutAttribute_t name,
                                                const void *value, size_t bytes) {
    return set(of, name, value, bytes);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(LtProduct of, cublasLtMatmulDescAttributes_t name,
                                              const void *value, size_t bytes) {
    return set(of, name, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(LtPreference of,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void *value, size_t bytes) {
    return set(of, name, value, bytes);
}

const char *cublasLtGetStatusString(cublasStatus_t status) {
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

/* As in cuBLAS, some products have no kernel with a bias, and some need a workspace. */
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, LtProduct product, LtLayout a, LtLayout b,
                                              LtLayout c, LtLayout, LtPreference preference, int,
                                              cublasLtMatmulHeuristicResult_t *results, int *found) {
    *results = {*preference, a->rows > 100 ? std::min<uint64_t>(preference->workspace, 1024) : 0};
    *found = (a->type != CUDA_R_16BF || capability() >= 80) && !(product->bias && c->rows == 1);
    return supported(a->type, b->type, c->type, product->compute) ? CUBLAS_STATUS_SUCCESS
                                                                  : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, LtProduct product, const void *alpha, const void *a,
                              LtLayout of_a, const void *b, LtLayout of_b, const void *beta, const void *c,
                              LtLayout of_c, void *d, LtLayout /* of_d */, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspace_bytes, cudaStream_t stream) {
    if (handle->device != current_device())
        fault("a cuBLAS handle of device %d was used on device %d", handle->device, current_device());
    int batches = of_c->batches;
    cublasLtMatrixLayoutOpaque_t of_bias = {
        of_c->type, product->epilogue == CUBLASLT_EPILOGUE_BIAS ? of_c->rows : 0, 1, of_c->rows};
    Product p = {Matrices::of(a, of_a, product->a_op),
                 Matrices::of(b, of_b, product->b_op),
                 Matrices::of(c, of_c, CUBLAS_OP_N),
                 Matrices::of(of_bias.rows ? product->bias : nullptr, &of_bias, CUBLAS_OP_N),
                 of_c->rows,
                 of_c->columns,
                 0,
                 batches};
    p.k = p.a.width();
    if (!p.a.valid() || !p.b.valid() || !p.c.valid() || p.a.height() != p.m || p.b.height() != p.k ||
        p.b.width() != p.n || of_a->batches != batches || of_b->batches != batches || c != d)
        return CUBLAS_STATUS_INVALID_VALUE;
    const uint32_t *alignment = algo ? algo->alignments : nullptr;
    for (const Matrices &each : {p.a, p.b, p.c}) {
        if (alignment && ((uintptr_t)each.data | each.stride * size_of(each.type)) % *alignment++)
            fault("a matrix is less aligned than cuBLAS was told");
    }
    emulated_products++;
    if (batches > 1 && std::abs(of_c->stride) < p.m)
        fault("the results of a batch of matrix products overlap");
    bool wide = product->compute == CUBLAS_COMPUTE_64F;
    p.alpha = wide ? *static_cast<const double *>(alpha) : *static_cast<const float *>(alpha);
    p.beta = wide ? *static_cast<const double *>(beta) : *static_cast<const float *>(beta);
    cudaError_t error = call_library("cuBLAS", stream,
                                     {p.a.extent(batches),
                                      p.b.extent(batches),
                                      p.c.extent(batches),
                                      p.bias.extent(1),
                                      {workspace, workspace_bytes, 1}},
                                     [=] { wide ? multiply_all<double>(p) : multiply_all<float>(p); });
    return error == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

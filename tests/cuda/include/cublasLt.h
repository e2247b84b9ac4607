/* A stand-in for cuBLAS's matrix products. */
#ifndef MOTH_EMULATED_CUBLASLT_H
#define MOTH_EMULATED_CUBLASLT_H

#include <cuda_runtime.h>

using cublasLtHandle_t = struct cublasLtContext *;

enum cublasStatus_t {
    CUBLAS_STATUS_SUCCESS = 0,
    CUBLAS_STATUS_NOT_INITIALIZED = 1,
    CUBLAS_STATUS_ALLOC_FAILED = 3,
    CUBLAS_STATUS_INVALID_VALUE = 7,
    CUBLAS_STATUS_ARCH_MISMATCH = 8,
    CUBLAS_STATUS_EXECUTION_FAILED = 13,
    CUBLAS_STATUS_NOT_SUPPORTED = 15,
};

enum cudaDataType { CUDA_R_32F = 0, CUDA_R_64F = 1, CUDA_R_16F = 2, CUDA_R_16BF = 14 };
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T };
enum cublasComputeType_t { CUBLAS_COMPUTE_32F = 68, CUBLAS_COMPUTE_64F = 70 };
enum cublasLtEpilogue_t { CUBLASLT_EPILOGUE_DEFAULT = 1, CUBLASLT_EPILOGUE_BIAS = 4 };
enum cublasLtReductionScheme_t { CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2 };

/* Column-major matrices, as they are stored. */
struct cublasLtMatrixLayoutOpaque_t {
    cudaDataType type;
    int64_t rows, columns, leading, stride;
    int32_t batches;
};

struct cublasLtMatmulDescOpaque_t {
    cublasComputeType_t compute;
    cublasOperation_t a_op, b_op;
    cublasLtEpilogue_t epilogue;
    const void *bias;
};

struct cublasLtMatmulPreferenceOpaque_t {
    uint64_t workspace;
    uint32_t reductions, alignments[4];
};

/* An emulated algorithm is a copy of the preferences, so a product can be checked against their limits. */
using cublasLtMatmulAlgo_t = cublasLtMatmulPreferenceOpaque_t;

struct cublasLtMatmulHeuristicResult_t {
    cublasLtMatmulAlgo_t algo;
    size_t workspaceSize;
};

/* An attribute is the place and the size of a field. */
#define ATTRIBUTE(of, field)                                                                                 \
    (offsetof(cublasLt##of##Opaque_t, field) << 8 | sizeof(cublasLt##of##Opaque_t::field))
enum cublasLtMatrixLayoutAttribute_t {
    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = ATTRIBUTE(MatrixLayout, batches),
    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = ATTRIBUTE(MatrixLayout, stride),
};
enum cublasLtMatmulDescAttributes_t {
    CUBLASLT_MATMUL_DESC_TRANSA = ATTRIBUTE(MatmulDesc, a_op),
    CUBLASLT_MATMUL_DESC_TRANSB = ATTRIBUTE(MatmulDesc, b_op),
    CUBLASLT_MATMUL_DESC_EPILOGUE = ATTRIBUTE(MatmulDesc, epilogue),
    CUBLASLT_MATMUL_DESC_BIAS_POINTER = ATTRIBUTE(MatmulDesc, bias),
};
enum cublasLtMatmulPreferenceAttributes_t {
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = ATTRIBUTE(MatmulPreference, workspace),
    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = ATTRIBUTE(MatmulPreference, reductions),
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = ATTRIBUTE(MatmulPreference, alignments[0]),
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = ATTRIBUTE(MatmulPreference, alignments[1]),
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = ATTRIBUTE(MatmulPreference, alignments[2]),
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = ATTRIBUTE(MatmulPreference, alignments[3]),
};
#undef ATTRIBUTE

using LtLayout = cublasLtMatrixLayoutOpaque_t *;
using LtProduct = cublasLtMatmulDescOpaque_t *;
using LtPreference = cublasLtMatmulPreferenceOpaque_t *;

const char *cublasLtGetStatusString(cublasStatus_t status);
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle);
cublasStatus_t cublasLtMatrixLayoutInit(LtLayout layout, cudaDataType type, uint64_t rows, uint64_t columns,
                                        int64_t leading);
cublasStatus_t cublasLtMatmulDescInit(LtProduct product, cublasComputeType_t compute, cudaDataType scale);
cublasStatus_t cublasLtMatmulPreferenceInit(LtPreference preference);
cublasStatus_t cublasLtMatrixLayoutSetAttribute(LtLayout of, cublasLtMatrixLayoutAttribute_t name,
                                                const void *value, size_t bytes);
cublasStatus_t cublasLtMatmulDescSetAttribute(LtProduct of, cublasLtMatmulDescAttributes_t name,
                                              const void *value, size_t bytes);
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(LtPreference of,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void *value, size_t bytes);
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, LtProduct product, LtLayout a,
                                              LtLayout b, LtLayout c, LtLayout d, LtPreference preference,
                                              int wanted, cublasLtMatmulHeuristicResult_t *results,
                                              int *found);

/* D = alpha op(A) op(B) + beta C + bias. alpha and beta are on the host, and of the compute type. D must be C
 * here. */
cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, LtProduct product, const void *alpha, const void *a,
                              LtLayout of_a, const void *b, LtLayout of_b, const void *beta, const void *c,
                              LtLayout of_c, void *d, LtLayout of_d, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspace_bytes, cudaStream_t stream);

#endif

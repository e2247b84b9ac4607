#include "blas.cuh"

#include "cuda/ops/copy.cuh"
#include "strided.cuh"

#include <climits>
#include <cublasLt.h>

namespace {

enum { TILE = 16, MOST_WORKSPACE = 32 << 20 };

/* TILE rows of a, or columns of b, with their elements along k. S is their type, or void for any. */
template <class T, class S> struct factor_lines {
    static constexpr int DEPTH = std::is_void_v<S> ? TILE : 8 * TILE, EACH = DEPTH / TILE;
    using tile = pack<T>[TILE][DEPTH / pack<T>::count + 1];

    elements memory;
    int64_t start, lines, line_stride, length, stride;
    T taken[EACH];

    /* Adjacent threads take adjacent elements. */
    __device__ void place_of(int j, int &line, int &along) const {
        int own = j * TILE * TILE + (int)threadIdx.x;
        line = stride == 1 ? own / DEPTH : own % TILE;
        along = stride == 1 ? own % DEPTH : own / TILE;
    }

    __device__ void read(int64_t first) {
#pragma unroll
        for (int j = 0, line, along; j < EACH; j++) {
            place_of(j, line, along);
            int64_t at = start + line * line_stride + (first + along) * stride;
            if (line >= lines || first + along >= length)
                taken[j] = 0;
            else if constexpr (std::is_void_v<S>)
                taken[j] = memory.load<T>(at);
            else
                taken[j] = ((const S *)memory.data)[at];
        }
    }

    __device__ void share(tile &shared) const {
#pragma unroll
        for (int j = 0, line, along; j < EACH; j++) {
            place_of(j, line, along);
            shared[line][along / pack<T>::count].at[along % pack<T>::count] = taken[j];
        }
    }
};

/* A block makes a tile of the result. It reads the next part of the factors while it multiplies the last. */
template <class T, class S = void>
__global__ void multiply_tiles(IN_PLACE product work, divisor across, divisor down) {
    using lines = factor_lines<T, S>;
    __shared__ typename lines::tile left, right;
    int x = (int)threadIdx.x % TILE, y = (int)threadIdx.x / TILE;
    for (int64_t tile = blockIdx.x; tile < work.batch * down.size * across.size; tile += gridDim.x) {
        int64_t item = tile, column = across.split(item) * TILE, row = down.split(item) * TILE;
        lines a = {{work.a.data, work.dtype},
                   item * work.a.batch_stride + row * work.a.row_stride,
                   work.m - row,
                   work.a.row_stride,
                   work.k,
                   work.a.column_stride};
        lines b = {{work.b.data, work.dtype},
                   item * work.b.batch_stride + column * work.b.column_stride,
                   work.n - column,
                   work.b.column_stride,
                   work.k,
                   work.b.row_stride};
        pack<T> totals = {};
        a.read(0), b.read(0);
        for (int64_t k = 0; k < work.k; k += lines::DEPTH) {
            a.share(left), b.share(right);
            __syncthreads();
            a.read(k + lines::DEPTH), b.read(k + lines::DEPTH);
            auto packs = (int)divide_up(smaller(work.k - k, lines::DEPTH), pack<T>::count);
#pragma unroll 4
            for (int i = 0; i < packs; i++) {
                pack<T> of_a = left[y][i], of_b = right[x][i];
                for (int j = 0; j < pack<T>::count; j++)
                    totals.at[j] = multiply_add(of_a.at[j], of_b.at[j], totals.at[j]);
            }
            __syncthreads();
        }
        if (row + y >= work.m || column + x >= work.n)
            continue;
        T total = 0;
        for (T part : totals.at)
            total += part;
        elements c = {work.c.data, work.out_dtype}, bias = {work.bias, work.out_dtype};
        int64_t at = item * work.c.batch_stride + (row + y) * work.c.row_stride + column + x;
        c.store(at, (T)work.scale * total + (work.accumulate ? c.load<T>(at)
                                             : work.bias     ? bias.load<T>(column + x)
                                                             : 0));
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
    moth_fail(on.call, "cuBLAS failed on %s: %s", moth_device_name(on.place),
              cublasLtGetStatusString(status));
    return status == CUBLAS_STATUS_ALLOC_FAILED ? on.make_room() : MOTH_ERROR;
}

template <class Object, class Name, class T>
void set(cublasStatus_t (*setter)(Object *, Name, const void *, size_t), Object *object, Name name, T value) {
    setter(object, name, &value, sizeof value);
}

/* cuBLAS's description of the transposes of `x`. */
cublasLtMatrixLayoutOpaque_t layout_of(const matrices &x, moth_dtype dtype, blas_view view, int64_t batch,
                                       int64_t rows, int64_t columns) {
    bool by_rows = view.operation == CUBLAS_OP_N;
    cublasLtMatrixLayoutOpaque_t self;
    cublasLtMatrixLayoutInit(&self, type_of(dtype), by_rows ? columns : rows, by_rows ? rows : columns,
                             view.leading);
    if (batch > 1) {
        set(cublasLtMatrixLayoutSetAttribute, &self, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, (int32_t)batch);
        set(cublasLtMatrixLayoutSetAttribute, &self, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
            x.batch_stride);
    }
    return self;
}

/* Of every matrix, in bytes, up to the most that cuBLAS asks for. */
uint32_t alignment_of(const matrices &x, moth_dtype dtype, int64_t batch) {
    auto bits = (uint32_t)((uintptr_t)x.data | (batch > 1 ? x.batch_stride * size_of(dtype) : 0) | 256);
    return bits & -bits;
}

/* The transpose of the result is the product of the transposes, in the other order. float32 is multiplied in
 * full, and 16-bit floats on the tensor cores with totals in float32 throughout. Leaves `*is_done` false if
 * cuBLAS has no kernel for it, as for bfloat16 before compute capability 8.0. */
template <class T>
moth_status run_blas(const job &on, const product &work, blas_view a, blas_view b, blas_view c,
                     bool *is_done) {
    MOTH_TRY(on.check(cudaSetDevice(on.device.index))); /* cuBLAS needs a context, which a new thread lacks */
    if (!on.device.blas)
        MOTH_TRY(check(on, cublasLtCreate(&on.device.blas)));
    auto first = layout_of(work.b, work.dtype, b, work.batch, work.k, work.n),
         second = layout_of(work.a, work.dtype, a, work.batch, work.m, work.k),
         out = layout_of(work.c, work.out_dtype, c, work.batch, work.m, work.n);
    bool is_wide = sizeof(T) == sizeof(double);
    cublasLtMatmulDescOpaque_t op;
    cublasLtMatmulDescInit(&op, is_wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
                           is_wide ? CUDA_R_64F : CUDA_R_32F);
    set(cublasLtMatmulDescSetAttribute, &op, CUBLASLT_MATMUL_DESC_TRANSA, b.operation);
    set(cublasLtMatmulDescSetAttribute, &op, CUBLASLT_MATMUL_DESC_TRANSB, a.operation);
    if (work.bias) {
        set(cublasLtMatmulDescSetAttribute, &op, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
        set(cublasLtMatmulDescSetAttribute, &op, CUBLASLT_MATMUL_DESC_BIAS_POINTER, work.bias);
    }
    cublasLtMatmulPreferenceOpaque_t limits;
    auto limit = [&](auto name, auto value) {
        set(cublasLtMatmulPreferenceSetAttribute, &limits, name, value);
    };
    cublasLtMatmulPreferenceInit(&limits);
    limit(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, (uint64_t)MOST_WORKSPACE);
    limit(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, (uint32_t)CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    limit(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(work.b, work.dtype, work.batch));
    limit(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(work.a, work.dtype, work.batch));
    limit(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(work.c, work.out_dtype, work.batch));
    limit(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(work.c, work.out_dtype, work.batch));
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(on.device.blas, &op, &first, &second, &out, &out,
                                                           &limits, 1, &best, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH || (!status && !found))
        return MOTH_OK;
    MOTH_TRY(check(on, status));
    void *workspace = nullptr;
    if (best.workspaceSize &&
        !(workspace = on.device.memory.take((int64_t)best.workspaceSize, on.device.work)))
        return moth_fail_memory(on.call, (int64_t)best.workspaceSize);
    T alpha = (T)work.scale, beta = work.accumulate;
    status = cublasLtMatmul(on.device.blas, &op, &alpha, work.b.data, &first, work.a.data, &second, &beta,
                            work.c.data, &out, work.c.data, &out, &best.algo, workspace, best.workspaceSize,
                            on.stream());
    if (workspace)
        on.device.memory.give(workspace, (int64_t)best.workspaceSize, on.device.work);
    *is_done = status != CUBLAS_STATUS_NOT_SUPPORTED;
    return *is_done ? check(on, status) : MOTH_OK;
}

moth_status try_blas(const job &on, const product &work, bool *is_done) {
    blas_view a = transposed_view(work.a, work.m, work.k), b = transposed_view(work.b, work.k, work.n),
              c = {CUBLAS_OP_N, work.m == 1 ? work.n : work.c.row_stride};
    if (!moth_dtype_is_float(work.dtype) || work.k == 0 || a.leading == 0 || b.leading == 0 ||
        (work.batch | work.m | work.n | work.k | a.leading | b.leading | c.leading) > INT_MAX)
        return MOTH_OK;
    auto run = work.dtype == MOTH_FLOAT64 ? run_blas<double> : run_blas<float>;
    if (is_aligned(work.bias, 16))
        MOTH_TRY(run(on, work, a, b, c, is_done));
    if (*is_done || !work.bias)
        return MOTH_OK;
    const int64_t shape[] = {work.batch, work.m, work.n}, strides[] = {work.c.batch_stride, c.leading, 1};
    moth_tensor out = tensor_over(work.c.data, work.out_dtype, 3, shape, strides),
                bias = tensor_over(work.bias, work.out_dtype, 1, &work.n);
    out.device = bias.device = on.place;
    MOTH_TRY(assign(on, &out, value_of(&bias)));
    product added = work;
    added.bias = nullptr, added.accumulate = true;
    return run(on, added, a, b, c, is_done);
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
    enum {
        SHORT_DEPTH = 1024
    }; /* up to which the tiles of one multiprocessor take less than a call of cuBLAS */
    divisor across(divide_up(work.n, TILE)), down(divide_up(work.m, TILE));
    int64_t tiles = work.batch * across.size * down.size;
    bool is_done = false;
    if (work.dtype != MOTH_FLOAT32 ||
        divide_up(tiles, on.device.multiprocessors) > SHORT_DEPTH / larger(work.k, 64))
        MOTH_TRY(try_blas(on, work, &is_done));
    if (is_done)
        return MOTH_OK;
    auto kernel = work.dtype == MOTH_FLOAT32        ? multiply_tiles<float, float>
                  : work.dtype == MOTH_FLOAT64      ? multiply_tiles<double>
                  : moth_dtype_is_float(work.dtype) ? multiply_tiles<float>
                                                    : multiply_tiles<uint64_t>;
    return on.launch(kernel, on.blocks_for(tiles), TILE * TILE, work, across, down);
}

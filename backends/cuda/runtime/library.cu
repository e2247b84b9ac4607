/* The CUDA backend, as the library that Moth loads when a script first asks for "cuda". */
#include "cuda/fuse/fuse.cuh"

#include <initializer_list>

static moth_status start(moth_context *context) {
    moth_backend *backend;
    MOTH_TRY(moth_backend_find(context, "cuda", &backend));
    for (const moth_kernel_options *row :
         {cuda_adam_kernels, cuda_attention_kernels, cuda_nest_kernels, cuda_convolution_kernels,
          cuda_index_kernels, cuda_make_kernels, cuda_matmul_kernels, cuda_normalize_kernels,
          cuda_cumsum_kernels, cuda_sort_kernels, cuda_pooling_kernels, cuda_reduce_kernels,
          cuda_softmax_kernels, cuda_transfer_kernels}) {
        for (; row->op; row++)
            MOTH_TRY(moth_kernel_add(context, backend, row));
    }
    MOTH_TRY(cuda_add_pointwise_kernels(context, backend));
    return gpu_add_driver(context, backend);
}

MOTH_LIBRARY(nullptr, start);

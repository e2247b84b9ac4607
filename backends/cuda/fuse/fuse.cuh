/* Loop nests on a GPU. Each is written out as the source of one kernel, which NVRTC compiles. */
#ifndef MOTH_FUSE_CUH
#define MOTH_FUSE_CUH

#include "cuda/runtime/job.cuh"

/* A kernel's one parameter. Addresses, sizes, strides and numbers are here, so that they need no new kernel.
 */
struct nest_arguments {
    enum { MOST = 480 };
    int64_t words[MOST];
    int count = 0; /* that the kernel has */
};

/* Whether NVRTC is there. It is opened on first need. */
bool nvrtc_is_available();

/* Queues the kernel `nest` of this source, which may include special.h and scalar_ops.h, for `count` items.
 * It is compiled unless it is in the GPU's cache. */
moth_status launch_source(const job &on, const char *source, int64_t count, const nest_arguments &arguments);

extern const moth_kernel_options cuda_nest_kernels[];

#endif

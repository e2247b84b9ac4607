/* The CPU backend. */
#ifndef MOTH_CPU_H
#define MOTH_CPU_H

#include "base/build.h"
#include "moth.h"

moth_status cpu_add_backend(moth_context *context, moth_backend **backend);
moth_status cpu_add_kernels(moth_context *context, moth_backend *backend);

#define KERNEL(op, function, data)                                                                           \
    { KEEPS_OP(op) ? (op) : "", IF_KEPT(op, function), IF_KEPT(op, data), IF_KEPT(op, MOTH_SOURCE) }

/* The kernels, by family. Each list ends with an empty row. */
extern const moth_kernel_options cpu_adam_kernels[], cpu_copy_kernels[], cpu_index_kernels[],
    cpu_make_kernels[], cpu_matmul_kernels[], cpu_reduce_kernels[], cpu_order_kernels[],
    cpu_softmax_kernels[], cpu_loss_kernels[], cpu_normalize_kernels[], cpu_convolution_kernels[],
    cpu_pooling_kernels[], cpu_attention_kernels[], cpu_recurrence_kernels[], cpu_linalg_kernels[],
    cpu_fourier_kernels[], cpu_quantized_kernels[];

/* Runs the loop nests of a plan. */
extern const moth_kernel_options cpu_nest_kernel;

/* The error for a dtype that the build has no loops for. */
moth_status cpu_refuse_dtype(const moth_call *call, moth_dtype dtype);

moth_status cpu_add_pointwise_kernels(moth_context *context, moth_backend *backend);

/* The elements in one task. Work is cut up by its size alone, so that any number of threads gives the same
 * bits, and work of one task stays on the caller's thread. */
enum { GRAIN = 1 << 16 };

enum { CACHE_LINE = 64 };

/* One core reads memory almost twice as fast in this many long streams, far apart, as in one. Prefetching
 * within a stream only slows it. */
enum { STREAMS = 8 };

typedef void (*range_work)(const void *data, int64_t start, int64_t end);

/* Calls `work` on ranges of `grain` that together cover 0 to `count`. */
void cpu_for_ranges(const moth_call *call, int64_t count, int64_t grain, range_work work, const void *data);

static inline int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t divide_up(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

#endif

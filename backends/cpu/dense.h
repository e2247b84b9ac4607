/* What the kernels of neural networks share. They work on whole tensors that are contiguous and of the dtype
 * that they compute in, and so copy the rare operand that is not. */
#ifndef MOTH_DENSE_H
#define MOTH_DENSE_H

#include "cpu/simd/loops.h"
#include "strided.h"

/* A tensor's elements, in the order of a strided view of it. */
typedef struct dense {
    char *data;
    moth_dtype dtype;
    int64_t size; /* of an element */
    int64_t count;
    strided tensor;
} dense;

/* `x` with dimension `from` moved to `to`; both count from 0. */
strided strided_moved(const moth_tensor *x, int from, int to);

moth_status dense_read(moth_call *call, strided tensor, moth_dtype dtype, dense *input);

/* As dense_read, for an optional tensor, in whose absence there are `count` zeros or ones. */
moth_status dense_read_or(moth_call *call, const moth_value *given, int64_t count, bool ones,
                          moth_dtype dtype, dense *input);

/* Gives memory for a result, which is in the tensor after dense_finish. */
moth_status dense_start(moth_call *call, strided tensor, moth_dtype dtype, dense *output);
void dense_finish(const moth_call *call, const dense *output);

/* Writes float64 numbers to a tensor. */
void dense_store(const moth_call *call, const moth_tensor *tensor, double *numbers);

static inline void *dense_at(const dense *self, int64_t index) {
    return self->data + index * self->size;
}

/* Of float32 or float64. */
static inline double dense_get(const dense *self, int64_t index) {
    return self->dtype == MOTH_FLOAT32 ? ((float *)self->data)[index] : ((double *)self->data)[index];
}

/* The dtype of the loops of convolution and pooling. */
static inline moth_dtype widest_dtype(moth_dtype dtype) {
    return moth_dtype_is_float(dtype) ? computing_dtype(dtype) : MOTH_INT64;
}

/* How many items, each of `cost` elements, make one task. */
static inline int64_t grain_for(int64_t cost) {
    return cost >= GRAIN ? 1 : GRAIN / (cost + 1) + 1;
}

typedef void (*scratch_work)(const void *data, int64_t index, void *scratch);

/* Calls `work` for each index below `count`, on up to `threads` threads, which each have `bytes` of scratch
 * memory, aligned for vectors. It starts as zeros, since reading stray subnormal numbers can be slow. */
moth_status cpu_for_tasks(moth_call *call, int64_t count, int threads, double bytes, scratch_work work,
                          const void *data);
/* As cpu_for_tasks, for work that reads no scratch memory which it has not written. */
moth_status cpu_for_uncleared_tasks(moth_call *call, int64_t count, int threads, double bytes,
                                    scratch_work work, const void *data);

/* The threads that are worth waking for so many multiplications. */
static inline int threads_for(const moth_call *call, double multiplications) {
    double worth = 1 + multiplications / (4 * GRAIN);
    return worth < moth_call_threads(call) ? (int)worth : moth_call_threads(call);
}

#endif

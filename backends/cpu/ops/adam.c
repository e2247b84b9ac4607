/* Adam's update, in one pass over the parameter. */
#include "cpu/simd/loops.h"
#include "cpu/strided.h"

enum { TENSORS = 4, GRADIENT = 1 };

typedef struct job {
    strided tensors[TENSORS];
    moth_dtype dtype;
    adam_factors factors;
} job;

static void run_range(const void *data, int64_t start, int64_t end) {
    const job *work = data;
    block_buffer buffers[TENSORS];
    void *blocks[TENSORS];
    int direct = 0;
    while (direct < TENSORS &&
           (blocks[direct] = strided_direct(&work->tensors[direct], start, end - start, work->dtype)))
        direct++;
    if (direct == TENSORS) {
        loops->of[work->dtype]->adam(blocks, &work->factors, end - start);
        return;
    }
    for (int64_t count; (count = smaller(BLOCK, end - start)) > 0; start += count) {
        for (int i = 0; i < TENSORS; i++)
            blocks[i] = strided_read(&work->tensors[i], start, count, work->dtype, &buffers[i]);
        loops->of[work->dtype]->adam(blocks, &work->factors, count);
        for (int i = 0; i < TENSORS; i++) {
            if (i != GRADIENT && blocks[i] == &buffers[i])
                strided_scatter(&work->tensors[i], start, count, work->dtype, blocks[i]);
        }
    }
}

static moth_status adam_step(moth_call *call) {
    const moth_value *args = call->args;
    job work = {.dtype = computing_dtype(call->dtype), .factors = adam_factors_of(args)};
    for (int i = 0; i < TENSORS; i++)
        work.tensors[i] = strided_of(args[i].tensor);
    cpu_for_ranges(call, args[0].tensor->numel, GRAIN / 2, run_range, &work);
    return MOTH_OK;
}

const moth_kernel_options cpu_adam_kernels[] = {KERNEL("adam_step_", adam_step, NULL), {0}};

#include "queue.cuh"

#include <cstring>

namespace {

enum {
    FEWEST_NODES = 2,
    USES_BEFORE_GRAPH = 4, /* building one costs as much as fifty launches */
    MOST_PARAMETER_BYTES = 4096 + 16 * queue::MOST_ARGUMENTS,
    MANY_THREADS = 1 << 20 /* such a kernel is sent at once, so that the GPU works while the host goes on */
};

} // namespace

thread_local queue *queue::holding;

cudaError_t queue::launch(const kernel_launch &work) {
    if (holding != this)
        return cudaLaunchKernel(work.kernel, work.grid, work.block, work.values, 0, stream());
    for (int i = 0; i < work.count; i++) {
        values[held_count][i] = memcpy(bytes + held_bytes, work.values[i], work.sizes[i]);
        held_bytes += (work.sizes[i] + 15) & ~(size_t)15;
    }
    held[held_count] = {const_cast<void *>(work.kernel), work.grid, work.block, 0, values[held_count]};
    if (++held_count == MOST_HELD || held_bytes > HELD_BYTES - MOST_PARAMETER_BYTES ||
        (int64_t)work.grid.x * work.grid.y * work.block.x >= MANY_THREADS)
        send();
    return cudaSuccess;
}

void queue::sequence::forget() {
    if (runnable)
        cudaGraphExecDestroy(runnable);
    if (graph)
        cudaGraphDestroy(graph);
    *this = {};
}

void queue::forget_graphs() {
    send();
    for (sequence &each : sequences)
        each.forget();
}

queue::sequence &queue::held_sequence() {
    const void *kernels[MOST_HELD] = {};
    uint64_t hash = 0;
    for (int i = 0; i < held_count; i++)
        hash = hash * 31 + (uintptr_t)(kernels[i] = held[i].func);
    for (sequence &each : sequences) {
        if (each.hash == hash && memcmp(each.kernels, kernels, sizeof kernels) == 0)
            return each;
    }
    sequence &made = sequences[oldest];
    oldest = (oldest + 1) % GRAPHS;
    made.forget();
    made.hash = hash;
    memcpy(made.kernels, kernels, sizeof kernels);
    return made;
}

cudaError_t queue::send_as_graph(sequence &known) {
    cudaError_t error = known.graph ? cudaSuccess : cudaGraphCreate(&known.graph, 0);
    for (int i = 0; i < held_count && error == cudaSuccess; i++) {
        cudaGraphNode_t *node = &known.nodes[i];
        error = known.runnable
                    ? cudaGraphExecKernelNodeSetParams(known.runnable, *node, &held[i])
                    : cudaGraphAddKernelNode(node, known.graph, i ? node - 1 : nullptr, i > 0, &held[i]);
    }
    if (error == cudaSuccess && !known.runnable)
        error = cudaGraphInstantiateWithFlags(&known.runnable, known.graph, 0);
    return error != cudaSuccess ? error : cudaGraphLaunch(known.runnable, own);
}

/* A graph needs memory of its own, and without that the kernels are launched one by one. */
void queue::send() {
    if (held_count >= FEWEST_NODES) {
        sequence &known = held_sequence();
        if (known.uses < USES_BEFORE_GRAPH) {
            known.uses++;
        } else if (send_as_graph(known) == cudaSuccess) {
            held_count = 0;
        } else {
            known.forget();
            cudaGetLastError();
        }
    }
    for (const cudaKernelNodeParams *each = held; each < held + held_count && failure == cudaSuccess; each++)
        failure = cudaLaunchKernel(each->func, each->gridDim, each->blockDim, each->kernelParams, 0, own);
    held_count = 0;
    held_bytes = 0;
}

cudaError_t queue::settle() {
    send();
    cudaError_t first = failure;
    failure = cudaSuccess;
    return first;
}

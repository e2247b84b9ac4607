/* Kernels by their address, and graphs of them. */
#include "emulator.h"

#include <map>
#include <vector>

using namespace emulator;

/* A kernel with a copy of its arguments. */
struct Launch {
    const Kernel *kernel;
    dim3 grid, block;
    std::vector<char> closure;

    explicit Launch(const cudaKernelNodeParams &given)
        : kernel(static_cast<const Kernel *>(given.func)), grid(given.gridDim), block(given.blockDim) {
        char room[MAX_PARAMETER_BYTES + 16];
        closure.assign(room, room + kernel->bind(kernel->function, given.kernelParams, room));
    }

    cudaError_t start(size_t shared_bytes, cudaStream_t stream) const {
        return launch({grid, block, shared_bytes, stream}, kernel->run, closure.data(), closure.size());
    }
};

struct CUgraphNode_st {
    size_t index;
};

struct CUgraph_st {
    std::vector<Launch> launches;
    std::deque<CUgraphNode_st> nodes;
};

int emulated_graph_launches;

const Kernel *emulator::intern(const Kernel &kernel) {
    static std::mutex mutex;
    std::lock_guard<std::mutex> lock(mutex);
    return &(immortal<std::map<const void *, Kernel>>()[kernel.function] = kernel);
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
    return Launch({const_cast<void *>(kernel), grid, block, 0, arguments}).start(shared_bytes, stream);
}

cudaError_t cudaGraphCreate(cudaGraph_t *graph, unsigned /* flags */) {
    *graph = new CUgraph_st();
    return cudaSuccess;
}

cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *before,
                                   size_t count, const cudaKernelNodeParams *launch) {
    if (count != !graph->nodes.empty() || (count && *before != &graph->nodes.back()))
        fault("a node does not wait for the one before it");
    *node = &graph->nodes.emplace_back(CUgraphNode_st{graph->launches.size()});
    graph->launches.emplace_back(*launch);
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph,
                                          unsigned long long /* flags */) {
    *runnable = new CUgraph_st(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t runnable, cudaGraphNode_t node,
                                             const cudaKernelNodeParams *launch) {
    runnable->launches.at(node->index) = Launch(*launch);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
    emulated_graph_launches++;
    cudaError_t error = cudaSuccess;
    for (const Launch &each : runnable->launches)
        error = error ? error : each.start(0, stream);
    return error;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

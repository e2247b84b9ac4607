/* A GPU's stream, and the launches that a plan holds back from it.
 *
 * A launch costs the host about four times what a small kernel costs the GPU. So while a plan runs, its
 * launches are collected, and a sequence of kernels that keeps coming is sent as one CUDA graph, whose nodes
 * get the new grids and arguments. The graphs are built node by node: stream capture would also take in
 * cuBLAS, but makes cudaDeviceSynchronize fail in the host's other threads while it lasts. */
#ifndef MOTH_QUEUE_CUH
#define MOTH_QUEUE_CUH

#include <cstdint>
#include <cuda_runtime.h>

/* A kernel and its arguments, which need last only until it is queued. */
struct kernel_launch {
    const void *kernel;
    dim3 grid, block;
    int count;
    void **values;
    const size_t *sizes;
};

class queue {
  public:
    enum { MOST_ARGUMENTS = 12 };

    /* The one whose launches this thread holds back, or NULL. */
    static thread_local queue *holding;

    /* For any work but a launch, which then runs after all launches so far. */
    cudaStream_t stream() {
        send();
        return own;
    }

    /* For an allocation, which may overtake the held launches. */
    cudaStream_t stream_ahead() const {
        return own;
    }

    void move_to(cudaStream_t next) {
        own = next;
    }

    cudaError_t launch(const kernel_launch &work);

    /* Sends what is held, and gives the first failure of a held launch since the last call. */
    cudaError_t settle();

    /* Before a kernel is unloaded. */
    void forget_graphs();

  private:
    enum { MOST_HELD = 32, HELD_BYTES = 32 << 10, GRAPHS = 128 };

    struct sequence {
        uint64_t hash;
        int uses;
        const void *kernels[MOST_HELD];
        cudaGraph_t graph;
        cudaGraphExec_t runnable;
        cudaGraphNode_t nodes[MOST_HELD];

        void forget();
    };

    void send();
    sequence &held_sequence();
    cudaError_t send_as_graph(sequence &known);

    cudaStream_t own = nullptr; /* CUDA's default one, unless the host has set another */
    cudaError_t failure = cudaSuccess;
    int held_count = 0, oldest = 0;
    size_t held_bytes = 0;
    cudaKernelNodeParams held[MOST_HELD];
    void *values[MOST_HELD][MOST_ARGUMENTS];
    alignas(16) char bytes[HELD_BYTES];
    sequence sequences[GRAPHS] = {};
};

#endif

/* A GPU's memory. It comes from one of CUDA's stream-ordered pools, which keeps what it is given back, and
 * splits and merges it. A call of that costs as much as a launch, so free lists stand before it. */
#ifndef MOTH_ALLOCATOR_CUH
#define MOTH_ALLOCATOR_CUH

#include "moth.h"

#include <cuda_runtime.h>

class allocator {
  public:
    cudaError_t open(int device, int64_t total_bytes);
    /* NULL if memory ran out. */
    void *take(int64_t bytes, cudaStream_t stream);
    void give(void *block, int64_t bytes, cudaStream_t stream);
    /* Gives the cache back to the driver. */
    void empty(cudaStream_t stream);
    /* Empties the cache now, and again at the next `take`, after the collector has run. */
    void make_room(cudaStream_t stream);
    moth_device_memory used();

  private:
    enum { CLASSES = 160 };

    /* The host cannot write into a block, so the list lies outside them. */
    struct free_list {
        void **blocks;
        int count, capacity;
    };

    void *take_from_pool(int64_t size, cudaStream_t stream);
    void trim(int64_t target, cudaStream_t stream);

    bool list_block(void *block, int which);

    int index = 0;
    bool room_wanted = false;
    cudaMemPool_t pool = nullptr;
    free_list lists[CLASSES] = {};
    int64_t listed = 0; /* bytes */
    moth_device_memory counts = {};
};

#endif

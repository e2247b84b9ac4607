/* A GPU's memory. It comes from one of CUDA's stream-ordered pools, which keeps what it is given back, and
 * splits and merges it. A call of that costs as much as a launch, so free lists stand before it. */
#ifndef MOTH_ALLOCATOR_CUH
#define MOTH_ALLOCATOR_CUH

#include "moth.h"
#include "queue.cuh"

class allocator {
  public:
    cudaError_t open(int device, int64_t total_bytes);
    /* NULL if memory ran out. */
    void *take(int64_t bytes, queue &work);
    void give(void *block, int64_t bytes, queue &work);
    /* Gives the cache back to the driver. */
    void empty(queue &work);
    /* Empties the cache now, and again at the next `take`, after the collector has run. */
    void make_room(queue &work);
    moth_device_memory used();

    int64_t capacity() const {
        return counts.total_bytes;
    }

  private:
    enum { CLASSES = 160 };

    /* The host cannot write into a block, so the list lies outside them. */
    struct free_list {
        void **blocks;
        int count, capacity;
    };

    void *take_from_pool(int64_t size, queue &work);
    void trim(int64_t target, queue &work);

    bool list_block(void *block, int which);

    int index = 0;
    bool room_wanted = false;
    cudaMemPool_t pool = nullptr;
    free_list lists[CLASSES] = {};
    int64_t listed = 0; /* bytes */
    moth_device_memory counts = {};
};

#endif

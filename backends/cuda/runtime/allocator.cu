#include "allocator.cuh"

#include "gpu.cuh"

#include <cstdlib>

namespace {

enum { SMALLEST_BITS = 9, LARGEST_LISTED = 1 << 28, LIST_ALLOWANCE = 64 << 20 };

/* Sizes are rounded up to 512, 576, 640 and so on: eight classes for each doubling. */
int class_of(int64_t bytes) {
    if (bytes <= 1 << SMALLEST_BITS)
        return 0;
    int bits = 63 - __builtin_clzll((uint64_t)bytes - 1);
    return (bits - SMALLEST_BITS) * 8 + (int)((bytes - 1) >> (bits - 3)) - 7;
}

int64_t size_of(int which) {
    return (int64_t)(8 + which % 8) << (which / 8 + SMALLEST_BITS - 3);
}

/* Any other block has its exact size, and goes straight back to the pool. With MOTH_CUDA_CACHE=0 all do, so
 * that compute-sanitizer sees an overrun or a use after release. */
bool is_listed(int64_t bytes) {
    static const char *const setting = getenv("MOTH_CUDA_CACHE");
    return bytes <= LARGEST_LISTED && (!setting || setting[0] != '0');
}

} // namespace

cudaError_t allocator::open(int device, int64_t total_bytes) {
    index = device;
    counts.total_bytes = total_bytes;
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = device;
    uint64_t keep_all = UINT64_MAX;
    cudaError_t error = pool ? cudaSuccess : cudaMemPoolCreate(&pool, &properties);
    return error != cudaSuccess ? error
                                : cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_all);
}

/* Gives blocks back to the pool, the largest first, until the lists hold at most `target` bytes. */
void allocator::trim(int64_t target, queue &work) {
    for (int which = CLASSES - 1; which >= 0 && listed > target; which--) {
        for (free_list &list = lists[which]; list.count > 0 && listed > target; listed -= size_of(which))
            failure_of(cudaFreeAsync(list.blocks[--list.count], work.stream()));
    }
}

void allocator::empty(queue &work) {
    current_gpu current(index);
    trim(0, work);
    failure_of(cudaStreamSynchronize(work.stream()));
    failure_of(cudaMemPoolTrimTo(pool, 0));
}

void allocator::make_room(queue &work) {
    empty(work);
    room_wanted = true;
}

/* The lists may hold as much as was ever in use, so that a program whose sizes keep changing does not keep
 * them all. */
void *allocator::take_from_pool(int64_t size, queue &work) {
    current_gpu current(index);
    void *block = nullptr;
    trim(counts.peak_bytes + LIST_ALLOWANCE, work);
    if (!failure_of(cudaMallocFromPoolAsync(&block, (size_t)size, pool, work.stream_ahead())))
        return block;
    empty(work);
    return failure_of(cudaMallocFromPoolAsync(&block, (size_t)size, pool, work.stream_ahead())) ? nullptr
                                                                                                : block;
}

void *allocator::take(int64_t bytes, queue &work) {
    if (bytes > counts.total_bytes - counts.bytes)
        return nullptr;
    if (room_wanted)
        empty(work);
    room_wanted = false;
    int which = class_of(bytes);
    void *block;
    if (is_listed(bytes) && lists[which].count > 0) {
        block = lists[which].blocks[--lists[which].count];
        listed -= size_of(which);
    } else if (!(block = take_from_pool(is_listed(bytes) ? size_of(which) : bytes, work))) {
        return nullptr;
    }
    counts.bytes += bytes;
    counts.peak_bytes = counts.bytes > counts.peak_bytes ? counts.bytes : counts.peak_bytes;
    return block;
}

/* Gives false if the host has no memory for a longer list. */
bool allocator::list_block(void *block, int which) {
    free_list &list = lists[which];
    if (list.count == list.capacity) {
        int capacity = 2 * list.capacity + 8;
        void *grown = realloc(list.blocks, (size_t)capacity * sizeof(void *));
        if (!grown)
            return false;
        list = {(void **)grown, list.count, capacity};
    }
    list.blocks[list.count++] = block;
    listed += size_of(which);
    return true;
}

void allocator::give(void *block, int64_t bytes, queue &work) {
    counts.bytes -= bytes;
    if (is_listed(bytes) && list_block(block, class_of(bytes)))
        return;
    current_gpu current(index);
    failure_of(cudaFreeAsync(block, work.stream()));
}

moth_device_memory allocator::used() {
    uint64_t reserved = 0;
    if (pool)
        failure_of(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemCurrent, &reserved));
    counts.reserved_bytes = (int64_t)reserved;
    return counts;
}

/* Each device's memory is a mapping of its own, which is accessible only while its work runs. All of it is
 * poisoned for AddressSanitizer, but for the very bytes that were asked for, from their allocation to their
 * release in stream order. */
#include "emulator.h"

#include <algorithm>
#include <map>
#include <vector>

#include <sys/mman.h>

struct CUmemPoolHandle_st {
    int device;
    size_t used, reserved, release_threshold;
};

namespace emulator {
namespace {

constexpr size_t ALIGNMENT = 256, RED_ZONE = 256;
constexpr size_t POOL_STEP = 1 << 20;  /* a pool reserves memory in multiples of this */
constexpr size_t PAGE_BYTES = 1 << 21; /* a huge page */
constexpr size_t PINNED_BYTES = 1 << 30;

size_t round_up(size_t bytes, size_t step) {
    return (bytes + step - 1) / step * step;
}

UNCHECKED void fill_with_garbage(void *memory, size_t bytes) {
    for (size_t i = 0; i < (bytes + 7) / 8; i++) /* may spill into the red zone */
        static_cast<uint64_t *>(memory)[i] = GARBAGE;
}

struct Allocation {
    size_t bytes;
    cudaMemPool_t pool;
};

/* Hands out slots whose sizes are powers of two. Each has a red zone at both ends. */
class Arena {
    char *start = nullptr;
    size_t capacity = 0, top = 0;
    bool accessible = false;
    int key = -1;
    std::map<size_t, std::deque<char *>> spare; /* by size; the oldest is reused first */

    static size_t slot_size(size_t bytes) {
        return (size_t)2 << (63 - __builtin_clzll(bytes + 2 * RED_ZONE));
    }

    /* Where the processor has protection keys, a switch costs nothing and is for the calling thread alone.
     * Elsewhere it takes time for each page that has been used, so the pages are huge. */
    void make_switching_cheap() {
        int found = pkey_alloc(0, PKEY_DISABLE_ACCESS);
        if (found >= 0 && pkey_mprotect(start, capacity, PROT_READ | PROT_WRITE, found) == 0)
            key = found;
        else
            madvise(start, capacity, MADV_HUGEPAGE);
    }

  public:
    std::map<const char *, Allocation> live;

    Range range() const {
        return {(uintptr_t)start, capacity};
    }

    void set_accessible(bool wanted) {
        if (!start || accessible == wanted)
            return;
        if (key >= 0 ? pkey_set(key, wanted ? 0 : PKEY_DISABLE_ACCESS)
                     : mprotect(start, capacity, wanted ? PROT_READ | PROT_WRITE : PROT_NONE))
            fault("cannot change the protection of device memory");
        accessible = wanted;
    }

    /* Gives poisoned memory, or null. The first call maps `address_space` bytes. */
    char *take(size_t bytes, size_t address_space, bool of_device) {
        if (!start) {
            void *mapped = mmap(nullptr, address_space + PAGE_BYTES, PROT_NONE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
            if (mapped == MAP_FAILED)
                return nullptr;
            start = static_cast<char *>(mapped) + -(uintptr_t)mapped % PAGE_BYTES;
            capacity = address_space;
            if (of_device)
                make_switching_cheap();
        }
        size_t size = slot_size(bytes);
        std::deque<char *> &slots = spare[size];
        if (slots.empty()) {
            size_t first = round_up(top, std::min(size, PAGE_BYTES));
            if (first + size > capacity)
                return nullptr;
            IF_SANITIZED(__asan_poison_memory_region(start + top, first + size - top));
            slots.push_back(start + first);
            top = first + size;
        }
        char *slot = slots.front();
        slots.pop_front();
        return slot + RED_ZONE;
    }

    void give_back(char *memory, size_t bytes) {
        size_t size = slot_size(bytes);
        IF_SANITIZED(__asan_poison_memory_region(memory, round_up(bytes, 8)));
        if (size >= PAGE_BYTES) /* less would split a page */
            madvise(memory - RED_ZONE, size, MADV_DONTNEED);
        spare[size].push_back(memory - RED_ZONE);
    }

    bool has_allocated(const void *memory, size_t bytes) const {
        auto after = live.upper_bound(static_cast<const char *>(memory));
        if (after == live.begin())
            return false;
        const auto &[first, allocation] = *--after;
        return bytes <= allocation.bytes && (uintptr_t)memory - (uintptr_t)first <= allocation.bytes - bytes;
    }
};

struct Memory {
    Arena devices[MAX_DEVICES], pinned;
    std::deque<CUmemPoolHandle_st> pools;
};

Arena &arena(int device) {
    return immortal<Memory>().devices[device];
}

std::deque<CUmemPoolHandle_st> &pools() {
    return immortal<Memory>().pools;
}

bool is_pool(cudaMemPool_t pool) {
    return std::any_of(pools().begin(), pools().end(), [=](auto &known) { return &known == pool; });
}

size_t unreserved_bytes(int device) {
    size_t bytes = device_bytes();
    for (const CUmemPoolHandle_st &pool : pools())
        bytes -= pool.device == device ? pool.reserved : 0;
    return bytes;
}

void trim(cudaMemPool_t pool, size_t bytes_to_keep) {
    if (bytes_to_keep < pool->reserved)
        pool->reserved = std::min(pool->reserved, round_up(std::max(pool->used, bytes_to_keep), POOL_STEP));
}

void hand_over(char *memory, size_t bytes) {
    IF_SANITIZED(__asan_unpoison_memory_region(memory, bytes));
    fill_with_garbage(memory, bytes);
}

/* Gives -1 for the host. */
int device_of(const void *memory) {
    for (int device = 0; device < MAX_DEVICES; device++)
        if (arena(device).range().holds((uintptr_t)memory))
            return device;
    return -1;
}

void require_on(int device, const char *name, const void *memory, size_t bytes) {
    if (device_of(memory) < 0)
        fault("%s was given host memory where it needs a device's", name);
    if (device_of(memory) != device)
        fault("%s on device %d was given memory of device %d", name, device, device_of(memory));
    if (!arena(device).has_allocated(memory, bytes))
        fault("%s was given %zu bytes that are not within one allocation", name, bytes);
}

bool overlap(Span a, Span b) {
    auto a_start = (uintptr_t)a.start, b_start = (uintptr_t)b.start;
    return a.count && b.count && a_start < b_start + b.count * b.item_size &&
           b_start < a_start + a.count * a.item_size;
}

/* A device of -1 is the host. */
cudaError_t copy(const char *name, void *to, int to_device, const void *from, int from_device, size_t bytes,
                 cudaStream_t stream) {
    stream = find_stream(stream);
    if (!stream)
        return cudaErrorInvalidResourceHandle;
    if (bytes == 0)
        return cudaSuccess;
    for (auto [memory, device] : {std::pair<const void *, int>{to, to_device}, {from, from_device}}) {
        if (device >= 0)
            require_on(device, name, memory, bytes);
        else if (device_of(memory) >= 0)
            fault("%s was given device memory where it needs the host's", name);
    }
    require_apart(name, {{to, bytes, 1}}, {{from, bytes, 1}});
    std::vector<char> staged; /* pageable memory has been read when the call returns */
    if (from_device < 0 && !pinned_memory().holds((uintptr_t)from))
        staged.assign(static_cast<const char *>(from), static_cast<const char *>(from) + bytes);
    enqueue(stream, [=, staged = std::move(staged)] {
        for (int device : {to_device, from_device})
            if (device >= 0)
                open_memory(device);
        memcpy(to, staged.empty() ? from : staged.data(), bytes);
    });
    return cudaSuccess;
}

} // namespace

Range open_memory(int device) {
    arena(device).set_accessible(true);
    return arena(device).range();
}

void close_memory() {
    for (int device = 0; device < MAX_DEVICES; device++)
        arena(device).set_accessible(false);
}

Range pinned_memory() {
    return immortal<Memory>().pinned.range();
}

void trim_pools() {
    for (CUmemPoolHandle_st &pool : pools())
        trim(&pool, pool.release_threshold);
}

void require_apart(const char *name, std::initializer_list<Span> outputs,
                   std::initializer_list<Span> inputs) {
    for (const Span &output : outputs)
        for (const auto &others : {outputs, inputs})
            for (const Span &other : others)
                if (&other != &output && overlap(output, other))
                    fault("%s was given an output that overlaps another argument", name);
}

cudaError_t call_library(const char *name, cudaStream_t stream, std::initializer_list<Span> spans,
                         std::function<void()> work) {
    return enter([&] {
        int device = current_device();
        stream = find_stream(stream);
        if (!stream || stream->device != device)
            return cudaErrorInvalidResourceHandle;
        for (Span span : spans) {
            if (span.count)
                require_on(device, name, span.start, span.count * span.item_size);
            if ((uintptr_t)span.start % std::min<size_t>(span.item_size & -span.item_size, 8))
                fault("%s was given a misaligned address", name);
        }
        enqueue(stream, [device, work = std::move(work)] {
            open_memory(device);
            work();
        });
        return cudaSuccess;
    });
}

cudaError_t call_cub(const char *name, void *storage, size_t &storage_bytes, int64_t items,
                     cudaStream_t stream, std::initializer_list<Span> spans, std::function<void()> work) {
    if (items < 0)
        fault("%s was given a negative count", name);
    size_t needed = 255 + (size_t)items;
    if (!storage) {
        storage_bytes = needed;
        return cudaSuccess;
    }
    if (storage_bytes < needed)
        return enter([] { return cudaErrorInvalidValue; });
    Span temporary = {storage, needed, 1};
    require_apart(name, {temporary}, spans);
    cudaError_t error = call_library(name, stream, {temporary}, [=] { memset(storage, 0x7f, needed); });
    return error != cudaSuccess ? error : call_library(name, stream, spans, std::move(work));
}

} // namespace emulator

using namespace emulator;

cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const cudaMemPoolProps *properties) {
    return enter([&] {
        if (properties->allocType != cudaMemAllocationTypePinned ||
            properties->location.type != cudaMemLocationTypeDevice || !is_device(properties->location.id))
            return cudaErrorInvalidValue;
        pools().push_back({properties->location.id, 0, 0, 0});
        *pool = &pools().back();
        return cudaSuccess;
    });
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void *value) {
    return enter([&] {
        if (!is_pool(pool) || attribute != cudaMemPoolAttrReleaseThreshold)
            return cudaErrorInvalidValue;
        pool->release_threshold = *static_cast<uint64_t *>(value);
        return cudaSuccess;
    });
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void *value) {
    return enter([&] {
        if (!is_pool(pool))
            return cudaErrorInvalidValue;
        *static_cast<uint64_t *>(value) =
            attribute == cudaMemPoolAttrReleaseThreshold ? pool->release_threshold : pool->reserved;
        return cudaSuccess;
    });
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t bytes_to_keep) {
    return enter([&] {
        if (!is_pool(pool))
            return cudaErrorInvalidValue;
        trim(pool, bytes_to_keep);
        return cudaSuccess;
    });
}

cudaError_t cudaMallocFromPoolAsync(void **memory, size_t bytes, cudaMemPool_t pool, cudaStream_t stream) {
    return enter([&] {
        stream = find_stream(stream);
        if (!stream)
            return cudaErrorInvalidResourceHandle;
        if (!is_pool(pool))
            return cudaErrorInvalidValue;
        *memory = nullptr;
        if (bytes == 0)
            return cudaSuccess;
        int device = pool->device;
        size_t limit = pool->reserved + unreserved_bytes(device);
        if (bytes > limit || pool->used + round_up(bytes, ALIGNMENT) > limit)
            return cudaErrorMemoryAllocation;
        if (bytes >= POOL_STEP) /* or queued releases would let the slots pile up */
            finish_all_work();
        char *taken = arena(device).take(bytes, round_up(16 * device_bytes(), PINNED_BYTES), true);
        if (!taken)
            return cudaErrorMemoryAllocation;
        pool->used += round_up(bytes, ALIGNMENT);
        pool->reserved = std::clamp(round_up(pool->used, POOL_STEP), pool->reserved, limit);
        arena(device).live[taken] = {bytes, pool};
        enqueue(stream, [=] {
            open_memory(device);
            hand_over(taken, bytes);
        });
        *memory = taken;
        return cudaSuccess;
    });
}

/* The memory is never freed, and is too little to count. */
cudaError_t cudaMalloc(void **memory, size_t bytes) {
    return enter([&] {
        int device = current_device();
        char *taken = arena(device).take(bytes, round_up(16 * device_bytes(), PINNED_BYTES), true);
        if (!taken)
            return cudaErrorMemoryAllocation;
        arena(device).live[taken] = {bytes, nullptr};
        open_memory(device);
        hand_over(taken, bytes);
        *memory = taken;
        return cudaSuccess;
    });
}

cudaError_t cudaFreeAsync(void *memory, cudaStream_t stream) {
    return enter([&] {
        stream = find_stream(stream);
        if (!stream)
            return cudaErrorInvalidResourceHandle;
        if (!memory)
            return cudaSuccess;
        int device = device_of(memory);
        auto *first = static_cast<char *>(memory);
        if (device < 0 || !arena(device).live.count(first))
            fault("cudaFreeAsync was given an address that is not allocated");
        Allocation allocation = arena(device).live.extract(first).mapped();
        allocation.pool->used -= round_up(allocation.bytes, ALIGNMENT);
        enqueue(stream, [=] { arena(device).give_back(first, allocation.bytes); });
        return cudaSuccess;
    });
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    return enter([&] {
        *free_bytes = unreserved_bytes(current_device());
        *total_bytes = device_bytes();
        return cudaSuccess;
    });
}

/* With unified addressing, every device sees pinned memory at the host's address, whatever the flags. */
cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags) {
    return enter([&] {
        if (flags & ~(cudaHostAllocPortable | cudaHostAllocMapped))
            return cudaErrorInvalidValue;
        Arena &pinned = immortal<Memory>().pinned;
        char *taken = bytes < PINNED_BYTES ? pinned.take(bytes, PINNED_BYTES, false) : nullptr;
        if (!taken)
            return cudaErrorMemoryAllocation;
        pinned.set_accessible(true);
        hand_over(taken, bytes);
        *memory = taken;
        return cudaSuccess;
    });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return enter([&] {
        int to_device = kind == cudaMemcpyDeviceToHost ? -1 : std::max(device_of(to), 0);
        int from_device = kind == cudaMemcpyHostToDevice ? -1 : std::max(device_of(from), 0);
        return copy("cudaMemcpyAsync", to, to_device, from, from_device, bytes, stream);
    });
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t bytes,
                                cudaStream_t stream) {
    return enter([&] {
        if (!is_device(to_device) || !is_device(from_device))
            return cudaErrorInvalidDevice;
        return copy("cudaMemcpyPeerAsync", to, to_device, from, from_device, bytes, stream);
    });
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
    return call_library("cudaMemsetAsync", stream, {{memory, bytes, 1}}, [=] {
        if (bytes)
            memset(memory, value, bytes);
    });
}

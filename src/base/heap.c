#include "heap.h"

#include "os.h"
#include "pool.h"

#include <string.h>

/* Precedes each block that moth_malloc returns. */
typedef struct header {
    _Alignas(16) size_t size; /* with the header */
} header;

static moth_allocator host;
static int64_t limit;
static _Atomic int64_t taken;

void heap_configure(moth_allocator allocator, int64_t max_bytes) {
    host = allocator;
    limit = max_bytes;
}

int64_t heap_bytes(void) {
    return taken;
}

static void *take_once(size_t size, size_t alignment) {
    int64_t before = taken;
    do {
        if (size > (size_t)((limit ? limit : INT64_MAX) - before))
            return NULL;
    } while (!atomic_compare_exchange_weak(&taken, &before, before + (int64_t)size));
    void *memory = host.allocate ? host.allocate(host.data, size, alignment) : os_allocate(size, alignment);
    if (!memory)
        taken -= (int64_t)size;
    return memory;
}

void *heap_take(size_t size, size_t alignment) {
    void *memory = take_once(size, alignment);
    return memory || !pools_empty_caches() ? memory : take_once(size, alignment);
}

void heap_give(void *memory, size_t size) {
    if (host.release)
        host.release(host.data, memory, size);
    else
        os_free(memory);
    taken -= (int64_t)size;
}

void heap_return_pages(void) {
    if (!host.release)
        os_return_pages();
}

void *moth_malloc(size_t size) {
    header *made = size < PTRDIFF_MAX ? heap_take(sizeof *made + size, _Alignof(header)) : NULL;
    if (!made)
        return NULL;
    made->size = sizeof *made + size;
    return made + 1;
}

void *moth_calloc(size_t count, size_t size) {
    size_t total;
    void *memory = __builtin_mul_overflow(count, size, &total) ? NULL : moth_malloc(total);
    return memory ? memset(memory, 0, total) : NULL;
}

void *moth_realloc(void *old, size_t size) {
    void *memory = moth_malloc(size);
    if (memory && old) {
        size_t had = ((header *)old)[-1].size - sizeof(header);
        memcpy(memory, old, had < size ? had : size);
        moth_free(old);
    }
    return memory;
}

void moth_free(void *memory) {
    if (memory)
        heap_give((header *)memory - 1, ((header *)memory)[-1].size);
}

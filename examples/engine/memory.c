#include "memory.h"

#include <stdlib.h>
#include <string.h>

void *memory_allocate(void *owner, size_t size, size_t alignment) {
    account *self = owner;
    void *memory = aligned_alloc(alignment, (size + alignment - 1) / alignment * alignment);
    self->requests++;
    self->bytes += memory ? (long long)size : 0;
    return memory;
}

void memory_release(void *owner, void *memory, size_t size) {
    account *self = owner;
    self->bytes -= memory ? (long long)size : 0;
    free(memory);
}

void *memory_for_lua(void *owner, void *old, size_t old_size, size_t size) {
    void *memory = size ? memory_allocate(owner, size, sizeof(double)) : NULL;
    if (size && !memory)
        return NULL;
    if (old && memory)
        memcpy(memory, old, size < old_size ? size : old_size);
    memory_release(owner, old, old_size);
    return memory;
}

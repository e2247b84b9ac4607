/* The engine's allocator, which keeps an account for each of its users. Any thread may call it. */
#ifndef ENGINE_MEMORY_H
#define ENGINE_MEMORY_H

#include <stddef.h>

typedef struct account {
    _Atomic long long bytes, requests;
} account;

/* These two are a moth_allocator, whose data is an account. */
void *memory_allocate(void *owner, size_t size, size_t alignment);
void memory_release(void *owner, void *memory, size_t size);

/* A lua_Alloc. */
void *memory_for_lua(void *owner, void *old, size_t old_size, size_t size);

#endif

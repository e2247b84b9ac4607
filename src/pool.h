/* The caching allocator, and the count of what is alive. Each context has a pool. Any thread may give a block
 * back, also after the context has gone: the pool stays until its last block returns. */
#ifndef MOTH_POOL_H
#define MOTH_POOL_H

#include "moth.h"

#include <stdatomic.h>

enum { POOL_CLASSES = 200 };

typedef struct pool {
    atomic_bool locked;
    bool closed;
    int64_t blocks; /* given out */
    int64_t held;   /* bytes that the host allocator has given, in use or not */
    int64_t cached; /* the part of `held` that is on the free lists */
    int64_t max_bytes;
    moth_memory used;
    int64_t device_bytes;      /* that its tensors have on devices, less the discount of each */
    _Atomic int64_t in_use;    /* for readers without the lock */
    struct pool *next, **link; /* in the list of all pools */
    void *free_lists[POOL_CLASSES];
} pool;

/* What a block adds to the counts of moth_memory. */
typedef struct charge {
    int64_t tensors, bytes;
} charge;

pool *pool_new(void);
void pool_close(pool *self);
void pool_set_limit(pool *self, int64_t max_bytes);
moth_memory pool_used(pool *self);

/* Returns NULL if the host has no memory, or if the charge would pass the limit. */
void *pool_take(pool *self, size_t size, charge cost);
/* With a NULL block, only takes `cost` off the counts. */
void pool_give(pool *self, void *block, size_t size, charge cost);

/* Gives the cached blocks of all pools back to the host. Says whether there were any. */
bool pools_empty_caches(void);
/* How many tensors are alive in all pools. */
int64_t pools_tensors(void);

/* Notes memory that was taken from a device or, if negative, given back. */
void pool_count_device_bytes(pool *self, int64_t bytes);

/* The collector finishes a cycle for every so many of the bytes in use, or four times the Lua heap if that is
 * more. */
enum { CYCLE_BYTES = 32 << 20 };

static inline int64_t pool_in_use(pool *self) {
    return atomic_load_explicit(&self->in_use, memory_order_relaxed);
}

#endif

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
    int64_t taken; /* the bytes of all the elements that it has ever given out */
    moth_memory used;
    int64_t device_bytes;      /* that its tensors have on devices, less the discount of each */
    _Atomic int64_t in_use;    /* for readers without the lock */
    struct pool *next, **link; /* in the list of all pools */
    int64_t countdown;      /* of work, until the clock is read; only its context's thread has these three */
    double read_at, worked; /* when that was last done; seconds since the cache was last aged */
    void *free_lists[POOL_CLASSES];
    void *idle_lists[POOL_CLASSES]; /* the blocks that have been free since the cache was last aged */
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

/* Gives its cached blocks back to the host. */
void pool_empty(pool *self);

void pool_check_clock(pool *self);

/* Counts an op on so many elements. After each second of work, the blocks that were free throughout that
 * second go back to the host, so a steady loop keeps all that it needs. */
static inline void pool_count_work(pool *self, int64_t elements) {
    enum { OP_ELEMENTS = 512 }; /* which take as long as a call does */
    if (__builtin_expect((self->countdown -= OP_ELEMENTS + elements) < 0, false))
        pool_check_clock(self);
}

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

/* The caching allocator, and the count of what is alive. Each context has a pool, and the pool's owner is
 * whichever thread is using that context. Any thread may call pool_give, also after the context has gone: the
 * pool stays until its last block returns. The other functions of one pool are for its owner.
 *
 * A lock takes a sixth of a small op. So the small blocks that the owner gives back are its spares, which it
 * takes again without one. */
#ifndef MOTH_POOL_H
#define MOTH_POOL_H

#include "moth.h"

#include <stdatomic.h>

enum { POOL_CLASSES = 200, SPARE_CLASSES = 25 /* up to 4,096 bytes */ };

typedef struct pool {
    /* The owner's: */
    moth_memory used; /* but for given_tensors and given_bytes */
    int64_t max_bytes;
    int64_t taken;          /* the bytes of all the elements that it has ever given out */
    int64_t countdown;      /* of work, until the clock is read */
    double read_at, worked; /* when that was last done; seconds since the cache was last aged */
    int64_t spare_room;     /* in bytes */
    void *spares[SPARE_CLASSES];

    _Atomic int64_t given_tensors, given_bytes; /* to pool_give; they are read without the lock */
    _Atomic int64_t device_bytes; /* that its tensors have on devices, less the discount of each */

    atomic_bool locked;
    bool closed;
    int64_t blocks;            /* given out, or spare */
    int64_t held;              /* bytes that the host allocator has given, in use or not */
    int64_t cached;            /* the part of `held` that is on the free lists */
    struct pool *next, **link; /* in the list of all pools */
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
/* pool_give, for the owner. */
void pool_spare(pool *self, void *block, size_t size, charge cost);
/* Moves the spares to the cache, where any thread that runs out of memory can free them. */
void pool_share_spares(pool *self);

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

static inline int64_t pool_host_bytes(pool *self) {
    return self->used.bytes - atomic_load_explicit(&self->given_bytes, memory_order_relaxed);
}

static inline int64_t pool_in_use(pool *self) {
    return pool_host_bytes(self) + atomic_load_explicit(&self->device_bytes, memory_order_relaxed);
}

#endif

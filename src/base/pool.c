#include "pool.h"

#include "heap.h"
#include "os.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(block, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(block, size) ((void)0)
#endif

enum { SMALLEST_BITS = 6, CACHE_LINE = 64, CACHE_ALLOWANCE = 64 << 20, SPARE_BYTES = 8 << 20 };

/* No thread takes this while it has the lock of a pool. */
static os_mutex list_mutex = OS_MUTEX;
static pool *pools;

/* Sizes are rounded up to 64, 80, 96, 112, 128, 160 and so on: four classes for each doubling. */
static inline int class_of(size_t size) {
    if (size <= (size_t)1 << SMALLEST_BITS)
        return 0;
    int bits = 63 - __builtin_clzll(size - 1);
    return (bits - SMALLEST_BITS) * 4 + (int)((size - 1) >> (bits - 2)) - 3;
}

static inline int64_t size_of(int class) {
    return (int64_t)(4 + class % 4) << (class / 4 + SMALLEST_BITS - 2);
}

/* The lock is held for a few instructions, and is contended only when tensors cross threads. */
static inline void lock(pool *self) {
    while (atomic_exchange_explicit(&self->locked, true, memory_order_acquire))
        os_yield();
}

static inline void unlock(pool *self) {
    atomic_store_explicit(&self->locked, false, memory_order_release);
}

/* Adds to a count that changes only under the lock. */
static inline void add_locked(_Atomic int64_t *count, int64_t more) {
    atomic_store_explicit(count, atomic_load_explicit(count, memory_order_relaxed) + more,
                          memory_order_relaxed);
}

static inline void push(void **list, void *block, int class) {
    *(void **)block = *list;
    ASAN_POISON_MEMORY_REGION((void **)block + 1, size_of(class) - sizeof block);
    *list = block;
    (void)class;
}

static void cache(pool *self, void *block, int class) {
    push(&self->free_lists[class], block, class);
    self->cached += size_of(class);
    self->blocks--;
}

/* Under a limit there are no spares, as the limit counts on freeing all of the cache. */
__attribute__((noinline)) void pool_share_spares(pool *self) {
    lock(self);
    for (int class = 0; class < SPARE_CLASSES; class ++) {
        for (void **block; (block = self->spares[class]); cache(self, block, class))
            self->spares[class] = *block;
    }
    unlock(self);
    self->spare_room = self->max_bytes ? 0 : SPARE_BYTES;
}

/* Frees the cached blocks of one set of lists, the largest first, until the pool holds at most `target`
 * bytes. */
static void trim_lists(pool *self, void **lists, int64_t target) {
    for (int class = POOL_CLASSES - 1; class >= 0 && self->held > target; class --) {
        while (lists[class] && self->held > target) {
            void **block = lists[class];
            lists[class] = *block;
            self->held -= size_of(class);
            self->cached -= size_of(class);
            ASAN_UNPOISON_MEMORY_REGION(block, size_of(class));
            heap_give(block, (size_t)size_of(class));
        }
    }
}

__attribute__((noinline)) static void trim(pool *self, int64_t target) {
    trim_lists(self, self->idle_lists, target);
    trim_lists(self, self->free_lists, target);
}

void pool_empty(pool *self) {
    pool_share_spares(self);
    lock(self);
    trim(self, 0);
    unlock(self);
    heap_return_pages();
}

/* A small cache stays, as the blocks that the collector frees come in bursts. */
static void age(pool *self) {
    enum { KEPT_BYTES = 16 << 20 };
    lock(self);
    int64_t before = self->held;
    trim_lists(self, self->idle_lists, self->held - self->cached + KEPT_BYTES);
    for (int class = 0; class < POOL_CLASSES; class ++) {
        if (!self->idle_lists[class]) {
            self->idle_lists[class] = self->free_lists[class];
            self->free_lists[class] = NULL;
        }
    }
    bool is_much = before - self->held > KEPT_BYTES;
    unlock(self);
    if (is_much)
        heap_return_pages();
}

/* A pause is no work, so one reading counts for only part of a second. */
__attribute__((cold, noinline)) void pool_check_clock(pool *self) {
    enum { ELEMENTS_BETWEEN = 1 << 15 };
    double now = os_clock();
    self->worked += now - self->read_at < 0.25 ? now - self->read_at : 0.25;
    self->read_at = now;
    self->countdown = ELEMENTS_BETWEEN;
    if (self->worked >= 1) {
        self->worked = 0;
        age(self);
    }
}

/* The cache may grow to twice the peak, so that a program whose sizes keep changing does not keep them all.
 * The lock is let go meanwhile, as the heap may turn to all pools for room. */
__attribute__((noinline)) static void *take_from_host(pool *self, int64_t size) {
    int64_t allowed = 2 * (self->used.peak_bytes + size) + CACHE_ALLOWANCE;
    if (self->max_bytes && self->max_bytes < allowed)
        allowed = self->max_bytes;
    if (self->cached)
        trim(self, allowed - size);
    self->used.allocations++;
    unlock(self);
    void *block = heap_take((size_t)size, CACHE_LINE);
    if (!block && !self->max_bytes && self->spare_room < SPARE_BYTES) {
        pool_share_spares(self);
        block = heap_take((size_t)size, CACHE_LINE);
    }
    lock(self);
    if (block)
        self->held += size;
    return block;
}

/* What the collector frees has left the processor's cache by then. This fetches as much as a tensor's header.
 */
static inline void prefetch(const char *block) {
    for (int offset = 0; block && offset < 6 << SMALLEST_BITS; offset += 1 << SMALLEST_BITS)
        __builtin_prefetch(block + offset, 1);
}

pool *pool_new(void) {
    pool *self = moth_calloc(1, sizeof(pool));
    if (!self)
        return NULL;
    self->spare_room = SPARE_BYTES;
    os_lock(&list_mutex);
    if ((self->next = pools))
        pools->link = &self->next;
    *(self->link = &pools) = self;
    os_unlock(&list_mutex);
    return self;
}

__attribute__((noinline)) static void destroy(pool *self) {
    os_lock(&list_mutex);
    if ((*self->link = self->next))
        self->next->link = self->link;
    os_unlock(&list_mutex);
    moth_free(self);
}

bool pools_empty_caches(void) {
    bool any = false;
    os_lock(&list_mutex);
    for (pool *each = pools; each; each = each->next) {
        lock(each);
        any |= each->cached > 0;
        trim(each, 0);
        unlock(each);
    }
    os_unlock(&list_mutex);
    return any;
}

int64_t pools_tensors(void) {
    int64_t count = 0;
    os_lock(&list_mutex);
    for (pool *each = pools; each; each = each->next)
        count += pool_used(each).tensors;
    os_unlock(&list_mutex);
    return count;
}

void pool_close(pool *self) {
    pool_share_spares(self);
    lock(self);
    self->closed = true;
    trim(self, 0);
    bool unused = self->blocks == 0;
    unlock(self);
    if (unused)
        destroy(self);
}

void pool_set_limit(pool *self, int64_t max_bytes) {
    self->max_bytes = max_bytes;
    pool_share_spares(self);
    lock(self);
    if (max_bytes)
        trim(self, max_bytes);
    unlock(self);
}

void pool_count_device_bytes(pool *self, int64_t bytes) {
    self->device_bytes += bytes;
}

moth_memory pool_used(pool *self) {
    moth_memory used = self->used;
    used.tensors -= self->given_tensors;
    used.bytes -= self->given_bytes;
    return used;
}

__attribute__((noinline)) static void *take_shared(pool *self, int class, int64_t bytes) {
    if (class >= POOL_CLASSES ||
        (self->max_bytes && bytes && bytes > self->max_bytes - pool_host_bytes(self)))
        return NULL;
    lock(self);
    void **list = self->free_lists[class] ? &self->free_lists[class] : &self->idle_lists[class];
    void **block = *list;
    if (block) {
        *list = *block;
        self->cached -= size_of(class);
        prefetch(*block);
    } else {
        block = take_from_host(self, size_of(class));
    }
    self->blocks += block != NULL;
    unlock(self);
    return block;
}

void *pool_take(pool *self, size_t size, charge cost) {
    int class = class_of(size);
    void **block = class < SPARE_CLASSES ? self->spares[class] : NULL;
    if (__builtin_expect(block != NULL, true)) {
        self->spares[class] = *block;
        self->spare_room += size_of(class);
        prefetch(*block);
    } else if (!(block = take_shared(self, class, cost.bytes))) {
        return NULL;
    }
    ASAN_POISON_MEMORY_REGION(block, size_of(class));
    ASAN_UNPOISON_MEMORY_REGION(block, size < sizeof *block ? sizeof *block : size);
    self->used.tensors += cost.tensors;
    self->used.bytes += cost.bytes;
    self->taken += cost.bytes;
    if (pool_host_bytes(self) > self->used.peak_bytes)
        self->used.peak_bytes = pool_host_bytes(self);
    return block;
}

void pool_spare(pool *self, void *block, size_t size, charge cost) {
    int class = class_of(size);
    if (block && (class >= SPARE_CLASSES || size_of(class) > self->spare_room)) {
        pool_give(self, block, size, cost);
        return;
    }
    self->used.tensors -= cost.tensors;
    self->used.bytes -= cost.bytes;
    if (block) {
        push(&self->spares[class], block, class);
        self->spare_room -= size_of(class);
    }
}

__attribute__((noinline)) void pool_give(pool *self, void *block, size_t size, charge cost) {
    lock(self);
    add_locked(&self->given_tensors, cost.tensors);
    add_locked(&self->given_bytes, cost.bytes);
    if (block)
        cache(self, block, class_of(size));
    if (self->closed)
        trim(self, 0);
    bool unused = self->closed && self->blocks == 0;
    unlock(self);
    if (unused)
        destroy(self);
}

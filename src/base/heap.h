/* The one way to the host's allocator, and the count of what it has given. moth_malloc and its like are here.
 */
#ifndef MOTH_HEAP_H
#define MOTH_HEAP_H

#include "moth.h"

/* Only while the heap is empty. An allocator without functions is the C library's, and 0 is no limit. */
void heap_configure(moth_allocator allocator, int64_t max_bytes);

/* What has been taken and not given back. */
int64_t heap_bytes(void);

/* For a caller that remembers the size. NULL if the host or the limit refuses. */
void *heap_take(size_t size, size_t alignment);
void heap_give(void *memory, size_t size);

/* After much has been given: has the C library pass it on to the system, unless the host has its own
 * allocator. */
void heap_return_pages(void);

#endif

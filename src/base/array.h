/* Arrays that grow. */
#ifndef MOTH_ARRAY_H
#define MOTH_ARRAY_H

#include "moth.h"

#include <string.h>

/* `items` is the address of the array's pointer. New room is zeroed. */
static inline bool array_grow(void *items, int *capacity, int needed, size_t item_size) {
    if (needed > 1 << 29)
        return false;
    int size = needed < 8 ? 16 : 2 * needed;
    char *array;
    memcpy(&array, items, sizeof array);
    array = moth_realloc(array, (size_t)size * item_size);
    if (!array)
        return false;
    memset(array + (size_t)*capacity * item_size, 0, (size_t)(size - *capacity) * item_size);
    memcpy(items, &array, sizeof array);
    *capacity = size;
    return true;
}

/* Makes room for `needed` items. Gives false, and changes nothing, if memory ran out. */
#define ARRAY_RESERVE(items, capacity, needed)                                                               \
    ((needed) <= (capacity) || array_grow(&(items), &(capacity), needed, sizeof(__typeof__(*(items)))))

#endif

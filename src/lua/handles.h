/* Lua holds a tensor by a handle: a slot's index and its generation, in one number. A freed slot moves to its
 * next generation, so a stale handle finds nothing. The slots of a scope form a ring through a slot of its
 * own, whose index names the scope. */
#ifndef MOTH_HANDLES_H
#define MOTH_HANDLES_H

#include "base/build.h"
#include "moth.h"

/* A handle stays under 2^51, up to which Lua's bit.band is exact. */
enum { INDEX_BITS = 26, GENERATION_BITS = 24 };

typedef struct slot {
    moth_tensor *tensor;     /* NULL in a free slot, and in a scope's own */
    uint32_t generation;     /* from 1 */
    bool unowned;            /* its Lua object is not in the table of owners, so only its scope frees it */
    uint32_t scope;          /* in a scope's own slot: how many unowned tensors the scope has had */
    uint32_t previous, next; /* `next` also links the free slots */
} slot;

typedef struct handles {
    slot *slots; /* slot 0 stands for "none" */
    int count, capacity;
    uint32_t first_free;
    int scopes;        /* how many are open */
    struct pool *pool; /* of the state's context */
} handles;

/* Adding 2^52 puts a whole number in the low bits of a double. Any number that is out of range has other high
 * bits, and so matches no generation. */
static inline uint64_t handle_bits(double handle) {
    union {
        double real;
        uint64_t bits;
    } origin = {0x1p52}, shifted = {0x1p52 + handle};
    return shifted.bits - origin.bits;
}

static inline uint32_t handle_index(double handle) {
    return handle_bits(handle) & ((1 << INDEX_BITS) - 1);
}

/* NULL if the tensor was freed. */
static inline moth_tensor *handles_get(const handles *self, double handle) {
    uint32_t index = handle_index(handle);
    if (index >= (uint32_t)self->count || self->slots[index].generation != handle_bits(handle) >> INDEX_BITS)
        return NULL;
    return self->slots[index].tensor;
}

/* Makes sure of a free slot. Gives false if memory or indices ran out. */
bool handles_grow(handles *self);

static inline bool handles_reserve(handles *self) {
    return self->first_free || handles_grow(self);
}

/* Gives a tensor a handle, after handles_reserve. Takes over the reference; `scope` may be 0. */
double handles_add(handles *self, moth_tensor *held, uint32_t scope);
/* As handles_add, for an unowned tensor. Gives 0, and adds nothing, if the scope has had too many. */
double handles_add_unowned(handles *self, moth_tensor *held, uint32_t scope);

void handles_free(handles *self, uint32_t index);
/* Moves a tensor to another scope, or to none. Its Lua object must be in the table of owners. */
void handles_move(handles *self, uint32_t index, uint32_t scope);

/* Gives 0 if memory ran out. */
uint32_t handles_open_scope(handles *self);
/* Frees a scope's tensors; and then the scope too. */
void handles_empty_scope(handles *self, uint32_t scope);
void handles_close_scope(handles *self, uint32_t scope);

void handles_destroy(handles *self);

#endif

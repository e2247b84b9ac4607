#include "handles.h"

#include "base/array.h"
#include "core/tensor.h"

bool handles_grow(handles *self) {
    int index = self->count ? self->count : 1;
    if (index == 1 << INDEX_BITS || !ARRAY_RESERVE(self->slots, self->capacity, index + 1))
        return false;
    self->slots[index].generation = 1;
    self->first_free = (uint32_t)index;
    self->count = index + 1;
    return true;
}

static inline uint32_t take_slot(handles *self) {
    uint32_t index = self->first_free;
    self->first_free = self->slots[index].next;
    return index;
}

/* A slot whose generations are used up is never given out again. */
static inline void give_slot(handles *self, uint32_t index) {
    slot *freed = &self->slots[index];
    freed->tensor = NULL;
    if (++freed->generation >> GENERATION_BITS == 0) {
        freed->next = self->first_free;
        self->first_free = index;
    }
}

static inline void join(slot *slots, uint32_t index, uint32_t scope) {
    slots[index].scope = scope;
    slots[index].unowned = false;
    if (scope) {
        slots[index].previous = scope;
        slots[index].next = slots[scope].next;
        slots[slots[scope].next].previous = index;
        slots[scope].next = index;
    }
}

static inline void part(slot *slots, uint32_t index) {
    if (slots[index].scope) {
        slots[slots[index].previous].next = slots[index].next;
        slots[slots[index].next].previous = slots[index].previous;
    }
}

double handles_add(handles *self, moth_tensor *held, uint32_t scope) {
    uint32_t index = take_slot(self);
    self->slots[index].tensor = held;
    join(self->slots, index, scope);
    return (double)((int64_t)self->slots[index].generation << INDEX_BITS | index);
}

double handles_add_unowned(handles *self, moth_tensor *held, uint32_t scope) {
    enum { MOST_UNOWNED = 4096 }; /* after so many, the collector may free a long scope's garbage */
    if (self->slots[scope].scope == MOST_UNOWNED)
        return 0;
    uint32_t index = self->first_free;
    double handle = handles_add(self, held, scope);
    self->slots[scope].scope++;
    self->slots[index].unowned = true;
    return handle;
}

FLATTEN void handles_free(handles *self, uint32_t index) {
    moth_tensor *held = self->slots[index].tensor;
    part(self->slots, index);
    give_slot(self, index);
    tensor_release(self->pool, held);
}

void handles_move(handles *self, uint32_t index, uint32_t scope) {
    part(self->slots, index);
    join(self->slots, index, scope);
}

uint32_t handles_open_scope(handles *self) {
    if (!handles_reserve(self))
        return 0;
    uint32_t scope = take_slot(self);
    self->slots[scope].previous = self->slots[scope].next = scope;
    self->slots[scope].scope = 0;
    self->scopes++;
    return scope;
}

FLATTEN void handles_empty_scope(handles *self, uint32_t scope) {
    for (uint32_t index = self->slots[scope].next, next; index != scope; index = next) {
        next = self->slots[index].next;
        tensor_release(self->pool, self->slots[index].tensor);
        give_slot(self, index);
    }
    self->slots[scope].previous = self->slots[scope].next = scope;
    self->slots[scope].scope = 0;
}

void handles_close_scope(handles *self, uint32_t scope) {
    handles_empty_scope(self, scope);
    give_slot(self, scope);
    self->scopes--;
}

void handles_destroy(handles *self) {
    for (int index = 1; index < self->count; index++)
        moth_tensor_release(self->slots[index].tensor);
    moth_free(self->slots);
    *self = (handles){0};
}

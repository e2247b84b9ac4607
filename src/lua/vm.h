/* Two facts that the FFI entry needs, and that LuaJIT tells only a lua_CFunction: which thread is running,
 * and whether its stack has room. They lie in structs whose layout is private, so start-up searches for them.
 * If it does not find both, handlers are entered through a lua_CFunction, which takes longer. */
#ifndef MOTH_VM_H
#define MOTH_VM_H

#include <lua.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct vm {
    lua_State *const *running; /* in the global state; NULL if it was not found */
    int stack_size_at;         /* where in a thread its stack's size is, in words of 32 bits */
} vm;

/* May raise. */
vm vm_probe(lua_State *L);

/* Only under the FFI. NULL if it is not known. */
static inline lua_State *vm_running(const vm *self) {
    return self->running ? *self->running : NULL;
}

/* Whether the stack of the thread that vm_running gave is far from LuaJIT's limit of 65,500 slots. */
static inline bool vm_has_room(const vm *self, const lua_State *thread) {
    return ((const uint32_t *)thread)[self->stack_size_at] < 40000;
}

#endif

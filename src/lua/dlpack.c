/* DLPack for scripts. The other half is lua/internal/dlpack.lua. Each takes a void *[1] as `pointer_box`. */
#include "bridge.h"

/* to_dlpack(t, versioned, pointer_box) */
static int to_dlpack(lua_State *L) {
    bridge *self = bridge_of(L);
    moth_tensor *x = &values_check_elements(L, self, 1, "to_dlpack")->public;
    void *box = (void *)lua_topointer(L, 3);
    moth_status status = lua_toboolean(L, 2) ? moth_tensor_to_dlpack_versioned(self->context, x, box)
                                             : moth_tensor_to_dlpack(self->context, x, box);
    return status == MOTH_OK ? 0 : bridge_raise(L);
}

/* from_dlpack(pointer_box, versioned). Room for the handle comes first, as a failure must leave the pointer
 * with the caller. */
static int from_dlpack(lua_State *L) {
    bridge *self = bridge_of(L);
    void *managed = *(void *const *)lua_topointer(L, 1);
    moth_value made = {MOTH_KIND_TENSOR};
    bridge_check(L, mode_stacks_update(L, self));
    if (!handles_reserve(&self->handles))
        return BRIDGE_NO_MEMORY(L, self);
    moth_status status = lua_toboolean(L, 2)
                             ? moth_tensor_from_dlpack_versioned(self->context, managed, &made.tensor)
                             : moth_tensor_from_dlpack(self->context, managed, &made.tensor);
    return status == MOTH_OK && values_push(L, self, &made) == MOTH_OK ? 1 : bridge_raise(L);
}

const luaL_Reg dlpack_functions[] = {{"to_dlpack", to_dlpack}, {"from_dlpack", from_dlpack}, {0}};

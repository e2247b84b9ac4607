/* Tells Lua what native libraries have registered. The Lua half is lua/internal/plugins.lua. */
#include "bridge.h"
#include "core/call.h"
#include "core/object.h"
#include "core/shared_keys.h"

/* Lua sets `on_change` once it has started. */
void libraries_catch_up(lua_State *L, bridge *self) {
    lua_getfield(L, UP_SHARED, "on_change");
    if (lua_isnil(L, -1) || self->catching_up) {
        lua_pop(L, 1);
        return;
    }
    unsigned version = registry_version & ~1U; /* a change that is under way is looked at again */
    self->catching_up = true;
    int failed = lua_pcall(L, 0, 0, 0);
    self->catching_up = false;
    if (failed)
        lua_error(L);
    self->version = version;
}

static int catch_up(lua_State *L) {
    bridge *self = bridge_of(L);
    if (libraries_have_changed(self))
        libraries_catch_up(L, self);
    return 0;
}

static int load_library(lua_State *L) {
    bridge *self = bridge_of(L);
    const char *path = luaL_checkstring(L, 1);
    lua_State *outer = self->calling_thread;
    self->calling_thread = L;
    moth_status status = moth_load_library(self->context, path);
    self->calling_thread = outer;
    if (status != MOTH_OK)
        return BRIDGE_FAIL(L, self, "load_library: %s", moth_error(self->context));
    return catch_up(L);
}

static void append(lua_State *L) {
    lua_rawseti(L, -2, (int)lua_objlen(L, -2) + 1);
}

/* Lists the native keys, removed ones too, from the oldest. */
static int shared_keys(lua_State *L) {
    lua_newtable(L);
    for (key *each = shared_key_first(); each; each = each->next) {
        lua_createtable(L, 0, 4);
        set_string(L, "name", each->name);
        set_string(L, "kind", key_kind_names[each->kind]);
        const key *root = each;
        while (root->parent)
            root = root->parent;
        set_boolean(L, "is_low", root->kind == KEY_AUTOGRAD);
        set_boolean(L, "removed", each->removed);
        set_address(L, "address", each);
        append(L);
    }
    return 1;
}

/* Lists the ops that native libraries have now. */
static int library_ops(lua_State *L) {
    lua_newtable(L);
    const moth_op *op;
    for (int i = 0; (op = op_shared(i)); i++) {
        if (op->builtin || op->removed)
            continue;
        push_op(L, op);
        set_string(L, "source", source_text(op->source));
        append(L);
    }
    return 1;
}

static int has_composite(lua_State *L) {
    lua_pushboolean(L, implementation_find(check_op(L, bridge_of(L), 1)->symbol, NULL) != NULL);
    return 1;
}

static void append_entry(lua_State *L, const char *how, const char *source) {
    lua_createtable(L, 0, 2);
    set_string(L, "how", how);
    set_string(L, "source", source_text(source));
    append(L);
}

static void append_implementations(lua_State *L, const symbol *name, const void *owner, const char *how) {
    for (const implementation *each = name->newest; each; each = each->older) {
        if (each->owner == owner)
            append_entry(L,
                         !each->function    ? "fallthrough"
                         : each->is_handler ? how
                                            : "kernel",
                         each->source);
    }
}

/* implementations(id, key, with_fallbacks) lists a key's native kernels and handlers for an op, or without a
 * key the op's native composites. The first one wins. */
static int implementations(lua_State *L) {
    const moth_op *op = check_op(L, bridge_of(L), 1);
    const key *of = optional_key_at(L, 2);
    const moth_backend *backend = of ? of->backend : NULL;
    bool with_fallbacks = lua_toboolean(L, 3);
    lua_newtable(L);
    append_implementations(L, op->symbol, of ? implementation_owner(of) : NULL, of ? "handler" : "composite");
    if (backend && !lua_objlen(L, -1) && backend->loaded && call_has_kernel(backend, op)) {
        const implementation *kernel = kernel_find(backend, op);
        append_entry(L, "kernel", kernel ? kernel->source : op->source);
    } else if (backend && !lua_objlen(L, -1) && with_fallbacks && call_may_use_host(backend, op) &&
               !implementation_find(&symbol_of_fallbacks, backend) &&
               !implementation_find(op->symbol, NULL)) {
        append_entry(L, "fallback", kernel_find(device_default()->backend, op)->source);
    }
    if (of && with_fallbacks)
        append_implementations(L, &symbol_of_fallbacks, implementation_owner(of), "fallback");
    return 1;
}

/* namespace_owner(name) returns where the native library that owns it was added, or nil. */
static int namespace_owner(lua_State *L) {
    const char *name = luaL_checkstring(L, 1);
    registry_lock();
    const char *source = registry_owner(name);
    registry_unlock();
    lua_pushstring(L, source);
    return 1;
}

/* class_of(value) returns the name of an object's class, or nil for any other value. */
static int class_of(lua_State *L) {
    const moth_object *object = object_at(L, 1);
    lua_pushstring(L, object ? object->type->name : NULL);
    return 1;
}

const luaL_Reg library_functions[] = {
    {"catch_up", catch_up},
    {"load_library", load_library},
    {"shared_keys", shared_keys},
    {"library_ops", library_ops},
    {"has_composite", has_composite},
    {"implementations", implementations},
    {"namespace_owner", namespace_owner},
    {"class_of", class_of},
    {0},
};

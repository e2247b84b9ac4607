/* Opens and closes the module `moth`: makes the bridge, and loads the Lua modules embedded in the library. */
#include "bridge.h"
#include "core/host.h"
#include "scripts.h"

#include <string.h>

static const char REGISTRY_NAME[] = "moth";

/* Tells moth_open that memory ran out, since raising an error again by lua_error loses LUA_ERRMEM. */
static _Thread_local bool no_memory;

int bridge_raise(lua_State *L) {
    const bridge *self = bridge_of(L);
    no_memory |= self->context->out_of_memory;
    lua_settop(L, 0);
    lua_getfield(L, UP_SHARED, "raised");
    lua_pushboolean(L, false);
    lua_setfield(L, UP_SHARED, "raised");
    if (self->raised_at == self->context->failures)
        return lua_error(L); /* a script's own error has come back through native code */
    lua_getfield(L, UP_SHARED, "raise");
    lua_pushliteral(L, "%s");
    lua_pushstring(L, moth_error(self->context));
    lua_call(L, 2, 0);
    return 0;
}

void bridge_push_finalizer(lua_State *L, lua_CFunction finalizer) {
    lua_createtable(L, 1, 2);
    lua_pushvalue(L, UP_BRIDGE);
    lua_pushcclosure(L, finalizer, 1);
    lua_setfield(L, -2, "__release");
    lua_getfield(L, UP_SHARED, "finalize");
    lua_setfield(L, -2, "__gc");
}

void *bridge_push_userdata(lua_State *L, size_t size, const char *type, lua_CFunction finalizer) {
    void *made = memset(lua_newuserdata(L, size), 0, size);
    luaL_getmetatable(L, type);
    if (lua_isnil(L, -1)) {
        lua_pop(L, 1);
        bridge_push_finalizer(L, finalizer);
        lua_pushvalue(L, -1);
        lua_setfield(L, LUA_REGISTRYINDEX, type);
    }
    lua_setmetatable(L, -2);
    return made;
}

/* The bridge's memory outlasts this finalizer, as Lua frees no userdata until all finalizers have run. */
static int close_bridge(lua_State *L) {
    bridge *self = lua_touserdata(L, 1);
    handles_destroy(&self->handles);
    values_free_all(self);
    while (self->key_count > 0)
        key_release(self->keys[--self->key_count]);
    moth_free(self->keys);
    moth_context_free(self->context);
    self->context = NULL;
    return 0;
}

static bridge *push_bridge(lua_State *L) {
    bridge *self = lua_newuserdata(L, sizeof *self);
    *self = (bridge){.thread = L, .owners_room = 1 << 14};
    lua_createtable(L, 1, 1);
    lua_pushthread(L);
    lua_rawseti(L, -2, 1);
    lua_pushcfunction(L, close_bridge);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
    self->context = moth_context_new();
    if (!self->context || moth_op_find(self->context, "empty", &self->empty) != MOTH_OK ||
        moth_op_find(self->context, "to", &self->to) != MOTH_OK) {
        no_memory = true;
        luaL_error(L, "moth: out of memory while starting");
        __builtin_unreachable();
    }
    self->main_thread = lua_pushthread(L) ? L : NULL;
    lua_pop(L, 1);
    if (IS_FOR_SPEED)
        self->vm = vm_probe(L);
    self->handles.pool = self->context->pool;
    reentry_open(self);
    return self;
}

static void push_weak_table(lua_State *L, const char *mode, int room) {
    lua_createtable(L, room, 0);
    lua_createtable(L, 0, 1);
    set_string(L, "__mode", mode);
    lua_setmetatable(L, -2);
}

/* Lua gets addresses rather than symbols, so the binding works when it is linked statically, and declares
 * nothing in the state's one FFI namespace. */
static void push_ffi_functions(lua_State *L) {
    static const struct {
        const char *name, *type;
        void *address;
    } functions[] = {
#define ROW(name, result, ...) {#name, #result " (*)(" #__VA_ARGS__ ")", (void *)ffi_##name},
        FFI_FUNCTIONS(ROW)
#undef ROW
    };
    lua_newtable(L);
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        lua_createtable(L, 0, 2);
        set_string(L, "type", functions[i].type);
        set_address(L, "address", functions[i].address);
        lua_setfield(L, -2, functions[i].name);
    }
}

/* Pushes the table `constants`. The names are one string, as a pointer to each would need a relocation. */
static void push_constants(lua_State *L) {
    // clang-format off
#define CONSTANTS(X) FFI_CONSTANTS(X) \
    X(ROUTE_NATIVE,) X(ROUTE_HANDLER,) X(ROUTE_FALLBACK,) X(ROUTE_COMPOSITE,) X(ROUTE_LIBRARY,) \
    X(HANDLER_NONE,) X(HANDLER_SCRIPT,) X(HANDLER_FALLTHROUGH,) X(INDEX_BITS,)
    // clang-format on
#define NAME(constant, value) #constant "\0"
#define VALUE(constant, value) constant,
    static const int16_t values[] = {CONSTANTS(VALUE)};
    const int16_t *value = values;
    lua_createtable(L, 0, sizeof values / sizeof *values);
    for (const char *name = CONSTANTS(NAME); *name; name += strlen(name) + 1)
        set_integer(L, name, *value++);
}

static const luaL_Reg *const files[] = {
#ifndef BUILD_LEFT_OUT_MODULES
    file_functions,
#endif
#ifndef BUILD_WITHOUT_GRAPHS
    graph_functions,
    compiled_functions,
    loop_functions,
#endif
    call_functions,
    definition_functions,
    device_functions,
    dlpack_functions,
    pinning_functions,
    generator_functions,
    infer_functions,
    memory_functions,
    meter_functions,
    table_functions,
    tensor_functions,
    stack_functions,
    mode_stack_functions,
    library_functions,
    reentry_functions,
    result_functions,
    NULL};

static int open_native(lua_State *L) {
    enum { BRIDGE = 1, MODULE, TENSOR, HANDLE_NAME, OWNERS, HANDLER_TABLES, CALLS };
    static const char *const exported[] = {[BRIDGE] = "bridge",
                                           [TENSOR] = "Tensor",
                                           [OWNERS] = "owners",
                                           [HANDLER_TABLES] = "handler_tables",
                                           [CALLS] = "calls"};
    lua_settop(L, 0);
    luaL_checkstack(L, 3 * UPVALUES, "opening moth");
    bridge *self = push_bridge(L);
    lua_newtable(L);
    lua_newtable(L);
    self->tensor_metatable = lua_topointer(L, TENSOR);
    lua_pushliteral(L, "_handle");
    push_weak_table(L, "v", self->owners_room);
    push_weak_table(L, "v", 0);
    lua_newtable(L);
    push_weak_table(L, "kv", 0);
    push_weak_table(L, "v", 0);
    lua_newtable(L);
    lua_pushliteral(L, "_base");
    for (int i = 0; files[i]; i++) {
        for (const luaL_Reg *each = files[i]; each->name; each++) {
            for (int upvalue = 1; upvalue <= UPVALUES; upvalue++)
                lua_pushvalue(L, upvalue);
            lua_pushcclosure(L, each->func, UPVALUES);
            lua_setfield(L, MODULE, each->name);
        }
    }
    for (int i = BRIDGE; i <= CALLS; i++) {
        if (exported[i]) {
            lua_pushvalue(L, i);
            lua_setfield(L, MODULE, exported[i]);
        }
    }
    luaL_newmetatable(L, OBJECT_METATABLE);
    lua_pushcfunction(L, pinning_collect_object);
    lua_setfield(L, -2, "__release");
    lua_setfield(L, MODULE, "Object");
    push_ffi_functions(L);
    lua_setfield(L, MODULE, "ffi");
    push_constants(L);
    lua_setfield(L, MODULE, "constants");
    lua_settop(L, MODULE);
    /* These two are set under native frames, where Lua must not run out of memory. */
    set_boolean(L, "raised", false);
    set_boolean(L, "guest", false);
    set_string(L, "version", MOTH_VERSION);
    set_address(L, "int64_address", &self->int64);
#ifdef BUILD_LEFT_OUT_MODULES
    set_string(L, "left_out_modules", BUILD_LEFT_OUT_MODULES);
    set_string(L, "left_out_composites", BUILD_LEFT_OUT_COMPOSITES);
#endif
    lua_pushvalue(L, MODULE);
    lua_setfield(L, LUA_REGISTRYINDEX, NATIVE_MODULE);
    return 1;
}

/* luaL_loadbuffer, for `size` of a script's unpacked bytes. The state's allocator is called directly, so that
 * nothing raises. */
static int load_packed(lua_State *L, const script *which, size_t first, size_t size) {
    void *heap;
    lua_Alloc allocate = lua_getallocf(L, &heap);
    char *start = allocate(heap, NULL, 0, first + size), *out = start;
    if (!start) {
        lua_pushliteral(L, "not enough memory");
        return LUA_ERRMEM;
    }
    for (const unsigned char *in = which->tokens; out < start + first + size;) {
        size_t token = *in++, count = token + 1;
        if (token < PACK_FAR) {
            memcpy(out, in, count);
            in += count;
        } else {
            bool is_near = token >= PACK_NEAR;
            count = PACK_SHORTEST + (is_near ? token >> 4 & 7 : token - PACK_FAR);
            memcpy(out, out - (in[0] | (is_near ? token & 15 : in[1]) << 8), count);
            in += is_near ? 1 : 2;
        }
        out += count;
    }
    int outcome = luaL_loadbuffer(L, start + first, size, which->chunk_name);
    allocate(heap, start, first + size, 0);
    return outcome;
}

/* Bytecode spares start-up the parser. A LuaJIT that is unlike the one that built it refuses it, and gets the
 * text. */
static int run_script(lua_State *L, const script *which) {
    int outcome = load_packed(L, which, 0, which->bytecode_size);
    if (outcome && which->text_size)
        outcome = load_packed(L, which, which->bytecode_size, which->text_size);
    if (!outcome && !(outcome = lua_pcall(L, 0, 1, 0)))
        return 1;
    /* `require` would never again try a module that has failed, if only for want of memory or stack. */
    lua_getfield(L, LUA_REGISTRYINDEX, "_LOADED");
    lua_pushnil(L);
    lua_setfield(L, -2, which->module);
    lua_pop(L, 1);
    no_memory |= outcome == LUA_ERRMEM;
    return lua_error(L);
}

static int load_script(lua_State *L) {
    return run_script(L, lua_touserdata(L, lua_upvalueindex(1)));
}

static int start(lua_State *L) {
    static const char *const needed[] = {"require", "string", "table", "math", "bit", "jit", "debug", NULL};
    for (int i = 0; needed[i]; i++, lua_pop(L, 1)) {
        lua_getglobal(L, needed[i]);
        if (lua_isnil(L, -1))
            return luaL_error(L, "moth: the state has no '%s'; open LuaJIT's libraries first", needed[i]);
    }
    const script *init = NULL;
    luaL_findtable(L, LUA_REGISTRYINDEX, "_PRELOAD", 0);
    for (const script *each = embedded_scripts; each->module; each++) {
        if (strcmp(each->module, "moth") == 0) {
            init = each;
            continue;
        }
        lua_pushlightuserdata(L, (void *)each);
        lua_pushcclosure(L, load_script, 1);
        lua_setfield(L, -2, each->module);
    }
    lua_pushcfunction(L, open_native);
    lua_setfield(L, -2, NATIVE_MODULE);
    if (!init)
        return luaL_error(L, "moth: the library was built without its Lua modules");
    run_script(L, init);
    lua_pushvalue(L, -1);
    lua_setfield(L, LUA_REGISTRYINDEX, REGISTRY_NAME);
    return 1;
}

/* Drops `moth` and `moth.*` from the table on top of the stack, without allocating. */
static void drop_modules(lua_State *L) {
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        const char *name = lua_type(L, -2) == LUA_TSTRING ? lua_tostring(L, -2) : "";
        if (strcmp(name, "moth") == 0 || strncmp(name, "moth.", 5) == 0) {
            lua_pushvalue(L, -2);
            lua_pushnil(L);
            lua_rawset(L, -5);
        }
    }
}

/* A state has one runtime, however often the module is opened. A start that fails leaves no module behind, so
 * that the next may succeed. */
int luaopen_moth(lua_State *L) {
    lua_getfield(L, LUA_REGISTRYINDEX, REGISTRY_NAME);
    if (lua_istable(L, -1))
        return 1;
    luaL_findtable(L, LUA_REGISTRYINDEX, "_LOADED", 0);
    lua_pushcfunction(L, start);
    int outcome = lua_pcall(L, 0, 1, 0);
    if (outcome == 0)
        return 1;
    lua_insert(L, -2);
    drop_modules(L);
    lua_pushvalue(L, LUA_REGISTRYINDEX);
    drop_modules(L);
    lua_pop(L, 2);
    no_memory |= outcome == LUA_ERRMEM;
    return lua_error(L);
}

/* Clears `require`'s in-progress mark first, as Moth may itself require the module while it starts. */
int scripts_open(lua_State *L, const char *module) {
    luaL_findtable(L, LUA_REGISTRYINDEX, "_LOADED", 0);
    lua_pushnil(L);
    lua_setfield(L, -2, module);
    luaopen_moth(L);
    lua_getglobal(L, "require");
    lua_pushstring(L, module);
    lua_call(L, 1, 1);
    return 1;
}

moth_status moth_open(lua_State *L) {
    if (!L || !lua_checkstack(L, 2))
        return host_fail(MOTH_ERROR, "moth_open: needs a Lua state with room on its stack");
    no_memory = false;
    int outcome = lua_cpcall(L, luaopen_moth, NULL);
    if (outcome == 0)
        return MOTH_OK;
    const char *why = lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : "an error that is no string";
    no_memory |= outcome == LUA_ERRMEM;
    moth_status status = host_fail(no_memory ? MOTH_NO_MEMORY : MOTH_ERROR, "moth_open: %s", why);
    lua_pop(L, 1);
    return status;
}

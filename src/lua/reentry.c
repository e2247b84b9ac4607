/* Re-entry: calls from Lua into native code that may call ops, and from there back into Lua.
 *
 * Each call back is a request, run by a lua_pcall of `serve`, so no Lua error unwinds a native frame. The
 * error is saved, native code sees a status and a message, and bridge_raise throws the saved error again. */
#include "bridge.h"
#include "core/exposure.h"
#include "core/invoke.h"
#include "stack.h"

#include <stdio.h>

/* Room on the Lua stack for the values of one call. */
enum { ROOM = 2 * MAX_ARGS + LUA_MINSTACK };

typedef struct request {
    moth_status (*work)(lua_State *L, bridge *self, struct request *asked);
    const moth_op *op;
    const choice *chosen;
    const moth_value *args;
    moth_value *results;
    int count; /* of the results, where there is no op */
    moth_status status;
} request;

static int serve(lua_State *L) {
    bridge *self = bridge_of(L);
    request *asked = self->request;
    luaL_checkstack(L, ROOM, "a call from native code");
    asked->status = asked->work(L, self, asked);
    return lua_gettop(L) > 0;
}

/* Saves a Lua error for bridge_raise. The error is on top of the stack, and the module under it. */
static moth_status save_error(lua_State *L, bridge *self, int outcome) {
    context_report(self->context, "%s",
                   lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1)
                                                  : "a script raised an error that is no string");
    self->raised_at = self->context->failures;
    lua_setfield(L, -2, "raised");
    return outcome == LUA_ERRMEM ? MOTH_NO_MEMORY : MOTH_ERROR;
}

/* Runs a request in protected mode. It takes the top `given` values of the stack, and leaves `wanted`. */
static moth_status protect(lua_State *L, bridge *self, request *asked, int given, int wanted) {
    if (!lua_checkstack(L, 4))
        return context_fail(self->context, "the Lua stack is full");
    lua_State *outer = self->calling_thread;
    int base = lua_gettop(L) - given;
    lua_getfield(L, LUA_REGISTRYINDEX, NATIVE_MODULE);
    lua_insert(L, base + 1);
    lua_getfield(L, base + 1, "serve");
    lua_insert(L, base + 2);
    self->request = asked;
    self->calling_thread = NULL;
    int outcome = lua_pcall(L, given, wanted, 0);
    self->calling_thread = outer;
    self->pending = NULL;
    moth_status status = outcome ? save_error(L, self, outcome) : asked->status;
    lua_remove(L, base + 1);
    if (status != MOTH_OK)
        lua_settop(L, base);
    return status;
}

/* A thread that can run a function now. */
static lua_State *thread_of(const bridge *self) {
    if (self->calling_thread)
        return self->calling_thread;
    return self->guest && lua_status(self->guest) == 0 ? self->guest : self->thread;
}

static moth_status ask(script_host *host, request asked) {
    bridge *self = (bridge *)host;
    if (lua_status(thread_of(self)) != 0)
        return context_fail(self->context, "the coroutine that was given to moth_lua_context is suspended");
    return protect(thread_of(self), self, &asked, 0, 0);
}

static moth_status catch_up(lua_State *L, bridge *self, request *asked) {
    (void)asked;
    bridge_catch_up(L, self);
    return MOTH_OK;
}

static moth_status prepare(script_host *host) {
    bridge *self = (bridge *)host;
    self->pending = NULL;
    if (libraries_have_changed(self) || memory_needs_pacing(self))
        MOTH_TRY(ask(host, (request){catch_up}));
    if (recorder_is_involved(self->context)) /* native code defers nothing, and may use any memory */
        MOTH_TRY(recorder_settle(self->context, NULL));
    return mode_stacks_are_current(self, self->calling_thread)
               ? MOTH_OK
               : mode_stacks_rebuild(thread_of(self), self, false);
}

static moth_status collect_garbage(lua_State *L, bridge *self, request *asked) {
    (void)asked;
    return memory_collect(L, self) ? MOTH_OK : MOTH_NO_MEMORY;
}

static bool collect(script_host *host) {
    return ask(host, (request){collect_garbage}) == MOTH_OK;
}

static int locate(script_host *host, char *text, size_t size) {
    lua_State *L = ((bridge *)host)->calling_thread;
    if (!L || !lua_checkstack(L, 3))
        return 0;
    lua_getfield(L, LUA_REGISTRYINDEX, NATIVE_MODULE);
    lua_getfield(L, -1, "roles");
    lua_Debug line;
    int composite, level = stack_find_blame(L, 1, lua_gettop(L), &line, &composite);
    lua_pop(L, 2);
    return level ? snprintf(text, size, "%s:%d: ", line.short_src, line.currentline) : 0;
}

/* Reads the stack from `first` on as the values of these parameters, and exports them. */
static moth_status take(lua_State *L, bridge *self, const char *caller, schema types, int first,
                        moth_value *exported) {
    lua_arguments read;
    moth_status status =
        values_read(L, self, &(moth_op){.name = caller, .schema = &types}, first, true, &read);
    if (status == MOTH_OK)
        status = pinning_export(L, self, &types, &read, exported);
    values_free(self, &read);
    return status;
}

/* Exports a Lua handler's result, which is on top of the stack and has been checked. */
static moth_status take_results(lua_State *L, bridge *self, const moth_op *op, moth_value *results) {
    int count = op->schema->result_count, returned = lua_gettop(L);
    parameter types[MAX_RESULTS];
    for (int i = 0; i < count; i++) {
        types[i] = op->schema->results[i];
        types[i].name = "result";
        types[i].has_default = types[i].optional || types[i].type == TYPE_ANY; /* which is none */
        if (types[i].type == TYPE_GENERATOR)
            return context_fail(self->context, "%s: a script cannot return a generator to native code",
                                op->name);
        if (count > 1)
            lua_rawgeti(L, returned, i + 1);
    }
    return take(L, self, op->name, (schema){.arg_count = count, .args = types}, returned + (count > 1),
                results);
}

/* Pushes the boxed call. A C caller's generators also go to the bottom of the stack, to be detached later. */
static moth_status push_call(lua_State *L, bridge *self, const moth_op *op, const moth_value *args) {
    lua_createtable(L, op->schema->arg_count, 0);
    for (int i = 0; i < op->schema->arg_count; i++) {
        if (args[i].kind == MOTH_KIND_GENERATOR && !pinning_knows_generator(L, args[i].generator)) {
            generator_push(L, args[i].generator);
            lua_pushvalue(L, -1);
            lua_insert(L, 1);
        } else {
            MOTH_TRY(pinning_import(L, self, &args[i]));
        }
        lua_rawseti(L, -2, i + 1);
    }
    lua_pushinteger(L, op->id);
    lua_gettable(L, UP_CALLS);
    lua_setmetatable(L, -2);
    return MOTH_OK;
}

static moth_status run_script(lua_State *L, bridge *self, request *asked) {
    lua_getfield(L, UP_SHARED, "run");
    MOTH_TRY(push_call(L, self, asked->op, asked->args));
    int generators = lua_gettop(L) - 2;
    MOTH_TRY(calls_enter_handler(L, self, asked->op, asked->chosen, false));
    int failed = lua_pcall(L, 5, 1, 0);
    for (int i = 1; i <= generators; i++)
        generator_detach(L, i);
    if (failed)
        lua_error(L);
    return take_results(L, self, asked->op, asked->results);
}

static moth_status run(script_host *host, const moth_op *op, const choice *chosen, const moth_value *args,
                       moth_value *results) {
    return ask(host, (request){run_script, op, chosen, args, results});
}

void reentry_open(bridge *self) {
    self->host = (script_host){prepare, run, collect, locate};
    self->context->host = self->context->locator = &self->host;
}

/* Pushes the result, or a list if there are several. */
static moth_status push_results(lua_State *L, bridge *self, request *asked) {
    int count = asked->count;
    catch_up(L, self, asked); /* native code may have added the key of a result */
    MOTH_TRY(mode_stacks_update(L, self));
    if (count == 1)
        return pinning_import(L, self, asked->results);
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        MOTH_TRY(pinning_import(L, self, &asked->results[i]));
        lua_rawseti(L, -2, i + 1);
    }
    return MOTH_OK;
}

static moth_status give_list(lua_State *L, bridge *self, request *asked) {
    lua_createtable(L, asked->count, 0);
    for (int i = 0; i < asked->count; i++) {
        moth_value taken = asked->results[i];
        asked->results[i].kind = MOTH_KIND_NONE;
        MOTH_TRY(values_push(L, self, &taken));
        lua_rawseti(L, -2, i + 1);
    }
    return MOTH_OK;
}

moth_status reentry_push_list(lua_State *L, bridge *self, moth_value *results, int count) {
    if (protect(L, self, &(request){give_list, .results = results, .count = count}, 0, 1) == MOTH_OK)
        return MOTH_OK;
    FOR_EACH_TENSOR(each, results, count)
        moth_tensor_release(*each);
    return MOTH_ERROR; /* the kernel has run, and must not again */
}

/* Never gives MOTH_NO_MEMORY: `invoke` has retried a kernel already, and a handler must not run twice. */
moth_status reentry_call(lua_State *L, bridge *self, const moth_op *op, const lua_arguments *read,
                         bool decomposing) {
    moth_value args[MAX_ARGS], results[MAX_RESULTS];
    int count = op->schema->result_count;
    luaL_checkstack(L, ROOM, "a call of native code");
    MOTH_TRY(pinning_export(L, self, op->schema, read, args));
    lua_State *outer = self->calling_thread;
    self->calling_thread = L;
    moth_status status = decomposing ? invoke_composite(self->context, op, NULL, args, results)
                                     : invoke(self->context, op, args, results);
    self->calling_thread = outer;
    if (status == MOTH_OK) {
        status = protect(L, self, &(request){push_results, .results = results, .count = count}, 0, 1);
        pinning_release(L, self, results, count);
    }
    pinning_release(L, self, args, op->schema->arg_count);
    return status == MOTH_OK ? MOTH_OK : MOTH_ERROR;
}

/* NULL unless the module is open. The thread is kept from the collector, as calls may come to run on it. */
static bridge *find_bridge(lua_State *L) {
    if (!lua_checkstack(L, 3))
        return NULL;
    bridge *self = NULL;
    lua_getfield(L, LUA_REGISTRYINDEX, NATIVE_MODULE);
    if (lua_istable(L, -1)) {
        lua_getfield(L, -1, "bridge");
        self = lua_touserdata(L, -1);
        self->guest = L;
        lua_pushthread(L);
        lua_setfield(L, -3, "guest");
        lua_pop(L, 1);
    }
    lua_pop(L, 1);
    return self && self->context ? self : NULL;
}

moth_context *moth_lua_context(lua_State *L) {
    bridge *self = find_bridge(L);
    return self && prepare(&self->host) == MOTH_OK ? self->context : NULL;
}

static moth_status take_tensor(lua_State *L, bridge *self, request *asked) {
    parameter type = {"index", "Tensor", TYPE_TENSOR, .kinds = 1U << MOTH_KIND_TENSOR};
    return take(L, self, "moth_lua_to_tensor", (schema){.arg_count = 1, .args = &type}, 1, asked->results);
}

moth_status moth_lua_to_tensor(lua_State *L, int index, moth_tensor **found) {
    bridge *self = find_bridge(L);
    moth_value value = {0};
    if (!self)
        return MOTH_ERROR;
    if (lua_isnone(L, index))
        lua_pushnil(L);
    else
        lua_pushvalue(L, index);
    MOTH_TRY(protect(L, self, &(request){take_tensor, .results = &value}, 1, 0));
    moth_status status = tensor_expose(self->context, value.tensor);
    if (status == MOTH_OK)
        *found = value.tensor;
    else
        moth_value_release(&value);
    return status;
}

moth_status moth_lua_push_tensor(lua_State *L, moth_tensor *which) {
    bridge *self = find_bridge(L);
    moth_value value = which ? value_of_tensor(which) : (moth_value){0};
    if (!self)
        return MOTH_ERROR;
    if (which)
        MOTH_TRY(tensor_expose(self->context, which));
    return protect(L, self, &(request){push_results, .results = &value, .count = 1}, 0, 1);
}

const luaL_Reg reentry_functions[] = {{"serve", serve}, {0}};

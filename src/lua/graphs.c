/* Programs: graphs that Lua builds, runs, saves and reads. See lua/graph/native_graph.lua. */
#include "core/call.h"
#include "core/dtype.h"
#include "graph_descriptions.h"

#define PROGRAM "moth.Program"

/* A program's environment table lists the Lua objects of its constants, and whatever else must stay alive. */
typedef struct program {
    moth_graph *graph;
    int runs;   /* in progress: a step that is a script may free the program */
    bool freed; /* the graph goes once there are none */
    int watched_count;
    double watched[]; /* the handles of tensors that must not have been freed */
} program;

enum { FEW_VALUES = 32 };

static void settle(program *self) {
    if (self->freed && self->runs == 0) {
        moth_graph_free(self->graph);
        self->graph = NULL;
    }
}

static int free_program(lua_State *L) {
    program *self = luaL_checkudata(L, 1, PROGRAM);
    self->freed = true;
    settle(self);
    return 0;
}

/* The program is made before its graph, so that an error leaves that to the collector. */
static program *push_program(lua_State *L, int watched_count) {
    program *made = lua_newuserdata(L, sizeof *made + (size_t)watched_count * sizeof *made->watched);
    *made = (program){.watched_count = watched_count};
    luaL_getmetatable(L, PROGRAM);
    lua_setmetatable(L, -2);
    return made;
}

/* new_program(description, watched) */
static int new_program(lua_State *L) {
    bridge *self = bridge_of(L);
    luaL_checktype(L, 2, LUA_TTABLE);
    lua_settop(L, 2);
    program *made = push_program(L, (int)lua_objlen(L, 2));
    for (int i = 0; i < made->watched_count; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, 2, i + 1);
        made->watched[i] = 0;
        values_handle(L, self, 4, &made->watched[i]);
    }
    lua_remove(L, 2);
    bridge_check(L, graph_new(self->context, &made->graph));
    description_read(L, self, made->graph);
    lua_setfenv(L, 2);
    return 1;
}

/* ---- Files ---- */

/* read_graph(path or bytes, is_path, device?) returns a description. */
static int read_graph(lua_State *L) {
    bridge *self = bridge_of(L);
    size_t size;
    const char *source = luaL_checklstring(L, 1, &size);
    const moth_device *device = NULL;
    lua_settop(L, 3);
    if (!lua_isnil(L, 3))
        bridge_check(L, moth_device_find(self->context, luaL_checkstring(L, 3), &device));
    program *made = push_program(L, 0);
    lua_State *outer = self->calling_thread;
    self->calling_thread = L;
    moth_status status = lua_toboolean(L, 2)
                             ? graph_load(self->context, source, device, &made->graph)
                             : graph_decode(self->context, source, size, device, &made->graph);
    self->calling_thread = outer;
    bridge_check(L, status);
    bridge_check(L, mode_stacks_update(L, self));
    description_push(L, self, made->graph);
    made->freed = true;
    settle(made);
    return 1;
}

/* Keeps the graph, and lets native code reach this coroutine, until `leave`. */
static lua_State *enter(lua_State *L, bridge *self, program *running) {
    lua_State *outer = self->calling_thread;
    self->calling_thread = L;
    self->pending = NULL;
    running->runs++;
    return outer;
}

static void leave(bridge *self, program *running, lua_State *outer) {
    self->calling_thread = outer;
    running->runs--;
    settle(running);
}

/* Gives elements to a graph's constants and to `count` inputs, which a compiled function may have deferred.
 */
static moth_status settle_tensors(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                                  int count) {
    for (int pass = 0; pass < 2 && recorder_is_involved(context); pass++) {
        for (int i = 0; i < count + graph->constants.count; i++) {
            if (i < count && inputs[i].kind != MOTH_KIND_TENSOR)
                continue;
            const moth_tensor *x = i < count ? inputs[i].tensor : graph->constants.items[i - count].tensor;
            if (pass == 0) /* all of them, before the first flush decides which to store */
                recorder_want(context, x);
            else
                MOTH_TRY(recorder_settle(context, x));
        }
    }
    return MOTH_OK;
}

/* program:save(path) */
static int save_program(lua_State *L) {
    bridge *self = bridge_of(L);
    const char *path = luaL_checkstring(L, 2);
    program *saved = luaL_checkudata(L, 1, PROGRAM);
    if (saved->freed)
        BRIDGE_FAIL(L, self, "the graph was freed");
    lua_State *outer = enter(L, self, saved);
    moth_status status = settle_tensors(self->context, saved->graph, NULL, 0);
    if (status == MOTH_OK)
        status = graph_save(self->context, saved->graph, path);
    leave(self, saved, outer);
    bridge_check(L, status);
    return 0;
}

/* ---- Running ---- */

/* Whether only a backend would get a call with this tensor. One that requires grad cannot pass to a script
 * without its Lua object. */
static bool is_plain(const bridge *self, const moth_graph *graph, const moth_tensor *x) {
    const tensor *own = tensor_of(x);
    if (own->wrapper || (own->requires_grad && graph->has_library_ops))
        return false;
    return self->context->blocks.now.autograd_off ||
           !(own->requires_grad || own->unrecorded || tensor_is_outdated(own));
}

/* The inputs are on the stack from index 2. Gives false if the graph cannot run on them natively. */
static bool read_inputs(lua_State *L, const bridge *self, const moth_graph *graph, moth_value *inputs) {
    for (int i = 0; i < graph->inputs.count; i++) {
        inputs[i] = lua_type(L, i + 2) == LUA_TNUMBER ? value_of_lua_number(lua_tonumber(L, i + 2))
                                                      : value_of_tensor(values_tensor(L, self, i + 2));
        if (inputs[i].kind == MOTH_KIND_TENSOR &&
            !(inputs[i].tensor && is_plain(self, graph, inputs[i].tensor)))
            return false;
    }
    return graph_check_inputs(self->context, graph, inputs) == MOTH_OK;
}

static bool has_its_constants(const bridge *self, const program *running) {
    const moth_graph *graph = running->graph;
    for (int i = 0; i < running->watched_count; i++) {
        if (!handles_get(&self->handles, running->watched[i]))
            return false;
    }
    for (int i = 0; i < graph->constants.count; i++) {
        const constant *each = &graph->constants.items[i];
        moth_value held = value_of_tensor(each->tensor);
        if (!is_plain(self, graph, each->tensor) || tensor_of(each->tensor)->storage->revoked ||
            !graph_input_accepts(&each->was, &held))
            return false;
    }
    return true;
}

/* Pushes the Lua object that a tensor has as an input, an earlier output or a constant, if it has one. */
static bool push_known(lua_State *L, const bridge *self, const moth_tensor *x) {
    if (tensor_of(x)->references == 1)
        return false;
    int top = lua_gettop(L);
    for (int i = 2; i <= top; i++) {
        if (values_tensor(L, self, i) == x) {
            lua_pushvalue(L, i);
            return true;
        }
    }
    lua_getfenv(L, 1);
    for (int i = (int)lua_objlen(L, -1); i > 0; i--, lua_pop(L, 1)) {
        lua_rawgeti(L, top + 1, i);
        if (values_tensor(L, self, top + 2) == x) {
            lua_replace(L, top + 1);
            return true;
        }
    }
    lua_pop(L, 1);
    return false;
}

/* Takes over the value. */
static moth_status push_output(lua_State *L, bridge *self, moth_value *output) {
    const tensor *x = output->kind == MOTH_KIND_TENSOR ? tensor_of(output->tensor) : NULL;
    moth_status status = MOTH_OK;
    if (!x || !push_known(L, self, &x->public)) {
        if (x && !x->wrapper && !x->requires_grad)
            return values_push(L, self, output);
        status = pinning_import(L, self, output);
    }
    moth_value_release(output);
    return status;
}

/* program:run(...) returns true and the outputs, or false if it has done nothing. */
static int run_program(lua_State *L) {
    bridge *self = bridge_of(L);
    program *running = luaL_checkudata(L, 1, PROGRAM);
    int given = lua_gettop(L) - 1, count = running->freed ? 0 : running->graph->outputs.count;
    moth_value few[FEW_VALUES], *inputs = few;
    luaL_checkstack(L, count + 2 * LUA_MINSTACK, "the outputs of a graph");
    if (given + count > FEW_VALUES)
        inputs = lua_newuserdata(L, (size_t)(given + count) * sizeof *inputs);
    bridge_catch_up(L, self);
    bridge_check(L, mode_stacks_update(L, self));
    const moth_graph *graph = running->freed ? NULL : running->graph; /* finalizers have run */
    bool suits = graph && self->context->blocks.now.count == 0 && given == graph->inputs.count &&
                 read_inputs(L, self, graph, inputs) && has_its_constants(self, running);
    lua_pushboolean(L, suits);
    if (!suits)
        return 1;
    moth_value *outputs = inputs + given;
    lua_State *outer = enter(L, self, running);
    moth_status status = settle_tensors(self->context, graph, inputs, given);
    if (status == MOTH_OK)
        status = graph_run(self->context, graph, inputs, outputs);
    leave(self, running, outer);
    bridge_check(L, status);
    for (int i = 0; i < count; i++) {
        if (status == MOTH_OK)
            status = push_output(L, self, &outputs[i]);
        else
            moth_value_release(&outputs[i]);
    }
    bridge_check(L, status);
    return count + 1;
}

/* ---- Ops ---- */

static const moth_op *check_named_op(lua_State *L, bridge *self) {
    const moth_op *op;
    bridge_check(L, moth_op_find(self->context, luaL_checkstring(L, 1), &op));
    return op;
}

/* has_kernel(op name, device) */
static int has_kernel(lua_State *L) {
    bridge *self = bridge_of(L);
    const moth_op *op = check_named_op(L, self);
    const moth_device *device;
    bridge_check(L, moth_device_find(self->context, luaL_checkstring(L, 2), &device));
    lua_pushboolean(L, call_has_kernel(device->backend, op));
    return 1;
}

/* step_refusal(op name) returns nil, or why the op cannot be a step. */
static int step_refusal(lua_State *L) {
    lua_pushstring(L, graph_refusal(check_named_op(L, bridge_of(L))));
    return 1;
}

/* placeholder(shape, dtype, device) makes a tensor as `empty` does, but without a call that keys would see.
 */
static int placeholder(lua_State *L) {
    bridge *self = bridge_of(L);
    const moth_device *device;
    moth_dtype dtype;
    int64_t shape[MOTH_MAX_DIMS] = {0};
    luaL_checktype(L, 1, LUA_TTABLE);
    int ndim = (int)lua_objlen(L, 1);
    for (int d = 0; d < ndim && d < MOTH_MAX_DIMS; d++, lua_pop(L, 1)) {
        lua_rawgeti(L, 1, d + 1);
        shape[d] = lua_tointeger(L, -1);
    }
    const char *error = shape_check(ndim, shape, &(int64_t){0});
    if (error || !dtype_from_name(luaL_checkstring(L, 2), &dtype))
        return BRIDGE_FAIL(L, self, "scan: %s", error ? error : "there is no such dtype");
    bridge_check(L, moth_device_find(self->context, luaL_checkstring(L, 3), &device));
    return values_push_new(L, self, tensor_new(self->context->pool, device, dtype, ndim, shape));
}

/* count_write(t) advances the version of a placeholder, as the write that is being rehearsed would. */
static int count_write(lua_State *L) {
    storage_count_write(values_check_tensor(L, bridge_of(L), 1, "scan")->storage);
    return 0;
}

/* program_metatable() */
static int program_metatable(lua_State *L) {
    luaL_newmetatable(L, PROGRAM);
    return 1;
}

const luaL_Reg graph_functions[] = {{"new_program", new_program},
                                    {"free_program", free_program},
                                    {"run_program", run_program},
                                    {"save_program", save_program},
                                    {"read_graph", read_graph},
                                    {"has_kernel", has_kernel},
                                    {"step_refusal", step_refusal},
                                    {"placeholder", placeholder},
                                    {"count_write", count_write},
                                    {"program_metatable", program_metatable},
                                    {0}};

/* Graphs for Lua: from a description to a program and back, and running one. See internal/graph/native.lua.
 */
#include "../call.h"
#include "../dtype.h"
#include "../graph/graph.h"
#include "bridge.h"

#include <string.h>

#define PROGRAM "moth.Program"

/* Its environment lists the Lua objects of its constants, and then whatever else it must keep alive. */
typedef struct program {
    moth_graph *graph;
    int runs;   /* in progress: a step that is a script may free the program */
    bool freed; /* the graph goes once there are none */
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

static void check(lua_State *L, moth_status status) {
    if (status != MOTH_OK)
        bridge_raise(L);
}

/* The program is made before its graph, so that an error leaves that to the collector. */
static program *push_program(lua_State *L) {
    program *made = lua_newuserdata(L, sizeof *made);
    *made = (program){0};
    luaL_getmetatable(L, PROGRAM);
    lua_setmetatable(L, -2);
    return made;
}

static program *check_program(lua_State *L, bridge *self) {
    program *found = luaL_checkudata(L, 1, PROGRAM);
    if (found->freed || !found->graph)
        BRIDGE_FAIL(L, self, "the graph was freed");
    return found;
}

/* ---- From a description ---- */

/* Where things are on the stack while a program is built. */
enum { DESCRIPTION = 1, MADE, KEPT, LIST, ITEM };

/* Pushes a field, which is a list or nil, and gives its length. */
static int push_list(lua_State *L, int table, const char *field) {
    if (!lua_istable(L, table))
        luaL_error(L, "a description has a %s in place of a table", luaL_typename(L, table));
    lua_getfield(L, table, field);
    return lua_istable(L, -1) ? (int)lua_objlen(L, -1) : 0;
}

static const char *read_name(lua_State *L, bridge *self, const char *field) {
    push_list(L, ITEM, field);
    if (lua_type(L, -1) != LUA_TSTRING)
        BRIDGE_FAIL(L, self, "a description's '%s' must be a string, got %s", field, luaL_typename(L, -1));
    return lua_tostring(L, -1);
}

static int64_t read_integer(lua_State *L, bridge *self, int index) {
    moth_value number = value_of_number(lua_tonumber(L, index));
    if (lua_type(L, index) != LUA_TNUMBER || number.kind != MOTH_KIND_INT)
        BRIDGE_FAIL(L, self, "a description has a %s in place of an integer", luaL_typename(L, index));
    return number.integer;
}

/* The value that the table on top of the stack names, from 0; or -1 if that is no { value = k }. */
static int read_reference(lua_State *L, bridge *self) {
    if (!lua_istable(L, -1))
        return -1;
    lua_pushliteral(L, "value");
    lua_rawget(L, -2);
    int64_t number = lua_isnil(L, -1) ? -1 : read_integer(L, self, -1);
    if (!lua_isnil(L, -1) && (number < 1 || number > MAX_VALUES))
        BRIDGE_FAIL(L, self, "a graph has no value %lld", (long long)number);
    lua_pop(L, 1);
    return number < 0 ? -1 : (int)number - 1;
}

static operand read_items(lua_State *L, bridge *self, base_type type) {
    int list = lua_gettop(L), count = (int)lua_objlen(L, list);
    int64_t *items = lua_newuserdata(L, (size_t)count * sizeof *items);
    for (int i = 0; i < count; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, list, i + 1);
        if (type == TYPE_FLOAT)
            memcpy(&items[i], &(double){lua_tonumber(L, -1)}, sizeof *items);
        else if (type != TYPE_TENSOR)
            items[i] = read_integer(L, self, -1);
        else if ((items[i] = read_reference(L, self)) < 0 && lua_toboolean(L, -1))
            BRIDGE_FAIL(L, self, "a description has a %s in a list of values", luaL_typename(L, -1));
    }
    moth_value literal = {type == TYPE_FLOAT ? MOTH_KIND_FLOATS : MOTH_KIND_INTS, count, .integers = items};
    return (operand){type == TYPE_TENSOR ? FROM_LIST : FROM_LITERAL, literal};
}

/* Reads the top of the stack, and leaves there what the operand points to. */
static operand read_operand(lua_State *L, bridge *self, const parameter *wanted) {
    int index = lua_gettop(L), type = lua_type(L, index);
    operand read = {read_reference(L, self)};
    moth_value *value = &read.literal;
    if (read.from >= 0 || type == LUA_TNIL)
        return read;
    if (type == LUA_TTABLE && wanted->list)
        return read_items(L, self, wanted->type);
    if (type == LUA_TNUMBER) {
        *value = value_of_number(lua_tonumber(L, index));
    } else if (type == LUA_TBOOLEAN) {
        *value = (moth_value){.kind = MOTH_KIND_BOOL, .boolean = lua_toboolean(L, index)};
    } else if (type == LUA_TSTRING && wanted->type == TYPE_DEVICE) {
        value->kind = MOTH_KIND_DEVICE;
        check(L, device_find(self->context, "graph", lua_tostring(L, index), &value->device));
    } else if (type == LUA_TSTRING && strlen(lua_tostring(L, index)) == lua_objlen(L, index)) {
        *value = (moth_value){.kind = MOTH_KIND_STRING, .string = lua_tostring(L, index)};
        if (wanted->type == TYPE_DTYPE && dtype_from_name(lua_tostring(L, index), &value->dtype))
            value->kind = MOTH_KIND_DTYPE;
    } else if ((value->generator = generator_at(L, index))) {
        value->kind = MOTH_KIND_GENERATOR;
        lua_pushvalue(L, index);
        lua_pushboolean(L, true);
        lua_rawset(L, KEPT);
    } else if ((value->object = object_at(L, index))) {
        value->kind = MOTH_KIND_OBJECT;
    } else {
        BRIDGE_FAIL(L, self, "a graph cannot hold this %s", lua_typename(L, type));
    }
    return read;
}

static moth_status add_input(lua_State *L, bridge *self, moth_graph *graph) {
    moth_graph_input input = {0};
    push_list(L, ITEM, "number");
    if (lua_toboolean(L, -1))
        return graph_add_input(self->context, graph, &input);
    MOTH_TRY(device_find(self->context, "graph", read_name(L, self, "device"), &input.device));
    if (!dtype_from_name(read_name(L, self, "dtype"), &input.dtype))
        return context_fail(self->context, "graph: there is no dtype '%.40s'", lua_tostring(L, -1));
    input.ndim = push_list(L, ITEM, "shape");
    for (int d = 0; d < input.ndim && d < MOTH_MAX_DIMS; d++, lua_pop(L, 1)) {
        lua_rawgeti(L, -1, d + 1);
        input.shape[d] = read_integer(L, self, -1);
    }
    return graph_add_input(self->context, graph, &input);
}

static moth_status add_constant(lua_State *L, bridge *self, moth_graph *graph) {
    MOTH_TRY(graph_add_constant(self->context, graph, &values_check_tensor(L, self, ITEM, "graph")->public));
    lua_rawseti(L, KEPT, graph->constants.count);
    return MOTH_OK;
}

static moth_status add_step(lua_State *L, bridge *self, moth_graph *graph) {
    const moth_op *op;
    MOTH_TRY(moth_op_find(self->context, read_name(L, self, "op"), &op));
    push_list(L, ITEM, "args");
    int args = lua_gettop(L), count = lua_istable(L, args) && !graph_refusal(op) ? op->schema->arg_count : 0;
    for (int i = 0; i < count; i++, lua_settop(L, args)) {
        lua_rawgeti(L, args, i + 1);
        MOTH_TRY(graph_add_arg(self->context, graph, read_operand(L, self, &op->schema->args[i])));
    }
    return graph_add_step(self->context, graph, op, count);
}

static moth_status add_output(lua_State *L, bridge *self, moth_graph *graph) {
    return graph_add_output(self->context, graph, read_operand(L, self, &(parameter){0}));
}

/* new_program(description) */
static int new_program(lua_State *L) {
    static const struct {
        const char *field;
        moth_status (*add)(lua_State *L, bridge *self, moth_graph *graph);
    } parts[] = {
        {"inputs", add_input}, {"constants", add_constant}, {"steps", add_step}, {"outputs", add_output}};
    bridge *self = bridge_of(L);
    lua_settop(L, DESCRIPTION);
    program *made = push_program(L);
    lua_newtable(L);
    check(L, graph_new(self->context, &made->graph));
    for (size_t part = 0; part < sizeof parts / sizeof *parts; part++, lua_settop(L, KEPT)) {
        for (int i = 1, count = push_list(L, DESCRIPTION, parts[part].field); i <= count; i++) {
            lua_settop(L, LIST);
            lua_rawgeti(L, LIST, i);
            check(L, parts[part].add(L, self, made->graph));
        }
    }
    push_list(L, DESCRIPTION, "layout");
    moth_value text = {MOTH_KIND_STRING, .string = lua_tostring(L, -1)};
    if (text.string)
        check(L, moth_value_copy(self->context, &text, &made->graph->layout));
    check(L, graph_finish(self->context, made->graph));
    lua_settop(L, KEPT);
    lua_setfenv(L, MADE);
    return 1;
}

/* ---- To a description ---- */

static void push_reference(lua_State *L, int64_t value) {
    if (value < 0) {
        lua_pushboolean(L, false);
        return;
    }
    lua_createtable(L, 0, 1);
    set_integer(L, "value", (int)value + 1);
}

static void push_operand(lua_State *L, bridge *self, const operand *which) {
    if (which->from == FROM_LITERAL) {
        check(L, values_push(L, self, &which->literal));
    } else if (which->from != FROM_LIST) {
        push_reference(L, which->from);
    } else {
        lua_createtable(L, which->literal.count, 0);
        for (int i = 0; i < which->literal.count; i++) {
            push_reference(L, which->literal.integers[i]);
            lua_rawseti(L, -2, i + 1);
        }
    }
}

static void set_operands(lua_State *L, bridge *self, const char *field, const operand *all, int first,
                         int count) {
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        push_operand(L, self, &all[first + i]);
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, field);
}

static void push_input(lua_State *L, bridge *self, const moth_graph_input *input) {
    lua_createtable(L, 0, 3);
    if (!input->device) {
        set_boolean(L, "number", true);
        return;
    }
    set_string(L, "dtype", moth_dtype_name(input->dtype));
    set_string(L, "device", input->device->name);
    check(L, values_push(L, self, &(moth_value){MOTH_KIND_INTS, input->ndim, .integers = input->shape}));
    lua_setfield(L, -2, "shape");
}

static void push_description(lua_State *L, bridge *self, const moth_graph *graph) {
    lua_createtable(L, 0, 5);
    lua_createtable(L, graph->inputs.count, 0);
    for (int i = 0; i < graph->inputs.count; i++) {
        push_input(L, self, &graph->inputs.items[i]);
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, "inputs");
    lua_createtable(L, graph->constants.count, 0);
    for (int i = 0; i < graph->constants.count; i++) {
        moth_value held = value_of_tensor(moth_tensor_retain(graph->constants.items[i].tensor));
        check(L, values_push(L, self, &held));
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, "constants");
    lua_createtable(L, graph->steps.count, 0);
    for (int i = 0; i < graph->steps.count; i++) {
        const step *each = &graph->steps.items[i];
        lua_createtable(L, 0, 2);
        set_string(L, "op", each->op->symbol->name);
        set_operands(L, self, "args", graph->args.items, each->first_arg, each->op->schema->arg_count);
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, "steps");
    set_operands(L, self, "outputs", graph->outputs.items, 0, graph->outputs.count);
    if (graph->layout.kind == MOTH_KIND_STRING)
        set_string(L, "layout", graph->layout.string);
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
        check(L, moth_device_find(self->context, luaL_checkstring(L, 3), &device));
    program *made = push_program(L);
    lua_State *outer = self->caller;
    self->caller = L;
    moth_status status = lua_toboolean(L, 2)
                             ? graph_load(self->context, source, device, &made->graph)
                             : graph_decode(self->context, source, size, device, &made->graph);
    self->caller = outer;
    check(L, status);
    check(L, tracks_update(L, self));
    push_description(L, self, made->graph);
    made->freed = true;
    settle(made);
    return 1;
}

/* Keeps the graph, and lets native code reach this coroutine, until `leave`. */
static lua_State *enter(lua_State *L, bridge *self, program *running) {
    lua_State *outer = self->caller;
    self->caller = L;
    self->pending = NULL;
    running->runs++;
    return outer;
}

static void leave(bridge *self, program *running, lua_State *outer) {
    self->caller = outer;
    running->runs--;
    settle(running);
}

/* program:save(path) */
static int save_program(lua_State *L) {
    bridge *self = bridge_of(L);
    const char *path = luaL_checkstring(L, 2);
    program *saved = check_program(L, self);
    lua_State *outer = enter(L, self, saved);
    moth_status status = graph_save(self->context, saved->graph, path);
    leave(self, saved, outer);
    check(L, status);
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
        double handle = 0;
        if (lua_type(L, i + 2) == LUA_TNUMBER)
            inputs[i] = value_of_number(lua_tonumber(L, i + 2));
        else if (values_handle(L, self, i + 2, &handle))
            inputs[i] = value_of_tensor(handles_get(&self->handles, handle));
        else
            return false;
        if (!graph_input_accepts(&graph->inputs.items[i], &inputs[i]) ||
            (inputs[i].kind == MOTH_KIND_TENSOR && !is_plain(self, graph, inputs[i].tensor)))
            return false;
    }
    for (int i = 0; i < graph->constants.count; i++) {
        const constant *each = &graph->constants.items[i];
        moth_value held = value_of_tensor(each->tensor);
        if (!is_plain(self, graph, each->tensor) || !graph_input_accepts(&each->was, &held))
            return false;
    }
    return self->context->blocks.now.count == 0;
}

static bool is_at(lua_State *L, const bridge *self, int index, const moth_tensor *x) {
    double handle = 0;
    return values_handle(L, self, index, &handle) && handles_get(&self->handles, handle) == x;
}

/* Pushes the Lua object that a tensor has as an input, an earlier output or a constant, if it has one. */
static bool push_known(lua_State *L, const bridge *self, const moth_tensor *x) {
    if (tensor_of(x)->references == 1)
        return false;
    int top = lua_gettop(L);
    for (int i = 2; i <= top; i++) {
        if (is_at(L, self, i, x)) {
            lua_pushvalue(L, i);
            return true;
        }
    }
    lua_getfenv(L, 1);
    for (int i = (int)lua_objlen(L, -1); i > 0; i--, lua_pop(L, 1)) {
        lua_rawgeti(L, top + 1, i);
        if (is_at(L, self, top + 2, x)) {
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
        status = lend_push(L, self, output);
    }
    moth_value_release(output);
    return status;
}

/* program:run(...) returns true and the outputs, or false if it has done nothing. */
static int run_program(lua_State *L) {
    bridge *self = bridge_of(L);
    program *running = check_program(L, self);
    int given = lua_gettop(L) - 1, count = running->graph->outputs.count;
    moth_value few[FEW_VALUES], *inputs = few;
    luaL_checkstack(L, count + 2 * LUA_MINSTACK, "the outputs of a graph");
    if (given + count > FEW_VALUES)
        inputs = lua_newuserdata(L, (size_t)(given + count) * sizeof *inputs);
    if (libraries_have_changed(self))
        libraries_catch_up(L, self);
    if (memory_needs_pacing(self))
        memory_pace(L, self);
    check(L, tracks_update(L, self));
    const moth_graph *graph = running->freed ? NULL : running->graph; /* finalizers have run */
    bool suits = graph && given == graph->inputs.count && read_inputs(L, self, graph, inputs);
    lua_pushboolean(L, suits);
    if (!suits)
        return 1;
    moth_value *outputs = inputs + given;
    lua_State *outer = enter(L, self, running);
    moth_status status = graph_run(self->context, graph, inputs, outputs);
    leave(self, running, outer);
    check(L, status);
    for (int i = 0; i < count; i++) {
        if (status == MOTH_OK)
            status = push_output(L, self, &outputs[i]);
        else
            moth_value_release(&outputs[i]);
    }
    check(L, status);
    return count + 1;
}

/* ---- Ops ---- */

static const moth_op *check_named_op(lua_State *L, bridge *self) {
    const moth_op *op;
    check(L, moth_op_find(self->context, luaL_checkstring(L, 1), &op));
    return op;
}

/* has_kernel(op name, device) */
static int has_kernel(lua_State *L) {
    bridge *self = bridge_of(L);
    const moth_op *op = check_named_op(L, self);
    const moth_device *device;
    check(L, moth_device_find(self->context, luaL_checkstring(L, 2), &device));
    lua_pushboolean(L, call_has_kernel(device->backend, op));
    return 1;
}

/* step_refusal(op name) returns nil, or why the op cannot be a step. */
static int step_refusal(lua_State *L) {
    lua_pushstring(L, graph_refusal(check_named_op(L, bridge_of(L))));
    return 1;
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
                                    {"program_metatable", program_metatable},
                                    {0}};

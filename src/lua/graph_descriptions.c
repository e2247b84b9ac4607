#include "graph_descriptions.h"

#include "core/dtype.h"
#include "graph/intrinsics.h"

#include <string.h>

/* ---- From a description ---- */

/* Where things are on the stack while a program is built. Each add_ function reads the item on top. */
enum { DESCRIPTION = 1, MADE, KEPT };

/* Pushes a field, which is a list or nil, and gives its length. */
static int push_list(lua_State *L, int table, const char *field) {
    if (!lua_istable(L, table))
        luaL_error(L, "a description has a %s in place of a table", luaL_typename(L, table));
    lua_getfield(L, table, field);
    return lua_istable(L, -1) ? (int)lua_objlen(L, -1) : 0;
}

static const char *read_name(lua_State *L, bridge *self, int item, const char *field) {
    push_list(L, item, field);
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
    *value = values_convert(L, self, index);
    if (type == LUA_TSTRING && wanted->type == TYPE_DEVICE) {
        value->kind = MOTH_KIND_DEVICE;
        bridge_check(L, device_find(self->context, "graph", lua_tostring(L, index), &value->device));
    } else if (type == LUA_TTABLE || value->kind == MOTH_KIND_SCRIPT ||
               (type == LUA_TSTRING && strlen(value->string) != lua_objlen(L, index))) {
        BRIDGE_FAIL(L, self, "a graph cannot hold this %s", lua_typename(L, type));
    } else if (type == LUA_TSTRING && wanted->type == TYPE_DTYPE &&
               dtype_from_name(value->string, &value->dtype)) {
        value->kind = MOTH_KIND_DTYPE;
    } else if (value->kind == MOTH_KIND_GENERATOR) {
        lua_pushvalue(L, index);
        lua_pushboolean(L, true);
        lua_rawset(L, KEPT);
    }
    return read;
}

/* Reads the description of an input or an output from the top of the stack, which keeps its strings alive. */
static moth_status read_type(lua_State *L, bridge *self, moth_graph_input *type) {
    int item = lua_gettop(L);
    push_list(L, item, "name");
    *type = (moth_graph_input){.name = lua_tostring(L, -1)};
    push_list(L, item, "number");
    if (lua_toboolean(L, -1))
        return MOTH_OK;
    push_list(L, item, "unknown");
    if (lua_toboolean(L, -1)) {
        type->ndim = UNDESCRIBED;
        return MOTH_OK;
    }
    MOTH_TRY(device_find(self->context, "graph", read_name(L, self, item, "device"), &type->device));
    if (!dtype_from_name(read_name(L, self, item, "dtype"), &type->dtype))
        return context_fail(self->context, "graph: there is no dtype '%.40s'", lua_tostring(L, -1));
    type->ndim = push_list(L, item, "shape");
    for (int d = 0; d < type->ndim && d < MOTH_MAX_DIMS; d++, lua_pop(L, 1)) {
        lua_rawgeti(L, -1, d + 1);
        type->shape[d] = read_integer(L, self, -1);
    }
    push_list(L, item, "dynamic");
    for (int d = 0; lua_istable(L, -1) && d < MOTH_MAX_DIMS; d++, lua_pop(L, 1)) {
        lua_rawgeti(L, -1, d + 1);
        type->names[d] = lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : NULL;
    }
    return MOTH_OK;
}

static moth_status add_input(lua_State *L, bridge *self, moth_graph *graph) {
    moth_graph_input input;
    MOTH_TRY(read_type(L, self, &input));
    return graph_add_input(self->context, graph, &input);
}

static moth_status add_constant(lua_State *L, bridge *self, moth_graph *graph) {
    moth_tensor *added = &values_check_tensor(L, self, lua_gettop(L), "graph")->public;
    MOTH_TRY(graph_add_constant(self->context, graph, added));
    lua_rawseti(L, KEPT, (int)lua_objlen(L, KEPT) + 1);
    return MOTH_OK;
}

static void add_tables(lua_State *L, bridge *self, moth_graph *graph, int description);

static moth_status add_intrinsic(lua_State *L, bridge *self, moth_graph *graph, int item, const char *name) {
    const intrinsic *found = intrinsic_find(name);
    int count = push_list(L, item, "args"), args = lua_gettop(L);
    for (int i = 0; i < count; i++, lua_settop(L, args)) {
        bool is_dtype = found && i < (int)strlen(found->args) && found->args[i] == 'd';
        lua_rawgeti(L, args, i + 1);
        parameter wanted = {.type = is_dtype ? TYPE_DTYPE : TYPE_INT, .list = true};
        MOTH_TRY(graph_add_arg(self->context, graph, read_operand(L, self, &wanted)));
    }
    int result_count = found ? found->result_count : 0;
    push_list(L, item, "body");
    int description = lua_gettop(L);
    if (result_count < 0)
        result_count = push_list(L, description, "outputs");
    MOTH_TRY(graph_add_intrinsic(self->context, graph, name, count, result_count));
    moth_graph *body = graph->steps.items[graph->steps.count - 1].body;
    if (body)
        add_tables(L, self, body, description);
    return MOTH_OK;
}

static moth_status add_step(lua_State *L, bridge *self, moth_graph *graph) {
    int item = lua_gettop(L);
    const char *name = read_name(L, self, item, "op");
    if (*name == '@')
        return add_intrinsic(L, self, graph, item, name);
    const moth_op *op;
    bool infers = *name == '?';
    MOTH_TRY(moth_op_find(self->context, name + infers, &op));
    push_list(L, item, "args");
    int args = lua_gettop(L), count = lua_istable(L, args) && !graph_refusal(op) ? op->schema->arg_count : 0;
    for (int i = 0; i < count; i++, lua_settop(L, args)) {
        lua_rawgeti(L, args, i + 1);
        MOTH_TRY(graph_add_arg(self->context, graph, read_operand(L, self, &op->schema->args[i])));
    }
    MOTH_TRY(graph_add_step(self->context, graph, op, count));
    graph->steps.items[graph->steps.count - 1].infers = infers;
    return MOTH_OK;
}

static moth_status add_output(lua_State *L, bridge *self, moth_graph *graph) {
    operand output = read_operand(L, self, &(parameter){0});
    moth_graph_output type = {.ndim = UNDESCRIBED};
    if (graph->depth == 0 && push_list(L, DESCRIPTION, "output_types") > 0) {
        lua_rawgeti(L, -1, graph->outputs.count + 1);
        MOTH_TRY(read_type(L, self, &type));
    }
    return graph_add_output(self->context, graph, output, &type);
}

static void add_tables(lua_State *L, bridge *self, moth_graph *graph, int description) {
    static const struct {
        const char *field;
        moth_status (*add)(lua_State *L, bridge *self, moth_graph *graph);
    } parts[] = {
        {"inputs", add_input}, {"constants", add_constant}, {"steps", add_step}, {"outputs", add_output}};
    int top = lua_gettop(L);
    luaL_checkstack(L, LUA_MINSTACK, "a graph");
    for (size_t part = 0; part < sizeof parts / sizeof *parts; part++, lua_settop(L, top)) {
        for (int i = 1, count = push_list(L, description, parts[part].field); i <= count; i++) {
            lua_settop(L, top + 1);
            lua_rawgeti(L, top + 1, i);
            bridge_check(L, parts[part].add(L, self, graph));
        }
    }
    bridge_check(L, graph_finish(self->context, graph));
}

void description_read(lua_State *L, bridge *self, moth_graph *graph) {
    lua_newtable(L);
    add_tables(L, self, graph, DESCRIPTION);
    push_list(L, DESCRIPTION, "layout");
    moth_value text = {MOTH_KIND_STRING, .string = lua_tostring(L, -1)};
    if (text.string)
        bridge_check(L, moth_value_copy(self->context, &text, &graph->layout));
    lua_settop(L, KEPT);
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
        bridge_check(L, values_push(L, self, &which->literal));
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

static void push_type(lua_State *L, bridge *self, const moth_graph_input *type) {
    lua_createtable(L, 0, 5);
    set_string(L, "name", type->name);
    if (!type->device) {
        set_boolean(L, type->ndim == UNDESCRIBED ? "unknown" : "number", true);
        return;
    }
    set_string(L, "dtype", moth_dtype_name(type->dtype));
    set_string(L, "device", type->device->name);
    bridge_check(L, values_push(L, self, &(moth_value){MOTH_KIND_INTS, type->ndim, .integers = type->shape}));
    lua_setfield(L, -2, "shape");
    lua_newtable(L);
    for (int d = 0; d < type->ndim; d++) {
        lua_pushstring(L, type->names[d]);
        lua_rawseti(L, -2, d + 1);
    }
    lua_setfield(L, -2, "dynamic");
}

static void set_types(lua_State *L, bridge *self, const char *field, const moth_graph_input *all, int count) {
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        push_type(L, self, &all[i]);
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, field);
}

void description_push(lua_State *L, bridge *self, const moth_graph *graph) {
    luaL_checkstack(L, LUA_MINSTACK, "a graph");
    lua_createtable(L, 0, 6);
    set_integer(L, "version", graph->version);
    set_types(L, self, "inputs", graph->inputs.items, graph->inputs.count);
    set_types(L, self, "output_types", graph->output_types.items, graph->outputs.count);
    lua_createtable(L, graph->constants.count, 0);
    for (int i = 0; i < graph->constants.count; i++) {
        values_push_new(L, self, moth_tensor_retain(graph->constants.items[i].tensor));
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, "constants");
    lua_createtable(L, graph->steps.count, 0);
    for (int i = 0; i < graph->steps.count; i++) {
        const step *each = &graph->steps.items[i];
        lua_createtable(L, 0, 2);
        lua_pushfstring(L, "%s%s", each->infers ? "?" : "",
                        each->op ? each->op->symbol->name : each->intrinsic->name);
        lua_setfield(L, -2, "op");
        set_operands(L, self, "args", graph->args.items, each->first_arg, each->arg_count);
        if (each->body) {
            description_push(L, self, each->body);
            lua_setfield(L, -2, "body");
        }
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, "steps");
    set_operands(L, self, "outputs", graph->outputs.items, 0, graph->outputs.count);
    if (graph->layout.kind == MOTH_KIND_STRING)
        set_string(L, "layout", graph->layout.string);
}

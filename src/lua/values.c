/* Converts between Lua values and moth_values: reads a call's arguments, boxes them, and pushes results. A
 * tracer is the cdata that stands for a number input or a dynamic size while a graph is being recorded. */
#include "bridge.h"

#include <stdio.h>
#include <string.h>

typedef struct list_memory {
    struct list_memory *next;
    const lua_arguments *reader; /* only to compare */
    size_t size;
    int64_t items[];
} list_memory;

static size_t bare_place(const void *table) {
    return (uintptr_t)table / 64 % BARE_TENSORS; /* a table takes more bytes than that */
}

static bool pop_is_tensor_metatable(lua_State *L, const bridge *self) {
    bool is = lua_topointer(L, -1) == self->tensor_metatable;
    lua_pop(L, 1);
    return is;
}

double values_push_handle(lua_State *L, const bridge *self, int index) {
    lua_pushvalue(L, UP_HANDLE_NAME);
    lua_rawget(L, index);
    double handle = lua_tonumber(L, -1);
    if (handle != 0)
        return handle;
    const void *table = lua_topointer(L, index);
    const bare_tensor *entry = &self->bare[bare_place(table)];
    return entry->table == table && lua_getmetatable(L, index) && pop_is_tensor_metatable(L, self)
               ? entry->handle
               : 0;
}

bool values_handle(lua_State *L, const bridge *self, int index, double *handle) {
    if (lua_type(L, index) != LUA_TTABLE || !lua_getmetatable(L, index))
        return false;
    bool is_tensor = lua_topointer(L, -1) == self->tensor_metatable;
    *handle = values_push_handle(L, self, index);
    lua_pop(L, 2);
    return is_tensor;
}

tensor *values_check_tensor(lua_State *L, bridge *self, int index, const char *caller) {
    tensor *found = tensor_of(values_tensor(L, self, index));
    if (!found && values_handle(L, self, index, &(double){0}))
        BRIDGE_FAIL(L, self, "%s: the tensor " FREED_ADVICE, caller);
    if (!found)
        BRIDGE_FAIL(L, self, "%s: expected a tensor, got %s", caller, luaL_typename(L, index));
    return found;
}

/* LuaJIT's C interface cannot see into a cdata or make one, so native.lua does that, through the bridge's
 * field `int64`. */
enum { CDATA = 10 };

static void push_int64(lua_State *L, int64_t integer) {
    luaL_checkstack(L, 1, "a 64-bit integer");
    bridge_of(L)->int64 = integer;
    lua_getfield(L, UP_SHARED, "load_int64");
    lua_call(L, 0, 1);
}

void values_push_integer(lua_State *L, int64_t integer) {
    if (integer < -MAX_ELEMENTS || integer > MAX_ELEMENTS)
        push_int64(L, integer);
    else
        lua_pushnumber(L, (double)integer);
}

bool values_number(lua_State *L, int index, moth_value *number) {
    int type = lua_type(L, index);
    if (type == LUA_TNUMBER)
        *number = value_of_lua_number(lua_tonumber(L, index));
    if (type != CDATA)
        return type == LUA_TNUMBER;
    luaL_checkstack(L, 2, "a 64-bit integer");
    lua_getfield(L, UP_SHARED, "store_int64");
    lua_pushvalue(L, index < 0 ? index - 1 : index);
    lua_call(L, 1, 1);
    *number = (moth_value){MOTH_KIND_INT, FROM_LUA_INT64, .integer = bridge_of(L)->int64};
    bool stored = lua_toboolean(L, -1);
    lua_pop(L, 1);
    return stored;
}

const char *values_type_name(lua_State *L, int index) {
    return lua_type(L, index) == CDATA ? "cdata that is no int64" : luaL_typename(L, index);
}

/* Room for a list of integers, numbers or pointers. NULL if memory ran out. */
static void *list_room(bridge *self, lua_arguments *into, int count) {
    int room = (int)(sizeof into->short_lists / sizeof(int64_t)) - into->short_lists_used;
    if (count <= room) {
        into->short_lists_used += count;
        return into->short_lists + into->short_lists_used - count;
    }
    size_t size = sizeof(list_memory) + (size_t)count * sizeof(int64_t);
    list_memory *added = pool_take(self->context->pool, size, (charge){0});
    if (!added)
        return NULL;
    *added = (list_memory){self->long_lists, into, size};
    self->long_lists = added;
    into->long_lists++;
    return added->items;
}

static void free_list(bridge *self, list_memory **link) {
    list_memory *each = *link;
    *link = each->next;
    pool_give(self->context->pool, each, each->size, (charge){0});
}

/* Also frees the lists of an earlier reader at this address, which a Lua error abandoned. */
void values_free(bridge *self, lua_arguments *read) {
    for (list_memory **link = &self->long_lists; read->long_lists && *link;) {
        if ((*link)->reader == read)
            free_list(self, link);
        else
            link = &(*link)->next;
    }
}

void values_free_all(bridge *self) {
    while (self->long_lists)
        free_list(self, &self->long_lists);
}

typedef struct reader {
    lua_State *L;
    bridge *bridge;
    const moth_op *op;
    lua_arguments *into;
} reader;

static moth_status find_tensor(const reader *from, int arg, double handle, moth_tensor **found) {
    *found = handles_get(&from->bridge->handles, handle);
    if (*found)
        return MOTH_OK;
    return context_fail(from->bridge->context, "%s: argument '%s' " FREED_ADVICE, from->op->name,
                        from->op->schema->args[arg].name);
}

static moth_status reject(const reader *from, int arg, const char *format, const char *detail) {
    char got[96];
    snprintf(got, sizeof got, format, detail);
    return arguments_reject(from->bridge->context, from->op, arg, got);
}

typedef enum tracer_kind { NO_TRACER, TRACER_ENDED, TRACER_INPUT, TRACER_SIZE } tracer_kind;

/* Reads the current number of the cdata at an absolute index, by lua/graph/numbers.lua, if that has loaded.
 */
static tracer_kind read_tracer(lua_State *L, int index, moth_value *number) {
    luaL_checkstack(L, 2, "a number input");
    lua_getfield(L, UP_SHARED, "read_tracer");
    lua_pushvalue(L, index);
    if (!lua_isnil(L, -2))
        lua_call(L, 1, 2);
    tracer_kind kind = (tracer_kind)lua_tointeger(L, -2);
    *number = value_of_lua_number(lua_tonumber(L, -1));
    lua_pop(L, 2);
    return kind;
}

moth_status values_reject_tracer(moth_context *context, const moth_op *op, int arg) {
    return context_fail(context,
                        "%s: '%s' must be known when the function is traced, but comes from a number "
                        "input or a dynamic size; capture that number instead",
                        op->name, op->schema->args[arg].name);
}

/* A number input may be an operand, or a numeric option of a pointwise op, a factory or a library's op. The
 * other options decide shapes or branches. A dynamic size may be any of those, and an integer, but no dim. */
static moth_status accept_tracer(const reader *from, int arg, tracer_kind kind) {
    const moth_op *op = from->op;
    const parameter *wanted = &op->schema->args[arg];
    if (kind == TRACER_ENDED)
        return MOTH_OK;
    bool is_option = !wanted->list && (wanted->type == TYPE_SCALAR || wanted->type == TYPE_FLOAT);
    bool suits = kind == TRACER_SIZE
                     ? is_option || wanted->type == TYPE_INT
                     : is_option && (strchr(op->name, ':') || op->tags & (TAG_POINTWISE | TAG_FACTORY));
    if (!suits && wanted->type != TYPE_OPERAND && wanted->type != TYPE_TENSOR)
        return values_reject_tracer(from->bridge->context, op, arg);
    from->into->tracers |= 1U << arg;
    return MOTH_OK;
}

/* Reads the item on top of the stack. */
static moth_status read_item(const reader *from, int arg, void *items, int position) {
    lua_State *L = from->L;
    base_type type = from->op->schema->args[arg].type;
    int given = lua_type(L, -1);
    double number = 0;
    if (given == LUA_TTABLE && values_handle(L, from->bridge, lua_gettop(L), &number)) {
        if (type == TYPE_TENSOR)
            return find_tensor(from, arg, number, (moth_tensor **)items + position);
        return reject(from, arg, "a list with a %s in it", "tensor");
    }
    if (type == TYPE_TENSOR && given == LUA_TBOOLEAN && !lua_toboolean(L, -1)) {
        ((moth_tensor **)items)[position] = NULL;
        return MOTH_OK;
    }
    if (type == TYPE_DIM && given == LUA_TSTRING) {
        from->into->args.values[arg].kind = MOTH_KIND_SCRIPT;
        return MOTH_OK;
    }
    moth_value value = value_of_number(-1); /* in a shape, "ragged" means -1 */
    bool is_ragged = type == TYPE_INT && given == LUA_TSTRING && strcmp(lua_tostring(L, -1), "ragged") == 0 &&
                     strcmp(from->op->schema->args[arg].name, "shape") == 0;
    tracer_kind tracer = HAS_GRAPHS && given == CDATA ? read_tracer(L, lua_gettop(L), &value) : NO_TRACER;
    if (tracer)
        MOTH_TRY(accept_tracer(from, arg, tracer));
    if (type == TYPE_TENSOR || !(is_ragged || tracer || values_number(L, -1, &value)))
        return reject(from, arg, "a list with a %s in it",
                      type == TYPE_TENSOR ? luaL_typename(L, -1) : values_type_name(L, -1));
    number = value_as_number(&value);
    if (type == TYPE_FLOAT) {
        ((double *)items)[position] = number;
    } else if (value.kind == MOTH_KIND_INT) {
        ((int64_t *)items)[position] = value.integer;
    } else {
        char text[32];
        snprintf(text, sizeof text, "%.14g", number);
        return reject(from, arg, "a list with %s in it", text);
    }
    return MOTH_OK;
}

/* Walks the table by its keys, so that neither a gap nor a stray key passes unnoticed. */
static moth_status read_list(const reader *from, int arg, int index) {
    lua_State *L = from->L;
    int count = (int)lua_objlen(L, index), seen = 0;
    void *items = list_room(from->bridge, from->into, count);
    if (!items)
        return context_no_memory(from->bridge->context);
    moth_kind kind = parameter_list_kind(&from->op->schema->args[arg]);
    from->into->args.values[arg] = (moth_value){kind, count, .integers = items};
    for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1), seen++) {
        double position = lua_type(L, -2) == LUA_TNUMBER ? lua_tonumber(L, -2) : 0;
        if (!(position >= 1 && position <= count && position == (int)position)) {
            seen = -1;
            break;
        }
        MOTH_TRY(read_item(from, arg, items, (int)position - 1));
    }
    if (seen != count)
        return reject(from, arg, "a table that is not a list%s",
                      from->op->schema->args[arg].optional_items ? "; write false for none" : "");
    return MOTH_OK;
}

moth_value values_convert(lua_State *L, const bridge *self, int index) {
    moth_value value = {MOTH_KIND_NONE};
    int type = lua_type(L, index);
    double handle;
    if (type == LUA_TBOOLEAN)
        return (moth_value){MOTH_KIND_BOOL, .boolean = lua_toboolean(L, index)};
    if (type == LUA_TSTRING)
        return (moth_value){MOTH_KIND_STRING, .string = lua_tostring(L, index)};
    if (values_handle(L, self, index, &handle))
        return value_of_tensor(handles_get(&self->handles, handle));
    if (type == LUA_TNIL || values_number(L, index, &value))
        return value;
    if ((value.generator = generator_at(L, index)))
        return (moth_value){MOTH_KIND_GENERATOR, .generator = value.generator};
    value.object = object_at(L, index);
    return value.object ? (moth_value){MOTH_KIND_OBJECT, .object = value.object}
                        : (moth_value){MOTH_KIND_SCRIPT};
}

static inline moth_status read_value(const reader *from, int arg, int index) {
    lua_State *L = from->L;
    const parameter *wanted = &from->op->schema->args[arg];
    moth_value *value = &from->into->args.values[arg];
    int given = index ? lua_type(L, index) : LUA_TNIL;
    double handle;
    tracer_kind tracer = HAS_GRAPHS && given == CDATA ? read_tracer(L, index, value) : NO_TRACER;
    if (given == LUA_TNIL) {
        value->kind = MOTH_KIND_NONE;
    } else if (wanted->type == TYPE_ANY ||
               (given == LUA_TSTRING && wanted->type == TYPE_DIM && wanted->list)) {
        value->kind = MOTH_KIND_SCRIPT;
    } else if (given == LUA_TNUMBER) {
        *value = value_of_lua_number(lua_tonumber(L, index));
    } else if (tracer) {
        return accept_tracer(from, arg, tracer);
    } else if (values_handle(L, from->bridge, index, &handle)) {
        value->kind = MOTH_KIND_TENSOR;
        return find_tensor(from, arg, handle, &value->tensor);
    } else if (given == LUA_TTABLE && wanted->list) {
        return read_list(from, arg, index);
    } else if ((*value = values_convert(L, from->bridge, index)).kind == MOTH_KIND_SCRIPT) {
        return reject(from, arg, "a %s", values_type_name(L, index));
    } else if (given == LUA_TSTRING && strlen(value->string) != lua_objlen(L, index)) {
        return reject(from, arg, "a string with a %s in it", "zero byte");
    } else if (given == CDATA && wanted->type != TYPE_SCALAR && wanted->type != TYPE_OPERAND) {
        value->count = FROM_LUA_NUMBER; /* a size or an index, which a handler is to get as a number */
    }
    return MOTH_OK;
}

/* Whether the last value, in position `arg`, is a table of keyword arguments, and no empty list or Any. */
static bool names_arguments(lua_State *L, const schema *signature, int arg, int index) {
    if (lua_type(L, index) != LUA_TTABLE || lua_objlen(L, index) > 0)
        return false;
    if (lua_getmetatable(L, index)) {
        lua_pop(L, 1);
        return false;
    }
    const parameter *wanted = arg < signature->positional_count ? &signature->args[arg] : NULL;
    bool is_any = wanted && wanted->type == TYPE_ANY;
    lua_pushnil(L);
    if (!lua_next(L, index))
        return !is_any && !(wanted && wanted->list);
    do {
        lua_pop(L, 1);
        if (lua_type(L, -1) != LUA_TSTRING ||
            (is_any && schema_find_argument(signature, lua_tostring(L, -1)) < 0)) {
            lua_pop(L, 1);
            return false;
        }
    } while (lua_next(L, index));
    return true;
}

/* Leaves each named value on the stack, and notes where. */
static moth_status place_named(const reader *from, int index) {
    lua_State *L = from->L;
    const moth_op *op = from->op;
    for (lua_pushnil(L); lua_next(L, index); lua_insert(L, -2)) {
        const char *name = lua_tostring(L, -2);
        int arg = schema_find_argument(op->schema, name);
        if (arg < 0)
            return context_fail(from->bridge->context, "%s: there is no argument '%.40s' in %s", op->name,
                                name, op->schema->text);
        if (from->into->origins[arg] && !lua_isnil(L, from->into->origins[arg]))
            return context_fail(from->bridge->context, "%s: argument '%s' is given twice", op->name, name);
        from->into->origins[arg] = lua_gettop(L) - 1;
    }
    return MOTH_OK;
}

moth_status values_read(lua_State *L, bridge *self, const moth_op *op, int first, bool boxed,
                        lua_arguments *into) {
    const schema *signature = op->schema;
    reader from = {L, self, op, into};
    into->tracers = 0;
    into->long_lists = 0;
    into->short_lists_used = 0;
    int count = lua_gettop(L) - first + 1;
    while (!boxed && count > 0 && lua_isnil(L, first + count - 1))
        count--;
    bool named = !boxed && count > 0 && names_arguments(L, signature, count - 1, first + count - 1);
    int positional = count - named;
    while (!boxed && positional > signature->positional_count && lua_isnil(L, first + positional - 1))
        positional--;
    if (!boxed && positional > signature->positional_count)
        return context_fail(self->context, "%s: got %d arguments, too many for %s", op->name, positional,
                            signature->text);
    for (int i = 0; i < signature->arg_count; i++)
        into->origins[i] = i < positional ? first + i : 0;
    if (named)
        MOTH_TRY(place_named(&from, first + count - 1));
    for (int i = 0; i < signature->arg_count; i++)
        MOTH_TRY(read_value(&from, i, into->origins[i]));
    return arguments_bind(self->context, op, &into->args);
}

static void push_plain(lua_State *L, const moth_value *value) {
    switch (value->kind) {
    case MOTH_KIND_BOOL:
        lua_pushboolean(L, value->boolean);
        break;
    case MOTH_KIND_INT:
        (value_is_lua_int64(value) ? push_int64 : values_push_integer)(L, value->integer);
        break;
    case MOTH_KIND_FLOAT:
        lua_pushnumber(L, value->real);
        break;
    case MOTH_KIND_STRING:
        lua_pushstring(L, value->string);
        break;
    case MOTH_KIND_DTYPE:
        lua_pushstring(L, moth_dtype_name(value->dtype));
        break;
    case MOTH_KIND_DEVICE:
        lua_pushstring(L, value->device->name);
        break;
    case MOTH_KIND_INTS:
    case MOTH_KIND_FLOATS:
        lua_createtable(L, value->count, 0);
        for (int i = 0; i < value->count; i++) {
            lua_pushnumber(L, value->kind == MOTH_KIND_INTS ? (double)value->integers[i] : value->reals[i]);
            lua_rawseti(L, -2, i + 1);
        }
        break;
    default:
        lua_pushnil(L);
    }
}

/* A call may be kept, so it gets its own copy of each list. */
static void push_list_copy(lua_State *L, int origin) {
    bool is_table = origin && lua_istable(L, origin);
    int count = is_table ? (int)lua_objlen(L, origin) : origin && !lua_isnil(L, origin);
    lua_createtable(L, count, 0);
    for (int i = 1; i <= count; i++) {
        if (is_table)
            lua_rawgeti(L, origin, i);
        else
            lua_pushvalue(L, origin);
        lua_rawseti(L, -2, i);
    }
}

void values_box(lua_State *L, const moth_op *op, const lua_arguments *read) {
    lua_createtable(L, op->schema->arg_count, 0);
    for (int i = 0; i < op->schema->arg_count; i++) {
        const moth_value *value = &read->args.values[i];
        bool from_stack =
            value->kind >= MOTH_KIND_TENSORS || value->kind == MOTH_KIND_TENSOR || read->tracers >> i & 1;
        if (!from_stack)
            push_plain(L, value);
        else if (op->schema->args[i].list)
            push_list_copy(L, read->origins[i]);
        else
            lua_pushvalue(L, read->origins[i]);
        lua_rawseti(L, -2, i + 1);
    }
    lua_pushinteger(L, op->id);
    lua_gettable(L, UP_CALLS);
    lua_setmetatable(L, -2);
}

moth_status values_push_tensor(lua_State *L, bridge *self, moth_tensor *made, int fields) {
    bool bare = !fields && self->interprets && self->context->blocks.now.scope;
    if (!handles_reserve(&self->handles)) {
        moth_tensor_release(made);
        return context_no_memory(self->context);
    }
    double handle = bridge_add(self, made);
    lua_createtable(L, 0, fields ? fields : !bare);
    const void *table = bare ? lua_topointer(L, -1) : NULL;
    bare_tensor *entry = &self->bare[bare_place(table)];
    if (bare && !handles_get(&self->handles, entry->handle)) {
        *entry = (bare_tensor){table, handle};
    } else {
        lua_pushvalue(L, UP_HANDLE_NAME);
        lua_pushnumber(L, handle);
        lua_rawset(L, -3);
    }
    lua_pushvalue(L, UP_TENSOR);
    lua_setmetatable(L, -2);
    lua_pushvalue(L, -1);
    lua_rawseti(L, UP_OWNERS, (int)handle_index(handle));
    return MOTH_OK;
}

moth_status values_push(lua_State *L, bridge *self, const moth_value *value) {
    if (value->kind == MOTH_KIND_TENSOR)
        return values_push_tensor(L, self, value->tensor, 1);
    push_plain(L, value);
    return MOTH_OK;
}

int values_push_new(lua_State *L, bridge *self, moth_tensor *made) {
    bridge_check(L, made ? values_push_tensor(L, self, made, 1) : context_no_memory(self->context));
    return 1;
}

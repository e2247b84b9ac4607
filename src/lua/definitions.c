/* Defines and inspects keys and ops. A key's handler table is in Lua; C has only each handler_kind. */
#include "base/array.h"
#include "bridge.h"
#include "core/dtype.h"

#include <string.h>

const moth_op *check_op(lua_State *L, const bridge *self, int index) {
    const moth_op *op = op_by_id(self->context, (int)lua_tointeger(L, index));
    luaL_argcheck(L, op, index, "no op has this id");
    return op;
}

moth_backend *check_backend(lua_State *L, int index) {
    size_t length;
    const char *name = luaL_checklstring(L, index, &length);
    moth_backend *backend = backend_find(name, length);
    luaL_argcheck(L, backend, index, "no backend has this name");
    return backend;
}

const char *const key_kind_names[] = {"backend", "autograd", "wrapper", "level", "mode", NULL};

/* Releases the keys whose handler tables have been collected. A finalizer would not do, as LuaJIT skips one
 * that falls due on a full stack, and runaway recursion is where many keys die. */
static void sweep_keys(lua_State *L, bridge *self) {
    int kept = 0;
    for (int i = 0; i < self->key_count; i++) {
        push_key_number(L, self->keys[i]);
        lua_rawget(L, UP_HANDLER_TABLES);
        if (lua_isnil(L, -1))
            key_release(self->keys[i]);
        else
            self->keys[kept++] = self->keys[i];
        lua_pop(L, 1);
    }
    self->key_count = kept;
    self->sweep_keys_at = 2 * kept + 16;
}

/* key(handler_table, kind, name, below, shared) returns the table's key, which is valid while the table
 * lives. It is boxed, as a light userdata would end a trace. Autograd's key exists already, and so does a
 * native one, whose address is `shared`. */
static int make_key(lua_State *L) {
    bridge *self = bridge_of(L);
    key_kind kind = (key_kind)luaL_checkoption(L, 2, NULL, key_kind_names);
    const char *name = luaL_checkstring(L, 3);
    key *below = optional_key_at(L, 4), *shared = lua_touserdata(L, 5), *made = NULL;
    key **box = lua_newuserdata(L, sizeof(key *));
    if (shared)
        made = shared->backend ? context_backend_key(self->context, shared->backend) : shared;
    else if (kind == KEY_AUTOGRAD)
        made = self->context->autograd;
    else if (ARRAY_RESERVE(self->keys, self->key_room, self->key_count + 1) &&
             (made = key_new(kind, name, key_next_serial(), below)))
        self->keys[self->key_count++] = made;
    if (!(*box = made))
        return BRIDGE_NO_MEMORY(L, self);
    push_key_number(L, made);
    lua_pushvalue(L, 1);
    lua_rawset(L, UP_HANDLER_TABLES);
    if (self->key_count >= self->sweep_keys_at)
        sweep_keys(L, self);
    return 1;
}

/* set_handler_kind(key, id, kind). A nil key means the op's composite, and a nil id the key's fallback. */
static int set_handler_kind(lua_State *L) {
    bridge *self = bridge_of(L);
    handler_kind value = (handler_kind)lua_tointeger(L, 3);
    if (lua_isnil(L, 2)) {
        key_at(L, 1)->fallback = value;
        for (int id = 0; key_at(L, 1) == self->context->autograd && id < self->context->observed.size; id++)
            self->context->observed.by_op[id] = HANDLER_NONE;
        return 0;
    }
    if (!lua_isnil(L, 1) && key_at(L, 1)->backend)
        shortcuts_clear(&self->context->shortcuts);
    handler_kinds *table = lua_isnil(L, 1) ? &self->context->composites : &key_at(L, 1)->handlers;
    return handler_kinds_set(table, check_op(L, self, 2)->id, value) ? 0 : BRIDGE_NO_MEMORY(L, self);
}

/* observe(id, kind) lets an op bypass autograd's fallback until that changes; see dispatch_observe. */
static int observe(lua_State *L) {
    bridge *self = bridge_of(L);
    bool done = handler_kinds_set(&self->context->observed, check_op(L, self, 1)->id,
                                  (handler_kind)lua_tointeger(L, 2));
    return done ? 0 : BRIDGE_NO_MEMORY(L, self);
}

/* set_dormant(key, on) */
static int set_dormant(lua_State *L) {
    key_at(L, 1)->dormant = lua_toboolean(L, 2);
    return 0;
}

/* Returns the backends' names, from the lowest, and the default one's. */
static int backends(lua_State *L) {
    lua_newtable(L);
    for (const moth_backend *each = backend_first(); each; each = each->next) {
        lua_pushstring(L, each->options.name);
        lua_rawseti(L, -2, each->index + 1);
    }
    lua_pushstring(L, device_default()->name);
    return 2;
}

static int describe_backend(lua_State *L) {
    const moth_backend *backend = check_backend(L, 1);
    lua_pushstring(L, backend->options.describe ? backend->options.describe() : NULL);
    return 1;
}

static int dtypes(lua_State *L) {
    lua_newtable(L);
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        lua_createtable(L, 0, 3);
        set_string(L, "name", moth_dtype_name((moth_dtype)dtype));
        set_integer(L, "size", dtype_size((moth_dtype)dtype));
        set_boolean(L, "is_float", dtype_category((moth_dtype)dtype) == dtype_category(MOTH_FLOAT32));
        lua_rawseti(L, -2, dtype);
    }
    return 1;
}

static int tag_names(lua_State *L) {
    lua_newtable(L);
    for (int i = 0; i < TAG_COUNT; i++)
        set_integer(L, op_tag_names[i], 1 << i);
    return 1;
}

/* Whether an op returns one tensor, and can be called with tensors, numbers and booleans alone. If `sized`,
 * its second argument must instead be a list of integers, and its only list. */
static bool is_plain(const schema *signature, bool sized) {
    bool plain = signature->result_count == 1 && signature->results[0].type == TYPE_TENSOR &&
                 !signature->results[0].list && (!sized || signature->positional_count > 1);
    for (int i = 0; i < signature->arg_count; i++) {
        const parameter *arg = &signature->args[i];
        if (sized && (i == 1 || arg->list))
            plain &= i == 1 && arg->list && (arg->type == TYPE_INT || arg->type == TYPE_DIM);
        else
            plain &= arg->has_default || (!arg->list && (arg->type <= TYPE_BOOL || arg->type == TYPE_DIM));
    }
    return plain;
}

void push_op(lua_State *L, const moth_op *op) {
    const schema *signature = op->schema;
    lua_createtable(L, 0, 16);
    set_integer(L, "id", op->id);
    set_string(L, "name", op->name);
    set_string(L, "overload", signature->overload);
    lua_pushfstring(L, *signature->overload ? "%s.%s" : "%s", op->name, signature->overload);
    lua_setfield(L, -2, "full_name");
    set_boolean(L, "is_builtin", op->builtin);
    set_integer(L, "arg_count", signature->arg_count);
    set_integer(L, "result_count", signature->result_count);
    set_boolean(L, "is_plain", is_plain(signature, false));
    set_boolean(L, "is_sized", is_plain(signature, true));
    set_boolean(L, "is_method",
                signature->arg_count && signature->args[0].type <= TYPE_OPERAND && !signature->args[0].list);
    if (op->functional)
        set_integer(L, "functional", op->functional->id);
}

static int builtin_ops(lua_State *L) {
    lua_newtable(L);
    for (int i = 0; op_shared(i) && op_shared(i)->builtin; i++) {
        push_op(L, op_shared(i));
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

static void set_parameters(lua_State *L, const char *field, const parameter *list, int count) {
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_createtable(L, 0, 8);
        set_string(L, "name", list[i].name);
        set_string(L, "type", list[i].type_text);
        set_string(L, "kind", schema_type_name(list[i].type));
        if (list[i].type == TYPE_OBJECT) {
            lua_pushlstring(L, list[i].type_text, strcspn(list[i].type_text, "?["));
            lua_setfield(L, -2, "class");
        }
        set_boolean(L, "holds_tensors", list[i].type <= TYPE_OPERAND);
        set_boolean(L, "optional_items", list[i].optional_items);
        set_string(L, "alias", list[i].alias ? (char[]){list[i].alias, '\0'} : NULL);
        set_boolean(L, "optional", list[i].optional);
        set_boolean(L, "list", list[i].list);
        set_boolean(L, "written", list[i].written);
        set_boolean(L, "keyword_only", list[i].keyword_only);
        if (list[i].has_default && values_push(L, bridge_of(L), &list[i].default_value) == MOTH_OK)
            lua_setfield(L, -2, "default");
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, field);
}

/* describe_op(id, op) adds the parsed schema to the op's table, which is nil once the op has been removed. */
static int describe_op(lua_State *L) {
    const moth_op *op = check_op(L, bridge_of(L), 1);
    if (!lua_istable(L, 2))
        push_op(L, op);
    set_string(L, "schema", op->schema->text);
    if (op->source)
        set_string(L, "source", op->source);
    set_parameters(L, "args", op->schema->args, op->schema->arg_count);
    set_parameters(L, "returns", op->schema->results, op->schema->result_count);
    lua_newtable(L);
    for (int i = 0; i < TAG_COUNT; i++) {
        if (op->tags & 1U << i)
            set_boolean(L, op_tag_names[i], true);
    }
    lua_setfield(L, -2, "tags");
    return 1;
}

/* define(schema, tags, is_composite) returns the new op's id. */
static int define(lua_State *L) {
    bridge *self = bridge_of(L);
    moth_op *op;
    bridge_check(L, op_define(self->context, luaL_checkstring(L, 1), (unsigned)lua_tointeger(L, 2), &op));
    if (lua_toboolean(L, 3) && !handler_kinds_set(&self->context->composites, op->id, HANDLER_SCRIPT))
        return BRIDGE_NO_MEMORY(L, self);
    lua_pushinteger(L, op->id);
    return 1;
}

/* op(id) returns a new table for the op. */
static int op_table(lua_State *L) {
    push_op(L, check_op(L, bridge_of(L), 1));
    return 1;
}

/* Marks an op as removed. The op stays allocated, since a script may have kept a call of it. */
static int undefine(lua_State *L) {
    bridge *self = bridge_of(L);
    op_by_id(self->context, check_op(L, self, 1)->id)->removed = true;
    return 0;
}

const luaL_Reg definition_functions[] = {
    {"key", make_key},
    {"set_handler_kind", set_handler_kind},
    {"observe", observe},
    {"set_dormant", set_dormant},
    {"backends", backends},
    {"describe_backend", describe_backend},
    {"dtypes", dtypes},
    {"tag_names", tag_names},
    {"builtin_ops", builtin_ops},
    {"describe_op", describe_op},
    {"define", define},
    {"op", op_table},
    {"undefine", undefine},
    {0},
};

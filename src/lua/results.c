/* The handler protocol (core/protocol.h), applied to what a Lua handler, kernel or composite has returned. */
#include "bridge.h"
#include "core/protocol.h"

/* The arguments of finish_handler. */
enum { OP = 1, KEY, RESULT, WRITTEN };

/* Pushes a description of the value on top of the stack, for a message. */
static const char *show(lua_State *L, const bridge *self) {
    moth_value value = values_convert(L, self, lua_gettop(L));
    if (value.kind == MOTH_KIND_SCRIPT)
        return lua_pushfstring(L, "a %s", luaL_typename(L, -1));
    return lua_pushfstring(L, "%s",
                           value_is_well_formed(&value) ? value_show(&value).text : "a freed tensor");
}

/* Whether the value on top of the stack has the type of `wanted`, or of its items if that is a list. Lua has
 * one type for ints and floats, and writes dtypes and devices as strings. */
static bool suits(lua_State *L, const bridge *self, const parameter *wanted) {
    if (wanted->type == TYPE_TENSOR)
        return values_tensor(L, self, lua_gettop(L));
    moth_value value = values_convert(L, self, lua_gettop(L));
    parameter item = {
        .type_text = wanted->type_text, .type = wanted->type, .kinds = type_kinds[wanted->type]};
    return (value_is_well_formed(&value) && value_suits(&value, &item)) || item.type == TYPE_ANY ||
           (item.type == TYPE_FLOAT && value_is_lua_integer(&value)) ||
           (value.kind == MOTH_KIND_STRING && (item.type == TYPE_DTYPE || item.type == TYPE_DEVICE));
}

/* Describes the result on top of the stack if it does not suit `wanted`; NULL if it does. */
static const char *mismatch(lua_State *L, const bridge *self, const parameter *wanted) {
    if ((wanted->optional && lua_isnil(L, -1)) || (!wanted->list && suits(L, self, wanted)))
        return NULL;
    if (!wanted->list || !values_is_table(L, self, lua_gettop(L)))
        return show(L, self);
    for (int i = 1, count = (int)lua_objlen(L, -1); i <= count; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, -1, i);
        bool absent = wanted->optional_items && lua_isboolean(L, -1) && !lua_toboolean(L, -1);
        if (!absent && !suits(L, self, wanted))
            return lua_pushfstring(L, "a list whose item %d is %s", i, show(L, self));
    }
    return NULL;
}

/* Finishes the write to each live tensor in the value on top of the stack, which may be nested tables. */
static void finish_writes(lua_State *L, const bridge *self) {
    protocol_finish_write(values_tensor(L, self, lua_gettop(L)));
    if (values_is_table(L, self, lua_gettop(L)))
        for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1))
            finish_writes(L, self);
}

/* finish_handler(id, key, result, written) checks a result, which is a list if the op has several, and
 * returns what the caller of the op gets. `key` is false for a composite. `written` has the original written
 * arguments by position, if there are any. */
static int finish_handler(lua_State *L) {
    bridge *self = bridge_of(L);
    const moth_op *op = check_op(L, self, OP);
    const key *owner = optional_key_at(L, KEY);
    int count = op->schema->result_count, index = -1;
    const char *got = NULL;
    lua_settop(L, WRITTEN);
    if (lua_istable(L, WRITTEN) && protocol_counts_writes(owner))
        finish_writes(L, self);
    lua_pushvalue(L, RESULT);
    if (count > 1 && !values_is_table(L, self, RESULT))
        got = lua_pushfstring(L, "%s instead of a list of its %d results", show(L, self), count);
    else if (count > 1 && (int)lua_objlen(L, RESULT) > count)
        got = lua_pushfstring(L, "%d results", (int)lua_objlen(L, RESULT));
    while (!got && ++index < count) {
        lua_settop(L, WRITTEN + 1);
        if (count > 1)
            lua_rawgeti(L, RESULT, index + 1);
        got = mismatch(L, self, &op->schema->results[index]);
        int returned = schema_returned_argument(op->schema, index);
        if (returned >= 0) {
            lua_rawgeti(L, WRITTEN, returned + 1);
            count > 1 ? lua_rawseti(L, RESULT, index + 1) : lua_replace(L, RESULT);
        }
    }
    if (got)
        bridge_check(L, protocol_reject(self->context, op, owner, "its composite", index, got));
    lua_settop(L, RESULT);
    return 1;
}

const luaL_Reg result_functions[] = {{"finish_handler", finish_handler}, {0}};

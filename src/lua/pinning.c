/* Pinning: keeps Lua values alive while native code holds them.
 *
 * A tensor's history and a wrapper's fields are in its Lua object, and native code has only the address. So a
 * value that is exported to native code is noted under its address, and is imported as the same Lua value.
 * The note is weak. If the value cannot be rebuilt and native code still holds it, it is pinned until a sweep
 * finds that Lua's is the last reference. Native code thus releases values without the Lua state, on any
 * thread. */
#include "bridge.h"
#include "core/object.h"

#include <string.h>

/* The class of the objects that stand for a script's own values. The value is in the box's environment. */
static const moth_class SCRIPT_VALUE = {.name = "a script's value"};

moth_object *object_at(lua_State *L, int index) {
    moth_object **box = luaL_testudata(L, index, OBJECT_METATABLE);
    return box ? *box : NULL;
}

int pinning_collect_object(lua_State *L) {
    moth_object **box = luaL_checkudata(L, 1, OBJECT_METATABLE), *object = *box;
    *box = NULL;
    object_release(object);
    return 0;
}

static moth_object **push_box(lua_State *L) {
    return bridge_push_userdata(L, sizeof(moth_object *), OBJECT_METATABLE, pinning_collect_object);
}

/* Notes the value on top of the stack, and leaves it there. */
static void note(lua_State *L, int table, void *address) {
    lua_pushlightuserdata(L, address);
    lua_pushvalue(L, -2);
    lua_rawset(L, table);
}

static void push_noted(lua_State *L, void *address) {
    lua_pushlightuserdata(L, address);
    lua_rawget(L, UP_EXPORTED);
}

static bool has_lua_state(const moth_tensor *which) {
    return tensor_is_wrapped(tensor_of(which)) || tensor_of(which)->requires_grad;
}

/* Pushes a box that owns an object, which stands for the value at `origin`. */
static moth_status push_script_value(lua_State *L, bridge *self, int origin) {
    moth_object **box = push_box(L);
    lua_createtable(L, 1, 0);
    lua_pushvalue(L, origin);
    lua_rawseti(L, -2, 1);
    lua_setfenv(L, -2);
    moth_value made;
    MOTH_TRY(moth_object_new(self->context, &SCRIPT_VALUE, NULL, &made));
    *box = made.object;
    return MOTH_OK;
}

/* Notes and pops the Lua tensor that `exported` was read from. */
static moth_status note_tensor(lua_State *L, bridge *self, moth_tensor *exported) {
    if (values_tensor(L, self, lua_gettop(L)) != exported)
        return context_fail(self->context, "a tensor on its way to native code " FREED_ADVICE);
    if (exported)
        note(L, UP_EXPORTED, exported);
    if (exported && has_lua_state(exported))
        note(L, UP_PINNED, exported);
    lua_pop(L, 1);
    return MOTH_OK;
}

static moth_status note_value(lua_State *L, bridge *self, const moth_value *value, int origin) {
    if (value->kind == MOTH_KIND_TENSOR) {
        lua_pushvalue(L, origin);
        return note_tensor(L, self, value->tensor);
    }
    for (int i = 0; value->kind == MOTH_KIND_TENSORS && i < value->count; i++) {
        lua_rawgeti(L, origin, i + 1);
        MOTH_TRY(note_tensor(L, self, value->tensors[i]));
    }
    if (value->kind == MOTH_KIND_GENERATOR) {
        lua_pushvalue(L, origin);
        note(L, UP_EXPORTED, value->generator);
        lua_pop(L, 1);
    }
    return MOTH_OK;
}

/* The part of an export that may raise; it leaves non-owning values in `exported`. The boxes are made first
 * and stay on the stack, as making one may run the sweep, or a finalizer that frees a tensor. Making a note
 * runs neither. */
static moth_status note_values(lua_State *L, bridge *self, int count, const lua_arguments *read,
                               moth_value *exported) {
    int box = lua_gettop(L);
    for (int i = 0; i < count; i++) {
        exported[i] = read->args.values[i];
        if (exported[i].kind == MOTH_KIND_SCRIPT)
            MOTH_TRY(push_script_value(L, self, read->origins[i]));
    }
    for (int i = 0; i < count; i++) {
        MOTH_TRY(note_value(L, self, &exported[i], read->origins[i]));
        if (exported[i].kind == MOTH_KIND_SCRIPT) {
            lua_pushvalue(L, ++box);
            exported[i].object = *(moth_object **)lua_touserdata(L, -1);
            note(L, UP_EXPORTED, exported[i].object);
            note(L, UP_PINNED, exported[i].object);
            lua_pop(L, 1);
        }
    }
    return MOTH_OK;
}

/* Takes the references last, so that a Lua error cannot leak them. */
moth_status pinning_export(lua_State *L, bridge *self, const schema *signature, const lua_arguments *read,
                           moth_value *exported) {
    int top = lua_gettop(L), owned = 0;
    moth_status status = note_values(L, self, signature->arg_count, read, exported);
    lua_settop(L, top);
    FOR_EACH_TENSOR(each, exported,
                    status == MOTH_OK && recorder_is_involved(self->context) ? signature->arg_count : 0)
        status = status == MOTH_OK ? recorder_settle(self->context, *each) : status;
    while (status == MOTH_OK && owned < signature->arg_count) {
        status = moth_value_copy(self->context, &exported[owned], &exported[owned]);
        owned += status == MOTH_OK;
    }
    if (status != MOTH_OK) {
        pinning_release(L, self, exported, owned);
        memset(exported, 0, (size_t)signature->arg_count * sizeof *exported);
    }
    return status;
}

static moth_status push_tensor(lua_State *L, bridge *self, moth_tensor *which) {
    push_noted(L, which);
    if (values_tensor(L, self, lua_gettop(L)) == which)
        return MOTH_OK;
    lua_pop(L, 1);
    const tensor *own = tensor_of(which);
    const contents *held = tensor_is_wrapped(own) ? own->held : NULL;
    if (own->requires_grad || (tensor_is_wrapped(own) && !held))
        return context_fail(self->context,
                            "native code has a tensor with a graph or a wrapper, which belongs to "
                            "another Lua state, or " FREED_ADVICE);
    if (!lua_checkstack(L, LUA_MINSTACK))
        return context_no_memory(self->context);
    if (held)
        MOTH_TRY(push_tensor(L, self, held->inner));
    moth_value value = value_of_tensor(moth_tensor_retain(which));
    MOTH_TRY(values_push(L, self, &value));
    if (held) {
        lua_pushliteral(L, "_handlers");
        push_key_number(L, own->wrapper);
        lua_rawget(L, UP_HANDLER_TABLES);
        lua_rawset(L, -3);
        lua_pushliteral(L, "inner");
        lua_pushvalue(L, -3);
        lua_rawset(L, -3);
        lua_remove(L, -2);
    }
    note(L, UP_EXPORTED, which);
    return MOTH_OK;
}

static moth_status push_object(lua_State *L, bridge *self, const moth_value *value) {
    push_noted(L, value->object);
    const moth_object *noted = object_at(L, -1);
    if (!noted || noted != value->object) {
        lua_pop(L, 1);
        if (value->object->type == &SCRIPT_VALUE)
            return context_fail(self->context, "native code has a value that belongs to another Lua state");
        *push_box(L) = value->object;
        note(L, UP_EXPORTED, object_retain(value->object));
    }
    if (value->object->type == &SCRIPT_VALUE) {
        lua_getfenv(L, -1);
        lua_rawgeti(L, -1, 1);
        lua_replace(L, -3);
        lua_pop(L, 1);
    }
    return MOTH_OK;
}

bool pinning_knows_generator(lua_State *L, moth_generator *stream) {
    push_noted(L, stream);
    bool known = generator_at(L, -1) == stream;
    lua_pop(L, 1);
    return known;
}

moth_status pinning_import(lua_State *L, bridge *self, const moth_value *value) {
    switch (value->kind) {
    case MOTH_KIND_TENSOR:
        return push_tensor(L, self, value->tensor);
    case MOTH_KIND_TENSORS:
        lua_createtable(L, value->count, 0);
        for (int i = 0; i < value->count; i++) {
            if (value->tensors[i])
                MOTH_TRY(push_tensor(L, self, value->tensors[i]));
            else
                lua_pushboolean(L, false);
            lua_rawseti(L, -2, i + 1);
        }
        return MOTH_OK;
    case MOTH_KIND_SCRIPT:
    case MOTH_KIND_OBJECT:
        return push_object(L, self, value);
    case MOTH_KIND_GENERATOR:
        if (pinning_knows_generator(L, value->generator)) {
            push_noted(L, value->generator);
        } else {
            generator_push(L, value->generator);
            generator_detach(L, -1);
        }
        return MOTH_OK;
    default:
        return values_push(L, self, value);
    }
}

static bool is_pinned(lua_State *L, void *address) {
    lua_pushlightuserdata(L, address);
    lua_rawget(L, UP_PINNED);
    bool pinned = !lua_isnil(L, -1);
    lua_pop(L, 1);
    return pinned;
}

/* Tests first, because storing nil under a new key allocates. */
static void unpin(lua_State *L, void *address) {
    if (!is_pinned(L, address))
        return;
    lua_pushnil(L);
    note(L, UP_PINNED, address);
    lua_pop(L, 1);
}

/* pin(address, value) */
static int pin(lua_State *L) {
    lua_rawset(L, UP_PINNED);
    return 0;
}

/* Pins a tensor if native code has kept it: it has a reference besides the handle's and the one about to be
 * released. If Lua has no memory for the pin, the tensor may be collected, and importing it then fails. */
static void settle(lua_State *L, const bridge *self, moth_tensor *which) {
    if (!which || !has_lua_state(which))
        return;
    int top = lua_gettop(L);
    push_noted(L, which);
    if (values_tensor(L, self, lua_gettop(L)) != which || tensor_of(which)->references <= 2) {
        unpin(L, which);
    } else if (is_pinned(L, which)) {
        note(L, UP_PINNED, which);
    } else {
        lua_getfield(L, UP_SHARED, "pin");
        lua_pushlightuserdata(L, which);
        lua_pushvalue(L, top + 1);
        lua_pcall(L, 2, 0, 0);
    }
    lua_settop(L, top);
}

void pinning_release(lua_State *L, bridge *self, moth_value *values, int count) {
    for (moth_value *value = values; value < values + count; value++) {
        for (int i = 0; i < value_tensor_count(value); i++)
            settle(L, self, value_tensors(value)[i]);
        if (value->kind == MOTH_KIND_SCRIPT && value->object->references <= 2)
            unpin(L, value->object);
        moth_value_release(value);
    }
}

void pinning_sweep(lua_State *L, bridge *self) {
    for (lua_pushnil(L); lua_next(L, UP_PINNED); lua_pop(L, 1)) {
        const moth_object *object = object_at(L, -1);
        const tensor *held = tensor_of(values_tensor(L, self, lua_gettop(L)));
        if (object ? object->references == 1 : !held || held->references == 1) {
            lua_pushvalue(L, -2);
            lua_pushnil(L);
            lua_rawset(L, UP_PINNED);
        }
    }
}

const luaL_Reg pinning_functions[] = {{"pin", pin}, {0}};

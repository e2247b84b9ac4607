/* Random generators, as Lua holds them. Their methods are in lua/internal/generator.lua. */
#include "bridge.h"

static const char METATABLE_NAME[] = "moth.Generator";

typedef struct generator_box {
    moth_generator *stream; /* `own`, the context's, or a C caller's */
    moth_generator own;
} generator_box;

moth_generator *generator_at(lua_State *L, int index) {
    const generator_box *box = luaL_testudata(L, index, METATABLE_NAME);
    return box ? box->stream : NULL;
}

void generator_push(lua_State *L, moth_generator *stream) {
    generator_box *box = lua_newuserdata(L, sizeof *box);
    *box = (generator_box){stream ? stream : &box->own};
    luaL_newmetatable(L, METATABLE_NAME);
    lua_setmetatable(L, -2);
}

void generator_detach(lua_State *L, int index) {
    generator_box *box = lua_touserdata(L, index);
    *box = (generator_box){&box->own, *box->stream};
}

/* generator(is_default) makes one at the start of seed 0, or one that stands for the context's. */
static int make_generator(lua_State *L) {
    generator_push(L, lua_toboolean(L, 1) ? moth_default_generator(bridge_of(L)->context) : NULL);
    return 1;
}

/* generator_state(value, seed, position) sets those, if they are given, and returns them; or nothing, if the
 * value is no generator. */
static int generator_state(lua_State *L) {
    bridge_of(L); /* the context's stream ends with it */
    moth_generator *stream = generator_at(L, 1);
    if (!stream)
        return 0;
    moth_value seed, position;
    if (values_number(L, 2, &seed) && values_number(L, 3, &position))
        *stream = (moth_generator){(uint64_t)seed.integer, (uint64_t)position.integer};
    values_push_integer(L, (int64_t)stream->seed);
    values_push_integer(L, (int64_t)stream->position);
    return 2;
}

const luaL_Reg generator_functions[] = {
    {"generator", make_generator},
    {"generator_state", generator_state},
    {0},
};

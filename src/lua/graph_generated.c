/* Generated loops, for Lua. See lua/graph/loops.lua. */
#include "bridge.h"
#include "graph/generated.h"

/* set_compiler(command) */
static int set_compiler(lua_State *L) {
    bridge_check(L, moth_set_compiler(bridge_of(L)->context, lua_tostring(L, 1)));
    return 0;
}

/* wait_for_loops() returns how many loops have been used, and how many of them are generated. */
static int wait_for_loops(lua_State *L) {
    loop_counts counts = loops_wait();
    lua_pushnumber(L, (double)counts.used);
    lua_pushnumber(L, (double)counts.generated);
    return 2;
}

static int free_text(lua_State *L) {
    moth_free(*(char **)lua_touserdata(L, 1));
    return 0;
}

/* loops_source() */
static int loops_source(lua_State *L) {
    char **text = bridge_push_userdata(L, sizeof *text, "moth.Text", free_text);
    if (!(*text = loops_library_source()))
        return BRIDGE_NO_MEMORY(L, bridge_of(L));
    lua_pushstring(L, *text);
    return 1;
}

const luaL_Reg loop_functions[] = {
    {"set_compiler", set_compiler}, {"wait_for_loops", wait_for_loops}, {"loops_source", loops_source}, {0}};

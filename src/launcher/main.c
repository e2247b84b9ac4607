/* The launcher: a Lua state with Moth in it. The command line is read by lua/cli/launcher.lua. */
#include "interrupt.h"
#include "moth.h"

#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>
#include <stdio.h>

typedef struct command {
    int count, status;
    char **words;
} command;

static int run(lua_State *L) {
    command *given = lua_touserdata(L, 1);
    luaL_openlibs(L);
    lua_pushcfunction(L, luaopen_moth);
    lua_call(L, 0, 0);
    lua_getglobal(L, "require");
    lua_pushliteral(L, "moth.cli.launcher");
    lua_call(L, 1, 1);
    lua_createtable(L, given->count, 0);
    for (int i = 0; i < given->count; i++) {
        lua_pushstring(L, given->words[i]);
        lua_rawseti(L, -2, i);
    }
    lua_pushcfunction(L, interrupt_cancel);
    interrupt_start(L);
    lua_call(L, 2, 1);
    given->status = (int)lua_tointeger(L, -1);
    return 0;
}

int main(int argc, char **argv) {
    command given = {argc, 1, argv};
    lua_State *L = luaL_newstate();
    if (!L) {
        fputs("moth: out of memory\n", stderr);
        return 1;
    }
    if (lua_cpcall(L, run, &given) != 0)
        fprintf(stderr, "moth: %s\n", lua_tostring(L, -1));
    interrupt_stop();
    lua_close(L);
    if (given.status != 0)
        interrupt_pass_on();
    return given.status;
}

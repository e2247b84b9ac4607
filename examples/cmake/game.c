/* Loads a plugin, and runs a script that calls it. usage: game PLUGIN [SCRIPT] */
#include <lauxlib.h>
#include <lualib.h>
#include <moth.h>
#include <stdio.h>

static const char SCRIPT[] = "local moth = require('moth') print(moth.ops.game.damp(moth.ones({ 2 })))";

/* Gives NULL, or what went wrong. */
static const char *play(lua_State *L, const char *plugin, const char *script) {
    if (moth_open(L) != MOTH_OK)
        return moth_error(NULL);
    if (moth_load_library(moth_lua_context(L), plugin) != MOTH_OK)
        return moth_error(moth_lua_context(L));
    return luaL_dostring(L, script) ? lua_tostring(L, -1) : NULL;
}

int main(int argc, char **argv) {
    lua_State *L = luaL_newstate();
    luaL_openlibs(L);
    const char *error =
        argc < 2 ? "usage: game PLUGIN [SCRIPT]" : play(L, argv[1], argc > 2 ? argv[2] : SCRIPT);
    if (error)
        fprintf(stderr, "%s\n", error);
    lua_close(L);
    return error != NULL;
}

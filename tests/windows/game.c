/* usage: game CODE
 * Runs Lua code as a game engine would: its code page is not UTF-8, and Moth comes by `require`. */
#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int failed = argc != 2;
    for (int state = 0; state < 2 && !failed; state++) { /* closing the first would unload the module */
        lua_State *L = luaL_newstate();
        luaL_openlibs(L);
        failed = luaL_dostring(L, argv[1]);
        if (failed)
            fprintf(stderr, "%s\n", lua_tostring(L, -1));
        lua_close(L);
    }
    return failed;
}

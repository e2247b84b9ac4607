/* The search of Lua's stack for a script's line. A mode may ask at every op, and `debug.getinfo` would make a
 * table for each of Moth's own frames on the way. */
#include "bridge.h"

#include <string.h>

/* next_frame(level, roles) finds the first frame from that level whose function is a key of `roles`, or that
 * is at a script's line. It returns the frame's level, and the role, or else nil and "file:line". */
static int next_frame(lua_State *L) {
    static const char OWN[] = "=moth/";
    luaL_checktype(L, 2, LUA_TTABLE);
    lua_Debug info;
    for (int level = (int)lua_tointeger(L, 1); lua_getstack(L, level, &info); level++) {
        lua_settop(L, 2);
        lua_pushinteger(L, level);
        lua_getinfo(L, "fS", &info);
        lua_rawget(L, 2);
        if (!lua_isnil(L, -1))
            return 2;
        if (strncmp(info.source, OWN, strlen(OWN)) != 0 && lua_getinfo(L, "l", &info) &&
            info.currentline > 0) {
            lua_pushfstring(L, "%s:%d", info.short_src, info.currentline);
            return 3;
        }
    }
    return 0;
}

const luaL_Reg stack_functions[] = {{"next_frame", next_frame}, {0}};

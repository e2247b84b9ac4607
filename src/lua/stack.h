/* Telling a script's frames on the Lua stack from Moth's own. */
#ifndef MOTH_STACK_H
#define MOTH_STACK_H

#include <lua.h>
#include <stdbool.h>
#include <string.h>

/* Whether a frame runs Lua code that is neither Moth's nor LuaJIT's. If so, fills in source and line. */
static inline bool stack_is_script(lua_State *L, lua_Debug *info) {
    static const char OWN[] = "=moth/";
    return lua_getinfo(L, "S", info) && strncmp(info->source, OWN, strlen(OWN)) != 0 &&
           info->linedefined >= 0 && lua_getinfo(L, "l", info) && info->currentline >= 0;
}

/* Finds the innermost script's line from `level` on, and gives its level, or 0. `roles` is the absolute index
 * of errors.roles. It also sets the level of the outermost composite on the way. It allocates nothing. */
int stack_find_blame(lua_State *L, int level, int roles, lua_Debug *line, int *composite);

#endif

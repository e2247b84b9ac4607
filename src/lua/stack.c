/* Searches of Lua's stack for the script's own frames. A mode may ask at every op, and `debug.getinfo` would
 * make a table for each of Moth's frames on the way. */
#include "stack.h"

#include "bridge.h"

/* How many script frames to skip in search of a proxy's handler. A call that outlived its handler has none,
 * and the search takes quadratic time, as LuaJIT finds each level from the top of the stack. */
enum { MOST_PASSED = 200 };

int stack_find_blame(lua_State *L, int level, int roles, lua_Debug *line, int *composite) {
    int first_passed = 0, to_pass = -1;
    for (; to_pass != 0 && lua_getstack(L, level, line); level++) {
        lua_getinfo(L, "f", line);
        lua_rawget(L, roles);
        const char *role = lua_tostring(L, -1); /* which the table keeps */
        lua_pop(L, 1);
        if (role && strcmp(role, "composite") == 0) {
            *composite = level;
        } else if (role) {
            to_pass = strcmp(role, "proxy") == 0 ? MOST_PASSED : -1;
        } else if (stack_is_script(L, line) && line->currentline > 0) {
            if (to_pass < 0)
                return level;
            first_passed = first_passed ? first_passed : level;
            to_pass--;
        }
    }
    return first_passed && lua_getstack(L, first_passed, line) && stack_is_script(L, line) ? first_passed : 0;
}

/* blame(level, roles) returns "file:line" or nil, the level of that frame, and that of the composite, or 0.
 */
static int blame(lua_State *L) {
    luaL_checktype(L, 2, LUA_TTABLE);
    lua_Debug line;
    int composite = 0, level = stack_find_blame(L, (int)lua_tointeger(L, 1), 2, &line, &composite);
    if (level)
        lua_pushfstring(L, "%s:%d", line.short_src, line.currentline);
    else
        lua_pushnil(L);
    lua_pushinteger(L, level);
    lua_pushinteger(L, composite);
    return 3;
}

/* LuaJIT finds each level from the top of the stack, so a search of them all would take quadratic time. */
enum { MOST_LEVELS = 1000, MOST_LINES = 30 };

/* first_arguments(fn) lists the first argument of each running call of `fn`, the innermost first. */
static int first_arguments(lua_State *L) {
    lua_Debug info;
    lua_newtable(L);
    for (int level = 1, count = 0; level < MOST_LEVELS && lua_getstack(L, level, &info); level++) {
        lua_getinfo(L, "f", &info);
        if (lua_rawequal(L, 1, -1) && lua_getlocal(L, &info, 1))
            lua_rawseti(L, 2, ++count);
        lua_settop(L, 2);
    }
    return 1;
}

/* Note [Tracebacks]. A block must catch an error to leave its frame, and raising the error again loses the
 * frames inside the block. So a block runs under xpcall with `keep_frames`, which adds those frames to the
 * message, and passes the error on by `rethrow`. The message stays as it is if pcall is going to catch it, as
 * the caller of pcall sees no frames in any case. */

/* rethrow(error) */
static int rethrow(lua_State *L) {
    lua_settop(L, 1);
    return lua_error(L);
}

static int keep_frames(lua_State *L);

static bool top_is(lua_State *L, const char *name) {
    lua_getfield(L, UP_SHARED, name);
    bool is = lua_rawequal(L, -1, -2);
    lua_pop(L, 1);
    return is;
}

/* The level of the outermost block that the error will leave before it is caught; 0 if there is nothing to
 * add. The first slot of xpcall's frame holds its message handler. */
static int outermost_block(lua_State *L) {
    int found = 0;
    lua_Debug info;
    for (int level = 1; level < MOST_LEVELS && lua_getstack(L, level, &info); level++, lua_settop(L, 1)) {
        lua_getinfo(L, "f", &info);
        if (top_is(L, "pcall") || lua_tocfunction(L, -1) == rethrow)
            return 0;
        if (!top_is(L, "xpcall"))
            continue;
        if (!lua_getlocal(L, &info, 1) || lua_tocfunction(L, -1) != keep_frames)
            break;
        found = level;
    }
    return found;
}

/* The message handler of a block. It omits a single frame, which the message's position already gives. */
static int keep_frames(lua_State *L) {
    int end = lua_type(L, 1) == LUA_TSTRING ? outermost_block(L) : 0, lines = 0;
    lua_Debug info;
    lua_settop(L, 1);
    lua_pushliteral(L, "\nstack traceback, inner frames:");
    for (int level = 1; level < end && lines < MOST_LINES && lua_getstack(L, level, &info); level++) {
        if (!stack_is_script(L, &info) || !lua_getinfo(L, "n", &info))
            continue;
        lua_Debug caller;
        if (info.name && lua_getstack(L, level + 1, &caller) && stack_is_script(L, &caller))
            lua_pushfstring(L, "\n\t%s:%d: in function '%s'", info.short_src, info.currentline, info.name);
        else
            lua_pushfstring(L, "\n\t%s:%d: in function <%s:%d>", info.short_src, info.currentline,
                            info.short_src, info.linedefined);
        lua_concat(L, 2);
        lines++;
    }
    lua_settop(L, 1 + (lines > 1));
    lua_concat(L, lua_gettop(L));
    return 1;
}

const luaL_Reg stack_functions[] = {{"blame", blame},
                                    {"keep_frames", keep_frames},
                                    {"rethrow", rethrow},
                                    {"first_arguments", first_arguments},
                                    {0}};

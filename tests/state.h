/* Lua states for the C tests. */
#ifndef MOTH_TESTS_STATE_H
#define MOTH_TESTS_STATE_H

#include "support.h"

#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>

static inline void run(lua_State *L, const char *code) {
    if (luaL_dostring(L, code))
        fail_msg("%s", lua_tostring(L, -1));
}

static inline lua_State *bare_state(void) {
    lua_State *L = luaL_newstate();
    luaL_openlibs(L);
#ifdef _WIN32 /* where the name is in the root of the drive */
    run(L, "local tmpname = os.tmpname function os.tmpname() return os.getenv('TEMP') .. tmpname() end");
#endif
    return L;
}

/* It has the global `moth`. */
static inline lua_State *moth_state(void) {
    lua_State *L = bare_state();
    if (moth_open(L) != MOTH_OK)
        fail_msg("%s", moth_error(NULL));
    run(L, "moth = require('moth')");
    return L;
}

/* A little of everything: gradients, a mode, a scope, threads and BLAS. It uses no global of the host's. */
static const char WORKOUT[] =
    "local moth = require('moth')\n"
    "local model = moth.nn.Linear(200, 400)\n"
    "local optimizer = moth.optim.Adam(model:parameters())\n"
    "moth.with(require('moth.modes.profile')(), moth.scope, function()\n"
    "  model(moth.randn({ 200, 200 })):tanh():sum():backward()\n"
    "  optimizer:step()\n"
    "end)\n"
    "assert(not pcall(moth.matmul, model.weight, model.weight) and #tostring(model.weight) > 0)";

#endif

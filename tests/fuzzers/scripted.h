/* For libFuzzer: runs a parser that is written in Lua. The file that includes this first defines READ, the
 * body of a Lua function of `bytes`. See tools/fuzz.mk. */
#include "moth.h"

#include <lauxlib.h>
#include <lualib.h>
#include <stdlib.h>

/* Whether what is read outlasts its scope, and so is left to the collector. */
#ifndef KEEPS
#define KEEPS "false"
#endif

/* A refusal must be one of Moth's, and not a fault in its script. Graphs have a fuzzer of their own. Each CRC
 * in a zip archive becomes 1, unless it is 0, which to PyTorch means none. */
static const char DECODE[] =
    "jit.off()\n"
    "local moth = require('moth')\n"
    "moth.configure({ max_bytes = 2 ^ 22, threads = 1 })\n"
    "local function read(bytes) " READ " end\n"
    "local function settle(before, crc) return crc ~= '\\0\\0\\0\\0' and before .. '\\1\\0\\0\\0' end\n"
    "return function(bytes)\n"
    "  bytes = bytes:gsub('(PK\\3\\4..........)(....)', settle):gsub('(PK\\1\\2............)(....)', "
    "settle)\n"
    "  local ok, fault = pcall(moth.scope, read, (bytes:gsub('^MOTHGRPH', '-')))\n"
    "  assert(ok or not fault:find('moth/[%w_/]+%.lua:%d'), fault)\n"
    "  if " KEEPS " then\n"
    "    if moth.memory().tensors < 1000 then return end\n"
    "    for _ = 1, 3 do collectgarbage() end\n"
    "  end\n"
    "  assert(moth.memory().tensors == 0, 'a tensor has leaked')\n"
    "end";

/* Takes the place of zlib's for libzip, so that a changed entry still reaches its parser. */
__attribute__((visibility("default"))) unsigned long crc32(unsigned long crc, const void *bytes,
                                                           unsigned count);

unsigned long crc32(unsigned long crc, const void *bytes, unsigned count) {
    return bytes && count ? 1 : crc;
}

/* The parsers are in Lua, where the compiler's counters see nothing. These count steps from line to line. */
__attribute__((section("__libfuzzer_extra_counters"))) static uint8_t steps[1 << 16];

static void count_step(lua_State *L, lua_Debug *line) {
    static uintptr_t previous;
    lua_getinfo(L, "S", line);
    uintptr_t here = (uintptr_t)line->source / 8 * 31 + (uintptr_t)line->currentline;
    steps[(here ^ previous * 7) % sizeof steps]++;
    previous = here;
}

static void check(lua_State *L, int failed) {
    if (failed) {
        fprintf(stderr, "%s\n", lua_tostring(L, -1));
        abort();
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    static lua_State *L;
    if (!L) {
        luaL_openlibs(L = luaL_newstate());
        check(L, moth_open(L) != MOTH_OK || luaL_dostring(L, DECODE));
        lua_sethook(L, count_step, LUA_MASKLINE, 0);
    }
    lua_pushvalue(L, 1);
    lua_pushlstring(L, (const char *)bytes, size);
    check(L, lua_pcall(L, 1, 0, 0));
    return 0;
}

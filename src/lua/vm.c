#include "vm.h"

#include <stddef.h>

/* The empty string is part of the global state, and the running thread is some fields after it. The state
 * goes on for kilobytes. A thread ends with the size of its stack, after at least 40 bytes. */
enum { GLOBAL_WORDS = 64, THREAD_WORDS = 24, PROBED_SLOTS = 1000 };

/* Clears the bit of each word after the empty string that is not the running thread. */
static int narrow(lua_State *L) {
    uint64_t *candidates = lua_touserdata(L, 1);
    lua_State *const *words = lua_touserdata(L, 2);
    for (int i = 0; i < GLOBAL_WORDS; i++)
        *candidates &= ~((uint64_t)(words[i] != L) << i);
    return 0;
}

/* Pushes a new thread, and searches from inside it. */
static lua_State *search_in_thread(lua_State *L, uint64_t *candidates, const void *words) {
    lua_State *thread = lua_newthread(L);
    lua_pushcfunction(L, narrow);
    lua_pushlightuserdata(L, candidates);
    lua_pushlightuserdata(L, (void *)words);
    lua_xmove(L, thread, 3);
    if (lua_resume(thread, 2) != 0)
        *candidates = 0;
    return thread;
}

vm vm_probe(lua_State *L) {
    lua_pushliteral(L, "");
    const char *empty = lua_tostring(L, -1);
    lua_State *const *words = (lua_State *const *)(empty - (uintptr_t)empty % sizeof(void *));
    uint64_t candidates = UINT64_MAX;
    const uint32_t *small = (const uint32_t *)search_in_thread(L, &candidates, words);
    lua_State *large = search_in_thread(L, &candidates, words);
    vm found = {0};
    if (__builtin_popcountll(candidates) == 1 && lua_checkstack(large, PROBED_SLOTS)) {
        for (int i = 0; i < THREAD_WORDS && !found.running; i++) {
            uint32_t size = ((const uint32_t *)large)[i];
            if (size >= PROBED_SLOTS && size < 3 * PROBED_SLOTS && small[i] > LUA_MINSTACK && small[i] < 100)
                found = (vm){words + __builtin_ctzll(candidates), i};
        }
    }
    lua_pop(L, 3);
    return found;
}

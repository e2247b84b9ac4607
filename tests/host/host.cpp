/* A host in C++, which spec/system/hosts builds against the installed files. */
#include <moth.h>

#include <cstdio>
#include <cstdlib>
#include <luajit-2.1/lua.hpp>

int main() {
    moth_config config = {};
    config.allocator.allocate = [](void *, size_t size, size_t alignment) {
        void *memory = nullptr;
        return posix_memalign(&memory, alignment, size) == 0 ? memory : nullptr;
    };
    config.allocator.release = [](void *, void *memory, size_t) { std::free(memory); };
    lua_State *L = luaL_newstate();
    luaL_openlibs(L);
    float numbers[] = {1, 2, 3};
    const int64_t shape[] = {3};
    moth_tensor *x = nullptr;
    if (moth_init(&config) != MOTH_OK || moth_open(L) != MOTH_OK ||
        luaL_dostring(L, "return function(x) assert(not pcall(x.view, x, 2)) x:mul_(3) end") ||
        moth_tensor_borrow(moth_lua_context(L), numbers, MOTH_FLOAT32, 1, shape, nullptr, &x) != MOTH_OK ||
        moth_lua_push_tensor(L, x) != MOTH_OK || lua_pcall(L, 1, 0, 0) != 0)
        return 1;
    moth_tensor_release(x);
    lua_close(L);
    std::printf("%g %g %g\n", numbers[0], numbers[1], numbers[2]);
    return moth_shutdown();
}

#include "flock.h"

#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>
#include <stdio.h>
#include <string.h>

/* Where the script's function stays on the state's stack. */
enum { STEP = 1 };

static bool fail(const char *why) {
    fprintf(stderr, "engine: %s\n", why ? why : "the script raised an error");
    return false;
}

bool flock_open(flock *self, account *memory, const char *script, uint64_t seed) {
    *self = (flock){.memory = memory, .L = lua_newstate(memory_for_lua, memory)};
    if (!self->L)
        return fail("cannot make a Lua state");
    luaL_openlibs(self->L);
    if (moth_open(self->L) != MOTH_OK)
        return fail(moth_error(NULL));
    moth_seed(moth_lua_context(self->L), seed);
    if (luaL_loadfile(self->L, script) != 0 || lua_pcall(self->L, 0, 1, 0) != 0)
        return fail(lua_tostring(self->L, -1));
    return true;
}

/* The script may have kept a tensor over the array. Using it is an error from now on, never a stray write. */
static void take_back(flock *self, moth_tensor **field) {
    if (*field)
        moth_tensor_revoke(moth_lua_context(self->L), *field);
    moth_tensor_release(*field);
    *field = NULL;
}

static void free_birds(flock *self) {
    take_back(self, &self->position);
    take_back(self, &self->velocity);
    memory_release(self->memory, self->birds, (size_t)self->count * sizeof(bird));
}

void flock_close(flock *self) {
    free_birds(self);
    if (self->L)
        lua_close(self->L);
}

/* Makes a tensor of one field of every bird. */
static bool lend(flock *self, float *first, moth_tensor **field) {
    moth_context *context = moth_lua_context(self->L);
    moth_borrow_options options = {.byte_strides = (int64_t[]){sizeof(bird), sizeof(float)}};
    return moth_tensor_borrow(context, first, MOTH_FLOAT32, 2, (int64_t[]){self->count, 2}, &options,
                              field) == MOTH_OK ||
           fail(moth_error(context));
}

bool flock_grow(flock *self, int more) {
    bird *birds = memory_allocate(self->memory, (size_t)(self->count + more) * sizeof(bird), sizeof(double));
    if (!birds)
        return fail("out of memory");
    for (int i = 0; i < self->count + more; i++)
        birds[i] =
            i < self->count ? self->birds[i] : (bird){.position = {(float)(i % 32), (float)i / 32}, .id = i};
    free_birds(self);
    self->birds = birds;
    self->count += more;
    return lend(self, birds->position, &self->position) && lend(self, birds->velocity, &self->velocity);
}

static bool read_centre(flock *self) {
    moth_tensor *centre;
    if (moth_lua_to_tensor(self->L, -1, &centre) != MOTH_OK)
        return fail(moth_error(moth_lua_context(self->L)));
    bool suits = centre->data && centre->dtype == MOTH_FLOAT32 && centre->numel == 2 && centre->contiguous &&
                 moth_device_index(centre->device) < 0;
    if (suits)
        memcpy(self->centre, centre->data, sizeof self->centre);
    moth_tensor_release(centre);
    return suits || fail("the step must return two float32 numbers, on the host");
}

bool flock_step(flock *self, const float target[2]) {
    lua_State *L = self->L;
    lua_settop(L, STEP);
    lua_pushvalue(L, STEP);
    if (moth_lua_push_tensor(L, self->position) != MOTH_OK ||
        moth_lua_push_tensor(L, self->velocity) != MOTH_OK)
        return fail(moth_error(moth_lua_context(L)));
    lua_pushnumber(L, target[0]);
    lua_pushnumber(L, target[1]);
    return lua_pcall(L, 4, 1, 0) == 0 ? read_centre(self) : fail(lua_tostring(L, -1));
}

/* Meters, which count the bytes of chosen storages until those are freed. See lua/internal/meter.lua.
 *
 * A storage that Moth allocated has no use for its release callback, so a meter takes that, and tensors that
 * no meter tracks pay nothing. */
#include "bridge.h"

static const char METATABLE_NAME[] = "moth.Meter";

/* A meter's Lua object and each of its storages hold a reference. Any thread may free a storage. */
typedef struct meter {
    atomic_llong references, live;
    int64_t peak;
} meter;

typedef struct claim {
    meter *on;
    int64_t bytes;
} claim;

static void meter_release(meter *self) {
    if (atomic_fetch_sub(&self->references, 1) == 1)
        moth_free(self);
}

static void end_claim(void *owner) {
    claim *ended = owner;
    atomic_fetch_sub(&ended->on->live, ended->bytes);
    meter_release(ended->on);
    moth_free(ended);
}

static int collect_meter(lua_State *L) {
    meter **box = luaL_checkudata(L, 1, METATABLE_NAME);
    if (*box)
        meter_release(*box);
    *box = NULL;
    return 0;
}

/* NULL if the first argument is no meter. */
static meter *meter_at(lua_State *L) {
    meter **box = luaL_testudata(L, 1, METATABLE_NAME);
    return box ? *box : NULL;
}

static int make_meter(lua_State *L) {
    bridge *self = bridge_of(L);
    meter **box = bridge_push_userdata(L, sizeof(meter *), METATABLE_NAME, collect_meter);
    *box = moth_malloc(sizeof(meter));
    if (!*box)
        return BRIDGE_NO_MEMORY(L, self);
    **box = (meter){.references = 1};
    return 1;
}

/* meter_track(meter, tensor) returns nothing if the first is no meter, and otherwise true. */
static int track_storage(lua_State *L) {
    bridge *self = bridge_of(L);
    meter *counter = meter_at(L);
    if (!counter)
        return 0;
    storage *over = values_check_tensor(L, self, 2, "track")->storage;
    if (HAS_GRAPHS && over->deferred)
        over = values_check_elements(L, self, 2, "track")->storage;
    int64_t bytes = over->bytes + over->device_bytes;
    if (bytes && !over->release) {
        claim *made = moth_malloc(sizeof *made);
        if (!made)
            return BRIDGE_NO_MEMORY(L, self);
        *made = (claim){counter, bytes};
        over->owner = made;
        over->release = end_claim;
        atomic_fetch_add(&counter->references, 1);
        int64_t live = atomic_fetch_add(&counter->live, bytes) + bytes;
        if (live > counter->peak)
            counter->peak = live;
    }
    lua_pushboolean(L, true);
    return 1;
}

/* meter_bytes(meter) returns the live bytes and their peak, or nothing if it is no meter. */
static int read_meter(lua_State *L) {
    meter *counter = meter_at(L);
    if (!counter)
        return 0;
    lua_pushnumber(L, (double)atomic_load(&counter->live));
    lua_pushnumber(L, (double)counter->peak);
    return 2;
}

const luaL_Reg meter_functions[] = {
    {"meter", make_meter},
    {"meter_track", track_storage},
    {"meter_bytes", read_meter},
    {0},
};

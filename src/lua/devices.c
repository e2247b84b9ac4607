/* Queries, synchronisation and events for devices with a driver, such as GPUs. lua/cuda.lua uses these. */
#include "bridge.h"

/* device_count(backend) returns 0 and the reason, if the backend cannot be loaded. */
static int device_count(lua_State *L) {
    moth_backend *backend = check_backend(L, 1);
    const char *failure = backend_load(backend);
    lua_pushinteger(L, failure ? 0 : backend->driver.device_count);
    lua_pushstring(L, failure);
    return 2;
}

/* The functions below take the name of their caller, for errors, and then that of the device. */
static const moth_device *check_device(lua_State *L) {
    bridge *self = bridge_of(L);
    const char *caller = luaL_checkstring(L, 1);
    const moth_device *device = device_default();
    if (device_find(self->context, caller, luaL_checkstring(L, 2), &device) != MOTH_OK ||
        device_prepare(self->context, caller, device) != MOTH_OK)
        bridge_raise(L);
    if (!device->driver)
        BRIDGE_FAIL(L, self, "%s: %s is not a GPU", caller, device->name);
    return device;
}

static int describe_device(lua_State *L) {
    const moth_device *device = check_device(L);
    lua_pushstring(L, device->driver->describe(device->index));
    return 1;
}

static int synchronize(lua_State *L) {
    return moth_device_synchronize(bridge_of(L)->context, check_device(L)) == MOTH_OK ? 0 : bridge_raise(L);
}

static int device_memory(lua_State *L) {
    moth_device_memory used = moth_device_memory_used(check_device(L));
    return push_counts(L, (int64_t[]){used.bytes, used.peak_bytes, used.reserved_bytes, used.total_bytes});
}

static const char EVENT[] = "moth.event";

typedef struct event {
    const moth_device *device;
    void *native;
} event;

static int collect_event(lua_State *L) {
    event *self = luaL_checkudata(L, 1, EVENT);
    if (self->native)
        self->device->driver->event_free(self->device->index, self->native);
    self->native = NULL;
    return 0;
}

static int record_event(lua_State *L) {
    const moth_device *device = check_device(L);
    event *made = bridge_push_userdata(L, sizeof *made, EVENT, collect_event);
    made->device = device;
    const moth_driver *driver = device->driver;
    const char *failure =
        driver->event_record ? driver->event_record(device->index, &made->native) : "it has no events";
    return failure ? BRIDGE_FAIL(L, bridge_of(L), "record_event: %s failed: %s", device->name, failure) : 1;
}

/* measure_events(first, last) returns seconds. */
static int measure_events(lua_State *L) {
    const event *first = luaL_checkudata(L, 1, EVENT), *last = luaL_checkudata(L, 2, EVENT);
    const moth_device *device = first->device;
    if (last->device != device)
        return BRIDGE_FAIL(L, bridge_of(L), "seconds_until: got events of different devices, %s and %s",
                           device->name, last->device->name);
    luaL_argcheck(L, first->native && last->native, 1, "the event was collected");
    double seconds = 0;
    const char *failure = device->driver->event_measure(device->index, first->native, last->native, &seconds);
    if (failure)
        return BRIDGE_FAIL(L, bridge_of(L), "seconds_until: %s failed: %s", device->name, failure);
    lua_pushnumber(L, seconds);
    return 1;
}

const luaL_Reg device_functions[] = {
    {"device_count", device_count},
    {"describe_device", describe_device},
    {"synchronize", synchronize},
    {"device_memory", device_memory},
    {"record_event", record_event},
    {"measure_events", measure_events},
    {0},
};

/* Frees tensors for Lua. The sweep frees those whose Lua objects were collected. Pacing steps the collector
 * by native bytes, which it cannot see. Only elements count: a tensor's header is under four times its Lua
 * object, by which the collector paces itself. */
#include "base/os.h"
#include "bridge.h"

static bool may_collect(lua_State *L, const bridge *self) {
    return !self->manual_gc && lua_gc(L, LUA_GCISRUNNING, 0); /* a step would restart a stopped collector */
}

/* Re-arms the finalizer that runs the sweep, in case it has failed, as it may on a full stack. */
static void arm_sweep(lua_State *L, bridge *self) {
    self->unclaimed = 0;
    lua_getfield(L, UP_SHARED, "arm_sweep");
    lua_call(L, 0, 0);
}

/* A graph fills memory with tensors that stay, and the garbage among them would add up to CYCLE_BYTES to the
 * peak. So near the peak, a graph that is several times a small Lua heap gets whole cycles, and more often.
 */
static bool is_cycle_due(const bridge *self) {
    pool *memory = self->context->pool;
    int64_t heap = 1024 * (int64_t)lua_gc(self->thread, LUA_GCCOUNT, 0),
            since = memory->taken - self->swept_at;
    if (self->graph_bytes < 3 * heap || 4 * heap > CYCLE_BYTES || since < heap / 2 ||
        since < self->graph_bytes / 64)
        return false;
    moth_memory used = pool_used(memory);
    return used.bytes > used.peak_bytes - self->graph_bytes / 16;
}

void memory_note_released(bridge *self) {
    self->swept_at -= self->read_bytes; /* they count as garbage now, as new bytes may */
    self->read_bytes = 0;
    if (self->graph_bytes > PACE_BYTES && is_cycle_due(self))
        self->paced_at = pool_in_use(self->context->pool) - 2 * (int64_t)PACE_BYTES;
}

void memory_pace(lua_State *L, bridge *self) {
    int64_t in_use = pool_in_use(self->context->pool);
    double grown = (double)(in_use - self->paced_at), heap = 1024.0 * lua_gc(L, LUA_GCCOUNT, 0);
    double share = grown / (4 * heap > CYCLE_BYTES ? 4 * heap : CYCLE_BYTES);
    self->paced_at = in_use;
    if (!may_collect(L, self) || (HAS_AUTOGRAD && is_cycle_due(self) && memory_collect(L, self)))
        return;
    arm_sweep(L, self);
    /* a step ends with its cycle, and one of twice the heap always gets there */
    lua_gc(L, LUA_GCSTEP, (int)((share < 2 ? share : 2) * heap / 1024) + 1);
}

/* Lowers `paced_at` with a lag, so that a loop which frees what it allocates does not drive the collector. */
void memory_note_freed(bridge *self) {
    if (self->graph_pass != self->pass)
        self->graph_bytes = 0;
    int64_t highest = pool_in_use(self->context->pool) + (int64_t)CYCLE_BYTES;
    if (self->paced_at > highest)
        self->paced_at = highest;
}

bool memory_collect(lua_State *L, bridge *self) {
    if (!may_collect(L, self))
        return false;
    arm_sweep(L, self);
    lua_gc(L, LUA_GCCOLLECT, 0);
    return true;
}

bool memory_should_retry(lua_State *L, bridge *self, moth_status status, bool *retried) {
    lua_State *outer = self->calling_thread;
    self->calling_thread = L;
    bool retry = context_should_retry(self->context, status, retried);
    self->calling_thread = outer;
    return retry;
}

static void free_if_collected(lua_State *L, handles *all, uint32_t index) {
    if (!all->slots[index].tensor || all->slots[index].unowned)
        return;
    lua_rawgeti(L, UP_OWNERS, (int)index);
    if (!lua_istable(L, -1))
        handles_free(all, index);
    lua_pop(L, 1);
}

/* An index past the array part of the table of owners sends compiled code down a side trace at every call
 * site, which doubles a program's machine code. A table grows only as it fills, so its gaps are filled for a
 * moment. */
static void widen_owners(lua_State *L, bridge *self) {
    if (self->handles.count <= self->owners_room / 4 * 3)
        return;
    while (self->handles.count > self->owners_room / 4 * 3)
        self->owners_room *= 2;
    for (int pass = 0; pass < 2; pass++) {
        for (int index = 1; index < self->owners_room; index++) {
            lua_rawgeti(L, UP_OWNERS, index);
            if (!lua_istable(L, -1)) {
                pass == 0 ? lua_pushboolean(L, true) : lua_pushnil(L);
                lua_rawseti(L, UP_OWNERS, index);
            }
            lua_pop(L, 1);
        }
    }
}

/* Frees the tensors whose Lua objects have gone, once in each cycle: far cheaper than a finalizer on each. It
 * goes downwards, so that slots are given out upwards. Returns false once the state is closing. */
static int sweep(lua_State *L) {
    bridge *self = lua_touserdata(L, UP_BRIDGE);
    pinning_sweep(L, self);
    for (int index = self->handles.count - 1; index > 0; index--) {
        enum { AHEAD = 16, CACHE_LINE = 64 }; /* by now a tensor has left the processor's cache */
        const tensor *later = tensor_of(self->handles.slots[index > AHEAD ? index - AHEAD : 0].tensor);
        for (size_t at = 0; later && at < sizeof(tensor) + sizeof(storage); at += CACHE_LINE)
            __builtin_prefetch((const char *)later + at, 1);
        if ((uint32_t)index != self->unclaimed)
            free_if_collected(L, &self->handles, (uint32_t)index);
    }
    if (self->context) {
        self->paced_at = pool_in_use(self->context->pool);
        self->swept_at = self->context->pool->taken;
    }
    widen_owners(L, self);
    lua_pushboolean(L, self->context != NULL);
    return 1;
}

/* free(handle) */
static int free_tensor(lua_State *L) {
    bridge *self = bridge_of(L);
    const moth_tensor *x = handles_get(&self->handles, lua_tonumber(L, 1));
    if (x && recorder_is_involved(self->context) && tensor_of(x)->storage->borrowed)
        compiled_end_borrowing(L, self);
    if (x)
        handles_free(&self->handles, handle_index(lua_tonumber(L, 1)));
    memory_note_freed(self);
    return 0;
}

/* keep(handle) takes a tensor out of its scope, and has its elements stored if they are deferred. */
static int keep(lua_State *L) {
    bridge *self = bridge_of(L);
    const moth_tensor *x = handles_get(&self->handles, lua_tonumber(L, 1));
    if (x)
        handles_move(&self->handles, handle_index(lua_tonumber(L, 1)), 0);
    if (x && recorder_is_involved(self->context))
        bridge_check(L, recorder_keep(self->context, x));
    return 0;
}

/* outlives(handle, scope) says whether a tensor is alive, and not of that scope. */
static int outlives(lua_State *L) {
    const handles *all = &bridge_of(L)->handles;
    double handle = lua_tonumber(L, 1);
    lua_pushboolean(L, handles_get(all, handle) &&
                           all->slots[handle_index(handle)].scope != lua_tointeger(L, 2));
    return 1;
}

/* Whether a new tensor may outlive the scope of one that it holds: that is neither its own scope, nor one
 * around it in the same coroutine. */
bool ffi_may_outlive(void *state, double holder, double held) {
    const bridge *self = state;
    if (!handles_get(&self->handles, holder) || !handles_get(&self->handles, held))
        return false;
    uint32_t own = self->handles.slots[handle_index(holder)].scope;
    uint32_t other = self->handles.slots[handle_index(held)].scope;
    const mode_stack *top = self->context->blocks.top;
    if (!other || other == own)
        return false;
    for (int i = 0; own && i < top->depth; i++) {
        if (top->frames[i].scope == other)
            return false;
    }
    return true;
}

static int report(lua_State *L) {
    bridge *self = bridge_of(L);
    if (self->unclaimed && lua_gc(L, LUA_GCISRUNNING, 0))
        free_if_collected(L, &self->handles, self->unclaimed);
    moth_memory used = moth_memory_used(self->context);
    return push_counts(L, (int64_t[]){used.tensors, used.bytes, used.peak_bytes, used.allocations});
}

/* Collects first, so that the memory of unreachable tensors is returned too. */
static int empty_cache(lua_State *L) {
    bridge *self = bridge_of(L);
    memory_collect(L, self);
    moth_empty_cache(self->context);
    return 0;
}

/* configure(threads, max_bytes, manual_gc, deterministic); nil leaves a setting as it is. */
static int configure(lua_State *L) {
    bridge *self = bridge_of(L);
    if (!lua_isnoneornil(L, 4))
        bridge_check(L, moth_set_deterministic(self->context, lua_toboolean(L, 4)));
    if (!lua_isnil(L, 1))
        moth_set_threads(self->context, (int)lua_tointeger(L, 1));
    if (!lua_isnil(L, 2))
        moth_set_max_bytes(self->context, (int64_t)lua_tonumber(L, 2));
    if (!lua_isnil(L, 3))
        self->manual_gc = lua_toboolean(L, 3);
    return 0;
}

static int is_deterministic(lua_State *L) {
    lua_pushboolean(L, moth_is_deterministic(bridge_of(L)->context));
    return 1;
}

double ffi_clock(void) {
    return os_clock();
}

const luaL_Reg memory_functions[] = {
    {"sweep", sweep},
    {"free", free_tensor},
    {"keep", keep},
    {"memory", report},
    {"configure", configure},
    {"empty_cache", empty_cache},
    {"outlives", outlives},
    {"is_deterministic", is_deterministic},
    {0},
};

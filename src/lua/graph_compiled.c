/* Compiled functions: the Lua side of the recorder. See lua/graph/compile.lua. */
#include "bridge.h"
#include "core/dtype.h"
#include "graph/recorder_state.h"

#define COMPILED "moth.Compiled"

static int collect(lua_State *L) {
    const bridge *self = lua_touserdata(L, UP_BRIDGE);
    recorder_forget(self->context ? self->context->recorder : NULL, lua_touserdata(L, 1));
    return 0;
}

/* new_compiled() */
static int new_compiled(lua_State *L) {
    bridge_check(L, recorder_open(bridge_of(L)->context));
    bridge_of(L)->has_compiled = true;
    bridge_push_userdata(L, sizeof(compiled), COMPILED, collect);
    return 1;
}

/* enter_compiled(state) returns what leave_compiled takes. */
static int enter_compiled(lua_State *L) {
    bridge *self = bridge_of(L);
    compiled *function = lua_touserdata(L, 1);
    bridge_check(L, mode_stacks_enter(L, self, &(frame){FRAME_COMPILED, .compiled = function}));
    function->calls++;
    function->open_calls++;
    function->kernels = function->breaks = function->has_flushed = 0;
    return 2;
}

/* leave_compiled(stack, depth, state) returns whether the call's results may be deferred. A call inside
 * another leaves them to that one. */
static int leave_compiled(lua_State *L) {
    bridge *self = bridge_of(L);
    compiled *function = lua_touserdata(L, 3);
    const recorder *all = self->context->recorder;
    mode_stacks_leave(L, self);
    function->open_calls--;
    if (function->probe.is_used)
        probe_end_call(self->context, &function->probe, function->calls);
    bool owns_tape = all->tape.ops.count && all->owner == function;
    lua_pushboolean(L,
                    (owns_tape || function->has_flushed) && self->context->blocks.now.compiled != function);
    return 1;
}

/* compiled_stats(state) returns the counts of calls, plans and kernels. */
static int compiled_stats(lua_State *L) {
    const compiled *function = lua_touserdata(L, 1);
    return push_counts(L, (int64_t[]){function->calls, function->plans.built, function->kernels, 0});
}

/* The script holds each result until the collector has run. Where that would have the plan store as much as
 * drives a whole cycle, the cycle comes first. */
static void collect_if_due(lua_State *L, bridge *self, bool has_returned) {
    int64_t limit = self->context->pool->max_bytes / 8, due = 4096 * (int64_t)lua_gc(L, LUA_GCCOUNT, 0);
    due = due > CYCLE_BYTES ? due : CYCLE_BYTES;
    if (flush_may_waste(self->context->recorder, has_returned, limit && limit < due ? limit : due))
        memory_collect(L, self);
}

/* Runs one of flush_all, flush_begin and flush_step, where the collector can be reached. The argument is the
 * state of a function that has returned, or nil. */
static int flush_by(lua_State *L, moth_status (*run)(recorder *self, bool has_returned, bool may_collect)) {
    bridge *self = bridge_of(L);
    recorder *all = self->context->recorder;
    const compiled *returned = lua_touserdata(L, 1);
    if (returned && returned->open_calls)
        returned = NULL;
    collect_if_due(L, self, all->owner == returned);
    lua_State *outer = self->calling_thread;
    self->calling_thread = L;
    moth_status status = run(all, all->owner == returned, true);
    self->calling_thread = outer;
    self->pending = NULL;
    bridge_check(L, status);
    return 0;
}

/* flush(state) */
static int flush(lua_State *L) {
    return flush_by(L, flush_all);
}

static moth_status step(recorder *self, bool has_returned, bool may_collect) {
    (void)has_returned;
    return flush_step(self, may_collect);
}

/* run_kernel() */
static int run_kernel(lua_State *L) {
    return flush_by(L, step);
}

enum { MOST_DESCRIBED = 256 };

/* next_kernel(state) begins a flush, and describes the kernel that is to run; nil after the last. The ops are
 * copied first, as making a table may run a finalizer, and that may flush. */
static int next_kernel(lua_State *L) {
    flush_by(L, flush_begin);
    const recorder *all = bridge_of(L)->context->recorder;
    if (!all->running)
        return 0;
    const plan *planned = all->running;
    const plan_kernel *kernel = &planned->kernels.items[all->next_kernel];
    const tape *recorded = &all->tape;
    const int *ops = planned->lists.items + kernel->first_op;
    const char *names[MOST_DESCRIBED], *device = recorded->ops.items[*ops]->device->name;
    int64_t numbers[MOST_DESCRIBED], bytes = 0;
    int count = 0;
    for (; count < kernel->op_count && count < MOST_DESCRIBED; count++) {
        names[count] = recorded->ops.items[ops[count]]->op->name;
        numbers[count] = all->recorded - recorded->ops.count + ops[count] + 1;
    }
    const tape_access *last = NULL; /* each component of an unrolled store is listed */
    FOR_EACH_KERNEL_ACCESS(each, planned, kernel, recorded) {
        bytes += each->writes && each != last ? each->tensor->numel * dtype_size(each->tensor->dtype) : 0;
        last = each;
    }
    lua_createtable(L, 0, 6);
    set_string(L, "device", device);
    lua_pushnumber(L, (double)bytes);
    lua_setfield(L, -2, "bytes");
    lua_createtable(L, count, 0);
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushstring(L, names[i]);
        lua_rawseti(L, -3, i + 1);
        lua_pushnumber(L, (double)numbers[i]);
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -3, "numbers");
    lua_setfield(L, -2, "ops");
    return 1;
}

static int excuse_break(lua_State *L) {
    recorder_excuse_break(bridge_of(L)->context);
    return 0;
}

/* deferred_count() */
static int deferred_count(lua_State *L) {
    const recorder *all = bridge_of(L)->context->recorder;
    lua_pushnumber(L, all ? (double)all->recorded : 0);
    return 1;
}

static void push_mode(lua_State *L, const key *which) {
    luaL_checkstack(L, 1, "the modes");
    if (which && which->kind == KEY_MODE)
        push_key_number(L, which);
}

/* entered_modes() returns the numbers of the modes that blocks and switches name, the innermost first. A
 * handler that is running makes no difference. */
static int entered_modes(lua_State *L) {
    bridge *self = bridge_of(L);
    bridge_check(L, mode_stacks_update(L, self));
    const blocks *state = &self->context->blocks;
    lua_settop(L, 0);
    for (const mode_stack *each = state->top; each; each = each->outer) {
        for (int i = each->depth - 1; i >= 0; i--)
            push_mode(L, each->frames[i].kind == FRAME_INCLUDE && !each->frames[i].resumed
                             ? each->frames[i].key
                             : NULL);
    }
    for (int i = state->switch_count - 1; i >= 0; i--)
        push_mode(L, state->switches[i].key);
    return lua_gettop(L);
}

void compiled_break(lua_State *L, bridge *self, int index, const char *reason) {
    moth_context *context = self->context;
    bridge_check(L, mode_stacks_update(L, self));
    compiled *function = context->blocks.now.compiled;
    recorder_want(context, &values_check_tensor(L, self, index, reason)->public);
    if (function)
        probe_end_stretch(context, &function->probe);
    if (function || (self->has_compiled && context->recorder->tape.ops.count)) {
        lua_getfield(L, UP_SHARED, "take_break");
        lua_pushstring(L, function ? reason : NULL);
        lua_call(L, 1, 0);
    }
    moth_status status;
    bool retried = false;
    do
        status = recorder_settle(context, &values_check_tensor(L, self, index, reason)->public);
    while (memory_should_retry(L, self, status, &retried));
    bridge_check(L, status);
}

void compiled_end_borrowing(lua_State *L, bridge *self) {
    if (self->context->blocks.now.compiled)
        probe_end_stretch(self->context, &self->context->blocks.now.compiled->probe);
    bridge_check(L, recorder_settle(self->context, NULL));
}

/* compiled_address(state) returns the address of a state, or without one, of the running function's. */
static int compiled_address(lua_State *L) {
    lua_pushlightuserdata(L,
                          lua_gettop(L) ? lua_touserdata(L, 1) : bridge_of(L)->context->blocks.now.compiled);
    return 1;
}

/* enter_fused() has ops deferred as those of a graph are, and returns what leave takes. Inside a compiled
 * function, it does and returns nothing. */
static int enter_fused(lua_State *L) {
    bridge *self = bridge_of(L);
    bridge_check(L, mode_stacks_update(L, self));
    if (self->context->blocks.now.compiled)
        return 0;
    bridge_check(L, recorder_open(self->context));
    self->has_compiled = true;
    bridge_check(
        L, mode_stacks_enter(L, self, &(frame){FRAME_COMPILED, .compiled = recorder_graphs(self->context)}));
    return 2;
}

const luaL_Reg compiled_functions[] = {{"enter_fused", enter_fused},
                                       {"new_compiled", new_compiled},
                                       {"enter_compiled", enter_compiled},
                                       {"leave_compiled", leave_compiled},
                                       {"compiled_stats", compiled_stats},
                                       {"compiled_address", compiled_address},
                                       {"flush", flush},
                                       {"next_kernel", next_kernel},
                                       {"run_kernel", run_kernel},
                                       {"excuse_break", excuse_break},
                                       {"deferred_count", deferred_count},
                                       {"entered_modes", entered_modes},
                                       {0}};

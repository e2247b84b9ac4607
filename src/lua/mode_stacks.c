/* Blocks, scopes and coroutines: the Lua side of the mode stacks of core/blocks.h.
 *
 * Lua has no hook on resume, and patching coroutine.resume would miss a host's lua_resume. So a coroutine's
 * mode stack is in force while the coroutine's status is 0. The mode stack is a userdata that only the
 * coroutine's own Lua stack holds, and that holds the coroutine in turn. If the coroutine is abandoned, the
 * finalizer unlinks the mode stack before the coroutine's memory is freed.
 *
 * Asking every coroutine for its status would make the ones that wait slow each op. So if there are many, the
 * chain of resumes is traced from the main thread instead. That fails where a host has resumed one. */
#include "bridge.h"

/* Pops frames down to `depth`. A scope among them was cut short, so all its tensors are freed. */
static void unwind(bridge *self, mode_stack *which, int depth) {
    for (int i = depth; i < which->depth; i++) {
        if (which->frames[i].scope)
            handles_close_scope(&self->handles, which->frames[i].scope);
    }
    blocks_leave(&self->context->blocks, which, depth);
}

static int collect_stack(lua_State *L) {
    bridge *self = lua_touserdata(L, UP_BRIDGE);
    mode_stack *abandoned = lua_touserdata(L, 1);
    if (self->context)
        unwind(self, abandoned, 0);
    moth_free(abandoned->frames);
    *abandoned =
        (mode_stack){.thread = abandoned->thread}; /* another finalizer may yet resume the coroutine */
    return 0;
}

static mode_stack *push_stack(lua_State *L, bridge *self) {
    if (L != self->main_thread && lua_pushthread(L)) {
        lua_pop(L, 1);
        self->main_thread = L;
    }
    if (L == self->main_thread) {
        lua_pushnil(L);
        return &self->context->blocks.main;
    }
    lua_rawget(L, UP_MODE_STACKS);
    mode_stack *found = lua_touserdata(L, -1);
    if (found)
        return found;
    lua_pop(L, 1);
    found = lua_newuserdata(L, sizeof *found);
    *found = (mode_stack){.thread = L};
    bridge_push_finalizer(L, collect_stack);
    lua_pushthread(L);
    lua_rawseti(L, -2, 1);
    lua_setmetatable(L, -2);
    lua_pushthread(L);
    lua_pushvalue(L, -2);
    lua_rawset(L, UP_MODE_STACKS);
    return found;
}

/* The mode stack at index 1. Nil means the main one, and true the running thread's. */
static mode_stack *stack_at(lua_State *L, bridge *self) {
    blocks *state = &self->context->blocks;
    if (L == self->main_thread || lua_isnil(L, 1))
        return &state->main;
    if (lua_isuserdata(L, 1))
        return lua_touserdata(L, 1);
    return state->top->thread == L ? state->top : push_stack(L, self);
}

/* The coroutine that `thread` has resumed: the argument of coroutine.resume, or the upvalue of what
 * coroutine.wrap made. NULL if a host resumed it. */
static lua_State *resumed_by(lua_State *thread) {
    lua_Debug call;
    if (!lua_getstack(thread, 0, &call) || !lua_checkstack(thread, 3) || !lua_getinfo(thread, "f", &call))
        return NULL;
    int before = lua_gettop(thread) - 1;
    if (!lua_getupvalue(thread, -1, 1))
        lua_getlocal(thread, &call, 1);
    lua_State *resumed = lua_tothread(thread, -1);
    lua_settop(thread, before);
    return resumed;
}

enum { MORE_THAN_LUA_NESTS = 1000 };

/* How many resumes lie between a running coroutine and the innermost one, `L`. */
static int distance_to(lua_State *thread, lua_State *L) {
    int distance = 0;
    for (; thread && thread != L && distance < MORE_THAN_LUA_NESTS; distance++)
        thread = resumed_by(thread);
    return thread ? distance : MORE_THAN_LUA_NESTS;
}

enum { FEW_STACKS = 8, UNTRACEABLE = -1 };

static void add_running(blocks *state, mode_stack *which) {
    which->running = true;
    which->outer = state->top;
    state->top = which;
}

/* Finds the running stacks by tracing the resumes that lead to the coroutine `L`. Gives false if it cannot.
 */
static bool trace_resumes(lua_State *L, bridge *self) {
    int count = 0, most = sizeof self->resumed / sizeof(lua_State *);
    for (lua_State *thread = self->main_thread; thread != L; self->resumed[count++] = thread) {
        if (!thread || count == most || !(thread = resumed_by(thread)) || lua_status(thread) != 0)
            return false;
    }
    if (!lua_checkstack(L, 2))
        return false;
    for (int i = 0; i < count; i++, lua_pop(L, 1)) {
        lua_pushthread(self->resumed[i]);
        lua_xmove(self->resumed[i], L, 1);
        lua_rawget(L, UP_MODE_STACKS);
        mode_stack *found = lua_touserdata(L, -1);
        if (found && found->depth)
            add_running(&self->context->blocks, found);
    }
    self->resumed_count = count;
    return true;
}

static void ask_every_thread(lua_State *L, blocks *state) {
    for (mode_stack *each = state->open; each; each = each->next) {
        if (lua_status(each->thread) != 0)
            continue;
        mode_stack **link = &state->top;
        while ((*link)->outer && distance_to((*link)->thread, L) <= distance_to(each->thread, L))
            link = &(*link)->outer;
        each->running = true;
        each->outer = *link;
        *link = each;
    }
}

/* On the main thread, a coroutine runs only if it has called the host, and the host has called back. */
__attribute__((noinline)) moth_status mode_stacks_rebuild(lua_State *L, bridge *self, bool is_running) {
    blocks *state = &self->context->blocks;
    bool may_trace = IS_FOR_SPEED && is_running && state->open_count > FEW_STACKS;
    for (; state->top != &state->main; state->top = state->top->outer) {
        state->top->running = false;
        may_trace &= L != self->main_thread || lua_status(state->top->thread) != 0;
    }
    self->resumed_count = may_trace ? UNTRACEABLE : 0;
    if (!may_trace || !trace_resumes(L, self))
        ask_every_thread(L, state);
    return blocks_refresh(state) ? MOTH_OK : context_no_memory(self->context);
}

/* Whether each running coroutine was still resumed by the one before it. Under the FFI, the running thread
 * must not be inspected. */
static bool chain_holds(const blocks *state, const lua_State *running) {
    for (const mode_stack *each = state->top; each->outer && each->outer->outer; each = each->outer) {
        lua_State *thread = each->outer->thread;
        for (int i = 0; running && thread && thread != running && thread != each->thread; i++)
            thread = i < MORE_THAN_LUA_NESTS ? resumed_by(thread) : NULL;
        if (thread != each->thread)
            return false;
    }
    return true;
}

static bool resumes_hold(const bridge *self, const lua_State *running) {
    lua_State *thread = self->main_thread;
    for (int i = 0; i < self->resumed_count; i++) {
        if (thread == running || (thread = resumed_by(thread)) != self->resumed[i])
            return false;
    }
    return thread == running;
}

__attribute__((noinline)) bool mode_stacks_follow(const bridge *self, lua_State *running) {
    const blocks *state = &self->context->blocks;
    if (IS_FOR_SPEED && running && self->main_thread && state->open_count > FEW_STACKS &&
        self->resumed_count != UNTRACEABLE) {
        for (const mode_stack *each = state->top; each->outer; each = each->outer) {
            if (lua_status(each->thread) != 0)
                return false;
        }
        if (self->resumed_count)
            return resumes_hold(self, running);
        if (running == self->main_thread ? state->top == &state->main : resumed_by(self->main_thread) != NULL)
            return running == self->main_thread;
    }
    for (const mode_stack *each = state->open; each; each = each->next) {
        if ((lua_status(each->thread) == 0) != each->running)
            return false;
    }
    return chain_holds(state, running);
}

moth_status mode_stacks_enter(lua_State *L, bridge *self, const frame *entered) {
    /* Overflow the Lua stack now rather than outside the frame's pcall, where the frame would leak. */
    enum { HEADROOM = 160 };
    luaL_checkstack(L, HEADROOM, "entering a block or a handler");
    mode_stack *current = push_stack(L, self);
    lua_pushinteger(L, current->depth);
    MOTH_TRY(mode_stacks_update(L, self));
    return blocks_push(&self->context->blocks, current, entered) ? MOTH_OK : context_no_memory(self->context);
}

static int enter(lua_State *L, bridge *self, frame entered) {
    return mode_stacks_enter(L, self, &entered) == MOTH_OK ? 2 : bridge_raise(L);
}

/* enter(key, included) returns what leave takes. */
static int enter_block(lua_State *L) {
    return enter(L, bridge_of(L),
                 (frame){lua_toboolean(L, 2) ? FRAME_INCLUDE : FRAME_EXCLUDE, .key = key_at(L, 1)});
}

/* resume(id) re-enables the key that is handling this op. It returns nothing if there is no such key. */
static int resume(lua_State *L) {
    bridge *self = bridge_of(L);
    const mode_stack *current = push_stack(L, self);
    bridge_check(L, mode_stacks_update(L, self));
    const frame *handler = blocks_handler_of(current, check_op(L, self, 1));
    if (!handler || !blocks_was_included(&self->context->blocks, current, handler))
        return 0;
    return enter(L, self, (frame){FRAME_INCLUDE, .resumed = true, .key = handler->key});
}

/* standing(key) returns whether the key's innermost block, or else its switch, includes it; and whether the
 * running coroutine has itself opened a block that includes it. */
static int standing(lua_State *L) {
    bridge *self = bridge_of(L);
    const key *which = key_at(L, 1);
    const mode_stack *current = push_stack(L, self);
    bridge_check(L, mode_stacks_update(L, self));
    const blocks *state = &self->context->blocks;
    const frame *innermost = NULL;
    bool entered = false;
    for (const mode_stack *each = state->top; each; each = each->outer) {
        for (int i = each->depth - 1; i >= 0; i--) {
            const frame *block = &each->frames[i];
            if (block->key == which && block->kind <= FRAME_EXCLUDE && !block->resumed) {
                innermost = innermost ? innermost : block;
                entered |= each == current && block->kind == FRAME_INCLUDE;
            }
        }
    }
    lua_pushboolean(L, innermost ? innermost->kind == FRAME_INCLUDE : blocks_height_of(state, which) > 0);
    lua_pushboolean(L, entered);
    return 2;
}

void mode_stacks_leave(lua_State *L, bridge *self) {
    unwind(self, stack_at(L, self), (int)lua_tointeger(L, 2));
}

/* leave(stack, depth, result) pops frames, and returns whether `result` is the handle of a live tensor. */
FLATTEN static int leave(lua_State *L) {
    bridge *self = bridge_of(L);
    bool is_live = handles_get(&self->handles, lua_tonumber(L, 3));
    mode_stacks_leave(L, self);
    lua_pushboolean(L, is_live);
    return 1;
}

/* switch(key, exclude, on) */
static int set_switch(lua_State *L) {
    bridge *self = bridge_of(L);
    if (!blocks_switch(&self->context->blocks, key_at(L, 1), lua_toboolean(L, 2), lua_toboolean(L, 3)))
        return BRIDGE_NO_MEMORY(L, self);
    return 0;
}

static int is_grad_enabled(lua_State *L) {
    bridge *self = bridge_of(L);
    bridge_check(L, mode_stacks_update(L, self));
    lua_pushboolean(L, !self->context->blocks.now.autograd_off);
    return 1;
}

/* included() returns the numbers of the keys that are included now, the lowest first. */
static int included(lua_State *L) {
    bridge *self = bridge_of(L);
    bridge_check(L, mode_stacks_update(L, self));
    const blocks *state = &self->context->blocks;
    luaL_checkstack(L, state->now.count, "the included keys");
    for (int i = 0; i < state->now.count; i++)
        push_key_number(L, state->places[state->now.first + i].anchor);
    return state->now.count;
}

static int is_in_kernel(lua_State *L) {
    lua_pushboolean(L, bridge_of(L)->context->blocks.now.in_kernel);
    return 1;
}

/* handling(id) returns the number of the key that is handling this op, if there is one. */
static int handling(lua_State *L) {
    bridge *self = bridge_of(L);
    const frame *handler = blocks_handler_of(push_stack(L, self), check_op(L, self, 1));
    if (handler)
        push_key_number(L, handler->key);
    return handler != NULL;
}

static int enter_unscoped(lua_State *L) {
    return enter(L, bridge_of(L), (frame){FRAME_SCOPE, .is_unscoped = true});
}

/* Returns what leave takes, and the scope. */
static int enter_scope(lua_State *L) {
    bridge *self = bridge_of(L);
    enter(L, self, (frame){FRAME_SCOPE});
    blocks *state = &self->context->blocks;
    uint32_t scope = handles_open_scope(&self->handles);
    if (!scope) {
        blocks_leave(state, state->top, state->top->depth - 1);
        return BRIDGE_NO_MEMORY(L, self);
    }
    blocks_name_scope(state, scope);
    lua_pushinteger(L, scope);
    return 3;
}

/* mark(label) enters a frame that changes no key. It returns what leave takes. */
static int mark(lua_State *L) {
    return enter(L, bridge_of(L), (frame){FRAME_MARK, .label = (uint32_t)lua_tointeger(L, 1)});
}

/* label() returns the innermost label, or 0, if a mode is on here. Otherwise it returns nil, and whether one
 * may be on in another coroutine. */
static int label(lua_State *L) {
    bridge *self = bridge_of(L);
    const blocks *state = &self->context->blocks;
    bridge_check(L, mode_stacks_update(L, self));
    state->now.is_watched || state->now.label ? lua_pushinteger(L, state->now.label) : lua_pushnil(L);
    lua_pushboolean(L, state->mode_frames > 0);
    return 2;
}

/* start_pass(label, releases) begins a backward pass, in which each fingerprint is verified once more. Its
 * mark makes this coroutine's mode stack the innermost. */
static int start_pass(lua_State *L) {
    bridge *self = bridge_of(L);
    self->pass++;
    if (recorder_is_involved(self->context) && lua_toboolean(L, 2))
        recorder_note_backward(self->context);
    return mark(L);
}

/* Frees the tensors of a pass's scratch scope if that `is_open`, and then leaves it open or not, as `wanted`.
 * Says whether it is open: it is not if memory has run out. */
bool ffi_scratch(void *state, bool is_open, bool wanted) {
    bridge *self = state;
    blocks *all = &self->context->blocks;
    if (!HAS_AUTOGRAD)
        return false;
    if (is_open && wanted) {
        handles_empty_scope(&self->handles, all->top->frames[all->top->depth - 1].scope);
        memory_note_released(self);
        return true;
    }
    if (is_open)
        unwind(self, all->top, all->top->depth - 1);
    uint32_t scope = wanted && mode_stacks_are_current(self, vm_running(&self->vm))
                         ? handles_open_scope(&self->handles)
                         : 0;
    if (scope && blocks_push(all, all->top, &(frame){FRAME_SCOPE, scope}))
        return true;
    if (scope)
        handles_close_scope(&self->handles, scope);
    return false;
}

/* leave_scope(stack, depth, survivors) frees the scope's tensors, except those whose handles are listed,
 * which move to the enclosing scope. It returns whether any scope is still open, and the scope that got
 * survivors, or 0. */
static int leave_scope(lua_State *L) {
    bridge *self = bridge_of(L);
    mode_stack *current = stack_at(L, self);
    int depth = (int)lua_tointeger(L, 2), survivors = lua_istable(L, 3) ? (int)lua_objlen(L, 3) : 0;
    if (depth < 0 || depth >= current->depth)
        return luaL_argerror(L, 2, "the scope has been collected");
    uint32_t scope = current->frames[depth].scope;
    current->frames[depth].scope = 0;
    unwind(self, current, depth);
    uint32_t outer =
        survivors && mode_stacks_update(L, self) == MOTH_OK ? self->context->blocks.now.scope : 0;
    for (int i = 1; i <= survivors; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, 3, i);
        double handle = lua_tonumber(L, -1);
        if (handles_get(&self->handles, handle) && self->handles.slots[handle_index(handle)].scope == scope)
            handles_move(&self->handles, handle_index(handle), outer);
    }
    handles_close_scope(&self->handles, scope);
    memory_note_freed(self);
    lua_pushboolean(L, self->handles.scopes > 0);
    lua_pushinteger(L, outer);
    return 2;
}

const luaL_Reg mode_stack_functions[] = {
    {"enter", enter_block},
    {"resume", resume},
    {"standing", standing},
    {"leave", leave},
    {"switch", set_switch},
    {"is_grad_enabled", is_grad_enabled},
    {"enter_scope", enter_scope},
    {"enter_unscoped", enter_unscoped},
    {"leave_scope", leave_scope},
    {"is_in_kernel", is_in_kernel},
    {"handling", handling},
    {"included", included},
    {"start_pass", start_pass},
    {"mark", mark},
    {"label", label},
    {0},
};

/* The two entries from Lua into the dispatcher: see bridge.h. A "quick" call is one through the FFI, and it
 * is "pending" once it has selected a Lua handler. A boxed call is a table of arguments in schema order. */
#include "bridge.h"
#include "core/call.h"
#include "core/dtype.h"
#include "core/protocol.h"

#include <string.h>

/* Deeper nesting of handlers, kernels and composites is reported as runaway recursion. */
enum { MAX_NESTING = 500 };

/* Gives false if a tensor was freed. */
static inline bool read_quick(const bridge *self, unsigned kind, double payload, moth_value *value) {
    if (kind == QUICK_TENSOR)
        return (*value = value_of_tensor(handles_get(&self->handles, payload))).tensor;
    if (kind == QUICK_NIL)
        *value = (moth_value){MOTH_KIND_NONE};
    else if (kind == QUICK_NUMBER)
        *value = value_of_lua_number(payload);
    else
        *value = (moth_value){MOTH_KIND_BOOL, .boolean = payload != 0};
    return true;
}

/* Sets the list for the next call with QUICK_LIST, if its `count` items are integers. The list serves one
 * call, as a finalizer may run in between with a list of its own. */
void ffi_quick_list(void *state, int count, double a, double b, double c, double d, double e, double f) {
    bridge *self = state;
    const double given[] = {a, b, c, d, e, f};
    self->has_quick_list = true;
    self->quick_list_count = count;
    for (int i = 0; self->has_quick_list && i < count; i++) {
        moth_value item = value_of_number(given[i]);
        self->has_quick_list = item.kind == MOTH_KIND_INT;
        self->quick_list[i] = item.integer;
    }
}

/* The first argument's storage. Ask before the call: a shape rule may put a temporary in that place. */
static inline const storage *source_of(const moth_op *op, const moth_value *args) {
    return op->schema->arg_count && args->kind == MOTH_KIND_TENSOR ? tensor_of(args->tensor)->storage : NULL;
}

/* What Lua has yet to do for the tensor that a built-in kernel has returned: QUICK_VIEW if it needs a base
 * (see Note [Bases] in lua/internal/tensor.lua), and QUICK_OBSERVED if autograd must record the call. */
static inline int follow_up(const bridge *self, const moth_op *op, const storage *source, moth_tensor *result,
                            bool observed) {
    bool is_view = source == tensor_of(result)->storage && op != op_detach;
    if (!HAS_AUTOGRAD || !observed || dtype_category(result->dtype) != dtype_category(MOTH_FLOAT32))
        return is_view * QUICK_VIEW;
    tensors_mark_grad(self, tensor_of(result), true, false);
    return is_view * QUICK_VIEW + QUICK_OBSERVED;
}

/* Not inlined, or a flattened caller would get a copy of the whole recorder. What native code calls is never
 * deferred. */
__attribute__((noinline)) static moth_status record(moth_context *context, const moth_op *op,
                                                    const choice *chosen, const moth_value *args,
                                                    moth_value *results, verdict *outcome) {
    compiled *owner = context->native_depth ? NULL : context->blocks.now.compiled;
    return recorder_offer(context, owner, op, chosen, args, results, outcome);
}

/* Offers a call to the recorder, if there is one at work. */
static inline moth_status offer(moth_context *context, const moth_op *op, const choice *chosen,
                                const moth_value *args, moth_value *results, verdict *outcome) {
    *outcome = VERDICT_RUN;
    return recorder_is_involved(context) ? record(context, op, chosen, args, results, outcome) : MOTH_OK;
}

/* ffi_quick_call, for a call that has no shortcut. */
FLATTEN __attribute__((noinline)) static double quick_dispatch(bridge *self, const moth_op *op, int kinds,
                                                               const double given[QUICK_ARGS + 1]) {
    moth_context *context = self->context;
    arguments bound;
    moth_value *args = bound.values;
    for (int i = 0, count = op->schema->arg_count; i < count; i++) {
        if (!read_quick(self, (unsigned)kinds % QUICK_BOXED >> 2 * i & 3, given[i], &args[i]))
            return QUICK_DECLINED;
    }
    if (kinds & QUICK_LIST)
        args[1] = (moth_value){MOTH_KIND_INTS, self->quick_list_count, .integers = self->quick_list};
    choice *chosen = &self->pending_choice;
    if (arguments_bind(context, op, &bound) != MOTH_OK ||
        dispatch_choose(context, op, args, chosen) != MOTH_OK)
        return QUICK_DECLINED;
    bool observed = chosen->route != ROUTE_NATIVE;
    if (observed &&
        !(HAS_AUTOGRAD && chosen->key == context->autograd && dispatch_observe(context, op, args, chosen))) {
        if (chosen->route == ROUTE_LIBRARY ||
            (recorder_is_involved(context) && chosen->key->backend && chosen->route != ROUTE_COMPOSITE))
            return QUICK_DECLINED;
        self->pending = op;
        self->pending_has_list = kinds & QUICK_LIST;
        return QUICK_SCRIPTED;
    }
    /* A device's kernel may ask for the script's line, or report an earlier op's error, which a second try
     * would lose. */
    if (chosen->key->backend->device.driver || chosen->device->driver)
        return QUICK_DECLINED;
    const storage *source = source_of(op, args);
    moth_value result;
    verdict outcome;
    if (offer(context, op, chosen, args, &result, &outcome) != MOTH_OK || outcome >= VERDICT_FLUSH ||
        (outcome == VERDICT_RUN &&
         call_native(context, op, chosen->key->backend, chosen->device, args, &result) != MOTH_OK))
        return QUICK_DECLINED;
    if (op->in_place) {
        moth_tensor_release(result.tensor);
        return QUICK_IN_PLACE;
    }
    double marks = follow_up(self, op, source, result.tensor, observed) / (double)QUICK_MARKS;
    double handle = bridge_add_quickly(self, result.tensor);
    return handle < 0 ? handle - marks : handle + marks;
}

/* Calls an op that returns one tensor, with four arguments; a fifth has its default. `kinds` has two bits for
 * each argument, plus QUICK_BOXED if keyword-only arguments are given by position, and QUICK_LIST if the
 * second is a list. Gives one of these:
 * - The result's handle, plus what follow_up gives over QUICK_MARKS; negated if the tensor is unowned.
 * - QUICK_IN_PLACE, if the result is the first argument.
 * - QUICK_SCRIPTED, if a Lua handler was selected. The call is then pending.
 * - QUICK_DECLINED, for a device or a native library's code, or after a failure, which has no effect. Use
 * `call`. */
FLATTEN double ffi_quick_call(void *state, int id, int kinds, double a, double b, double c, double d) {
    bridge *self = state;
    moth_context *context = self->context;
    bool has_list = self->has_quick_list;
    self->pending = NULL;
    self->has_quick_list = false;
    if (!context || !mode_stacks_are_current(self, vm_running(&self->vm)) || memory_needs_pacing(self) ||
        !handles_reserve(&self->handles))
        return QUICK_DECLINED;
    const moth_op *op = op_by_id(context, id);
    unsigned each = (unsigned)kinds % QUICK_BOXED;
    if ((!(kinds & QUICK_BOXED) && each >> 2 * op->schema->positional_count) ||
        (kinds & QUICK_LIST && !has_list))
        return QUICK_DECLINED;
    moth_value first[SHORTCUT_ARGS];
    moth_tensor *made = NULL;
    if (op->tags & TAG_POINTWISE && !context->blocks.now.count && read_quick(self, each & 3, a, &first[0]) &&
        read_quick(self, each >> 2 & 3, b, &first[1]) && read_quick(self, each >> 4 & 3, c, &first[2]))
        made = shortcut_call(context, op, first);
    return made ? bridge_add_quickly(self, made) : quick_dispatch(self, op, kinds, (double[]){a, b, c, d, 0});
}

typedef enum purpose { CALLING, TRYING, FORWARDING, EXPLAINING, DECOMPOSING, CHECKING } purpose;

static moth_status check_progress(bridge *self, const moth_op *op, const choice *chosen, bool forwarding) {
    const blocks *state = &self->context->blocks;
    const frame *handler = forwarding && chosen->opened ? blocks_handler_of(state->top, op) : NULL;
    if (handler && handler->opened == chosen->opened && handler->key == chosen->key)
        return protocol_reject_forward(self->context, op, chosen->key);
    if (state->now.nesting >= MAX_NESTING)
        return context_fail(self->context,
                            "%s: handlers are nested %d deep at '%s'; does one call the op that it "
                            "handles?",
                            op->name, MAX_NESTING, chosen->key->name);
    return MOTH_OK;
}

moth_status calls_enter_handler(lua_State *L, bridge *self, const moth_op *op, const choice *chosen,
                                bool forwarding) {
    MOTH_TRY(check_progress(self, op, chosen, forwarding));
    frame entered = choice_frame(chosen, op);
    push_key_number(L, chosen->key);
    lua_pushinteger(L, chosen->route);
    return mode_stacks_enter(L, self, &entered);
}

/* Enters the frame of the pending call, if the running thread has a mode stack in force. Gives the key's
 * number, the route and the stack's former depth as the digits of one number, or else 0: use take_pending. */
FLATTEN double ffi_enter_pending(void *state, bool forwarding) {
    bridge *self = state;
    const moth_op *op = self->pending;
    const choice *chosen = &self->pending_choice;
    lua_State *running = vm_running(&self->vm);
    if (!IS_FOR_SPEED || !op || !running)
        return 0;
    blocks *all = &self->context->blocks;
    mode_stack *current = all->top;
    int depth = current->depth;
    frame entered = choice_frame(chosen, op);
    if (running != (current->outer ? current->thread : self->main_thread) || all->stale ||
        depth >= QUICK_DEPTHS || !vm_has_room(&self->vm, running) ||
        check_progress(self, op, chosen, forwarding) != MOTH_OK || !blocks_push(all, current, &entered))
        return 0;
    self->pending = NULL;
    return (double)((key_number(chosen->key) * QUICK_ROUTES + chosen->route) * QUICK_DEPTHS + depth);
}

/* take_pending(is_wanted, forwarding, list) enters the frame of the pending call. Returns nothing if a
 * finalizer has called an op in between, or if `list` has more keys than the FFI entry got. */
FLATTEN static int take_pending(lua_State *L) {
    bridge *self = bridge_of(L);
    const moth_op *op = lua_toboolean(L, 1) ? self->pending : NULL;
    self->pending = NULL;
    if (!op || (self->pending_has_list && lua_istable(L, 3) && count_entries(L, 3) != self->quick_list_count))
        return 0;
    bridge_check(L, calls_enter_handler(L, self, op, &self->pending_choice, lua_toboolean(L, 2)));
    return 4;
}

/* Refuses tracers: native code would get only the current number, which the trace would bake in. */
static moth_status call_library(lua_State *L, bridge *self, const moth_op *op, lua_arguments *read,
                                bool decomposing) {
    if (HAS_GRAPHS && read->tracers)
        return values_reject_tracer(self->context, op, __builtin_ctz(read->tracers));
    return reentry_call(L, self, op, read, decomposing);
}

/* Gives the view on top of the stack the base of the tensor at `source`, or else that tensor. */
static void set_base(lua_State *L, int source) {
    lua_pushvalue(L, UP_BASE_NAME);
    lua_pushvalue(L, UP_BASE_NAME);
    lua_rawget(L, source);
    if (!lua_toboolean(L, -1))
        lua_copy(L, source, -1);
    lua_rawset(L, -3);
}

/* The arguments are on the stack from index 2. */
static moth_status dispatch(lua_State *L, bridge *self, const moth_op *op, purpose why, lua_arguments *read,
                            int *pushed) {
    choice chosen;
    moth_status suits = values_read(L, self, op, 2, why >= FORWARDING, read);
    if (suits != MOTH_OK || why == CHECKING)
        return why == TRYING && suits == MOTH_ERROR ? MOTH_OK : suits;
    *pushed = 1;
    if (why == DECOMPOSING)
        return call_library(L, self, op, read, true);
    MOTH_TRY(mode_stacks_update(L, self));
    MOTH_TRY(dispatch_choose(self->context, op, read->args.values, &chosen));
    bool observed = HAS_AUTOGRAD && chosen.key == self->context->autograd && why != EXPLAINING &&
                    dispatch_observe(self->context, op, read->args.values, &chosen);
    if (HAS_GRAPHS && read->tracers && chosen.route == ROUTE_NATIVE && why != EXPLAINING)
        return values_reject_tracer(self->context, op,
                                    __builtin_ctz(read->tracers)); /* no trace has seen it */
    moth_value results[MAX_RESULTS], *args = read->args.values, given[MAX_ARGS];
    verdict outcome = VERDICT_RUN;
    if (recorder_is_involved(self->context) && !self->has_compiled) /* a finalizer has interrupted a graph */
        MOTH_TRY(recorder_settle(self->context, NULL));
    if (why != EXPLAINING)
        MOTH_TRY(offer(self->context, op, &chosen, args, results, &outcome));
    if (outcome >= VERDICT_FLUSH) {
        *pushed = 3;
        values_box(L, op, read);
        lua_pushboolean(L, true);
        lua_pushboolean(L, outcome == VERDICT_BREAK);
        return MOTH_OK;
    }
    if (chosen.route == ROUTE_LIBRARY && why != EXPLAINING)
        return call_library(L, self, op, read, false);
    if (chosen.route != ROUTE_NATIVE || why == EXPLAINING) {
        *pushed = 5;
        values_box(L, op, read);
        return calls_enter_handler(L, self, op, &chosen, why == FORWARDING);
    }
    if (observed) /* a shape rule may replace arguments, and autograd needs the caller's */
        args = memcpy(given, args, (size_t)op->schema->arg_count * sizeof *args);
    const storage *source = source_of(op, args);
    if (outcome == VERDICT_RUN) {
        lua_State *outer = self->calling_thread;
        self->calling_thread = L;
        moth_status status =
            call_native(self->context, op, chosen.key->backend, chosen.device, args, results);
        self->calling_thread = outer;
        MOTH_TRY(status);
    }
    if (op->in_place) {
        moth_tensor_release(results->tensor);
        lua_pushvalue(L, read->origins[0]);
        return MOTH_OK;
    }
    if (op->schema->result_count != 1)
        return reentry_push_list(L, self, results, op->schema->result_count);
    if (results->kind != MOTH_KIND_TENSOR)
        return values_push(L, self, results);
    int marks = follow_up(self, op, source, results->tensor, observed);
    int fields = marks & QUICK_OBSERVED ? 4 : marks ? 2 : why != CALLING;
    MOTH_TRY(values_push_tensor(L, self, results->tensor, fields));
    if (marks & QUICK_VIEW)
        set_base(L, read->origins[0]);
    if (marks & QUICK_OBSERVED) {
        *pushed = 2;
        values_box(L, op, read);
    }
    return MOTH_OK;
}

/* Makes room for the arguments. The op's id is at index 1. */
static const moth_op *begin(lua_State *L, bridge *self) {
    const moth_op *op = check_op(L, self, 1);
    if (op->schema->arg_count > LUA_MINSTACK / 4)
        luaL_checkstack(L, op->schema->arg_count + LUA_MINSTACK, "the arguments of an op");
    return op;
}

/* Tries the shortcut of a pointwise op, whose arguments are on the stack from index 2. It may leave values
 * above them. */
FLATTEN __attribute__((noinline)) static bool take_shortcut(lua_State *L, bridge *self, const moth_op *op,
                                                            int count, purpose why) {
    moth_value given[SHORTCUT_ARGS] = {0};
    if (count > SHORTCUT_ARGS || (why != FORWARDING && count > op->schema->positional_count))
        return false;
    for (int i = 0; i < count; i++) {
        int type = lua_type(L, 2 + i);
        if (type == LUA_TNUMBER)
            given[i] = value_of_lua_number(lua_tonumber(L, 2 + i));
        else if (type == LUA_TTABLE)
            given[i] = value_of_tensor(handles_get(&self->handles, values_push_handle(L, self, 2 + i)));
        if (type != LUA_TNUMBER && type != LUA_TNIL && !given[i].tensor)
            return false;
    }
    moth_tensor *made = mode_stacks_are_current(self, L) ? shortcut_call(self->context, op, given) : NULL;
    return made && values_push_tensor(L, self, made, why == FORWARDING) == MOTH_OK;
}

static int run(lua_State *L, purpose why) {
    bridge *self = bridge_of(L);
    const moth_op *op = begin(L, self);
    self->pending = NULL;
    bridge_catch_up(L, self);
    if (why >= FORWARDING) { /* unpack the boxed call, which its caller keeps alive */
        for (int i = 1; i <= op->schema->arg_count; i++)
            lua_rawgeti(L, 2, i);
        lua_remove(L, 2);
    }
    int top = lua_gettop(L);
    if (IS_FOR_SPEED && op->tags & TAG_POINTWISE && why <= FORWARDING && !self->context->blocks.now.count) {
        if (take_shortcut(L, self, op, top - 1, why))
            return 1;
        lua_settop(L, top);
    }
    bool retried = false;
    for (int pushed = 0;;) {
        lua_arguments read;
        moth_status status = dispatch(L, self, op, why, &read, &pushed);
        values_free(self, &read);
        if (status == MOTH_OK)
            return pushed;
        lua_settop(L, top);
        if (!memory_should_retry(L, self, status, &retried))
            return bridge_raise(L);
        if (recorder_is_involved(self->context))
            recorder_excuse_break(self->context);
    }
}

/* call(id, ...) and forward(id, call) return a native result, and the boxed call if autograd has yet to
 * observe it; or the boxed call and what calls_enter_handler pushes; or, if deferred ops must run first, the
 * boxed call, true, and whether that is a break. */
static int call(lua_State *L) {
    return run(L, CALLING);
}

/* Like call, but returns nothing if the arguments do not suit the op. */
static int try_call(lua_State *L) {
    return run(L, TRYING);
}

static int forward(lua_State *L) {
    return run(L, FORWARDING);
}

/* Like forward, but enters a frame and returns even where a native kernel would run. */
static int explain(lua_State *L) {
    return run(L, EXPLAINING);
}

/* decompose(id, call) runs the op's native composite, in the frame that Lua has entered. */
static int decompose(lua_State *L) {
    return run(L, DECOMPOSING);
}

/* check(id, call) raises if a handler has left the boxed call with arguments that do not suit the op. */
static int check(lua_State *L) {
    return run(L, CHECKING);
}

/* box(id, ...) returns the boxed call, or nil and why the arguments do not suit the op. */
static int box(lua_State *L) {
    bridge *self = bridge_of(L);
    const moth_op *op = begin(L, self);
    lua_arguments read;
    moth_status status = values_read(L, self, op, 2, false, &read);
    if (status == MOTH_OK)
        values_box(L, op, &read);
    values_free(self, &read);
    if (status == MOTH_OK)
        return 1;
    lua_pushnil(L);
    lua_pushstring(L, moth_error(self->context));
    return 2;
}

/* Does nothing: LuaJIT ends a trace at any lua_CFunction. */
static int end_trace(lua_State *L) {
    (void)L;
    return 0;
}

/* set_interprets(on) */
static int set_interprets(lua_State *L) {
    ((bridge *)lua_touserdata(L, UP_BRIDGE))->interprets = lua_toboolean(L, 1);
    return 0;
}

/* handle_of(t) */
static int handle_of(lua_State *L) {
    double handle = 0;
    values_handle(L, lua_touserdata(L, UP_BRIDGE), 1, &handle);
    lua_pushnumber(L, handle);
    return 1;
}

const luaL_Reg call_functions[] = {{"set_interprets", set_interprets},
                                   {"handle_of", handle_of},
                                   {"end_trace", end_trace},
                                   {"call", call},
                                   {"try_call", try_call},
                                   {"forward", forward},
                                   {"explain", explain},
                                   {"decompose", decompose},
                                   {"check", check},
                                   {"box", box},
                                   {"take_pending", take_pending},
                                   {0}};

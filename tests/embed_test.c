/* Moth inside a host's own Lua states. */
#include "allocator.h"
#include "state.h"

#include <pthread.h>

/* seen() tells whether the mode `counter` gets an op that is called now. */
static const char PRELUDE[] =
    "x = moth.ones({ 2 })\n"
    "counter = moth.mode({ name = 'counter', count = 0, fallback = function(self, call)\n"
    "  self.count = self.count + 1\n"
    "  return call:forward()\n"
    "end })\n"
    "function seen()\n"
    "  local before = counter.count\n"
    "  assert(x:sum():item() == 2)\n"
    "  return counter.count > before\n"
    "end\n";

static lua_State *new_state(void) {
    lua_State *L = moth_state();
    run(L, PRELUDE);
    return L;
}

static int open_state(void **state) {
    *state = new_state();
    return 0;
}

static int close_state(void **state) {
    lua_close(*state);
    return 0;
}

static int visit_other_state(lua_State *L) {
    run(lua_touserdata(L, lua_upvalueindex(1)), luaL_checkstring(L, 1));
    return 0;
}

static void keeps_two_states_apart(void **state) {
    lua_State *other = new_state();
    lua_pushlightuserdata(*state, other);
    lua_pushcclosure(*state, visit_other_state, 1);
    lua_setglobal(*state, "visit");
    run(*state, "moth.library('game'):def('hit(Tensor x) -> Tensor')\n"
                "moth.with(counter, moth.no_grad, moth.scope, visit, [[\n"
                "  assert(not seen() and not pcall(moth.op, 'game::hit'))\n"
                "  kept = moth.ones({}):requires_grad_() * 2\n"
                "  counter:include(true)]])\n"
                "assert(counter.count == 0 and not seen())\n"
                "visit('assert(seen() and kept:requires_grad() and kept:item() == 2)')");
    lua_close(other);
    run(*state, "assert(moth.with(counter, seen))");
}

/* A coroutine, anchored on the stack of `L`, that has yielded inside a block of `counter`. */
static lua_State *suspend_in_block(lua_State *L) {
    lua_State *job = lua_newthread(L);
    assert_int_equal(luaL_loadstring(job, "moth.with(counter, function()\n"
                                          "  assert(seen())\n"
                                          "  coroutine.yield()\n"
                                          "  assert(seen())\n"
                                          "end)\n"
                                          "assert(not seen())"),
                     0);
    assert_int_equal(lua_resume(job, 0), LUA_YIELD);
    return job;
}

static void follows_a_resume_by_the_host(void **state) {
    lua_State *job = suspend_in_block(*state);
    run(*state, "assert(not seen())");
    assert_int_equal(lua_resume(job, 0), 0);
    run(*state, "assert(not seen())");
}

static void *resume_to_the_end(void *job) {
    return lua_resume(job, 0) == 0 ? job : NULL;
}

static void moves_to_another_thread(void **state) {
    lua_State *job = suspend_in_block(*state);
    pthread_t thread;
    void *finished;
    assert_int_equal(pthread_create(&thread, NULL, resume_to_the_end, job), 0);
    pthread_join(thread, &finished);
    assert_non_null(finished);
    run(*state, "assert(not seen() and moth.with(counter, seen))");
}

static void opens_once_for_each_state(void **state) {
    lua_pushcfunction(*state, luaopen_moth);
    lua_call(*state, 0, 1);
    lua_setglobal(*state, "again");
    run(*state, "assert(again == moth and require('moth') == moth and moth.with(counter, seen))");
}

static void leave_everything_open(void) {
    lua_State *L = new_state();
    run(L, "late = newproxy(true)\n"
           "getmetatable(late).__gc = function() pcall(moth.ones, { 1e5 }) end\n"
           "big = moth.ones({ 1e5 }):requires_grad_():exp()\n"
           "wrapped = moth.wrapper({ name = 'held', fallback = error }):wrap(big)\n"
           "borrowed = moth.from_pointer(require('ffi').new('float[4]'), { 4 })\n"
           "moth.library('game'):def('hit(Tensor x) -> Tensor')\n"
           "job = coroutine.wrap(moth.scope)\n"
           "job(function() coroutine.yield(moth.ones({ 1e5 })) end)\n"
           "moth.mode({ name = 'idle' }):include(true)");
    suspend_in_block(L);
    lua_close(L);
}

static void frees_everything_on_close(void **state) {
    (void)state;
    ledger books = {0};
    moth_config config = config_of(&books);
    assert_int_equal(moth_shutdown(), MOTH_OK);
    assert_int_equal(moth_init(&config), MOTH_OK);
    int64_t at_start = books.bytes;
    leave_everything_open();
    assert_in_range(books.bytes, at_start, at_start + 16384); /* the names of the scripts' ops stay */
    at_start = books.bytes;
    leave_everything_open();
    assert_int_equal(books.bytes, at_start);
    assert_shuts_down(&books);
}

static void revokes_its_memory_as_it_closes(void **state) {
    (void)state;
    lua_State *L = moth_state();
    moth_tensor *kept;
    run(L, "return moth.from_pointer(require('ffi').new('float[4]'), { 4 })");
    assert_int_equal(moth_lua_to_tensor(L, -1, &kept), MOTH_OK);
    lua_close(L);
    moth_context *context = moth_context_new();
    assert_op_fails(context, "sum", ARGS(TENSOR(kept)), "revoked");
    moth_tensor_release(kept);
    moth_context_free(context);
}

MOTH_TYPED_CALL(call_step, "script::step", TENSOR, TENSOR)

static moth_key *autograd;
static int frames; /* of `step`, that have not returned */

static moth_status step(moth_context *context, void *data) {
    moth_call *call = data;
    frames++;
    call->results[0].kind = MOTH_KIND_TENSOR;
    moth_status status = call_step(context, call->args[0].tensor, &call->results[0].tensor);
    frames--;
    return status;
}

static moth_status step_without_grad(moth_call *call) {
    return moth_without(call->context, autograd, step, call);
}

static moth_status start_host(moth_context *context) {
    MOTH_TRY(moth_key_find(context, "autograd", &autograd));
    MOTH_TRY(moth_op_add(context, &(moth_op_options){"host::step(Tensor x) -> Tensor"}));
    return moth_handler_add(context, NULL, &(moth_kernel_options){"host::step", step_without_grad});
}

/* The library is added by a context that is gone before its op is called. */
static moth_registration add_host(lua_State *L) {
    moth_registration added;
    moth_context *context = moth_context_new();
    assert_int_equal(moth_library_add(context, &(moth_library_options){"host", start_host, NULL, &added}),
                     MOTH_OK);
    moth_context_free(context);
    run(L, "script = moth.library('script') script:def('step(Tensor x) -> Tensor')");
    return added;
}

static void finds_autograd_for_every_context(void **state) {
    moth_registration added = add_host(*state);
    run(*state, "script:impl('step', function(t) return t * 2 end)\n"
                "assert(not moth.ops.host.step(x:requires_grad_()):requires_grad())");
    moth_remove(added);
}

static lua_Alloc real_allocator;
static bool starved;
static int64_t until_starved = -1; /* how many more requests succeed */

/* LuaJIT can crash if an allocation fails in compiled code, as it then reads a stale frame. Switching the
 * compiler off keeps the traces that it has made, so they are flushed too. */
static void stop_compiling(lua_State *L) {
    run(L, "jit.off() jit.flush() moth.configure({})");
}

static void *allocate(void *data, void *old, size_t old_size, size_t size) {
    starved |= size > old_size && until_starved-- == 0;
    return starved && size > old_size ? NULL : real_allocator(data, old, old_size, size);
}

static int starve(lua_State *L) {
    starved = true;
    lua_newtable(L);
    return 0;
}

static void returns_to_native_code_when_lua_has_no_memory(void **state) {
    lua_State *L = *state;
    moth_registration added = add_host(L);
    lua_register(L, "starve", starve);
    stop_compiling(L);
    run(L, "script:impl('step', starve) collectgarbage() collectgarbage()");
    assert_int_equal(luaL_loadstring(L, "moth.ops.host.step(x)"), 0);
    void *data;
    real_allocator = lua_getallocf(L, &data);
    lua_setallocf(L, allocate, data);
    int outcome = lua_pcall(L, 0, 0, 0);
    lua_setallocf(L, real_allocator, data);
    assert_true(starved && outcome != 0);
    assert_int_equal(frames, 0);
    run(L, "assert((x:requires_grad_() * 2):requires_grad())");
    moth_remove(added);
}

/* Gives whether the function on top of the stack ran before Lua had made `requests` for memory. */
static bool finishes_within(lua_State *L, int64_t requests) {
    void *data;
    real_allocator = lua_getallocf(L, &data);
    starved = false;
    until_starved = requests;
    lua_setallocf(L, allocate, data);
    lua_pushvalue(L, -1);
    int outcome = lua_pcall(L, 0, 0, 0);
    lua_setallocf(L, real_allocator, data);
    until_starved = -1;
    if (outcome && !starved)
        fail_msg("%s", lua_tostring(L, -1));
    lua_pop(L, outcome != 0);
    return !starved;
}

static moth_status keep_first(moth_call *call) {
    moth_value *kept = (moth_value *)call->data, first = TENSOR(call->args[0].tensors[0]);
    moth_value_release(kept);
    MOTH_TRY(moth_value_copy(call->context, &first, kept));
    return moth_value_copy(call->context, &first, call->results);
}

static void leaks_nothing_wherever_lua_has_no_memory(void **state) {
    (void)state;
    lua_State *L = moth_state();
    moth_context *context = moth_lua_context(L);
    moth_value kept = {0};
    assert_int_equal(
        moth_op_add(context, &(moth_op_options){"host::first(Tensor[] list, Any note) -> Tensor"}), MOTH_OK);
    assert_int_equal(
        moth_handler_add(context, NULL, &(moth_kernel_options){"host::first", keep_first, &kept}), MOTH_OK);
    stop_compiling(L);
    run(L, "local function view(self, call) return self:wrap(self:unwrap(call):forward()) end\n"
           "local x, held = moth.ones({ 2 }), moth.wrapper({ name = 'held', ops = { view = view } })\n"
           "return function()\n"
           "  local list = { held:wrap(x), (x:topk(1)) }\n"
           "  for i = 3, 12 do list[i] = x:view(2) end\n"
           "  for i = 13, 70 do list[i] = x end\n"
           "  moth.ops.host.first(list, list)\n"
           "end");
    int64_t requests = 0;
    assert_true(finishes_within(L, INT64_MAX));
    while (!finishes_within(L, requests++))
        lua_gc(L, LUA_GCCOLLECT, 0);
    assert_true(requests > 20);
    moth_value_release(&kept);
    run(L, "for _ = 1, 4 do collectgarbage() end assert(moth.memory().tensors == 1, moth.memory().tensors)");
    lua_close(L);
    assert_int_equal(moth_shutdown(), MOTH_OK);
}

#define STATE_TEST(test) cmocka_unit_test_setup_teardown(test, open_state, close_state)

int main(void) {
    const struct CMUnitTest tests[] = {
        STATE_TEST(keeps_two_states_apart),
        STATE_TEST(follows_a_resume_by_the_host),
        STATE_TEST(moves_to_another_thread),
        STATE_TEST(opens_once_for_each_state),
        STATE_TEST(finds_autograd_for_every_context),
        STATE_TEST(returns_to_native_code_when_lua_has_no_memory),
        cmocka_unit_test(leaks_nothing_wherever_lua_has_no_memory),
        cmocka_unit_test(revokes_its_memory_as_it_closes),
        cmocka_unit_test(frees_everything_on_close),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

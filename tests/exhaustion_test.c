/* Fails the Nth allocation, for every N, in each job of tests/exhaustion.lua. With MOTH_THOROUGH set, each N
 * has a state of its own, so that what is allocated only once fails too, and also fails alone. */
#include "allocator.h"
#include "core/context.h"
#include "state.h"

static ledger books;

/* refuse(nth, and_later) starts refusing. refuse() stops, and says whether there were that many requests. */
static int refuse(lua_State *L) {
    pool *own = moth_lua_context(L)->pool;
    pool_empty(own);
    own->spare_room = 0;
    lua_pushboolean(L, books.refused && books.requests >= books.refused);
    books.refused = lua_isnumber(L, 1) ? books.requests + lua_tointeger(L, 1) : 0;
    books.exhausted = lua_isnumber(L, 1) && lua_toboolean(L, 2);
    return 1;
}

/* A closed pool with no room for spares caches nothing, so each of its blocks is a request. The tensor keeps
 * it from going. */
static lua_State *uncached_state(void) {
    books = (ledger){0};
    moth_config config = config_of(&books);
    assert_int_equal(moth_init(&config), MOTH_OK);
    lua_State *L = moth_state();
    lua_register(L, "refuse", refuse);
    run(L, "return dofile('tests/exhaustion.lua'), moth.zeros({})");
    moth_lua_context(L)->pool->closed = true;
    return L;
}

static void close_state(lua_State *L) {
    moth_lua_context(L)->pool->closed = false;
    lua_close(L);
    assert_shuts_down(&books);
}

/* Returns whether the job made that many requests. */
static bool fails_well(lua_State *L, const char *job, int nth, bool and_later) {
    lua_pushvalue(L, 1);
    lua_pushstring(L, job);
    lua_pushinteger(L, nth);
    lua_pushboolean(L, and_later);
    if (lua_pcall(L, 3, 1, 0) != 0)
        fail_msg("%s, request %d%s: %s", job, nth, and_later ? " and later" : "", lua_tostring(L, -1));
    bool reached = lua_toboolean(L, -1);
    lua_pop(L, 1);
    return reached;
}

/* A module that Moth loads on first use may be the one to fail. */
static void loads_again(void **state) {
    (void)state;
    lua_State *L = uncached_state();
    run(L, "refuse(1, true)\n"
           "assert(not pcall(require, 'moth.wrappers.lazy') and refuse())\n"
           "assert(require('moth.wrappers.lazy'):wrap(moth.ones({})):item() == 1)");
    close_state(L);
}

static void survives(void **job) {
    bool thorough = getenv("MOTH_THOROUGH"), reached = true;
    lua_State *L = uncached_state();
    int nth = 0;
    lua_pushvalue(L, 1);
    lua_pushstring(L, *job);
    lua_call(L, 1, 1);
    bool can_run = lua_toboolean(L, -1);
    close_state(L);
    if (!can_run)
        skip();
    L = uncached_state();
    while (reached) {
        reached = fails_well(L, *job, ++nth, true);
        for (int alone = 1; thorough && alone >= 0; alone--) {
            close_state(L);
            L = uncached_state();
            if (alone)
                fails_well(L, *job, nth, false);
        }
    }
    close_state(L);
    print_message("# %s: %d requests\n", (const char *)*job, nth - 1);
    assert_true(nth > 5);
}

#define JOB(name)                                                                                            \
    { "survives any failure in " name, survives, .initial_state = (name) }

int main(void) {
    const struct CMUnitTest tests[] = {JOB("training"),
                                       JOB("compiling"),
                                       JOB("files"),
                                       JOB("scanning"),
                                       JOB("registering"),
                                       JOB("wrappers"),
                                       JOB("fusing"),
                                       JOB("differentiating"),
                                       JOB("models"),
                                       JOB("factoring"),
                                       cmocka_unit_test(loads_again)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

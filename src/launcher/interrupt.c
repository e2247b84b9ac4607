/* The signal handler only sets a Lua hook. The hook waits for a line of the script and raises there, so
 * Moth's own Lua code, such as a save or an optimizer's step, is not cut short. */
#include "interrupt.h"

#include "base/os.h"
#include "core/context.h"
#include "lua/stack.h"

#include <luajit.h>
#include <signal.h>

/* A signal that comes this soon after the first is the same one, sent to the process and to its group. */
static const double ECHO_SECONDS = 0.2;

static lua_State *state;
static moth_context *context;
static bool is_handling;
static volatile sig_atomic_t pending;
static double pending_since;
static bool has_raised;

/* The script's own hook, which waits while an interrupt is pending. */
static lua_Hook own_hook;
static int own_mask, own_count;

int interrupt_cancel(lua_State *L) {
    if (pending)
        lua_sethook(L, own_hook, own_mask, own_count);
    pending = false;
    return 0;
}

static void raise_in_script(lua_State *L, lua_Debug *info) {
    if (!stack_is_script(L, info))
        return;
    interrupt_cancel(L);
    has_raised = true;
    lua_pushfstring(L, "%s:%d: interrupted by Ctrl-C", info->short_src, info->currentline);
    lua_error(L);
}

/* Compiled code calls no hook, so the script must not go back into it. */
static void leave_compiled_code(lua_State *L, lua_Debug *info) {
    (void)info;
    luaJIT_setmode(L, 0, LUAJIT_MODE_ENGINE | LUAJIT_MODE_FLUSH);
    lua_sethook(L, raise_in_script, LUA_MASKCOUNT, 1);
}

static void on_signal(int number);

/* Gives false, and changes nothing, if the signal is ignored. */
static bool handle_signal(void) {
#ifdef _WIN32
    return signal(SIGINT, on_signal) != SIG_ERR;
#else /* without SA_RESTART, a read that is waiting returns to the script */
    struct sigaction former;
    sigaction(SIGINT, NULL, &former);
    return former.sa_handler != SIG_IGN &&
           sigaction(SIGINT, &(struct sigaction){.sa_handler = on_signal}, NULL) == 0;
#endif
}

/* A second Ctrl-C ends a process that has not answered the first, unless that would leave a file's draft. */
static void on_signal(int number) {
#ifdef _WIN32 /* where a handler serves only once */
    signal(number, on_signal);
#endif
    if (!pending) {
        own_hook = lua_gethook(state);
        own_mask = lua_gethookmask(state);
        own_count = lua_gethookcount(state);
        pending_since = os_clock();
        pending = true;
        lua_sethook(state, leave_compiled_code, LUA_MASKCALL | LUA_MASKCOUNT, 1);
        context->blocks.stale =
            true; /* the FFI entry then declines, which takes a loop of ops off its trace */
    } else if (os_clock() - pending_since > ECHO_SECONDS && !file_has_drafts()) {
        interrupt_stop();
        raise(number);
    }
}

void interrupt_start(lua_State *L) {
    state = L;
    context = moth_lua_context(L);
    is_handling = context && handle_signal();
}

void interrupt_stop(void) {
    if (is_handling)
        signal(SIGINT, SIG_DFL);
}

void interrupt_pass_on(void) {
    fflush(NULL);
    if (has_raised)
        raise(SIGINT);
}

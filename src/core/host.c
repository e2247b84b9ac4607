#include "host.h"

#include "base/build.h"
#include "base/heap.h"
#include "base/threads.h"
#include "context.h"
#include "object.h"
#include "options.h"
#include "registry.h"
#include "shared_keys.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

enum { MESSAGE_BYTES = 512 };

static moth_config config;
static atomic_bool running;
static atomic_int contexts;
static _Thread_local char last_error[MESSAGE_BYTES];

const moth_config *host_config(void) {
    return &config;
}

void moth_log(moth_log_level level, const char *format, ...) {
    if (!config.log)
        return;
    char message[MESSAGE_BYTES];
    va_list details;
    va_start(details, format);
    vsnprintf(message, sizeof message, format, details);
    va_end(details);
    config.log(config.log_data, level, message);
}

moth_status host_fail(moth_status status, const char *format, ...) {
    va_list details;
    va_start(details, format);
    vsnprintf(last_error, sizeof last_error, format, details);
    va_end(details);
    moth_log(MOTH_LOG_ERROR, "%s", last_error);
    return status;
}

const char *host_error(void) {
    return last_error;
}

static void (*clear_loops)(void);

void host_clear_at_shutdown(void (*clear)(void)) {
    clear_loops = clear;
}

/* Frees all that contexts share. Nothing may point at it any more. */
static void clear(void) {
    if (HAS_GRAPHS && clear_loops)
        clear_loops();
    registry_remove_all(true);
    ops_clear();
    symbols_clear();
    classes_clear();
    shared_keys_clear();
    backends_clear();
    running = false;
}

/* Nothing runs as the library loads, so a host's own static initialisers may call Moth. */
bool host_enter(moth_context *context) {
    contexts++;
    if (running)
        return true;
    if (!context->pool || !context->autograd)
        return false;
    registry_section outer = registry_begin_section(true);
    bool ready =
        running || (op_table_load(context) == MOTH_OK && moth_add_builtin_backends(context) == MOTH_OK);
    if (ready)
        running = true;
    else
        clear();
    registry_end_section(outer);
    return ready;
}

void host_leave(void) {
    contexts--;
}

static void configure(moth_config given) {
    config = given;
    heap_configure(given.allocator, given.max_bytes);
    threads_configure(given.parallel_for, given.parallel_data);
}

moth_status moth_init_sized(const moth_config *given, size_t size) {
    READ_OPTIONS(NULL, moth_config, wanted, given, size);
    if (running || heap_bytes())
        return host_fail(MOTH_ERROR, "moth_init: Moth is running already; call this before anything else, or "
                                     "after moth_shutdown has succeeded");
    if (!wanted.allocator.allocate != !wanted.allocator.release)
        return host_fail(MOTH_ERROR, "moth_init: an allocator needs both allocate and release");
    if (wanted.max_bytes < 0 || wanted.threads < 0)
        return host_fail(MOTH_ERROR, "moth_init: max_bytes and threads start at 0, got %" PRId64 " and %d",
                         wanted.max_bytes, wanted.threads);
    configure(wanted);
    moth_context_free(moth_context_new());
    if (running)
        return MOTH_OK;
    host_fail(MOTH_NO_MEMORY, "moth_init: out of memory");
    configure((moth_config){0});
    return MOTH_NO_MEMORY;
}

/* Removes libraries' registrations first, as their closures may hold tensors and objects. */
moth_status moth_shutdown(void) {
    if (contexts)
        return host_fail(MOTH_ERROR,
                         "moth_shutdown: %d contexts or Lua states are still open; close them first",
                         contexts);
    registry_remove_all(false);
    int64_t tensors = pools_tensors();
    if (tensors || objects_alive())
        return host_fail(MOTH_ERROR,
                         "moth_shutdown: %" PRId64 " tensors and %" PRId64
                         " objects are still alive; release them, and call it again",
                         tensors, objects_alive());
    threads_stop();
    clear();
    registry_version = 0;
    if (heap_bytes())
        return host_fail(MOTH_ERROR,
                         "moth_shutdown: %" PRId64 " bytes of values or from moth_malloc are still in use; "
                         "release them, and call it again",
                         heap_bytes());
    configure((moth_config){0});
    return MOTH_OK;
}

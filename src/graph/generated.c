#include "generated.h"

#include "base/os.h"
#include "core/context.h"
#include "core/host.h"

#include <stdatomic.h>
#include <string.h>

enum {
    MOST_LOOPS = 4096,
    MOST_FAILURES = 3, /* in a row, after which the compiler is left alone */
    TENDED_WORK =
        1 << 24, /* scalar operations, a millisecond or two, between looks at a loop that has no function */
    LONGEST_COMPILE = 60 /* seconds */
};

struct native_loop {
    native_loop *next;
    char name[LOOP_NAME_BYTES], entry[LOOP_NAME_BYTES]; /* of its body; of that and its options */
    _Atomic(moth_loop) added, compiled;
    _Atomic int64_t work;
    void *library;
    bool has_failed;
    char *body; /* NULL until a nest asks for it */
    const char *options;
};

static os_mutex lock = OS_MUTEX;

/* All of it is under the lock. The compiler gets one loop at a time. */
static struct {
    native_loop *first, *compiling;
    int count, failures;
    double deadline;
    loop_cache cache;
} all;

static atomic_bool uses_compiler;

static void clear(void) {
    for (native_loop *each = all.first, *next; each; each = next) {
        next = each->next;
        if (each->library)
            os_library_close(each->library);
        moth_free(each->body);
        moth_free(each);
    }
    loop_cache_close(&all.cache);
    memset(&all, 0, sizeof all);
    uses_compiler = false;
}

static native_loop *find_or_add(const char *name) {
    native_loop *found = all.first;
    while (found && strcmp(found->name, name) != 0)
        found = found->next;
    if (found || all.count == MOST_LOOPS || !(found = moth_calloc(1, sizeof *found)))
        return found;
    memcpy(found->name, name, LOOP_NAME_BYTES);
    found->next = all.first;
    all.count++;
    host_clear_at_shutdown(clear);
    return all.first = found;
}

/* ---- Compiling ---- */

static bool load(native_loop *self) {
    moth_loop function = NULL;
    if (!self->library && all.cache.compiler &&
        (self->library = loop_cache_load(&all.cache, self->entry, &function)))
        self->compiled = function;
    return self->library;
}

static void note_failure(native_loop *self) {
    self->has_failed = true;
    if (++all.failures == 1)
        moth_log(MOTH_LOG_WARNING, "%.200s could not compile a loop in %.200s; it runs as passes over blocks",
                 all.cache.compiler, all.cache.folder);
}

/* Gives whether the compiler is free. */
static bool collect(void) {
    native_loop *last = all.compiling;
    if (last && os_clock() < all.deadline && loop_cache_is_compiling(&all.cache, last->entry))
        return false;
    all.compiling = NULL;
    if (last && load(last))
        all.failures = 0;
    else if (last)
        note_failure(last);
    return true;
}

static void tend(native_loop *self) {
    if (!all.cache.compiler || !collect() || self->has_failed || all.failures >= MOST_FAILURES || load(self))
        return;
    all.deadline = os_clock() + LONGEST_COMPILE;
    if (loop_cache_compile(&all.cache, self->entry, self->body, self->options))
        all.compiling = self;
    else
        note_failure(self);
}

native_loop *native_loop_for(const char *body, const char *options) {
    char name[LOOP_NAME_BYTES];
    loop_name_of(name, body, "");
    os_lock(&lock);
    native_loop *found = find_or_add(name);
    if (found && !found->body && (found->body = moth_malloc(strlen(body) + 1))) {
        memcpy(found->body, body, strlen(body) + 1);
        loop_name_of(found->entry, name, found->options = options);
        if (!found->added)
            load(found);
    }
    found = found && found->body ? found : NULL;
    os_unlock(&lock);
    return found;
}

moth_loop native_loop_function(native_loop *self, int64_t work) {
    moth_loop function = self->added;
    if (function || !uses_compiler || (function = self->compiled))
        return function;
    if (atomic_fetch_add_explicit(&self->work, work, memory_order_relaxed) + work >= TENDED_WORK) {
        self->work = 0;
        os_lock(&lock);
        tend(self);
        os_unlock(&lock);
    }
    return self->compiled;
}

static void wait_for_compiler(void) {
    while (!collect())
        os_sleep(0.002);
}

loop_counts loops_wait(void) {
    loop_counts counts = {0};
    os_lock(&lock);
    wait_for_compiler();
    for (native_loop *each = all.first; each; each = each->next) {
        if (each->body && !each->added) {
            tend(each);
            wait_for_compiler();
        }
        counts.used += each->body != NULL;
        counts.generated += each->body && (each->added || (uses_compiler && each->compiled));
    }
    os_unlock(&lock);
    return counts;
}

/* ---- The interface ---- */

moth_status moth_set_compiler(moth_context *context, const char *command) {
    loop_cache cache;
    if (!loop_cache_open(&cache, command && *command ? command : NULL))
        return context_no_memory(context);
    os_lock(&lock);
    host_clear_at_shutdown(clear);
    loop_cache_close(&all.cache);
    all.cache = cache;
    all.compiling = NULL;
    all.failures = 0;
    for (native_loop *each = all.first; each; each = each->next)
        each->has_failed = false;
    uses_compiler = cache.compiler != NULL;
    os_unlock(&lock);
    return MOTH_OK;
}

moth_status moth_loop_add(moth_context *context, const char *name, moth_loop function) {
    if (!name || strlen(name) != LOOP_NAME_BYTES - 1 || !function)
        return context_fail(context, "moth_loop_add: it takes only what moth.save_loops has written");
    os_lock(&lock);
    native_loop *found = find_or_add(name);
    if (found)
        found->added = function;
    os_unlock(&lock);
    return found ? MOTH_OK : context_no_memory(context);
}

/* ---- Shipping ---- */

static const char LIBRARY_START[] =
    "#include \"moth.h\"\n\n"
    "#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__)\n"
    "#define FOR_EACH_PROCESSOR __attribute__((target_clones(\"avx512f\", \"avx2\", \"default\")))\n"
    "#else\n"
    "#define FOR_EACH_PROCESSOR\n"
    "#endif\n\n";

static const char LIBRARY_END[] = "    return MOTH_OK;\n}\n\n"
                                  "#ifndef MOTH_LOOPS_LINKED\n"
                                  "MOTH_LIBRARY(NULL, moth_add_saved_loops);\n"
                                  "#endif\n";

char *loops_library_source(void) {
    enum { AROUND_BYTES = 300 }; /* of the text around a body, or around all */
    os_lock(&lock);
    size_t room = strlen(LOOP_PRELUDE) + sizeof LIBRARY_START + sizeof LIBRARY_END + AROUND_BYTES, length = 0;
    for (const native_loop *each = all.first; each; each = each->next)
        room += each->body ? strlen(each->body) + AROUND_BYTES : 0;
    char *text = moth_malloc(room);
#define PUT(...) (length += text ? (size_t)snprintf(text + length, room - length, __VA_ARGS__) : 0)
    PUT("/* Written by moth.save_loops. Compile it with -fno-math-errno. */\n%s%s", LOOP_PRELUDE,
        LIBRARY_START);
    for (const native_loop *each = all.first; each; each = each->next) {
        if (each->body)
            PUT("FOR_EACH_PROCESSOR static MOTH_LOOP(loop_%s) {\n(void)numbers;\n%s}\n\n", each->name,
                each->body);
    }
    PUT("moth_status moth_add_saved_loops(moth_context *context) {\n    (void)context;\n");
    for (const native_loop *each = all.first; each; each = each->next) {
        if (each->body)
            PUT("    MOTH_TRY(moth_loop_add(context, \"%s\", loop_%s));\n", each->name, each->name);
    }
    PUT("%s", LIBRARY_END);
#undef PUT
    os_unlock(&lock);
    return text;
}

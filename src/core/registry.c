#include "registry.h"

#include "base/os.h"
#include "context.h"
#include "options.h"

#include <string.h>

typedef struct record {
    struct record *older;
    uint64_t id, library;        /* the id of its library, or 0 */
    void (*undo)(void *subject); /* NULL for a library, whose subject is its identity */
    const void *subject;
    bool builtin;
    const char *source; /* this and the name, which is empty for a fragment, are a library's */
    char name[];
} record;

atomic_uint registry_version;

static os_mutex mutex = OS_MUTEX;
static _Thread_local int lock_depth;
static deferred *after_unlock, **last_deferred = &after_unlock;
static record *newest;
static uint64_t records_made;
static registry_section section;
static bool rolling_back;

void registry_lock(void) {
    if (lock_depth++ == 0)
        os_lock(&mutex);
}

void registry_unlock(void) {
    if (registry_version & 1)
        registry_version++;
    if (--lock_depth > 0)
        return;
    deferred *due = after_unlock;
    *(last_deferred = &after_unlock) = NULL;
    os_unlock(&mutex);
    while (due) {
        deferred work = *due;
        due = work.next;
        work.run(work.subject);
    }
}

void registry_defer(deferred *work) {
    work->next = NULL;
    *last_deferred = work;
    last_deferred = &work->next;
}

registry_section registry_begin_section(bool builtin) {
    registry_lock();
    registry_section outer = section;
    section = (registry_section){.builtin = builtin};
    return outer;
}

void registry_end_section(registry_section outer) {
    section = outer;
    registry_unlock();
}

bool registry_is_builtin(void) {
    return section.builtin;
}

bool registry_is_rolling_back(void) {
    return rolling_back;
}

static record *add_record(const char *name) {
    size_t size = strlen(name) + 1;
    record *added = moth_malloc(sizeof *added + size);
    if (!added)
        return NULL;
    *added = (record){newest, ++records_made, section.library ? section.library->id : 0,
                      .builtin = section.builtin};
    memcpy(added->name, name, size);
    registry_version |= !section.builtin;
    return newest = added;
}

moth_status registry_record(moth_context *context, void (*undo)(void *subject), void *subject,
                            moth_registration *registration) {
    if (section.builtin && !section.library && !registration) /* nothing can undo it */
        return MOTH_OK;
    record *added = add_record("");
    if (!added)
        return context_no_memory(context);
    added->undo = undo;
    added->subject = subject;
    if (registration)
        registration->id = added->id;
    return MOTH_OK;
}

/* Undoes a registration. A library is removed after everything that belongs to it. */
static void remove_record(uint64_t id) {
    for (;;) {
        record **link = &newest;
        while (*link && (*link)->id != id && (*link)->library != id)
            link = &(*link)->older;
        record *found = *link;
        if (!found)
            return;
        if (found->id != id && !found->undo) {
            remove_record(found->id);
            continue;
        }
        *link = found->older;
        if (found->undo)
            found->undo((void *)found->subject);
        registry_version |= !section.builtin;
        moth_free(found);
    }
}

void moth_remove(moth_registration registration) {
    if (!registration.id)
        return;
    registry_lock();
    remove_record(registration.id);
    registry_unlock();
}

/* Unlocks after each removal, as a destructor may itself register and remove. */
void registry_remove_all(bool builtin_too) {
    for (bool found = true; found;) {
        registry_lock();
        const record *each = newest;
        while (each && each->builtin && !builtin_too)
            each = each->older;
        if ((found = each))
            remove_record(each->id);
        registry_unlock();
    }
}

const char *registry_owner(const char *name) {
    for (const record *each = newest; each; each = each->older) {
        if (each->name[0] && strcmp(each->name, name) == 0)
            return source_text(each->source);
    }
    return strcmp(name, "core") == 0 ? "start-up" : NULL;
}

moth_status registry_check_name(moth_context *context, const char *name) {
    size_t length = schema_name_length(name);
    const char *own = section.library ? section.library->name : "", *rest = name + length;
    if (!length || strncmp(rest, "::", 2) != 0 || !rest[2] || rest[2 + schema_name_length(rest + 2)] ||
        strncmp(name, "core::", 6) == 0)
        return context_fail(context, "'%.80s' needs a namespace other than core, as in game::name", name);
    if (own[0] && (strncmp(name, own, length) != 0 || own[length]))
        return context_fail(context, "%s is not in the namespace '%s' of this library", name, own);
    return MOTH_OK;
}

static moth_status start(moth_context *context, const moth_library_options *options, const void *identity) {
    for (const record *each = newest; identity && each; each = each->older) {
        if (each->subject == identity)
            return MOTH_OK;
    }
    const char *name = options->name ? options->name : "", *owner = registry_owner(name);
    if (!options->start || (options->name && (!name[0] || name[schema_name_length(name)])))
        return context_fail(context,
                            "a library needs a start, and a name of letters, digits and underscores");
    if (owner)
        return context_fail(context,
                            "the namespace '%s', wanted at %s, is owned already, by the library added at %s; "
                            "a fragment, which has no name, may add to it",
                            name, source_text(options->source), owner);
    record *library = add_record(name), *outer = section.library;
    if (!library)
        return context_no_memory(context);
    library->subject = identity;
    library->source = options->source;
    uint64_t id = library->id;
    unsigned failures = context->failures;
    section.library = library;
    moth_status status = options->start(context);
    section.library = outer;
    if (status == MOTH_OK && options->registration)
        options->registration->id = id;
    if (status != MOTH_OK) {
        rolling_back = true;
        remove_record(id);
        rolling_back = false;
    }
    return context_check_failure(context, status, failures, name[0] ? name : "a library");
}

moth_status registry_add_library(moth_context *context, const moth_library_options *given, size_t size,
                                 const void *identity) {
    READ_OPTIONS(context, moth_library_options, options, given, size);
    registry_lock();
    moth_status status = start(context, &options, identity);
    registry_unlock();
    return status;
}

moth_status moth_library_add_sized(moth_context *context, const moth_library_options *options, size_t size) {
    return registry_add_library(context, options, size, NULL);
}

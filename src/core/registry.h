/* The record of what native code has added, by which it is undone, and the libraries that it belongs to.
 *
 * Note [Readers without a lock]. One lock orders all changes, and dispatch never takes it. So whatever
 * dispatch can reach (an op, a symbol, an implementation, a key) is complete before an atomic store links it
 * in, and is freed only by moth_shutdown: removal unlinks or marks it. A closure's data is counted, and goes
 * with its last call. The record of a removed implementation serves the next one that is like it. */
#ifndef MOTH_REGISTRY_H
#define MOTH_REGISTRY_H

#include "moth.h"

#include <stdatomic.h>

/* A thread may take the lock again. */
void registry_lock(void);
void registry_unlock(void);

/* Odd during a change that is not built in, and greater after it. It is 0 until a library adds something. */
extern atomic_uint registry_version;

typedef struct registry_section {
    struct record *library;
    bool builtin;
} registry_section;

/* Takes the lock, for additions that belong to no library that is starting. Returns what the end restores. */
registry_section registry_begin_section(bool builtin);
void registry_end_section(registry_section outer);

/* `identity`, unless it is NULL, is the same whenever this library is added, which then happens only once. */
moth_status registry_add_library(moth_context *context, const moth_library_options *given, size_t size,
                                 const void *identity);

/* Undoes all that is not part of Moth, or all that there is, from the newest. */
void registry_remove_all(bool builtin_too);

/* The rest needs the lock. */

typedef struct deferred {
    void (*run)(void *subject);
    void *subject;
    struct deferred *next;
} deferred;

/* Has the work run when this thread has let go of the lock: a destructor may wait for a thread that needs it.
 */
void registry_defer(deferred *work);

/* Whether what is being added is part of Moth. */
bool registry_is_builtin(void);

/* Whether what is being undone belongs to a library that failed to start. */
bool registry_is_rolling_back(void);

/* Notes how to undo an addition. It is the last step of one that may fail. */
moth_status registry_record(moth_context *context, void (*undo)(void *subject), void *subject,
                            moth_registration *registration);

/* Fails unless `name` is "namespace::name", in a namespace where the starting library may define. */
moth_status registry_check_name(moth_context *context, const char *name);

/* Where the library that owns a namespace was added; NULL if none does. */
const char *registry_owner(const char *name);

static inline const char *source_text(const char *source) {
    return source ? source : "?";
}

#endif

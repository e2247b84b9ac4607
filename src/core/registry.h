/* The registry: an undo log of what native code has registered, and for which library.
 *
 * Note [Readers without a lock]. One lock orders all changes, and dispatch never takes it. So whatever
 * dispatch can reach (an op, a symbol, an implementation, a key) is complete before an atomic store links it
 * in, and is freed only by moth_shutdown: removal unlinks or marks it. A closure's data is reference-counted,
 * and is released after its last call. A removed implementation's record is reused by the next identical
 * one. */
#ifndef MOTH_REGISTRY_H
#define MOTH_REGISTRY_H

#include "moth.h"

#include <stdatomic.h>

/* The lock is recursive. */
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

/* Undoes registrations from the newest: the libraries', and with `builtin_too` Moth's own. */
void registry_remove_all(bool builtin_too);

/* The rest needs the lock. */

typedef struct deferred {
    void (*run)(void *subject);
    void *subject;
    struct deferred *next;
} deferred;

/* Runs the work once this thread has unlocked, as a destructor may wait for a thread that needs the lock. */
void registry_defer(deferred *work);

/* Whether what is being added is part of Moth. */
bool registry_is_builtin(void);

/* Whether what is being undone belongs to a library that failed to start. */
bool registry_is_rolling_back(void);

/* Logs how to undo a registration. Call it after every other step that may fail. */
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

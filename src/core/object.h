/* The classes of native libraries, and their objects, which are counted by reference. */
#ifndef MOTH_OBJECT_H
#define MOTH_OBJECT_H

#include "moth.h"

#include <stdatomic.h>

struct moth_class {
    const char *name, *source;
    void (*release)(void *data);
    atomic_bool removed;
    moth_class *older;
};

struct moth_object {
    atomic_int references;
    const moth_class *type;
    void *data;
};

/* Whether an object has the class that a schema writes as `type_text`. */
bool object_is(const moth_object *self, const char *type_text);

moth_object *object_retain(moth_object *self);
/* Accepts NULL. */
void object_release(moth_object *self);

int64_t objects_alive(void);
/* At shutdown, frees the classes. */
void classes_clear(void);

#endif

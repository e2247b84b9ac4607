#include "object.h"

#include "context.h"
#include "options.h"
#include "registry.h"

#include <string.h>

static moth_class *newest;
static _Atomic int64_t alive;

static void remove_class(void *subject) {
    ((moth_class *)subject)->removed = true;
}

static moth_status link_in(moth_context *context, const moth_class_options *options, moth_class *added) {
    MOTH_TRY(registry_check_name(context, added->name));
    for (const moth_class *each = newest; each; each = each->older) {
        if (!each->removed && strcmp(each->name, added->name) == 0)
            return context_fail(context, "the class %s, at %s, is defined already, at %s", added->name,
                                added->source, each->source);
    }
    MOTH_TRY(registry_record(context, remove_class, added, options->registration));
    added->older = newest;
    newest = added;
    return MOTH_OK;
}

moth_status moth_class_add_sized(moth_context *context, const moth_class_options *given, size_t size,
                                 moth_class **type) {
    READ_OPTIONS(context, moth_class_options, options, given, size);
    if (!options.name)
        return context_fail(context, "a class needs a name");
    size_t bytes = strlen(options.name) + 1;
    moth_class *added = moth_malloc(sizeof *added + bytes);
    if (!added)
        return context_no_memory(context);
    *added =
        (moth_class){memcpy(added + 1, options.name, bytes), source_text(options.source), options.release};
    registry_lock();
    moth_status status = link_in(context, &options, added);
    registry_unlock();
    if (status == MOTH_OK)
        *type = added;
    else
        moth_free(added);
    return status;
}

moth_status moth_object_new(moth_context *context, const moth_class *type, void *data, moth_value *value) {
    if (!type)
        return context_fail(context, "an object needs a class");
    moth_object *made = moth_malloc(sizeof *made);
    if (!made)
        return context_no_memory(context);
    alive++;
    *made = (moth_object){1, type, data};
    *value = (moth_value){.kind = MOTH_KIND_OBJECT, .object = made};
    return MOTH_OK;
}

void *moth_object_data(const moth_object *self) {
    return self ? self->data : NULL;
}

bool object_is(const moth_object *self, const char *type_text) {
    size_t length = strcspn(type_text, "? \t\r\n");
    return strncmp(self->type->name, type_text, length) == 0 && !self->type->name[length] &&
           !self->type->removed;
}

moth_object *object_retain(moth_object *self) {
    self->references++;
    return self;
}

void object_release(moth_object *self) {
    if (!self || --self->references > 0)
        return;
    if (self->type->release)
        self->type->release(self->data);
    moth_free(self);
    alive--;
}

int64_t objects_alive(void) {
    return alive;
}

void classes_clear(void) {
    for (moth_class *each; (each = newest); moth_free(each))
        newest = each->older;
}

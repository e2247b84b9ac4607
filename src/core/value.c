/* Copying and releasing a moth_value. A copy owns its string, list, tensors or object. */
#include "arguments.h"
#include "context.h"
#include "object.h"

#include <string.h>

static bool has_buffer(const moth_value *value) {
    return value->kind == MOTH_KIND_STRING ||
           (value->kind >= MOTH_KIND_INTS && value->kind <= MOTH_KIND_TENSORS);
}

static bool has_object(const moth_value *value) {
    return value->kind == MOTH_KIND_OBJECT || value->kind == MOTH_KIND_SCRIPT;
}

moth_status moth_value_copy(moth_context *context, const moth_value *value, moth_value *copy) {
    if (!value_is_well_formed(value))
        return context_fail(context, "cannot copy a null pointer or a malformed value");
    moth_value made = *value;
    if (has_buffer(value)) {
        size_t item = value->kind == MOTH_KIND_TENSORS ? sizeof(moth_tensor *) : sizeof(int64_t);
        size_t size =
            value->kind == MOTH_KIND_STRING ? strlen(value->string) + 1 : (size_t)value->count * item;
        char *buffer = size ? moth_malloc(size) : NULL;
        if (size && !buffer)
            return context_no_memory(context);
        made.string = size ? memcpy(buffer, value->string, size) : NULL;
    }
    FOR_EACH_TENSOR(each, value, 1)
        moth_tensor_retain(*each);
    if (has_object(value))
        object_retain(value->object);
    *copy = made;
    return MOTH_OK;
}

void moth_value_release(moth_value *value) {
    moth_value owned = *value;
    *value = (moth_value){0};
    if (!value_is_well_formed(&owned))
        return;
    for (int i = 0; i < value_tensor_count(&owned); i++)
        moth_tensor_release(value_tensors(&owned)[i]);
    if (has_buffer(&owned))
        moth_free((char *)owned.string);
    if (has_object(&owned))
        object_release(owned.object);
}

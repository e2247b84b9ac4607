#include "shared_keys.h"

#include "dispatch.h"
#include "options.h"
#include "registry.h"

#include <string.h>

static _Atomic(key *) first;
static key *autograd_proxy; /* see find_autograd */

key *shared_key_first(void) {
    return first;
}

void shared_keys_clear(void) {
    for (key *each; (each = first); key_release(each)) {
        first = each->next;
        each->references = 1;
        each->parent = NULL;
    }
    if (autograd_proxy)
        autograd_proxy->references = 1;
    key_release(autograd_proxy);
    autograd_proxy = NULL;
}

static key *find(const moth_context *context, const char *name) {
    key *each = strcmp(name, context->autograd->name) == 0 ? context->autograd : first;
    while (each && (each->removed || strcmp(each->name, name) != 0))
        each = each->next;
    return each;
}

/* Each context has its own autograd key, but a library caches the key that it finds and uses it in all. So it
 * gets a proxy, which means the autograd key of the calling context. */
static moth_status find_autograd(moth_context *context, key **found) {
    registry_lock();
    if (!autograd_proxy && (autograd_proxy = key_new(KEY_AUTOGRAD, context->autograd->name, 0, NULL)))
        autograd_proxy->references = 0;
    *found = autograd_proxy;
    registry_unlock();
    return *found ? MOTH_OK : context_no_memory(context);
}

moth_status moth_key_find(moth_context *context, const char *name, moth_key **found) {
    *found = find(context, name);
    if (*found == context->autograd)
        return find_autograd(context, found);
    return *found ? MOTH_OK : context_fail(context, "there is no native key '%.40s'", name);
}

static void remove_key(void *subject) {
    ((key *)subject)->removed = true;
}

moth_status shared_key_add(moth_context *context, const moth_key_options *options,
                           const moth_backend *backend, key **added) {
    if (!options->name || !options->name[0])
        return context_fail(context, "a %s needs a name", backend ? "backend" : "key");
    const key *other = find(context, options->name);
    if (other)
        return context_fail(context, "there is already a %s named '%s', added at %s",
                            other->backend ? "backend" : "key", other->name, source_text(other->source));
    key *below = options->below;
    if ((below || options->level) && (!options->wrapper || (below && options->level)))
        return context_fail(context, "the key '%s': only a wrapper takes `below` or `level`, and not both",
                            options->name);
    if (below && below->kind != KEY_WRAPPER && below->kind != KEY_AUTOGRAD)
        return context_fail(context, "the key '%s': `below` must be a wrapper or autograd", options->name);
    key_kind kind = backend            ? KEY_BACKEND
                    : options->level   ? KEY_LEVEL
                    : options->wrapper ? KEY_WRAPPER
                                       : KEY_MODE;
    key *made = key_new(kind, options->name, key_next_serial(), below);
    if (!made || registry_record(context, remove_key, made, options->registration) != MOTH_OK) {
        key_release(made);
        return context_no_memory(context);
    }
    made->references = 0;
    made->backend = backend;
    made->source = options->source;
    _Atomic(key *) *link = &first;
    while (*link)
        link = &(*link)->next;
    *added = made;
    *link = made;
    return MOTH_OK;
}

moth_status moth_key_add_sized(moth_context *context, const moth_key_options *given, size_t size,
                               moth_key **added) {
    READ_OPTIONS(context, moth_key_options, options, given, size);
    registry_lock();
    moth_status status = shared_key_add(context, &options, NULL, added);
    registry_unlock();
    return status;
}

static moth_status run_block(moth_context *context, frame block, moth_status (*body)(moth_context *, void *),
                             void *data) {
    const char *caller = block.kind == FRAME_INCLUDE ? "with" : "without";
    if (!block.key || block.key->backend || !body)
        return context_fail(context, "%s: needs a mode, a wrapper or autograd, and a function", caller);
    if (block.key->kind == KEY_AUTOGRAD)
        block.key = context->autograd;
    MOTH_TRY(context_prepare(context));
    blocks_mark mark;
    if (!blocks_push_native(&context->blocks, &block, &mark))
        return context_no_memory(context);
    moth_status status = body(context, data);
    blocks_leave(&context->blocks, mark.stack, mark.depth);
    return status;
}

moth_status moth_with(moth_context *context, moth_key *which, moth_status (*body)(moth_context *, void *),
                      void *data) {
    return run_block(context, (frame){FRAME_INCLUDE, .key = which}, body, data);
}

moth_status moth_without(moth_context *context, moth_key *which, moth_status (*body)(moth_context *, void *),
                         void *data) {
    return run_block(context, (frame){FRAME_EXCLUDE, .key = which}, body, data);
}

/* Makes a tensor of `owner` that retains `inner`, and is in all else like `model`. */
static moth_status hold(moth_context *context, key *owner, place at, const moth_tensor *model,
                        moth_tensor *inner, const moth_wrap_options *options, moth_tensor **holder) {
    contents *held = moth_malloc(sizeof *held);
    moth_tensor *made = held ? tensor_wrapper(context->pool, model, model, owner, at) : NULL;
    if (!made) {
        moth_free(held);
        return context_no_memory(context);
    }
    *held = (contents){1, moth_tensor_retain(inner), *options};
    tensor_of(made)->held = held;
    *holder = made;
    return MOTH_OK;
}

moth_status moth_tensor_wrap_sized(moth_context *context, moth_key *wrapper, moth_tensor *inner,
                                   const moth_wrap_options *given, size_t size, moth_tensor **wrapped) {
    READ_OPTIONS(context, moth_wrap_options, options, given, size);
    if (!wrapper || !key_is_wrapper(wrapper) || !inner)
        return context_fail(context, "wrap: needs a wrapper and a tensor");
    place at = dispatch_place_above(context, dispatch_place_of_key(context, wrapper), tensor_of(inner));
    return hold(context, wrapper, at, inner, inner, &options, wrapped);
}

moth_status moth_tensor_pack_sized(moth_context *context, moth_key *backend, moth_tensor *elements, int ndim,
                                   const int64_t *shape, const moth_wrap_options *given, size_t size,
                                   moth_tensor **packed) {
    READ_OPTIONS(context, moth_wrap_options, options, given, size);
    if (!backend || !backend->backend || !backend->backend->layout || !elements ||
        tensor_of(elements)->wrapper || (ndim && !shape))
        return context_fail(context, "pack: needs a backend with a layout, a plain tensor and a shape");
    int64_t numel;
    MOTH_TRY(shape_validate(context, "pack", ndim, shape, &numel));
    layout where = layout_contiguous(ndim, shape);
    memset(where.strides, 0, sizeof where.strides);
    moth_tensor *model = tensor_view(context->pool, elements, &where);
    if (!model)
        return context_no_memory(context);
    moth_status status = hold(context, backend, (place){backend}, model, elements, &options, packed);
    moth_tensor_release(model);
    return status;
}

const char *moth_tensor_layout(const moth_tensor *self) {
    const moth_backend *layout_backend = tensor_layout_backend(tensor_of(self));
    return layout_backend ? layout_backend->layout : "strided";
}

moth_tensor *moth_tensor_unwrap(const moth_tensor *wrapped, const moth_key *wrapper, void **data) {
    const tensor *self = tensor_of(wrapped);
    const contents *held = self && wrapper && self->wrapper == wrapper ? self->held : NULL;
    if (data)
        *data = held ? held->own.data : NULL;
    return held ? held->inner : NULL;
}

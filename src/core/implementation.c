#include "implementation.h"

#include "context.h"
#include "options.h"

#include <string.h>

const implementation *kernel_find(const moth_backend *backend, const moth_op *op) {
    for (; op; op = op->functional) {
        for (const implementation *each = op->symbol->newest; each; each = each->older) {
            if (each->owner == backend && !each->is_handler)
                return each;
        }
    }
    return NULL;
}

bool implementation_enter(const implementation *self) {
    if (!self->release)
        return true;
    atomic_int *users = &((implementation *)self)->users;
    int seen = *users;
    while (seen && !atomic_compare_exchange_weak(users, &seen, seen + 1)) {
    }
    return seen;
}

void implementation_leave(const implementation *self) {
    void *data = (void *)self->data; /* once `users` is 0, the record may be reused */
    if (self->release && --((implementation *)self)->users == 0)
        self->release(data);
}

moth_status implementations_check(moth_context *context, const moth_op *op) {
    for (const implementation *each = op->symbol->newest; each; each = each->older) {
        if (each->signature.text)
            MOTH_TRY(signature_check_kernel(context, &each->signature, op, each->source));
    }
    return MOTH_OK;
}

static void leave_removed(void *subject) {
    implementation_leave(subject);
}

static void remove_implementation(void *subject) {
    implementation *self = subject;
    _Atomic(implementation *) *link = &self->symbol->newest;
    while (*link != self)
        link = &(*link)->older;
    *link = self->older;
    self->removed_before = self->symbol->removed;
    self->symbol->removed = self;
    if (self->release) {
        self->leaving = (deferred){leave_removed, self};
        registry_defer(&self->leaving);
    }
}

void implementations_free(symbol *name) {
    for (implementation *each; (each = name->newest); moth_free(each))
        name->newest = each->older;
    for (implementation *each; (each = name->removed); moth_free(each))
        name->removed = each->removed_before;
}

/* Finds a removed record to reuse, and gives the link to it, or the list's NULL link. A lock-free reader may
 * still be looking at the record, so every field that readers use before implementation_enter must match. */
static implementation **find_reusable(const implementation *wanted) {
    implementation **link = &wanted->symbol->removed;
    for (const implementation *old; (old = *link); link = &(*link)->removed_before) {
        if (old->owner == wanted->owner && old->function == wanted->function &&
            old->release == wanted->release && old->source == wanted->source &&
            old->builtin == wanted->builtin && old->is_handler == wanted->is_handler &&
            memcmp(old->signature.args, wanted->signature.args, sizeof old->signature.args) == 0 &&
            old->signature.text == wanted->signature.text &&
            (old->release ? old->users == 0 : old->data == wanted->data))
            break;
    }
    return link;
}

/* Only a namespaced op may be defined later. Any other unknown name is a misspelling. */
static moth_status find_symbol(moth_context *context, const char *name, symbol **found) {
    const moth_op *op;
    if (!name) {
        *found = &symbol_of_fallbacks;
    } else if (strstr(name, "::")) {
        if (!(*found = symbol_intern(name, "")))
            return context_no_memory(context);
    } else {
        MOTH_TRY(moth_op_find(context, name, &op));
        *found = op->symbol;
    }
    return MOTH_OK;
}

static moth_status link_in(moth_context *context, const moth_kernel_options *options, implementation *added) {
    MOTH_TRY(find_symbol(context, options->op, &added->symbol));
    if (options->typed) {
        const moth_op *op = op_of_symbol(context, added->symbol);
        MOTH_TRY(signature_parse(context, options->typed->signature, &added->signature));
        if (op)
            MOTH_TRY(signature_check_kernel(context, &added->signature, op, added->source));
    }
    added->builtin = !added->is_handler && !added->release && !options->typed && registry_is_builtin();
    implementation **reusable = find_reusable(added), *kept = *reusable;
    if (!kept && (kept = moth_malloc(sizeof *kept)))
        *kept = *added;
    if (!kept || registry_record(context, remove_implementation, kept, options->registration) != MOTH_OK) {
        moth_free(*reusable ? NULL : kept);
        return context_no_memory(context);
    }
    if (*reusable)
        *reusable = kept->removed_before;
    if (kept->release) {
        kept->data = added->data;
        kept->users = 1;
    }
    kept->older = kept->symbol->newest;
    atomic_store_explicit(&kept->symbol->newest, kept, memory_order_release);
    return MOTH_OK;
}

static moth_status add(moth_context *context, const void *owner, bool is_handler,
                       const moth_kernel_options *options) {
    if (!!options->kernel + !!options->typed + options->fallthrough != 1 ||
        (options->typed && (!options->typed->kernel || !options->typed->signature)))
        return context_fail(context, "%s: give one of kernel, typed and fallthrough",
                            options->op ? options->op : symbol_of_fallbacks.name);
    implementation added = {.owner = owner,
                            .function = options->typed ? options->typed->kernel : options->kernel,
                            .data = options->data,
                            .is_handler = is_handler,
                            .release = options->release,
                            .source = source_text(options->source)};
    registry_lock();
    moth_status status = link_in(context, options, &added);
    registry_unlock();
    return status;
}

moth_status moth_kernel_add_sized(moth_context *context, moth_backend *backend,
                                  const moth_kernel_options *given, size_t size) {
    READ_OPTIONS(context, moth_kernel_options, options, given, size);
    if (!backend || !options.op || options.fallthrough)
        return context_fail(context, "a kernel needs a backend, an op and a function");
    return add(context, backend, false, &options);
}

moth_status moth_handler_add_sized(moth_context *context, moth_key *to, const moth_kernel_options *given,
                                   size_t size) {
    READ_OPTIONS(context, moth_kernel_options, options, given, size);
    if (!options.op && (!to || options.typed))
        return context_fail(context, "a fallback needs a key, and cannot be typed; a composite needs an op");
    if (to && !key_is_shared(to))
        return context_fail(context, "the handlers of '%s' are written in Lua", to->name);
    if (options.fallthrough && (!to || to->kind != KEY_MODE))
        return context_fail(context, "only a mode can fall through");
    return add(context, to ? implementation_owner(to) : NULL, true, &options);
}

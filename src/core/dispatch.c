#include "dispatch.h"

#include "call.h"
#include "exposure.h"
#include "lockstep.h"
#include "protocol.h"

/* The height of a level that has ended. It outranks every block, so an escaped tensor is always noticed. */
enum { ESCAPED = 1 << 30 };

/* The keys that a call's tensors carry. */
typedef struct carried {
    const tensor *wrapped; /* the highest wrapper tensor */
    place at;              /* its place */
    bool autograd;
    bool recorded;             /* a wrapper tensor has a history of its own, as it is below autograd */
    bool names;                /* a dimension is given by name */
    const moth_device *device; /* the highest, not counting 0-d tensors on the host */
    const moth_device *other;  /* a second device, if the tensors have one */
    const moth_backend *layout_backend; /* the highest backend with its own layout, such as sparse */
} carried;

static place place_of_key(const moth_context *context, key *anchor, int lift) {
    int height = anchor->kind == KEY_LEVEL ? blocks_height_of(&context->blocks, anchor) : 0;
    return (place){anchor, anchor->kind == KEY_LEVEL && !height ? ESCAPED : height, lift};
}

place dispatch_place_of_key(const moth_context *context, key *wrapper) {
    return place_of_key(context, wrapper, 0);
}

/* What a native wrapper's tensor holds may have come to require grad. The binding lifts a Lua wrapper's. */
static inline place place_of_wrapped(const moth_context *context, const tensor *which) {
    place at = place_of_key(context, which->anchor, which->lift);
    return which->held && which->wrapper->parent
               ? dispatch_place_above(context, at, tensor_of(which->held->inner))
               : at;
}

place dispatch_place_of(const moth_context *context, const tensor *which) {
    place at = which->wrapper ? place_of_wrapped(context, which) : (place){0};
    place autograd = {.anchor = context->autograd};
    return which->requires_grad && (!at.anchor || place_compare(at, autograd) < 0) ? autograd : at;
}

place dispatch_place_above(const moth_context *context, place own, const tensor *held) {
    place inner = dispatch_place_of(context, held);
    if (!inner.anchor || place_compare(inner, own) < 0)
        return own;
    inner.lift++;
    return inner;
}

__attribute__((noinline)) static void note_wrapper(const moth_context *context, const tensor *each,
                                                   carried *keys) {
    const moth_backend *layout_backend = tensor_layout_backend(each);
    if (layout_backend) {
        keys->layout_backend = keys->layout_backend && keys->layout_backend->index > layout_backend->index
                                   ? keys->layout_backend
                                   : layout_backend;
        return;
    }
    keys->recorded |= each->requires_grad;
    place at = place_of_wrapped(context, each);
    int order = keys->wrapped ? place_compare(at, keys->at) : 1;
    if (order > 0 || (order == 0 && key_compare(each->wrapper, keys->wrapped->wrapper) > 0)) {
        keys->wrapped = each;
        keys->at = at;
    }
}

static inline void note_device(const moth_device *device, carried *keys) {
    if (device == keys->device)
        return;
    if (keys->device && keys->device->backend->index > device->backend->index) {
        keys->other = device;
    } else {
        keys->other = keys->device;
        keys->device = device;
    }
}

/* Gives false if the tensor's memory was revoked, or is a picked copy that the op may write. */
static inline bool note_tensor(const moth_context *context, const tensor *each, bool written, carried *keys) {
    if (__builtin_expect(each->wrapper != NULL, false))
        note_wrapper(context, each, keys);
    keys->autograd |= each->requires_grad | tensor_is_outdated(each) | (written & each->unrecorded);
    if (each->public.device != keys->device &&
        (each->public.ndim || written || each->public.device != device_default()))
        note_device(each->public.device, keys);
    return !(each->storage->revoked | (written & each->storage->picked));
}

/* For an argument that note_tensor has objected to. */
__attribute__((cold, noinline)) static moth_status check_usable(moth_context *context, const moth_op *op,
                                                                const moth_value *args, int index) {
    const char *name = op->schema->args[index].name;
    FOR_EACH_TENSOR(each, &args[index], 1) {
        if (tensor_of(*each)->storage->revoked)
            return context_fail(context, "%s: argument '%s' is over host memory that was revoked", op->name,
                                name);
    }
    if (!protocol_writes(op, args))
        return MOTH_OK;
    return context_fail(
        context,
        "%s: x[i] is a copy where i is a tensor, so writing to it would not change x; assign to "
        "x[i] or x[{ i, j }], or clone it",
        op->name);
}

static inline moth_status gather_keys(moth_context *context, const moth_op *op, const moth_value *args,
                                      carried *keys) {
    const parameter *arg = op->schema->args;
    for (const moth_value *value = args, *end = args + op->schema->arg_count; value < end; value++, arg++) {
        bool usable = true;
        if (value->kind == MOTH_KIND_TENSOR) {
            usable = note_tensor(context, tensor_of(value->tensor), arg->written, keys);
        } else if (value->kind == MOTH_KIND_TENSORS) {
            for (int k = 0; k < value->count; k++)
                usable &= !value->tensors[k] ||
                          note_tensor(context, tensor_of(value->tensors[k]), arg->written, keys);
        } else if (arg->type == TYPE_DIM) {
            keys->names |= value->kind == MOTH_KIND_STRING || value->kind == MOTH_KIND_SCRIPT;
        }
        if (!usable)
            MOTH_TRY(check_usable(context, op, args, (int)(value - args)));
    }
    return MOTH_OK;
}

__attribute__((noinline)) static moth_status fail_unhandled(moth_context *context, const moth_op *op,
                                                            const key *unhandled) {
    context_report(context, "%s: the %s '%s' has no %s", op->name, unhandled->backend ? "backend" : "key",
                   unhandled->name, unhandled->backend ? "kernel for it" : "handler for it, and no fallback");
    int count = 0;
    for (const moth_backend *each = backend_first(); each; each = each->next) {
        const key *candidate = context_backend_key(context, each);
        bool native = implementation_find(op->symbol, each) || (each->loaded && call_has_kernel(each, op));
        if (!each->key->removed && (native || (candidate && handler_kinds_get(&candidate->handlers, op->id))))
            context_explain(context, "%s%s", count++ ? ", " : "; it is handled by ", each->options.name);
    }
    if (!count)
        context_explain(context, "; no backend handles it");
    else if (unhandled->backend && unhandled->backend->layout)
        context_explain(context, "; convert with :to_dense()");
    return MOTH_ERROR;
}

bool dispatch_choose_composite(const moth_context *context, const moth_op *op, choice *chosen) {
    bool scripted = handler_kinds_get(&context->composites, op->id);
    chosen->handler = scripted ? NULL : implementation_find(op->symbol, NULL);
    chosen->route = scripted ? ROUTE_COMPOSITE : ROUTE_LIBRARY;
    return scripted || chosen->handler;
}

/* Whether a key without a Lua handler or fallback handles the op: natively, by decomposing it, or else
 * through the host. */
__attribute__((noinline)) static bool key_handles_natively(const moth_context *context, const moth_op *op,
                                                           const key *candidate, choice *chosen) {
    const moth_backend *backend = candidate->backend;
    if (backend || key_is_shared(candidate)) {
        const void *owner = implementation_owner(candidate);
        const implementation *found = implementation_find(op->symbol, owner);
        chosen->route = ROUTE_LIBRARY;
        chosen->handler = NULL;
        if (found ? !found->is_handler : backend && call_has_kernel(backend, op))
            return true;
        if ((chosen->handler = found ? found : implementation_find(&symbol_of_fallbacks, owner)))
            return chosen->handler->function;
    }
    if (dispatch_choose_composite(context, op, chosen))
        return true;
    chosen->route = ROUTE_NATIVE;
    return backend && call_may_use_host(backend, op);
}

/* Whether `candidate` handles the op, and if so by which route. A fallthrough also skips the composite. */
static inline bool key_handles(const moth_context *context, const moth_op *op, const key *candidate,
                               choice *chosen) {
    handler_kind found = handler_kinds_get(&candidate->handlers, op->id);
    chosen->route = found ? ROUTE_HANDLER : ROUTE_FALLBACK;
    found = found ? found : candidate->fallback;
    return found ? found == HANDLER_SCRIPT : key_handles_natively(context, op, candidate, chosen);
}

static inline bool runs_builtin(const moth_backend *backend, const moth_op *op) {
    const implementation *found = implementation_find_served(backend, op);
    if (found)
        return found->builtin;
    return op->builtin && backend->builtin && !backend->layout &&
           (op->portable || backend->options.shapes_only);
}

/* Runs before any handler, which could resize a wrapped tensor or one that autograd has saved. */
static moth_status check_resizable(moth_context *context, const moth_op *op, const tensor *x) {
    if (tensor_is_wrapped(x))
        return context_fail(context, "%s: cannot resize a tensor of the wrapper '%s'; make a new one",
                            op->name, x->wrapper->name);
    if (x->requires_grad || x->unrecorded || tensor_is_outdated(x))
        return context_fail(context,
                            "%s: cannot resize a tensor that requires grad, or a view of one; use reshape",
                            op->name);
    return MOTH_OK;
}

/* A wrapper below autograd is lifted above it if one of its tensors holds a tensor that requires grad. Its
 * handler also unwraps the call's other tensors, which would drop their autograd history, so that fails. */
__attribute__((noinline)) static moth_status check_histories(moth_context *context, const moth_op *op,
                                                             const moth_value *args, const key *wrapper) {
    FOR_EACH_TENSOR(each, args, op->schema->arg_count) {
        if (tensor_of(*each)->wrapper == wrapper && tensor_of(*each)->requires_grad)
            return context_fail(context,
                                "%s: one '%s' tensor requires grad, and another holds a tensor that does, so "
                                "a gradient would be lost; define the wrapper above autograd",
                                op->name, wrapper->name);
    }
    return MOTH_OK;
}

moth_status dispatch_check_captured(moth_context *context, const char *caller, const tensor *x) {
    const active_keys *now = &context->blocks.now;
    if (!now->in_kernel || !now->recording || !x->requires_grad || (int32_t)(x->passed - now->recording) >= 0)
        return MOTH_OK;
    return context_fail(
        context,
        "%s: an op's kernel or composite uses a tensor that requires grad but is not one of that "
        "op's Tensor arguments, so its gradient would be lost; pass it as one, or detach it",
        caller);
}

/* See Note [Captured tensors]. Stamps the arguments of a recorded call, or checks a kernel's call. */
__attribute__((noinline)) static moth_status note_arguments(moth_context *context, const moth_op *op,
                                                            const moth_value *args, bool recorded) {
    if (!recorded && (op == op_detach || op->tags & (TAG_FACTORY | TAG_DISCRETE)))
        return MOTH_OK;
    context->blocks.calls += recorded;
    FOR_EACH_TENSOR(each, args, op->schema->arg_count) {
        if (!recorded)
            MOTH_TRY(dispatch_check_captured(context, op->name, tensor_of(*each)));
        else if (tensor_of(*each)->requires_grad)
            tensor_of(*each)->passed = context->blocks.calls;
    }
    return MOTH_OK;
}

/* Chooses among the keys above the backends. Leaves `chosen->key` NULL if none of them takes the call. */
__attribute__((noinline)) static moth_status choose_above_backends(moth_context *context, const moth_op *op,
                                                                   const carried *keys, choice *chosen) {
    const active_keys *now = &context->blocks.now;
    if (keys->wrapped) {
        *chosen = (choice){.key = keys->wrapped->wrapper, .at = keys->at, .opened = &keys->wrapped->public};
        if (keys->at.height == ESCAPED)
            return context_fail(context, "%s: a tensor has escaped from the level '%s', which has ended",
                                op->name, keys->at.anchor->name);
    }
    place autograd = {.anchor = context->autograd};
    if (keys->autograd && !now->autograd_off && (!chosen->key || place_compare(autograd, chosen->at) > 0))
        *chosen = (choice){.key = context->autograd, .at = autograd};
    for (int i = now->count - 1; i >= 0; i--) {
        place at = context->blocks.places[now->first + i];
        if (chosen->key && place_compare(at, chosen->at) <= 0)
            break;
        if (at.anchor->dormant)
            continue;
        bool taken = key_handles(context, op, at.anchor, chosen);
        if (taken || at.anchor->kind != KEY_MODE) {
            chosen->key = at.anchor;
            chosen->at = at;
            chosen->opened = NULL;
            chosen->device = NULL;
            return taken ? MOTH_OK : fail_unhandled(context, op, at.anchor);
        }
    }
    if (chosen->key && !key_handles(context, op, chosen->key, chosen))
        return fail_unhandled(context, op, chosen->key);
    return MOTH_OK;
}

static inline moth_status choose_backend(moth_context *context, const moth_op *op, const moth_value *args,
                                         carried *keys, choice *chosen) {
    const moth_device *asked = NULL;
    if (op->device_arg >= 0 && args[op->device_arg].kind == MOTH_KIND_DEVICE)
        asked = args[op->device_arg].device;
    if (asked)
        MOTH_TRY(device_prepare(context, op->name, asked));
    if (keys->other && !(op->tags & CROSS_DEVICE))
        return context_fail(context, "%s: got tensors on different devices, %s and %s; move one with :to()",
                            op->name, keys->device->name, keys->other->name);
    if (asked && op->tags & CROSS_DEVICE)
        note_device(asked, keys);
    else if (asked || !keys->device)
        keys->device = asked ? asked : device_default();
    const moth_backend *backend = keys->layout_backend ? keys->layout_backend : keys->device->backend;
    key *candidate = context_backend_key(context, backend);
    if (!candidate)
        return context_no_memory(context);
    *chosen =
        (choice){ROUTE_NATIVE, candidate, {.anchor = candidate}, .device = asked ? asked : keys->device};
    bool native = !handler_kinds_get(&candidate->handlers, op->id) && runs_builtin(backend, op);
    if (!native && !key_handles(context, op, candidate, chosen))
        return fail_unhandled(context, op, candidate);
    if (keys->names && choice_owner(chosen))
        return context_fail(context, "%s: a dimension is given by name, but the tensor has no names",
                            op->name);
    if (__builtin_expect(context->deterministic, false) && choice_owner(chosen))
        return lockstep_check(context, op, backend, native);
    return MOTH_OK;
}

static inline moth_status choose(moth_context *context, const moth_op *op, const moth_value *args,
                                 choice *chosen) {
    if (atomic_load_explicit(&op->removed, memory_order_relaxed))
        return context_fail(context, "%s: the op has gone, as its library was closed", op->name);
    carried keys = {0};
    MOTH_TRY(gather_keys(context, op, args, &keys));
    if (keys.wrapped || keys.autograd || context->blocks.now.count) {
        if (op->tags & RESIZES)
            MOTH_TRY(check_resizable(context, op, tensor_of(args[0].tensor)));
        chosen->key = NULL;
        MOTH_TRY(choose_above_backends(context, op, &keys, chosen));
        if (keys.recorded && chosen->opened && !context->blocks.now.autograd_off)
            MOTH_TRY(check_histories(context, op, args, chosen->key));
        if (chosen->key == context->autograd || (keys.autograd && context->blocks.now.in_kernel))
            MOTH_TRY(note_arguments(context, op, args, chosen->key == context->autograd));
        if (chosen->key)
            return MOTH_OK;
    }
    return choose_backend(context, op, args, &keys, chosen);
}

moth_status dispatch_choose(moth_context *context, const moth_op *op, const moth_value *args,
                            choice *chosen) {
    MOTH_TRY(choose(context, op, args, chosen));
    if (op->tags & TAG_INPLACE && chosen->route != ROUTE_NATIVE &&
        protocol_counts_writes(choice_owner(chosen)))
        protocol_expect_writes(op, args);
    return MOTH_OK;
}

bool dispatch_observe(moth_context *context, const moth_op *op, const moth_value *args, choice *chosen) {
    const active_keys *now = &context->blocks.now;
    handler_kind kind =
        chosen->route == ROUTE_FALLBACK ? handler_kinds_get(&context->observed, op->id) : HANDLER_NONE;
    if (kind == HANDLER_FALLTHROUGH && handler_kinds_get(&context->composites, op->id))
        chosen->route = ROUTE_COMPOSITE;
    if (kind != HANDLER_SCRIPT ||
        (now->count && place_compare(context->blocks.places[now->first], chosen->at) < 0))
        return false;
    carried keys = {0};
    for (int i = 0; i < op->schema->arg_count; i++) {
        const tensor *each = args[i].kind == MOTH_KIND_TENSOR ? tensor_of(args[i].tensor) : NULL;
        if (each ? each->wrapper || tensor_is_outdated(each) || storage_is_exposed(each->storage)
                 : args[i].kind == MOTH_KIND_STRING && op->schema->args[i].type == TYPE_DIM)
            return false;
        if (each)
            note_tensor(context, each, false, &keys);
        else if (args[i].kind == MOTH_KIND_SCRIPT)
            return false;
    }
    choice below;
    if (choose_backend(context, op, args, &keys, &below) != MOTH_OK || below.route != ROUTE_NATIVE)
        return false;
    *chosen = below;
    return true;
}

#include "invoke.h"

#include "call.h"
#include "handler.h"
#include "registry.h"

#include <stdlib.h>
#include <string.h>

/* Keeps the chosen closure, if there is one, for `run`. Gives false if it has just been removed. */
static bool claim(const choice *chosen) {
    return chosen->route != ROUTE_LIBRARY || !chosen->handler || implementation_enter(chosen->handler);
}

static moth_status run(moth_context *context, const moth_op *op, const choice *chosen,
                       const moth_value *given, moth_value *results) {
    if (chosen->route != ROUTE_NATIVE && chosen->route != ROUTE_LIBRARY) {
        if (!context->host)
            return context_fail(context, "%s: '%s' handles it in Lua, which this call cannot reach", op->name,
                                chosen->key ? chosen->key->name : "its composite");
        return context->host->run(context->host, op, chosen, given, results);
    }
    moth_value args[MAX_ARGS]; /* native code may replace them */
    memcpy(args, given, (size_t)op->schema->arg_count * sizeof *args);
    if (chosen->route == ROUTE_NATIVE)
        return call_native(context, op, chosen->key->backend, chosen->device, args, results);
    moth_status status = handler_run(context, op, chosen, args, results);
    if (chosen->handler)
        implementation_leave(chosen->handler);
    return status;
}

__attribute__((noinline)) moth_status invoke(moth_context *context, const moth_op *op, const moth_value *args,
                                             moth_value *results) {
    for (bool collected = false;; collected = true) {
        choice chosen;
        MOTH_TRY(context_prepare(context));
        do {
            MOTH_TRY(dispatch_choose(context, op, args, &chosen));
        } while (!claim(&chosen));
        moth_status status = run(context, op, &chosen, args, results);
        bool is_kernel = chosen.route == ROUTE_NATIVE || (chosen.route == ROUTE_LIBRARY && !chosen.handler);
        if (status != MOTH_NO_MEMORY || !is_kernel || collected || !context->host ||
            !context->host->collect(context->host))
            return status;
    }
}

moth_status invoke_composite(moth_context *context, const moth_op *op, const choice *at,
                             const moth_value *args, moth_value *results) {
    choice chosen = at ? *at : (choice){0};
    MOTH_TRY(context_prepare(context));
    do {
        if (!dispatch_choose_composite(context, op, &chosen))
            return context_fail(context, "%s: it is a primitive, and has no parts", op->name);
    } while (!claim(&chosen));
    return run(context, op, &chosen, args, results);
}

/* A host without scripts goes straight to a built-in kernel. */
FLATTEN moth_status moth_op_call(moth_context *context, const moth_op *op, const moth_value *given, int count,
                                 moth_value *results) {
    if (count < 0 || count > op->schema->arg_count)
        return context_fail(context, "%s: takes %d arguments, got %d", op->name, op->schema->arg_count,
                            count);
    arguments args;
    for (int i = 0; i < op->schema->arg_count; i++) {
        args.values[i] = i < count ? given[i] : (moth_value){0};
        if (!value_is_well_formed(&args.values[i]))
            return arguments_reject(context, op, i, "a null pointer or a malformed value");
    }
    MOTH_TRY(arguments_bind(context, op, &args));
    if (!context->host && !context->blocks.stale) {
        choice chosen;
        MOTH_TRY(dispatch_choose(context, op, args.values, &chosen));
        if (chosen.route == ROUTE_NATIVE)
            return call_native(context, op, chosen.key->backend, chosen.device, args.values, results);
    }
    return invoke(context, op, args.values, results);
}

/* An op, and a signature that suits it. */
typedef struct match {
    const moth_op *op;
    signature signature;
    struct match *older;
} match;

/* Matches of a shared op are kept, once for each signature, for handles to point at. A script's op belongs to
 * one context, so it is looked up each time. */
static const match *keep(const match *found) {
    moth_op *op = (moth_op *)found->op;
    const signature *types = &found->signature;
    registry_lock();
    match *each = op->matches;
    while (each && (each->signature.count != types->count || each->signature.result != types->result))
        each = each->older;
    if (!each && (each = malloc(sizeof *each))) {
        *each = (match){op, *types, op->matches};
        op->matches = each;
    }
    registry_unlock();
    return each;
}

__attribute__((noinline)) static moth_status look_up(moth_context *context, moth_typed_op *typed,
                                                     match *found) {
    if (!typed->name || !typed->signature)
        return context_fail(context, "a typed op needs a name and a signature");
    MOTH_TRY(signature_parse(context, typed->signature, &found->signature));
    MOTH_TRY(moth_op_find(context, typed->name, &found->op));
    MOTH_TRY(signature_check_call(context, &found->signature, found->op));
    if (!(found->op->id & 1))
        __atomic_store_n(&typed->found, keep(found), __ATOMIC_RELEASE);
    return MOTH_OK;
}

moth_status moth_typed_call(moth_context *context, moth_typed_op *typed, const moth_value *args,
                            void *result) {
    const match *found = __atomic_load_n(&typed->found, __ATOMIC_ACQUIRE);
    match fresh;
    if (!found || atomic_load_explicit(&found->op->removed, memory_order_relaxed)) {
        MOTH_TRY(look_up(context, typed, &fresh));
        found = &fresh;
    }
    moth_kind wanted = found->signature.result;
    moth_value one = {0};
    MOTH_TRY(moth_op_call(context, found->op, args, found->signature.count, wanted ? &one : result));
    if (wanted == MOTH_KIND_TENSOR)
        *(moth_tensor **)result = one.kind ? one.tensor : NULL;
    else if (wanted == MOTH_KIND_BOOL)
        *(bool *)result = one.boolean;
    else if (wanted == MOTH_KIND_FLOAT)
        *(double *)result = one.real;
    else if (wanted && one.kind != MOTH_KIND_INT) {
        moth_value_release(&one);
        return context_fail(context, "%s: it returned a dimension by name, which is no INT", found->op->name);
    } else if (wanted)
        *(int64_t *)result = one.integer;
    return MOTH_OK;
}

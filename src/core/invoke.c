#include "invoke.h"

#include "call.h"
#include "handler.h"

#include <string.h>

/* Keeps the chosen native closure alive for `run`. Gives false if another thread has just removed it. */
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
    for (bool retried = false;;) {
        choice chosen;
        MOTH_TRY(context_prepare(context));
        do {
            MOTH_TRY(dispatch_choose(context, op, args, &chosen));
        } while (!claim(&chosen));
        moth_status status = run(context, op, &chosen, args, results);
        bool is_kernel = chosen.route == ROUTE_NATIVE || (chosen.route == ROUTE_LIBRARY && !chosen.handler);
        if (!is_kernel || !context_should_retry(context, status, &retried))
            return status;
    }
}

moth_status invoke_composite(moth_context *context, const moth_op *op, const choice *at,
                             const moth_value *args, moth_value *results) {
    choice chosen = at ? *at : (choice){0};
    MOTH_TRY(context_prepare(context));
    do {
        if (!at) /* Lua has already entered the frame */
            chosen = (choice){ROUTE_LIBRARY, .handler = implementation_find(op->symbol, NULL)};
        if (at ? !dispatch_choose_composite(context, op, &chosen) : !chosen.handler)
            return context_fail(context, "%s: it is a primitive, and has no decomposition", op->name);
    } while (!claim(&chosen));
    return run(context, op, &chosen, args, results);
}

/* Copies field by field, as one wide load of fields that were just stored would stall on store forwarding. */
static inline moth_value value_by_fields(const volatile moth_value *value) {
    return (moth_value){value->kind, value->count, .integer = value->integer};
}

/* A host without scripts goes straight to a built-in kernel. */
FLATTEN moth_status moth_op_call(moth_context *context, const moth_op *op, const moth_value *given, int count,
                                 moth_value *results) {
    if (count < 0 || count > op->schema->arg_count)
        return context_fail(context, "%s: takes %d arguments, got %d", op->name, op->schema->arg_count,
                            count);
    arguments args;
    for (int i = 0; i < op->schema->arg_count; i++) {
        args.values[i] = i < count ? value_by_fields(&given[i]) : (moth_value){0};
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

/* The cache in moth_typed_op.found: a shared op's position and the checked signature, packed in a word. A
 * pointer would dangle, since a moth_typed_op outlasts moth_shutdown. */
typedef union match {
    const void *word;
    struct {
        uint64_t result : 4, count : 8, place : 24, generation : 28; /* places start at 1 */
    };
} match;

enum { LAST_PLACE = (1 << 24) - 1, LAST_GENERATION = (1 << 28) - 1 };
_Static_assert(sizeof(match) == sizeof(void *), "Moth needs pointers of 64 bits");

/* A script's op belongs to one context, so it is looked up each time. */
__attribute__((noinline)) static moth_status look_up(moth_context *context, moth_typed_op *typed,
                                                     match *found, const moth_op **op) {
    signature types;
    if (!typed->name || !typed->signature)
        return context_fail(context, "a typed op needs a name and a signature");
    MOTH_TRY(signature_parse(context, typed->signature, &types));
    MOTH_TRY(moth_op_find(context, typed->name, op));
    MOTH_TRY(signature_check_call(context, &types, *op));
    int position = (*op)->id / 2 + 1;
    *found = (match){
        .result = types.result, .count = types.count, .place = position, .generation = ops_generation()};
    if (!((*op)->id & 1) && position <= LAST_PLACE && ops_generation() <= LAST_GENERATION)
        __atomic_store_n(&typed->found, found->word, __ATOMIC_RELEASE);
    return MOTH_OK;
}

FLATTEN moth_status moth_typed_call(moth_context *context, moth_typed_op *typed, const moth_value *args,
                                    void *result) {
    match found = {__atomic_load_n(&typed->found, __ATOMIC_ACQUIRE)};
    const moth_op *op = found.generation == ops_generation() ? op_shared((int)found.place - 1) : NULL;
    if (!op || atomic_load_explicit(&op->removed, memory_order_relaxed))
        MOTH_TRY(look_up(context, typed, &found, &op));
    moth_kind wanted = (moth_kind)found.result;
    moth_value one = {0};
    MOTH_TRY(moth_op_call(context, op, args, (int)found.count, wanted ? &one : result));
    if (wanted == MOTH_KIND_TENSOR)
        *(moth_tensor **)result = one.kind ? one.tensor : NULL;
    else if (wanted == MOTH_KIND_BOOL)
        *(bool *)result = one.boolean;
    else if (wanted == MOTH_KIND_FLOAT)
        *(double *)result = one.real;
    else if (wanted && one.kind != MOTH_KIND_INT) {
        moth_value_release(&one);
        return context_fail(context, "%s: it returned a dimension by name, which is no INT", op->name);
    } else if (wanted)
        *(int64_t *)result = one.integer;
    return MOTH_OK;
}

#include "handler.h"

#include "call.h"
#include "invoke.h"
#include "lockstep.h"
#include "protocol.h"

#include <string.h>

/* Each nested native handler takes some kilobytes of the C stack. */
enum { MAX_NATIVE_DEPTH = 100 };

static moth_status enter(moth_context *context, const moth_op *op, const choice *chosen, blocks_mark *mark) {
    if (context->native_depth >= MAX_NATIVE_DEPTH)
        return context_fail(context,
                            "%s: native handlers are nested %d deep; does one call the op that it handles?",
                            op->name, MAX_NATIVE_DEPTH);
    frame entered = choice_frame(chosen, op);
    *mark = (blocks_mark){0};
    if (chosen->key && !blocks_push_native(&context->blocks, &entered, mark))
        return context_no_memory(context);
    context->native_depth++;
    return MOTH_OK;
}

static void leave(moth_context *context, blocks_mark mark) {
    context->native_depth--;
    if (mark.stack)
        blocks_leave(&context->blocks, mark.stack, mark.depth);
}

/* Zeroes the absent arguments, so that a kernel sees a null pointer or an empty list. */
static void clear_absent(moth_value *args, int count) {
    for (int i = 0; i < count; i++) {
        if (args[i].kind == MOTH_KIND_NONE)
            memset(&args[i], 0, sizeof *args);
    }
}

static moth_status check_result(const moth_call *call, int index, const key *owner, const char *maker) {
    const moth_value *result = &call->results[index];
    bool formed = value_is_well_formed(result);
    if (formed && value_suits(result, &call->op->schema->results[index]))
        return MOTH_OK;
    return protocol_reject(call->context, call->op, owner, maker, index,
                           formed ? value_show(result).text : "a malformed value");
}

/* A script may have defined the op after a typed function was added, so its signature is checked here too. */
static moth_status apply(const implementation *code, moth_call *call) {
    if (code->signature.text) {
        MOTH_TRY(signature_check_kernel(call->context, &code->signature, call->op, code->source));
        for (int i = 0; i < call->count; i++) {
            moth_kind wanted = code->signature.args[i], given = call->args[i].kind;
            if (wanted && given && given != wanted)
                return moth_fail(call, "a dimension is given by name, but the code at %s takes numbers",
                                 code->source);
        }
    }
    call->data = code->data;
    return code->function(call);
}

/* Runs a library's kernel that a built-in op needs, as clone needs copy_'s. The call may have come through
 * the FFI, so Lua must not be entered. */
static moth_status apply_without_scripts(const implementation *kernel, moth_call *call) {
    moth_context *context = call->context;
    if (context->deterministic)
        MOTH_TRY(lockstep_check(context, call->op, running(call)->backend, kernel->builtin));
    script_host *host = context->host;
    key *own = context_backend_key(context, running(call)->backend);
    choice chosen = {.key = own, .at = {own}};
    blocks_mark mark;
    context->host = NULL;
    running(call)->chosen = &chosen;
    clear_absent(running(call)->args, call->count);
    moth_status status = own ? context_prepare(context) : context_no_memory(context);
    if (status == MOTH_OK && (status = enter(context, call->op, &chosen, &mark)) == MOTH_OK) {
        unsigned failures = context->failures;
        status = context_check_failure(context, apply(kernel, call), failures, call->op->name);
        leave(context, mark);
    }
    for (int i = 0; status == MOTH_OK && i < call->op->schema->result_count; i++)
        status = check_result(call, i, own, NULL);
    running(call)->chosen = NULL;
    context->host = host;
    return status;
}

__attribute__((noinline)) moth_status handler_run_kernel(moth_call *call) {
    const moth_backend *backend = running(call)->backend;
    const implementation *kernel;
    do {
        kernel = kernel_find(backend, call->op);
    } while (kernel && !implementation_enter(kernel));
    if (!kernel && call->op->portable)
        return call->op->portable(call);
    if (!kernel && call_may_use_host(backend, call->op))
        return run_through_host(call);
    if (!kernel)
        return moth_fail(call, "the backend '%s' has no kernel for it", backend->options.name);
    moth_status status = running(call)->chosen ? apply(kernel, call) : apply_without_scripts(kernel, call);
    implementation_leave(kernel);
    return status;
}

/* A kernel writes into the tensors that the shape rule has made, so they must be there. */
static moth_status run_rule(moth_call *call) {
    const moth_op *op = call->op;
    MOTH_TRY(op->rule(call));
    for (int i = 0; !op->builtin && i < op->schema->result_count; i++) {
        const parameter *wanted = &op->schema->results[i];
        int returned = schema_returned_argument(op->schema, i);
        if (!call->results[i].kind && returned >= 0)
            MOTH_TRY(moth_value_copy(call->context, &call->args[returned], &call->results[i]));
        if (call->results[i].kind || (wanted->type == TYPE_TENSOR && !(op->tags & TAG_DATA_DEPENDENT)))
            MOTH_TRY(check_result(call, i, NULL, "its shape rule"));
    }
    return MOTH_OK;
}

static moth_status run_rule_and_kernel(moth_call *call) {
    if (call->op->rule)
        MOTH_TRY(run_rule(call));
    return call_run_kernel(call);
}

static bool is_among(const moth_value *args, int count, const moth_tensor *sought) {
    FOR_EACH_TENSOR(each, args, count) {
        if (*each == sought)
            return true;
    }
    return false;
}

/* Replaces a result by an alias. If it requires grad or is wrapped, the alias is a dispatched `view`. */
static moth_status make_distinct(moth_call *call, moth_tensor **result) {
    moth_tensor *own = *result;
    moth_value args[] = {value_of_tensor(own), {MOTH_KIND_INTS, own->ndim, .integers = own->shape}}, made;
    const moth_op *view;
    const tensor *inside = tensor_of(own);
    bool is_handlers =
        inside->wrapper && inside->wrapper == running(call)->chosen->key && inside->held; /* and is native */
    if (inside->requires_grad || (tensor_is_wrapped(inside) && !is_handlers)) {
        MOTH_TRY(moth_op_find(call->context, "view", &view));
        MOTH_TRY(moth_op_call(call->context, view, args, 2, &made));
    } else if (!(made.tensor = tensor_alias(call->context->pool, own))) {
        return moth_fail_memory(call, sizeof(tensor));
    }
    *result = made.tensor;
    moth_tensor_release(own);
    return MOTH_OK;
}

/* Applies the protocol to the results. Autograd attaches history to a kernel's results, so a tensor that the
 * kernel keeps, or returns twice, is aliased too. */
static moth_status finish_results(moth_call *call, const moth_value *given) {
    const schema *promised = call->op->schema;
    const choice *chosen = running(call)->chosen;
    const key *owner = choice_owner(chosen);
    bool is_kernel = owner && owner->backend, recorded = false;
    FOR_EACH_TENSOR(each, given, call->count)
        recorded |= is_kernel && tensor_of(*each)->requires_grad;
    for (int i = 0; i < promised->result_count; i++) {
        moth_value *result = &call->results[i];
        int returned = schema_returned_argument(promised, i);
        if (returned >= 0) {
            moth_value_release(result);
            MOTH_TRY(moth_value_copy(call->context, &given[returned], result));
        }
        MOTH_TRY(check_result(call, i, owner, "its composite"));
        FOR_EACH_TENSOR(each, result, returned < 0) {
            bool is_own =
                (is_kernel || result->kind == MOTH_KIND_TENSOR) && is_among(given, call->count, *each);
            if (is_own || (recorded && tensor_of(*each)->references > 1))
                MOTH_TRY(make_distinct(call, each));
        }
    }
    for (int i = 0; protocol_counts_writes(owner) && i < call->count; i++) {
        FOR_EACH_TENSOR(each, &given[i], promised->args[i].written)
            protocol_finish_write(*each);
    }
    return MOTH_OK;
}

/* The device of the results. For a key above the backends, that is the device of the first tensor. */
static const moth_device *device_of(const moth_op *op, const choice *chosen, const moth_value *args) {
    if (chosen->device)
        return chosen->device;
    FOR_EACH_TENSOR(each, args, op->schema->arg_count)
        return (*each)->device;
    return device_default();
}

moth_status handler_run(moth_context *context, const moth_op *op, const choice *chosen, moth_value *args,
                        moth_value *results) {
    int count = op->schema->arg_count;
    const implementation *handler = chosen->handler;
    const moth_device *device = device_of(op, chosen, args);
    moth_value given[MAX_ARGS], made[MAX_RESULTS] = {0};
    clear_absent(args, count);
    memcpy(given, args, (size_t)count * sizeof *args);
    running_call call = {{context, op, args, count, made},
                         args,
                         handler ? device->backend : chosen->key->backend,
                         device,
                         .chosen = chosen};
    unsigned failures = context->failures;
    blocks_mark mark;
    MOTH_TRY(enter(context, op, chosen, &mark));
    moth_status status = handler ? apply(handler, &call.public) : run_rule_and_kernel(&call.public);
    if (context_check_failure(context, status, failures, op->name) == MOTH_OK)
        status = finish_results(&call.public, given);
    leave(context, mark);
    call_end(&call.public);
    for (int i = 0; i < op->schema->result_count; i++) {
        if (status != MOTH_OK)
            moth_value_release(&made[i]);
        results[i] = made[i];
    }
    return status;
}

/* Fails unless the call is that of a key's handler, and then gives its choice. */
static moth_status check_handler(const moth_call *call, const char *verb, bool of_wrapper,
                                 const choice **chosen) {
    *chosen = running(call)->chosen;
    if (*chosen && (*chosen)->handler && (*chosen)->handler->owner &&
        (!of_wrapper || key_is_wrapper((*chosen)->key)))
        return MOTH_OK;
    return context_fail(call->context, "%s: only the handler of a %s can %s", call->op->name,
                        of_wrapper ? "wrapper" : "key", verb);
}

static void release_results(moth_call *call) {
    for (int i = 0; i < call->op->schema->result_count; i++)
        moth_value_release(&call->results[i]);
}

moth_status moth_call_forward(moth_call *call) {
    const choice *chosen;
    MOTH_TRY(check_handler(call, "forward", false, &chosen));
    if (chosen->opened && is_among(call->args, call->count, chosen->opened))
        return protocol_reject_forward(call->context, call->op, chosen->key);
    release_results(call);
    return invoke(call->context, call->op, call->args, call->results);
}

/* Swaps the handler's frame for a decomposition's, as if the key had no handler. */
moth_status moth_call_decompose(moth_call *call) {
    const choice *chosen;
    blocks *state = &call->context->blocks;
    MOTH_TRY(check_handler(call, "decompose", false, &chosen));
    MOTH_TRY(context_prepare(call->context));
    mode_stack *current = state->top;
    frame own = current->frames[current->depth - 1];
    if (own.kind != FRAME_HANDLER || own.key != chosen->key)
        return moth_fail(call, "cannot decompose inside a block that the handler has opened");
    release_results(call);
    blocks_leave(state, current, current->depth - 1);
    moth_status status = invoke_composite(call->context, call->op, chosen, call->args, call->results);
    if (context_prepare(call->context) != MOTH_OK || !blocks_push(state, current, &own))
        return context_no_memory(call->context);
    return status;
}

moth_status moth_call_unwrap(moth_call *call) {
    const choice *chosen;
    MOTH_TRY(check_handler(call, "unwrap", true, &chosen));
    for (moth_value *arg = running(call)->args; arg < call->args + call->count; arg++) {
        if (arg->kind == MOTH_KIND_TENSORS && arg->count)
            MOTH_TRY(call_own_list(call, arg));
        FOR_EACH_TENSOR(each, arg, 1) {
            moth_tensor *inner = moth_tensor_unwrap(*each, chosen->key, NULL);
            *each = inner ? inner : *each;
        }
    }
    return MOTH_OK;
}

moth_status moth_call_wrap(moth_call *call) {
    const choice *chosen;
    MOTH_TRY(check_handler(call, "wrap", true, &chosen));
    FOR_EACH_TENSOR(each, call->results, call->op->schema->result_count) {
        moth_tensor *inner = *each;
        MOTH_TRY(moth_tensor_wrap(call->context, chosen->key, inner, NULL, each));
        moth_tensor_release(inner);
    }
    return MOTH_OK;
}

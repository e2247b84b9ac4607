/* The boxed fallback of a GPU that has no kernel for a built-in op: the CPU runs the op on copies. */
#include "rules.h"

#include <string.h>

static moth_status download_arguments(moth_call *call, moth_value *args) {
    for (int i = 0; i < call->count; i++) {
        if (args[i].kind == MOTH_KIND_DEVICE)
            args[i].device = device_default();
        if (args[i].kind == MOTH_KIND_TENSORS && args[i].count)
            MOTH_TRY(call_own_list(call, &args[i]));
    }
    FOR_EACH_TENSOR(each, args, call->count)
        MOTH_TRY(copy_to_host(call, *each, (*each)->dtype, each));
    return MOTH_OK;
}

/* Replaces the tensors of a result by copies on the call's device. */
static moth_status upload_result(moth_call *call, moth_value *result) {
    FOR_EACH_TENSOR(each, result, 1) {
        moth_tensor *copy;
        MOTH_TRY(call_temporary_like(call, moth_call_device(call), (*each)->dtype, *each, &copy));
        MOTH_TRY(write_into(call, copy, value_of_tensor(*each)));
        moth_tensor_release(*each);
        *each = moth_tensor_retain(copy);
    }
    return MOTH_OK;
}

/* The written arguments come last, so that they are as they were if a result finds no memory. */
static moth_status upload(moth_call *call, moth_value *args, moth_value *made) {
    const schema *promised = call->op->schema;
    for (int i = 0; i < promised->result_count; i++) {
        int returned = schema_returned_argument(promised, i);
        if (returned >= 0 && promised->args[returned].written) {
            moth_value_release(&made[i]);
            MOTH_TRY(moth_value_copy(call->context, &call->args[returned], &made[i]));
        } else {
            MOTH_TRY(upload_result(call, &made[i]));
        }
    }
    for (int i = 0; i < call->count; i++) {
        moth_tensor **copies = value_tensors(&args[i]), **originals = value_tensors(&call->args[i]);
        for (int k = 0; promised->args[i].written && k < value_tensor_count(&args[i]); k++) {
            if (copies[k])
                MOTH_TRY(write_into(call, originals[k], value_of_tensor(copies[k])));
        }
    }
    return MOTH_OK;
}

/* The CPU's results replace those of the shape rule, which may have left some to the kernel. */
moth_status run_through_host(moth_call *call) {
    const moth_device *host = device_default();
    int result_count = call->op->schema->result_count;
    moth_value args[MAX_ARGS], given[MAX_ARGS], made[MAX_RESULTS];
    for (int i = 0; i < result_count; i++)
        moth_value_release(&call->results[i]);
    memcpy(args, call->args, (size_t)call->count * sizeof *args);
    MOTH_TRY(download_arguments(call, args));
    memcpy(given, args, (size_t)call->count * sizeof *args); /* the rule may replace some */
    uint64_t seed, position = moth_call_random(call, 0, &seed);
    MOTH_TRY(call_native(call->context, call->op, host->backend, host, given, made));
    running(call)->claimed += moth_call_random(call, 0, &seed) - position; /* a retry draws them again */
    moth_status status = upload(call, args, made);
    for (int i = 0; i < result_count; i++) {
        if (status != MOTH_OK)
            moth_value_release(&made[i]);
        call->results[i] = made[i];
    }
    return status;
}

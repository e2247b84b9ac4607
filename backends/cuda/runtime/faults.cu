#include "faults.cuh"

#include "common/selection.h"

cudaError_t fault_log::open(fault_report *host_memory) {
    mail = host_memory;
    cudaError_t error = flags ? cudaSuccess : cudaMalloc((void **)&flags, sizeof *flags);
    return error != cudaSuccess ? error : cudaMemsetAsync(flags, 0, sizeof *flags);
}

element_check fault_log::start_check(const moth_call *call, fault_kind kind, int64_t size, bool waits) {
    element_check made = {{flags, ++calls}, round, mail, {kind, 0, size, 0, call->context}};
    if (!waits)
        moth_call_origin(call, made.report.origin, sizeof made.report.origin);
    return made;
}

const char *fault_log::take(const moth_context *waiter) {
    fault_report found = *mail;
    if (found.kind) {
        mail->kind = NO_FAULT;
        round++;
        if (has_several_users && waiter != found.context)
            untold = found;
    } else if (untold.kind && waiter == untold.context) {
        found = untold;
        untold.kind = NO_FAULT;
    } else {
        return nullptr;
    }
    complaint cause = found.kind == BAD_INDEX   ? bad_index(found.dim, found.size, found.value)
                      : found.kind == BAD_CLASS ? bad_class(found.size, found.value)
                                                : complaint{"integer division by zero"};
    static thread_local char message[256];
    if (found.origin[0])
        snprintf(message, sizeof message, "an earlier op was wrong: %s: %s", found.origin, cause.text);
    else
        snprintf(message, sizeof message, "%s", cause.text);
    return message;
}

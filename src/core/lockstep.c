#include "lockstep.h"

#include "context.h"

/* Whether this thread, and the compiler's options, round each operation to the nearest double and keep
 * subnormal numbers. */
static bool has_standard_arithmetic(void) {
    static const volatile double one = 1, above_one = 1 + 0x1p-30, tiny = 0x1.8p-1022;
    volatile double subnormal = tiny - 0x1p-1022;
    return one + 0x1p-54 == 1 && one - 0x1p-55 == 1 && above_one * above_one - (1 + 0x1p-29) == 0 &&
           subnormal > 0;
}

moth_status lockstep_check(moth_context *context, const moth_op *op, const moth_backend *backend,
                           bool is_builtin) {
    const char *cause = NULL;
    if (backend->options.shapes_only)
        return MOTH_OK;
    if (!(op->tags & SAME_BITS))
        cause = "its bits may differ by machine; it lacks the tag 'deterministic'";
    else if (op->builtin && op->rule && (!is_builtin || backend != device_default()->backend))
        cause = "only Moth's own dense CPU kernel gives the same bits everywhere";
    else if (!has_standard_arithmetic())
        cause = "this thread flushes subnormal numbers to zero, or does not round each operation to nearest";
    return cause ? context_fail(context, "%s: cannot run in a deterministic context, as %s", op->name, cause)
                 : MOTH_OK;
}

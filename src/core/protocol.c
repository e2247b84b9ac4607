#include "protocol.h"

moth_status protocol_reject(moth_context *context, const moth_op *op, const key *owner, const char *maker,
                            int index, const char *got) {
    if (owner)
        context_report(context, "%s: %s '%s'", op->name, owner->backend ? "its kernel for" : "the handler of",
                       owner->name);
    else
        context_report(context, "%s: %s", op->name, maker);
    context_explain(context, index < 0 ? " returned %s" : " returned %s as result %d", got, index + 1);
    context_explain(context, ", but the schema is %s", op->schema->text);
    return MOTH_ERROR;
}

bool protocol_writes(const moth_op *op, const moth_value *args) {
    return !(op->tags & WRITES_IF_TRAINING) || args[schema_find_argument(op->schema, "training")].boolean;
}

__attribute__((noinline)) void protocol_expect_writes(const moth_op *op, const moth_value *args) {
    bool writes = protocol_writes(op, args);
    for (int i = 0; i < op->schema->arg_count; i++) {
        FOR_EACH_TENSOR(each, &args[i], op->schema->args[i].written)
            tensor_of(*each)->storage->awaits_write = writes;
    }
}

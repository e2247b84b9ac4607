#include "steps.h"

#include <string.h>

enum { MAX_RESULTS = 2, MAX_ARGS = 4 };

typedef struct step {
    struct step *before;
    moth_value results[MAX_RESULTS];
} step;

static const moth_tensor nothing;
static const moth_value stand_ins[MAX_RESULTS] = {{.tensor = (moth_tensor *)&nothing},
                                                  {.tensor = (moth_tensor *)&nothing}};

/* The message is to name the op that the caller knows. */
static void rename_failure(const steps *self, const moth_op *op) {
    const char *cause = moth_error(self->call->context), *name = moth_op_name(op);
    size_t length = strlen(name);
    moth_fail(self->call, "%s",
              strncmp(cause, name, length) == 0 && cause[length] == ':' ? cause + length + 2 : cause);
}

static const moth_value *run(steps *self, const moth_op *op, const moth_value *args, int count) {
    void *memory = NULL;
    if (self->status || (self->status = moth_call_scratch(self->call, 1, sizeof(step), &memory)))
        return stand_ins;
    step *added = memory;
    *added = (step){self->last};
    if ((self->status = moth_op_call(self->call->context, op, args, count, added->results))) {
        rename_failure(self, op);
        return stand_ins;
    }
    self->last = added;
    return added->results;
}

const moth_value *steps_call(steps *self, const char *op, const moth_value *args, int count) {
    const moth_op *found = NULL;
    if (!self->status)
        self->status = moth_op_find(self->call->context, op, &found);
    return run(self, found, args, count);
}

moth_tensor *steps_repeat(steps *self, const moth_value *args) {
    return run(self, self->call->op, args, self->call->count)->tensor;
}

const moth_tensor *steps_infer(steps *self) {
    moth_value args[MAX_ARGS], meta = {MOTH_KIND_STRING, .string = "meta"};
    for (int i = 0; i < self->call->count; i++) {
        const moth_value *arg = &self->call->args[i];
        args[i] = *arg;
        if (arg->kind == MOTH_KIND_TENSOR)
            args[i].tensor = RUN(self, "empty", INTS(arg->tensor->shape, arg->tensor->ndim),
                                 DTYPE(arg->tensor->dtype), meta);
    }
    return steps_repeat(self, args);
}

moth_status steps_end(steps *self) {
    for (; self->last; self->last = self->last->before) {
        for (int i = 0; i < MAX_RESULTS; i++)
            moth_value_release(&self->last->results[i]);
    }
    return self->status;
}

moth_status steps_return(steps *self, moth_tensor *result) {
    if (!self->status)
        self->call->results[0] = TENSOR(moth_tensor_retain(result));
    return steps_end(self);
}

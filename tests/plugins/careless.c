/* A library for spec/system/native, with the mistakes that authors make, and what comes close to them. */
#include "moth.h"

static moth_registration override;
static moth_value kept;

static moth_status nothing(moth_call *call) {
    (void)call;
    return MOTH_OK;
}

static moth_status like(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    return moth_call_output(call, 0, MOTH_FLOAT32, x->ndim, x->shape);
}

static moth_status shapeless(moth_call *call) {
    return moth_call_output(call, 0, MOTH_FLOAT32, 2, NULL);
}

static moth_status hollow(moth_call *call) {
    moth_value_release(call->results);
    call->results[0].kind = MOTH_KIND_TENSOR;
    return MOTH_OK;
}

static moth_status sevens(moth_call *call) {
    const moth_tensor *out = call->results[0].tensor;
    for (int64_t i = 0; i < out->numel; i++)
        ((float *)out->data)[i] = 7;
    return MOTH_OK;
}

static moth_status same(moth_call *call) {
    return moth_value_copy(call->context, call->args, call->results);
}

/* Returns the tensor of the call before, or else this one's. */
static moth_status previous(moth_call *call) {
    if (!kept.kind)
        MOTH_TRY(moth_value_copy(call->context, call->args, &kept));
    call->results[0] = kept;
    return moth_value_copy(call->context, call->args, &kept);
}

static moth_status is_given(moth_call *call) {
    call->results[0] =
        (moth_value){MOTH_KIND_BOOL, .boolean = moth_object_data(call->args[0].object) != NULL};
    return MOTH_OK;
}

/* Gives clone a kernel that makes its result again, or one that spoils it, or neither. */
static moth_status set_clone(moth_call *call) {
    moth_backend *cpu;
    moth_remove(override);
    if (!call->args[0].kind)
        return MOTH_OK;
    MOTH_TRY(moth_backend_find(call->context, "cpu", &cpu));
    return moth_kernel_add(
        call->context, cpu,
        &(moth_kernel_options){"clone", call->args[0].boolean ? like : hollow, .registration = &override});
}

static moth_status start(moth_context *context) {
    static const struct {
        const char *name, *schema;
        moth_kernel rule, kernel;
    } ops[] = {
        {"careless::unmade", "careless::unmade(Tensor x) -> Tensor", nothing, sevens},
        {"careless::hollow", "careless::hollow(Tensor x) -> Tensor", hollow, sevens},
        {"careless::shapeless", "careless::shapeless(Tensor x) -> Tensor", shapeless, sevens},
        {"careless::fill_", "careless::fill_(Tensor(a!) x) -> Tensor(a!)", like, sevens},
        {"careless::trust_", "careless::trust_(Tensor(a!) x) -> Tensor(a!)", nothing, sevens},
        {"careless::into", "careless::into(Tensor x, Tensor(a!) out) -> Tensor(a!)", like, sevens},
        {"careless::list", "careless::list(Tensor[] x) -> Tensor[]", NULL, same},
        {"careless::previous", "careless::previous(Tensor x) -> Tensor", NULL, previous},
        {"careless::is_given", "careless::is_given(careless::Thing? x) -> bool", NULL, is_given},
        {"careless::set_clone", "careless::set_clone(bool? sound) -> ()", NULL, set_clone},
    };
    moth_backend *cpu;
    MOTH_TRY(moth_backend_find(context, "cpu", &cpu));
    for (size_t i = 0; i < sizeof ops / sizeof *ops; i++) {
        MOTH_TRY(moth_op_add(context, &(moth_op_options){ops[i].schema, ops[i].rule}));
        MOTH_TRY(moth_kernel_add(context, cpu, &(moth_kernel_options){ops[i].name, ops[i].kernel}));
    }
    return MOTH_OK;
}

MOTH_LIBRARY("careless", start);

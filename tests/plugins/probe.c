/* A library for spec/system/native, with one of each thing that native code can add. */
#include "moth.h"

#include <stdlib.h>

static int64_t mode_calls, wrapper_calls, boxes_freed, tags_freed;
static moth_key *counter, *tagged, *low;
static moth_class *box_class;
static moth_registration extras;

static moth_status give_int(moth_call *call, int64_t number) {
    call->results[0] = (moth_value){.kind = MOTH_KIND_INT, .integer = number};
    return MOTH_OK;
}

/* ---- A generic mode and a generic wrapper ---- */

static moth_status count(moth_call *call) {
    mode_calls++;
    return moth_call_forward(call);
}

static moth_status pass_through(moth_call *call) {
    wrapper_calls++;
    MOTH_TRY(moth_call_unwrap(call));
    MOTH_TRY(moth_call_forward(call));
    return moth_call_wrap(call);
}

static void count_tag(void *data) {
    ++*(int64_t *)data;
}

static moth_status tag(moth_call *call) {
    call->results[0].kind = MOTH_KIND_TENSOR;
    return moth_tensor_wrap(call->context, tagged, call->args[0].tensor,
                            &(moth_wrap_options){&tags_freed, count_tag}, &call->results[0].tensor);
}

static moth_status lower(moth_call *call) {
    call->results[0].kind = MOTH_KIND_TENSOR;
    return moth_tensor_wrap(call->context, low, call->args[0].tensor, NULL, &call->results[0].tensor);
}

static moth_status counts(moth_call *call) {
    int64_t all[] = {mode_calls, wrapper_calls, boxes_freed, tags_freed};
    return moth_value_copy(call->context, &(moth_value){MOTH_KIND_INTS, 4, .integers = all}, call->results);
}

/* ---- Code that calls ops ---- */

MOTH_TYPED_CALL(scale, "mul", TENSOR, TENSOR, FLOAT)
MOTH_TYPED_CALL(add, "add", TENSOR, TENSOR, TENSOR)
MOTH_TYPED_CALL(scripted, "script::step", TENSOR, TENSOR)

static moth_status axpy(moth_call *call, moth_tensor *x, double k, moth_tensor *y) {
    moth_tensor *scaled, *sum;
    MOTH_TRY(scale(call->context, x, k, &scaled));
    moth_status status = add(call->context, scaled, y, &sum);
    moth_tensor_release(scaled);
    if (status == MOTH_OK)
        call->results[0] = (moth_value){.kind = MOTH_KIND_TENSOR, .tensor = sum};
    return status;
}
MOTH_TYPED_KERNEL(typed_axpy, axpy, TENSOR, FLOAT, TENSOR);

/* It holds scratch memory and a tensor while the script runs. */
static moth_status call_script(moth_call *call) {
    void *scratch;
    moth_tensor *copy;
    MOTH_TRY(moth_call_scratch(call, 1000, 1, &scratch));
    MOTH_TRY(scale(call->context, call->args[0].tensor, 1, &copy));
    moth_value_release(call->results);
    call->results[0].kind = MOTH_KIND_TENSOR;
    moth_status status = scripted(call->context, copy, &call->results[0].tensor);
    moth_tensor_release(copy);
    return status;
}

static moth_status same(moth_call *call) {
    return moth_value_copy(call->context, call->args, call->results);
}

static moth_status wrong(moth_call *call) {
    return give_int(call, 7);
}

static moth_status draw(moth_call *call) {
    const moth_op *op;
    moth_generator own = {.seed = 7};
    moth_value args[] = {
        {.kind = MOTH_KIND_INT, .integer = 3}, {0}, {0}, {MOTH_KIND_GENERATOR, .generator = &own}};
    MOTH_TRY(moth_op_find(call->context, "rand", &op));
    MOTH_TRY(moth_op_call(call->context, op, args, 4, call->results));
    return own.position == 3 ? MOTH_OK : moth_fail(call, "the generator did not advance");
}

/* ---- A class that keeps a tensor ---- */

static void free_box(void *kept) {
    boxes_freed++;
    moth_tensor_release(kept);
}

static moth_status new_box(moth_call *call) {
    MOTH_TRY(moth_object_new(call->context, box_class, call->args[0].tensor, call->results));
    moth_tensor_retain(call->args[0].tensor);
    return MOTH_OK;
}

static moth_status get(moth_call *call) {
    moth_value kept = {.kind = MOTH_KIND_TENSOR, .tensor = moth_object_data(call->args[0].object)};
    return moth_value_copy(call->context, &kept, call->results);
}

/* ---- A backend with its own memory, whose addresses the host cannot use ---- */

static void *flip(const void *address) {
    return (void *)((uintptr_t)address ^ (uintptr_t)1 << 62); /* NOLINT(performance-no-int-to-ptr) */
}

static void *allocate(int device, int64_t bytes) {
    (void)device;
    void *memory = malloc((size_t)bytes);
    return memory ? flip(memory) : NULL; /* NOLINT(clang-analyzer-unix.Malloc) */
}

static void release(int device, void *data, int64_t bytes) {
    (void)device;
    (void)bytes;
    free(flip(data));
}

static moth_status view_on_host(moth_call *call, const moth_tensor *x, moth_value *view) {
    int64_t strides[MOTH_MAX_DIMS];
    for (int d = 0; d < x->ndim; d++)
        strides[d] = x->strides[d] * moth_dtype_size(x->dtype);
    view->kind = MOTH_KIND_TENSOR;
    return moth_tensor_borrow(call->context,
                              moth_device_index(x->device) < 0 || !x->data ? x->data : flip(x->data),
                              x->dtype, x->ndim, x->shape, &(moth_borrow_options){strides}, &view->tensor);
}

static moth_status copy(moth_call *call) {
    moth_value values[3] = {0};
    const moth_op *op;
    MOTH_TRY(moth_op_find(call->context, "copy_", &op));
    moth_status status = view_on_host(call, call->args[0].tensor, &values[0]);
    if (status == MOTH_OK && (status = view_on_host(call, call->args[1].tensor, &values[1])) == MOTH_OK)
        status = moth_op_call(call->context, op, values, 2, &values[2]);
    for (int i = 0; i < 3; i++)
        moth_value_release(&values[i]);
    return status;
}

/* ---- What is added and removed while a script runs ---- */

static moth_status add_extras(moth_context *context) {
    moth_backend *cpu;
    MOTH_TRY(moth_backend_find(context, "cpu", &cpu));
    MOTH_TRY(moth_kernel_add(context, cpu, &(moth_kernel_options){"sign", call_script, NULL, MOTH_SOURCE}));
    MOTH_TRY(moth_handler_add(context, NULL, &(moth_kernel_options){"extra::same", same, NULL, MOTH_SOURCE}));
    return moth_op_add(context, &(moth_op_options){"extra::same(Tensor x) -> Tensor", .source = MOTH_SOURCE});
}

static moth_status set_extras(moth_call *call) {
    moth_remove(extras);
    if (!call->args[0].boolean)
        return MOTH_OK;
    return moth_library_add(call->context,
                            &(moth_library_options){"extra", add_extras, MOTH_SOURCE, &extras});
}

static moth_status add_placed_keys(moth_context *context) {
    moth_key *autograd, *level;
    MOTH_TRY(moth_key_find(context, "autograd", &autograd));
    MOTH_TRY(moth_key_add(context, &(moth_key_options){"native_low", true, .below = autograd}, &low));
    MOTH_TRY(moth_key_add(context, &(moth_key_options){"native_level", true, .level = true}, &level));
    MOTH_TRY(moth_handler_add(context, low, &(moth_kernel_options){NULL, pass_through}));
    return moth_handler_add(context, level, &(moth_kernel_options){NULL, pass_through});
}

static moth_status add_keys(moth_context *context) {
    MOTH_TRY(add_placed_keys(context));
    MOTH_TRY(moth_key_add(context, &(moth_key_options){"native_counter"}, &counter));
    MOTH_TRY(moth_key_add(context, &(moth_key_options){"native_tagged", .wrapper = true}, &tagged));
    MOTH_TRY(moth_handler_add(context, counter, &(moth_kernel_options){NULL, count, NULL, MOTH_SOURCE}));
    MOTH_TRY(
        moth_handler_add(context, counter, &(moth_kernel_options){"probe::counts", .fallthrough = true}));
    MOTH_TRY(moth_handler_add(context, counter, &(moth_kernel_options){"core::stack", moth_call_decompose}));
    return moth_handler_add(context, tagged, &(moth_kernel_options){NULL, pass_through, NULL, MOTH_SOURCE});
}

static moth_status add_backend(moth_context *context) {
    moth_backend *toy, *cpu, *cuda;
    MOTH_TRY(moth_backend_add(context, &(moth_backend_options){"probe_toy"}, &toy));
    MOTH_TRY(
        moth_backend_set_driver(context, toy, &(moth_driver){2, .allocate = allocate, .release = release}));
    MOTH_TRY(moth_kernel_add(context, toy, &(moth_kernel_options){"copy_", copy, NULL, MOTH_SOURCE}));
    MOTH_TRY(moth_backend_find(context, "cpu", &cpu));
    MOTH_TRY(moth_kernel_add(context, cpu, &(moth_kernel_options){"probe::via_kernel", call_script}));
    MOTH_TRY(moth_kernel_add(context, cpu, &(moth_kernel_options){"script::native", wrong}));
    MOTH_TRY(moth_backend_find(context, "cuda", &cuda));
    return moth_kernel_add(context, cuda, &(moth_kernel_options){"probe::on_cuda", same});
}

static moth_status start(moth_context *context) {
    static const struct {
        const char *schema;
        moth_kernel_options composite;
    } ops[] = {
        {"probe::counts() -> int[]", {"probe::counts", counts}},
        {"probe::tag(Tensor x) -> Tensor", {"probe::tag", tag}},
        {"probe::lower(Tensor x) -> Tensor", {"probe::lower", lower}},
        {"probe::axpy(Tensor x, float k, Tensor y) -> Tensor",
         {"probe::axpy", .source = MOTH_SOURCE, .typed = &typed_axpy}},
        {"probe::via_composite(Tensor x) -> Tensor", {"probe::via_composite", call_script}},
        {"probe::same(Tensor x) -> Tensor", {"probe::same", same}},
        {"probe::echo(Any value) -> Any", {"probe::echo", same}},
        {"probe::wrong(Tensor x) -> Tensor", {"probe::wrong", wrong}},
        {"probe::draw() -> Tensor", {"probe::draw", draw}},
        {"probe::Box(Tensor x) -> probe::Box", {"probe::Box", new_box}},
        {"probe::get(probe::Box box) -> Tensor", {"probe::get", get}},
        {"probe::itself(probe::Box? box) -> probe::Box?", {"probe::itself", same}},
        {"probe::set_extras(bool on) -> ()", {"probe::set_extras", set_extras}},
        {"probe::via_kernel(Tensor x) -> Tensor"},
        {"probe::on_cuda(Tensor x) -> Tensor"},
    };
    for (size_t i = 0; i < sizeof ops / sizeof *ops; i++) {
        MOTH_TRY(moth_op_add(context, &(moth_op_options){ops[i].schema, .source = MOTH_SOURCE}));
        if (ops[i].composite.op)
            MOTH_TRY(moth_handler_add(context, NULL, &ops[i].composite));
    }
    MOTH_TRY(moth_class_add(context, &(moth_class_options){"probe::Box", free_box}, &box_class));
    MOTH_TRY(add_keys(context));
    return add_backend(context);
}

MOTH_LIBRARY("probe", start);

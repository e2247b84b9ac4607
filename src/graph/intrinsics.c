#include "intrinsics.h"

#include "core/call.h"

#include <math.h>
#include <string.h>

/* ---- Numbers, which are doubles as in Lua ---- */

#define ARITHMETIC(X)                                                                                        \
    X(add, "nn", a + b)                                                                                      \
    X(sub, "nn", a - b)                                                                                      \
    X(mul, "nn", (a) * (b))                                                                                  \
    X(div, "nn", a / b)                                                                                      \
    X(mod, "nn", a - floor(a / b) * b)                                                                       \
    X(pow, "nn", pow(a, b))                                                                                  \
    X(eq, "nn", a == b)                                                                                      \
    X(lt, "nn", a < b)                                                                                       \
    X(le, "nn", a <= b)                                                                                      \
    X(max, "nn", a > b ? a : b)                                                                              \
    X(min, "nn", a < b ? a : b)                                                                              \
    X(neg, "n", -a)                                                                                          \
    X(floor, "n", floor(a))                                                                                  \
    X(whole, "n", value_of_number(a).kind == MOTH_KIND_INT)

#define DEFINE(name, args, expression)                                                                       \
    static double calculate_##name(double a, double b) {                                                     \
        (void)b;                                                                                             \
        return expression;                                                                                   \
    }
ARITHMETIC(DEFINE)

static moth_status give_number(const intrinsic_call *call, double number) {
    *intrinsic_results(call) = value_of_lua_number(number);
    return MOTH_OK;
}

static moth_status calculate(const intrinsic_call *call) {
    if (call->context->deterministic && call->step->intrinsic->calculate == calculate_pow)
        return context_fail(call->context, "graph: ^ on a number cannot run in a deterministic context, as "
                                           "it is the C library's pow; multiply, or use a tensor");
    double a = value_as_number(intrinsic_arg(call, 0));
    double b = value_as_number(intrinsic_arg(call, call->step->arg_count - 1));
    return give_number(call, call->step->intrinsic->calculate(a, b));
}

static moth_status check(const intrinsic_call *call) {
    if (value_as_number(intrinsic_arg(call, 0)) == value_as_number(intrinsic_arg(call, 1)))
        return MOTH_OK;
    return context_fail(call->context, "graph: %s", intrinsic_arg(call, 2)->string);
}

static moth_status list(const intrinsic_call *call) {
    int64_t items[2 * MOTH_MAX_DIMS]; /* as many as `pad` takes */
    int count = call->step->arg_count;
    if (count > 2 * MOTH_MAX_DIMS)
        return context_fail(call->context, "graph: a list of %d sizes is too long", count);
    for (int i = 0; i < count; i++)
        items[i] = intrinsic_arg(call, i)->integer;
    return moth_value_copy(call->context, &(moth_value){MOTH_KIND_INTS, count, .integers = items},
                           intrinsic_results(call));
}

/* ---- Sizes ---- */

static moth_status give_item(const intrinsic_call *call, const int64_t *items) {
    int ndim = intrinsic_arg(call, 0)->tensor->ndim;
    int64_t dim = intrinsic_arg(call, 1)->integer;
    if (dim < 1 || dim > ndim)
        return context_fail(call->context, "graph: it reads dimension %lld of a tensor with %d",
                            (long long)dim, ndim);
    return give_number(call, (double)items[dim - 1]);
}

static moth_status size(const intrinsic_call *call) {
    return give_item(call, intrinsic_arg(call, 0)->tensor->shape);
}

static moth_status stride(const intrinsic_call *call) {
    return give_item(call, intrinsic_arg(call, 0)->tensor->strides);
}

static moth_status offset(const intrinsic_call *call) {
    const moth_tensor *view = intrinsic_arg(call, 0)->tensor, *base = intrinsic_arg(call, 1)->tensor;
    if (!base->contiguous || tensor_of(view)->storage != tensor_of(base)->storage)
        return context_fail(call->context,
                            "graph: it differentiates a write through a view, whose base must be contiguous");
    int64_t elements = tensor_of(view)->offset - tensor_of(base)->offset;
    return give_number(call, view->numel ? (double)elements : 0);
}

static moth_status check_shape(const intrinsic_call *call) {
    const moth_tensor *x = intrinsic_arg(call, 0)->tensor;
    const moth_value *wanted = intrinsic_arg(call, 1);
    bool fits = x->ndim == wanted->count;
    for (int d = 0; fits && d < x->ndim; d++)
        fits = wanted->integers[d] < 0 || wanted->integers[d] == x->shape[d];
    if (fits)
        return MOTH_OK;
    return context_fail(call->context, "graph: %s, got %s", intrinsic_arg(call, 2)->string, SHAPE_OF(x));
}

static const moth_backend *meta_backend(void) {
    const moth_backend *backend = backend_first();
    while (!backend->options.shapes_only)
        backend = backend->next;
    return backend;
}

static moth_status blank(const intrinsic_call *call) {
    const moth_value *shape = intrinsic_arg(call, 0);
    const char *error = shape_check(shape->count, shape->integers, &(int64_t){0});
    if (error)
        return context_fail(call->context, "graph: bad shape: %s", error);
    moth_tensor *made = tensor_new(call->context->pool, &meta_backend()->device,
                                   intrinsic_arg(call, 1)->dtype, shape->count, shape->integers);
    if (!made)
        return context_no_memory(call->context);
    *intrinsic_results(call) = value_of_tensor(made);
    return MOTH_OK;
}

moth_status intrinsic_infer(moth_context *context, const moth_op *op, moth_value *args, moth_value *results) {
    const moth_backend *meta = meta_backend();
    bool suits = op->builtin && op->rule && !(op->tags & TAG_DATA_DEPENDENT);
    FOR_EACH_TENSOR(each, args, op->schema->arg_count)
        suits &= (*each)->device == &meta->device && !tensor_of(*each)->wrapper;
    if (!suits)
        return context_fail(context, "graph: it cannot infer the shapes of this call of %s", op->name);
    return call_native(context, op, meta, &meta->device, args, results);
}

/* ---- The table ---- */

#define ROW(name, args, expression) {"@" #name, args, 1, calculate, calculate_##name},

static const intrinsic INTRINSICS[] = {
    {"@check", "nns", 0, check},  {"@list", "*i", 1, list},          {"@size", "ti", 1, size},
    {"@stride", "ti", 1, stride}, {"@offset", "tt", 1, offset},      {"@check_shape", "tls", 0, check_shape},
    {"@blank", "ld", 1, blank},   {"@scan", "ibii*v", -1, scan_run}, ARITHMETIC(ROW)};

const intrinsic *intrinsic_find(const char *name) {
    for (size_t i = 0; i < sizeof INTRINSICS / sizeof *INTRINSICS; i++) {
        if (strcmp(INTRINSICS[i].name, name) == 0)
            return &INTRINSICS[i];
    }
    return NULL;
}

static bool has_kind(moth_kind kind, char letter) {
    switch (kind) {
    case MOTH_KIND_INT:
        return letter == 'i' || letter == 'n' || letter == 'v';
    case MOTH_KIND_FLOAT:
        return letter == 'n' || letter == 'v';
    case MOTH_KIND_TENSOR:
        return letter == 't' || letter == 'v';
    case MOTH_KIND_BOOL:
        return letter == 'b';
    case MOTH_KIND_STRING:
        return letter == 's';
    case MOTH_KIND_DTYPE:
        return letter == 'd';
    default:
        return letter == 'l' && kind == MOTH_KIND_INTS;
    }
}

moth_status intrinsic_run(const intrinsic_call *call) {
    const intrinsic *which = call->step->intrinsic;
    const char *next = which->args;
    for (int i = 0; i < call->step->arg_count; i++) {
        char letter = (char)(*next == '*' ? next[1] : *next++);
        const moth_value *arg = intrinsic_arg(call, i);
        if (!has_kind(arg->kind, letter))
            return context_fail(call->context, "graph: argument %d of %s %s %s", i + 1, which->name,
                                letter == 'i' ? "must be an integer, got" : "cannot be",
                                value_show(arg).text);
    }
    return which->run(call);
}

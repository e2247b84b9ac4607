#include "arguments.h"

#include "context.h"
#include "dtype.h"
#include "object.h"
#include "tensor.h"

#include <inttypes.h>
#include <stdio.h>

moth_status arguments_reject(moth_context *context, const moth_op *op, int index, const char *got) {
    const parameter *arg = &op->schema->args[index];
    return context_fail(context, "%s: argument '%s' must be %s, got %s", op->name, arg->name, arg->type_text,
                        got);
}

value_text value_show(const moth_value *value) {
    static const char *const kinds[] = {"nil",
                                        "a boolean",
                                        "",
                                        "",
                                        "",
                                        "a dtype",
                                        "a device",
                                        "a tensor",
                                        "a list of integers",
                                        "a list of numbers",
                                        "a list of tensors",
                                        "a table",
                                        "a generator"};
    value_text shown;
    if (value->kind == MOTH_KIND_INT)
        snprintf(shown.text, sizeof shown.text, "%" PRId64, value->integer);
    else if (value->kind == MOTH_KIND_FLOAT)
        snprintf(shown.text, sizeof shown.text, "%.14g", value->real);
    else if (value->kind == MOTH_KIND_STRING)
        snprintf(shown.text, sizeof shown.text, "\"%.40s\"", value->string);
    else if (value->kind == MOTH_KIND_OBJECT)
        snprintf(shown.text, sizeof shown.text, "%s%.60s",
                 value->object->type->removed ? "an object of the removed class " : "",
                 value->object->type->name);
    else
        snprintf(shown.text, sizeof shown.text, "%s", kinds[value->kind]);
    return shown;
}

static moth_status reject(moth_context *context, const moth_op *op, int index, const moth_value *value) {
    return arguments_reject(context, op, index, value_show(value).text);
}

bool value_suits(const moth_value *value, const parameter *wanted) {
    if (value->kind == MOTH_KIND_NONE)
        return wanted->optional || wanted->type == TYPE_ANY;
    if (wanted->list) {
        bool suits = value->kind == parameter_list_kind(wanted);
        for (int i = 0; suits && value->kind == MOTH_KIND_TENSORS && i < value->count; i++)
            suits = value->tensors[i] || wanted->optional_items;
        return suits;
    }
    switch (wanted->type) {
    case TYPE_DTYPE:
        return value->kind == MOTH_KIND_DTYPE && (unsigned)value->dtype < DTYPE_COUNT;
    case TYPE_DEVICE:
        return value->kind == MOTH_KIND_DEVICE;
    case TYPE_OBJECT:
        return value->kind == MOTH_KIND_OBJECT && object_is(value->object, wanted->type_text);
    default:
        return wanted->kinds >> value->kind & 1;
    }
}

/* Turns one item into a list. Gives false if the item does not suit it. */
static bool make_list(const parameter *arg, arguments *args, int index) {
    moth_value *value = &args->values[index];
    int count = arg->length ? arg->length : 1;
    if (arg->type == TYPE_FLOAT && (value->kind == MOTH_KIND_INT || value->kind == MOTH_KIND_FLOAT)) {
        for (int i = 0; i < count; i++)
            args->lists[index].reals[i] = value_as_number(value);
        *value = (moth_value){MOTH_KIND_FLOATS, count, .reals = args->lists[index].reals};
        return true;
    }
    if (arg->type == TYPE_TENSOR || value->kind != MOTH_KIND_INT)
        return false;
    for (int i = 0; i < count; i++)
        args->lists[index].integers[i] = value->integer;
    *value = (moth_value){MOTH_KIND_INTS, count, .integers = args->lists[index].integers};
    return true;
}

static moth_status bind_list(moth_context *context, const moth_op *op, arguments *args, int index) {
    const parameter *arg = &op->schema->args[index];
    const moth_value *value = &args->values[index];
    if (arg->type == TYPE_DIM && value->kind == MOTH_KIND_SCRIPT) /* a list with names in it */
        return MOTH_OK;
    moth_kind wanted = parameter_list_kind(arg);
    if (value->kind != wanted && !make_list(arg, args, index))
        return reject(context, op, index, value);
    if (arg->length && value->count && value->count != arg->length) {
        char got[32];
        snprintf(got, sizeof got, "a list of %d", value->count);
        return arguments_reject(context, op, index, got);
    }
    for (int i = 0; wanted == MOTH_KIND_TENSORS && !arg->optional_items && i < value->count; i++) {
        if (!value->tensors[i])
            return arguments_reject(context, op, index, "a list with a gap");
    }
    return MOTH_OK;
}

static moth_status bind_device(moth_context *context, const moth_op *op, moth_value *value) {
    if (value->kind == MOTH_KIND_STRING)
        MOTH_TRY(device_find(context, op->name, value->string, &value->device));
    value->kind = MOTH_KIND_DEVICE;
    return MOTH_OK;
}

__attribute__((noinline)) static moth_status convert(moth_context *context, const moth_op *op,
                                                     arguments *args, int index) {
    const parameter *arg = &op->schema->args[index];
    moth_value *value = &args->values[index];
    if (value->kind == MOTH_KIND_NONE)
        return context_fail(context, "%s: argument '%s' (%s) is missing or nil", op->name, arg->name,
                            arg->type_text);
    if (arg->list)
        return bind_list(context, op, args, index);
    if (arg->type == TYPE_FLOAT && value->kind == MOTH_KIND_INT) {
        *value = (moth_value){.kind = MOTH_KIND_FLOAT, .real = (double)value->integer};
        return MOTH_OK;
    }
    if (arg->type == TYPE_DEVICE && (value->kind == MOTH_KIND_STRING || value->kind == MOTH_KIND_DEVICE))
        return bind_device(context, op, value);
    if (arg->type == TYPE_DTYPE && value->kind == MOTH_KIND_STRING) {
        moth_dtype dtype;
        if (!dtype_from_name(value->string, &dtype))
            return context_fail(context, "%s: there is no dtype '%.40s'; the dtypes are " DTYPE_NAMES,
                                op->name, value->string);
        *value = (moth_value){.kind = MOTH_KIND_DTYPE, .dtype = dtype};
    }
    return value_suits(value, arg) ? MOTH_OK : reject(context, op, index, value);
}

moth_status arguments_bind(moth_context *context, const moth_op *op, arguments *args) {
    const parameter *arg = op->schema->args;
    for (int i = 0, count = op->schema->arg_count; i < count; i++, arg++) {
        moth_kind kind = args->values[i].kind;
        if (arg->kinds >> kind & 1)
            continue;
        if (kind == MOTH_KIND_NONE && arg->has_default)
            args->values[i] = arg->default_value;
        else
            MOTH_TRY(convert(context, op, args, i));
    }
    return MOTH_OK;
}

/* Binding: converts a caller's values to the types of an op's schema, and fills in defaults. */
#ifndef MOTH_ARGUMENTS_H
#define MOTH_ARGUMENTS_H

#include "op.h"

typedef struct arguments {
    moth_value values[MAX_ARGS];
    union { /* where a number becomes a list */
        int64_t integers[MOTH_MAX_DIMS];
        double reals[MOTH_MAX_DIMS];
    } lists[MAX_ARGS];
} arguments;

/* Gives each of the op's values its schema's type, or its default if it is MOTH_KIND_NONE. */
moth_status arguments_bind(moth_context *context, const moth_op *op, arguments *args);

/* Fails with "argument 'x' must be Tensor, got ...". */
moth_status arguments_reject(moth_context *context, const moth_op *op, int index, const char *got);

typedef struct value_text {
    char text[96];
} value_text;

/* A short form of a well-formed value, for messages. */
value_text value_show(const moth_value *value);

/* Whether a well-formed value has the type, without a conversion. */
bool value_suits(const moth_value *value, const parameter *wanted);

/* Whether a value from a C caller has a kind, and the pointer that its kind needs. */
static inline bool value_is_well_formed(const moth_value *value) {
    if (value->kind >= MOTH_KIND_INTS && value->kind <= MOTH_KIND_TENSORS)
        return value->count == 0 || (value->count > 0 && value->tensors);
    if ((unsigned)value->kind <= MOTH_KIND_FLOAT || value->kind == MOTH_KIND_DTYPE)
        return true;
    return (unsigned)value->kind <= MOTH_KIND_OBJECT && value->tensor;
}

/* The tensors in a value, of which some may be NULL: how many, and where. */
static inline int value_tensor_count(const moth_value *value) {
    return value->kind == MOTH_KIND_TENSORS ? value->count : value->kind == MOTH_KIND_TENSOR;
}

static inline moth_tensor **value_tensors(const moth_value *value) {
    return (moth_tensor **)(value->kind == MOTH_KIND_TENSORS ? value->tensors : &value->tensor);
}

/* Loops over the non-null tensors in `count` values, in lists too. `each` is a moth_tensor **. */
// NOLINTBEGIN(bugprone-macro-parentheses): `each` is declared
#define FOR_EACH_TENSOR(each, values, count)                                                                 \
    for (const moth_value *value_ = (values), *end_ = value_ + (count); value_ < end_; value_++)             \
        for (moth_tensor **each = value_tensors(value_);                                                     \
             each - value_tensors(value_) < value_tensor_count(value_); each++)                              \
            if (*each)
// NOLINTEND(bugprone-macro-parentheses)

static inline moth_kind parameter_list_kind(const parameter *list) {
    return list->type == TYPE_TENSOR  ? MOTH_KIND_TENSORS
           : list->type == TYPE_FLOAT ? MOTH_KIND_FLOATS
                                      : MOTH_KIND_INTS;
}

/* A number is an integer if it is whole and within 2^53. */
static inline moth_value value_of_number(double number) {
    if (number >= -0x1p53 && number <= 0x1p53 && number == (double)(int64_t)number)
        return (moth_value){.kind = MOTH_KIND_INT, .integer = (int64_t)number};
    return (moth_value){.kind = MOTH_KIND_FLOAT, .real = number};
}

/* Note [Script numbers]. Lua cannot tell 2.0 from 2, so a script that writes `pixels * 2.0` has not asked for
 * arithmetic that wraps. With an integer tensor, a Lua number therefore gives the true value or an error, and
 * only an int64 cdata wraps, as a C caller's integer does. A number's `count` says which kind it is. */
enum { FROM_LUA_NUMBER = -1, FROM_LUA_INT64 = -2 };

static inline moth_value value_of_lua_number(double number) {
    moth_value value = value_of_number(number);
    value.count = FROM_LUA_NUMBER;
    return value;
}

static inline bool value_is_lua_int64(const moth_value *value) {
    return value->kind == MOTH_KIND_INT && value->count == FROM_LUA_INT64;
}

/* Whether a value came from a Lua number, and is whole. */
static inline bool value_is_lua_integer(const moth_value *value) {
    return value->kind == MOTH_KIND_INT && value->count == FROM_LUA_NUMBER;
}

static inline moth_value value_of_tensor(moth_tensor *given) {
    return (moth_value){.kind = MOTH_KIND_TENSOR, .tensor = given};
}

/* `value` is a bool or an integer. */
static inline int64_t value_as_integer(const moth_value *value) {
    return value->kind == MOTH_KIND_BOOL ? value->boolean : value->integer;
}

/* `value` is a bool, an integer or a float. */
static inline double value_as_number(const moth_value *value) {
    if (value->kind == MOTH_KIND_BOOL)
        return value->boolean;
    return value->kind == MOTH_KIND_INT ? (double)value->integer : value->real;
}

#endif

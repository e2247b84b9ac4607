/* Schemas: "name.overload(type name=default, *, ...) -> results". */
#ifndef MOTH_SCHEMA_H
#define MOTH_SCHEMA_H

#include "moth.h"

enum { MAX_ARGS = 32, MAX_RESULTS = 16 };

/* The types that can hold a tensor come first. */
typedef enum base_type {
    TYPE_TENSOR,
    TYPE_OPERAND, /* Tensor|Scalar */
    TYPE_SCALAR,
    TYPE_INT,
    TYPE_FLOAT,
    TYPE_BOOL,
    TYPE_STRING,
    TYPE_DIM,
    TYPE_DTYPE,
    TYPE_DEVICE,
    TYPE_GENERATOR,
    TYPE_ANY,
    TYPE_OBJECT /* of the class that the type's text starts with */
} base_type;

/* By base_type, the moth_kinds that it takes unconverted. A string as a dim is a name, for a wrapper. */
extern const unsigned type_kinds[];

/* An argument or a result. */
typedef struct parameter {
    const char *name;      /* NULL for a result without one */
    const char *type_text; /* as written */
    base_type type;
    bool optional, list, optional_items;
    bool written, keyword_only, has_default;
    char alias;     /* the letter in Tensor(a), or 0 */
    int length;     /* the 2 in int[2], or 0 */
    unsigned kinds; /* a bit for each moth_kind that it takes without a check or a conversion */
    moth_value default_value;
} parameter;

typedef struct schema {
    const char *text;
    const char *name;     /* with its namespace, if the text has one */
    const char *overload; /* empty if there is none */
    int arg_count, positional_count, result_count;
    parameter *args, *results;
} schema;

/* On success the schema is one allocation, for moth_free(). */
moth_status schema_parse(moth_context *context, const char *text, schema **parsed);

/* The position of the argument with this name, or -1. */
int schema_find_argument(const schema *self, const char *name);

/* The position of the argument that a result is, since the op writes and returns it; or -1. */
int schema_returned_argument(const schema *self, int result);

/* The length of the name that `text` starts with: letters, digits and underscores. */
size_t schema_name_length(const char *text);

const char *schema_type_name(base_type type);

#endif

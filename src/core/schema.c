#include "schema.h"

#include "context.h"
#include "dtype.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TEXT = 4096, MAX_LIST = 16 };

static const char *const type_names[] = {"Tensor",    "Tensor|Scalar", "Scalar", "int",   "float",
                                         "bool",      "str",           "dim",    "dtype", "device",
                                         "Generator", "Any",           "object"};

#define KIND(name) (1u << MOTH_KIND_##name)
#define NUMBERS (KIND(BOOL) | KIND(INT) | KIND(FLOAT))

const unsigned type_kinds[] = {[TYPE_TENSOR] = KIND(TENSOR),
                               [TYPE_OPERAND] = KIND(TENSOR) | NUMBERS,
                               [TYPE_SCALAR] = NUMBERS,
                               [TYPE_INT] = KIND(INT),
                               [TYPE_FLOAT] = KIND(FLOAT),
                               [TYPE_BOOL] = KIND(BOOL),
                               [TYPE_STRING] = KIND(STRING),
                               [TYPE_DIM] = KIND(INT) | KIND(STRING),
                               [TYPE_DTYPE] = 0,
                               [TYPE_DEVICE] = 0,
                               [TYPE_GENERATOR] = KIND(GENERATOR),
                               [TYPE_ANY] = ~(KIND(NONE) | KIND(TENSOR) | KIND(TENSORS)),
                               [TYPE_OBJECT] = 0};

typedef struct parser {
    moth_context *context;
    const char *text, *at;
    char *strings;       /* where the next copied word goes */
    moth_value *numbers; /* where the next default list goes; a moth_value is room for any item */
} parser;

const char *schema_type_name(base_type type) {
    return type_names[type];
}

static moth_status reject(const parser *p, const char *problem) {
    if (!*p->at)
        return context_fail(p->context, "bad schema '%.300s': %s at its end", p->text, problem);
    return context_fail(p->context, "bad schema '%.300s': %s at '%.20s'", p->text, problem, p->at);
}

/* <ctype.h> and strtod follow the host's locale, which a schema must not. */
static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool is_word(char c) {
    return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

size_t schema_name_length(const char *text) {
    size_t length = 0;
    while (!is_digit(*text) && is_word(text[length]))
        length++;
    return length;
}

int schema_find_argument(const schema *self, const char *name) {
    for (int i = 0; i < self->arg_count; i++) {
        if (strcmp(self->args[i].name, name) == 0)
            return i;
    }
    return -1;
}

int schema_returned_argument(const schema *self, int result) {
    for (int i = 0; self->results[result].written && i < self->arg_count; i++) {
        if (self->args[i].written && self->args[i].alias == self->results[result].alias)
            return i;
    }
    return -1;
}

static void skip_space(parser *p) {
    while (*p->at == ' ' || *p->at == '\t' || *p->at == '\r' || *p->at == '\n')
        p->at++;
}

static bool accept(parser *p, const char *token) {
    skip_space(p);
    if (*p->at != *token) /* as for most tokens that start-up tries */
        return false;
    size_t length = strlen(token);
    if (strncmp(p->at, token, length) != 0 || (is_word(token[length - 1]) && is_word(p->at[length])))
        return false;
    p->at += length;
    return true;
}

static const char *copy(parser *p, const char *start, const char *end) {
    char *word = p->strings;
    memcpy(word, start, (size_t)(end - start));
    word[end - start] = '\0';
    p->strings += end - start + 1;
    return word;
}

static bool skip_word(parser *p) {
    size_t length = schema_name_length(p->at);
    p->at += length;
    return length;
}

/* A class is "namespace::Name". It need not exist yet. */
static bool skip_class(parser *p) {
    const char *colons = p->at + schema_name_length(p->at);
    if (colons == p->at || strncmp(colons, "::", 2) != 0 || !schema_name_length(colons + 2))
        return false;
    p->at = colons + 2;
    return skip_word(p);
}

/* NULL if no name is next. */
static const char *read_name(parser *p) {
    skip_space(p);
    const char *start = p->at;
    return skip_word(p) ? copy(p, start, p->at) : NULL;
}

static moth_status read_alias(parser *p, parameter *into) {
    skip_space(p);
    if (into->type != TYPE_TENSOR || *p->at < 'a' || *p->at > 'z')
        return reject(p, "an alias is written Tensor(a) or Tensor(a!)");
    into->alias = *p->at++;
    into->written = accept(p, "!");
    return accept(p, ")") ? MOTH_OK : reject(p, "expected ')'");
}

static moth_status read_list(parser *p, parameter *into) {
    base_type type = into->type;
    if (type != TYPE_TENSOR && type != TYPE_INT && type != TYPE_FLOAT && type != TYPE_DIM)
        return reject(p, "only Tensor, int, float and dim form lists");
    if (into->optional && type != TYPE_TENSOR)
        return reject(p, "only a list of tensors can have optional items");
    into->list = true;
    into->optional_items = into->optional;
    while (type != TYPE_TENSOR && is_digit(*p->at) && into->length <= MOTH_MAX_DIMS)
        into->length = into->length * 10 + (*p->at++ - '0');
    if (into->length > MOTH_MAX_DIMS)
        return reject(p, "a fixed length is at most " MOTH_QUOTE(MOTH_MAX_DIMS));
    if (!accept(p, "]"))
        return reject(p, "expected ']'");
    into->optional = accept(p, "?");
    return MOTH_OK;
}

static moth_status read_type(parser *p, parameter *into) {
    skip_space(p);
    const char *start = p->at;
    int type = skip_class(p) ? TYPE_OBJECT : TYPE_ANY;
    while (type >= 0 && type != TYPE_OBJECT && !accept(p, type_names[type]))
        type--; /* backwards, so that Tensor|Scalar is tried before Tensor */
    if (type < 0)
        return reject(p, "expected a type");
    into->type = (base_type)type;
    if (accept(p, "("))
        MOTH_TRY(read_alias(p, into));
    into->optional = accept(p, "?");
    if (accept(p, "["))
        MOTH_TRY(read_list(p, into));
    into->kinds = into->list ? 0 : type_kinds[type];
    const char *end = p->at;
    while (strchr(" \t\r\n", end[-1]))
        end--;
    into->type_text = copy(p, start, end);
    return MOTH_OK;
}

/* strtod is given the digits without their point, and an exponent that makes up for it. */
static bool read_number(parser *p, moth_value *into) {
    bool negative = accept(p, "-");
    if (accept(p, "inf")) {
        *into = (moth_value){.kind = MOTH_KIND_FLOAT, .real = negative ? -INFINITY : INFINITY};
        return true;
    }
    char digits[64] = {negative ? '-' : '+'};
    int count = 1;
    long exponent = 0;
    bool whole = true;
    for (; count < 40 && (is_digit(*p->at) || (*p->at == '.' && whole)); p->at++) {
        if (*p->at == '.') {
            whole = false;
        } else {
            digits[count++] = *p->at;
            exponent -= !whole;
        }
    }
    if (count == 1)
        return false;
    errno = 0;
    if (*p->at == 'e' || *p->at == 'E') {
        char *end;
        long written = strtol(p->at + 1, &end, 10);
        if (end == p->at + 1 || written < -999 || written > 999)
            return false;
        exponent += written;
        p->at = end;
        whole = false;
    }
    if (whole) {
        *into = (moth_value){.kind = MOTH_KIND_INT, .integer = strtoll(digits, NULL, 10)};
    } else {
        snprintf(digits + count, sizeof digits - count, "e%ld", exponent);
        *into = (moth_value){.kind = MOTH_KIND_FLOAT, .real = strtod(digits, NULL)};
    }
    return errno == 0;
}

static bool read_item(parser *p, bool real, int index) {
    moth_value item;
    if (index == MAX_LIST || !read_number(p, &item))
        return false;
    if (real)
        ((double *)p->numbers)[index] = item.kind == MOTH_KIND_INT ? (double)item.integer : item.real;
    else
        ((int64_t *)p->numbers)[index] = item.integer;
    return real || item.kind == MOTH_KIND_INT;
}

static bool read_default_list(parser *p, const parameter *arg, moth_value *into) {
    if (arg->type == TYPE_TENSOR) {
        *into = (moth_value){.kind = MOTH_KIND_TENSORS};
        return accept(p, "[") && accept(p, "]");
    }
    bool real = arg->type == TYPE_FLOAT;
    int count = 0;
    if (!accept(p, "[")) {
        const char *number = p->at;
        do {
            p->at = number;
            if (!read_item(p, real, count++))
                return false;
        } while (count < arg->length);
    } else {
        while (!accept(p, "]")) {
            if ((count && !accept(p, ",")) || !read_item(p, real, count++))
                return false;
        }
    }
    *into = (moth_value){real ? MOTH_KIND_FLOATS : MOTH_KIND_INTS, count, .integers = (int64_t *)p->numbers};
    p->numbers += (count + 1) / 2;
    return !arg->length || !count || count == arg->length;
}

static const char *read_string(parser *p) {
    skip_space(p);
    const char *start = p->at, *end = *start == '"' || *start == '\'' ? strchr(start + 1, *start) : NULL;
    if (!end)
        return NULL;
    p->at = end + 1;
    return copy(p, start + 1, end);
}

static bool read_bool(parser *p, moth_value *into) {
    *into = (moth_value){.kind = MOTH_KIND_BOOL, .boolean = accept(p, "True") || accept(p, "true")};
    return into->boolean || accept(p, "False") || accept(p, "false");
}

static bool read_default(parser *p, const parameter *arg, moth_value *into) {
    if (accept(p, "None") || accept(p, "nil"))
        return arg->optional || arg->type == TYPE_ANY;
    if (arg->list)
        return read_default_list(p, arg, into);
    const char *name;
    switch (arg->type) {
    case TYPE_BOOL:
        return read_bool(p, into);
    case TYPE_OPERAND:
    case TYPE_SCALAR:
        return read_bool(p, into) || read_number(p, into);
    case TYPE_INT:
    case TYPE_DIM:
        return read_number(p, into) && into->kind == MOTH_KIND_INT;
    case TYPE_FLOAT:
        if (!read_number(p, into))
            return false;
        if (into->kind == MOTH_KIND_INT)
            *into = (moth_value){.kind = MOTH_KIND_FLOAT, .real = (double)into->integer};
        return true;
    case TYPE_STRING:
        *into = (moth_value){.kind = MOTH_KIND_STRING, .string = read_string(p)};
        return into->string;
    case TYPE_DTYPE:
        into->kind = MOTH_KIND_DTYPE;
        return ((name = read_string(p)) || (name = read_name(p))) && dtype_from_name(name, &into->dtype);
    case TYPE_DEVICE:
        into->kind = MOTH_KIND_DEVICE;
        return ((name = read_string(p)) || (name = read_name(p))) &&
               device_find(p->context, "def", name, &into->device) == MOTH_OK;
    default:
        return false;
    }
}

static moth_status read_argument(parser *p, schema *into, bool keyword_only) {
    if (into->arg_count == MAX_ARGS)
        return reject(p, "an op has at most 32 arguments");
    parameter *arg = &into->args[into->arg_count];
    arg->keyword_only = keyword_only;
    MOTH_TRY(read_type(p, arg));
    const char *start = p->at;
    if (!(arg->name = read_name(p)))
        return reject(p, "expected the argument's name");
    for (int i = 0; i < into->arg_count; i++) {
        if (strcmp(into->args[i].name, arg->name) == 0) {
            p->at = start;
            return reject(p, "two arguments have the same name");
        }
    }
    arg->has_default = accept(p, "=");
    if (!arg->has_default && (arg->optional || arg->type == TYPE_ANY))
        arg->kinds |= KIND(NONE);
    start = p->at;
    if (arg->has_default && !read_default(p, arg, &arg->default_value)) {
        p->at = start;
        return reject(p, "the default does not suit the type");
    }
    into->arg_count++;
    into->positional_count += !keyword_only;
    return MOTH_OK;
}

static moth_status read_arguments(parser *p, schema *into) {
    if (!accept(p, "("))
        return reject(p, "expected '('");
    if (accept(p, ")"))
        return MOTH_OK;
    bool keyword_only = false;
    do {
        if (!keyword_only && accept(p, "*"))
            keyword_only = true;
        else
            MOTH_TRY(read_argument(p, into, keyword_only));
    } while (accept(p, ","));
    return accept(p, ")") ? MOTH_OK : reject(p, "expected ',' or ')'");
}

static moth_status read_result(parser *p, schema *into) {
    if (into->result_count == MAX_RESULTS)
        return reject(p, "an op has at most 16 results");
    parameter *result = &into->results[into->result_count++];
    const char *start = p->at;
    MOTH_TRY(read_type(p, result));
    result->name = read_name(p);
    bool matched = !result->alias;
    for (int i = 0; i < into->arg_count; i++)
        matched |= into->args[i].alias == result->alias && into->args[i].written == result->written;
    if (matched)
        return MOTH_OK;
    p->at = start;
    return reject(p, "no argument has this alias");
}

static moth_status read_results(parser *p, schema *into) {
    if (!accept(p, "->"))
        return reject(p, "expected '->'");
    if (!accept(p, "("))
        return read_result(p, into);
    while (!accept(p, ")")) {
        if (into->result_count && !accept(p, ","))
            return reject(p, "expected ',' or ')'");
        MOTH_TRY(read_result(p, into));
    }
    return MOTH_OK;
}

static moth_status read_schema(parser *p, schema *into) {
    into->text = copy(p, p->text, p->text + strlen(p->text));
    skip_space(p);
    const char *start = p->at;
    bool named = skip_word(p);
    if (named && strncmp(p->at, "::", 2) == 0) {
        p->at += 2;
        named = skip_word(p);
    }
    if (!named)
        return reject(p, "expected the op's name");
    into->name = copy(p, start, p->at);
    into->overload = accept(p, ".") ? read_name(p) : "";
    if (!into->overload)
        return reject(p, "expected the overload's name");
    MOTH_TRY(read_arguments(p, into));
    MOTH_TRY(read_results(p, into));
    skip_space(p);
    return *p->at ? reject(p, "expected nothing more") : MOTH_OK;
}

static size_t occurrences(const char *text, char c) {
    size_t count = 0;
    for (; *text; text++)
        count += *text == c;
    return count;
}

moth_status schema_parse(moth_context *context, const char *text, schema **parsed) {
    size_t length = strlen(text);
    if (length > MAX_TEXT)
        return context_fail(context, "a schema has at most %d characters, got %zu", MAX_TEXT, length);
    /* The text's length bounds the allocation, which holds the text whole, and again as terminated words. */
    size_t parameters = occurrences(text, ',') + 1, numbers = occurrences(text, '[') * MAX_LIST / 2;
    schema *self = moth_calloc(1, sizeof *self + 2 * parameters * sizeof(parameter) +
                                      numbers * sizeof(moth_value) + 3 * length + 2);
    if (!self)
        return context_no_memory(context);
    self->args = (parameter *)(self + 1);
    self->results = self->args + parameters;
    parser p = {context, text, text, .numbers = (moth_value *)(self->results + parameters)};
    p.strings = (char *)(p.numbers + numbers);
    moth_status status = read_schema(&p, self);
    if (status == MOTH_OK)
        *parsed = self;
    else
        moth_free(self);
    return status;
}

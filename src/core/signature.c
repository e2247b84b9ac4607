#include "signature.h"

#include "arguments.h"
#include "context.h"

#include <string.h>

static bool accept(const char **at, const char *token) {
    *at += strspn(*at, " ");
    if (strncmp(*at, token, strlen(token)) != 0)
        return false;
    *at += strlen(token);
    return true;
}

static bool read_type(const char **at, unsigned char *type) {
    static const char *const names[] = {"VALUE",   "BOOL",   "INT",       "FLOAT", "STRING",
                                        "DTYPE",   "DEVICE", "TENSOR",    "INTS",  "FLOATS",
                                        "TENSORS", NULL,     "GENERATOR", "OBJECT"};
    *at += strspn(*at, " ");
    for (*type = 0; *type <= MOTH_KIND_OBJECT; ++*type) {
        if (names[*type] && strlen(names[*type]) == schema_name_length(*at) && accept(at, names[*type]))
            return true;
    }
    return false;
}

moth_status signature_parse(moth_context *context, const char *text, signature *parsed) {
    const char *at = text;
    *parsed = (signature){text};
    bool good = accept(&at, "(");
    while (good && !accept(&at, ")")) {
        good = parsed->count < MAX_ARGS && (!parsed->count || accept(&at, ",")) &&
               read_type(&at, &parsed->args[parsed->count++]);
    }
    if (good && accept(&at, "->"))
        good = read_type(&at, &parsed->result);
    return good && !*at ? MOTH_OK : context_fail(context, "bad signature '%.200s' at '%.20s'", text, at);
}

/* The one kind that values of a type have, if they are not none; MOTH_KIND_NONE if there are several. */
static moth_kind kind_of(const parameter *type) {
    static const moth_kind kinds[] = {
        [TYPE_TENSOR] = MOTH_KIND_TENSOR,       [TYPE_INT] = MOTH_KIND_INT,
        [TYPE_FLOAT] = MOTH_KIND_FLOAT,         [TYPE_BOOL] = MOTH_KIND_BOOL,
        [TYPE_STRING] = MOTH_KIND_STRING,       [TYPE_DIM] = MOTH_KIND_INT,
        [TYPE_DTYPE] = MOTH_KIND_DTYPE,         [TYPE_DEVICE] = MOTH_KIND_DEVICE,
        [TYPE_GENERATOR] = MOTH_KIND_GENERATOR, [TYPE_OBJECT] = MOTH_KIND_OBJECT};
    return type->list ? parameter_list_kind(type) : kinds[type->type];
}

static bool is_number(moth_kind kind) {
    return kind >= MOTH_KIND_BOOL && kind <= MOTH_KIND_FLOAT;
}

/* Whether a C variable of this kind can hold every value of the type. Only a pointer can be none. */
static bool holds(moth_kind kind, const parameter *type) {
    return !kind ||
           (kind == kind_of(type) && !(type->optional && (is_number(kind) || kind == MOTH_KIND_DTYPE)));
}

static bool is_taken(moth_kind kind, const parameter *type) {
    if (type->type == TYPE_OPERAND || type->type == TYPE_SCALAR)
        return !kind || is_number(kind) || (kind == MOTH_KIND_TENSOR && type->type == TYPE_OPERAND);
    return !kind || kind == kind_of(type);
}

moth_status signature_check_kernel(moth_context *context, const signature *self, const moth_op *op,
                                   const char *source) {
    bool suits = self->count == op->schema->arg_count;
    for (int i = 0; suits && i < self->count; i++)
        suits = holds(self->args[i], &op->schema->args[i]);
    if (suits)
        return MOTH_OK;
    return context_fail(context, "%s: the signature %s of the kernel at %s does not suit the schema %s",
                        op->name, self->text, source, op->schema->text);
}

moth_status signature_check_call(moth_context *context, const signature *self, const moth_op *op) {
    const schema *wanted = op->schema;
    bool suits = self->count <= wanted->arg_count;
    for (int i = 0; suits && i < wanted->arg_count; i++)
        suits = i < self->count ? is_taken(self->args[i], &wanted->args[i]) : wanted->args[i].has_default;
    if (self->result)
        suits = suits && wanted->result_count == 1 && holds(self->result, wanted->results) &&
                (self->result == MOTH_KIND_TENSOR || is_number(self->result));
    if (suits)
        return MOTH_OK;
    return context_fail(context, "%s: the signature %s does not suit the schema %s", op->name, self->text,
                        wanted->text);
}

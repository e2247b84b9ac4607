#include "op.h"

#include "base/array.h"
#include "base/build.h"
#include "context.h"
#include "implementation.h"
#include "options.h"
#include "registry.h"

#include <stdio.h>

const char *const op_tag_names[TAG_COUNT] = {
    "pointwise",        "reduction",       "view",         "inplace",      "factory",       "random",
    "data_dependent",   "along_dim",       "discrete",     "side_effects", "uninitialized", "autocast_low",
    "autocast_float32", "autocast_widest", "deterministic"};

const moth_op *op_amax, *op_amin, *op_clone, *op_copy, *op_detach, *op_fill, *op_gather, *op_index,
    *op_nonzero, *op_ones;

/* The array of shared ops. An outgrown one is kept, as other threads may still be reading it. */
typedef struct shared_list {
    struct shared_list *smaller;
    int capacity;
    _Atomic(moth_op *) items[];
} shared_list;

static shared_list none;
static _Atomic(shared_list *) shared = &none;
static int shared_count;
static unsigned generation;

moth_op *op_shared(int index) {
    shared_list *list = atomic_load_explicit(&shared, memory_order_acquire);
    if ((unsigned)index >= (unsigned)list->capacity)
        return NULL;
    return atomic_load_explicit(&list->items[index], memory_order_acquire);
}

static bool reserve_shared(void) {
    shared_list *old = shared;
    if (shared_count < old->capacity)
        return true;
    int capacity = 2 * shared_count + 256;
    shared_list *grown = moth_calloc(1, sizeof *grown + (size_t)capacity * sizeof *grown->items);
    if (!grown)
        return false;
    grown->smaller = old;
    grown->capacity = capacity;
    for (int i = 0; i < shared_count; i++)
        atomic_init(&grown->items[i], old->items[i]);
    shared = grown;
    return true;
}

const moth_op *op_of_symbol(const moth_context *context, const symbol *name) {
    const moth_op *op = name->op;
    for (int i = 0; !op && i < context->ops.count; i++) {
        if (context->ops.items[i]->symbol == name && !context->ops.items[i]->removed)
            op = context->ops.items[i];
    }
    return op;
}

moth_status moth_op_find(moth_context *context, const char *name, const moth_op **op) {
    const symbol *found = symbol_find(name);
    if ((*op = found ? op_of_symbol(context, found) : NULL))
        return MOTH_OK;
    return context_fail(context, "%s: there is no such %s", name,
                        context->host ? "op" : "native op; the ops that are written in Lua need a Lua state");
}

unsigned moth_op_tags(const moth_op *op) {
    return op->tags & ALL_TAGS;
}

int moth_op_result_count(const moth_op *op) {
    return op->schema->result_count;
}

const char *moth_op_name(const moth_op *op) {
    return op->name;
}

const char *moth_op_schema(const moth_op *op) {
    return op->schema->text;
}

moth_op *op_by_id(const moth_context *context, int id) {
    if (!(id & 1))
        return op_shared(id >> 1);
    return id >= 0 && id >> 1 < context->ops.count ? context->ops.items[id >> 1] : NULL;
}

static void discard(moth_op *op) {
    moth_free(op->schema);
    moth_free(op);
}

/* Makes an op, without publishing it. */
static moth_status make(moth_context *context, const op_row *row, moth_op **made) {
    schema *parsed;
    MOTH_TRY(schema_parse(context, row->schema, &parsed));
    symbol *name = symbol_intern(parsed->name, parsed->overload);
    moth_op *op = name ? moth_malloc(sizeof *op) : NULL;
    if (!op) {
        moth_free(parsed);
        return context_no_memory(context);
    }
    *op =
        (moth_op){.name = parsed->name,
                  .schema = parsed,
                  .tags = row->tags & ~(unsigned)TAG_INPLACE,
                  .rule = row->rule,
                  .portable = row->portable,
                  .source = row->source,
                  .device_arg = -1,
                  .in_place = parsed->result_count == 1 && schema_returned_argument(parsed, 0) == 0 &&
                              !parsed->results[0].list && !parsed->args[0].list && !parsed->args[0].optional,
                  .symbol = name};
    for (int i = parsed->arg_count - 1; i >= 0; i--) {
        if (parsed->args[i].written)
            op->tags |= TAG_INPLACE;
        if (parsed->args[i].type == TYPE_DEVICE)
            op->device_arg = i;
    }
    while (op->operand_count < parsed->arg_count && parsed->args[op->operand_count].type <= TYPE_OPERAND)
        op->operand_count++;
    moth_status status = implementations_check(context, op);
    if (status == MOTH_OK)
        *made = op;
    else
        discard(op);
    return status;
}

moth_status op_define(moth_context *context, const char *text, unsigned tags, moth_op **defined) {
    op_list *list = &context->ops;
    if (!ARRAY_RESERVE(list->items, list->capacity, list->count + 1))
        return context_no_memory(context);
    MOTH_TRY(make(context, &(op_row){.schema = text, .tags = tags}, defined));
    (*defined)->id = 2 * list->count + 1;
    list->items[list->count++] = *defined;
    return MOTH_OK;
}

/* Publishes an op. reserve_shared must have succeeded. */
static void share(moth_op *op) {
    op->id = 2 * shared_count;
    atomic_store_explicit(&shared->items[shared_count++], op, memory_order_release);
    atomic_store_explicit(&op->symbol->op, op, memory_order_release);
}

static void remove_op(void *subject) {
    moth_op *op = subject;
    op->removed = true;
    op->symbol->op = NULL;
}

static moth_status add_native(moth_context *context, const moth_op_options *options, moth_op *op) {
    MOTH_TRY(registry_check_name(context, op->name));
    const moth_op *other = op_of_symbol(context, op->symbol);
    if (other)
        return context_fail(
            context, "%s, at %s, is defined already, at %s, as %s", op->symbol->name, source_text(op->source),
            other->id & 1 ? "a script's line" : source_text(other->source), other->schema->text);
    if (!reserve_shared())
        return context_no_memory(context);
    MOTH_TRY(registry_record(context, remove_op, op, options->registration));
    share(op);
    return MOTH_OK;
}

moth_status moth_op_add_sized(moth_context *context, const moth_op_options *given, size_t size) {
    READ_OPTIONS(context, moth_op_options, options, given, size);
    if (!options.schema || options.tags & ~(unsigned)ALL_TAGS)
        return context_fail(context, "an op needs a schema, and tags that are a sum of moth_tag");
    op_row row = {options.schema, options.tags, options.shape_rule, .source = options.source};
    moth_op *op = NULL;
    registry_lock();
    moth_status status = make(context, &row, &op);
    if (status == MOTH_OK && (status = add_native(context, &options, op)) != MOTH_OK)
        discard(op);
    registry_unlock();
    return status;
}

static moth_status left_out(moth_call *call) {
    return moth_fail(call, "this op " LEFT_OUT "; add it to OPS");
}

static moth_status add_builtin(moth_context *context, const op_row *row, moth_op **op) {
    if (!reserve_shared())
        return context_no_memory(context);
    MOTH_TRY(make(context, row, op));
    (*op)->builtin = true;
    if (!row->rule)
        (*op)->rule = (*op)->portable = left_out;
    share(*op);
    return MOTH_OK;
}

/* From "add(Tensor|Scalar a, ...) -> Tensor" makes "add_(Tensor(a!) a, ...) -> Tensor(a!)". */
static moth_status derive_inplace(moth_context *context, const moth_op *functional, op_row row) {
    const char *rest = strchr(row.schema, ' '), *end = strstr(row.schema, " -> ");
    char text[512];
    snprintf(text, sizeof text, "%s_(Tensor(a!)%.*s -> Tensor(a!)", functional->name, (int)(end - rest),
             rest);
    row.schema = text;
    moth_op *op;
    MOTH_TRY(add_builtin(context, &row, &op));
    op->functional = functional;
    return MOTH_OK;
}

moth_status op_table_load(moth_context *context) {
    static const op_row *const families[] = {
        make_ops,  pointwise_ops, reduce_ops, view_ops,   copy_ops,      index_ops,      linalg_ops,
        order_ops, normalize_ops, loss_ops,   window_ops, attention_ops, recurrence_ops, sparse_ops};
    for (size_t i = 0; i < sizeof families / sizeof(const op_row *); i++) {
        for (const op_row *row = families[i]; row->schema; row++) {
            moth_op *op;
            MOTH_TRY(add_builtin(context, row, &op));
            if (op->tags & (TAG_POINTWISE | WITH_INPLACE) && !(op->tags & (TAG_INPLACE | WITHOUT_INPLACE)))
                MOTH_TRY(derive_inplace(context, op, *row));
        }
    }
    MOTH_TRY(moth_op_find(context, "clone", &op_clone));
    MOTH_TRY(moth_op_find(context, "copy_", &op_copy));
    MOTH_TRY(moth_op_find(context, "fill_", &op_fill));
    MOTH_TRY(moth_op_find(context, "amax", &op_amax));
    MOTH_TRY(moth_op_find(context, "amin", &op_amin));
    MOTH_TRY(moth_op_find(context, "detach", &op_detach));
    MOTH_TRY(moth_op_find(context, "gather", &op_gather));
    MOTH_TRY(moth_op_find(context, "index", &op_index));
    if (HAS_GRAPHS)
        MOTH_TRY(moth_op_find(context, "ones", &op_ones));
    return moth_op_find(context, "nonzero", &op_nonzero);
}

void op_list_free(op_list *list) {
    for (int i = 0; i < list->count; i++)
        discard(list->items[i]);
    moth_free(list->items);
}

void ops_clear(void) {
    while (shared_count > 0)
        discard(op_shared(--shared_count));
    for (shared_list *each; (each = shared) != &none; moth_free(each))
        shared = each->smaller;
    generation++;
}

unsigned ops_generation(void) {
    return generation;
}

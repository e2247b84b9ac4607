/* Ops: a schema, tags and a shape rule. The built-in ones are rows of the op table in src/ops. Those and
 * native libraries' ops are shared by all contexts; an op that a script defines belongs to its context. */
#ifndef MOTH_OP_H
#define MOTH_OP_H

#include "schema.h"
#include "symbol.h"

typedef enum op_tag {
    TAG_POINTWISE = MOTH_TAG_POINTWISE,
    TAG_REDUCTION = MOTH_TAG_REDUCTION,
    TAG_VIEW = MOTH_TAG_VIEW,
    TAG_INPLACE = MOTH_TAG_INPLACE,
    TAG_FACTORY = MOTH_TAG_FACTORY,
    TAG_RANDOM = MOTH_TAG_RANDOM,
    TAG_DATA_DEPENDENT = MOTH_TAG_DATA_DEPENDENT,
    TAG_ALONG_DIM = MOTH_TAG_ALONG_DIM,
    TAG_DISCRETE = MOTH_TAG_DISCRETE,
    TAG_SIDE_EFFECTS = MOTH_TAG_SIDE_EFFECTS,
    TAG_UNINITIALIZED = MOTH_TAG_UNINITIALIZED,
    CAST_LOW = MOTH_TAG_AUTOCAST_LOW,
    CAST_FLOAT32 = MOTH_TAG_AUTOCAST_FLOAT32,
    CAST_WIDEST = MOTH_TAG_AUTOCAST_WIDEST,
    SAME_BITS = MOTH_TAG_DETERMINISTIC,
    TAG_COUNT = 15,
    ALL_TAGS = (1 << TAG_COUNT) - 1,
    /* In a row only: derive the op's in-place form, as for every row that is tagged pointwise. */
    WITH_INPLACE = 1 << 16,
    /* In a row only: a pointwise op without an in-place form, as its result is unlike its first argument. */
    WITHOUT_INPLACE = 1 << 17,
    /* In a row only: the op copies between devices. */
    CROSS_DEVICE = 1 << 18,
    /* In a row only: the op changes the shape of its first argument. */
    RESIZES = 1 << 19,
    /* In a row only: the op writes its arguments only if its `bool training` is true. */
    WRITES_IF_TRAINING = 1 << 20,
    /* In a row only: each element of the result is one of a source, or a number, converted. */
    COPIES = 1 << 21,
    /* In a row only: the kernel fails on some elements, such as an index out of range. */
    CHECKS_ELEMENTS = 1 << 22,
    /* In a row only: a loop nest can do it, as a reduction, as a pad, cat or stack, or as index_select. */
    FOLDS = 1 << 23,
    JOINS = 1 << 24,
    GATHERS = 1 << 25
} op_tag;

extern const char *const op_tag_names[TAG_COUNT];

/* A shape rule checks a call's arguments and makes its results, once for all backends. */
typedef moth_status (*shape_rule)(moth_call *call);

/* A row of the op table. */
typedef struct op_row {
    const char *schema;
    unsigned tags;
    shape_rule rule;
    moth_kernel portable; /* for backends without a kernel of their own; it runs other native ops */
    const char *source;
} op_row;

struct moth_op {
    const char *name;
    schema *schema;
    int id; /* even for the shared ops and odd for a context's, so that both stay dense */
    unsigned tags;
    shape_rule rule;
    moth_kernel portable;
    const char *source;
    const moth_op *functional; /* of a derived in-place form: the op that it comes from */
    int operand_count;         /* how many of the first arguments can each be one tensor */
    int device_arg;            /* the argument that chooses the backend, or -1 */
    bool in_place; /* its one result is its first argument; others that it writes are not returned */
    bool builtin;
    atomic_bool removed;
    symbol *symbol;
};

typedef struct op_list {
    moth_op **items;
    int count, capacity;
} op_list;

/* The op table, by family. Each ends with an empty row. */
extern const op_row make_ops[], pointwise_ops[], reduce_ops[], view_ops[], copy_ops[], index_ops[],
    linalg_ops[], order_ops[], normalize_ops[], loss_ops[], window_ops[], attention_ops[], recurrence_ops[],
    sparse_ops[];

/* The ops that shape rules and portable kernels call. */
extern const moth_op *op_amax, *op_amin, *op_clone, *op_copy, *op_detach, *op_fill, *op_gather, *op_index,
    *op_nonzero, *op_ones;

moth_status op_table_load(moth_context *context);

/* At shutdown, frees the shared ops. */
void ops_clear(void);
/* How many times ops_clear has run. */
unsigned ops_generation(void);

/* The shared ops, removed ones too, in the order of their definition. NULL after the last. */
moth_op *op_shared(int index);

/* Defines an op of the context, which scripts implement. */
moth_status op_define(moth_context *context, const char *text, unsigned tags, moth_op **defined);

/* The op of this name that the context sees, or NULL. */
const moth_op *op_of_symbol(const moth_context *context, const symbol *name);

/* NULL if no op has this id. */
moth_op *op_by_id(const moth_context *context, int id);

void op_list_free(op_list *list);

#endif

/* From a chain to instructions. See fuse.h. */
#include "common/chain_ops.h"
#include "common/dims.h"
#include "cpu/convert.h"
#include "fuse.h"

typedef struct translator {
    const chain_node *nodes;
    fused *made;
    short uses[CHAIN_NODES];                 /* by other nodes, and by a target */
    short held[CHAIN_NODES];                 /* the register with an op's result, exactly, in some dtype */
    short as[CHAIN_NODES][MOTH_FLOAT64 + 1]; /* those with a node's elements in each dtype, or -1 */
} translator;

/* As a single op does: an operand may be wider than the dtype that it promotes to. */
static moth_dtype loop_dtype(const chain_node *nodes, const chain_node *node) {
    moth_dtype dtype = computing_dtype(node->promoted);
    for (int i = 0; dtype == MOTH_INT32 && i < scalar_functions[node->function].operands; i++) {
        const chain_node *arg = &nodes[node->args[i]];
        if (arg->leaf.kind == MOTH_KIND_INT ? arg->leaf.integer != (int32_t)arg->leaf.integer
                                            : arg->dtype == MOTH_INT64)
            dtype = MOTH_INT64;
    }
    return dtype;
}

bool fuse_accept(chain *self, chain_node *node) {
    if (!chain_lower(self, node))
        return false;
    if (node->function == CHAIN_CONVERT)
        return true;
    const typed_loops *typed = loops->of[loop_dtype(self->nodes, node)];
    return KEEPS_DTYPE(node->promoted) && typed && typed->pointwise[node->function];
}

/* ---- Instructions ---- */

static short emit(translator *self, action what, moth_dtype dtype) {
    self->made->instructions[self->made->count] = (instruction){what, dtype, .source = -1, .home = -1};
    return (short)self->made->count++;
}

static short convert(translator *self, short from, moth_dtype dtype) {
    if (self->made->instructions[from].dtype == dtype)
        return from;
    short made = emit(self, FUSE_CONVERT, dtype);
    self->made->instructions[made].count = 1;
    self->made->instructions[made].in[0] = from;
    return made;
}

static short register_of(translator *self, int node, moth_dtype dtype) {
    short *known = &self->as[node][dtype];
    if (*known < 0 && self->nodes[node].op) {
        *known = convert(self, self->held[node], dtype);
    } else if (*known < 0) {
        *known = emit(self, FUSE_LOAD, dtype);
        self->made->instructions[*known].source = (short)node;
    }
    return *known;
}

static void set_parameter(instruction *of, int index, const chain_node *number) {
    convert_one((char *)&of->parameters + (ptrdiff_t)index * moth_dtype_size(of->dtype), of->dtype,
                &number->leaf.integer, number_dtype(&number->leaf));
}

/* The node, if it is an op that is computed in this dtype and not rounded since; or NULL. */
static const chain_node *maker_of(const translator *self, int node, moth_dtype dtype) {
    const chain_node *maker = &self->nodes[node];
    if (!maker->op || maker->function == CHAIN_CONVERT || loop_dtype(self->nodes, maker) != dtype)
        return NULL;
    return maker->dtype == dtype || scalar_functions[maker->function].is_test ? maker : NULL;
}

/* If an op is a product with a number, gives true, and the nodes of the other factor and of the number. */
static bool is_scaling(const translator *self, const chain_node *op, int *factor, int *number) {
    for (int i = 0; op && op->function == POINTWISE_mul && i < 2; i++) {
        if (chain_is_number(&self->nodes[op->args[i]])) {
            *factor = op->args[!i];
            *number = op->args[i];
            return true;
        }
    }
    return false;
}

/* The loop of add is a + alpha * b, which rounds as a product and then a sum do. So a + b * number is one. */
static void absorb_product(const translator *self, const chain_node *node, moth_dtype dtype, int *args) {
    if (chain_number(&self->nodes[args[2]]) != 1 ||
        is_scaling(self, maker_of(self, node->args[1], dtype), &args[1], &args[2]))
        return;
    if (node->function == POINTWISE_add &&
        is_scaling(self, maker_of(self, node->args[0], dtype), &args[1], &args[2]))
        args[0] = node->args[1];
}

static bool is_sum(const chain_node *op) {
    return op && (op->function == POINTWISE_add || op->function == POINTWISE_sub);
}

/* A sum also does its second term, if that is a sum that nothing else needs. */
static void absorb_sum(const translator *self, const chain_node *node, instruction *made, int *args) {
    const chain_node *inner = maker_of(self, args[1], made->dtype);
    if (!is_sum(inner) || self->uses[args[1]] > 1)
        return;
    int terms[CHAIN_ARGS];
    memcpy(terms, inner->args, sizeof terms);
    absorb_product(self, inner, made->dtype, terms);
    set_parameter(made, 1, &self->nodes[terms[2]]);
    args[1] = terms[0];
    args[2] = terms[1];
    made->count = 3;
    const chain_loops *own = BEST_LEVEL(chain_loops)->of[made->dtype];
    made->loop = own->sums[node->function == POINTWISE_sub][inner->function == POINTWISE_sub];
}

/* Whether the first choice of a `where` is the second one negated or scaled. If so, chooses the loop. */
static bool absorb_choice(const translator *self, const chain_node *node, int test, instruction *made) {
    const chain_loops *own = BEST_LEVEL(chain_loops)->of[made->dtype];
    const chain_node *choice = maker_of(self, node->args[1], made->dtype);
    int factor, number;
    if (!own->negated[test] || !choice)
        return false;
    if (choice->function == POINTWISE_neg && choice->args[0] == node->args[2]) {
        made->loop = own->negated[test];
        return true;
    }
    if (!is_scaling(self, choice, &factor, &number) || factor != node->args[2])
        return false;
    made->loop = own->scaled[test];
    set_parameter(made, 0, &self->nodes[number]);
    return true;
}

/* A `where` does the test that gives its condition. */
static void absorb_test(const translator *self, const chain_node *node, instruction *made, int *args) {
    const chain_node *test = maker_of(self, node->args[0], made->dtype);
    if (!test || !scalar_functions[test->function].is_test)
        return;
    int tested = test->args[0], bound = test->args[test->count - 1];
    if (chain_is_number(&self->nodes[bound]) && absorb_choice(self, node, test->function, made)) {
        set_parameter(made, 1, &self->nodes[bound]);
        args[0] = args[1] = tested;
    } else {
        memcpy(args, (int[]){tested, bound, args[1], args[2]}, CHAIN_ARGS * sizeof *args);
        made->loop = BEST_LEVEL(chain_loops)->of[made->dtype]->select[test->function];
        made->count = 4;
    }
}

static short apply(translator *self, const chain_node *node) {
    const scalar_function *function = &scalar_functions[node->function];
    moth_dtype dtype = loop_dtype(self->nodes, node);
    const chain_loops *own = BEST_LEVEL(chain_loops)->of[dtype];
    instruction made = {FUSE_APPLY, dtype, function->operands, .source = -1, .home = -1};
    int args[CHAIN_ARGS];
    memcpy(args, node->args, sizeof args);
    made.loop =
        own->map[node->function] ? own->map[node->function] : loops->of[dtype]->pointwise[node->function];
    if (is_sum(node))
        absorb_product(self, node, dtype, args);
    for (int i = function->operands; i < node->count; i++)
        set_parameter(&made, i - function->operands, &self->nodes[args[i]]);
    if (is_sum(node))
        absorb_sum(self, node, &made, args);
    if (node->function == POINTWISE_where)
        absorb_test(self, node, &made, args);
    for (int i = 0; i < 4; i++) {
        if (i < made.count)
            made.in[i] = register_of(self, args[i], dtype);
        else
            made.in[i] = made.in[0];
    }
    short result = emit(self, FUSE_APPLY, dtype);
    self->made->instructions[result] = made;
    if (function->is_test)
        return result;
    return convert(self, result, node->dtype);
}

/* ---- Registers ---- */

/* Drops what no store needs, and finds where each register is last used. */
static void find_uses(fused *self) {
    for (int i = 0; i < self->store_count; i++) {
        self->instructions[self->stores[i].from].last_use = (short)self->count;
        self->instructions[self->stores[i].from].is_stored = true;
    }
    for (int i = self->count - 1; i >= 0; i--) {
        instruction *each = &self->instructions[i];
        if (each->last_use == 0)
            each->action = FUSE_NONE;
        for (int k = 0; each->action && k < each->count; k++) {
            instruction *read = &self->instructions[each->in[k]];
            if (read->last_use == 0)
                read->last_use = (short)i;
        }
    }
}

/* A result is computed in its target, unless what that holds is still needed. A register that is loaded may
 * be the memory itself, and only a loop can write where it reads. */
static void find_home(fused *self, const store *where) {
    instruction *result = &self->instructions[where->from];
    const strided *target = &self->streams[where->stream];
    for (int i = 0; i < self->count; i++) {
        const instruction *each = &self->instructions[i];
        if (each->action == FUSE_LOAD && self->streams[each->source].data == target->data &&
            each->last_use + (result->action != FUSE_APPLY) > where->from)
            return;
    }
    if (result->home < 0 && result->dtype == target->dtype)
        result->home = where->stream;
}

/* A buffer is given again only after the instruction that last reads it. */
static void give_buffers(fused *self) {
    short busy_until[MAX_REGISTERS] = {-1};
    for (int i = 0; i < self->count; i++) {
        instruction *each = &self->instructions[i];
        if (each->action == FUSE_NONE)
            continue;
        int free = 0; /* what repeats needs a buffer that nothing else has had */
        while (free < self->buffer_count && busy_until[free] >= (each->repeats ? 0 : i))
            free++;
        self->buffer_count += free == self->buffer_count;
        busy_until[free] = each->last_use;
        if (each->repeats)
            busy_until[free] = MAX_REGISTERS;
        each->buffer = (short)free;
        each->size = (short)moth_dtype_size(each->dtype);
        if (each->size > self->element_bytes)
            self->element_bytes = each->size;
    }
}

/* ---- Blocks ---- */

/* The least multiple of `unit` that is one of `size` too, or 0 if that would be over `most`. */
static int64_t common_multiple(int64_t unit, int64_t size, int64_t most) {
    for (int64_t multiple = unit; size > 0 && size <= most && multiple <= most; multiple += unit) {
        if (multiple % size == 0)
            return multiple;
    }
    return 0;
}

/* A block is whole vectors, and if there is room, whole rows and whole periods of what is broadcast. */
static void choose_block(fused *self, int64_t columns) {
    enum { FEW_REGISTERS = 24 };
    int live = 0;
    for (int i = 0; i < self->count; i++)
        live += self->instructions[i].action != FUSE_NONE;
    int64_t most = FUSE_ROOM / (int64_t)sizeof(double) / (live > FEW_REGISTERS ? live : FEW_REGISTERS);
    int64_t unit = common_multiple(LANES, columns, most);
    unit = unit ? unit : LANES;
    for (int i = 0; i < self->count; i++) {
        instruction *each = &self->instructions[i];
        int64_t period = each->action == FUSE_LOAD ? strided_period(&self->streams[each->source]) : 0;
        int64_t wider = common_multiple(unit, period, most);
        each->repeats = wider && each->home < 0;
        unit = wider ? wider : unit;
    }
    give_buffers(self);
    self->block = smaller(FUSE_ROOM / self->element_bytes / self->buffer_count, BLOCK) / unit * unit;
}

void fuse_translate(const chain *source, const moth_tensor *model, fused *made) {
    translator self = {source->nodes, made};
    int order[MOTH_MAX_DIMS];
    memory_order(model, order);
    memset(self.as, -1, (size_t)source->count * sizeof *self.as);
    made->count = made->store_count = 0;
    made->element_bytes = made->buffer_count = 1;
    for (int i = 0; i < source->count; i++) {
        self.uses[i] = (short)(source->nodes[i].target != NULL);
        for (int k = 0; k < source->nodes[i].count; k++)
            self.uses[source->nodes[i].args[k]]++;
    }
    for (int i = 0; i < source->count; i++) {
        const chain_node *node = &source->nodes[i];
        const moth_value *memory =
            node->op ? &(moth_value){MOTH_KIND_TENSOR, .tensor = node->target} : &node->leaf;
        if (node->target || node->leaf.kind == MOTH_KIND_TENSOR || chain_is_number(node))
            made->streams[i] = strided_broadcast(memory, model->ndim, model->shape, order);
        if (node->op && node->function == CHAIN_CONVERT)
            self.held[i] = register_of(&self, node->args[0], node->dtype);
        else if (node->op)
            self.held[i] = apply(&self, node);
        if (node->target)
            made->stores[made->store_count++] = (store){self.held[i], (short)i};
    }
    find_uses(made);
    for (int i = 0; i < made->store_count; i++)
        find_home(made, &made->stores[i]);
    choose_block(made, model->shape[order[model->ndim - 1]]);
}

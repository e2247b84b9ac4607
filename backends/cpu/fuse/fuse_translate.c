/* From a chain to instructions. See fuse.h. */
#include "common/chain_ops.h"
#include "cpu/convert.h"
#include "fuse.h"

/* Where a node's elements are. */
typedef struct whereabouts {
    short uses;                 /* by other nodes, and by a target */
    short held;                 /* the register with an op's result, exactly, in some dtype */
    short as[MOTH_FLOAT64 + 1]; /* those with its elements in each dtype, or -1 */
} whereabouts;

typedef struct translator {
    chain_node *nodes;
    fused *made;
    whereabouts *of;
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

static bool has_loop(moth_dtype dtype, int function) {
    return loops->of[dtype] && loops->of[dtype]->pointwise[function];
}

bool fuse_accept(chain *self, chain_node *node) {
    if (!chain_lower(self, node))
        return false;
    if (node->function == CHAIN_CONVERT)
        return true;
    moth_dtype dtype = computing_dtype(node->promoted);
    for (int i = 0; dtype == MOTH_INT32 && i < node->count; i++) /* see loop_dtype */
        self->nodes[node->args[i]].is_fixed = true;
    return KEEPS_DTYPE(node->promoted) && has_loop(dtype, node->function) &&
           (dtype != MOTH_INT32 || has_loop(MOTH_INT64, node->function));
}

/* ---- Instructions ---- */

static instruction blank(action what, moth_dtype dtype) {
    return (instruction){what, dtype, .source = -1, .home = -1, .parameter_nodes = {-1, -1, -1}};
}

static short emit(translator *self, action what, moth_dtype dtype) {
    self->made->instructions[self->made->count] = blank(what, dtype);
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
    short *known = &self->of[node].as[dtype];
    if (*known < 0 && self->nodes[node].op) {
        *known = convert(self, self->of[node].held, dtype);
    } else if (*known < 0) {
        *known = emit(self, FUSE_LOAD, dtype);
        self->made->instructions[*known].source = (short)node;
    }
    return *known;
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
    chain_node *alpha = &self->nodes[args[2]];
    if (chain_number(alpha) != 1)
        return;
    alpha->is_fixed = true;
    if (is_scaling(self, maker_of(self, node->args[1], dtype), &args[1], &args[2]))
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
    if (!is_sum(inner) || self->of[args[1]].uses > 1)
        return;
    int terms[CHAIN_ARGS];
    memcpy(terms, inner->args, sizeof terms);
    absorb_product(self, inner, made->dtype, terms);
    made->parameter_nodes[1] = (short)terms[2];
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
    made->parameter_nodes[0] = (short)number;
    return true;
}

/* A `where` does the test that gives its condition. */
static void absorb_test(const translator *self, const chain_node *node, instruction *made, int *args) {
    const chain_node *test = maker_of(self, node->args[0], made->dtype);
    if (!test || !scalar_functions[test->function].is_test)
        return;
    int tested = test->args[0], bound = test->args[test->count - 1];
    if (chain_is_number(&self->nodes[bound]) && absorb_choice(self, node, test->function, made)) {
        made->parameter_nodes[1] = (short)bound;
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
    instruction made = blank(FUSE_APPLY, dtype);
    made.count = function->operands;
    int args[CHAIN_ARGS];
    memcpy(args, node->args, sizeof args);
    made.loop =
        own->map[node->function] ? own->map[node->function] : loops->of[dtype]->pointwise[node->function];
    if (is_sum(node))
        absorb_product(self, node, dtype, args);
    for (int i = function->operands; i < node->count; i++)
        made.parameter_nodes[i - function->operands] = (short)args[i];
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
static void find_home(fused *self, const store *where, const chain_node *target) {
    instruction *result = &self->instructions[where->from];
    for (int i = 0; i < self->count; i++) {
        const instruction *each = &self->instructions[i];
        if (each->action == FUSE_LOAD && each->source == target->overwrites &&
            each->last_use + (result->action != FUSE_APPLY) > where->from)
            return;
    }
    if (result->home < 0 && result->dtype == target->dtype)
        result->home = where->stream;
}

/* The most instructions that a chain needs: for each op, one for each operand, one for its result, and one
 * for that in its own dtype. */
static int most_instructions(const chain *source) {
    int most = 0;
    for (int i = 0; i < source->count; i++)
        most += source->nodes[i].op ? source->nodes[i].count + 3 : 0;
    return most;
}

fused *fuse_translate(chain *source) {
    size_t nodes = (size_t)source->count, most = (size_t)most_instructions(source);
    fused *made = moth_malloc(sizeof *made + most * sizeof(instruction) +
                              nodes * (sizeof(strided) + sizeof(store) + sizeof(whereabouts)));
    if (!made)
        return NULL;
    *made = (fused){.streams = (strided *)(made->instructions + most)};
    made->stores = (store *)(made->streams + nodes);
    translator self = {source->nodes, made, (whereabouts *)(made->stores + nodes)};
    memset(self.of, -1, nodes * sizeof *self.of);
    for (int i = 0; i < source->count; i++) {
        self.of[i].uses = (short)(source->nodes[i].target != NULL);
        for (int k = 0; k < source->nodes[i].count; k++)
            self.of[source->nodes[i].args[k]].uses++;
    }
    for (int i = 0; i < source->count; i++) {
        const chain_node *node = &source->nodes[i];
        if (node->op && node->function == CHAIN_CONVERT)
            self.of[i].held = register_of(&self, node->args[0], node->dtype);
        else if (node->op)
            self.of[i].held = apply(&self, node);
        if (node->target)
            made->stores[made->store_count++] = (store){self.of[i].held, (short)i};
    }
    find_uses(made);
    for (const store *each = made->stores; each < made->stores + made->store_count; each++)
        find_home(made, each, &source->nodes[each->stream]);
    return made;
}

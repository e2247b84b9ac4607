/* From a nest to instructions. See fuse.h. */
#include "common/nest_ops.h"
#include "cpu/convert.h"
#include "cpu/lockstep/lockstep.h"
#include "fuse.h"

/* Where a node's elements are. */
typedef struct whereabouts {
    short uses;                 /* by other nodes, and by stores */
    short held;                 /* the register with an op's result, exactly, in some dtype */
    short as[MOTH_FLOAT64 + 1]; /* those with its elements in each dtype, or -1 */
} whereabouts;

typedef struct translator {
    nest_node *nodes;
    fused *made;
    whereabouts *of;
} translator;

static bool has_loop(moth_dtype dtype, int function) {
    return loops->of[dtype] && loops->of[dtype]->pointwise[function];
}

/* As a single op does: an operand may be wider than the dtype that it promotes to. Logic is done in float32,
 * which is how most tests leave their results. */
static moth_dtype loop_dtype(const nest_node *nodes, const nest_node *node) {
    if (node->promoted == MOTH_BOOL && scalar_functions[node->function].is_test &&
        has_loop(MOTH_FLOAT32, node->function))
        return MOTH_FLOAT32;
    moth_dtype dtype = computing_dtype(node->promoted);
    for (int i = 0; dtype == MOTH_INT32 && i < scalar_functions[node->function].operands; i++) {
        const nest_node *arg = &nodes[node->args[i]];
        if (arg->leaf.kind == MOTH_KIND_INT ? arg->leaf.integer != (int32_t)arg->leaf.integer
                                            : arg->dtype == MOTH_INT64)
            dtype = MOTH_INT64;
    }
    return dtype;
}

static bool accept_op(nest *self, nest_node *node) {
    if (!nest_lower(self, node))
        return false;
    if (node->function == NEST_CONVERT)
        return true;
    moth_dtype dtype = computing_dtype(node->promoted);
    for (int i = 0; dtype == MOTH_INT32 && i < node->count; i++) /* see loop_dtype */
        self->nodes[node->args[i]].is_fixed = true;
    return KEEPS_DTYPE(node->promoted) && has_loop(dtype, node->function) &&
           (dtype != MOTH_INT32 || has_loop(MOTH_INT64, node->function));
}

bool fuse_accept(nest *self) {
    bool accepts = true;
    for (nest_node *each = self->nodes; accepts && each < self->nodes + self->node_count; each++)
        accepts = !each->name || accept_op(self, each);
    return accepts;
}

/* ---- Instructions ---- */

static instruction blank(action what, moth_dtype dtype) {
    return (instruction){what,
                         .dtype = dtype,
                         .segment = -1,
                         .size = (short)moth_dtype_size(dtype),
                         .source = -1,
                         .home = -1,
                         .parameter_nodes = {-1, -1, -1}};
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
    if (*known < 0 && self->nodes[node].name) {
        *known = convert(self, self->of[node].held, dtype);
    } else if (*known < 0) {
        *known = emit(self, FUSE_LOAD, dtype);
        self->made->instructions[*known].leaf = (short)node;
        self->made->instructions[*known].source = (short)self->nodes[node].stream;
    }
    return *known;
}

/* The node, if it is an op that is computed in this dtype and not rounded since; or NULL. */
static const nest_node *maker_of(const translator *self, int node, moth_dtype dtype) {
    const nest_node *maker = &self->nodes[node];
    if (!maker->name || maker->function == NEST_CONVERT || loop_dtype(self->nodes, maker) != dtype)
        return NULL;
    return maker->dtype == dtype || scalar_functions[maker->function].is_test ? maker : NULL;
}

/* If an op is a product with a number, gives true, and the nodes of the other factor and of the number. */
static bool is_scaling(const translator *self, const nest_node *op, int *factor, int *number) {
    for (int i = 0; op && op->function == POINTWISE_mul && i < 2; i++) {
        if (nest_is_number(&self->nodes[op->args[i]])) {
            *factor = op->args[!i];
            *number = op->args[i];
            return true;
        }
    }
    return false;
}

static bool has_unit_alpha(const translator *self, const nest_node *sum) {
    nest_node *alpha = &self->nodes[sum->args[2]];
    alpha->is_fixed |= nest_number(alpha) == 1;
    return nest_number(alpha) == 1;
}

/* The loop of add is a + alpha * b, which rounds as a product and then a sum do. So a + b * number is one. */
static void absorb_product(const translator *self, const nest_node *node, moth_dtype dtype, int *args) {
    if (!has_unit_alpha(self, node))
        return;
    if (is_scaling(self, maker_of(self, node->args[1], dtype), &args[1], &args[2]))
        return;
    if (node->function == POINTWISE_add &&
        is_scaling(self, maker_of(self, node->args[0], dtype), &args[1], &args[2]))
        args[0] = node->args[1];
}

static bool is_sum(const nest_node *op) {
    return op && (op->function == POINTWISE_add || op->function == POINTWISE_sub);
}

/* A sum also does its second term, if that is a sum that nothing else needs. */
static void absorb_sum(const translator *self, const nest_node *node, instruction *made, int *args) {
    const nest_node *inner = maker_of(self, args[1], made->dtype);
    if (!is_sum(inner) || self->of[args[1]].uses > 1)
        return;
    int terms[NEST_ARGS];
    memcpy(terms, inner->args, sizeof terms);
    absorb_product(self, inner, made->dtype, terms);
    made->parameter_nodes[1] = (short)terms[2];
    args[1] = terms[0];
    args[2] = terms[1];
    made->count = 3;
    const typed_fuse_loops *own = BEST_LEVEL(fuse_loops)->of[made->dtype];
    made->loop = own->sums[node->function == POINTWISE_sub][inner->function == POINTWISE_sub];
}

/* Whether the first choice of a `where` is the second one negated or scaled. If so, chooses the loop. */
static bool absorb_choice(const translator *self, const nest_node *node, int test, instruction *made) {
    const typed_fuse_loops *own = BEST_LEVEL(fuse_loops)->of[made->dtype];
    const nest_node *choice = maker_of(self, node->args[1], made->dtype);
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
static void absorb_test(const translator *self, const nest_node *node, instruction *made, int *args) {
    const nest_node *test = maker_of(self, node->args[0], made->dtype);
    if (!test || !scalar_functions[test->function].is_test)
        return;
    int tested = test->args[0], bound = test->args[test->count - 1];
    if (nest_is_number(&self->nodes[bound]) && absorb_choice(self, node, test->function, made)) {
        made->parameter_nodes[1] = (short)bound;
        args[0] = args[1] = tested;
    } else {
        memcpy(args, (int[]){tested, bound, args[1], args[2]}, NEST_ARGS * sizeof *args);
        made->loop = BEST_LEVEL(fuse_loops)->of[made->dtype]->select[test->function];
        made->count = 4;
    }
}

static pointwise_loop loop_of(const translator *self, moth_dtype dtype, int function) {
    pointwise_loop own = BEST_LEVEL(fuse_loops)->of[dtype]->map[function];
    return own ? own : pointwise_loop_for(self->made->in_lockstep, dtype, function);
}

/* A segment has its ops one by one, and the compiler joins them. */
static short apply(translator *self, const nest_node *node) {
    const scalar_function *function = &scalar_functions[node->function];
    moth_dtype dtype = loop_dtype(self->nodes, node);
    bool absorbs = !self->made->has_segments || !moth_dtype_is_float(dtype);
    instruction made = blank(FUSE_APPLY, dtype);
    made.function = node->function;
    made.count = function->operands;
    made.loop = loop_of(self, dtype, node->function);
    made.has_unit_alpha = is_sum(node) && has_unit_alpha(self, node);
    int args[NEST_ARGS];
    memcpy(args, node->args, sizeof args);
    if (absorbs && is_sum(node))
        absorb_product(self, node, dtype, args);
    for (int i = function->operands; i < node->count; i++)
        made.parameter_nodes[i - function->operands] = (short)args[i];
    if (absorbs && is_sum(node))
        absorb_sum(self, node, &made, args);
    if (absorbs && node->function == POINTWISE_where)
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

/* The register that a store takes. Where blocks are folded over rows, that is their running sum. */
static short register_for(translator *self, const nest_store *store) {
    static const int functions[] = {
        [NEST_SUM] = POINTWISE_add, [NEST_MAX] = POINTWISE_maximum, [NEST_MIN] = POINTWISE_minimum};
    if (store->fold == NEST_EACH)
        return self->of[store->node].held;
    moth_dtype dtype = self->nodes[store->node].dtype;
    short term = register_of(self, store->node, dtype);
    if (!self->made->folds_rows)
        return term;
    short at = emit(self, FUSE_APPLY, dtype);
    instruction *sum = &self->made->instructions[at];
    sum->function = functions[store->fold];
    sum->loop = loop_of(self, dtype, sum->function);
    sum->count = 2;
    sum->in[0] = sum->in[2] = sum->in[3] = at;
    sum->in[1] = term;
    sum->is_total = true;
    sum->has_unit_alpha = store->fold == NEST_SUM;
    return at;
}

/* ---- Registers ---- */

/* Drops what no store needs. */
static void drop_unused(fused *self) {
    for (int i = self->count - 1; i >= 0; i--) {
        instruction *each = &self->instructions[i];
        if (!each->is_stored && each->last_use == 0)
            each->action = FUSE_NONE;
        for (int k = 0; each->action && k < each->count; k++)
            self->instructions[each->in[k]].last_use = 1;
    }
}

/* A segment ends at an instruction that cannot be generated. The loads within it come before it runs. */
static void find_segments(fused *self) {
    int segments = 0, end = -1;
    self->is_exact = self->has_segments;
    for (int i = self->count - 1; i >= 0; i--) {
        instruction *each = &self->instructions[i];
        each->runs_at = (short)i;
        if (each->action == FUSE_NONE || each->action == FUSE_LOAD || !self->has_segments)
            continue;
        if (!fuse_can_generate(self, each)) {
            self->is_exact = false;
            end = -1;
            continue;
        }
        segments += end < 0;
        each->runs_at = (short)(end = end < 0 ? i : end);
        each->segment = (short)(segments - 1);
        each->is_inner = !each->is_stored;
    }
}

static void find_uses(fused *self) {
    for (int i = 0; i < self->count; i++) {
        instruction *each = &self->instructions[i];
        each->last_use = (short)(each->is_stored ? self->count : each->runs_at);
        each->needs_block = each->is_stored;
        for (int k = 0; each->action && k < each->count; k++) {
            instruction *read = &self->instructions[each->in[k]];
            read->last_use = (short)(read->last_use > each->runs_at ? read->last_use : each->runs_at);
            read->is_inner &= read->segment == each->segment;
            read->needs_block |= each->segment < 0;
        }
    }
}

/* A result is computed in its target, unless what that holds is still needed. A register that is loaded may
 * be the memory itself, and only a loop can write where it reads. */
static void find_home(fused *self, const nest *source, int store) {
    const nest_store *target = &source->stores[store];
    instruction *result = &self->instructions[self->stored[store]];
    for (const instruction *each = self->instructions; each < self->instructions + self->count; each++) {
        if (each->action == FUSE_LOAD && each->leaf == target->overwrites &&
            each->last_use + (result->action != FUSE_APPLY) > result->runs_at)
            return;
    }
    if (result->home < 0 && target->fold == NEST_EACH &&
        result->dtype == source->streams[target->stream].dtype)
        result->home = (short)target->stream;
}

/* The most instructions that a nest needs: for each op, one for each operand, one for its result, and one
 * for that in its own dtype; and two for each store. */
static int most_instructions(const nest *source) {
    int most = 2 * source->store_count;
    for (int i = 0; i < source->node_count; i++)
        most += source->nodes[i].name ? source->nodes[i].count + 3 : 0;
    return most;
}

static fused *fused_new(const nest *source, bool with_segments) {
    size_t most = (size_t)most_instructions(source), streams = (size_t)source->stream_count;
    fused *made =
        moth_malloc(sizeof *made + most * (sizeof(instruction) + sizeof(parameters) + sizeof(short)) +
                    streams * sizeof(stream) + (size_t)source->store_count * sizeof(short) +
                    (size_t)source->node_count * sizeof(whereabouts));
    if (!made)
        return NULL;
    *made = (fused){.folds_rows = layout_folds_rows(source),
                    .has_segments = with_segments,
                    .streams = (stream *)(made->instructions + most)};
    made->parameters = memset(made->streams + streams, 0, most * sizeof(parameters));
    made->active = (short *)(made->parameters + most);
    made->stored = made->active + most;
    return made;
}

fused *fuse_translate(nest *source, bool with_segments, bool is_lockstep) {
    fused *made = fused_new(source, with_segments);
    if (!made)
        return NULL;
    made->in_lockstep = is_lockstep;
    translator self = {source->nodes, made, (whereabouts *)(made->stored + source->store_count)};
    memset(self.of, -1, (size_t)source->node_count * sizeof *self.of);
    for (int i = 0; i < source->node_count; i++) {
        self.of[i].uses = 0;
        for (int k = 0; k < source->nodes[i].count; k++)
            self.of[source->nodes[i].args[k]].uses++;
    }
    for (int i = 0; i < source->store_count; i++)
        self.of[source->stores[i].node].uses++;
    for (int i = 0; i < source->node_count; i++) {
        const nest_node *node = &source->nodes[i];
        if (node->name && node->function == NEST_CONVERT)
            self.of[i].held = register_of(&self, node->args[0], node->dtype);
        else if (node->name)
            self.of[i].held = apply(&self, node);
    }
    for (int i = 0; i < source->store_count; i++)
        made->instructions[made->stored[i] = register_for(&self, &source->stores[i])].is_stored = true;
    drop_unused(made);
    find_segments(made);
    find_uses(made);
    for (int i = 0; i < source->store_count; i++)
        find_home(made, source, i);
    return made;
}

/* The CPU's kernel for loop nests, which chooses between the two executors. See fuse.h. */
#include "fuse.h"

#include "common/nest_ops.h"
#include "cpu/layer/layer.h"
#include "cpu/lockstep/lockstep.h"

/* Gives false if memory ran out, and then changes nothing. */
static bool translate(const moth_call *call, nest *source, bool with_segments) {
    fused *made = fuse_translate(source, with_segments, in_lockstep(call));
    const fused *old = source->program;
    if (!made)
        return false;
    made->generated = old ? old->generated : NULL;
    moth_free(source->program);
    source->program = made;
    fuse_bind(made, source);
    return true;
}

/* The generated source depends on the translation, and on which streams have one value along a block. */
static bool bind(const moth_call *call, nest *source) {
    fused *code = source->program;
    nest_round_numbers(source);
    if (code && code->folds_rows == layout_folds_rows(source) && code->in_lockstep == in_lockstep(call)) {
        uint64_t scalars = code->scalars;
        fuse_bind(code, source);
        if (code->scalars == scalars)
            return true;
    }
    moth_free(code);
    source->program = NULL;
    if (!translate(call, source, true))
        return false;
    code = source->program;
    code->generated = fuse_generate(code);
    return true;
}

static moth_status run_nest(moth_call *call) {
    enum { WORK_OF_A_CALL = 100 }; /* in elements, for each instruction */
    nest *source = (nest *)call->data;
    bool has_room = source->is_repeated || bind(call, source);
    fused *code = source->program;
    moth_loop function =
        has_room && code->generated
            ? native_loop_function(code->generated, code->count * (code->layout.numel + WORK_OF_A_CALL))
            : NULL;
    if (!has_room || (code->has_segments != (function != NULL) && !translate(call, source, function != NULL)))
        return moth_fail_memory(call, source->node_count * (int64_t)sizeof(instruction));
    code = source->program;
    code->function = function;
    return fuse_run(call, source);
}

/* Smaller tensors stay in the cache from one op to the next in any case. */
static const nest_backend backend = {.least_elements = 4096,
                                     .shortest_row = SHORTEST_ROW,
                                     .most_nodes = MOST_NODES,
                                     .accept = fuse_accept,
                                     .layers = HAS_LAYERS ? &cpu_layers : NULL};

const moth_kernel_options cpu_nest_kernel = {NEST_KERNEL, run_nest, &backend, MOTH_SOURCE};

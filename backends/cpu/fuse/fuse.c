/* Running the instructions of a chain. See fuse.h. */
#include "fuse.h"

#include "common/chain_ops.h"
#include "cpu/convert.h"
#include "cpu/dense.h"

#include <string.h>

/* ---- Between memory and registers ---- */

static inline void copy_rows_of(size_t bytes, char *to, int64_t to_step, const char *from, int64_t from_step,
                                int64_t rows) {
#pragma GCC unroll 4
    for (int64_t row = 0; row < rows; row++)
        memcpy(to + row * to_step, from + row * from_step, bytes);
}

/* Gives false unless the rows are of a size that one or two instructions move. */
static bool copy_rows(int64_t bytes, char *to, int64_t to_step, const char *from, int64_t from_step,
                      int64_t rows) {
    switch (bytes) {
#define COPY_ROWS(size)                                                                                      \
    case size:                                                                                               \
        copy_rows_of(size, to, to_step, from, from_step, rows);                                              \
        return true;
        COPY_ROWS(4)
        COPY_ROWS(8)
        COPY_ROWS(12)
        COPY_ROWS(16)
        COPY_ROWS(24)
#undef COPY_ROWS
    default:
        return false;
    }
}

/* The short way for a field of an array of structs. Gives false for any other stream. */
static bool move_field(const strided *stream, int64_t start, int64_t count, char *buffer, bool writing) {
    int64_t size = moth_dtype_size(stream->dtype), columns = stream->ndim == 2 ? stream->shape[1] : 1;
    if (stream->ndim > 2 || (stream->ndim == 2 && stream->steps[1] != size) || stream->dtype == MOTH_BOOL ||
        start % columns || count % columns)
        return false;
    char *first = stream->data + start / columns * stream->steps[0];
    int64_t bytes = columns * size, rows = count / columns;
    return writing ? copy_rows(bytes, first, stream->steps[0], buffer, bytes, rows)
                   : copy_rows(bytes, buffer, bytes, first, stream->steps[0], rows);
}

static inline void *find_direct(const strided *stream, int64_t start, int64_t count, const instruction *of) {
    if (stream->ndim > 1)
        return count <= stream->shape[stream->ndim - 1] ? strided_direct(stream, start, count, of->dtype)
                                                        : NULL;
    return stream->dtype == of->dtype && stream->steps[0] == of->size ? stream->data + start * of->size
                                                                      : NULL;
}

static void load(const strided *stream, int64_t start, int64_t count, const instruction *of, void *into) {
    const void *direct = of->dtype == MOTH_BOOL ? NULL : find_direct(stream, start, count, of);
    if (direct)
        memcpy(into, direct, (size_t)(count * of->size));
    else if (stream->dtype != of->dtype || !move_field(stream, start, count, into, false))
        strided_gather(stream, start, count, of->dtype, into);
}

static void put(const strided *stream, int64_t start, int64_t count, const instruction *of, void *from) {
    void *direct = find_direct(stream, start, count, of);
    if (direct == from)
        return;
    if (direct)
        memcpy(direct, from, (size_t)(count * of->size));
    else if (stream->dtype != of->dtype || !move_field(stream, start, count, from, true))
        strided_scatter(stream, start, count, of->dtype, from);
}

/* ---- Blocks ---- */

/* A thread's own memory. */
typedef struct worker {
    char *buffers;
    void **registers;
    struct moving_loop *loops;
    bool has_repeats; /* they have been loaded */
} worker;

/* The stream in which a register lies if it can, or -1 for one that is always in its buffer. */
static inline int memory_of(const instruction *each) {
    return each->action == FUSE_LOAD && !each->is_stored && !each->repeats ? each->source : each->home;
}

/* The last block may end within a vector. It is then padded in buffers, so that a result does not depend on
 * its position. */
static void run_block(const fused *code, worker *self, int64_t start, int64_t count) {
    int64_t padded = divide_up(count, LANES) * LANES;
    for (int i = 0; i < code->count; i++) {
        const instruction *each = &code->instructions[i];
        if (each->action == FUSE_NONE || (each->repeats && self->has_repeats))
            continue;
        int stream = memory_of(each);
        int64_t size = each->size;
        void *direct =
            stream >= 0 && count == padded ? find_direct(&code->streams[stream], start, count, each) : NULL;
        char *out = direct ? direct : self->buffers + each->buffer * code->block * code->element_bytes;
        self->registers[i] = out;
        if (each->action == FUSE_APPLY) {
            void *const *at = self->registers;
            const void *in[] = {at[each->in[0]], at[each->in[1]], at[each->in[2]], at[each->in[3]]};
            each->loop(out, in, &each->parameters, padded);
        } else if (each->action == FUSE_CONVERT) {
            moth_dtype from = code->instructions[each->in[0]].dtype;
            converter_for(from, each->dtype)(
                &(plane){out, each->dtype, 0, size},
                &(plane){self->registers[each->in[0]], from, 0, moth_dtype_size(from)}, 1, padded);
        } else if (!direct || stream != each->source) {
            load(&code->streams[each->source], start, count, each, out);
            for (int64_t pad = count; pad < padded; pad++)
                memcpy(out + pad * size, out, (size_t)size);
        }
    }
    self->has_repeats = true;
    for (const store *each = code->stores; each < code->stores + code->store_count; each++)
        put(&code->streams[each->stream], start, count, &code->instructions[each->from],
            self->registers[each->from]);
}

/* ---- The short way ----
 *
 * Mostly a chain's tensors are contiguous or repeat, and it converts nothing. Each block after the first then
 * takes only the loops, on addresses that move by fixed steps. */

/* The addresses are those of the operands, and then that of the result. */
typedef struct moving_loop {
    const instruction *of;
    char *addresses[CHAIN_ARGS + 1];
    int64_t steps[CHAIN_ARGS + 1];
} moving_loop;

static bool is_flat(const strided *stream, const instruction *of) {
    return stream->ndim == 1 && find_direct(stream, 0, 1, of);
}

static bool needs_only_loops(const fused *code) {
    for (const instruction *each = code->instructions; each < code->instructions + code->count; each++) {
        if (each->action == FUSE_CONVERT ||
            (each->action == FUSE_LOAD && !each->repeats &&
             (each->is_stored || !is_flat(&code->streams[each->source], each))))
            return false;
    }
    for (const store *each = code->stores; each < code->stores + code->store_count; each++) {
        const instruction *from = &code->instructions[each->from];
        if (from->home != each->stream || !is_flat(&code->streams[each->stream], from))
            return false;
    }
    return true;
}

/* Runs whole blocks after the one that the worker has just run. */
static void run_only_loops(const fused *code, const worker *self, int64_t blocks) {
    moving_loop *all = self->loops, *end = all;
    for (int i = 0; i < code->count; i++) {
        if (code->instructions[i].action != FUSE_APPLY)
            continue;
        end->of = &code->instructions[i];
        for (int k = 0; k <= CHAIN_ARGS; k++) {
            int which = k < CHAIN_ARGS ? end->of->in[k] : i;
            const instruction *held = &code->instructions[which];
            end->addresses[k] = self->registers[which];
            end->steps[k] = memory_of(held) >= 0 ? code->block * held->size : 0;
        }
        end++;
    }
    for (; blocks > 0; blocks--) {
        /* With a call of its own for each loop, the processor foresees where it goes. */
#pragma GCC unroll 8
        for (moving_loop *each = all; each < end; each++) {
            for (int k = 0; k <= CHAIN_ARGS; k++)
                each->addresses[k] += each->steps[k];
            each->of->loop(each->addresses[CHAIN_ARGS], (const void *const *)each->addresses,
                           &each->of->parameters, code->block);
        }
    }
}

/* ---- The kernel ---- */

static void run_range(const fused *code, worker *self, int64_t start, int64_t end) {
    int64_t blocks = (end - start) / code->block;
    self->has_repeats = false;
    if (blocks > 1 && needs_only_loops(code)) {
        run_block(code, self, start, code->block);
        run_only_loops(code, self, blocks - 1);
        start += blocks * code->block;
    }
    for (int64_t count; (count = smaller(code->block, end - start)) > 0; start += count)
        run_block(code, self, start, count);
}

typedef struct job {
    const fused *code;
    int64_t numel, grain, buffer_bytes;
} job;

static void run_task(const void *data, int64_t index, void *scratch) {
    const job *work = data;
    worker self = {scratch, (void **)((char *)scratch + work->buffer_bytes)};
    self.loops = (moving_loop *)(self.registers + work->code->count);
    run_range(work->code, &self, index * work->grain, smaller((index + 1) * work->grain, work->numel));
}

static moth_status run_chain(moth_call *call) {
    const moth_tensor *model = call->results[0].tensor;
    chain *source = (chain *)call->data;
    chain_round_numbers(source);
    if (!source->program && !(source->program = fuse_translate(source)))
        return moth_fail_memory(call, source->count * (int64_t)sizeof(instruction));
    fused *code = source->program;
    fuse_bind(code, source, model);
    job work = {code, model->numel, GRAIN / code->block * code->block,
                code->buffer_count * code->block * code->element_bytes};
    int64_t bytes = work.buffer_bytes + code->count * (int64_t)(sizeof(void *) + sizeof(moving_loop));
    return cpu_for_uncleared_tasks(call, divide_up(work.numel, work.grain), moth_call_threads(call),
                                   divide_up(bytes, 64) * 64, run_task, &work);
}

/* Smaller tensors stay in the cache from one op to the next in any case. */
static const chain_backend backend = {
    .least_elements = 4096, .most_nodes = MOST_NODES, .accept = fuse_accept};

const moth_kernel_options cpu_chain_kernel = {CHAIN_KERNEL, run_chain, &backend, MOTH_SOURCE};

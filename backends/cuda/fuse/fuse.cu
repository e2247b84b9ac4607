/* From a loop nest to the source of its kernel. Node n is the variable vn, in the type that its dtype is held
 * in.
 */
#include "common/nest_ops.h"
#include "cuda/ops/copy.cuh"
#include "cuda/runtime/strided.cuh"
#include "cuda/runtime/warp.cuh"
#include "fuse.cuh"

#include <cstdarg>
#include <cstdio>

namespace {

enum { MAX_NODES = 256, MAX_STREAMS = 64, MAX_SOURCE = 128 << 10 };

/* As in pointwise.cuh and elements.cuh, but with no template of the standard library, which NVRTC lacks. */
const char PRELUDE[] = R"(#include "special.h"
#ifdef __CUDA_ARCH__
#define CONVERT(name, To, From, instruction, to, from) \
    __device__ inline To native_##name(From x) { To y; asm(instruction " %0, %1;" : to(y) : from(x)); return y; }
CONVERT(float16_to_float, float, uint16_t, "cvt.f32.f16", "=f", "h")
CONVERT(float16_from_float, uint16_t, float, "cvt.rn.f16.f32", "=h", "f")
#define float16_to_float native_float16_to_float
#define float16_from_float native_float16_from_float
#if __CUDA_ARCH__ >= 800
CONVERT(bfloat16_from_float, uint16_t, float, "cvt.rn.bf16.f32", "=h", "f")
#define bfloat16_from_float native_bfloat16_from_float
#endif
#endif
template <class S, int N> struct alignas(sizeof(S) * N < 16 ? sizeof(S) * N : 16) pack { S at[N]; };
#define DEFINE_IN(name, Type, Inner, result) \
    __device__ inline Type op_##name(Type a0, Type b0, Type c0, Type p0, Type q0, Type r0) { \
        typedef Inner T; \
        const T a = a0, b = b0, c = c0, p = p0, q = q0, r = r0; \
        return (Type)(result); \
    }
#define DEFINE(name, Type, result) DEFINE_IN(name, Type, Type, result)
#define WRAPPING_OP(name, count, result) FLOAT_OP(name, count, result) DEFINE_IN(name, int64_t, uint64_t, result)
#define FLOAT_OP(name, count, result) DEFINE(name, float, result) DEFINE(name, double, result)
#define SPLIT_OP(name, count, real, integer) FLOAT_OP(name, count, real) DEFINE(name, int64_t, integer)
#define ANY_OP(name, count, result) SPLIT_OP(name, count, result, result)
#define TEST_OP ANY_OP
#include "scalar_ops.h"
__device__ inline int64_t whole(int64_t x) { return x; }
__device__ inline int64_t whole(float x) { return integer_from_float(x); }
__device__ inline int64_t whole(double x) { return integer_from_float(x); }
__device__ inline double summed(double a, double b) { return a + b; }
__device__ inline double largest(double a, double b) { return op_maximum(a, b, 0.0, 0.0, 0.0, 0.0); }
__device__ inline double smallest(double a, double b) { return op_minimum(a, b, 0.0, 0.0, 0.0, 0.0); }
template <class T> __device__ T number(int64_t word) {
    T x;
    memcpy(&x, &word, sizeof x);
    return x;
}
)";

const char *const FOLDS[] = {"", "summed", "largest", "smallest"};

/* A dtype's type in memory, the type that holds it exactly, and the functions to and from memory. */
struct form {
    const char *stored, *held, *load, *store;
};

const form FORMS[] = {{"uint8_t", "int64_t", "0 != ", "0 != "},
                      {"uint8_t", "int64_t", "", "(uint8_t)whole"},
                      {"int8_t", "int64_t", "", "(int8_t)whole"},
                      {"int32_t", "int64_t", "", "(int32_t)whole"},
                      {"int64_t", "int64_t", "", "whole"},
                      {"uint16_t", "float", "float16_to_float", "float16_from_float"},
                      {"uint16_t", "float", "bfloat16_to_float", "bfloat16_from_float"},
                      {"float", "float", "", "(float)"},
                      {"double", "double", "", "(double)"}};

/* The nest's axes from the innermost, merged where they can be. A thread takes one position of those that are
 * kept, or a pack of them. Where some are reduced, a group of threads shares that position, and takes those
 * in turn. */
struct axes {
    int ndim = 0;
    int64_t sizes[MOTH_MAX_DIMS], counts[2] = {1, 1}; /* of positions: kept, and reduced */
    int inner[MOTH_MAX_DIMS], outer[MOTH_MAX_DIMS];   /* of the nest's axes that are merged into each */
    bool is_reduced[MOTH_MAX_DIMS];

    explicit axes(const nest &of) {
        int order[MOTH_MAX_DIMS];
        const int64_t *steps = of.streams[of.stores->stream].steps;
        for (int d = 0; d < of.ndim; d++) {
            int i = d;
            for (; i > 0 && steps[order[i - 1]] >= steps[d]; i--)
                order[i] = order[i - 1];
            order[i] = d;
        }
        for (int i = 0; i < of.ndim; i++) {
            int d = order[i];
            if (i == 0 || !continues(of, d, outer[ndim - 1])) {
                inner[ndim] = d;
                is_reduced[ndim] = of.reduced >> d & 1;
                sizes[ndim++] = 1;
            }
            outer[ndim - 1] = d;
            sizes[ndim - 1] *= of.shape[d];
            counts[of.reduced >> d & 1] *= of.shape[d];
        }
    }

    static bool is_cut(const nest &of, const nest_stream &each, int d) {
        return each.is_ranged && each.high[d] - each.low[d] < of.shape[d];
    }

  private:
    static bool continues(const nest &of, int d, int before) {
        bool all = (of.reduced >> d & 1) == (of.reduced >> before & 1);
        for (const nest_stream *each = of.streams; all && each < of.streams + of.stream_count; each++)
            all = each->steps[d] == each->steps[before] * of.shape[before] && !is_cut(of, *each, d) &&
                  !is_cut(of, *each, before);
        return all;
    }
};

/* All that a nest's source depends on, of what may change from run to run. */
struct variant {
    uint8_t ndim, is_short, width, reduced, leaves[MAX_NODES], strides[MAX_STREAMS][MOTH_MAX_DIMS];
};

class writer {
  public:
    explicit writer(const job &of) : on(of), source(*(const nest *)of.call->data), layout(source) {
        if (source.reduced)
            choose_group();
        else
            choose_width();
    }

    nest_arguments arguments;

    int64_t threads() const {
        return layout.counts[0] / width * lanes;
    }

    variant needed() const {
        variant own = {(uint8_t)layout.ndim, is_short(), (uint8_t)width};
        for (int n = 0; n < source.node_count; n++)
            own.leaves[n] = (uint8_t)(2 * source.nodes[n].leaf.kind + is_in_gpu(source.nodes[n]));
        for (int d = 0; d < layout.ndim; d++) {
            own.reduced |= (uint8_t)(layout.is_reduced[d] << d);
            for (int s = 0; s < source.stream_count; s++)
                own.strides[s][d] = (uint8_t)(2 * smaller(stride_of(source.streams[s], d), 2) +
                                              axes::is_cut(source, source.streams[s], layout.inner[d]));
        }
        return own;
    }

    /* Fills in the arguments. A second call, with `room`, writes the source for so many, and gives its
     * length. */
    int write(char *room) {
        int words = arguments.count;
        text = room;
        arguments.count = 0;
        put("%sstruct arguments { int64_t words[%d]; };\n", PRELUDE, words);
        put("extern \"C\" __global__ void nest(const arguments given) {\n"
            "const int64_t *w = given.words;\n");
        if (source.reduced)
            put_totals();
        else
            put_elements();
        put("}\n");
        return length;
    }

  private:
    const job &on;
    const nest &source;
    axes layout;
    int width = 1;          /* of a thread's pack */
    int lanes = 1, gap = 1; /* the threads of a group, and how far apart they are in the block */
    char *text = nullptr;
    int length = 0;

    bool lies_in_packs(const nest_stream &each, int count) const {
        bool fits = stride_of(each, 0) == 1 &&
                    is_aligned(each.data, smaller(16, (int64_t)count * size_of(each.dtype)));
        for (int d = 1; d < layout.ndim; d++)
            fits &= stride_of(each, d) % count == 0;
        return !axes::is_cut(source, each, layout.inner[0]) && (fits || stride_of(each, 0) == 0);
    }

    /* Packs need a kernel of their own, which only work that fills the GPU repays. */
    void choose_width() {
        int count = 8;
        for (int s = 0; s < source.stream_count; s++)
            count = size_of(source.streams[s].dtype) > 2 ? 4 : count;
        bool fits =
            layout.sizes[0] % count == 0 && layout.counts[0] >= (int64_t)on.device.multiprocessors * 2048;
        for (int s = 0; fits && s < source.stream_count; s++)
            fits = lies_in_packs(source.streams[s], count);
        width = fits ? count : 1;
    }

    /* A group's threads are adjacent if the terms of a total are, and otherwise those of different totals
     * are. */
    void choose_group() {
        enum { LEAST_TERMS = 16 /* for one thread */ };
        int first = 0;
        while (first < layout.ndim - 1 && !layout.is_reduced[first])
            first++;
        bool has_rows = false;
        for (int s = 0; s < source.stream_count; s++)
            has_rows |= stride_of(source.streams[s], first) == 1;
        int64_t filling = (int64_t)on.device.multiprocessors * 2048 / layout.counts[0];
        lanes =
            group_width(smaller(layout.counts[1] / LEAST_TERMS, has_rows ? larger(filling, WARP) : filling),
                        has_rows ? THREADS : WARP);
        gap = has_rows ? 1 : THREADS / lanes;
    }

    bool is_packed(const nest_stream &each) const {
        return width > 1 && each.data && stride_of(each, 0) == 1;
    }

    void put_body() {
        for (int n = 0; n < source.node_count; n++)
            put_node(n, source.nodes[n]);
        for (int i = 0; i < source.store_count; i++)
            put_store(source.stores[i]);
    }

    /* Leaf n has the pack pn, and the store to stream s has qs. */
    void put_elements() {
        const nest_store *end = source.stores + source.store_count;
        put("for (int64_t i = ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) * %d; i < w[%d]; "
            "i += (int64_t)gridDim.x * blockDim.x * %d) {\n",
            width, pass(layout.counts[0]), width);
        put_indices(false);
        for (int n = 0; n < source.node_count; n++) {
            const nest_node &node = source.nodes[n];
            if (!node.name && is_in_gpu(node) && is_packed(source.streams[node.stream])) {
                put("typedef pack<%s, %d> P%d;\nconst P%d p%d = ",
                    FORMS[source.streams[node.stream].dtype].stored, width, n, n, n);
                put_ranges(source.streams[node.stream], n);
                put("*(P%d *)&", n);
                put_element(source.streams[node.stream]);
                put(";\n");
            }
        }
        for (const nest_store *each = source.stores; width > 1 && each < end; each++)
            put("pack<%s, %d> q%d;\n", FORMS[source.streams[each->stream].dtype].stored, width, each->stream);
        put("#pragma unroll\nfor (int e = 0; e < %d; e++) {\n", width);
        put_body();
        put("}\n");
        for (const nest_store *each = source.stores; width > 1 && each < end; each++) {
            put("*(decltype(q%d) *)&", each->stream);
            put_element(source.streams[each->stream]);
            put(" = q%d;\n", each->stream);
        }
        put("}\n");
    }

    /* The store to stream s has the total ts. */
    void put_totals() {
        static const char *const identities[] = {"", "0", "-(double)INFINITY", "(double)INFINITY"};
        const nest_store *end = source.stores + source.store_count;
        int totals = pass(layout.counts[0]), terms = pass(layout.counts[1]), group = pass((int64_t)lanes);
        put("__shared__ double shared[%d];\n"
            "const int own = threadIdx.x, lanes = w[%d], gap = w[%d], lane = own / gap %% lanes, groups = %d "
            "/ lanes;\n"
            "for (int64_t first = (int64_t)blockIdx.x * groups; first < w[%d]; first += (int64_t)gridDim.x * "
            "groups) {\n"
            "const int64_t i = first + own / (gap * lanes) * gap + own %% gap, terms = i < w[%d] ? w[%d] : "
            "0;\n",
            THREADS, group, pass((int64_t)gap), THREADS, totals, totals, terms);
        put_indices(false);
        for (const nest_store *each = source.stores; each < end; each++) {
            if (each->fold)
                put("double t%d = %s;\n", each->stream, identities[each->fold]);
        }
        put("#pragma unroll %d\nfor (%s j = lane; j < terms; j += lanes) {\n", source.node_count < 16 ? 4 : 1,
            is_short() ? "uint32_t" : "int64_t");
        put_indices(true);
        put_body();
        put("}\n");
        for (const nest_store *each = source.stores; each < end; each++) {
            if (!each->fold)
                continue;
            put("for (int half = lanes / 2; half > 0; half /= 2) {\n"
                "shared[own] = t%d;\n__syncthreads();\n"
                "if (lane < half) t%d = %s(t%d, shared[own + half * gap]);\n"
                "__syncthreads();\n}\nif (lane == 0 && terms) ",
                each->stream, each->stream, FOLDS[each->fold], each->stream);
            put_element(source.streams[each->stream]);
            put(" = %s(t%d / w[%d]);\n", FORMS[source.streams[each->stream].dtype].store, each->stream,
                pass(each->divisor));
        }
        put("}\n");
    }

    MOTH_PRINTF(2, 3) void put(const char *format, ...) { /* NOLINT(cert-dcl50-cpp) */
        va_list values;
        va_start(values, format);
        if (text && length < MAX_SOURCE)
            length += vsnprintf(text + length, (size_t)(MAX_SOURCE - length), format, values);
        va_end(values);
    }

    /* Gives the number of the word that has it. */
    template <class T> int pass(T value) {
        arguments.words[arguments.count] = 0;
        memcpy(&arguments.words[arguments.count], &value, sizeof value);
        return arguments.count++;
    }

    /* Division is much faster in 32 bits. */
    bool is_short() const {
        return layout.counts[0] <= INT32_MAX && layout.counts[1] <= INT32_MAX;
    }

    /* Whether a node has a variable. A number and a 0-d tensor of the host are arguments instead. */
    bool is_in_gpu(const nest_node &node) const {
        return node.name ||
               (node.stream >= 0 && (node.leaf.kind == MOTH_KIND_NONE || on.resident(node.leaf)));
    }

    int64_t stride_of(const nest_stream &each, int d) const {
        return each.steps[layout.inner[d]] / moth_dtype_size(each.dtype);
    }

    void put_indices(bool reduced) {
        const char *type = is_short() ? "uint32_t" : "int64_t", *rest = reduced ? "rest_j" : "rest_i";
        int last = layout.ndim - 1;
        while (last >= 0 && layout.is_reduced[last] != reduced)
            last--;
        put("%s %s = %s;\n", type, rest, reduced ? "j" : "i");
        for (int d = 0; d <= last; d++) {
            if (d == last) {
                put("const %s i%d = %s;\n", type, d, rest);
            } else if (layout.is_reduced[d] == reduced) {
                int size = pass(layout.sizes[d]);
                put("const %s n%d = w[%d], i%d = %s %% n%d;\n%s /= n%d;\n", type, d, size, d, rest, d, rest,
                    d);
            }
        }
    }

    void put_element(const nest_stream &each) {
        put("((%s *)w[%d])[0", FORMS[each.dtype].stored, pass(each.data));
        for (int d = 0; d < layout.ndim; d++) {
            if (stride_of(each, d) == 1)
                put(" + (int64_t)i%d", d);
            else if (stride_of(each, d) != 0)
                put(" + i%d * w[%d]", d, pass(stride_of(each, d)));
        }
        put("]");
    }

    /* Opens a conditional that gives 0 outside the stream's range, or the zero pack of a node other than -1.
     */
    void put_ranges(const nest_stream &each, int pack_of_node) {
        for (int d = 0; d < layout.ndim; d++) {
            if (axes::is_cut(source, each, layout.inner[d])) {
                int low = pass(each.low[layout.inner[d]]), high = pass(each.high[layout.inner[d]]);
                put("i%d < w[%d] || i%d >= w[%d] ? ", d, low, d, high);
                pack_of_node < 0 ? put("0 : ") : put("P%d() : ", pack_of_node);
            }
        }
    }

    void put_load(int n, const nest_stream &each) {
        if (is_packed(each))
            return put("p%d.at[e]", n);
        put_ranges(each, -1);
        if (each.data)
            put_element(each);
        else
            put("1");
    }

    void put_store(const nest_store &each) {
        const nest_stream &target = source.streams[each.stream];
        if (each.fold)
            return put("t%d = %s(t%d, v%d);\n", each.stream, FOLDS[each.fold], each.stream, each.node);
        if (width > 1)
            put("q%d.at[e]", each.stream);
        else
            put_element(target);
        put(" = %s(v%d);\n", FORMS[target.dtype].store, each.node);
    }

    void put_operand(int n, moth_dtype dtype) {
        const char *type = FORMS[dtype].held;
        if (is_in_gpu(source.nodes[n]))
            put("(%s)%s(v%d)", type, moth_dtype_is_float(dtype) ? "" : "whole", n);
        else
            put("number<%s>(w[%d])", type, with_computing(dtype, [&](auto x) {
                    return pass(host_number<decltype(x)>(source.nodes[n].leaf));
                }));
    }

    void put_call(const nest_node &node) {
        const scalar_function &function = scalar_functions[node.function];
        put("op_%s(", function.name);
        for (int i = 0; i < MAX_OPERANDS + MAX_PARAMETERS; i++) {
            int arg = i < function.operands ? i
                      : i < MAX_OPERANDS    ? -1
                                            : function.operands + i - MAX_OPERANDS;
            if (arg >= 0 && arg < node.count)
                put_operand(node.args[arg], node.promoted);
            else
                put("(%s)0", FORMS[node.promoted].held);
            put(i + 1 < MAX_OPERANDS + MAX_PARAMETERS ? ", " : ")");
        }
    }

    void put_node(int n, const nest_node &node) {
        if (!is_in_gpu(node))
            return;
        const form &own = FORMS[node.dtype];
        put("const %s v%d = %s(%s(", own.held, n, own.load, node.name ? own.store : "");
        if (!node.name)
            put_load(n, source.streams[node.stream]);
        else if (node.function != NEST_CONVERT)
            put_call(node);
        else
            put_operand(node.args[0], dtype_of(source.nodes[node.args[0]]));
        put("));\n");
    }

    static moth_dtype dtype_of(const nest_node &node) {
        return !nest_is_number(&node)              ? node.dtype
               : node.leaf.kind == MOTH_KIND_FLOAT ? MOTH_FLOAT64
                                                   : MOTH_INT64;
    }
};

/* The nest's program is the variant of its last run, and then the source for that. */
moth_status run_nest(moth_call *call) {
    job on(call, moth_call_device(call));
    nest *fused = (nest *)call->data;
    nest_round_numbers(fused);
    writer kernel(on);
    variant needed = kernel.needed();
    kernel.write(nullptr);
    if (!fused->program || memcmp(fused->program, &needed, sizeof needed) != 0) {
        void *room;
        MOTH_TRY(moth_call_scratch(call, MAX_SOURCE, 1, &room));
        size_t bytes = (size_t)kernel.write((char *)room) + 1;
        if (bytes > MAX_SOURCE)
            return moth_fail(call, "the source of its fused kernel is too long");
        moth_free(fused->program);
        fused->program = moth_malloc(sizeof needed + bytes);
        if (!fused->program)
            return moth_fail_memory(call, (int64_t)bytes);
        memcpy(fused->program, &needed, sizeof needed);
        memcpy((variant *)fused->program + 1, room, bytes);
    }
    return launch_source(on, (const char *)((variant *)fused->program + 1), kernel.threads(),
                         kernel.arguments);
}

/* The arguments are two counts, two for a group, and the sizes; for each stream an address, strides and
 * ranges, or a divisor; and a number for each operand that is no variable. */
bool accept(nest *self) {
    size_t words = 4 + MOTH_MAX_DIMS + (size_t)self->stream_count * (2 + 3 * (size_t)self->ndim);
    bool accepts = nvrtc_is_available() && self->stream_count <= MAX_STREAMS;
    for (nest_node *each = self->nodes; accepts && each < self->nodes + self->node_count; each++) {
        accepts =
            each->name ? nest_lower(self, each) : each->stream < 0 || self->streams[each->stream].index < 0;
        for (int k = 0; k < each->count; k++)
            words += self->nodes[each->args[k]].name == nullptr;
    }
    return accepts && words <= nest_arguments::MOST;
}

const char *hold_launches(int index, bool starts) {
    gpu &device = gpu_at(index);
    queue::holding = starts ? &device.work : nullptr;
    if (starts)
        return nullptr;
    gpu_lock lock(device);
    current_gpu current(index);
    return failure_of(device.work.settle());
}

/* Each launch that is saved counts, however small. A total has a block at most, so few would leave the GPU
 * idle. */
const nest_backend BACKEND = {1, 512, 0, MAX_NODES, accept, nullptr, hold_launches};

} // namespace

const moth_kernel_options cuda_nest_kernels[] = {{NEST_KERNEL, run_nest, &BACKEND, MOTH_SOURCE}, {}};

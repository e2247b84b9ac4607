/* From a chain to the source of its kernel. Node n is the variable vn, in the type that its dtype is held in.
 */
#include "common/chain_ops.h"
#include "cuda/ops/copy.cuh"
#include "cuda/runtime/strided.cuh"
#include "fuse.cuh"

#include <cstdarg>
#include <cstdio>

namespace {

enum { MAX_NODES = 36, MAX_SOURCE = 64 << 10 };

/* The count and the sizes; and for each node an address, strides and numbers. */
static_assert(1 + MOTH_MAX_DIMS + MAX_NODES * (1 + MOTH_MAX_DIMS + CHAIN_ARGS) <=
              sizeof(chain_arguments) / sizeof(int64_t));

/* As in pointwise.cuh and elements.cuh, but with no template of the standard library, which NVRTC lacks. */
const char PRELUDE[] = R"(#include "scalar.h"
#define DEFINE(name, Type, result) \
    __device__ inline Type op_##name(Type a, Type b, Type c, Type p, Type q, Type r) { \
        typedef Type T; \
        return (T)(result); \
    }
#define FLOAT_OP(name, count, result) DEFINE(name, float, result) DEFINE(name, double, result)
#define SPLIT_OP(name, count, real, integer) FLOAT_OP(name, count, real) DEFINE(name, int64_t, integer)
#define ANY_OP(name, count, result) SPLIT_OP(name, count, result, result)
#define TEST_OP ANY_OP
#include "scalar_ops.h"
__device__ inline int64_t whole(int64_t x) { return x; }
__device__ inline int64_t whole(float x) { return integer_from_float(x); }
__device__ inline int64_t whole(double x) { return integer_from_float(x); }
template <class T> __device__ T number(int64_t word) {
    T x;
    memcpy(&x, &word, sizeof x);
    return x;
}
)";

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

/* All that a chain's source depends on, of what may change from run to run. */
struct variant {
    uint8_t ndim, is_short, leaves[MAX_NODES], strides[MAX_NODES][MOTH_MAX_DIMS];
};

class writer {
  public:
    explicit writer(const job &of) : on(of), source(*(const chain *)of.call->data) {
        lay_out();
    }

    chain_arguments arguments = {};

    variant needed() const {
        variant own = {(uint8_t)layout.ndim, layout.count <= INT32_MAX};
        for (int n = 0; n < source.count; n++) {
            own.leaves[n] = (uint8_t)(2 * source.nodes[n].leaf.kind + (in_gpu[n + 1] != nullptr));
            for (int d = 0; d < layout.ndim && in_gpu[n + 1]; d++)
                own.strides[n][d] = layout.strides[d][n + 1] == 1 ? 1 : layout.strides[d][n + 1] ? 2 : 0;
        }
        return own;
    }

    /* Fills in the arguments, and the source unless `room` is NULL. Gives the source's length. */
    int write(char *room) {
        text = room;
        put("%sstruct arguments { int64_t words[%zu]; };\n", PRELUDE, sizeof arguments / sizeof(int64_t));
        put("extern \"C\" __global__ void chain(const arguments given) {\n"
            "const int64_t *w = given.words;\n"
            "for (int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; i < w[%d]; "
            "i += (int64_t)gridDim.x * blockDim.x) {\n",
            pass(layout.count));
        put_indices();
        for (int n = 0; n < source.count; n++)
            put_node(n, source.nodes[n]);
        for (int n = 0; n < source.count; n++) {
            if (source.nodes[n].target) {
                put_element(n);
                put(" = %s(v%d);\n", FORMS[source.nodes[n].dtype].store, n);
            }
        }
        put("}\n}\n");
        return length;
    }

  private:
    const job &on;
    const chain &source;
    char *text = nullptr;
    int length = 0, used = 0;
    strided<MAX_NODES + 1> layout; /* of the call's result, and then of each node */
    /* Ordered as `layout`; NULL for a node that is not in the GPU's memory. */
    const moth_tensor *in_gpu[MAX_NODES + 1] = {};

    MOTH_PRINTF(2, 3) void put(const char *format, ...) { /* NOLINT(cert-dcl50-cpp) */
        va_list values;
        va_start(values, format);
        if (text && length < MAX_SOURCE)
            length += vsnprintf(text + length, (size_t)(MAX_SOURCE - length), format, values);
        va_end(values);
    }

    /* Gives the number of the word that has it. */
    template <class T> int pass(T value) {
        memcpy(&arguments.words[used], &value, sizeof value);
        return used++;
    }

    void lay_out() {
        in_gpu[0] = on.result();
        for (int n = 0; n < source.count; n++) {
            const chain_node &node = source.nodes[n];
            in_gpu[n + 1] = node.op ? node.target : on.resident(node.leaf);
        }
        layout = strided_together(in_gpu);
    }

    /* Division is much faster in 32 bits. */
    void put_indices() {
        const char *type = layout.count <= INT32_MAX ? "uint32_t" : "int64_t";
        put("%s i0 = i;\n", type);
        for (int d = 0; d < layout.ndim - 1; d++) {
            int size = pass(layout.sizes[d].size);
            put("const %s n%d = w[%d];\n%s i%d = i%d / n%d;\ni%d %%= n%d;\n", type, d, size, type, d + 1, d,
                d, d, d);
        }
    }

    void put_element(int n) {
        const moth_tensor *x = in_gpu[n + 1];
        put("((%s *)w[%d])[0", FORMS[x->dtype].stored, pass(x->data));
        for (int d = 0; d < layout.ndim; d++) {
            if (layout.strides[d][n + 1] == 1)
                put(" + (int64_t)i%d", d);
            else if (layout.strides[d][n + 1] != 0)
                put(" + i%d * w[%d]", d, pass(layout.strides[d][n + 1]));
        }
        put("]");
    }

    void put_operand(int n, moth_dtype dtype) {
        const char *type = FORMS[dtype].held;
        if (source.nodes[n].op || in_gpu[n + 1])
            put("(%s)%s(v%d)", type, moth_dtype_is_float(dtype) ? "" : "whole", n);
        else
            put("number<%s>(w[%d])", type, with_computing(dtype, [&](auto x) {
                    return pass(host_number<decltype(x)>(source.nodes[n].leaf));
                }));
    }

    void put_call(const chain_node &node) {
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

    void put_node(int n, const chain_node &node) {
        if (!node.op && !in_gpu[n + 1])
            return;
        const form &own = FORMS[node.dtype];
        put("const %s v%d = %s(%s(", own.held, n, own.load, node.op ? own.store : "");
        if (!node.op)
            put_element(n);
        else if (node.function != CHAIN_CONVERT)
            put_call(node);
        else
            put_operand(node.args[0], dtype_of(source.nodes[node.args[0]]));
        put("));\n");
    }

    static moth_dtype dtype_of(const chain_node &node) {
        return !chain_is_number(&node)             ? node.dtype
               : node.leaf.kind == MOTH_KIND_FLOAT ? MOTH_FLOAT64
                                                   : MOTH_INT64;
    }
};

/* The chain's program is the variant of its last run, and then the source for that. */
moth_status run_chain(moth_call *call) {
    job on(call, moth_call_device(call));
    chain *fused = (chain *)call->data;
    chain_round_numbers(fused);
    writer kernel(on);
    variant needed = kernel.needed();
    if (fused->program && memcmp(fused->program, &needed, sizeof needed) == 0) {
        kernel.write(nullptr);
    } else {
        void *room;
        MOTH_TRY(moth_call_scratch(call, MAX_SOURCE, 1, &room));
        size_t bytes = (size_t)kernel.write((char *)room) + 1;
        if (bytes > MAX_SOURCE)
            return moth_fail(call, "the source of its fused kernel is too long");
        moth_free(fused->program);
        if (!(fused->program = moth_malloc(sizeof needed + bytes)))
            return moth_fail_memory(call, (int64_t)bytes);
        memcpy(fused->program, &needed, sizeof needed);
        memcpy((variant *)fused->program + 1, room, bytes);
    }
    return launch_source(on, (const char *)((variant *)fused->program + 1), on.result()->numel,
                         kernel.arguments);
}

bool accept(chain *self, chain_node *node) {
    return nvrtc_is_available() && chain_lower(self, node);
}

/* Each launch that is saved counts, however small. */
const chain_backend BACKEND = {1, MAX_NODES, accept};

} // namespace

const moth_kernel_options cuda_chain_kernels[] = {{CHAIN_KERNEL, run_chain, &BACKEND, MOTH_SOURCE}, {}};

#include "cpu.h"

#include "base/os.h"
#include "blas.h"
#include "cpu/simd/loops.h"
#include "cpu/simd/pair_products.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

simd_level cpu_level;
pair_level cpu_pairs;
const loop_set *loops;
static char description[256];

/* The environment variable MOTH_SIMD names the highest level to use. */
static simd_level choose_level(void) {
#if defined(BUILD_WITH_avx2) || defined(BUILD_WITH_avx512)
    const char *limit = getenv("MOTH_SIMD");
    __builtin_cpu_init();
    if ((limit && strcmp(limit, "portable") == 0) || !__builtin_cpu_supports("avx2") ||
        !__builtin_cpu_supports("fma"))
        return SIMD_PORTABLE;
    bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
    return has_avx512 && !(limit && strcmp(limit, "avx2") == 0) ? SIMD_AVX512 : SIMD_AVX2;
#else
    return SIMD_PORTABLE;
#endif
}

static const char *const PAIR_NAMES[] = {"", "vnni", "bf16"};

/* In MOTH_SIMD, the name of these follows "avx512". Intel's processors run BF16 more slowly than FMA, so they
 * use it only if it is named. */
static pair_level choose_pairs(void) {
#ifdef BUILD_WITH_avx512
    const char *limit = getenv("MOTH_SIMD") ? getenv("MOTH_SIMD") : "";
    if (cpu_level < SIMD_AVX512 || !__builtin_cpu_supports("avx512vnni") || strcmp(limit, "avx512") == 0)
        return NO_PAIRS;
    bool is_wanted =
        strcmp(limit, "avx512bf16") == 0 || (__builtin_cpu_is("amd") && strcmp(limit, "avx512vnni") != 0);
    return is_wanted && __builtin_cpu_supports("avx512bf16") ? PAIRS_OF_BFLOAT16 : PAIRS_OF_INTEGERS;
#else
    return NO_PAIRS;
#endif
}

static void write_description(void) {
    snprintf(description, sizeof description, "SIMD %s%s; BLAS %s", loops->name, PAIR_NAMES[cpu_pairs],
             HAS_BLAS ? blas_describe() : "left out");
}

static const char *describe(void) {
    static os_mutex mutex = OS_MUTEX;
    os_lock(&mutex);
    if (!description[0])
        write_description();
    os_unlock(&mutex);
    return description;
}

moth_status cpu_refuse_dtype(const moth_call *call, moth_dtype dtype) {
    return moth_fail(call, "%s " LEFT_OUT "; add it to DTYPES", moth_dtype_name(dtype));
}

/* A kernel computes in the dtype of its first argument, or in that of its result. */
static moth_status run_if_dtype_is_kept(moth_call *call) {
    const moth_kernel_options *row = call->data;
    const moth_tensor *first = call->args[0].tensor;
    const moth_tensor *result = call->results[0].kind == MOTH_KIND_TENSOR ? call->results[0].tensor : NULL;
    if (!KEEPS_DTYPE(first->dtype))
        return cpu_refuse_dtype(call, first->dtype);
    if (result && moth_dtype_is_float(result->dtype) && !KEEPS_DTYPE(result->dtype))
        return cpu_refuse_dtype(call, result->dtype);
    call->data = row->data;
    return row->kernel(call);
}

static moth_status add_family(moth_context *context, moth_backend *backend, const moth_kernel_options *row,
                              bool takes_any_dtype) {
    for (; row->op; row++) {
        moth_kernel_options checked = {row->op, run_if_dtype_is_kept, row, row->source};
        if (row->kernel)
            MOTH_TRY(
                moth_kernel_add(context, backend, takes_any_dtype || KEEPS_EVERY_DTYPE ? row : &checked));
    }
    return MOTH_OK;
}

moth_status cpu_add_backend(moth_context *context, moth_backend **backend) {
    cpu_level = choose_level();
    cpu_pairs = choose_pairs();
    loops = BEST_LEVEL(loops);
    return moth_backend_add(context, &(moth_backend_options){.name = "cpu", .describe = describe}, backend);
}

moth_status cpu_add_kernels(moth_context *context, moth_backend *backend) {
    static const moth_kernel_options *const computing[] = {
        cpu_adam_kernels,    cpu_index_kernels,     cpu_matmul_kernels,
        cpu_reduce_kernels,  cpu_order_kernels,     cpu_softmax_kernels,
        cpu_loss_kernels,    cpu_normalize_kernels, cpu_convolution_kernels,
        cpu_pooling_kernels, cpu_attention_kernels, cpu_recurrence_kernels,
        cpu_linalg_kernels,  cpu_fourier_kernels,   NULL};
    MOTH_TRY(add_family(context, backend, cpu_copy_kernels, true));
    MOTH_TRY(add_family(context, backend, cpu_make_kernels, true));
    MOTH_TRY(add_family(context, backend, cpu_quantized_kernels, true));
    for (int i = 0; computing[i]; i++)
        MOTH_TRY(add_family(context, backend, computing[i], false));
#ifndef BUILD_WITHOUT_GRAPHS
    MOTH_TRY(moth_kernel_add(context, backend, &cpu_nest_kernel));
#endif
    return cpu_add_pointwise_kernels(context, backend);
}

typedef struct ranges {
    range_work work;
    const void *data;
    int64_t count, grain;
} ranges;

static void run_range(void *data, int64_t index) {
    const ranges *job = data;
    job->work(job->data, index * job->grain, smaller((index + 1) * job->grain, job->count));
}

void cpu_for_ranges(const moth_call *call, int64_t count, int64_t grain, range_work work, const void *data) {
    if (count > grain)
        moth_call_parallel(call, divide_up(count, grain), run_range, &(ranges){work, data, count, grain});
    else if (count > 0)
        work(data, 0, count);
}

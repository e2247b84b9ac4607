/* Compiling a kernel with NVRTC, keeping it and launching it. */
#include "fuse.cuh"
#include "nvrtc_library.cuh"

#include <cstdio>
#include <cstdlib>
#include <nvrtc.h>

/* The runtime loads compiled code from version 12.8 on. */
#if CUDART_VERSION < 12080

bool nvrtc_is_available() {
    return false;
}

moth_status launch_source(const job &on, const char *, int64_t, const nest_arguments &) {
    return moth_fail(on.call, "fused kernels need CUDA 12.8 or later");
}

#else

/* The very files that the other kernels are compiled from, as text. */
#define EMBED(name, path)                                                                                    \
    asm(".pushsection .rodata\n.hidden " #name "\n" #name ": .incbin \"" path "\"\n.byte 0\n.popsection");
#ifndef __CUDA_ARCH__
EMBED(moth_scalar_text, "backends/common/scalar.h")
EMBED(moth_special_text, "backends/common/special.h")
EMBED(moth_scalar_ops_text, "backends/common/scalar_ops.h")
#endif
extern "C" const char moth_scalar_text[], moth_special_text[], moth_scalar_ops_text[];

namespace {

/* ---- NVRTC ---- */

#ifndef FIND_NVRTC
void *find_nvrtc(const char *function) {
    static void *const library = open_nvrtc(CUDART_VERSION / 1000);
    return library ? dlsym(library, function) : nullptr;
}
#define FIND_NVRTC(function) (decltype(&(function)))find_nvrtc(#function)
#endif

struct compiler {
    decltype(&nvrtcCreateProgram) create = FIND_NVRTC(nvrtcCreateProgram);
    decltype(&nvrtcCompileProgram) compile = FIND_NVRTC(nvrtcCompileProgram);
    decltype(&nvrtcDestroyProgram) destroy = FIND_NVRTC(nvrtcDestroyProgram);
    decltype(&nvrtcGetCUBINSize) cubin_size = FIND_NVRTC(nvrtcGetCUBINSize),
                                 ptx_size = FIND_NVRTC(nvrtcGetPTXSize),
                                 log_size = FIND_NVRTC(nvrtcGetProgramLogSize);
    decltype(&nvrtcGetCUBIN) cubin = FIND_NVRTC(nvrtcGetCUBIN), ptx = FIND_NVRTC(nvrtcGetPTX),
                             log = FIND_NVRTC(nvrtcGetProgramLog);
};

const compiler &nvrtc() {
    static const compiler found;
    return found;
}

/* NVRTC has the functions of the C library, but not its headers. */
#define DEFINED(name) "#define " #name " " MOTH_QUOTE(name) "\n"
const char MATH_TEXT[] = DEFINED(M_SQRT2) DEFINED(M_SQRT1_2) DEFINED(M_2_SQRTPI)
    DEFINED(M_PI) "#define INFINITY __int_as_float(0x7f800000)\n#define NAN __int_as_float(0x7fc00000)\n";
const char INTEGER_TEXT[] =
    "typedef signed char int8_t; typedef unsigned char uint8_t; typedef unsigned short uint16_t;\n"
    "typedef int int32_t; typedef unsigned uint32_t;\n"
    "typedef long long int64_t; typedef unsigned long long uint64_t;\n"
    "#define INT64_MAX 0x7fffffffffffffffLL\n#define INT64_MIN (-INT64_MAX - 1)\n";

moth_status take_text(const job &on, nvrtcProgram program, decltype(&nvrtcGetPTXSize) measure,
                      decltype(&nvrtcGetPTX) get, char **text) {
    size_t size = 0;
    measure(program, &size);
    MOTH_TRY(moth_call_scratch(on.call, (int64_t)size + 1, 1, (void **)text));
    return get(program, *text) == NVRTC_SUCCESS ? MOTH_OK : moth_fail(on.call, "NVRTC gave no result");
}

/* Machine code if NVRTC knows the GPU, and otherwise PTX. As in the other kernels, a product and a sum are
 * rounded separately. */
moth_status compile_program(const job &on, nvrtcProgram program, char **code) {
    cudaDeviceProp properties;
    char target[32];
    MOTH_TRY(on.check(cudaGetDeviceProperties(&properties, on.device.index)));
    snprintf(target, sizeof target, "-arch=sm_%d%d", properties.major, properties.minor);
    const char *options[] = {target, "-std=c++17", "-fmad=false", "-w"};
    nvrtcResult result = nvrtc().compile(program, 4, options);
    if (result == NVRTC_SUCCESS)
        return take_text(on, program, nvrtc().cubin_size, nvrtc().cubin, code);
    options[0] = "-arch=compute_80";
    if (result == NVRTC_ERROR_INVALID_OPTION && nvrtc().compile(program, 4, options) == NVRTC_SUCCESS)
        return take_text(on, program, nvrtc().ptx_size, nvrtc().ptx, code);
    MOTH_TRY(take_text(on, program, nvrtc().log_size, nvrtc().log, code));
    return moth_fail(on.call, "NVRTC could not compile its fused kernel: %s", *code);
}

moth_status compile(const job &on, const char *source, char **code) {
    const char *names[] = {"scalar.h", "special.h", "scalar_ops.h", "math.h", "stdint.h", "string.h"};
    const char *texts[] = {moth_scalar_text, moth_special_text, moth_scalar_ops_text,
                           MATH_TEXT,        INTEGER_TEXT,      ""};
    nvrtcProgram program;
    if (nvrtc().create(&program, source, "nest.cu", 6, texts, names) != NVRTC_SUCCESS)
        return moth_fail_memory(on.call, (int64_t)strlen(source));
    moth_status status = compile_program(on, program, code);
    nvrtc().destroy(&program);
    return status;
}

/* ---- The cache ---- */

enum { MAX_GPUS = 64, CACHED_KERNELS = 256 };

struct cached {
    char *source; /* NULL in a free place */
    cudaLibrary_t library;
    cudaKernel_t kernel;
};

/* Each GPU's are under its lock, with the most recently used first. */
cached caches[MAX_GPUS][CACHED_KERNELS];

moth_status evict(const job &on, cached *old) {
    MOTH_TRY(on.wait()); /* it may be queued */
    on.device.work.forget_graphs();
    MOTH_TRY(on.check(cudaLibraryUnload(old->library)));
    free(old->source);
    old->source = nullptr;
    return MOTH_OK;
}

moth_status fill(const job &on, const char *source, cached *place) {
    char *code = nullptr;
    MOTH_TRY(compile(on, source, &code));
    MOTH_TRY(on.check(cudaLibraryLoadData(&place->library, code, nullptr, nullptr, 0, nullptr, nullptr, 0)));
    moth_status status = on.check(cudaLibraryGetKernel(&place->kernel, place->library, "nest"));
    if (status == MOTH_OK && !(place->source = strdup(source)))
        status = moth_fail_memory(on.call, (int64_t)strlen(source));
    if (status != MOTH_OK)
        failure_of(cudaLibraryUnload(place->library));
    return status;
}

moth_status find_kernel(const job &on, const char *source, cudaKernel_t *kernel) {
    if (on.device.index >= MAX_GPUS)
        return moth_fail(on.call, "fused kernels run on the first %d GPUs only", MAX_GPUS);
    cached *all = caches[on.device.index], *place = all;
    bool known = false;
    while (place->source && !(known = strcmp(place->source, source) == 0) && place < all + CACHED_KERNELS - 1)
        place++;
    if (!known && place->source)
        MOTH_TRY(evict(on, place));
    if (!known)
        MOTH_TRY(fill(on, source, place));
    cached found = *place;
    memmove(all + 1, all, (size_t)(place - all) * sizeof *all);
    all[0] = found;
    *kernel = found.kernel;
    return MOTH_OK;
}

} // namespace

bool nvrtc_is_available() {
    return nvrtc().cubin;
}

moth_status launch_source(const job &on, const char *source, int64_t count, const nest_arguments &arguments) {
    cudaKernel_t kernel = nullptr;
    MOTH_TRY(find_kernel(on, source, &kernel));
    void *words = const_cast<int64_t *>(arguments.words);
    size_t bytes = (size_t)arguments.count * sizeof(int64_t);
    return on.check(on.device.work.launch(
        {kernel, on.blocks_for(divide_up(count, THREADS)), THREADS, 1, &words, &bytes}));
}

#endif

/* A kernel's source goes to the host's compiler, and its code is the path of a shared library. Where the real
 * NVRTC is installed, that must compile it too. */
#include "cuda/fuse/nvrtc_library.cuh"
#include "emulator.h"

#include <emulated_library.h>
#include <nvrtc.h>

#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>
#include <string>
#include <unistd.h>
#include <vector>

extern "C" __attribute__((weak)) void __lsan_disable(), __lsan_enable(); /* NOLINT */

struct emulated_program {
    const char *source;
    std::vector<const char *> headers, names;
    std::string code, log;
};

namespace {

const char BEFORE[] = R"(#include <math.h>
#include <stdint.h>
#include <string.h>
#define __global__
#define __device__
#define __shared__ static
static void (*barrier)();
#define __syncthreads barrier
static struct uint3 { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;
)";

const char AFTER[] = R"(
static void run(const void *given, const uint3 *place, void (*wait)()) {
    barrier = wait;
    threadIdx = place[0], blockIdx = place[1], blockDim = place[2], gridDim = place[3];
    nest(*(const arguments *)given);
}
struct { size_t bytes; void (*run)(const void *, const uint3 *, void (*)()); } typedef entry;
extern "C" { entry emulated_nest = {sizeof(arguments), run}; }
)";

struct entry {
    size_t bytes;
    void (*run)(const void *given, const uint3 *place, void (*barrier)());
};

struct closure {
    const entry *kernel;
    char parameter[emulator::MAX_PARAMETER_BYTES - sizeof(void *)];
};

/* It reads the compiled kernel's entry, which is in host memory. */
UNCHECKED void run_thread(const void *copy) {
    const auto *self = (const closure *)copy;
    const uint3 place[] = {threadIdx, blockIdx, blockDim, gridDim};
    self->kernel->run(self->parameter, place, [] { __syncthreads(); });
}

size_t bind(const void *function, void **arguments, void *room) {
    const auto *kernel = (const entry *)function;
    if (kernel->bytes > sizeof(closure::parameter))
        emulator::fault("a kernel's parameters are too large");
    memcpy(room, &function, sizeof function);
    memcpy((char *)room + offsetof(closure, parameter), arguments[0], kernel->bytes);
    return offsetof(closure, parameter) + kernel->bytes;
}

/* Gives false, and sets the log, if the real NVRTC refuses the program. */
bool suits_real_nvrtc(emulated_program &self, int option_count, const char *const *options) {
    static void *const real = open_nvrtc(CUDART_VERSION / 1000);
    if (!real)
        return true;
#define REAL(function) ((decltype(&(function)))dlsym(real, #function))
    nvrtcProgram program = nullptr;
    size_t size = 0;
    REAL(nvrtcCreateProgram)
    (&program, self.source, "nest.cu", (int)self.names.size(), self.headers.data(), self.names.data());
    nvrtcResult result = REAL(nvrtcCompileProgram)(program, option_count, options);
    REAL(nvrtcGetProgramLogSize)(program, &size);
    self.log.resize(size);
    REAL(nvrtcGetProgramLog)(program, self.log.data());
    REAL(nvrtcDestroyProgram)(&program);
    return result == NVRTC_SUCCESS;
}

/* Only Moth's own headers are put in; the host has the others. */
std::string whole_source(const emulated_program &self) {
    std::string text = self.source;
    for (size_t i = self.names.size(); i-- > 0;) { /* a header includes only those before it */
        std::string line = std::string("#include \"") + self.names[i] + "\"";
        size_t at = text.find(line);
        if (at != std::string::npos)
            text.replace(at, line.size(), self.headers[i]);
    }
    return BEFORE + text + AFTER;
}

nvrtcResult measure(const std::string &text, size_t *size) {
    *size = text.size() + 1;
    return NVRTC_SUCCESS;
}

nvrtcResult copy_out(const std::string &text, char *into) {
    memcpy(into, text.c_str(), text.size() + 1);
    return NVRTC_SUCCESS;
}

} // namespace

bool emulator::has_nvrtc() {
    const char *setting = getenv("MOTH_EMULATE_NVRTC");
    return !setting || strcmp(setting, "0") != 0;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *, int header_count,
                               const char *const *headers, const char *const *header_names) {
    *program = new emulated_program{
        source, {headers, headers + header_count}, {header_names, header_names + header_count}};
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int option_count, const char *const *options) {
    if (__lsan_disable)
        __lsan_disable(); /* the real one never frees its tables */
    bool suits = suits_real_nvrtc(*program, option_count, options);
    if (__lsan_enable)
        __lsan_enable();
    if (!suits)
        return NVRTC_ERROR_COMPILATION;
    program->code = P_tmpdir "/moth-kernel-XXXXXX";
    close(mkstemp(program->code.data()));
    std::string command =
        "c++ -x c++ -std=c++17 -w -shared -fPIC -ffp-contract=off -fsanitize=signed-integer-overflow "
        "-fsanitize-undefined-trap-on-error - -o " +
        program->code;
    FILE *compiler = popen(command.c_str(), "w"); /* NOLINT(cert-env33-c) */
    if (!compiler || fputs(whole_source(*program).c_str(), compiler) < 0 || pclose(compiler) != 0)
        emulator::fault("the host's compiler failed on this kernel:\n%s", program->source);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) {
    delete std::exchange(*program, nullptr);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *size) {
    return measure(program->code, size);
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *code) {
    return copy_out(program->code, code);
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *size) {
    return measure(program->log, size);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log) {
    return copy_out(program->log, log);
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t *library, const void *code, void *, void **, unsigned, void *,
                                void **, unsigned) {
    *library = (cudaLibrary_t)dlopen((const char *)code, RTLD_NOW);
    unlink((const char *)code);
    return *library ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t *kernel, cudaLibrary_t library, const char *name) {
    const void *found = dlsym(library, (std::string("emulated_") + name).c_str());
    *kernel = (cudaKernel_t)emulator::intern({found, bind, run_thread});
    return found ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaLibraryUnload(cudaLibrary_t library) {
    return dlclose(library) == 0 ? cudaSuccess : cudaErrorInvalidValue;
}

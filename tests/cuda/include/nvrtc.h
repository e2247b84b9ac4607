/* A stand-in for NVRTC, which compiles a kernel for the host, and for the functions that load and launch one.
 */
#ifndef MOTH_EMULATED_NVRTC_H
#define MOTH_EMULATED_NVRTC_H

#include <cuda_runtime.h>

/* It is linked in. With MOTH_EMULATE_NVRTC=0, it is as if it were not installed. */
#define FIND_NVRTC(function) (emulator::has_nvrtc() ? &(function) : nullptr)

namespace emulator {
bool has_nvrtc();
}

enum nvrtcResult { NVRTC_SUCCESS = 0, NVRTC_ERROR_INVALID_OPTION = 5, NVRTC_ERROR_COMPILATION = 6 };
using nvrtcProgram = struct emulated_program *;

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *name, int header_count,
                               const char *const *headers, const char *const *header_names);
nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int option_count, const char *const *options);
nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program);
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *size);
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *code);
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *size);
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log);
#define nvrtcGetPTXSize nvrtcGetCUBINSize
#define nvrtcGetPTX nvrtcGetCUBIN

using cudaLibrary_t = struct CUlib_st *;
using cudaKernel_t = struct CUkern_st *;

/* Options are not emulated. A kernel is named `nest`, and has one parameter, of the type `arguments`. */
cudaError_t cudaLibraryLoadData(cudaLibrary_t *library, const void *code, void *, void **, unsigned, void *,
                                void **, unsigned);
cudaError_t cudaLibraryGetKernel(cudaKernel_t *kernel, cudaLibrary_t library, const char *name);
cudaError_t cudaLibraryUnload(cudaLibrary_t library);

#endif

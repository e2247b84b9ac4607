/* Opening NVRTC, which is too large to load with the backend. */
#ifndef MOTH_NVRTC_LIBRARY_CUH
#define MOTH_NVRTC_LIBRARY_CUH

#include <climits>
#include <cstdio>
#include <dlfcn.h>

/* NVRTC opens its builtins by name as it compiles, and the rpath that led to it does not serve that search.
 * So they are opened here, from its folder. Gives NULL without either. */
inline void *open_nvrtc(int major) {
    char folder[PATH_MAX], path[PATH_MAX + 64];
    int minor = 0;
    snprintf(path, sizeof path, "libnvrtc.so.%d", major);
    void *library = dlopen(path, RTLD_NOW);
    if (!library || dlinfo(library, RTLD_DI_ORIGIN, folder) != 0)
        return nullptr;
    ((int (*)(int *, int *))dlsym(library, "nvrtcVersion"))(&major, &minor);
    snprintf(path, sizeof path, "%s/libnvrtc-builtins.so.%d.%d", folder, major, minor);
    return dlopen(path, RTLD_NOW) ? library : nullptr;
}

#endif

/* A library for another version of Moth, which calls a function that this one lacks. */
#include "moth.h"

moth_status moth_kernel_add_2(moth_context *context, moth_backend *backend, const void *options);

static moth_status start(moth_context *context) {
    return moth_kernel_add_2(context, NULL, NULL);
}

MOTH_LIBRARY("mismatched", start);

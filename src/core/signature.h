/* The signatures of typed calls and kernels: "(TENSOR, FLOAT) -> TENSOR". */
#ifndef MOTH_SIGNATURE_H
#define MOTH_SIGNATURE_H

#include "schema.h"

/* Each type is a moth_kind, and MOTH_KIND_NONE stands for VALUE. */
typedef struct signature {
    const char *text;
    unsigned char count, result, args[MAX_ARGS];
} signature;

moth_status signature_parse(moth_context *context, const char *text, signature *parsed);

/* Fails unless the kernel can be given whatever the op takes. */
moth_status signature_check_kernel(moth_context *context, const signature *self, const moth_op *op,
                                   const char *source);

/* Fails unless the op takes whatever the caller can give, and returns what it expects. */
moth_status signature_check_call(moth_context *context, const signature *self, const moth_op *op);

#endif

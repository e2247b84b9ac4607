/* For libFuzzer: defines an op by a schema. See tools/fuzz.mk. */
#include "core/op.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    moth_context *context = moth_context_new();
    char *text = strndup((const char *)bytes, size);
    moth_op *op;
    if (op_define(context, text, 0, &op) != MOTH_OK && !*moth_error(context))
        abort();
    free(text);
    moth_context_free(context);
    return 0;
}

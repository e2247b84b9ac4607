/* A host that loads a native library, and says whether it then has an op. usage: loader LIBRARY OP */
#include <moth.h>

#include <stdio.h>

int main(int argc, char **argv) {
    const moth_op *op;
    moth_context *context = moth_context_new();
    bool found = argc == 3 && moth_load_library(context, argv[1]) == MOTH_OK &&
                 moth_op_find(context, argv[2], &op) == MOTH_OK;
    puts(found ? "found" : moth_error(context));
    moth_context_free(context);
    return 0;
}

/* The Lua modules that are built into the library. tools/embed.c writes the table. */
#ifndef MOTH_SCRIPTS_H
#define MOTH_SCRIPTS_H

#include <stddef.h>

typedef struct script {
    const char *module, *chunk_name;
    const unsigned char *text, *bytecode; /* a size build has no text */
    size_t text_size, bytecode_size;
} script;

/* Ends with an empty row. */
extern const script embedded_scripts[];

#endif

/* The Lua modules that are built into the library. tools/embed.c writes the table. */
#ifndef MOTH_SCRIPTS_H
#define MOTH_SCRIPTS_H

#include "moth.h"

typedef struct script {
    const char *module, *chunk_name;
    const unsigned char *text, *bytecode; /* a size build has no text */
    size_t text_size, bytecode_size;
} script;

/* Ends with an empty row. */
extern const script embedded_scripts[];

/* Opens Moth, and pushes one of its modules. */
int scripts_open(struct lua_State *L, const char *module);

/* Lua seeks luaopen_moth_x_y in moth.so for `require "moth.x.y"`, so a script need not require `moth` first.
 */
#define SCRIPT_OPENER(name, module)                                                                          \
    MOTH_API int luaopen_##name(struct lua_State *L);                                                        \
    int luaopen_##name(struct lua_State *L) {                                                                \
        return scripts_open(L, module);                                                                      \
    }

#endif

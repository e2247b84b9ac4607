/* The Lua modules that are built into the library. tools/embed.c writes the table. */
#ifndef MOTH_SCRIPTS_H
#define MOTH_SCRIPTS_H

#include "moth.h"

/* Bytes, compressed to about half by LZ77, so that the library needs no other to start. A token under
 * PACK_MATCH is followed by that many literal bytes and one more. Any other repeats `token - PACK_MATCH +
 * PACK_SHORTEST` bytes, from the distance that the next two bytes give, the low one first, and which
 * is no less than that count. */
typedef struct packed {
    const unsigned char *tokens;
    size_t size; /* once unpacked */
} packed;

enum { PACK_MATCH = 128, PACK_SHORTEST = 4, PACK_LONGEST = UINT8_MAX - PACK_MATCH + PACK_SHORTEST };

typedef struct script {
    const char *module, *chunk_name;
    packed text, bytecode; /* a size build has no text */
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

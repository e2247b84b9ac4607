/* The Lua modules that are built into the library. tools/embed.c writes the table. */
#ifndef MOTH_SCRIPTS_H
#define MOTH_SCRIPTS_H

#include "moth.h"

/* Bytes, compressed to under half by LZ77, so that the library needs no other to start. A match repeats some
 * bytes, from a distance that is no less than their count. There are three kinds of token:
 *
 *   under PACK_FAR   is followed by that many literal bytes, and one more;
 *   under PACK_NEAR  is a match of `token - PACK_FAR + PACK_SHORTEST`, whose distance follows in two bytes;
 *   any other        has a match's count less PACK_SHORTEST in bits 4 to 6, and the high part of its distance
 * in bits 0 to 3.
 *
 * The byte after a match's token is the low one of the distance. */
enum { PACK_FAR = 32, PACK_NEAR = 128, PACK_SHORTEST = 3 };

typedef struct script {
    const char *module, *chunk_name;
    const unsigned char *tokens;     /* of the bytecode, and then of the text, which repeats its names */
    size_t bytecode_size, text_size; /* once unpacked; a size build has no text */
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

/* usage: embed [--strip] lua/FILE.lua[=GENERATED]...
 * Prints the C source of the table in src/lua/scripts.h. It runs on the machine that builds.
 * --strip leaves out the text, and the bytecode's line numbers and names.
 * `embed --run SCRIPT ARGUMENT...` runs a script instead, as a build may have LuaJIT's library but no
 * `luajit`. */
#include "lua/scripts.h"

#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

static void print_byte(size_t byte, size_t *printed) {
    printf("%zu,%s", byte, ++*printed % 32 ? "" : "\n");
}

enum {
    LONGEST = PACK_NEAR - 1 - PACK_FAR + PACK_SHORTEST,
    LONGEST_NEAR = 7 + PACK_SHORTEST,
    NEAR_REACH = 1 << 12
};

typedef struct match {
    size_t length, distance;
    size_t saved; /* bytes; 0 if there is no match */
} match;

static bool is_near(match found) {
    return found.distance < NEAR_REACH && found.length <= LONGEST_NEAR;
}

/* The earlier match of the bytes from `at` that saves the most. `earlier` links each position to the last one
 * that starts with the same two bytes. */
static match best_match(const unsigned char *bytes, size_t size, size_t at, const size_t *earlier) {
    match best = {0};
    for (size_t from = at < size ? earlier[at] : 0; from && at - (from - 1) <= UINT16_MAX;
         from = earlier[from - 1]) {
        match each = {0, at - (from - 1)};
        while (at + each.length < size && each.length < LONGEST && each.length < each.distance &&
               bytes[from - 1 + each.length] == bytes[at + each.length])
            each.length++;
        size_t cost = is_near(each) ? 2 : 3;
        if (each.length > best.saved + cost)
            best = (match){each.length, each.distance, each.length - cost};
    }
    return best;
}

static void print_match(match found, size_t *printed) {
    size_t extra = found.length - PACK_SHORTEST;
    print_byte(is_near(found) ? PACK_NEAR | extra << 4 | found.distance >> 8 : PACK_FAR + extra, printed);
    print_byte(found.distance & UINT8_MAX, printed);
    if (!is_near(found))
        print_byte(found.distance >> 8, printed);
}

/* Prints the tokens for the bytes from `first` on. They may refer to those before. */
static void print_packed(lua_State *L, const char *text, size_t first, size_t size) {
    const unsigned char *bytes = (const unsigned char *)text;
    size_t *last = memset(lua_newuserdata(L, sizeof *last << 16), 0, sizeof *last << 16);
    size_t *earlier = lua_newuserdata(L, (size + 1) * sizeof *earlier), printed = 0;
    for (size_t at = 0; at < size; at++) { /* a Lua string ends in a zero */
        earlier[at] = last[bytes[at] << 8 | bytes[at + 1]];
        last[bytes[at] << 8 | bytes[at + 1]] = at + 1;
    }
    for (size_t at = first, literals = 0; at < size || literals;) {
        match found = best_match(bytes, size, at, earlier);
        if (found.saved && best_match(bytes, size, at + 1, earlier).saved > found.saved + !literals)
            found.saved = 0; /* a better match starts at the next byte */
        if (literals && (at == size || found.saved || literals == PACK_FAR)) {
            for (print_byte(literals - 1, &printed); literals; literals--)
                print_byte(bytes[at - literals], &printed);
        } else if (found.saved) {
            print_match(found, &printed);
            at += found.length;
        } else {
            at++;
            literals++;
        }
    }
}

/* Pushes the file's text, or gives NULL. */
static const char *push_file(lua_State *L, const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    if (!file)
        return NULL;
    luaL_Buffer text;
    luaL_buffinit(L, &text);
    for (int c; (c = getc(file)) != EOF;)
        luaL_addchar(&text, c);
    luaL_pushresult(&text);
    int failed = ferror(file);
    return fclose(file) == 0 && !failed ? lua_tolstring(L, -1, size) : NULL;
}

/* lua/x/y.lua or lua/x/y/init.lua is the module moth.x.y. */
static const char *push_module(lua_State *L, const char *path) {
    const char *stem = luaL_gsub(L, luaL_gsub(L, path + strlen("lua"), "/init.lua", ""), ".lua", "");
    return lua_pushfstring(L, "moth%s", luaL_gsub(L, stem, "/", "."));
}

static const char *push_name(lua_State *L, const char *argument) {
    lua_pushlstring(L, argument, strcspn(argument, "="));
    return lua_tostring(L, -1);
}

/* Removes indentation and comments, and then the spaces around the punctuation before a line's first string.
 * A step that would change the bytecode is left out. */
static const char SHORTEN[] =
    "local text = ...\n"
    "local function code(of) return string.dump(loadstring(of, '') or loadstring('')) end\n"
    "local function try(short) text = code(short) == code(text) and short or text end\n"
    "try(('\\n' .. text):gsub('\\n +', '\\n'):gsub('\\n%-%-[^\\n]*', '\\n'):sub(2))\n"
    "try(text:gsub(' %-%- [^\\n\"]*', ''))\n"
    "try(text:gsub('\\n[^\\n\"\\']*', function(line)\n"
    "  return (line:gsub(' ?([=~<>,+*/%%{}()]) ?', '%1'))\n"
    "end))\n"
    "return text";

/* Returns NULL, or what went wrong. */
static const char *print_row(lua_State *L, const char *path, bool strip) {
    size_t size;
    const char *text = push_file(L, strchr(path, '=') ? strchr(path, '=') + 1 : path, &size);
    path = push_name(L, path);
    if (!text || strncmp(path, "lua/", 4) != 0)
        return "expected a readable file under lua/";
    const char *chunk_name = lua_pushfstring(L, "=moth/%s", path + 4);
    const char *module = push_module(L, path);
    if (luaL_loadbuffer(L, text, size, chunk_name) != 0)
        return lua_tostring(L, -1);
    lua_getglobal(L, "string");
    lua_getfield(L, -1, "dump");
    lua_pushvalue(L, -3);
    lua_pushboolean(L, strip);
    lua_call(L, 2, 1);
    size_t bytecode_size = lua_objlen(L, -1);
    if (luaL_loadstring(L, SHORTEN) != 0)
        return lua_tostring(L, -1);
    lua_pushlstring(L, text, size);
    lua_call(L, 1, 1);
    lua_concat(L, 2);
    text = lua_tolstring(L, -1, &size);
    printf("{\"%s\", \"%s\", (const unsigned char[]){\n", module, chunk_name);
    print_packed(L, text, 0, bytecode_size);
    if (!strip)
        print_packed(L, text, bytecode_size, size);
    printf("}, %zu, %zu},\n", bytecode_size, strip ? 0 : size - bytecode_size);
    return NULL;
}

/* Whether `text` starts with `start`, which then ends at `end`. */
static bool ends_at(const char *text, const char *start, const char *end) {
    return strncmp(text, start, strlen(start)) == 0 && text + strlen(start) == end;
}

static int run(lua_State *L, const char *path, int count, char **arguments) {
    int failed = luaL_loadfile(L, path) || !lua_checkstack(L, count);
    for (int i = 0; i < count && !failed; i++)
        lua_pushstring(L, arguments[i]);
    if ((failed = failed || lua_pcall(L, count, 0, 0)))
        fprintf(stderr, "%s\n", lua_tostring(L, -1));
    lua_close(L);
    return failed;
}

int main(int argc, char **argv) {
    lua_State *L = luaL_newstate();
    const char *fault = NULL;
    if (!L)
        return 1;
    luaL_openlibs(L);
    if (argc > 2 && strcmp(argv[1], "--run") == 0)
        return run(L, argv[2], argc - 3, argv + 3);
    bool strip = argc > 1 && strcmp(argv[1], "--strip") == 0;
    printf("#include \"lua/scripts.h\"\nconst script embedded_scripts[] = {\n");
    for (int i = 1 + strip; i < argc && !fault; i++) {
        lua_settop(L, 0);
        fault = print_row(L, argv[i], strip);
        if (fault)
            fprintf(stderr, "%s: %s\n", argv[i], fault);
    }
    printf("{0},\n};\n");
    for (int i = 1 + strip; i < argc && !fault; i++) {
        lua_settop(L, 0);
        const char *module = push_module(L, push_name(L, argv[i]));
        const char *first = strchr(module, '.'), *last = strrchr(module, '.');
        if (first &&
            (first == last || ends_at(module, "moth.modes", last) || ends_at(module, "moth.wrappers", last)))
            printf("SCRIPT_OPENER(%s, \"%s\")\n", luaL_gsub(L, module, ".", "_"), module);
    }
    lua_close(L);
    return fault || fflush(stdout) != 0;
}

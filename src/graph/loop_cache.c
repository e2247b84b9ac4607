/* The folder of compiled loops, and the compiler that fills it. See generated.h.
 *
 * An entry is a shared library with a checksum after it. A shell compiles it under a name of this process's,
 * and then renames it, so it gets there whole even if the process has ended, or another does the same. */
#include "base/os.h"
#include "generated.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

const char LOOP_PRELUDE[] =
    "#include <stdint.h>\n"
    "#include <tgmath.h>\n\n"
    "/* A product and a sum are rounded one by one, as Moth's own loops do. */\n"
    "#if defined(__clang__)\n"
    "#pragma STDC FP_CONTRACT OFF\n"
    "#define MOTH_INDEPENDENT _Pragma(\"clang loop vectorize(assume_safety)\")\n"
    "#elif defined(__GNUC__)\n"
    "#pragma GCC optimize(\"O3,fp-contract=off,no-trapping-math\")\n"
    "#define MOTH_INDEPENDENT _Pragma(\"GCC ivdep\")\n"
    "#else\n"
    "#pragma fp_contract(off)\n"
    "#define MOTH_INDEPENDENT __pragma(loop(ivdep))\n"
    "#endif\n"
    "#ifdef __FAST_MATH__\n"
    "#error \"with fast math, these loops would not give the bits of Moth's own\"\n"
    "#endif\n\n"
    "#define MOTH_AT(type, n) ((type *)((char *)at[n] + row * steps[n]))\n"
    "#define MOTH_LOOP(name) void name(int segment, void *const *at, const int64_t *steps, \\\n"
    "                                  const void *numbers, int64_t rows, int64_t count)\n\n";

/* Its arguments are the compiler, its options, the draft's path without an extension, and the entry's path.
 */
#define BUILD                                                                                                \
    "\"$1\" -O3 -fPIC -shared -ffp-contract=off -fno-math-errno -fno-trapping-math $2 \"$3.c\" -o "          \
    "\"$3.so\" -lm"
static const char SCRIPT[] =
    "{ " BUILD " && sum=$(cksum <\"$3.so\") && printf '%-24s' \"$sum\" >>\"$3.so\" && "
    "mv -f \"$3.so\" \"$4\"; rm -f \"$3.so\" \"$3.c\"; } &";

enum { TRAILER_BYTES = 24 };

static void mix(uint64_t *lanes, const char *text) {
    do {
        lanes[0] = (lanes[0] ^ (unsigned char)*text) * UINT64_C(0x9e3779b97f4a7c15);
        lanes[0] ^= lanes[0] >> 29;
        lanes[1] = (lanes[1] + lanes[0] + (unsigned char)*text) * UINT64_C(0xbf58476d1ce4e5b9);
        lanes[1] ^= lanes[1] >> 32;
    } while (*text++);
}

void loop_name_of(char *name, const char *text, const char *more) {
    uint64_t lanes[2] = {0};
    mix(lanes, text);
    mix(lanes, more);
    snprintf(name, LOOP_NAME_BYTES, "%016" PRIx64 "%016" PRIx64, lanes[0], lanes[1]);
}

static char *copy_of(const char *text) {
    char *copy = moth_malloc(strlen(text) + 1);
    return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

bool loop_cache_open(loop_cache *self, const char *compiler) {
    const char *root = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    char folder[PATH_MAX];
    bool has_root = root && *root == '/';
    int length = snprintf(folder, sizeof folder, "%s%s/moth/loops",
                          has_root ? root
                          : home   ? home
                                   : "",
                          has_root ? "" : "/.cache");
    bool has_folder = (has_root || (home && *home == '/')) && length < PATH_MAX - 100;
    *self = (loop_cache){0};
    if (!compiler || !has_folder)
        return true;
    *self = (loop_cache){copy_of(compiler), copy_of(folder)};
    if (self->compiler && self->folder)
        return true;
    loop_cache_close(self);
    return false;
}

void loop_cache_close(loop_cache *self) {
    moth_free(self->compiler);
    moth_free(self->folder);
    *self = (loop_cache){0};
}

/* The CRC of POSIX's cksum, which ends with the length. */
static uint32_t add_to_crc(uint32_t crc, uint32_t byte) {
    crc ^= byte << 24;
    for (int bit = 0; bit < 8; bit++)
        crc = crc << 1 ^ (crc >> 31 ? 0x04c11db7 : 0);
    return crc;
}

/* Loading a library that was cut short would crash the process. */
static bool is_whole(const char *path) {
    FILE *in = fopen(path, "rb");
    if (!in)
        return false;
    long length = fseek(in, 0, SEEK_END) == 0 ? ftell(in) - TRAILER_BYTES : 0;
    bool is_read = length > 0 && fseek(in, 0, SEEK_SET) == 0;
    uint32_t crc = 0;
    for (long i = 0; is_read && i < length; i++)
        crc = add_to_crc(crc, (uint32_t)getc(in) & 0xff);
    for (long rest = length; rest > 0; rest >>= 8)
        crc = add_to_crc(crc, rest & 0xff);
    char sum[2 * TRAILER_BYTES], trailer[TRAILER_BYTES];
    int digits = snprintf(sum, sizeof sum, "%" PRIu32 " %ld ", ~crc, length);
    is_read = is_read && digits <= TRAILER_BYTES && fread(trailer, sizeof trailer, 1, in) == 1;
    return fclose(in) == 0 && is_read && memcmp(sum, trailer, (size_t)digits) == 0;
}

/* An entry depends on how it is built, too. */
static void path_of(char *path, const loop_cache *self, const char *entry, bool is_draft,
                    const char *extension) {
    char name[LOOP_NAME_BYTES], recipe[LOOP_NAME_BYTES];
    loop_name_of(recipe, LOOP_PRELUDE, BUILD);
    loop_name_of(name, entry, recipe);
    if (is_draft)
        snprintf(path, PATH_MAX, "%s/%s-%s%s", self->folder, name, os_process_name(), extension);
    else
        snprintf(path, PATH_MAX, "%s/%s%s", self->folder, name, extension);
}

void *loop_cache_load(const loop_cache *self, const char *entry, moth_loop *function) {
    char path[PATH_MAX];
    path_of(path, self, entry, false, ".so");
    void *library = os_is_private_folder(self->folder) && is_whole(path) ? os_library_open(path) : NULL;
    void *found = library ? os_library_symbol(library, "moth_generated_loop") : NULL;
    if (library && !found)
        os_library_close(library);
    memcpy(function, &found, sizeof *function);
    return found ? library : NULL;
}

bool loop_cache_compile(const loop_cache *self, const char *entry, const char *body, const char *options) {
    char draft[PATH_MAX], target[PATH_MAX];
    os_make_folders(self->folder);
    path_of(target, self, entry, true, ".c");
    FILE *out = os_is_private_folder(self->folder) ? fopen(target, "w") : NULL;
    bool is_written =
        out && fprintf(out, "%sMOTH_LOOP(moth_generated_loop) {\n%s}\n", LOOP_PRELUDE, body) > 0;
    is_written = out && fclose(out) == 0 && is_written;
    path_of(draft, self, entry, true, "");
    path_of(target, self, entry, false, ".so");
    if (is_written && os_run((const char *[]){"/bin/sh", "-c", SCRIPT, "moth", self->compiler, options, draft,
                                              target, NULL}))
        return true;
    path_of(target, self, entry, true, ".c");
    remove(target);
    return false;
}

bool loop_cache_is_compiling(const loop_cache *self, const char *entry) {
    char path[PATH_MAX];
    path_of(path, self, entry, true, ".c");
    return os_exists(path);
}

/* What lua/io needs of C: files, tensors to hold their elements, and libraries' symbols. An error here gives
 * only the cause; Lua adds the file and the tensor. No op is called, so no mode interferes. */
#include "base/os.h"
#include "bridge.h"
#include "core/dtype.h"

#include <math.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "little-endian elements are used as they are");

static int check(lua_State *L, const char *error, int results) {
    return error ? BRIDGE_FAIL(L, bridge_of(L), "%s", error) : results;
}

static int64_t count_at(lua_State *L, int index) {
    return (int64_t)luaL_checknumber(L, index);
}

/* ---- Files ---- */

static int close_file(lua_State *L) {
    file_close(lua_touserdata(L, 1));
    return 0;
}

/* The finalizer serves a coroutine that is dropped while it has a file open. */
static file *push_file(lua_State *L, const char *(*start)(file *, const char *)) {
    const char *path = luaL_checkstring(L, 1);
    file *made = bridge_push_userdata(L, sizeof *made, "moth.File", close_file);
    made->descriptor = -1;
    const char *error = start(made, path);
    if (error)
        file_close(made);
    check(L, error, 0);
    return made;
}

/* open_file(path) returns the file and its size. */
static int open_file(lua_State *L) {
    lua_pushnumber(L, (double)push_file(L, file_open)->size);
    return 2;
}

/* create_file(path) returns a draft and its own path. */
static int create_file(lua_State *L) {
    lua_pushstring(L, push_file(L, file_create)->draft);
    return 2;
}

/* The memory that a void *[1] points to. */
static void *pointer_at(lua_State *L, int index) {
    return *(void *const *)lua_topointer(L, index);
}

/* read_file(file, offset, pointer_box, count) */
static int read_file(lua_State *L) {
    return check(L, file_read(lua_touserdata(L, 1), count_at(L, 2), pointer_at(L, 3), count_at(L, 4)), 0);
}

/* write_file(file, pointer_box, count) */
static int write_file(lua_State *L) {
    return check(L, file_write(lua_touserdata(L, 1), pointer_at(L, 2), count_at(L, 3)), 0);
}

static int finish_file(lua_State *L) {
    return check(L, file_finish(lua_touserdata(L, 1)), 0);
}

static int commit_file(lua_State *L) {
    return check(L, file_commit(lua_touserdata(L, 1)), 0);
}

/* stream_file(file) returns a FILE *, for the caller to close. */
static int stream_file(lua_State *L) {
    FILE *stream = NULL;
    check(L, file_stream(lua_touserdata(L, 1), &stream), 0);
    lua_pushlightuserdata(L, stream);
    return 1;
}

/* real_path(path) returns the absolute path with no symbolic links. */
static int real_path(lua_State *L) {
    char real[PATH_MAX];
    check(L, os_real_path(luaL_checkstring(L, 1), real), 0);
    lua_pushstring(L, real);
    return 1;
}

/* path_exists(path) is false only if there is no such file. */
static int path_exists(lua_State *L) {
    lua_pushboolean(L, os_exists(luaL_checkstring(L, 1)));
    return 1;
}

/* ---- Tensors ---- */

/* Reads a shape, a dtype, and whether the first index varies fastest. */
static layout layout_at(lua_State *L, moth_dtype *dtype) {
    int64_t shape[MOTH_MAX_DIMS], stride = 1, numel;
    int ndim = (int)lua_objlen(L, 1);
    luaL_argcheck(L, ndim <= MOTH_MAX_DIMS && dtype_from_name(luaL_checkstring(L, 2), dtype), 1, "no tensor");
    for (int d = 0; d < ndim; d++, lua_pop(L, 1)) {
        lua_rawgeti(L, 1, d + 1);
        double size = lua_tonumber(L, -1);
        shape[d] = fabs(size) <= MAX_ELEMENTS ? (int64_t)size : INT64_MAX;
    }
    check(L, shape_check(ndim, shape, &numel), 0);
    layout where = layout_contiguous(ndim, shape);
    for (int d = 0; d < ndim && lua_toboolean(L, 3); d++) {
        where.strides[d] = stride;
        stride *= shape[d] ? shape[d] : 1;
    }
    return where;
}

/* Pushes a view of `whole` with the layout `where`. Takes over the reference, which may be NULL. */
static int push_laid_out(lua_State *L, bridge *self, moth_tensor *whole, const layout *where) {
    moth_tensor *view = whole ? tensor_view(self->context->pool, whole, where) : NULL;
    moth_tensor_release(whole);
    if (!view || mode_stacks_update(L, self) != MOTH_OK) {
        moth_tensor_release(view);
        return BRIDGE_FAIL(L, self, "out of memory for %s elements", SHAPE_OF(where));
    }
    return values_push_new(L, self, view);
}

/* host_tensor(shape, dtype, fortran) makes a tensor with its elements unset. */
static int host_tensor(lua_State *L) {
    bridge *self = bridge_of(L);
    moth_dtype dtype = MOTH_BOOL;
    layout where = layout_at(L, &dtype);
    if (memory_needs_pacing(self))
        memory_pace(L, self);
    moth_tensor *whole;
    bool retried = false;
    do
        whole = tensor_new(self->context->pool, device_default(), dtype, where.ndim, where.shape);
    while (!whole && memory_should_retry(L, self, MOTH_NO_MEMORY, &retried));
    return push_laid_out(L, self, whole, &where);
}

/* mapped_tensor(shape, dtype, fortran, file, offset) makes a tensor over a part of the file, or returns
 * nothing if the file cannot be mapped. */
static int mapped_tensor(lua_State *L) {
    bridge *self = bridge_of(L);
    moth_dtype dtype = MOTH_BOOL;
    layout where = layout_at(L, &dtype);
    file *source = lua_touserdata(L, 4);
    int64_t offset = count_at(L, 5);
    if (!source
             ->mapping) { /* each of its pages becomes memory once written, so it counts for the collector */
        self->paced_at -= source->size;
        memory_pace(L, self);
    }
    moth_borrow_options options = {.release = mapping_release};
    char *start = file_map(source, &options.owner);
    if (!start)
        return 0;
    moth_tensor *whole;
    if (moth_tensor_borrow(self->context, start + offset, dtype, where.ndim, where.shape, &options, &whole) !=
        MOTH_OK) {
        mapping_release(options.owner);
        return bridge_raise(L);
    }
    tensor_of(whole)->storage->borrowed = false; /* it is not the host's to revoke */
    return push_laid_out(L, self, whole, &where);
}

static inline uint64_t load_element(const char *at, int size, bool swapped) {
    uint64_t bits = 0;
    memcpy(&bits, at, (size_t)size);
    return swapped ? __builtin_bswap64(bits) >> (64 - 8 * size) : bits;
}

/* Widens in place, from the last element so that none is overwritten unread. Returns the OR of them all. */
static inline uint64_t convert(const moth_tensor *x, int from, int to, bool is_signed, bool swapped) {
    char *data = x->data;
    uint64_t seen = 0, sign = is_signed ? UINT64_C(1) << (8 * from - 1) : 0;
    for (int64_t i = x->numel - 1; i >= 0; i--) {
        uint64_t bits = (load_element(data + i * from, from, swapped) ^ sign) - sign;
        bits = from == 1 ? bits != 0 : bits;
        memcpy(data + i * to, &bits, (size_t)to);
        seen |= bits;
    }
    return seen;
}

/* convert_elements(t, size, signed, swapped) turns the elements of `size` bytes at the start of t's memory
 * into t's own. A single byte is a bool. Returns whether each was below 2^63. */
static int convert_elements(lua_State *L) {
    const moth_tensor *x = &values_check_tensor(L, bridge_of(L), 1, "load")->public;
    int from = (int)count_at(L, 2), to = dtype_size(x->dtype);
    bool is_signed = lua_toboolean(L, 3), swapped = lua_toboolean(L, 4);
    /* constant sizes give each case a loop of its own */
#define CASE(a, b) from == (a) && to == (b) ? convert(x, a, b, is_signed, swapped)
    uint64_t seen = CASE(1, 1) : CASE(2, 2) : CASE(2, 4) : CASE(4, 4) : CASE(4, 8) : CASE(8, 8) : 0;
#undef CASE
    lua_pushboolean(L, seen <= INT64_MAX);
    return 1;
}

/* look_up_elements(t, table) widens the bytes at the start of t's memory to its 16-bit elements, by a
 * uint16_t[256]. */
static int look_up_elements(lua_State *L) {
    const moth_tensor *x = &values_check_tensor(L, bridge_of(L), 1, "load")->public;
    const uint16_t *table = lua_topointer(L, 2);
    uint16_t *wide = x->data;
    for (int64_t i = x->numel - 1; i >= 0; i--)
        wide[i] = table[((const uint8_t *)wide)[i]];
    return 0;
}

/* ---- Libraries ---- */

/* find_symbol(library, name) returns its address, or nil and the reason. The library stays loaded. */
static int find_symbol(lua_State *L) {
    void *library = os_library_open_plugin(luaL_checkstring(L, 1));
    void *address = library ? os_library_symbol(library, luaL_checkstring(L, 2)) : NULL;
    if (address)
        lua_pushlightuserdata(L, address);
    else
        lua_pushnil(L);
    lua_pushstring(L, address ? NULL : os_library_error());
    return 2;
}

const luaL_Reg file_functions[] = {
    {"open_file", open_file},
    {"create_file", create_file},
    {"read_file", read_file},
    {"write_file", write_file},
    {"finish_file", finish_file},
    {"commit_file", commit_file},
    {"stream_file", stream_file},
    {"close_file", close_file},
    {"host_tensor", host_tensor},
    {"mapped_tensor", mapped_tensor},
    {"convert_elements", convert_elements},
    {"look_up_elements", look_up_elements},
    {"real_path", real_path},
    {"path_exists", path_exists},
    {"find_symbol", find_symbol},
    {0},
};

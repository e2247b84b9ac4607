/* Tensors from nested Lua tables, and back. Both directions go through a contiguous CPU tensor: int64 for
 * that dtype, and float64 for the others. */
#include "bridge.h"
#include "core/call.h"
#include "core/dtype.h"

typedef struct filler {
    lua_State *L;
    bridge *bridge;
    const moth_tensor *numbers;
    moth_dtype dtype;
    int64_t filled;
    bool only_booleans, has_int64;
    bool needs_integers; /* an int64 cdata has chosen the dtype */
    int path[MOTH_MAX_DIMS];
} filler;

/* Starts an error about the value at `depth` on the path. */
static moth_status fail_at(const filler *self, int depth) {
    context_report(self->bridge->context, "tensor: data");
    for (int d = 0; d < depth; d++)
        context_explain(self->bridge->context, "[%d]", self->path[d]);
    return MOTH_ERROR;
}

static moth_status reject(const filler *self, int depth, const char *wanted) {
    lua_State *L = self->L;
    bool is_tensor = lua_istable(L, -1) && !values_is_table(L, self->bridge, lua_gettop(L));
    fail_at(self, depth);
    context_explain(self->bridge->context, " must be %s, got %s", wanted,
                    is_tensor                     ? "a tensor; use stack, or clone"
                    : depth < self->numbers->ndim ? luaL_typename(L, -1)
                                                  : values_type_name(L, -1));
    return MOTH_ERROR;
}

static moth_status fill_element(filler *self, int depth) {
    moth_value value = {MOTH_KIND_BOOL, .boolean = lua_toboolean(self->L, -1)};
    if (!values_number(self->L, -1, &value) && !lua_isboolean(self->L, -1))
        return reject(self, depth, "a number or a boolean");
    bool is_int64 = value_is_lua_int64(&value), is_float = value.kind == MOTH_KIND_FLOAT;
    double number =
        is_int64 || value.kind == MOTH_KIND_BOOL ? value_as_number(&value) : lua_tonumber(self->L, -1);
    bool fits = (is_int64 && self->dtype == MOTH_INT64) || dtype_holds(self->dtype, number);
    if (!fits || (self->needs_integers && is_float && number != (double)(int64_t)number)) {
        fail_at(self, depth);
        context_explain(self->bridge->context, " is %.17g, which does not fit in %s", number,
                        moth_dtype_name(self->dtype));
        return MOTH_ERROR;
    }
    self->only_booleans &= value.kind == MOTH_KIND_BOOL;
    self->has_int64 |= is_int64;
    if (self->dtype == MOTH_INT64)
        ((int64_t *)self->numbers->data)[self->filled++] =
            is_float ? (int64_t)number : value_as_integer(&value);
    else
        ((double *)self->numbers->data)[self->filled++] = number;
    return MOTH_OK;
}

/* Takes the elements of the value on top of the stack. */
static moth_status fill(filler *self, int depth) {
    lua_State *L = self->L;
    if (depth == self->numbers->ndim)
        return fill_element(self, depth);
    if (!values_is_table(L, self->bridge, lua_gettop(L)))
        return reject(self, depth, "a list");
    int64_t size = self->numbers->shape[depth], count = count_entries(L, lua_gettop(L));
    if (count != size) {
        fail_at(self, depth);
        if (count != (int64_t)lua_objlen(L, -1))
            context_explain(self->bridge->context, " is not a list: it has a gap, or other keys");
        else
            context_explain(self->bridge->context, " has %d items, but the first list at its depth has %d",
                            (int)count, (int)size);
        return MOTH_ERROR;
    }
    for (int i = 1; i <= size; i++, lua_pop(L, 1)) {
        self->path[depth] = i;
        lua_rawgeti(L, -1, i);
        MOTH_TRY(fill(self, depth + 1));
    }
    return MOTH_OK;
}

/* Whether an empty shape needs too many Lua tables, which max_bytes would not catch. */
static bool is_vast_but_empty(int ndim, const int64_t *shape) {
    int64_t lists = 1;
    for (int d = 0; d < ndim; lists *= shape[d++]) {
        if (shape[d] == 0)
            return lists > 1 << 24;
    }
    return false;
}

/* The shape follows the first item at each depth. */
static moth_status measure(lua_State *L, bridge *self, layout *shape) {
    for (lua_pushvalue(L, 1); values_is_table(L, self, lua_gettop(L));
         lua_rawgeti(L, -1, 1), lua_remove(L, -2)) {
        if (shape->ndim == MOTH_MAX_DIMS)
            return context_fail(self->context, "tensor: data is nested deeper than %d dimensions",
                                MOTH_MAX_DIMS);
        shape->shape[shape->ndim++] = (int64_t)lua_objlen(L, -1);
    }
    int64_t numel;
    const char *error = shape_check(shape->ndim, shape->shape, &numel);
    if (!error && is_vast_but_empty(shape->ndim, shape->shape))
        error = "it has over 2^24 empty lists";
    return error ? context_fail(self->context, "tensor: bad shape %s: %s", SHAPE_OF(shape), error) : MOTH_OK;
}

/* Without a dtype, data that turns out to have an int64 cdata in it is converted again, `as_int64`. */
static moth_status convert(lua_State *L, bridge *self, bool as_int64, moth_value *result) {
    layout shape = {0};
    MOTH_TRY(measure(L, self, &shape));
    const moth_device *host = device_default();
    moth_dtype dtype = as_int64 ? MOTH_INT64 : MOTH_FLOAT32;
    bool chosen = as_int64 || (lua_isstring(L, 2) && dtype_from_name(lua_tostring(L, 2), &dtype));
    moth_tensor *numbers = tensor_new(self->context->pool, host, dtype == MOTH_INT64 ? dtype : MOTH_FLOAT64,
                                      shape.ndim, shape.shape);
    if (!numbers) {
        context_report(self->context, "tensor: out of memory for %s elements", SHAPE_OF(&shape));
        return MOTH_NO_MEMORY;
    }
    filler work = {L, self, numbers, dtype, .only_booleans = numbers->numel > 0, .needs_integers = as_int64};
    lua_pushvalue(L, 1);
    moth_status status = fill(&work, 0);
    moth_value args[] = {
        value_of_tensor(numbers),
        {.kind = MOTH_KIND_DTYPE, .dtype = !chosen && work.only_booleans ? MOTH_BOOL : dtype},
        {.kind = MOTH_KIND_BOOL}};
    bool again = status == MOTH_OK && !chosen && work.has_int64;
    if (status == MOTH_OK && !again)
        status = call_native(self->context, self->to, host->backend, host, args, result);
    moth_tensor_release(numbers);
    return again ? convert(L, self, true, result) : status;
}

/* from_table(data, dtype) */
static int from_table(lua_State *L) {
    bridge *self = bridge_of(L);
    luaL_checkstack(L, 4 * MOTH_MAX_DIMS, "a tensor's dimensions");
    moth_value result;
    moth_status status;
    bool retried = false;
    do {
        status = convert(L, self, false, &result);
        lua_settop(L, 2);
    } while (memory_should_retry(L, self, status, &retried));
    return status == MOTH_OK && values_push(L, self, &result) == MOTH_OK ? 1 : bridge_raise(L);
}

/* Pushes the elements from position `next` on, and gives the position after them. */
static int64_t push_nested(lua_State *L, const moth_tensor *x, int depth, int64_t next, bool booleans) {
    if (depth == x->ndim) {
        if (x->dtype == MOTH_INT64)
            values_push_integer(L, ((const int64_t *)x->data)[next]);
        else if (booleans)
            lua_pushboolean(L, ((const double *)x->data)[next] != 0);
        else
            lua_pushnumber(L, ((const double *)x->data)[next]);
        return next + 1;
    }
    lua_createtable(L, (int)x->shape[depth], 0);
    for (int i = 1; i <= x->shape[depth]; i++) {
        next = push_nested(L, x, depth + 1, next, booleans);
        lua_rawseti(L, -2, i);
    }
    return next;
}

/* to_table(x, as_booleans) returns nothing for a tensor that is not strided, or not on the host. A copy is
 * read, as a finalizer may write or free the tensor meanwhile. The copy has a handle, in case Lua raises. */
static int to_table(lua_State *L) {
    enum { LONGEST_TABLE = 1 << 27 };
    bridge *self = bridge_of(L);
    moth_value numbers;
    moth_status status;
    bool retried = false, booleans = lua_toboolean(L, 2);
    do {
        tensor *given = values_check_elements(L, self, 1, "totable");
        moth_tensor *x = &given->public;
        for (int d = 0; d < x->ndim; d++) {
            if (x->shape[d] > LONGEST_TABLE || is_vast_but_empty(x->ndim, x->shape))
                return BRIDGE_FAIL(L, self, "totable: %s is too large for Lua tables", SHAPE_OF(x));
        }
        if (given->wrapper || x->device != device_default())
            return 0;
        moth_value args[] = {value_of_tensor(x),
                             {MOTH_KIND_DTYPE, .dtype = x->dtype == MOTH_INT64 ? MOTH_INT64 : MOTH_FLOAT64},
                             {MOTH_KIND_BOOL, .boolean = true}};
        status = call_native(self->context, self->to, x->device->backend, x->device, args, &numbers);
    } while (memory_should_retry(L, self, status, &retried));
    bridge_check(L, status);
    double handle = 0;
    values_push_new(L, self, numbers.tensor);
    values_handle(L, self, lua_gettop(L), &handle);
    push_nested(L, numbers.tensor, 0, 0, booleans);
    handles_free(&self->handles, handle_index(handle));
    return 1;
}

/* Lua's `next`, which the compiler cannot inline; see entries.lua. */
static int next_entry(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    lua_settop(L, 2);
    if (lua_next(L, 1))
        return 2;
    lua_pushnil(L);
    return 1;
}

const luaL_Reg table_functions[] = {
    {"from_table", from_table}, {"to_table", to_table}, {"next_entry", next_entry}, {0}};

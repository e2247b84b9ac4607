/* The C half of the Lua binding: the module moth.internal.bridge. The bridge is its state, one per Lua state.
 *
 * A call has two entries. The FFI entry takes numbers and tensor handles, and never touches the Lua state: a
 * callback inside a compiled FFI call would kill the process. The lua_CFunction entry takes any arguments.
 * Either runs a built-in kernel. If a Lua handler is selected, C returns the key, and Lua calls the handler,
 * so no C frame lies under a handler, and handlers can yield. A native library's code may call ops, and so
 * come back to Lua: only the lua_CFunction entry runs it, and reentry.c is the way back. */
#ifndef MOTH_BRIDGE_H
#define MOTH_BRIDGE_H

#include "core/arguments.h"
#include "core/dispatch.h"
#include "core/registry.h"
#include "graph/recorder.h"
#include "handles.h"
#include "vm.h"

#include <lauxlib.h>
#include <lua.h>

/* The upvalues that every function of the module shares. */
#define UP_BRIDGE lua_upvalueindex(1)
#define UP_SHARED lua_upvalueindex(2)         /* the module itself; Lua adds `raise` to it */
#define UP_TENSOR lua_upvalueindex(3)         /* the metatable of tensors */
#define UP_HANDLE_NAME lua_upvalueindex(4)    /* "_handle" */
#define UP_OWNERS lua_upvalueindex(5)         /* weak: from a handle's index to its tensor */
#define UP_HANDLER_TABLES lua_upvalueindex(6) /* weak: from a key's number to its handler table */
#define UP_CALLS lua_upvalueindex(7)          /* from an op's id to the metatable of its calls */
#define UP_MODE_STACKS lua_upvalueindex(8)    /* weak: from a coroutine to its mode stack */
#define UP_EXPORTED lua_upvalueindex(9)       /* weak: from an exported address to its Lua value */
#define UP_PINNED lua_upvalueindex(10)        /* the exported values that native code still holds */
#define UP_BASE_NAME lua_upvalueindex(11)     /* "_base" */
enum { UPVALUES = 11 };

/* Where the Lua registry has the module. */
#define NATIVE_MODULE "moth.internal.bridge"

/* Note [Bare tensors]. The interpreter makes a table for each temporary, and the collector sweeps the host's
 * heap at the pace of those bytes, of which the field `_handle` is almost half. So there a tensor in a scope
 * starts as an empty table, whose address finds its handle. Reading the field sets it. An entry is kept until
 * its tensor is freed, so an empty table that has none is a freed tensor. */
typedef struct bare_tensor {
    const void *table;
    double handle;
} bare_tensor;

enum { BARE_TENSORS = 2048 };

typedef struct bridge {
    script_host host;
    moth_context *context;  /* NULL once the state is closing */
    lua_State *thread;      /* any thread of the state, for querying the collector */
    lua_State *main_thread; /* once it has opened the module, or entered a frame */
    vm vm;
    lua_State *resumed[8]; /* the coroutines from the main thread to the running one; see mode_stacks.c */
    int resumed_count;     /* 0 unless they were traced at the last update; -1 if that failed */
    handles handles;
    int owners_room;    /* in the array part of the table of owners */
    uint32_t unclaimed; /* the slot whose Lua object may not have reached the table of owners yet */
    key **keys;         /* of the script's modes, wrappers and levels, with a reference to each */
    int key_count, key_room, sweep_keys_at;
    const void *tensor_metatable;
    const moth_op *empty, *to;
    const moth_op *pending; /* the op for which the FFI entry has just chosen a script, if it has */
    choice pending_choice;
    int64_t quick_list[MOTH_MAX_DIMS]; /* for the next call by the FFI entry */
    int quick_list_count;
    bool has_quick_list, pending_has_list;
    bool manual_gc;
    int64_t paced_at;    /* the pool's bytes in use when the collector last caught up with them */
    int64_t swept_at;    /* the bytes that the pool had given out when the last cycle ended */
    int64_t graph_bytes; /* of the storages that autograd has watched since the pass before */
    int64_t read_bytes;  /* of those that the rules of the present node have read */
    uint32_t graph_pass; /* `pass`, when that count began */
    unsigned version;    /* the registry_version that Lua last synced with */
    bool catching_up;
    lua_State *calling_thread;      /* the thread whose op native code is running, while no script runs */
    lua_State *guest;               /* the thread that moth_lua_context was last given */
    struct request *request;        /* the argument of `serve` in reentry.c */
    struct list_memory *long_lists; /* of all calls, including those that a Lua error abandoned */
    unsigned raised_at;             /* the context's count of failures, when the last was a Lua error */
    uint32_t pass;                  /* the number of backward passes so far */
    int64_t int64;                  /* passes a value to or from a cdata */
    bool has_compiled;              /* a function, so Lua can take a break */
    bool interprets;                /* the FFI entry is not in use */
    bare_tensor bare[BARE_TENSORS];
} bridge;

/* The functions of the module, by the file that has them. */
extern const luaL_Reg call_functions[], compiled_functions[], loop_functions[], definition_functions[],
    device_functions[], dlpack_functions[], pinning_functions[], file_functions[], generator_functions[],
    graph_functions[], infer_functions[], memory_functions[], table_functions[], tensor_functions[],
    stack_functions[], mode_stack_functions[], library_functions[], meter_functions[], reentry_functions[],
    result_functions[];

/* Raises the context's last error at the script's line. */
int bridge_raise(lua_State *L);
#define BRIDGE_FAIL(L, self, ...) (context_report((self)->context, __VA_ARGS__), bridge_raise(L))
#define BRIDGE_NO_MEMORY(L, self) (context_no_memory((self)->context), bridge_raise(L))

static inline void bridge_check(lua_State *L, moth_status status) {
    if (status != MOTH_OK)
        bridge_raise(L);
}

static inline bridge *bridge_of(lua_State *L) {
    bridge *self = lua_touserdata(L, UP_BRIDGE);
    if (!self->context)
        luaL_error(L, "moth has shut down, as its Lua state is closing");
    return self;
}

/* Gives a tensor its handle, in the open scope, after handles_reserve. The sweep may run before Lua has made
 * the tensor's object, so the slot is marked `unclaimed`. Inside a finalizer, where the collector counts as
 * stopped, the mark is left on the tensor of the interrupted call. */
static inline double bridge_add(bridge *self, moth_tensor *made) {
    double handle = handles_add(&self->handles, made, self->context->blocks.now.scope);
    if (lua_gc(self->thread, LUA_GCISRUNNING, 0))
        self->unclaimed = handle_index(handle);
    return handle;
}

/* bridge_add for an FFI function, which may leave the tensor unowned, and then negates the handle.
 *
 * A small tensor in a scope stays out of the table of owners, so the compiler can do away with the Lua object
 * of a temporary altogether. The collector cannot free such a tensor, so none is made on the way to
 * max_bytes. */
static inline double bridge_add_quickly(bridge *self, moth_tensor *made) {
    enum { UNOWNED_BYTES = 4096 };
    moth_context *context = self->context;
    int64_t limit = context->pool->max_bytes;
    const storage *over = tensor_of(made)->storage;
    bool small = context->blocks.now.scope && over->bytes <= UNOWNED_BYTES &&
                 !(HAS_GRAPHS && over->deferred) && (!limit || pool_in_use(context->pool) < limit / 8);
    double handle = small ? handles_add_unowned(&self->handles, made, context->blocks.now.scope) : 0;
    return handle ? -handle : bridge_add(self, made);
}

/* Each set_ function sets a field of the table on top of the stack. */
static inline void set_string(lua_State *L, const char *field, const char *value) {
    lua_pushstring(L, value);
    lua_setfield(L, -2, field);
}

static inline void set_integer(lua_State *L, const char *field, int value) {
    lua_pushinteger(L, value);
    lua_setfield(L, -2, field);
}

static inline void set_boolean(lua_State *L, const char *field, bool value) {
    lua_pushboolean(L, value);
    lua_setfield(L, -2, field);
}

static inline void set_address(lua_State *L, const char *field, void *value) {
    lua_pushlightuserdata(L, value);
    lua_setfield(L, -2, field);
}

/* Counts the keys of the table at an absolute index. */
static inline int64_t count_entries(lua_State *L, int table) {
    int64_t count = 0;
    for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1))
        count++;
    return count;
}

/* Pushes a zeroed userdata with the metatable of `type`, which bridge_push_finalizer makes on first use. */
void *bridge_push_userdata(lua_State *L, size_t size, const char *type, lua_CFunction finalizer);

/* Pushes four counts, as a lua_CFunction's results. */
static inline int push_counts(lua_State *L, const int64_t counts[4]) {
    for (int i = 0; i < 4; i++)
        lua_pushnumber(L, (double)counts[i]);
    return 4;
}

/* Pushes a new metatable whose finalizer has the bridge as its upvalue; see lua/internal/finalizers.lua. */
void bridge_push_finalizer(lua_State *L, lua_CFunction finalizer);

/* The functions that Lua calls through the FFI. Their C types go to ffi.cast, as text. */
#define FFI_FUNCTIONS(X)                                                                                     \
    X(quick_call, double, void *, int, int, double, double, double, double)                                  \
    X(quick_list, void, void *, int, double, double, double, double, double, double)                         \
    X(enter_pending, double, void *, bool)                                                                   \
    X(may_outlive, bool, void *, double, double)                                                             \
    X(inspect, double, void *, double, int)                                                                  \
    X(data, void *, void *, double)                                                                          \
    X(wrap, double, void *, void *, double, int)                                                             \
    X(hold, void, void *, double, double)                                                                    \
    X(assign, void, void *, double, double)                                                                  \
    X(scratch, bool, void *, bool, bool)                                                                     \
    X(mark_grad, void, void *, double, bool, bool)                                                           \
    X(clock, double, void)
#define DECLARE(name, result, ...) result ffi_##name(__VA_ARGS__);
FFI_FUNCTIONS(DECLARE)
#undef DECLARE

/* The constants of the FFI functions, which Lua gets as `constants`. QUICK_ are the argument kinds, limits
 * and outcomes of ffi_quick_call. ASK_ are the queries of ffi_inspect, and FLAG_ the bits that ASK_FLAGS
 * gives. */
// clang-format off
#define FFI_CONSTANTS(X) \
    X(QUICK_NIL, 0) X(QUICK_TENSOR, 1) X(QUICK_NUMBER, 2) X(QUICK_BOOLEAN, 3) X(QUICK_BOXED, 256) \
    X(QUICK_LIST, 512) X(QUICK_ARGS, 4) X(QUICK_IN_PLACE, 0) X(QUICK_DECLINED, 1) X(QUICK_SCRIPTED, 2) \
    X(QUICK_VIEW, 1) X(QUICK_OBSERVED, 2) X(QUICK_MARKS, 4) X(QUICK_ROUTES, 4) X(QUICK_DEPTHS, 4096) \
    X(ASK_NDIM, 0) X(ASK_NUMEL, -1) X(ASK_DTYPE, -2) X(ASK_VERSION, -3) X(ASK_FLAGS, -4) X(ASK_BACKEND, -5) \
    X(ASK_DEVICE_INDEX, -6) X(ASK_WATCHED_VERSION, -7) X(ASK_OFFSET, -8) X(ASK_STORAGE, -9) \
    X(ASK_SCOPE, -10) X(ASK_SIGNATURE, -11) X(ASK_LINEAGE, -12) X(ASK_OVERLAPS, -13) X(ASK_WANTED, -14) \
    X(ASK_SAVED_VERSION, -15) \
    X(FLAG_CONTIGUOUS, 1) X(FLAG_OUTDATED, 2) X(FLAG_ABOVE_AUTOGRAD, 4) X(FLAG_REVOKED, 8) \
    X(FLAG_HAS_DATA, 16) X(FLAG_UNRECORDED, 32) X(FLAG_EXPOSED, 64) \
    X(FLAG_ALONE, 128) X(FLAG_STRIDED, 256) X(FLAG_LENT, 512)
// clang-format on
#define ENUMERATE(name, value) name = (value),
enum { FFI_CONSTANTS(ENUMERATE) };

/* ---- calls.c ---- */

/* Pushes a frame for the chosen Lua handler or composite, and on the Lua stack: the key's number, the route,
 * the mode stack and its former depth. Fails on runaway recursion. */
moth_status calls_enter_handler(lua_State *L, bridge *self, const moth_op *op, const choice *chosen,
                                bool forwarding);

/* ---- tensors.c ---- */

/* Marks a tensor's history as current. If it was `written`, the other views of its storage become outdated.
 */
void tensors_mark_grad(const bridge *self, tensor *x, bool requires_grad, bool written);

/* ---- values.c ---- */

/* The arguments of a call, read from the Lua stack. */
typedef struct lua_arguments {
    arguments args;
    int origins[MAX_ARGS]; /* where on the stack each came from; 0 if it was not given */
    uint32_t tracers;      /* a bit for each number that was given as a tracer */
    int long_lists, short_lists_used;
    int64_t short_lists[64];
} lua_arguments;

/* Reads and binds the stack from `first` on. In a `boxed` call every argument is positional. It allocates no
 * Lua object, so no finalizer can free a tensor meanwhile. values_free must follow, also after a failure. */
moth_status values_read(lua_State *L, bridge *self, const moth_op *op, int first, bool boxed,
                        lua_arguments *into);
void values_free(bridge *self, lua_arguments *read);
/* Frees the lists of all calls, as the state closes. */
void values_free_all(bridge *self);

/* Fails because an argument that must be a constant was given as a tracer. */
moth_status values_reject_tracer(moth_context *context, const moth_op *op, int arg);

/* Reads a Lua number, or an int64 or uint64 cdata under 2^63. Gives false for any other value. */
bool values_number(lua_State *L, int index, moth_value *number);

/* The type of a value that values_number has refused, for a message. */
const char *values_type_name(lua_State *L, int index);

/* Pushes an integer as a Lua number if that is exact, and otherwise as an int64 cdata. */
void values_push_integer(lua_State *L, int64_t integer);

/* Pushes the boxed call. */
void values_box(lua_State *L, const moth_op *op, const lua_arguments *read);

/* Pushes a native result, and takes over a tensor's reference. Fails only if memory ran out. */
moth_status values_push(lua_State *L, bridge *self, const moth_value *value);

/* Pushes a new tensor as the result of a lua_CFunction. Raises if it is NULL, for want of memory. */
int values_push_new(lua_State *L, bridge *self, moth_tensor *made);

/* As values_push, with room for `fields` fields. With none, it may be bare; see Note [Bare tensors]. */
moth_status values_push_tensor(lua_State *L, bridge *self, moth_tensor *made, int fields);

/* Gives the handle of the table at an absolute index, or else 0, and pushes one value. */
double values_push_handle(lua_State *L, const bridge *self, int index);

/* Whether the value is a tensor, and if so its handle. `index` is absolute. */
bool values_handle(lua_State *L, const bridge *self, int index, double *handle);

/* The live tensor at an absolute index, or NULL. */
static inline moth_tensor *values_tensor(lua_State *L, const bridge *self, int index) {
    double handle = 0;
    return values_handle(L, self, index, &handle) ? handles_get(&self->handles, handle) : NULL;
}

/* Whether the value at an absolute index is a table, and no tensor. */
static inline bool values_is_table(lua_State *L, const bridge *self, int index) {
    return lua_istable(L, index) && !values_handle(L, self, index, &(double){0});
}

/* Converts the value at an absolute index, without a schema. A freed tensor gives a null pointer, and a value
 * that C cannot hold, such as a table, gives an empty MOTH_KIND_SCRIPT. */
moth_value values_convert(lua_State *L, const bridge *self, int index);

/* The live tensor at `index`, or an error that starts with `caller`. */
tensor *values_check_tensor(lua_State *L, bridge *self, int index, const char *caller);

/* Runs what has been deferred, and gives elements to the tensor at `index`. Inside a compiled function, that
 * is a break. It is in graph_compiled.c. */
void compiled_break(lua_State *L, bridge *self, int index, const char *reason);

/* Runs what has been deferred, as the script may be about to release host memory. */
void compiled_end_borrowing(lua_State *L, bridge *self);

/* values_check_tensor, for a function that uses the elements. */
static inline tensor *values_check_elements(lua_State *L, bridge *self, int index, const char *caller) {
    if (recorder_is_involved(self->context))
        compiled_break(L, self, index, caller);
    return values_check_tensor(L, self, index, caller);
}

#define FREED_ADVICE "was freed, by free() or by the end of its scope; return it from the scope, or keep() it"

/* ---- pinning.c ---- */

/* Makes owning copies, for native code, of the values that have been read. */
moth_status pinning_export(lua_State *L, bridge *self, const schema *signature, const lua_arguments *read,
                           moth_value *exported);

/* Pushes a value from native code: the original Lua value, if it was exported. */
moth_status pinning_import(lua_State *L, bridge *self, const moth_value *value);

/* Releases values, and pins what native code has kept of them. It never raises. */
void pinning_release(lua_State *L, bridge *self, moth_value *values, int count);

/* Unpins the values that native code has released. */
void pinning_sweep(lua_State *L, bridge *self);

/* Whether a generator was exported from Lua. */
bool pinning_knows_generator(lua_State *L, moth_generator *stream);

#define OBJECT_METATABLE "moth.Object"

/* NULL if the value is no object. */
moth_object *object_at(lua_State *L, int index);
int pinning_collect_object(lua_State *L);

/* ---- reentry.c ---- */

/* Lets native code reach the state's scripts. */
void reentry_open(bridge *self);

/* Calls an op, or runs its composite, as native code does, and pushes the result or a list of them. */
moth_status reentry_call(lua_State *L, bridge *self, const moth_op *op, const lua_arguments *read,
                         bool decomposing);

/* Pushes a list of a built-in kernel's results, and takes over their references even if it fails. */
moth_status reentry_push_list(lua_State *L, bridge *self, moth_value *results, int count);

/* ---- libraries.c ---- */

static inline bool libraries_have_changed(const bridge *self) {
    return self->version != atomic_load_explicit(&registry_version, memory_order_acquire);
}

/* Syncs Lua with what native code has registered and removed. It may raise. */
void libraries_catch_up(lua_State *L, bridge *self);

/* ---- mode_stacks.c ---- */

/* Whether the blocks are up to date, where some coroutine has frames. Safe under the FFI. */
bool mode_stacks_follow(const bridge *self, lua_State *running);

/* Whether the blocks are up to date with the coroutines. `running` is NULL if that thread is not known. */
static inline bool mode_stacks_are_current(const bridge *self, lua_State *running) {
    const blocks *state = &self->context->blocks;
    return !state->stale && (!state->open || mode_stacks_follow(self, running));
}

moth_status mode_stacks_rebuild(lua_State *L, bridge *self, bool is_running);

/* Brings the blocks up to date, in a lua_CFunction. */
static inline moth_status mode_stacks_update(lua_State *L, bridge *self) {
    return mode_stacks_are_current(self, L) ? MOTH_OK : mode_stacks_rebuild(L, self, true);
}

/* Enters a frame, and pushes the two values that `leave` takes: the mode stack and its former depth. */
moth_status mode_stacks_enter(lua_State *L, bridge *self, const frame *entered);

/* Leaves the frame that the first two values on the stack name. */
void mode_stacks_leave(lua_State *L, bridge *self);

/* ---- memory.c ---- */

enum { PACE_BYTES = 1 << 20 };

static inline bool memory_needs_pacing(const bridge *self) {
    return pool_in_use(self->context->pool) > self->paced_at + PACE_BYTES;
}

void memory_pace(lua_State *L, bridge *self);

/* Has the next op pace the collector, if what a backward pass has released would lower the peak. */
void memory_note_released(bridge *self);

/* Notes that tensors were freed without the collector. */
void memory_note_freed(bridge *self);

/* Runs a full collection, unless the host has taken charge of the collector. Says whether it did. */
bool memory_collect(lua_State *L, bridge *self);

/* context_should_retry, with the collection on the thread `L`. */
bool memory_should_retry(lua_State *L, bridge *self, moth_status status, bool *retried);

/* What is due before an op runs: syncing with native libraries, and pacing the collector. It may raise. */
static inline void bridge_catch_up(lua_State *L, bridge *self) {
    if (libraries_have_changed(self))
        libraries_catch_up(L, self);
    if (memory_needs_pacing(self))
        memory_pace(L, self);
}

/* ---- generators.c ---- */

/* NULL if the value is no generator. */
moth_generator *generator_at(lua_State *L, int index);

/* Pushes a generator that aliases `stream`, until generator_detach makes it a copy. */
void generator_push(lua_State *L, moth_generator *stream);
void generator_detach(lua_State *L, int index);

/* ---- definitions.c ---- */

/* By key_kind, and then NULL. */
extern const char *const key_kind_names[];

const moth_op *check_op(lua_State *L, const bridge *self, int index);

/* Pushes an op's table, with the fields that Lua needs before the op is used. */
void push_op(lua_State *L, const moth_op *op);

moth_backend *check_backend(lua_State *L, int index);

/* By a key's number, compiled Lua finds its handler table faster than C can. */
static inline int64_t key_number(const key *which) {
    return which->serial * (KEY_MODE + 1) + which->kind;
}

static inline void push_key_number(lua_State *L, const key *which) {
    lua_pushnumber(L, (double)key_number(which));
}

static inline key *key_at(lua_State *L, int index) {
    return *(key **)lua_touserdata(L, index);
}

static inline key *optional_key_at(lua_State *L, int index) {
    return lua_isuserdata(L, index) ? key_at(L, index) : NULL;
}

#endif

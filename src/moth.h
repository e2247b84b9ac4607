/* Moth's C interface: contexts, tensors, devices and calls of ops; then what a library adds to Moth.
 *
 * Dimensions and indices in op calls start at 1, and negative ones count from the end. A function that can
 * fail returns a status and leaves the cause in moth_error(). In option structs, zero is the default. */
#ifndef MOTH_H
#define MOTH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MOTH_VERSION "0.5.0"
#define MOTH_MAX_DIMS 8

/* The most stack that a function here needs on the CPU, OpenBLAS included. Lua, a library's handlers and
 * kernels, and the host's callbacks come on top of it. */
#define MOTH_STACK_BYTES 45056

/* Note [Growing options]. moth_config, moth_driver and the structs named *_options may gain fields in any
 * release. So a function that takes one is inline here, and passes the caller's sizeof to the symbol of the
 * same name with `_sized` at its end. Fields that the caller's header lacks take their defaults. Setting one
 * that the library lacks is an error. A new field goes last and is 8 bytes wide, so that it adds no padding,
 * whose bytes may be anything. */

/* MOTH_EXPORT marks what a shared library gives to others, and MOTH_API what Moth gives. On Windows, Moth's
 * own files are compiled with MOTH_BUILDING, as are those that are linked with them statically. All others
 * import from its DLL. */
#if defined(_WIN32)
#define MOTH_EXPORT __declspec(dllexport)
#elif defined(__GNUC__)
#define MOTH_EXPORT __attribute__((visibility("default")))
#else
#define MOTH_EXPORT
#endif

#if defined(_WIN32) && !defined(MOTH_BUILDING)
#define MOTH_API __declspec(dllimport)
#else
#define MOTH_API MOTH_EXPORT
#endif

#if defined(__MINGW32__) && !defined(__clang__)
#define MOTH_PRINTF(text, first) __attribute__((format(gnu_printf, text, first)))
#elif defined(__GNUC__)
#define MOTH_PRINTF(text, first) __attribute__((format(printf, text, first)))
#else
#define MOTH_PRINTF(text, first)
#endif

typedef enum moth_status { MOTH_OK, MOTH_ERROR, MOTH_NO_MEMORY } moth_status;

/* Returns from the calling function unless `expression` gives MOTH_OK. */
#define MOTH_TRY(expression)                                                                                 \
    do {                                                                                                     \
        moth_status moth_tried = (expression);                                                               \
        if (moth_tried != MOTH_OK)                                                                           \
            return moth_tried;                                                                               \
    } while (0)

/* The version of the library that is running, to compare with MOTH_VERSION. */
MOTH_API const char *moth_version(void);

/* ---- Starting and shutting down ---- */

/* Any thread may call these, several at once. They must not call Moth. */
typedef struct moth_allocator {
    /* Gives NULL if there is no memory. `size` is at least 1, and `alignment` a power of two from 16 to 64.
     */
    void *(*allocate)(void *data, size_t size, size_t alignment);
    void (*release)(void *data, void *memory, size_t size);
    void *data;
} moth_allocator;

typedef enum moth_log_level { MOTH_LOG_INFO, MOTH_LOG_WARNING, MOTH_LOG_ERROR } moth_log_level;

typedef struct moth_config {
    moth_allocator allocator; /* of all that Moth's own C code allocates; by default the C library's */
    int64_t max_bytes;        /* the most that Moth holds from it, for all contexts together */
    int threads;              /* the most that one op uses in any context; with 1, no thread starts */
    /* Gets one line, without its end, on any thread. It must not call Moth. Without it, nothing is written.
     */
    void (*log)(void *data, moth_log_level level, const char *message);
    void *log_data;
    /* The host's job system, with which Moth starts no thread. It runs job(work, 0) to job(work, count - 1),
     * and returns once all have. `count` is from 2 to `threads`. No job waits for another to start, so they
     * may run in any order, on any threads, or one after another. Any thread that calls Moth may call it,
     * but no job does. */
    void (*parallel_for)(void *data, int count, void (*job)(void *work, int index), void *work);
    void *parallel_data;
    int64_t deterministic; /* unless it is 0, every context is; see moth_set_deterministic */
} moth_config;

/* Starts Moth, before any other use. `config` may be NULL, which is how the first context starts it
 * otherwise. No other thread may use Moth during this or moth_shutdown. */
static inline moth_status moth_init(const moth_config *config);

/* Removes all registrations, ends Moth's threads, frees all its memory and forgets the configuration. Moth
 * may then start again. No op, key, class, backend or device outlasts it. It fails while a context or a Lua
 * state is open, and, once the registrations have gone, while the host holds a tensor or anything else of
 * Moth's: release that, and call it again. */
MOTH_API moth_status moth_shutdown(void);

/* The C library's functions, on the host's allocator and within its limit. The alignment is 16. */
MOTH_API void *moth_malloc(size_t size);
MOTH_API void *moth_calloc(size_t count, size_t size);
MOTH_API void *moth_realloc(void *memory, size_t size);
MOTH_API void moth_free(void *memory);

/* Sends a line to the host's log. */
MOTH_API void moth_log(moth_log_level level, const char *format, ...) MOTH_PRINTF(2, 3);

/* ---- Contexts ---- */

/* A caller's modes, random generator, settings, memory cache and last error. One thread at a time may use a
 * context; tensors may pass between contexts and threads, and may outlive the context that made them. */
typedef struct moth_context moth_context;

typedef struct moth_memory {
    int64_t tensors;     /* alive */
    int64_t bytes;       /* of their elements on the host, not counting borrowed memory */
    int64_t peak_bytes;  /* the most that `bytes` has been */
    int64_t allocations; /* requests to the host allocator so far */
} moth_memory;

/* Returns NULL if memory ran out. The first call, on whichever thread, starts the library. */
MOTH_API moth_context *moth_context_new(void);
MOTH_API void moth_context_free(moth_context *context);

/* The message of the last failure. It lasts until the context's next call. With NULL, it is that of
 * moth_init, moth_shutdown or moth_open on this thread. */
MOTH_API const char *moth_error(const moth_context *context);

/* The most threads that one op uses; 0 means one for each processor, within a container's CPU quota.
 * moth_config caps this and the next. */
MOTH_API void moth_set_threads(moth_context *context, int threads);
/* Past this many bytes of host memory, an op fails with MOTH_NO_MEMORY; 0 means no limit. */
MOTH_API void moth_set_max_bytes(moth_context *context, int64_t bytes);
/* In a deterministic context an op gives the same bits on every machine, or else fails. Turning that off
 * fails if moth_config has turned it on. */
MOTH_API moth_status moth_set_deterministic(moth_context *context, bool deterministic);
MOTH_API bool moth_is_deterministic(const moth_context *context);
MOTH_API void moth_seed(moth_context *context, uint64_t seed);
MOTH_API moth_memory moth_memory_used(const moth_context *context);
/* Gives back the freed memory that the context has cached, and that of every device in use. */
MOTH_API void moth_empty_cache(moth_context *context);

/* A stream of random numbers, which a random op takes as its argument `generator`, and advances. The caller
 * owns it: {.seed = 7} starts one, and a copy is a checkpoint. */
typedef struct moth_generator {
    uint64_t seed;
    uint64_t position; /* how many elements have been drawn */
} moth_generator;

/* The one that ops draw from if they are given none, and that moth_seed restarts. */
MOTH_API moth_generator *moth_default_generator(moth_context *context);

/* ---- Tensors ---- */

typedef enum moth_dtype {
    MOTH_BOOL,
    MOTH_UINT8,
    MOTH_INT8,
    MOTH_INT32,
    MOTH_INT64,
    MOTH_FLOAT16,
    MOTH_BFLOAT16,
    MOTH_FLOAT32,
    MOTH_FLOAT64
} moth_dtype;

MOTH_API const char *moth_dtype_name(moth_dtype dtype);
MOTH_API int moth_dtype_size(moth_dtype dtype);
MOTH_API bool moth_dtype_is_float(moth_dtype dtype);

typedef struct moth_device moth_device;

/* Only Moth makes tensors, and their fields are read-only. No op but resize_ and resize_as_ changes them. */
typedef struct moth_tensor {
    void *data; /* the first element, in the device's memory; NULL on a device without any */
    const moth_device *device;
    moth_dtype dtype;
    int ndim;
    int64_t numel;
    bool contiguous;
    int64_t shape[MOTH_MAX_DIMS];
    int64_t strides[MOTH_MAX_DIMS]; /* in elements, never negative */
} moth_tensor;

typedef struct moth_borrow_options {
    const int64_t *byte_strides;  /* one for each dimension; NULL for contiguous memory */
    void (*release)(void *owner); /* called once, when no tensor uses the memory; not if the call fails */
    void *owner;
} moth_borrow_options;

/* Makes a tensor over the host's own memory, without a copy. `options` may be NULL. */
static inline moth_status moth_tensor_borrow(moth_context *context, void *data, moth_dtype dtype, int ndim,
                                             const int64_t *shape, const moth_borrow_options *options,
                                             moth_tensor **tensor);

/* Makes every later op on this borrowed memory fail. Each tensor over it must still be released. */
MOTH_API moth_status moth_tensor_revoke(moth_context *context, moth_tensor *tensor);

MOTH_API moth_tensor *moth_tensor_retain(moth_tensor *tensor);
/* Accepts NULL. */
MOTH_API void moth_tensor_release(moth_tensor *tensor);

/* ---- DLPack ---- */

/* The structs of dlpack.h: that of version 1, and the older one. Elements are shared, on cpu or on cuda. */
struct DLManagedTensor;
struct DLManagedTensorVersioned;

/* Each waits for the tensor's device. Whoever gets the struct calls its deleter once, on any thread. */
MOTH_API moth_status moth_tensor_to_dlpack(moth_context *context, moth_tensor *tensor,
                                           struct DLManagedTensor **managed);
MOTH_API moth_status moth_tensor_to_dlpack_versioned(moth_context *context, moth_tensor *tensor,
                                                     struct DLManagedTensorVersioned **managed);

/* Each takes the struct over, unless it fails, and calls its deleter when no tensor uses the memory. Work
 * that writes the elements must have finished. Elements that are marked read-only are copied. */
MOTH_API moth_status moth_tensor_from_dlpack(moth_context *context, struct DLManagedTensor *managed,
                                             moth_tensor **tensor);
MOTH_API moth_status moth_tensor_from_dlpack_versioned(moth_context *context,
                                                       struct DLManagedTensorVersioned *managed,
                                                       moth_tensor **tensor);

/* ---- Devices ---- */

/* A device with memory of its own runs ops in the order of their calls, but later. All contexts share that
 * queue, so a tensor may pass between them as on the host. */

typedef struct moth_device_memory {
    int64_t bytes;          /* of the elements of tensors */
    int64_t peak_bytes;     /* the most that `bytes` has been */
    int64_t reserved_bytes; /* taken from the device, in use or cached */
    int64_t total_bytes;    /* that the device has */
} moth_device_memory;

/* Finds "cpu", "cuda" or "cuda:1", and loads and opens it if that is still to do. It lasts for ever. */
MOTH_API moth_status moth_device_find(moth_context *context, const char *name, const moth_device **device);
MOTH_API const char *moth_device_name(const moth_device *device);
/* The N of "cuda:N", which is 0 for "cuda"; -1 if the device has no memory of its own. */
MOTH_API int moth_device_index(const moth_device *device);
/* All zero if the device has no memory of its own. */
MOTH_API moth_device_memory moth_device_memory_used(const moth_device *device);

/* Waits until the device has run all ops so far, and fails if it has found one of them to be wrong. */
MOTH_API moth_status moth_device_synchronize(moth_context *context, const moth_device *device);

/* Queues later ops on the host's own stream, such as a cudaStream_t, after all ops so far. NULL goes back to
 * the device's default stream, which the host must do before it destroys its own. */
MOTH_API moth_status moth_device_set_stream(moth_context *context, const moth_device *device, void *stream);

/* ---- Calling ops ---- */

typedef enum moth_kind {
    MOTH_KIND_NONE, /* as an argument: the default */
    MOTH_KIND_BOOL,
    MOTH_KIND_INT,
    MOTH_KIND_FLOAT,
    MOTH_KIND_STRING, /* also names a dtype or a device */
    MOTH_KIND_DTYPE,
    MOTH_KIND_DEVICE,
    MOTH_KIND_TENSOR,
    MOTH_KIND_INTS,
    MOTH_KIND_FLOATS,
    MOTH_KIND_TENSORS, /* NULL is "none" in a Tensor?[] */
    MOTH_KIND_SCRIPT,  /* a script's own value, which native code can only pass on */
    MOTH_KIND_GENERATOR,
    MOTH_KIND_OBJECT
} moth_kind;

/* An instance of a library's class. */
typedef struct moth_object moth_object;

typedef struct moth_value {
    moth_kind kind;
    int count; /* of a list. Leave it 0 for a number: Moth marks there the numbers that come from Lua */
    union {
        bool boolean;
        int64_t integer;
        double real;
        const char *string;
        moth_dtype dtype;
        const moth_device *device;
        moth_tensor *tensor;
        const int64_t *integers;
        const double *reals;
        moth_tensor *const *tensors;
        moth_generator *generator;
        moth_object *object;
    };
} moth_value;

/* An argument borrows what it points to, and a result owns it. This makes a value that owns: it retains
 * tensors and objects, and copies lists and strings. */
MOTH_API moth_status moth_value_copy(moth_context *context, const moth_value *value, moth_value *copy);
/* Releases what a result or a copy owns, and leaves MOTH_KIND_NONE. */
MOTH_API void moth_value_release(moth_value *value);

typedef struct moth_op moth_op;

typedef enum moth_tag {
    MOTH_TAG_POINTWISE = 1 << 0,
    MOTH_TAG_REDUCTION = 1 << 1,
    MOTH_TAG_VIEW = 1 << 2,
    MOTH_TAG_INPLACE = 1 << 3, /* follows from the schema */
    MOTH_TAG_FACTORY = 1 << 4,
    MOTH_TAG_RANDOM = 1 << 5,
    MOTH_TAG_DATA_DEPENDENT = 1 << 6,
    MOTH_TAG_ALONG_DIM = 1 << 7, /* it treats each line along its one `dim` apart, and keeps all dimensions */
    MOTH_TAG_DISCRETE = 1 << 8,  /* its results are integers or booleans, and so have no gradient */
    MOTH_TAG_SIDE_EFFECTS = 1 << 9,      /* it must run even if nothing uses its results */
    MOTH_TAG_UNINITIALIZED = 1 << 10,    /* its result may have elements that were never set */
    MOTH_TAG_AUTOCAST_LOW = 1 << 11,     /* under autocast it runs in 16 bits, */
    MOTH_TAG_AUTOCAST_FLOAT32 = 1 << 12, /* in float32, */
    MOTH_TAG_AUTOCAST_WIDEST = 1 << 13,  /* or in the widest dtype among its floats */
    MOTH_TAG_DETERMINISTIC = 1 << 14     /* its kernels give the same bits on every machine */
} moth_tag;

/* Finds "add", "game::damp", or an overload such as "to.device". The op lasts as long as the context. */
MOTH_API moth_status moth_op_find(moth_context *context, const char *name, const moth_op **op);
MOTH_API const char *moth_op_name(const moth_op *op);
MOTH_API const char *moth_op_schema(const moth_op *op);
/* A sum of moth_tag. */
MOTH_API unsigned moth_op_tags(const moth_op *op);
MOTH_API int moth_op_result_count(const moth_op *op);

/* Calls an op on its first `count` arguments, in schema order; the rest take their defaults. `results` has
 * room for each result of the schema. The caller releases them, an in-place op's too. */
MOTH_API moth_status moth_op_call(moth_context *context, const moth_op *op, const moth_value *args, int count,
                                  moth_value *results);

/* ---- Saved graphs ---- */

/* What moth.save wrote to a .mothgraph file. It needs no Lua state. Any context may run it, and several at
 * once, unless it writes to its constants. */
typedef struct moth_graph moth_graph;

typedef struct moth_graph_input {
    const moth_device *device; /* NULL if the input is a number, and then the rest is zero */
    moth_dtype dtype;
    int ndim;
    int64_t shape[MOTH_MAX_DIMS];
    /* NULL for a dimension that must have the size in `shape`. One with a name is dynamic, and `shape` has
     * the size that it was traced with. Those of one name, unless that is empty, must have one size. */
    const char *names[MOTH_MAX_DIMS];
    const char *name; /* of the input itself */
} moth_graph_input;

/* An output is described as an input is. A dimension with a name has the size that the inputs give that name,
 * and one with the empty name varies in some other way. `device` is NULL for a number, a boolean or a string.
 * It is also NULL if the file does not describe the output, and then `ndim` is -1. */
typedef moth_graph_input moth_graph_output;

/* Each reads a graph, from a file or from its bytes, which it does not keep. Unless `device` is NULL, it
 * takes the place of every device in the file. */
MOTH_API moth_status moth_graph_load(moth_context *context, const char *path, const moth_device *device,
                                     moth_graph **graph);
MOTH_API moth_status moth_graph_decode(moth_context *context, const void *bytes, size_t size,
                                       const moth_device *device, moth_graph **graph);
/* Accepts NULL. */
MOTH_API void moth_graph_free(moth_graph *graph);

MOTH_API int moth_graph_input_count(const moth_graph *graph);
MOTH_API int moth_graph_output_count(const moth_graph *graph);
/* Each counts from 0, and gives NULL if there is no such input or output. */
MOTH_API const moth_graph_input *moth_graph_input_at(const moth_graph *graph, int index);
MOTH_API const moth_graph_output *moth_graph_output_at(const moth_graph *graph, int index);
/* Each gives the index of a name, or fails and lists the names that there are. */
MOTH_API moth_status moth_graph_find_input(moth_context *context, const moth_graph *graph, const char *name,
                                           int *index);
MOTH_API moth_status moth_graph_find_output(moth_context *context, const moth_graph *graph, const char *name,
                                            int *index);

/* `outputs` has room for each output. The caller releases them; after a failure there are none. */
MOTH_API moth_status moth_graph_run(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                                    int count, moth_value *outputs);

/* As moth_graph_run, but an item of `outputs` that is a tensor is a buffer: the output's elements are written
 * into it, and the item stays as it is. A buffer has the output's dtype and shape, and any strides and
 * device. It may overlap the inputs, but not another buffer. */
MOTH_API moth_status moth_graph_run_into(moth_context *context, const moth_graph *graph,
                                         const moth_value *inputs, int input_count, moth_value *outputs,
                                         int output_count);

/* moth_graph_run_into in slices of time. moth_graph_begin checks the arguments, and runs nothing. Each
 * moth_graph_advance does one piece of the work, and then more until `seconds` have passed. A piece is an op,
 * a fused kernel or a step of a scan. The run ends when that sets `*done` or fails, at moth_graph_cancel, and
 * with its context. Until then:
 *
 * - The context runs no other graph. It cannot be that of a Lua state.
 * - The graph and the array `outputs` must stay. Only the last slice fills the buffers and the other items.
 * - The run holds its inputs and buffers. Any slice may use the elements of the inputs. If one of those
 *   tensors is revoked or resized, the next slice fails. */
MOTH_API moth_status moth_graph_begin(moth_context *context, const moth_graph *graph,
                                      const moth_value *inputs, int input_count, moth_value *outputs,
                                      int output_count);
MOTH_API moth_status moth_graph_advance(moth_context *context, double seconds, bool *done);
/* Drops what is left of the context's run, if it has one. From an op of that run, it does nothing. */
MOTH_API void moth_graph_cancel(moth_context *context);

/* ---- Generated loops ---- */

/* From now on, this command compiles the process's busiest fused loops in the background, for more speed and
 * the same bits. With NULL, which is the default, Moth starts no process and loads no code. */
MOTH_API moth_status moth_set_compiler(moth_context *context, const char *command);

/* These are for the file that moth.save_loops writes. A loop stays until moth_shutdown. */
typedef void (*moth_loop)(int segment, void *const *registers, const int64_t *steps, const void *numbers,
                          int64_t rows, int64_t count);
MOTH_API moth_status moth_loop_add(moth_context *context, const char *name, moth_loop function);

/* ---- Libraries ---- */

/* Whatever is added serves every context and Lua state. Any thread may add and remove, in any order, while
 * others call ops. A call that fails changes nothing. Names are written in full, as "game::damp".
 *
 * Two options recur. `source` is MOTH_SOURCE, for explain, dump and errors; the string must last for ever.
 * `registration`, unless it is NULL, receives what moth_remove takes. */

#define MOTH_QUOTE_TEXT(text) #text
#define MOTH_QUOTE(macro) MOTH_QUOTE_TEXT(macro)
#define MOTH_SOURCE __FILE__ ":" MOTH_QUOTE(__LINE__)

typedef struct moth_registration {
    uint64_t id;
} moth_registration;

/* Undoes a registration, or all of a library's. Doing so twice is harmless. Ops, keys and classes that were
 * removed stay valid to point at, and their names are free again. */
MOTH_API void moth_remove(moth_registration registration);

typedef struct moth_library_options {
    const char *name; /* the namespace that it owns and defines in; NULL for a fragment, which adds to any */
    moth_status (*start)(moth_context *context);
    const char *source;
    moth_registration *registration;
} moth_library_options;

/* Runs `start`. All that it adds belongs to the library, and is removed if it fails. Other threads wait to
 * add or remove until it returns. */
static inline moth_status moth_library_add(moth_context *context, const moth_library_options *options);

/* Records why a library cannot start, and returns MOTH_ERROR. */
MOTH_API moth_status moth_context_fail(moth_context *context, const char *format, ...) MOTH_PRINTF(2, 3);

/* Changes when a library that was compiled against the last version of this header must be compiled again. */
#define MOTH_ABI 2

/* A shared library has this line once: MOTH_LIBRARY("game", start); */
#ifdef __cplusplus
#define MOTH_LIBRARY(name, start) extern "C" MOTH_LIBRARY_ENTRY(name, start)
#else
#define MOTH_LIBRARY(name, start) MOTH_LIBRARY_ENTRY(name, start)
#endif

/* Opens a shared library and adds it, unless that has been done. A name without a slash is sought beside the
 * file that holds Moth, and then where the system keeps libraries. The library stays loaded. Its calls must
 * reach this copy of Moth, so a program that links libmoth.a needs -rdynamic. */
MOTH_API moth_status moth_load_library(moth_context *context, const char *path);

/* ---- Ops and kernels ---- */

/* What a kernel is given. The op's shape rule has checked the arguments and made the results, contiguous,
 * unless their shape depends on data. In place, the result is the first argument, and it overlaps no other,
 * except that an argument of a pointwise op may have exactly the same elements. Shape rules and handlers are
 * given the same, with the results still to make. */
typedef struct moth_call {
    moth_context *context;
    const moth_op *op;
    const moth_value *args; /* all of them, in schema order */
    int count;
    moth_value *results; /* a list or a string goes in by moth_value_copy */
    moth_dtype dtype;    /* of a built-in pointwise op: what its operands promote to */
    const void *data;    /* as registered with the kernel */
} moth_call;

typedef moth_status (*moth_kernel)(moth_call *call);

/* Records an error that starts with the op's name, and returns MOTH_ERROR. */
MOTH_API moth_status moth_fail(const moth_call *call, const char *format, ...) MOTH_PRINTF(2, 3);
/* Writes what such an error would start with, as in "game.lua:12: gather", for one that is found later. */
MOTH_API void moth_call_origin(const moth_call *call, char *text, size_t size);
/* Fails with MOTH_NO_MEMORY. A kernel that returns that may be run again, once garbage has been freed. */
MOTH_API moth_status moth_fail_memory(const moth_call *call, int64_t bytes);

/* Makes result `index`, counted from 0, with its elements unset. If the schema says that the result is a
 * written argument, it is that argument, which must have this shape and, in a library's op, this dtype. */
MOTH_API moth_status moth_call_output(moth_call *call, int index, moth_dtype dtype, int ndim,
                                      const int64_t *shape);

/* Gives `count` items of `size` bytes of host memory, which last until the kernel returns. */
MOTH_API moth_status moth_call_scratch(moth_call *call, int64_t count, int size, void **memory);

/* Scratch memory on a device, for the work that the kernel queues there. */
MOTH_API moth_status moth_call_device_scratch(moth_call *call, const moth_device *device, int64_t count,
                                              int size, void **memory);

/* Where the results go. An argument is there too, unless it is a 0-d tensor on the host, or the op is copy_.
 */
MOTH_API const moth_device *moth_call_device(const moth_call *call);

/* Claims `count` positions of the call's generator, or else of the context's, and returns the first. */
MOTH_API uint64_t moth_call_random(moth_call *call, int64_t count, uint64_t *seed);

/* Runs task(data, 0) to task(data, count - 1), in any order, on several threads, and waits for them. */
MOTH_API void moth_call_parallel(const moth_call *call, int64_t count,
                                 void (*task)(void *data, int64_t index), void *data);
/* The most tasks that moth_call_parallel runs at once. */
MOTH_API int moth_call_threads(const moth_call *call);

/* The offset into a shape of a dimension that a shape rule has checked. */
static inline int moth_dim_offset(int64_t dim, int ndim) {
    return (int)(dim > 0 ? dim - 1 : dim + (ndim > 0 ? ndim : 1));
}

typedef struct moth_op_options {
    const char *schema; /* "game::damp(Tensor x, float k=0.5) -> Tensor" */
    /* Checks the arguments and makes the results, for every backend; on meta it is all that runs. Without
     * one, each kernel does so itself. Only a data-dependent op's may leave tensors to the kernel. */
    moth_kernel shape_rule;
    unsigned tags;
    const char *source;
    moth_registration *registration;
} moth_op_options;

static inline moth_status moth_op_add(moth_context *context, const moth_op_options *options);

typedef struct moth_backend moth_backend;

/* What MOTH_TYPED_KERNEL defines. */
typedef struct moth_typed_kernel {
    moth_kernel kernel;
    const char *signature;
} moth_typed_kernel;

typedef struct moth_kernel_options {
    const char *op; /* with a namespace, even "core::", it may be defined later, and by a script */
    moth_kernel kernel;
    const void *data;
    const char *source;
    void (*release)(void *data);    /* runs once, when it has been removed and the last call has left it */
    const moth_typed_kernel *typed; /* in place of `kernel` */
    bool fallthrough;               /* in place of `kernel`, for a mode: calls pass it at no cost */
    moth_registration *registration;
} moth_kernel_options;

/* The newest kernel for an op wins. A built-in op's also serves the in-place form that is derived from it. */
static inline moth_status moth_kernel_add(moth_context *context, moth_backend *backend,
                                          const moth_kernel_options *options);

/* ---- Modes, wrappers and handlers ---- */

/* A mode, a wrapper or a backend, as something that gets calls. */
typedef struct moth_key moth_key;

typedef struct moth_key_options {
    const char *name; /* unlike that of any other native key */
    bool wrapper;     /* tensors carry it; otherwise it is a mode */
    const char *source;
    moth_registration *registration;
    moth_key *below; /* a wrapper ranks just under this one: another native wrapper, or autograd */
    bool level;      /* a wrapper ranks as a mode while it is included, and its tensors fail afterwards */
} moth_key_options;

static inline moth_status moth_key_add(moth_context *context, const moth_key_options *options,
                                       moth_key **key);
/* Finds a native mode or wrapper, a backend, or "autograd". It lasts for ever, and serves every context. */
MOTH_API moth_status moth_key_find(moth_context *context, const char *name, moth_key **key);

/* A handler runs in place of the shape rule and the kernel, and mostly calls ops. While it runs, the included
 * keys at or above its own are off. The newest wins. Without an op, it is the key's fallback. Without a key,
 * it is the op's composite, which serves every key that has no handler, fallback or kernel. */
static inline moth_status moth_handler_add(moth_context *context, moth_key *key,
                                           const moth_kernel_options *options);

/* Each runs `body` with a mode, a wrapper or autograd included, or excluded, in this context. */
MOTH_API moth_status moth_with(moth_context *context, moth_key *key,
                               moth_status (*body)(moth_context *context, void *data), void *data);
MOTH_API moth_status moth_without(moth_context *context, moth_key *key,
                                  moth_status (*body)(moth_context *context, void *data), void *data);

/* For a handler: makes the results by calling the op again, which chooses keys afresh. */
MOTH_API moth_status moth_call_forward(moth_call *call);
/* Sets the results by running the op's composite, whose ops start again at the handler's key. */
MOTH_API moth_status moth_call_decompose(moth_call *call);
/* For a wrapper's handler: replaces its tensors among the arguments by their inner ones. */
MOTH_API moth_status moth_call_unwrap(moth_call *call);
/* For a wrapper's handler: wraps each tensor among the results, with no data. */
MOTH_API moth_status moth_call_wrap(moth_call *call);

typedef struct moth_wrap_options {
    void *data;                  /* the wrapper's own state for this tensor */
    void (*release)(void *data); /* called once, when the tensor has gone; not if the call fails */
} moth_wrap_options;

/* Makes a tensor of a wrapper, which retains `inner` and has its shape, dtype and device. `options` may be
 * NULL. */
static inline moth_status moth_tensor_wrap(moth_context *context, moth_key *wrapper, moth_tensor *inner,
                                           const moth_wrap_options *options, moth_tensor **tensor);
/* Gives the inner tensor, borrowed; sets `*data` unless `data` is NULL. Gives NULL if the tensor is not the
 * wrapper's. */
MOTH_API moth_tensor *moth_tensor_unwrap(const moth_tensor *tensor, const moth_key *wrapper, void **data);

/* ---- Classes ---- */

/* A class's name is a type in schemas. The ops of its namespace that take it first are its methods. */
typedef struct moth_class moth_class;

typedef struct moth_class_options {
    const char *name;            /* "game::Grid" */
    void (*release)(void *data); /* called once for each object, when its last reference goes */
    const char *source;
    moth_registration *registration;
} moth_class_options;

static inline moth_status moth_class_add(moth_context *context, const moth_class_options *options,
                                         moth_class **type);

/* Makes a value of MOTH_KIND_OBJECT that owns `data`, unless it fails. Values count its references. */
MOTH_API moth_status moth_object_new(moth_context *context, const moth_class *type, void *data,
                                     moth_value *value);
/* Gives NULL for NULL, which is none. */
MOTH_API void *moth_object_data(const moth_object *object);

/* ---- Backends ---- */

typedef struct moth_backend_options {
    const char *name; /* also the name of its device; the string must outlive the library */
    bool shapes_only; /* its tensors have no elements, and the shape rules are its kernels */
    /* Runs when the device is first asked for, and again until it succeeds. Returns NULL, or why it failed.
     */
    const char *(*load)(void);
    /* Returns a line about the hardware and the libraries in use. */
    const char *(*describe)(void);
    const char *source;
    moth_registration *registration;
} moth_backend_options;

/* Adds a backend, which outranks those before it, and is on host memory until it gets a driver. */
static inline moth_status moth_backend_add(moth_context *context, const moth_backend_options *options,
                                           moth_backend **backend);

MOTH_API moth_status moth_backend_find(moth_context *context, const char *name, moth_backend **backend);

/* The devices of a backend that has memory of its own. Any thread may call these at any time. Those that give
 * a string give NULL, or why they failed. Only `allocate` and `release` are needed. */
typedef struct moth_driver {
    int device_count; /* 0 means one */
    /* Runs before a device's first use, and again until it succeeds. */
    const char *(*open)(int device);
    /* The name of the hardware. */
    const char *(*describe)(int device);
    /* NULL if memory ran out. `bytes` is at least 1. Queued work may still be using what is released. */
    void *(*allocate)(int device, int64_t bytes);
    void (*release)(int device, void *data, int64_t bytes);
    moth_device_memory (*memory_used)(int device);
    const char *(*synchronize)(int device);
    const char *(*set_stream)(int device, void *stream);
    /* An event marks a point in the queue. Measuring waits until both have been reached. */
    const char *(*event_record)(int device, void **event);
    const char *(*event_measure)(int device, void *first, void *last, double *seconds);
    void (*event_free)(int device, void *event);
    /* Gives back the released memory that the driver has cached. It may be NULL. */
    void (*empty_cache)(int device);
} moth_driver;

/* Gives a backend its devices, once, before any thread uses it. */
static inline moth_status moth_backend_set_driver(moth_context *context, moth_backend *backend,
                                                  const moth_driver *driver);

/* Makes a backend one of tensors with a layout of its own, such as "sparse_coo", once, before any thread uses
 * it. It is then no device. It gets each call with one of its tensors, and no op serves it unasked but the
 * composites. A shape rule makes strided results, so it makes its own tensors in handlers. The string must
 * last for ever. */
MOTH_API moth_status moth_backend_set_layout(moth_context *context, moth_backend *backend,
                                             const char *layout);

/* Makes a tensor of such a backend, whose key moth_key_find gives. It retains `elements`, a strided tensor,
 * and has its dtype, device and count of writes, but no `data` or `strides`. moth_tensor_unwrap gives back
 * `elements` and the data of `options`, which may be NULL. */
static inline moth_status moth_tensor_pack(moth_context *context, moth_key *backend, moth_tensor *elements,
                                           int ndim, const int64_t *shape, const moth_wrap_options *options,
                                           moth_tensor **tensor);
/* The layout of its backend, or "strided". */
MOTH_API const char *moth_tensor_layout(const moth_tensor *tensor);

/* ---- Typed calls and kernels ---- */

/* A signature lists from one to eight C types, by the last word of their moth_kind: TENSOR is moth_tensor *,
 * INT is int64_t, FLOAT is double, and so on. A list is two parameters, its items and their count. A null
 * pointer is none. VALUE is a moth_value, and suits any type. A signature that does not suit the op's schema
 * is an error that shows both. */

/* Defines a function that calls an op, and looks it up only once. Arguments with defaults may be left off the
 * end. The result is a TENSOR, BOOL, INT or FLOAT, or else VALUE, for an array of all results.
 *
 *     MOTH_TYPED_CALL(scale, "mul", TENSOR, TENSOR, FLOAT)
 *     moth_status scale(moth_context *context, moth_tensor *x, double k, moth_tensor **result); */
#define MOTH_TYPED_CALL(name, op, result, ...)                                                               \
    static inline moth_status name(moth_context *context MOTH_EACH(MOTH_DECLARE, __VA_ARGS__),               \
                                   MOTH_TYPE_##result(MOTH_RESULT, 0) out) {                                 \
        static moth_typed_op typed = {op, "(" #__VA_ARGS__ ") -> " #result, NULL};                           \
        moth_value args[8];                                                                                  \
        MOTH_EACH(MOTH_BOX, __VA_ARGS__)                                                                     \
        return moth_typed_call(context, &typed, args, out);                                                  \
    }

/* Defines a moth_typed_kernel, for a function that takes the call and then each argument of the op.
 *
 *     moth_status damp(moth_call *call, moth_tensor *x, double k);
 *     MOTH_TYPED_KERNEL(typed_damp, damp, TENSOR, FLOAT); */
#define MOTH_TYPED_KERNEL(name, function, ...)                                                               \
    static moth_status name##_boxed(moth_call *call) {                                                       \
        typedef moth_status (*moth_function)(moth_call * MOTH_EACH(MOTH_DECLARE, __VA_ARGS__));              \
        MOTH_CHECK_FUNCTION(function, #function " does not take (moth_call *, " #__VA_ARGS__ ")");           \
        return function(call MOTH_EACH(MOTH_UNBOX, __VA_ARGS__));                                            \
    }                                                                                                        \
    static const moth_typed_kernel name = {name##_boxed, "(" #__VA_ARGS__ ")"}

/* The handle behind MOTH_TYPED_CALL. Threads may share one. */
typedef struct moth_typed_op {
    const char *name;
    const char *signature; /* "(TENSOR, FLOAT) -> TENSOR" */
    const void *found;     /* Moth's own; it starts as NULL */
} moth_typed_op;

MOTH_API moth_status moth_typed_call(moth_context *context, moth_typed_op *op, const moth_value *args,
                                     void *result);

/* ---- Lua ---- */

struct lua_State;

/* Opens the module `moth` and leaves it on the stack. Only these functions need LuaJIT to be linked. */
MOTH_API int luaopen_moth(struct lua_State *L);

/* Opens Moth for a host: it never raises, leaves the stack as it was, and has `require` find the module. It
 * needs no file. The state must have the standard libraries open; lua_close ends its part of Moth. */
MOTH_API moth_status moth_open(struct lua_State *L);

/* The state's own context, or NULL if the module is not open. Calls on it also reach the state's ops, modes,
 * wrappers and kernels, which run on `L` in protected mode, and cannot yield. Ask for it in each C function
 * that Lua calls, and never use it in one that the FFI calls. */
MOTH_API moth_context *moth_lua_context(struct lua_State *L);

/* Gives a new reference to the tensor at `index`. These two leave their errors in the state's context. */
MOTH_API moth_status moth_lua_to_tensor(struct lua_State *L, int index, moth_tensor **tensor);
/* Pushes a tensor, which the caller still has to release. */
MOTH_API moth_status moth_lua_push_tensor(struct lua_State *L, moth_tensor *tensor);

/* ---- The functions that take options; see Note [Growing options] ---- */

MOTH_API moth_status moth_init_sized(const moth_config *config, size_t size);
static inline moth_status moth_init(const moth_config *config) {
    return moth_init_sized(config, sizeof *config);
}

MOTH_API moth_status moth_tensor_borrow_sized(moth_context *context, void *data, moth_dtype dtype, int ndim,
                                              const int64_t *shape, const moth_borrow_options *options,
                                              size_t size, moth_tensor **tensor);
static inline moth_status moth_tensor_borrow(moth_context *context, void *data, moth_dtype dtype, int ndim,
                                             const int64_t *shape, const moth_borrow_options *options,
                                             moth_tensor **tensor) {
    return moth_tensor_borrow_sized(context, data, dtype, ndim, shape, options, sizeof *options, tensor);
}

MOTH_API moth_status moth_library_add_sized(moth_context *context, const moth_library_options *options,
                                            size_t size);
static inline moth_status moth_library_add(moth_context *context, const moth_library_options *options) {
    return moth_library_add_sized(context, options, sizeof *options);
}

MOTH_API moth_status moth_op_add_sized(moth_context *context, const moth_op_options *options, size_t size);
static inline moth_status moth_op_add(moth_context *context, const moth_op_options *options) {
    return moth_op_add_sized(context, options, sizeof *options);
}

MOTH_API moth_status moth_kernel_add_sized(moth_context *context, moth_backend *backend,
                                           const moth_kernel_options *options, size_t size);
static inline moth_status moth_kernel_add(moth_context *context, moth_backend *backend,
                                          const moth_kernel_options *options) {
    return moth_kernel_add_sized(context, backend, options, sizeof *options);
}

MOTH_API moth_status moth_key_add_sized(moth_context *context, const moth_key_options *options, size_t size,
                                        moth_key **key);
static inline moth_status moth_key_add(moth_context *context, const moth_key_options *options,
                                       moth_key **key) {
    return moth_key_add_sized(context, options, sizeof *options, key);
}

MOTH_API moth_status moth_handler_add_sized(moth_context *context, moth_key *key,
                                            const moth_kernel_options *options, size_t size);
static inline moth_status moth_handler_add(moth_context *context, moth_key *key,
                                           const moth_kernel_options *options) {
    return moth_handler_add_sized(context, key, options, sizeof *options);
}

MOTH_API moth_status moth_tensor_wrap_sized(moth_context *context, moth_key *wrapper, moth_tensor *inner,
                                            const moth_wrap_options *options, size_t size,
                                            moth_tensor **tensor);
static inline moth_status moth_tensor_wrap(moth_context *context, moth_key *wrapper, moth_tensor *inner,
                                           const moth_wrap_options *options, moth_tensor **tensor) {
    return moth_tensor_wrap_sized(context, wrapper, inner, options, sizeof *options, tensor);
}

MOTH_API moth_status moth_class_add_sized(moth_context *context, const moth_class_options *options,
                                          size_t size, moth_class **type);
static inline moth_status moth_class_add(moth_context *context, const moth_class_options *options,
                                         moth_class **type) {
    return moth_class_add_sized(context, options, sizeof *options, type);
}

MOTH_API moth_status moth_backend_add_sized(moth_context *context, const moth_backend_options *options,
                                            size_t size, moth_backend **backend);
static inline moth_status moth_backend_add(moth_context *context, const moth_backend_options *options,
                                           moth_backend **backend) {
    return moth_backend_add_sized(context, options, sizeof *options, backend);
}

MOTH_API moth_status moth_backend_set_driver_sized(moth_context *context, moth_backend *backend,
                                                   const moth_driver *driver, size_t size);
static inline moth_status moth_backend_set_driver(moth_context *context, moth_backend *backend,
                                                  const moth_driver *driver) {
    return moth_backend_set_driver_sized(context, backend, driver, sizeof *driver);
}

MOTH_API moth_status moth_tensor_pack_sized(moth_context *context, moth_key *backend, moth_tensor *elements,
                                            int ndim, const int64_t *shape, const moth_wrap_options *options,
                                            size_t size, moth_tensor **tensor);
static inline moth_status moth_tensor_pack(moth_context *context, moth_key *backend, moth_tensor *elements,
                                           int ndim, const int64_t *shape, const moth_wrap_options *options,
                                           moth_tensor **tensor) {
    return moth_tensor_pack_sized(context, backend, elements, ndim, shape, options, sizeof *options, tensor);
}

/* ---- The workings of the macros above, which may change ---- */

typedef struct moth_library_entry {
    int abi;                      /* first in every version */
    const char *(*version)(void); /* moth_version, in the copy of Moth that the library's calls reach */
    size_t size;                  /* of `options` */
    moth_library_options options;
} moth_library_entry;

#define MOTH_LIBRARY_ENTRY(name, start)                                                                      \
    MOTH_EXPORT const moth_library_entry moth_library_main = {                                               \
        MOTH_ABI, moth_version, sizeof(moth_library_options), {name, start, MOTH_SOURCE, NULL}}

/* C would only warn of a function that takes other types, and then convert the arguments. */
#ifdef __cplusplus
#define MOTH_CHECK_FUNCTION(function, message) (void)static_cast<moth_function>(function)
#else
#define MOTH_CHECK_FUNCTION(function, message)                                                               \
    _Static_assert(_Generic((function), moth_function : 1, default : 0), message)
#endif

/* clang-format off */
#define MOTH_TYPE_BOOL(X, i)      X##_NUMBER(i, bool, boolean, MOTH_KIND_BOOL)
#define MOTH_TYPE_INT(X, i)       X##_NUMBER(i, int64_t, integer, MOTH_KIND_INT)
#define MOTH_TYPE_FLOAT(X, i)     X##_NUMBER(i, double, real, MOTH_KIND_FLOAT)
#define MOTH_TYPE_DTYPE(X, i)     X##_NUMBER(i, moth_dtype, dtype, MOTH_KIND_DTYPE)
#define MOTH_TYPE_STRING(X, i)    X##_POINTER(i, const char *, string, MOTH_KIND_STRING)
#define MOTH_TYPE_DEVICE(X, i)    X##_POINTER(i, const moth_device *, device, MOTH_KIND_DEVICE)
#define MOTH_TYPE_TENSOR(X, i)    X##_POINTER(i, moth_tensor *, tensor, MOTH_KIND_TENSOR)
#define MOTH_TYPE_GENERATOR(X, i) X##_POINTER(i, moth_generator *, generator, MOTH_KIND_GENERATOR)
#define MOTH_TYPE_OBJECT(X, i)    X##_POINTER(i, moth_object *, object, MOTH_KIND_OBJECT)
#define MOTH_TYPE_INTS(X, i)      X##_LIST(i, const int64_t *, integers, MOTH_KIND_INTS)
#define MOTH_TYPE_FLOATS(X, i)    X##_LIST(i, const double *, reals, MOTH_KIND_FLOATS)
#define MOTH_TYPE_TENSORS(X, i)   X##_LIST(i, moth_tensor *const *, tensors, MOTH_KIND_TENSORS)
#define MOTH_TYPE_VALUE(X, i)     X##_VALUE(i)

/* NOLINTBEGIN(bugprone-macro-parentheses): `type` is a type */
#define MOTH_DECLARE_NUMBER(i, type, field, k)  , type arg##i
#define MOTH_DECLARE_POINTER(i, type, field, k) , type arg##i
#define MOTH_DECLARE_LIST(i, type, field, k)    , type arg##i, int count##i
#define MOTH_DECLARE_VALUE(i)                   , moth_value arg##i
#define MOTH_RESULT_NUMBER(i, type, field, k)   type *
#define MOTH_RESULT_POINTER(i, type, field, k)  type *
#define MOTH_RESULT_VALUE(i)                    moth_value *
/* NOLINTEND(bugprone-macro-parentheses) */
#define MOTH_BOX_NUMBER(i, type, field, k)      args[i].kind = (k), args[i].count = 0, args[i].field = arg##i;
#define MOTH_BOX_POINTER(i, type, field, k)     MOTH_BOX_NUMBER(i, type, field, arg##i ? (k) : MOTH_KIND_NONE)
#define MOTH_BOX_LIST(i, type, field, k)        args[i].kind = (k), args[i].count = count##i, args[i].field = arg##i;
#define MOTH_BOX_VALUE(i)                       args[i] = arg##i;
#define MOTH_UNBOX_NUMBER(i, type, field, k)    , call->args[i].field
#define MOTH_UNBOX_POINTER(i, type, field, k)   , call->args[i].field
#define MOTH_UNBOX_LIST(i, type, field, k)      , call->args[i].field, call->args[i].count
#define MOTH_UNBOX_VALUE(i)                     , call->args[i]

#define MOTH_EACH_1(X, a)                      MOTH_TYPE_##a(X, 0)
#define MOTH_EACH_2(X, a, b)                   MOTH_EACH_1(X, a) MOTH_TYPE_##b(X, 1)
#define MOTH_EACH_3(X, a, b, c)                MOTH_EACH_2(X, a, b) MOTH_TYPE_##c(X, 2)
#define MOTH_EACH_4(X, a, b, c, d)             MOTH_EACH_3(X, a, b, c) MOTH_TYPE_##d(X, 3)
#define MOTH_EACH_5(X, a, b, c, d, e)          MOTH_EACH_4(X, a, b, c, d) MOTH_TYPE_##e(X, 4)
#define MOTH_EACH_6(X, a, b, c, d, e, f)       MOTH_EACH_5(X, a, b, c, d, e) MOTH_TYPE_##f(X, 5)
#define MOTH_EACH_7(X, a, b, c, d, e, f, g)    MOTH_EACH_6(X, a, b, c, d, e, f) MOTH_TYPE_##g(X, 6)
#define MOTH_EACH_8(X, a, b, c, d, e, f, g, h) MOTH_EACH_7(X, a, b, c, d, e, f, g) MOTH_TYPE_##h(X, 7)
#define MOTH_EACH_N(a, b, c, d, e, f, g, h, n, ...) MOTH_EACH_##n
#define MOTH_EACH(X, ...) MOTH_EACH_N(__VA_ARGS__, 8, 7, 6, 5, 4, 3, 2, 1, 0)(X, __VA_ARGS__)
/* clang-format on */

#ifdef __cplusplus
}
#endif

#endif

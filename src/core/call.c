#include "call.h"

#include "base/threads.h"
#include "context.h"
#include "dtype.h"
#include "handler.h"
#include "snapshot.h"

#include <stdio.h>
#include <string.h>

/* Scratch memory, or a tensor, that lasts until the call ends. Scratch memory follows this header. */
typedef struct temporary {
    _Alignas(64) struct temporary *next;
    moth_tensor *tensor;
    int64_t bytes;
} temporary;

const moth_device *moth_call_device(const moth_call *call) {
    return running(call)->device;
}

void call_replace(moth_call *call, int index, moth_value value) {
    running(call)->args[index] = value;
}

static temporary *add_temporary(moth_call *call, int64_t bytes) {
    temporary *added = pool_take(call->context->pool, sizeof *added + (size_t)bytes, (charge){0, bytes});
    if (added) {
        *added = (temporary){.next = running(call)->temporaries, .bytes = bytes};
        running(call)->temporaries = added;
    }
    return added;
}

void moth_call_origin(const moth_call *call, char *text, size_t size) {
    script_host *host = call->context->locator;
    size_t used = host ? (size_t)host->locate(host, text, size) : 0;
    if (used < size)
        snprintf(text + used, size - used, "%s", call->op->name);
}

/* moth_fail_memory, in a form where a static analyser sees that the result is never MOTH_OK. */
static moth_status fail_memory(const moth_call *call, int64_t bytes) {
    moth_fail_memory(call, bytes);
    return MOTH_NO_MEMORY;
}

moth_status moth_call_scratch(moth_call *call, int64_t count, int size, void **memory) {
    int64_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes < 0)
        return fail_memory(call, INT64_MAX);
    temporary *added = add_temporary(call, bytes);
    if (!added)
        return fail_memory(call, bytes);
    *memory = added + 1;
    return MOTH_OK;
}

__attribute__((cold, noinline)) static moth_status fail_memory_on(const moth_call *call,
                                                                  const moth_device *device, int64_t bytes) {
    if (!device->driver)
        return fail_memory(call, bytes);
    /* A device that has failed refuses memory too. */
    const char *failure = device->driver->synchronize(device->index);
    if (failure) {
        moth_fail(call, "%s failed: %s", device->name, failure);
        return MOTH_ERROR;
    }
    moth_device_memory used = moth_device_memory_used(device);
    moth_fail(call, "out of memory on %s: %lld bytes were asked for, with %lld in use of its %lld",
              device->name, (long long)bytes, (long long)used.bytes, (long long)used.total_bytes);
    return MOTH_NO_MEMORY;
}

moth_status call_temporary(moth_call *call, const moth_device *device, moth_dtype dtype, int64_t count,
                           moth_tensor **made) {
    temporary *holder = add_temporary(call, 0);
    if (!holder || !(*made = holder->tensor = tensor_new(call->context->pool, device, dtype, 1, &count)))
        return fail_memory_on(call, device, count * dtype_size(dtype));
    return MOTH_OK;
}

moth_status call_temporary_like(moth_call *call, const moth_device *device, moth_dtype dtype,
                                const moth_tensor *like, moth_tensor **made) {
    MOTH_TRY(call_temporary(call, device, dtype, like->numel, made));
    tensor_rearrange(*made, *made, like->ndim, like->shape);
    return MOTH_OK;
}

moth_status moth_call_device_scratch(moth_call *call, const moth_device *device, int64_t count, int size,
                                     void **memory) {
    int64_t bytes;
    moth_tensor *made;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes < 0)
        return fail_memory_on(call, device, INT64_MAX);
    MOTH_TRY(call_temporary(call, device, MOTH_UINT8, bytes, &made));
    *memory = made->data;
    return MOTH_OK;
}

moth_status call_temporary_view(moth_call *call, const moth_tensor *base, const layout *where,
                                moth_tensor **view) {
    temporary *holder = add_temporary(call, 0);
    if (!holder || !(*view = holder->tensor = tensor_view(call->context->pool, base, where)))
        return moth_fail_memory(call, sizeof(tensor));
    return MOTH_OK;
}

moth_status call_inner(moth_call *call, const moth_op *op, moth_value *args, moth_tensor **results) {
    const running_call *outer = running(call);
    if (!call_has_kernel(outer->backend, op) && !call_may_use_host(outer->backend, op))
        return moth_fail(call, "it needs %s, for which the backend '%s' has no kernel", op->name,
                         outer->backend->options.name);
    for (int i = 0; i < op->schema->result_count; i++) {
        if (!add_temporary(call, 0))
            return moth_fail_memory(call, sizeof(temporary));
    }
    moth_value made[MAX_RESULTS];
    moth_status status = call_native(call->context, op, outer->backend, outer->device, args, made);
    if (status != MOTH_OK) { /* name the outer op, which is the one that the user called */
        const char *cause = call->context->error;
        size_t length = strlen(op->name);
        moth_fail(call, "%s",
                  cause + (strncmp(cause, op->name, length) == 0 && cause[length] == ':' ? length + 2 : 0));
        return status;
    }
    temporary *holder = outer->temporaries;
    for (int i = 0; i < op->schema->result_count; i++, holder = holder->next)
        results[i] = holder->tensor = made[i].tensor;
    return MOTH_OK;
}

static moth_generator *stream_of(const moth_call *call) {
    moth_generator *stream = &call->context->generator;
    for (int i = 0; i < call->count; i++)
        stream = call->args[i].kind == MOTH_KIND_GENERATOR ? call->args[i].generator : stream;
    return stream;
}

uint64_t moth_call_random(moth_call *call, int64_t count, uint64_t *seed) {
    moth_generator *stream = stream_of(call);
    uint64_t first = stream->position;
    stream->position += (uint64_t)count;
    running(call)->claimed += (uint64_t)count;
    *seed = stream->seed;
    return first;
}

/* Rewinds the random stream after a failure, so that a retry draws the same numbers. */
static inline moth_status unclaim_on_failure(moth_call *call, moth_status status) {
    if (status != MOTH_OK)
        stream_of(call)->position -= running(call)->claimed;
    return status;
}

__attribute__((noinline)) static moth_status output_in_place(moth_call *call, moth_dtype dtype, int ndim,
                                                             const int64_t *shape) {
    moth_tensor *target = call->args[0].tensor;
    if (!tensor_has_shape(target, ndim, shape))
        return moth_fail(call, "cannot write a result of shape %s into a tensor of shape %s",
                         shape_show(ndim, shape).text, SHAPE_OF(target));
    if (dtype_category(dtype) > dtype_category(target->dtype))
        return moth_fail(call, "cannot write a %s result into a tensor of %s", moth_dtype_name(dtype),
                         moth_dtype_name(target->dtype));
    call->results[0] = value_of_tensor(moth_tensor_retain(target));
    return MOTH_OK;
}

moth_status call_check_shape(const moth_call *call, int ndim, const int64_t *shape, int64_t *numel) {
    const char *error = shape_check(ndim, shape, numel);
    if (error && ndim > MOTH_MAX_DIMS)
        return moth_fail(call, "%s, got %d", error, ndim);
    return error ? moth_fail(call, "bad shape %s: %s", shape_show(ndim, shape).text, error) : MOTH_OK;
}

/* The output of a library's in-place op, whose dtype must match exactly: only built-in kernels cast. */
__attribute__((cold, noinline)) static moth_status
output_written(moth_call *call, int index, moth_dtype dtype, int ndim, const int64_t *shape) {
    const moth_value *target = &call->args[schema_returned_argument(call->op->schema, index)];
    if (target->kind != MOTH_KIND_TENSOR)
        return moth_fail(call, "result %d, counted from 0, is an argument that is no single tensor", index);
    if (target->tensor->dtype != dtype || !tensor_has_shape(target->tensor, ndim, shape))
        return moth_fail(call, "cannot write a %s result of shape %s into a %s tensor of shape %s",
                         moth_dtype_name(dtype), shape_show(ndim, shape).text,
                         moth_dtype_name(target->tensor->dtype), SHAPE_OF(target->tensor));
    return moth_value_copy(call->context, target, &call->results[index]);
}

static inline moth_status output(moth_call *call, int index, moth_dtype dtype, int ndim,
                                 const int64_t *shape) {
    if (call->op->in_place)
        return output_in_place(call, dtype, ndim, shape);
    int64_t numel;
    MOTH_TRY(call_check_shape(call, ndim, shape, &numel));
    moth_tensor *made = tensor_new(call->context->pool, running(call)->device, dtype, ndim, shape);
    if (!made)
        return fail_memory_on(call, running(call)->device, numel * dtype_size(dtype));
    call->results[index] = value_of_tensor(made);
    return MOTH_OK;
}

/* moth_call_output for a library's shape rule. The built-in rules skip these checks. */
__attribute__((noinline)) static moth_status output_checked(moth_call *call, int index, moth_dtype dtype,
                                                            int ndim, const int64_t *shape) {
    if (index < 0 || index >= call->op->schema->result_count)
        return moth_fail(call, "there is no result %d, counted from 0, in %s", index, call->op->schema->text);
    if ((unsigned)dtype >= DTYPE_COUNT)
        return moth_fail(call, "there is no dtype %d", (int)dtype);
    if (ndim < 0 || (ndim && !shape))
        return moth_fail(call, "a result needs a shape, and a number of dimensions from 0");
    moth_value_release(&call->results[index]);
    if (!call->op->builtin && schema_returned_argument(call->op->schema, index) >= 0)
        return output_written(call, index, dtype, ndim, shape);
    return output(call, index, dtype, ndim, shape);
}

FLATTEN moth_status moth_call_output(moth_call *call, int index, moth_dtype dtype, int ndim,
                                     const int64_t *shape) {
    if (__builtin_expect(running(call)->chosen != NULL, false))
        return output_checked(call, index, dtype, ndim, shape);
    return output(call, index, dtype, ndim, shape);
}

moth_status call_output_view(moth_call *call, const moth_tensor *base, const layout *where) {
    int64_t numel;
    MOTH_TRY(call_check_shape(call, where->ndim, where->shape, &numel));
    moth_tensor *made = tensor_view(call->context->pool, base, where);
    if (!made)
        return moth_fail_memory(call, sizeof(tensor));
    call->results[0] = value_of_tensor(made);
    return MOTH_OK;
}

/* Replaces `*read` by a copy if writing `target` could change it before it has been read. */
static moth_status copy_if_overlapping(moth_call *call, const moth_tensor *target, moth_tensor **read) {
    if (!tensors_may_overlap(target, *read) ||
        (call->op->tags & TAG_POINTWISE && tensors_coincide(target, *read)))
        return MOTH_OK;
    moth_value source = value_of_tensor(*read);
    return call_inner(call, op_clone, &source, read);
}

moth_status call_own_list(moth_call *call, moth_value *arg) {
    void *items = NULL;
    MOTH_TRY(moth_call_scratch(call, arg->count, sizeof(moth_tensor *), &items));
    arg->tensors = memcpy(items, arg->tensors, (size_t)arg->count * sizeof(moth_tensor *));
    return MOTH_OK;
}

static bool is_written(const moth_call *call, int index) {
    return call->op->schema->args[index].written && call->args[index].kind == MOTH_KIND_TENSOR;
}

/* Resolves memory overlap, so that a kernel can write argument `written` in any order. */
static moth_status prepare_write(moth_call *call, int written) {
    const parameter *parameters = call->op->schema->args;
    moth_value *args = running(call)->args;
    const moth_tensor *target = args[written].tensor;
    if (tensor_overlaps_itself(target))
        return moth_fail(call,
                         "cannot write to '%s', whose elements share memory, as after expand; clone it first",
                         parameters[written].name);
    MOTH_TRY(snapshot_before_write(call->context, target));
    for (int i = 0; i < call->count; i++) {
        if (i == written || !value_tensor_count(&args[i]))
            continue;
        if (args[i].kind == MOTH_KIND_TENSORS)
            MOTH_TRY(call_own_list(call, &args[i]));
        FOR_EACH_TENSOR(each, &args[i], !is_written(call, i))
            MOTH_TRY(copy_if_overlapping(call, target, each));
        if (is_written(call, i) && tensors_may_overlap(target, args[i].tensor))
            return moth_fail(call, "cannot write to both '%s' and '%s', which share memory",
                             parameters[written].name, parameters[i].name);
    }
    return MOTH_OK;
}

static inline moth_status run_kernel(moth_call *call) {
    const moth_op *op = call->op;
    const moth_value *result = &call->results[0];
    const moth_device *device =
        result->kind == MOTH_KIND_TENSOR ? result->tensor->device : moth_call_device(call);
    if (device->shapes_only && op->rule) {
        if (op->tags & TAG_DATA_DEPENDENT)
            return moth_fail(call, "it needs the elements, which a tensor on %s does not have",
                             moth_call_device(call)->name);
        return MOTH_OK;
    }
    const implementation *found = implementation_find_served(running(call)->backend, op);
    if (!found || !found->builtin)
        return !found && op->portable ? op->portable(call) : handler_run_kernel(call);
    call->data = found->data;
    return found->function(call);
}

__attribute__((noinline)) static moth_status run_in_place(moth_call *call) {
    for (int i = 0; i < call->count; i++) {
        if (is_written(call, i))
            MOTH_TRY(prepare_write(call, i));
    }
    MOTH_TRY(run_kernel(call));
    for (int i = 0; i < call->count; i++) {
        if (is_written(call, i))
            storage_count_write(tensor_of(call->args[i].tensor)->storage);
    }
    return MOTH_OK;
}

static inline moth_status run_after_rule(moth_call *call) {
    return call->op->tags & TAG_INPLACE ? run_in_place(call) : run_kernel(call);
}

moth_status call_run_kernel(moth_call *call) {
    return unclaim_on_failure(call, run_after_rule(call));
}

void call_end(moth_call *call) {
    while (running(call)->temporaries) {
        temporary *each = running(call)->temporaries;
        running(call)->temporaries = each->next;
        tensor_release(call->context->pool, each->tensor);
        pool_spare(call->context->pool, each, sizeof *each + (size_t)each->bytes, (charge){0, each->bytes});
    }
}

moth_status call_native(moth_context *context, const moth_op *op, const moth_backend *backend,
                        const moth_device *device, moth_value *args, moth_value *results) {
    running_call call;
    call_start(&call, context, op, backend, device, args, results);
    int result_count = op->schema->result_count;
    for (int i = 0; i < result_count; i++)
        results[i].kind = MOTH_KIND_NONE, results[i].count = 0;
    moth_status status = op->rule(&call.public);
    if (status == MOTH_OK)
        status = unclaim_on_failure(&call.public, run_after_rule(&call.public));
    if (status == MOTH_OK && results[0].kind == MOTH_KIND_TENSOR)
        pool_count_work(context->pool, (args[0].kind == MOTH_KIND_TENSOR ? args : results)->tensor->numel);
    if (call.temporaries)
        call_end(&call.public);
    for (int i = 0; status != MOTH_OK && i < result_count; i++) {
        if (results[i].kind == MOTH_KIND_TENSOR)
            moth_tensor_release(results[i].tensor);
        results[i].kind = MOTH_KIND_NONE;
    }
    return status;
}

int moth_call_threads(const moth_call *call) {
    return call->context->threads > MAX_WORKERS ? MAX_WORKERS + 1 : call->context->threads;
}

void moth_call_parallel(const moth_call *call, int64_t count, void (*task)(void *data, int64_t index),
                        void *data) {
    threads_run(moth_call_threads(call), count, task, data);
}

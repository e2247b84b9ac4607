/* The ops of the namespace `distributed`, as the library libmoth_mpi.so. */
#include "transfer.h"
#include "watch.h"
#include "world.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

MOTH_TYPED_CALL(convert, "to.device", TENSOR, TENSOR, DEVICE, DTYPE)
MOTH_TYPED_CALL(compact, "contiguous", TENSOR, TENSOR)
MOTH_TYPED_CALL(allocate, "empty", TENSOR, INTS, DTYPE, DEVICE)
MOTH_TYPED_CALL(copy_into, "copy_", TENSOR, TENSOR, TENSOR)
MOTH_TYPED_CALL(divide_by, "div_", TENSOR, TENSOR, INT)

static const char *const OPS[] = {"all_reduce", "broadcast", "all_gather", "send", "recv"};

/* In the order of `reduction`. An average is a sum that is then divided. */
enum { AVERAGE = MAX + 1 };
static const char *const REDUCTIONS[] = {"sum", "product", "min", "max", "avg"};

/* The ranks must see the ops of each other in one order. */
static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;

static int reduction_named(const char *name) {
    int found = AVERAGE;
    while (found >= 0 && strcmp(name, REDUCTIONS[found]) != 0)
        found--;
    return found;
}

/* ---- Shape rules ---- */

static moth_status check_reduction(moth_call *call) {
    int found = reduction_named(call->args[1].string);
    moth_dtype dtype = call->args[0].tensor->dtype;
    if (found < 0)
        return moth_fail(call, "op must be sum, product, min, max or avg, got '%.40s'", call->args[1].string);
    if (found == AVERAGE && !moth_dtype_is_float(dtype))
        return moth_fail(call, "avg needs a float dtype, got %s", moth_dtype_name(dtype));
    return MOTH_OK;
}

static moth_status check_rank(moth_call *call) {
    int64_t rank = call->args[1].integer;
    if (rank < 0 || rank >= world.size)
        return moth_fail(call, "there is no rank %" PRId64 "; they are from 0 to %d", rank, world.size - 1);
    return MOTH_OK;
}

static moth_status check_peer(moth_call *call) {
    if (call->args[1].integer == world.rank)
        return moth_fail(call, "needs another rank than its own, %d", world.rank);
    return check_rank(call);
}

static moth_status output_stacked(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    int64_t shape[MOTH_MAX_DIMS + 1] = {world.size};
    memcpy(shape + 1, x->shape, (size_t)x->ndim * sizeof *shape);
    return moth_call_output(call, 0, x->dtype, x->ndim + 1, shape);
}

/* ---- Kernels ---- */

/* Contiguous stand-ins for the argument and for the result of all_gather. They may be views of those. */
typedef struct staged {
    moth_tensor *data, *gathered;
} staged;

static void unstage(staged *self) {
    moth_tensor_release(self->data);
    moth_tensor_release(self->gathered);
    *self = (staged){0};
}

static moth_status stage(const moth_call *call, const moth_device *device, transfer *job, staged *self) {
    moth_tensor *moved, *out = call->results[0].tensor;
    unstage(self);
    MOTH_TRY(convert(call->context, call->args[0].tensor, device, job->dtype, &moved));
    moth_status status = compact(call->context, moved, &self->data);
    moth_tensor_release(moved);
    MOTH_TRY(status);
    job->data = self->data->data;
    if (job->motion != ALL_GATHER)
        return MOTH_OK;
    if (device == out->device)
        self->gathered = moth_tensor_retain(out);
    else
        MOTH_TRY(allocate(call->context, out->shape, out->ndim, out->dtype, device, &self->gathered));
    job->gathered = self->gathered->data;
    return MOTH_OK;
}

static moth_status write_back(const moth_call *call, moth_tensor *target, moth_tensor *source) {
    moth_tensor *same = NULL;
    moth_status status =
        target->data == source->data ? MOTH_OK : copy_into(call->context, target, source, &same);
    moth_tensor_release(same);
    return status;
}

static moth_status move(const moth_call *call, transfer *job, bool on_gpu, bool averages, staged *held) {
    moth_tensor *x = call->args[0].tensor, *same;
    bool done = false;
    if (on_gpu) {
        MOTH_TRY(stage(call, x->device, job, held));
        MOTH_TRY(transfer_on_gpu(call, job, x->device, &done));
    }
    if (!done) {
        const moth_device *host;
        MOTH_TRY(moth_device_find(call->context, "cpu", &host));
        MOTH_TRY(stage(call, host, job, held));
        MOTH_TRY(transfer_on_host(call, job));
    }
    if (averages) {
        MOTH_TRY(divide_by(call->context, held->data, world.size, &same));
        moth_tensor_release(same);
    }
    if (job->motion == ALL_GATHER)
        return write_back(call, call->results[0].tensor, held->gathered);
    return job->motion == SEND ? MOTH_OK : write_back(call, x, held->data);
}

/* As in "float32 2x3, sum". */
static void describe(const moth_call *call, motion kind, intent *own) {
    const moth_tensor *x = call->args[0].tensor;
    char *at = own->what, *end = at + sizeof own->what;
    snprintf(own->op, sizeof own->op, "%s", OPS[kind]);
    at += snprintf(at, (size_t)(end - at), "%s %s", moth_dtype_name(x->dtype), x->ndim ? "" : "0-d");
    for (int d = 0; d < x->ndim; d++)
        at += snprintf(at, (size_t)(end - at), "%s%" PRId64, d ? "x" : "", x->shape[d]);
    if (kind == ALL_REDUCE)
        snprintf(at, (size_t)(end - at), ", %s", call->args[1].string);
    if (kind == BROADCAST)
        snprintf(at, (size_t)(end - at), ", from %" PRId64, call->args[1].integer);
}

/* The narrow dtypes are reduced in 32 bits: MPI has no 16-bit floats, and its sums of bytes may saturate. */
static moth_status communicate(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    transfer job = {*(const motion *)call->data, .dtype = x->dtype, .count = x->numel};
    int asked = job.motion == ALL_REDUCE ? reduction_named(call->args[1].string) : SUM;
    job.reduction = asked == AVERAGE ? SUM : (reduction)asked;
    if (job.motion == ALL_REDUCE && moth_dtype_size(x->dtype) < 4)
        job.dtype = moth_dtype_is_float(x->dtype) ? MOTH_FLOAT32 : MOTH_INT32;
    if (job.motion != ALL_REDUCE && job.motion != ALL_GATHER)
        job.rank = (int)call->args[1].integer;
    job.bytes = job.count * moth_dtype_size(job.dtype);
    intent own = {.peer = job.motion >= SEND ? job.rank : EVERYONE};
    describe(call, job.motion, &own);
    staged held = {0};
    pthread_mutex_lock(&one_at_a_time);
    own.on_gpu = transfer_suits_gpu(&job, x->device);
    moth_status status = world_meet(call, &own);
    if (status == MOTH_OK && x->numel) {
        watch_transfer(OPS[job.motion]);
        status = world_settle(move(call, &job, own.on_gpu, asked == AVERAGE, &held));
        watch_transfer(NULL);
    }
    pthread_mutex_unlock(&one_at_a_time);
    unstage(&held);
    return status;
}

static moth_status barrier(moth_call *call) {
    pthread_mutex_lock(&one_at_a_time);
    moth_status status = world_meet(call, &(intent){"barrier", .peer = EVERYONE});
    pthread_mutex_unlock(&one_at_a_time);
    return status;
}

static moth_status give_number(moth_call *call) {
    call->results[0] = (moth_value){MOTH_KIND_INT, .integer = *(const int *)call->data};
    return MOTH_OK;
}

static moth_status give_lack(moth_call *call) {
    pthread_mutex_lock(&one_at_a_time);
    moth_value lack = {MOTH_KIND_STRING, .string = transfer_lacks_nccl()};
    moth_status status = moth_value_copy(call->context, &lack, call->results);
    pthread_mutex_unlock(&one_at_a_time);
    return status;
}

/* Other ranks count on each call, so nothing may defer it, repeat it or leave it out, as a graph could. */
enum { AT_ONCE = MOTH_TAG_DATA_DEPENDENT };

static const struct row {
    const char *name, *signature;
    unsigned tags;
    moth_kernel rule, kernel;
    const void *data;
} ROWS[] = {
    {"all_reduce", "(Tensor(a!) x, str op=\"sum\") -> Tensor(a!)", AT_ONCE, check_reduction, communicate,
     &(motion){ALL_REDUCE}},
    {"broadcast", "(Tensor(a!) x, int src=0) -> Tensor(a!)", AT_ONCE, check_rank, communicate,
     &(motion){BROADCAST}},
    {"all_gather", "(Tensor x) -> Tensor", AT_ONCE, output_stacked, communicate, &(motion){ALL_GATHER}},
    {"send", "(Tensor x, int dst) -> ()", AT_ONCE, check_peer, communicate, &(motion){SEND}},
    {"recv", "(Tensor(a!) x, int src) -> Tensor(a!)", AT_ONCE, check_peer, communicate, &(motion){RECV}},
    {"barrier", "() -> ()", AT_ONCE, NULL, barrier},
    {"rank", "() -> int", 0, NULL, give_number, &world.rank},
    {"size", "() -> int", 0, NULL, give_number, &world.size},
    {"lacks_nccl", "() -> str", AT_ONCE, NULL, give_lack},
};

static moth_status add_op(moth_context *context, const struct row *row) {
    char name[32], schema[128];
    snprintf(name, sizeof name, "distributed::%s", row->name);
    snprintf(schema, sizeof schema, "%s%s", name, row->signature);
    MOTH_TRY(moth_op_add(context, &(moth_op_options){schema, row->rule, row->tags, MOTH_SOURCE}));
    for (const char *const *device = (const char *[]){"cpu", "cuda", NULL}; *device; device++) {
        moth_backend *backend;
        MOTH_TRY(moth_backend_find(context, *device, &backend));
        MOTH_TRY(moth_kernel_add(context, backend,
                                 &(moth_kernel_options){name, row->kernel, row->data, MOTH_SOURCE}));
    }
    return MOTH_OK;
}

static moth_status start(moth_context *context) {
    for (size_t i = 0; i < sizeof ROWS / sizeof *ROWS; i++)
        MOTH_TRY(add_op(context, &ROWS[i]));
    return world_join(context);
}

MOTH_LIBRARY("distributed", start);

/* The loop of moth.scan. The body's inputs are the carries, a row of each of the xs, and then values that are
 * the same at every step. Its outputs are the next carries, and then a row of each stacked result. */
#include "core/dtype.h"
#include "format.h"
#include "intrinsics.h"
#include "recorder.h"

#include <string.h>

/* A row of up to so many bytes is copied without a call of copy_, which would take longer than the copy. */
enum { MOST_COPIED_HERE = 1 << 16 };

/* One block of the pool, with the inputs and then the outputs. */
typedef struct loop {
    const intrinsic_call *call; /* the present one */
    moth_context *context;
    const moth_graph *body;
    int64_t count, done;
    int carries, xs;
    bool is_reversed, is_recorded;
    moth_value *inputs, *outputs; /* of the body; each owns what it points to */
} loop;

static const moth_value *given(const loop *self, int input) {
    return intrinsic_arg(self->call, SCAN_OPTIONS + input);
}

static bool is_dense(const moth_value *value) {
    return value->kind == MOTH_KIND_TENSOR && !tensor_of(value->tensor)->wrapper;
}

/* Not inlined, like the other functions with large frames, since scans nest on the stack. */
__attribute__((noinline)) static moth_tensor *row_of(const loop *self, const moth_tensor *x, int64_t index) {
    layout where = {.ndim = x->ndim - 1, .offset = index * x->strides[0]};
    memcpy(where.shape, x->shape + 1, (size_t)where.ndim * sizeof *where.shape);
    memcpy(where.strides, x->strides + 1, (size_t)where.ndim * sizeof *where.strides);
    return tensor_view(self->context->pool, x, &where);
}

__attribute__((noinline)) static moth_status check_rows(const loop *self, const moth_tensor *x) {
    if (x->ndim > 0 && x->shape[0] == self->count)
        return MOTH_OK;
    return context_fail(self->context, "scan: each of the xs must have %lld rows, got %s",
                        (long long)self->count, SHAPE_OF(x));
}

/* Fails unless output `index` has the dtype and the device of `like`, and its shape from `first_dim` on. */
static moth_status check_output(const loop *self, int index, const moth_tensor *like, int first_dim) {
    const moth_tensor *x = self->outputs[index].tensor;
    if (x->dtype == like->dtype && x->device == like->device &&
        tensor_has_shape(x, like->ndim - first_dim, like->shape + first_dim))
        return MOTH_OK;
    return context_fail(self->context, "scan: %s changes from %s %s to %s %s between steps",
                        first_dim ? "an output" : "the carry", moth_dtype_name(like->dtype),
                        shape_show(like->ndim - first_dim, like->shape + first_dim).text,
                        moth_dtype_name(x->dtype), SHAPE_OF(x));
}

static moth_status make_result(const loop *self, int index, const moth_tensor *like, bool is_stacked) {
    moth_context *context = self->context;
    int64_t shape[MOTH_MAX_DIMS + 1] = {self->count};
    int ndim = like->ndim + is_stacked;
    memcpy(shape + is_stacked, like->shape, (size_t)like->ndim * sizeof *shape);
    const char *error = shape_check(ndim, shape, &(int64_t){0});
    if (error)
        return context_fail(context, "scan: cannot stack %s: %s", SHAPE_OF(like), error);
    moth_tensor *made = tensor_new(context->pool, like->device, like->dtype, ndim, shape);
    if (!made)
        return context_no_memory(context);
    intrinsic_results(self->call)[index] = value_of_tensor(made);
    return MOTH_OK;
}

static moth_status store_row(const loop *self, int index, int64_t position) {
    const moth_value *stacked = &intrinsic_results(self->call)[index];
    if (stacked->kind == MOTH_KIND_NONE)
        MOTH_TRY(make_result(self, index, self->outputs[index].tensor, true));
    MOTH_TRY(check_output(self, index, stacked->tensor, 1));
    const moth_tensor *x = self->outputs[index].tensor;
    size_t bytes = (size_t)(x->numel * dtype_size(x->dtype));
    if (x->device == device_default() && x->contiguous && bytes && bytes <= MOST_COPIED_HERE &&
        !tensor_of(x)->storage->revoked) {
        memcpy((char *)stacked->tensor->data + (size_t)position * bytes, x->data, bytes);
        return MOTH_OK;
    }
    moth_tensor *row = row_of(self, stacked->tensor, position);
    if (!row)
        return context_no_memory(self->context);
    moth_status status = copy_elements(self->context, row, self->outputs[index].tensor);
    moth_tensor_release(row);
    return status;
}

static moth_status run_step(const loop *self, int64_t position) {
    moth_context *context = self->context;
    for (int i = self->carries; i < self->carries + self->xs; i++) {
        MOTH_TRY(check_rows(self, given(self, i)->tensor)); /* a step from a file may have resized it */
        moth_tensor *row = row_of(self, given(self, i)->tensor, position);
        if (!row)
            return context_no_memory(context);
        moth_value_release(&self->inputs[i]);
        self->inputs[i] = value_of_tensor(row);
    }
    MOTH_TRY(graph_run(context, self->body, self->inputs, self->outputs));
    for (int i = 0; i < self->body->outputs.count; i++) {
        if (!is_dense(&self->outputs[i]))
            return context_fail(context, "scan: result %d of a step is no dense tensor", i + 1);
        if (i < self->carries) {
            MOTH_TRY(check_output(self, i, self->inputs[i].tensor, 0));
            moth_value next = self->outputs[i];
            self->outputs[i] = self->inputs[i];
            self->inputs[i] = next;
        } else {
            MOTH_TRY(store_row(self, i, position));
        }
        moth_value_release(&self->outputs[i]);
    }
    return MOTH_OK;
}

/* ---- One recording for all steps ----
 *
 * A step of small tensors on the CPU is recorded and planned once, on carries and rows that stay where they
 * are. Between the steps their elements are copied, which for large ones would cost more than recording each
 * step. */

enum { FEWEST_REPEATS = 4, MOST_COPIED_BYTES = 1 << 20 };

static size_t bytes_of(const moth_tensor *x) {
    return (size_t)(x->numel * dtype_size(x->dtype));
}

static bool is_copied_simply(const moth_value *value) {
    return is_dense(value) && value->tensor->device == device_default() && value->tensor->contiguous &&
           value->tensor->numel > 0;
}

/* Replaces the carries by copies, and makes room for a row of each of the xs. */
static bool make_places(const loop *self) {
    moth_context *context = self->context;
    size_t bytes = 0;
    for (int i = 0; i < self->carries + self->xs; i++) {
        const moth_tensor *x = given(self, i)->tensor;
        bool is_row = i >= self->carries;
        bytes += bytes_of(x) / (size_t)(is_row ? self->count : 1);
        if (bytes > MOST_COPIED_BYTES || x->device != device_default() ||
            (is_row && !is_copied_simply(given(self, i))))
            return false;
        moth_tensor *room =
            tensor_new(context->pool, x->device, x->dtype, x->ndim - is_row, x->shape + is_row);
        if (!room || (!is_row && copy_elements(context, room, self->inputs[i].tensor) != MOTH_OK)) {
            moth_tensor_release(room);
            return false;
        }
        moth_value_release(&self->inputs[i]);
        self->inputs[i] = value_of_tensor(room);
    }
    return true;
}

/* The next carry is copied over the last, so it must not lie in another. */
static bool outputs_suit(const loop *self) {
    for (int i = 0; i < self->body->outputs.count; i++) {
        if (!is_copied_simply(&self->outputs[i]))
            return false;
        const moth_tensor *x = self->outputs[i].tensor;
        for (int k = 0; i < self->carries && k < i; k++) {
            if (tensor_of(x)->storage == tensor_of(self->inputs[k].tensor)->storage)
                return false;
        }
        if ((i < self->carries ? check_output(self, i, self->inputs[i].tensor, 0)
                               : make_result(self, i, x, true)) != MOTH_OK)
            return false;
    }
    return true;
}

static moth_status repeat_step(const loop *self, int64_t position) {
    const moth_value *results = intrinsic_results(self->call);
    for (int i = self->carries; i < self->carries + self->xs; i++) {
        size_t bytes = bytes_of(self->inputs[i].tensor);
        memcpy(self->inputs[i].tensor->data,
               (const char *)given(self, i)->tensor->data + (size_t)position * bytes, bytes);
    }
    MOTH_TRY(recorder_repeat(self->context));
    for (int i = self->carries; i < self->body->outputs.count; i++) {
        size_t bytes = bytes_of(self->outputs[i].tensor);
        memcpy((char *)results[i].tensor->data + (size_t)position * bytes, self->outputs[i].tensor->data,
               bytes);
    }
    for (int i = 0; i < self->carries; i++)
        memmove(self->inputs[i].tensor->data, self->outputs[i].tensor->data,
                bytes_of(self->outputs[i].tensor));
    return MOTH_OK;
}

static void end_recording(loop *self) {
    if (self->is_recorded)
        recorder_drop(self->context);
    self->is_recorded = false;
    for (int i = 0; i < self->body->outputs.count; i++)
        moth_value_release(&self->outputs[i]);
}

__attribute__((noinline)) static void try_recording(loop *self) {
    if (self->count < FEWEST_REPEATS || !make_places(self))
        return;
    recorder_start_step(self->context);
    self->is_recorded = true;
    if (!graph_record_step(self->context, self->body, self->inputs, self->outputs) || !outputs_suit(self))
        end_recording(self);
}

/* Gives false if the step has failed. It then fails, or finds memory, by itself. */
__attribute__((noinline)) static bool try_repeating(loop *self, int64_t position) {
    moth_generator before = self->context->generator;
    if (repeat_step(self, position) == MOTH_OK)
        return true;
    self->context->generator = before;
    end_recording(self);
    return false;
}

/* ---- The loop ---- */

static size_t block_bytes(const moth_graph *body) {
    return sizeof(loop) + (size_t)(body->inputs.count + body->outputs.count) * sizeof(moth_value);
}

void scan_free(loop *self) {
    end_recording(self);
    for (int i = 0; i < self->body->inputs.count; i++)
        moth_value_release(&self->inputs[i]);
    pool_give(self->context->pool, self, block_bytes(self->body), (charge){0});
}

/* The caller frees `*made` if that is set, also after a failure. */
static moth_status start(const intrinsic_call *call, loop **made) {
    moth_context *context = call->context;
    const moth_graph *body = call->step->body;
    int64_t count = intrinsic_arg(call, SCAN_COUNT)->integer;
    int carries = (int)intrinsic_arg(call, SCAN_CARRIES)->integer;
    if (count < 0)
        return context_fail(context, "scan: the count cannot be negative, got %lld", (long long)count);
    if (count == 0 && body->outputs.count > carries)
        return context_fail(context,
                            "scan: a graph needs at least one step to stack outputs or for a gradient");
    loop *self = *made = pool_take(context->pool, block_bytes(body), (charge){0});
    if (!self)
        return context_no_memory(context);
    moth_value *values = memset(self + 1, 0, block_bytes(body) - sizeof *self);
    *self = (loop){call,
                   context,
                   body,
                   count,
                   .carries = carries,
                   (int)intrinsic_arg(call, SCAN_XS)->integer,
                   intrinsic_arg(call, SCAN_REVERSE)->boolean,
                   .inputs = values,
                   values + body->inputs.count};
    for (int i = 0; i < body->inputs.count; i++) {
        const moth_value *input = given(self, i);
        if (i < carries + self->xs && !is_dense(input))
            return context_fail(context, "scan: input %d is no dense tensor", i + 1);
        if (i >= carries && i < carries + self->xs)
            MOTH_TRY(check_rows(self, input->tensor));
        MOTH_TRY(moth_value_copy(context, input, &self->inputs[i]));
    }
    try_recording(self);
    return MOTH_OK;
}

/* Each result is a copy, as a carry may be a view of an input or of another. */
static moth_status give_carries(loop *self) {
    end_recording(self);
    for (int i = 0; i < self->carries; i++) {
        MOTH_TRY(make_result(self, i, self->inputs[i].tensor, false));
        MOTH_TRY(
            copy_elements(self->context, intrinsic_results(self->call)[i].tensor, self->inputs[i].tensor));
    }
    return MOTH_OK;
}

static moth_status take_turns(loop *self, const intrinsic_call *call) {
    self->call = call;
    int64_t last = call->paused && self->done < self->count ? self->done + 1 : self->count;
    for (; self->done < last; self->done++) {
        int64_t position = self->is_reversed ? self->count - 1 - self->done : self->done;
        if (!self->is_recorded || !try_repeating(self, position))
            MOTH_TRY(run_step(self, position));
    }
    return self->done < self->count ? MOTH_OK : give_carries(self);
}

moth_status scan_run(const intrinsic_call *call) {
    loop *own = NULL, **self = call->paused ? call->paused : &own;
    moth_status status = *self ? MOTH_OK : start(call, self);
    if (status == MOTH_OK)
        status = take_turns(*self, call);
    if (*self && (status != MOTH_OK || (*self)->done == (*self)->count)) {
        scan_free(*self);
        *self = NULL;
    }
    return status;
}

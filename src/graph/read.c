/* Reading a graph file. Nothing in it is trusted: memory grows only with the bytes that are really there, and
 * a step's arguments are checked when it runs, as any call's are. */
#include "base/array.h"
#include "base/os.h"
#include "core/dtype.h"
#include "format.h"

#include <stdio.h>

typedef struct reader {
    moth_context *context;
    const moth_device *device; /* in place of the file's, or NULL */
    const file *opened;        /* NULL if the file is `bytes` */
    const char *bytes;
    int64_t size, offset;
    char *description;
    int64_t used, description_bytes;
    LIST_OF(moth_tensor *) buffers;
    LIST_OF(int64_t) numbers; /* the last list that was taken */
    moth_graph *graph;
    crc_table crc;
} reader;

#define DAMAGED(self, what) context_fail((self)->context, "it is damaged: %s", what)

/* ---- The file ---- */

static moth_status check_room(const reader *self, uint64_t count) {
    if (count > (uint64_t)(self->size - self->offset))
        return context_fail(self->context, "it is cut off or damaged: it ends early, after %lld bytes",
                            (long long)self->size);
    return MOTH_OK;
}

static moth_status read_bytes(reader *self, void *into, int64_t count) {
    MOTH_TRY(check_room(self, (uint64_t)count));
    const char *error = self->opened ? file_read(self->opened, self->offset, into, count) : NULL;
    if (!self->opened && count)
        memcpy(into, self->bytes + self->offset, (size_t)count);
    self->offset += count;
    return error ? context_fail(self->context, "%s", error) : MOTH_OK;
}

static moth_status read_section(reader *self, void *into, int64_t count) {
    uint32_t crc = 0;
    MOTH_TRY(read_bytes(self, into, count));
    MOTH_TRY(read_bytes(self, &crc, sizeof crc));
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
    crc = crc_of(&self->crc, into, count);
#endif
    return crc == crc_of(&self->crc, into, count) ? MOTH_OK : DAMAGED(self, "a checksum is wrong");
}

static moth_status read_description(reader *self) {
    graph_header header = {{0}};
    int64_t known = self->size < (int64_t)sizeof header.magic ? self->size : (int64_t)sizeof header.magic;
    MOTH_TRY(read_bytes(self, &header, known));
    if (memcmp(header.magic, GRAPH_MAGIC, (size_t)known) != 0)
        return context_fail(self->context, "it is no graph file, which starts with " GRAPH_MAGIC);
    self->offset = 0;
    MOTH_TRY(read_bytes(self, &header, sizeof header));
    if (header.version > GRAPH_VERSION)
        return context_fail(
            self->context,
            "it is a graph of version %u, and this Moth reads up to version %d; use a newer one",
            (unsigned)header.version, GRAPH_VERSION);
    if (header.version == 0 || header.description_bytes > MAX_DESCRIPTION_BYTES)
        return DAMAGED(self, "its header is wrong");
    self->graph->version = (int)header.version;
    MOTH_TRY(check_room(self, header.description_bytes));
    self->description_bytes = header.description_bytes;
    if (!(self->description = moth_malloc((size_t)header.description_bytes + 1)))
        return context_no_memory(self->context);
    return read_section(self, self->description, self->description_bytes);
}

/* ---- Parts of the description ---- */

static moth_status take(reader *self, void *into, int64_t count) {
    if (count > self->description_bytes - self->used)
        return DAMAGED(self, "its description ends early");
    memcpy(into, self->description + self->used, (size_t)count);
    self->used += count;
    return MOTH_OK;
}

static moth_status take_count(reader *self, int *count) {
    MOTH_TRY(take(self, count, sizeof(int32_t)));
    return *count >= 0 && *count <= MAX_VALUES ? MOTH_OK : DAMAGED(self, "a count is too large");
}

static moth_status take_text(reader *self, const char **text) {
    *text = self->description + self->used;
    const char *end = memchr(*text, 0, (size_t)(self->description_bytes - self->used));
    if (!end)
        return DAMAGED(self, "a text has no end");
    self->used += end - *text + 1;
    return MOTH_OK;
}

static moth_status take_numbers(reader *self, moth_kind kind, moth_value *list) {
    int count = 0;
    MOTH_TRY(take_count(self, &count));
    if (count > (self->description_bytes - self->used) / (int64_t)sizeof(int64_t))
        return DAMAGED(self, "a list is longer than its description");
    if (!ARRAY_RESERVE(self->numbers.items, self->numbers.capacity, count + 1))
        return context_no_memory(self->context);
    *list = (moth_value){kind, count, .integers = self->numbers.items};
    return take(self, self->numbers.items, count * (int64_t)sizeof(int64_t));
}

static moth_status take_sizes(reader *self, int *ndim, int64_t *sizes) {
    moth_value list = {0};
    MOTH_TRY(take_numbers(self, MOTH_KIND_INTS, &list));
    if (list.count > MOTH_MAX_DIMS)
        return DAMAGED(self, "a tensor has too many dimensions");
    for (int d = 0; d < list.count; d++)
        sizes[d] = list.integers[d];
    *ndim = list.count;
    return MOTH_OK;
}

static moth_status take_dtype(reader *self, moth_dtype *dtype) {
    const char *name;
    MOTH_TRY(take_text(self, &name));
    if (!dtype_from_name(name, dtype))
        return context_fail(self->context, "it needs the dtype '%.40s', which this Moth lacks", name);
    return MOTH_OK;
}

static moth_status take_device(reader *self, const moth_device **device) {
    const char *name;
    MOTH_TRY(take_text(self, &name));
    *device = self->device;
    if (*device || moth_device_find(self->context, name, device) == MOTH_OK)
        return MOTH_OK;
    context_explain(self->context, "; give the graph another device to load to");
    return MOTH_ERROR;
}

static moth_status take_operand(reader *self, operand *taken) {
    uint8_t tag = 0, truth = 0;
    moth_value *value = &taken->literal;
    *taken = (operand){FROM_LITERAL};
    MOTH_TRY(take(self, &tag, 1));
    switch (tag) {
    case OPERAND_NONE:
        return MOTH_OK;
    case OPERAND_VALUE:
        return take_count(self, &taken->from);
    case OPERAND_VALUES:
        taken->from = FROM_LIST;
        return take_numbers(self, MOTH_KIND_INTS, value);
    case OPERAND_BOOL:
        MOTH_TRY(take(self, &truth, 1));
        *value = (moth_value){.kind = MOTH_KIND_BOOL, .boolean = truth != 0};
        return MOTH_OK;
    case OPERAND_INT:
    case OPERAND_FLOAT:
    case OPERAND_INT64:
        value->kind = tag == OPERAND_FLOAT ? MOTH_KIND_FLOAT : MOTH_KIND_INT;
        value->count = tag == OPERAND_INT64 ? FROM_LUA_INT64 : self->graph->version > 1 ? FROM_LUA_NUMBER : 0;
        return take(self, &value->integer, sizeof value->integer);
    case OPERAND_STRING:
        value->kind = MOTH_KIND_STRING;
        return take_text(self, &value->string);
    case OPERAND_DTYPE:
        value->kind = MOTH_KIND_DTYPE;
        return take_dtype(self, &value->dtype);
    case OPERAND_DEVICE:
        value->kind = MOTH_KIND_DEVICE;
        return take_device(self, &value->device);
    case OPERAND_INTS:
    case OPERAND_FLOATS:
        return take_numbers(self, tag == OPERAND_INTS ? MOTH_KIND_INTS : MOTH_KIND_FLOATS, value);
    default:
        return DAMAGED(self, "an argument is of no known kind");
    }
}

/* The name, dtype and shape of an input or an output. */
static moth_status take_type(reader *self, moth_graph_input *type) {
    uint8_t tag = 0;
    *type = (moth_graph_input){0};
    if (self->graph->version > 2)
        MOTH_TRY(take_text(self, &type->name));
    MOTH_TRY(take(self, &tag, 1));
    if (tag != DESCRIBED_TENSOR) {
        type->ndim = tag == NO_DESCRIPTION ? UNDESCRIBED : 0;
        return tag > NO_DESCRIPTION ? DAMAGED(self, "an input or an output is of no known kind") : MOTH_OK;
    }
    MOTH_TRY(take_device(self, &type->device));
    MOTH_TRY(take_dtype(self, &type->dtype));
    MOTH_TRY(take_sizes(self, &type->ndim, type->shape));
    for (int d = 0; self->graph->version > 1 && d < type->ndim; d++) {
        uint8_t is_dynamic = 0;
        MOTH_TRY(take(self, &is_dynamic, 1));
        if (is_dynamic)
            MOTH_TRY(take_text(self, &type->names[d]));
    }
    return MOTH_OK;
}

static moth_status take_input(reader *self) {
    moth_graph_input input;
    MOTH_TRY(take_type(self, &input));
    return graph_add_input(self->context, self->graph, &input);
}

static moth_status move_buffer(const reader *self, const moth_device *device, moth_tensor **buffer) {
    moth_tensor *read = *buffer;
    *buffer = tensor_new(self->context->pool, device, MOTH_UINT8, 1, read->shape);
    moth_status status =
        *buffer ? copy_elements(self->context, *buffer, read) : context_no_memory(self->context);
    moth_tensor_release(read);
    return status;
}

static moth_status take_buffer(reader *self) {
    const moth_device *device;
    int64_t bytes = 0;
    MOTH_TRY(take_device(self, &device));
    MOTH_TRY(take(self, &bytes, sizeof bytes));
    MOTH_TRY(check_room(self, (uint64_t)bytes));
    if (!ARRAY_RESERVE(self->buffers.items, self->buffers.capacity, self->buffers.count + 1))
        return context_no_memory(self->context);
    moth_tensor **buffer = &self->buffers.items[self->buffers.count++];
    bool is_meta = device->shapes_only;
    if (!(*buffer =
              tensor_new(self->context->pool, is_meta ? device : device_default(), MOTH_UINT8, 1, &bytes)))
        return context_no_memory(self->context);
    if (is_meta) { /* no element is needed, so only the checksum is taken */
        uint32_t crc;
        self->offset += bytes;
        return read_bytes(self, &crc, sizeof crc);
    }
    MOTH_TRY(read_section(self, (*buffer)->data, bytes));
    return device == device_default() ? MOTH_OK : move_buffer(self, device, buffer);
}

static bool lies_within(const layout *where, int size, int64_t bytes) {
    int64_t numel, last = 0, reach;
    if (shape_check(where->ndim, where->shape, &numel) || where->offset < 0 || where->offset > bytes ||
        where->offset % size)
        return false;
    for (int d = 0; d < where->ndim; d++) {
        if (where->strides[d] < 0 || where->strides[d] > MAX_ELEMENTS ||
            __builtin_mul_overflow(where->shape[d] ? where->shape[d] - 1 : 0, where->strides[d], &reach) ||
            reach > MAX_ELEMENTS)
            return false;
        last += reach;
    }
    return numel == 0 || last < (bytes - where->offset) / size;
}

static moth_status take_constant(reader *self) {
    int buffer = 0, stride_count = 0;
    layout where = {0};
    moth_dtype dtype;
    MOTH_TRY(take_count(self, &buffer));
    MOTH_TRY(take(self, &where.offset, sizeof where.offset));
    MOTH_TRY(take_dtype(self, &dtype));
    MOTH_TRY(take_sizes(self, &where.ndim, where.shape));
    MOTH_TRY(take_sizes(self, &stride_count, where.strides));
    if (buffer >= self->buffers.count || stride_count != where.ndim ||
        !lies_within(&where, dtype_size(dtype), self->buffers.items[buffer]->numel))
        return DAMAGED(self, "a constant does not lie in its buffer");
    moth_tensor *view;
    MOTH_TRY(buffer_view(self->context, self->buffers.items[buffer], dtype, &where, &view));
    moth_status status = graph_add_constant(self->context, self->graph, view);
    moth_tensor_release(view);
    return status;
}

static moth_status take_tables(reader *self);

static moth_status take_intrinsic(reader *self, const char *name, int count, int result_count) {
    moth_graph *graph = self->graph;
    for (int i = 0; i < count; i++) {
        operand arg;
        MOTH_TRY(take_operand(self, &arg));
        MOTH_TRY(graph_add_arg(self->context, graph, arg));
    }
    MOTH_TRY(graph_add_intrinsic(self->context, graph, name, count, result_count));
    moth_graph *body = graph->steps.items[graph->steps.count - 1].body;
    if (!body)
        return MOTH_OK;
    self->graph = body;
    moth_status status = take_tables(self);
    self->graph = graph;
    MOTH_TRY(status);
    if (body->outputs.count != result_count) /* before anything takes memory for so many */
        return DAMAGED(self, "a scan's body does not give its results");
    return graph_finish(self->context, body);
}

static moth_status take_step(reader *self) {
    const char *name;
    const moth_op *op;
    int result_count = 0, count = 0;
    MOTH_TRY(take_text(self, &name));
    MOTH_TRY(take_count(self, &result_count));
    MOTH_TRY(take_count(self, &count));
    if (*name == '@')
        return take_intrinsic(self, name, count, result_count);
    bool infers = *name == '?';
    if (moth_op_find(self->context, name + infers, &op) != MOTH_OK)
        return context_fail(self->context,
                            "it needs the op '%.80s'; load its library first, or use a newer Moth", name);
    if (result_count != op->schema->result_count || count > op->schema->arg_count)
        return context_fail(self->context,
                            "it has a call with %d arguments and %d results, which does not suit %s", count,
                            result_count, op->schema->text);
    for (int i = 0; i < count; i++) {
        operand arg;
        MOTH_TRY(take_operand(self, &arg));
        if (self->device && i == op->device_arg && arg.from == FROM_LITERAL)
            arg.literal = (moth_value){.kind = MOTH_KIND_DEVICE, .device = self->device};
        MOTH_TRY(graph_add_arg(self->context, self->graph, arg));
    }
    MOTH_TRY(graph_add_step(self->context, self->graph, op, count));
    self->graph->steps.items[self->graph->steps.count - 1].infers = infers;
    return MOTH_OK;
}

static moth_status take_output(reader *self) {
    operand output;
    moth_graph_output type = {.ndim = UNDESCRIBED};
    if (self->graph->version > 2)
        MOTH_TRY(take_type(self, &type));
    MOTH_TRY(take_operand(self, &output));
    return graph_add_output(self->context, self->graph, output, &type);
}

/* ---- The whole ---- */

static moth_status take_tables(reader *self) {
    static moth_status (*const parts[])(reader *) = {take_input, take_buffer, take_constant, take_step,
                                                     take_output};
    for (size_t part = 0; part < sizeof parts / sizeof *parts; part++) {
        int count = 0;
        MOTH_TRY(take_count(self, &count));
        for (int i = 0; i < count; i++)
            MOTH_TRY(parts[part](self));
    }
    return MOTH_OK;
}

static moth_status take_graph(reader *self) {
    moth_value text = {MOTH_KIND_STRING};
    MOTH_TRY(graph_new(self->context, &self->graph));
    MOTH_TRY(read_description(self));
    int version = 1; /* it changes what numbers mean, so the checksum covers a copy of it */
    if (self->graph->version > 1)
        MOTH_TRY(take_count(self, &version));
    if (version != self->graph->version)
        return DAMAGED(self, "its header is wrong");
    MOTH_TRY(take_text(self, &text.string));
    if (*text.string)
        MOTH_TRY(moth_value_copy(self->context, &text, &self->graph->layout));
    MOTH_TRY(take_tables(self));
    if (self->used < self->description_bytes || self->offset < self->size)
        return DAMAGED(self, "it goes on after its end");
    return graph_finish(self->context, self->graph);
}

static moth_status read_graph(reader *self, moth_graph **graph) {
    crc_start(&self->crc);
    moth_status status = take_graph(self);
    for (int i = 0; i < self->buffers.count; i++)
        moth_tensor_release(self->buffers.items[i]);
    moth_free(self->buffers.items);
    moth_free(self->numbers.items);
    moth_free(self->description);
    if (status != MOTH_OK)
        moth_graph_free(self->graph);
    *graph = status == MOTH_OK ? self->graph : NULL;
    return status;
}

moth_status graph_decode(moth_context *context, const void *bytes, size_t size, const moth_device *device,
                         moth_graph **graph) {
    return read_graph(&(reader){context, device, .bytes = bytes, .size = bytes ? (int64_t)size : 0}, graph);
}

moth_status graph_load(moth_context *context, const char *path, const moth_device *device,
                       moth_graph **graph) {
    file opened;
    const char *error = file_open(&opened, path);
    *graph = NULL;
    moth_status status = error ? context_fail(context, "%s", error)
                               : read_graph(&(reader){context, device, &opened, .size = opened.size}, graph);
    file_close(&opened);
    return status;
}

static moth_status blame(moth_context *context, moth_status status, const char *caller, const char *path) {
    char cause[sizeof context->error];
    if (status != MOTH_OK) {
        memcpy(cause, context->error, sizeof cause);
        context_report(context, "%s%s: %s", caller, path, cause);
    }
    return status;
}

moth_status moth_graph_decode(moth_context *context, const void *bytes, size_t size,
                              const moth_device *device, moth_graph **graph) {
    return blame(context, graph_decode(context, bytes, size, device, graph), "decode", "");
}

moth_status moth_graph_load(moth_context *context, const char *path, const moth_device *device,
                            moth_graph **graph) {
    return blame(context, graph_load(context, path, device, graph), "load: ", path);
}

/* Writing a graph file. */
#include "base/array.h"
#include "base/os.h"
#include "core/call.h"
#include "core/dtype.h"
#include "format.h"
#include "intrinsics.h"

#include <stdlib.h>

/* Where a constant goes. Those that may share memory go into one buffer, so that they still do when loaded.
 */
typedef struct placement {
    int leader, next;    /* the first constant of its buffer, by address, and the next one or -1 */
    int buffer;          /* of a leader: the buffer's number */
    uintptr_t low, high; /* of a leader: the addresses that the buffer stands for */
    layout where;
} placement;

typedef struct writer {
    moth_context *context;
    const moth_graph *graph;
    placement *places;
    int buffer_count;
    LIST_OF(char) description;
    bool lacks_memory;
    file draft;
    crc_table crc;
} writer;

/* ---- Constants ---- */

static int64_t span_of(const moth_tensor *x) {
    int64_t last = 0;
    for (int d = 0; d < x->ndim; d++)
        last += (x->shape[d] - 1) * x->strides[d];
    return x->numel ? last + 1 : 0;
}

static moth_status check_constant(moth_context *context, const moth_tensor *x, int index) {
    const char *error = tensor_of(x)->wrapper ? "is sparse or a wrapper's, and only plain ones can be saved"
                        : tensor_of(x)->storage->revoked ? "is over host memory that was revoked"
                        : x->device->shapes_only         ? "has no elements to save"
                                                         : NULL;
    return error ? context_fail(context, "constant %d %s", index + 1, error) : MOTH_OK;
}

/* The addresses that a constant's elements lie between. */
typedef struct range {
    uintptr_t device, low, high;
    int constant;
} range;

static int by_address(const void *first, const void *second) {
    const range *a = first, *b = second;
    if (a->device != b->device)
        return a->device < b->device ? -1 : 1;
    return a->low != b->low ? (a->low < b->low ? -1 : 1) : a->constant - b->constant;
}

/* Gives one buffer to `count` constants. One keeps its strides, unless it has gaps and the buffer to itself.
 */
static void place_together(writer *self, const range *ranges, int count, uintptr_t high) {
    placement *leader = &self->places[ranges->constant];
    leader->low = ranges->low / sizeof(double) * sizeof(double); /* so that offsets are aligned */
    leader->high = high;
    for (int i = 0; i < count; i++) {
        const moth_tensor *x = self->graph->constants.items[ranges[i].constant].tensor;
        placement *own = &self->places[ranges[i].constant];
        bool packs = count == 1 && (x->numel == 0 || span_of(x) > x->numel);
        own->leader = ranges->constant;
        own->next = i + 1 < count ? ranges[i + 1].constant : -1;
        own->where = packs ? layout_contiguous(x->ndim, x->shape) : tensor_layout(x);
        own->where.offset = (int64_t)(ranges[i].low - leader->low);
        if (packs)
            leader->high = ranges->low + (uintptr_t)(x->numel * dtype_size(x->dtype));
    }
}

static moth_status place_constants(writer *self) {
    int count = self->graph->constants.count;
    range *ranges = moth_calloc((size_t)count + 1, sizeof *ranges);
    if (!ranges)
        return context_no_memory(self->context);
    for (int i = 0; i < count; i++) {
        const moth_tensor *x = self->graph->constants.items[i].tensor;
        uintptr_t low = x->numel ? (uintptr_t)x->data : 0;
        ranges[i] =
            (range){(uintptr_t)x->device, low, low + (uintptr_t)(span_of(x) * dtype_size(x->dtype)), i};
    }
    qsort(ranges, (size_t)count, sizeof *ranges, by_address);
    for (int first = 0, end = 1; first < count; first = end++) {
        uintptr_t high = ranges[first].high;
        for (; end < count && ranges[end].device == ranges[first].device && ranges[end].low < high; end++)
            high = ranges[end].high > high ? ranges[end].high : high;
        place_together(self, &ranges[first], end - first, high);
    }
    moth_free(ranges);
    for (int i = 0; i < count; i++) {
        if (self->places[i].leader == i)
            self->places[i].buffer = self->buffer_count++;
    }
    return MOTH_OK;
}

/* What an expanded tensor repeats is copied once. */
static moth_status copy_constant(const writer *self, const moth_tensor *buffer, int index) {
    const moth_tensor *x = self->graph->constants.items[index].tensor;
    layout to = self->places[index].where, from = tensor_layout(x);
    for (int d = 0; d < x->ndim; d++) {
        if (x->strides[d] == 0 && to.strides[d] == 0)
            to.shape[d] = from.shape[d] = 1;
    }
    moth_tensor *target, *source;
    MOTH_TRY(buffer_view(self->context, buffer, x->dtype, &to, &target));
    moth_status status = (source = tensor_view(self->context->pool, x, &from))
                             ? copy_elements(self->context, target, source)
                             : context_no_memory(self->context);
    moth_tensor_release(source);
    moth_tensor_release(target);
    return status;
}

/* ---- The description ---- */

static void put(writer *self, const void *bytes, size_t count) {
    int used = self->description.count;
    if (count > MAX_DESCRIPTION_BYTES ||
        !ARRAY_RESERVE(self->description.items, self->description.capacity, used + (int)count)) {
        self->lacks_memory = true;
    } else if (count) {
        memcpy(self->description.items + used, bytes, count);
        self->description.count += (int)count;
    }
}

static void put_byte(writer *self, int byte) {
    put(self, &(uint8_t){(uint8_t)byte}, 1);
}

static void put_count(writer *self, int count) {
    put(self, &(uint32_t){(uint32_t)count}, sizeof(uint32_t));
}

static void put_numbers(writer *self, const void *numbers, int count) {
    put_count(self, count);
    put(self, numbers, (size_t)count * sizeof(int64_t));
}

static void put_text(writer *self, const char *text) {
    put(self, text, strlen(text) + 1);
}

/* Gives false if a file has no form for it. */
static bool put_operand(writer *self, const operand *which) {
    static const operand_tag tags[] = {
        [MOTH_KIND_BOOL] = OPERAND_BOOL,   [MOTH_KIND_INT] = OPERAND_INT,
        [MOTH_KIND_FLOAT] = OPERAND_FLOAT, [MOTH_KIND_STRING] = OPERAND_STRING,
        [MOTH_KIND_DTYPE] = OPERAND_DTYPE, [MOTH_KIND_DEVICE] = OPERAND_DEVICE,
        [MOTH_KIND_INTS] = OPERAND_INTS,   [MOTH_KIND_FLOATS] = OPERAND_FLOATS};
    const moth_value *value = &which->literal;
    if (value->kind > MOTH_KIND_FLOATS)
        return false;
    put_byte(self, (int)(which->from >= 0            ? OPERAND_VALUE
                         : which->from == FROM_LIST  ? OPERAND_VALUES
                         : value_is_lua_int64(value) ? OPERAND_INT64
                                                     : tags[value->kind]));
    if (which->from >= 0)
        put_count(self, which->from);
    else if (value->kind == MOTH_KIND_BOOL)
        put_byte(self, value->boolean);
    else if (value->kind == MOTH_KIND_INT || value->kind == MOTH_KIND_FLOAT)
        put(self, &value->integer, sizeof value->integer);
    else if (value->kind == MOTH_KIND_STRING)
        put_text(self, value->string);
    else if (value->kind == MOTH_KIND_DTYPE)
        put_text(self, moth_dtype_name(value->dtype));
    else if (value->kind == MOTH_KIND_DEVICE)
        put_text(self, value->device->name);
    else if (value->kind != MOTH_KIND_NONE)
        put_numbers(self, value->integers, value->count);
    return true;
}

static moth_status put_tables(writer *self, const moth_graph *graph);

static moth_status put_step(writer *self, const moth_graph *graph, const step *each) {
    const moth_op *op = each->op;
    if (op && op->id & 1)
        return context_fail(self->context, "%s is written in Lua, and a saved graph has only native ops",
                            op->name);
    if (each->infers)
        put_byte(self, '?');
    put_text(self, op ? op->symbol->name : each->intrinsic->name);
    put_count(self, each->result_count);
    put_count(self, each->arg_count);
    for (int i = 0; i < each->arg_count; i++) {
        const operand *arg = &graph->args.items[each->first_arg + i];
        if (!put_operand(self, arg))
            return context_fail(self->context, "%s: argument '%s' is %s, which cannot be saved",
                                op ? op->name : each->intrinsic->name, op ? op->schema->args[i].name : "?",
                                value_show(&arg->literal).text);
    }
    return each->body ? put_tables(self, each->body) : MOTH_OK;
}

static void put_constants(writer *self) {
    const constant *all = self->graph->constants.items;
    put_count(self, self->buffer_count);
    for (int i = 0; i < self->graph->constants.count; i++) {
        if (self->places[i].leader == i) {
            put_text(self, all[i].tensor->device->name);
            put(self, &(uint64_t){self->places[i].high - self->places[i].low}, sizeof(uint64_t));
        }
    }
    put_count(self, self->graph->constants.count);
    for (int i = 0; i < self->graph->constants.count; i++) {
        const layout *where = &self->places[i].where;
        put_count(self, self->places[self->places[i].leader].buffer);
        put(self, &where->offset, sizeof where->offset);
        put_text(self, moth_dtype_name(all[i].tensor->dtype));
        put_numbers(self, where->shape, where->ndim);
        put_numbers(self, where->strides, where->ndim);
    }
}

static void put_type(writer *self, const moth_graph_input *type) {
    put_text(self, type->name);
    put_byte(self, type->device ? DESCRIBED_TENSOR : type->ndim == UNDESCRIBED ? NO_DESCRIPTION : NO_TENSOR);
    if (type->device) {
        put_text(self, type->device->name);
        put_text(self, moth_dtype_name(type->dtype));
        put_numbers(self, type->shape, type->ndim);
    }
    for (int d = 0; d < type->ndim; d++) {
        put_byte(self, type->names[d] != NULL);
        if (type->names[d])
            put_text(self, type->names[d]);
    }
}

static moth_status put_tables(writer *self, const moth_graph *graph) {
    put_count(self, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++)
        put_type(self, &graph->inputs.items[i]);
    if (graph == self->graph) {
        put_constants(self);
    } else { /* a body has no buffers and no constants */
        put_count(self, 0);
        put_count(self, 0);
    }
    put_count(self, graph->steps.count);
    for (int i = 0; i < graph->steps.count; i++)
        MOTH_TRY(put_step(self, graph, &graph->steps.items[i]));
    put_count(self, graph->outputs.count);
    for (int i = 0; i < graph->outputs.count; i++) {
        put_type(self, &graph->output_types.items[i]);
        put_operand(self, &graph->outputs.items[i]);
    }
    return MOTH_OK;
}

static moth_status put_description(writer *self) {
    const moth_graph *graph = self->graph;
    put_count(self, GRAPH_VERSION);
    put_text(self, graph->layout.kind == MOTH_KIND_STRING ? graph->layout.string : "");
    MOTH_TRY(put_tables(self, graph));
    if (self->description.count > MAX_DESCRIPTION_BYTES)
        return context_fail(self->context, "the steps take more than %d bytes", MAX_DESCRIPTION_BYTES);
    return self->lacks_memory ? context_no_memory(self->context) : MOTH_OK;
}

/* ---- The file ---- */

static moth_status check_file(const writer *self, const char *error) {
    return error ? context_fail(self->context, "%s", error) : MOTH_OK;
}

static moth_status write_section(const writer *self, const void *bytes, int64_t count) {
    uint32_t crc = crc_of(&self->crc, bytes, count);
    MOTH_TRY(check_file(self, file_write(&self->draft, bytes, count)));
    return check_file(self, file_write(&self->draft, &crc, sizeof crc));
}

/* The gaps are zeros, since they may hold any data of the host's. */
static moth_status write_buffer(const writer *self, int leader) {
    int64_t bytes = (int64_t)(self->places[leader].high - self->places[leader].low);
    moth_tensor *buffer = tensor_new(self->context->pool, device_default(), MOTH_UINT8, 1, &bytes);
    if (!buffer)
        return context_no_memory(self->context);
    memset(buffer->data, 0, (size_t)bytes);
    moth_status status = MOTH_OK;
    for (int i = leader; status == MOTH_OK && i >= 0; i = self->places[i].next)
        status = copy_constant(self, buffer, i);
    if (status == MOTH_OK)
        status = write_section(self, buffer->data, bytes);
    moth_tensor_release(buffer);
    return status;
}

static moth_status write_file(writer *self, const char *path) {
    graph_header header = {.version = GRAPH_VERSION, .description_bytes = (uint32_t)self->description.count};
    memcpy(header.magic, GRAPH_MAGIC, sizeof header.magic);
    crc_start(&self->crc);
    MOTH_TRY(check_file(self, file_create(&self->draft, path)));
    MOTH_TRY(check_file(self, file_write(&self->draft, &header, sizeof header)));
    MOTH_TRY(write_section(self, self->description.items, self->description.count));
    for (int i = 0; i < self->graph->constants.count; i++) {
        if (self->places[i].leader == i)
            MOTH_TRY(write_buffer(self, i));
    }
    return check_file(self, file_commit(&self->draft));
}

moth_status graph_save(moth_context *context, const moth_graph *graph, const char *path) {
    for (int i = 0; i < graph->constants.count; i++)
        MOTH_TRY(check_constant(context, graph->constants.items[i].tensor, i));
    writer self = {context, graph, moth_calloc((size_t)graph->constants.count + 1, sizeof(placement))};
    if (!self.places)
        return context_no_memory(context);
    moth_status status = place_constants(&self);
    if (status == MOTH_OK)
        status = put_description(&self);
    if (status == MOTH_OK) {
        status = write_file(&self, path);
        file_close(&self.draft);
    }
    moth_free(self.description.items);
    moth_free(self.places);
    return status;
}

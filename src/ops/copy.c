/* Ops that copy, convert or read elements. A backend needs kernels for copy_, fill_ and item only. */
#include "rules.h"

#include <string.h>

static moth_status check_source(const moth_call *call, const moth_tensor *source, const moth_device *target) {
    if (source->device->shapes_only && !target->shapes_only)
        return moth_fail(call, "a tensor on %s has no elements to copy", source->device->name);
    return MOTH_OK;
}

static moth_status copy(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor, *source = call->args[1].tensor;
    layout where;
    if (!broadcast_to(source, x->ndim, x->shape, &where))
        return moth_fail(call, "cannot copy %s into %s", SHAPE_OF(source), SHAPE_OF(x));
    MOTH_TRY(check_source(call, source, x->device));
    return output_like(call, x);
}

static moth_status fill(moth_call *call) {
    const moth_value *value = &call->args[1];
    if (value->kind == MOTH_KIND_TENSOR && value->tensor->ndim)
        return moth_fail(call, "the value must be a number or a 0-d tensor, got %s; use copy_",
                         SHAPE_OF(value->tensor));
    MOTH_TRY(check_written(call, value, call->args[0].tensor->dtype));
    return output_like(call, call->args[0].tensor);
}

static moth_status clone(moth_call *call) {
    return output_like(call, call->args[0].tensor);
}

static moth_status contiguous(moth_call *call) {
    return call->args[0].tensor->contiguous ? output_alias(call) : clone(call);
}

static moth_status to(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    moth_dtype dtype = dtype_or(&call->args[call->count - 2], x->dtype);
    bool stays = call->args[1].kind != MOTH_KIND_DEVICE || call->args[1].device == x->device;
    if (dtype == x->dtype && stays && !call->args[call->count - 1].boolean)
        return output_alias(call);
    MOTH_TRY(check_source(call, x, moth_call_device(call)));
    return moth_call_output(call, 0, dtype, x->ndim, x->shape);
}

static moth_status copy_unless_alias(moth_call *call) {
    moth_tensor *out = call->results[0].tensor;
    if (tensor_of(out)->storage == tensor_of(call->args[0].tensor)->storage)
        return MOTH_OK;
    return write_into(call, out, call->args[0]);
}

static moth_status item(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    if (x->numel != 1)
        return moth_fail(call, "needs a tensor of one element, got %s; use totable", SHAPE_OF(x));
    return MOTH_OK;
}

/* As in PyTorch, an empty 1-d tensor joins with anything. */
static bool is_placeholder(const moth_tensor *part) {
    return part->ndim == 1 && part->numel == 0;
}

static moth_status cat(moth_call *call) {
    moth_tensor *const *parts = call->args[0].tensors;
    int count = call->args[0].count, model = 0, dim;
    if (count == 0)
        return moth_fail(call, "needs at least one tensor");
    while (model < count - 1 && is_placeholder(parts[model]))
        model++;
    if (parts[model]->ndim == 0)
        return moth_fail(call, "cannot join 0-d tensors; use stack");
    MOTH_TRY(resolve_dim(call, call->args[1].integer, parts[model]->ndim, &dim));
    layout out = tensor_layout(parts[model]);
    moth_dtype dtype = parts[model]->dtype;
    int64_t total = 0;
    for (int i = 0; i < count; i++) {
        dtype = dtype_promote(dtype, parts[i]->dtype);
        if (is_placeholder(parts[i]))
            continue;
        out.shape[dim] = dim < parts[i]->ndim ? parts[i]->shape[dim] : 0;
        if (!tensor_has_shape(parts[i], out.ndim, out.shape))
            return moth_fail(call, "cannot join %s and %s (tensor %d) along dimension %d",
                             SHAPE_OF(parts[model]), SHAPE_OF(parts[i]), i + 1, dim + 1);
        total += total <= MAX_ELEMENTS ? out.shape[dim] : 0;
    }
    out.shape[dim] = total;
    return moth_call_output(call, 0, dtype, out.ndim, out.shape);
}

static moth_status stack(moth_call *call) {
    moth_tensor *const *parts = call->args[0].tensors;
    int count = call->args[0].count, dim;
    if (count == 0)
        return moth_fail(call, "needs at least one tensor");
    const moth_tensor *first = parts[0];
    MOTH_TRY(resolve_dim(call, call->args[1].integer, first->ndim + 1, &dim));
    moth_dtype dtype = first->dtype;
    for (int i = 1; i < count; i++) {
        if (!tensor_has_shape(parts[i], first->ndim, first->shape))
            return moth_fail(call, "tensor %d has the shape {%s}, but the first has {%s}", i + 1,
                             SHAPE_OF(parts[i]), SHAPE_OF(first));
        dtype = dtype_promote(dtype, parts[i]->dtype);
    }
    int64_t shape[MOTH_MAX_DIMS + 1];
    for (int d = 0; d <= first->ndim; d++)
        shape[d] = d == dim ? count : first->shape[d - (d > dim)];
    return moth_call_output(call, 0, dtype, first->ndim + 1, shape);
}

/* For cat and stack. A part of a stack lacks the dimension along which the parts are joined. */
static moth_status copy_parts(moth_call *call) {
    moth_tensor *out = call->results[0].tensor, *target;
    int dim = moth_dim_offset(call->args[1].integer, out->ndim);
    int64_t offset = 0;
    for (int i = 0; i < call->args[0].count; i++) {
        moth_tensor *part = call->args[0].tensors[i];
        if (part->numel == 0)
            continue;
        bool stacked = part->ndim < out->ndim;
        layout where = tensor_layout(part);
        where.offset = offset;
        for (int d = 0; d < part->ndim; d++)
            where.strides[d] = out->strides[d + (stacked && d >= dim)];
        MOTH_TRY(call_temporary_view(call, out, &where, &target));
        MOTH_TRY(write_into(call, target, value_of_tensor(part)));
        offset += (stacked ? 1 : part->shape[dim]) * out->strides[dim];
    }
    return MOTH_OK;
}

/* The width before dimension `dim` or, if `after`, after it. The widths start with the last dimension's. */
static int64_t pad_width(const moth_call *call, int dim, bool after) {
    int at = 2 * (call->args[0].tensor->ndim - 1 - dim) + after;
    int64_t width = at < call->args[1].count ? call->args[1].integers[at] : 0, limit = 2 * MAX_ELEMENTS;
    return width > limit ? limit : width < -limit ? -limit : width; /* so that sums cannot overflow */
}

/* The part of x that negative widths leave. */
static layout cropped(const moth_call *call) {
    layout kept = tensor_layout(call->args[0].tensor);
    for (int d = 0; d < kept.ndim; d++) {
        int64_t before = pad_width(call, d, false), after = pad_width(call, d, true);
        kept.shape[d] += (before < 0 ? before : 0) + (after < 0 ? after : 0);
        kept.offset -= before < 0 ? before * kept.strides[d] : 0;
    }
    return kept;
}

typedef enum pad_mode { PAD_CONSTANT, PAD_REFLECT, PAD_REPLICATE, PAD_CIRCULAR, PAD_UNKNOWN } pad_mode;

static pad_mode mode_of(const moth_call *call) {
    static const char names[][10] = {"constant", "reflect", "replicate", "circular"};
    int mode = PAD_CONSTANT;
    while (mode < PAD_UNKNOWN && strcmp(names[mode], call->args[2].string) != 0)
        mode++;
    return (pad_mode)mode;
}

static moth_status pad(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    int count = call->args[1].count;
    pad_mode mode = mode_of(call);
    if (mode == PAD_UNKNOWN)
        return moth_fail(
            call, "mode must be \"constant\", \"reflect\", \"replicate\" or \"circular\", got \"%.40s\"",
            call->args[2].string);
    if (mode != PAD_CONSTANT && call->args[3].kind != MOTH_KIND_NONE && value_as_number(&call->args[3]) != 0)
        return moth_fail(call, "only the mode \"constant\" takes a value");
    if (count % 2 == 1 || count > 2 * x->ndim)
        return moth_fail(call, "needs two widths for each of the last dimensions of %s, got %d", SHAPE_OF(x),
                         count);
    MOTH_TRY(check_written(call, &call->args[3], x->dtype));
    layout out = cropped(call);
    for (int d = x->ndim - 1; d >= 0; d--) {
        if (out.shape[d] < 0)
            return moth_fail(call, "cannot cut %" PRId64 " from dimension %d of %s",
                             x->shape[d] - out.shape[d], d + 1, SHAPE_OF(x));
        int64_t before = pad_width(call, d, false), after = pad_width(call, d, true);
        int64_t widest = before > after ? before : after;
        if (mode != PAD_CONSTANT && widest > 0 &&
            (out.shape[d] == 0 || (mode == PAD_REFLECT && widest >= x->shape[d])))
            return moth_fail(call, "dimension %d of %s is too short to pad by %" PRId64 " in the mode \"%s\"",
                             d + 1, SHAPE_OF(x), widest, call->args[2].string);
        out.shape[d] = x->shape[d] + before + after;
    }
    return output_in_shape(call, &out);
}

/* Where the element at `position`, which is in a margin, comes from, both counted from 0. As in PyTorch, a
 * circle leaves out what is cropped, and a reflection does not. */
static int64_t margin_source(pad_mode mode, int64_t position, int64_t before, int64_t size, int64_t kept) {
    int64_t at = position - before, first = before < 0 ? -before : 0, last = size - 1;
    if (mode == PAD_CIRCULAR)
        return first + ((at - first) % kept + kept) % kept;
    if (mode == PAD_REFLECT)
        return at < 0 ? -at : 2 * last - at;
    return at < 0 ? 0 : last;
}

static moth_status narrowed(moth_call *call, const moth_tensor *x, int dim, int64_t start, int64_t length,
                            moth_tensor **part) {
    layout where = tensor_layout(x);
    where.shape[dim] = length;
    where.offset = start * x->strides[dim];
    return call_temporary_view(call, x, &where, part);
}

/* Fills a margin of `target`, which is `length` slices from `start`, with slices of `source`. */
static moth_status fill_margin(moth_call *call, moth_tensor *target, moth_tensor *source, int dim,
                               int64_t start, int64_t length) {
    int64_t before = pad_width(call, dim, false), kept = cropped(call).shape[dim];
    pad_mode mode = mode_of(call);
    const moth_op *index_select;
    moth_tensor *listed, *index, *selected;
    if (length == 0)
        return MOTH_OK;
    MOTH_TRY(moth_op_find(call->context, "index_select", &index_select));
    MOTH_TRY(call_temporary(call, device_default(), MOTH_INT64, length, &listed));
    for (int64_t i = 0; i < length; i++)
        ((int64_t *)listed->data)[i] = 1 + margin_source(mode, start + i, before, source->shape[dim], kept);
    MOTH_TRY(call_temporary(call, target->device, MOTH_INT64, length, &index));
    MOTH_TRY(write_into(call, index, value_of_tensor(listed)));
    moth_value args[] = {
        value_of_tensor(source), {MOTH_KIND_INT, .integer = dim + 1}, value_of_tensor(index)};
    MOTH_TRY(call_inner(call, index_select, args, &selected));
    MOTH_TRY(narrowed(call, target, dim, start, length, &target));
    return write_into(call, target, value_of_tensor(selected));
}

/* Pads one dimension of `source` with its own elements. */
static moth_status pad_dimension(moth_call *call, moth_tensor *target, moth_tensor *source, int dim) {
    int64_t before = pad_width(call, dim, false), lead = before > 0 ? before : 0,
            kept = cropped(call).shape[dim];
    MOTH_TRY(fill_margin(call, target, source, dim, 0, lead));
    MOTH_TRY(fill_margin(call, target, source, dim, lead + kept, target->shape[dim] - lead - kept));
    MOTH_TRY(narrowed(call, source, dim, lead - before, kept, &source));
    MOTH_TRY(narrowed(call, target, dim, lead, kept, &target));
    return write_into(call, target, value_of_tensor(source));
}

/* Pads each dimension that has widths in turn, from the last. */
static moth_status pad_with_own(moth_call *call) {
    moth_tensor *out = call->results[0].tensor, *source = call->args[0].tensor, *target;
    int first = out->ndim - call->args[1].count / 2;
    for (int d = out->ndim - 1; d > first; d--, source = target) {
        moth_tensor model = *source;
        model.numel = model.numel / model.shape[d] * out->shape[d];
        model.shape[d] = out->shape[d];
        MOTH_TRY(call_temporary_like(call, out->device, out->dtype, &model, &target));
        MOTH_TRY(pad_dimension(call, target, source, d));
    }
    return pad_dimension(call, out, source, first);
}

static moth_status copy_padded(moth_call *call) {
    if (mode_of(call) != PAD_CONSTANT && call->args[1].count && call->results[0].tensor->numel)
        return pad_with_own(call);
    moth_tensor *out = call->results[0].tensor, *source, *target;
    layout kept = cropped(call), inside = kept;
    int64_t count = 1;
    inside.offset = 0;
    for (int d = 0; d < out->ndim; d++) {
        int64_t before = pad_width(call, d, false);
        inside.strides[d] = out->strides[d];
        inside.offset += before > 0 ? before * out->strides[d] : 0;
        count *= kept.shape[d];
    }
    if (count < out->numel)
        MOTH_TRY(
            write_into(call, out, call->args[3].kind == MOTH_KIND_NONE ? value_of_number(0) : call->args[3]));
    if (count == 0)
        return MOTH_OK;
    MOTH_TRY(call_temporary_view(call, call->args[0].tensor, &kept, &source));
    MOTH_TRY(call_temporary_view(call, out, &inside, &target));
    return write_into(call, target, value_of_tensor(source));
}

/* Gives x a larger storage, which starts with what the old one has from x on. Other views keep the old one.
 */
static moth_status outgrow(moth_call *call, moth_tensor *x, const layout *wanted, int64_t numel) {
    layout kept = {.ndim = 1, .shape = {tensor_room(x)}, .strides = {1}};
    if (tensor_of(x)->storage->borrowed)
        return moth_fail(call,
                         "%s needs %" PRId64 " elements, but the borrowed memory has %" PRId64
                         " without gaps; clone the tensor first",
                         SHAPE_OF(wanted), numel, kept.shape[0]);
    moth_tensor *larger, *source, *target;
    MOTH_TRY(call_temporary(call, x->device, x->dtype, numel, &larger));
    MOTH_TRY(call_temporary_view(call, x, &kept, &source));
    MOTH_TRY(call_temporary_view(call, larger, &kept, &target));
    MOTH_TRY(write_into(call, target, value_of_tensor(source)));
    tensor_rearrange(x, larger, wanted->ndim, wanted->shape);
    return MOTH_OK;
}

/* The rule does all the work, so that it is done on meta too. */
static moth_status resize(moth_call *call) {
    moth_tensor *x = call->args[0].tensor;
    const moth_value *given = &call->args[1];
    int ndim = given->kind == MOTH_KIND_TENSOR ? given->tensor->ndim : given->count;
    const int64_t *shape = given->kind == MOTH_KIND_TENSOR ? given->tensor->shape : given->integers;
    int64_t numel;
    MOTH_TRY(call_check_shape(call, ndim, shape, &numel));
    layout wanted = layout_contiguous(ndim, shape);
    call_replace(call, 1, (moth_value){0}); /* it is not read, so it needs no copy if it overlaps x */
    if (tensor_has_shape(x, wanted.ndim, wanted.shape))
        return output_like(call, x);
    if (numel > tensor_room(x))
        MOTH_TRY(outgrow(call, x, &wanted, numel));
    else
        tensor_rearrange(x, x, wanted.ndim, wanted.shape);
    return output_like(call, x);
}

const op_row copy_ops[] = {
    OP("copy_(Tensor(a!) x, Tensor src) -> Tensor(a!)", TAG_POINTWISE | CROSS_DEVICE | COPIES | SAME_BITS,
       copy),
    OP("fill_(Tensor(a!) x, Tensor|Scalar value) -> Tensor(a!)", TAG_POINTWISE | COPIES | SAME_BITS, fill),
    OP("item(Tensor x) -> Scalar", TAG_DATA_DEPENDENT | SAME_BITS, item),
    PORTABLE_OP("clone(Tensor x) -> Tensor", COPIES | SAME_BITS, clone, copy_unless_alias),
    PORTABLE_OP("contiguous(Tensor(a) x) -> Tensor(a)", COPIES | SAME_BITS, contiguous, copy_unless_alias),
    PORTABLE_OP("to(Tensor(a) x, dtype dtype, *, bool copy=False) -> Tensor(a)", COPIES | SAME_BITS, to,
                copy_unless_alias),
    PORTABLE_OP("to.device(Tensor(a) x, device device, dtype? dtype=None, *, bool copy=False) -> Tensor(a)",
                CROSS_DEVICE | COPIES | SAME_BITS, to, copy_unless_alias),
    PORTABLE_OP("cat(Tensor[] tensors, dim dim=1) -> Tensor", JOINS | SAME_BITS, cat, copy_parts),
    PORTABLE_OP("stack(Tensor[] tensors, dim dim=1) -> Tensor", JOINS | SAME_BITS, stack, copy_parts),
    PORTABLE_OP("pad(Tensor x, int[] pad, str mode=\"constant\", Scalar? value=None) -> Tensor",
                JOINS | SAME_BITS, pad, copy_padded),
    PORTABLE_OP("resize_(Tensor(a!) x, int[] shape) -> Tensor(a!)", RESIZES | TAG_UNINITIALIZED | SAME_BITS,
                resize, nothing_to_compute),
    PORTABLE_OP("resize_as_(Tensor(a!) x, Tensor other) -> Tensor(a!)",
                RESIZES | TAG_UNINITIALIZED | SAME_BITS, resize, nothing_to_compute),
    {0},
};

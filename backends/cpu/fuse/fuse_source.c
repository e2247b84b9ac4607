/* The C source of a nest's segments. It is made of the text of scalar_ops.h and of the instructions'
 * positions, so nothing in it comes from a script or a file. See fuse.h. */
#include "fuse.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>

/* Here the text is to have the name, not what this C library defines it as. */
#include "common/scalar.h"
#undef INFINITY

static const char *const FLOAT_TEXTS[POINTWISE_COUNT] = {
#define ANY_OP(name, operands, result) [POINTWISE_##name] = MOTH_QUOTE(result),
#define SPLIT_OP(name, operands, real, integer) ANY_OP(name, operands, real)
#define FLOAT_OP ANY_OP
#define TEST_OP ANY_OP
#include "common/scalar_ops.h"
};

/* Whether the text calls only functions that IEEE 754 defines to the last bit. */
static bool is_exact(const char *text) {
    static const char *const exact[] = {"fabs", "floor", "ceil", "rint", "trunc", "sqrt", NULL};
    for (const char *at = text; (at = strchr(at, '(')); at++) {
        const char *name = at, *const *known = exact;
        while (name > text && (isalnum((unsigned char)name[-1]) || name[-1] == '_'))
            name--;
        while (*known &&
               (strlen(*known) != (size_t)(at - name) || strncmp(name, *known, (size_t)(at - name)) != 0))
            known++;
        if (name < at && !*known)
            return false;
    }
    return true;
}

static const char *type_of(moth_dtype dtype) {
    static const char *const types[MOTH_FLOAT64 + 1] = {[MOTH_BOOL] = "uint8_t",
                                                        [MOTH_INT32] = "int32_t",
                                                        [MOTH_FLOAT32] = "float",
                                                        [MOTH_FLOAT64] = "double"};
    return types[dtype];
}

static bool is_wide_float(moth_dtype dtype) {
    return dtype == MOTH_FLOAT32 || dtype == MOTH_FLOAT64;
}

bool fuse_can_generate(const fused *self, const instruction *each) {
    if (each->action == FUSE_APPLY)
        return is_wide_float(each->dtype) && is_exact(FLOAT_TEXTS[each->function]);
    return type_of(self->instructions[each->in[0]].dtype) &&
           (is_wide_float(each->dtype) || each->dtype == MOTH_BOOL);
}

/* ---- Writing ---- */

typedef struct writer {
    const fused *code;
    char *text; /* NULL while the length is measured */
    size_t length, room;
} writer;

MOTH_PRINTF(2, 3) static void put(writer *self, const char *format, ...) {
    va_list values;
    va_start(values, format);
    self->length += (size_t)vsnprintf(self->text ? self->text + self->length : NULL,
                                      self->text ? self->room - self->length : 0, format, values);
    va_end(values);
}

/* Whether a segment reads a register from before it. */
static bool is_input(const fused *code, int segment, int index) {
    const instruction *own = &code->instructions[index];
    for (const instruction *each = own;
         (own->segment != segment) && each <= code->instructions + own->last_use &&
         each < code->instructions + code->count;
         each++) {
        for (int k = 0; each->segment == segment && k < each->count; k++) {
            if (each->in[k] == index)
                return true;
        }
    }
    return false;
}

static int parameter_count(const instruction *each) {
    int count = 0;
    while (each->action == FUSE_APPLY && !each->has_unit_alpha && count < MAX_PARAMETERS &&
           each->parameter_nodes[count] >= 0)
        count++;
    return count;
}

/* Register n is at mn, and its element is vn. The op's parameters are pn, qn and rn. */
static void put_addresses(writer *self, int segment, int index) {
    const instruction *each = &self->code->instructions[index];
    const char *type = type_of(each->dtype);
    if (each->segment == segment ? !each->is_inner : is_input(self->code, segment, index)) {
        if (each->is_scalar)
            put(self, "  const %s v%d = *MOTH_AT(%s, %d);\n", type, index, type, index);
        else
            put(self, "  %s *const m%d = MOTH_AT(%s, %d);\n", type, index, type, index);
    }
    for (int k = 0; each->segment == segment && k < parameter_count(each); k++)
        put(self, "  const %s %c%d = ((const %s *)numbers)[%zu];\n", type, "pqr"[k], index, type,
            (size_t)index * sizeof(parameters) / (size_t)each->size + (size_t)k);
}

static void put_value(writer *self, int index) {
    const instruction *each = &self->code->instructions[index];
    const char *type = type_of(each->dtype);
    if (each->action == FUSE_CONVERT) {
        bool is_truth = each->dtype == MOTH_BOOL || self->code->instructions[each->in[0]].dtype == MOTH_BOOL;
        put(self, "    const %s v%d = (%s)(v%d%s);\n", type, index, type, each->in[0],
            is_truth ? " != 0" : "");
        return;
    }
    put(self, "    %s v%d; { typedef %s T; const T ", type, index, type);
    for (int k = 0; k < each->count; k++)
        put(self, each->in[k] == index ? "%s%c = m%d[i]" : "%s%c = v%d", k ? ", " : "", "abc"[k],
            each -> in[k]);
    for (int k = 0; k < parameter_count(each); k++)
        put(self, ", %c = %c%d", "pqr"[k], "pqr"[k], index);
    put(self, "%s; v%d = (T)(%s); }\n", each->has_unit_alpha ? ", p = 1" : "", index,
        FLOAT_TEXTS[each->function]);
}

/* A turn of the loop reads all its elements before it writes any, so a result may lie where an operand does.
 */
static void put_segment(writer *self, int segment, int end) {
    const instruction *all = self->code->instructions;
    put(self, "if (segment == %d) for (int64_t row = 0; row < rows; row++) {\n", segment);
    for (int i = 0; i <= end; i++)
        put_addresses(self, segment, i);
    put(self, "  MOTH_INDEPENDENT for (int64_t i = 0; i < count; i++) {\n");
    for (int i = 0; i <= end; i++) {
        if (all[i].segment == segment)
            put_value(self, i);
        else if (!all[i].is_scalar && is_input(self->code, segment, i))
            put(self, "    const %s v%d = m%d[i];\n", type_of(all[i].dtype), i, i);
    }
    for (int i = 0; i <= end; i++) {
        if (all[i].segment == segment && !all[i].is_inner)
            put(self, "    m%d[i] = v%d;\n", i, i);
    }
    put(self, "  }\n}\n");
}

static void put_all(writer *self) {
    for (int i = 0; i < self->code->count; i++) {
        const instruction *each = &self->code->instructions[i];
        if (each->segment >= 0 && each->runs_at == i)
            put_segment(self, each->segment, i);
    }
}

native_loop *fuse_generate(const fused *self) {
    static const char *const options[] = {
        [SIMD_PORTABLE] = "",
        [SIMD_AVX2] = "-mavx2",
        [SIMD_AVX512] = "-mavx512f -mavx512vl -mavx512bw -mavx512dq -mprefer-vector-width=512"};
    writer measured = {self};
    put_all(&measured);
    writer source = {self, measured.length ? moth_malloc(measured.length + 1) : NULL, 0, measured.length + 1};
    if (!source.text)
        return NULL;
    put_all(&source);
    native_loop *found = native_loop_for(source.text, options[cpu_level]);
    moth_free(source.text);
    return found;
}

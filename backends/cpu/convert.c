#if !defined(__clang__) &&                                                                                   \
    !defined(__OPTIMIZE_SIZE__) /* A tiny loop across two cache lines takes half as long again. */
#pragma GCC optimize("align-loops=32")
#endif

#include "convert.h"

#include "base/build.h"
#include "common/scalar.h"
#include "cpu.h"
#include "cpu/simd/narrow_loops.h"

#include <string.h>

/* For each dtype: the type in memory, how to read one, and how to make one from any C number. */
typedef uint8_t stored_BOOL, stored_UINT8;
typedef int8_t stored_INT8;
typedef int32_t stored_INT32;
typedef int64_t stored_INT64;
typedef uint16_t stored_FLOAT16, stored_BFLOAT16;
typedef float stored_FLOAT32;
typedef double stored_FLOAT64;

#define LOAD_BOOL(x) ((x) != 0)
#define LOAD_UINT8(x) (x)
#define LOAD_INT8(x) (x)
#define LOAD_INT32(x) (x)
#define LOAD_INT64(x) (x)
#define LOAD_FLOAT16(x) float16_to_float(x)
#define LOAD_BFLOAT16(x) bfloat16_to_float(x)
#define LOAD_FLOAT32(x) (x)
#define LOAD_FLOAT64(x) (x)

#define WHOLE(x)                                                                                             \
    _Generic(x, float                                                                                        \
             : integer_from_float((double)(x)), double                                                       \
             : integer_from_float((double)(x)), default                                                      \
             : (x))
#define STORE_BOOL(x) ((x) != 0)
#define STORE_UINT8(x) ((uint8_t)WHOLE(x))
#define STORE_INT8(x) ((int8_t)WHOLE(x))
#define STORE_INT32(x) ((int32_t)WHOLE(x))
#define STORE_INT64(x) ((int64_t)WHOLE(x))
#define STORE_FLOAT16(x) float16_from_float((float)(x))
#define STORE_BFLOAT16(x) bfloat16_from_float((float)(x))
#define STORE_FLOAT32(x) ((float)(x))
#define STORE_FLOAT64(x) ((double)(x))

#define CONVERTED(from, to, x)                                                                               \
    (MOTH_##from == MOTH_##to && MOTH_##to != MOTH_BOOL ? (stored_##to)(x) : STORE_##to(LOAD_##from(x)))

/* clang-format off */
#define EACH_TARGET(X, from) X(from, BOOL) X(from, UINT8) X(from, INT8) X(from, INT32) X(from, INT64) \
    X(from, FLOAT16) X(from, BFLOAT16) X(from, FLOAT32) X(from, FLOAT64)
#define EACH_PAIR(X) EACH_TARGET(X, BOOL) EACH_TARGET(X, UINT8) EACH_TARGET(X, INT8) EACH_TARGET(X, INT32) \
    EACH_TARGET(X, INT64) EACH_TARGET(X, FLOAT16) EACH_TARGET(X, BFLOAT16) EACH_TARGET(X, FLOAT32) \
    EACH_TARGET(X, FLOAT64)
/* clang-format on */

/* Holds any element exactly. */
typedef struct number {
    bool is_real;
    double real;
    int64_t integer;
} number;

#define LOAD_CASE(in, from)                                                                                  \
    case MOTH_##from:                                                                                        \
        return MOTH_##from > MOTH_INT64                                                                      \
                   ? (number){true, .real = (double)LOAD_##from(*(const stored_##from *)(in))}               \
                   : (number){.integer = (int64_t)LOAD_##from(*(const stored_##from *)(in))};
#define STORE_CASE(out, to)                                                                                  \
    case MOTH_##to:                                                                                          \
        *(stored_##to *)(out) = x.is_real ? STORE_##to(x.real) : STORE_##to(x.integer);                      \
        break;

static number load(const void *in, moth_dtype from) {
    switch (from) { EACH_TARGET(LOAD_CASE, in) }
    return (number){0};
}

static void store(void *out, moth_dtype to, number x) {
    switch (to) { EACH_TARGET(STORE_CASE, out) }
}

/* One slow loop serves all the pairs with a dtype that the build leaves out. */
static void convert_any(const plane *target, const plane *source, int64_t rows, int64_t columns) {
    moth_dtype from = source->dtype, to = target->dtype;
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t i = 0; i < columns; i++) {
            char *out = target->data + row * target->row_step + i * target->step;
            const char *in = source->data + row * source->row_step + i * source->step;
            if (from == to && to != MOTH_BOOL)
                memmove(out, in, (size_t)moth_dtype_size(to));
            else
                store(out, to, load(in, from));
        }
    }
}

/* A contiguous row and a repeated element get loops of their own, which the compiler vectorises. */
#define DEFINE_CONVERTER(from, to)                                                                           \
    static void from##_to_##to(const plane *target, const plane *source, int64_t rows, int64_t columns) {    \
        int64_t out_stride = target->step / (int64_t)sizeof(stored_##to);                                    \
        int64_t in_stride = source->step / (int64_t)sizeof(stored_##from);                                   \
        for (int64_t row = 0; row < rows; row++) {                                                           \
            stored_##to *out = (stored_##to *)(target->data + row * target->row_step);                       \
            const stored_##from *in = (const stored_##from *)(source->data + row * source->row_step);        \
            if (out_stride == 1 && in_stride == 1 && columns >= 8) {                                         \
                for (int64_t i = 0; i < columns; i++)                                                        \
                    out[i] = CONVERTED(from, to, in[i]);                                                     \
            } else if (out_stride == 1 && in_stride == 0 && columns >= 8) {                                  \
                stored_##to repeated = CONVERTED(from, to, in[0]);                                           \
                for (int64_t i = 0; i < columns; i++)                                                        \
                    out[i] = repeated;                                                                       \
            } else {                                                                                         \
                for (int64_t i = 0; i < columns; i++)                                                        \
                    out[i * out_stride] = CONVERTED(from, to, in[i * in_stride]);                            \
            }                                                                                                \
        }                                                                                                    \
    }

/* A 16-bit float meets any other dtype by way of float32, so those pairs need no loops of their own. */
#define IS_NARROW(name) (MOTH_##name == MOTH_FLOAT16 || MOTH_##name == MOTH_BFLOAT16)
#define IS_STAGED(from, to)                                                                                  \
    ((IS_NARROW(from) || IS_NARROW(to)) && MOTH_##from != MOTH_##to && MOTH_##from != MOTH_FLOAT32 &&        \
     MOTH_##to != MOTH_FLOAT32)
#define LIST_CONVERTER(from, to)                                                                             \
    [MOTH_##from][MOTH_##to] = !KEEPS_DTYPE(MOTH_##from) || !KEEPS_DTYPE(MOTH_##to) ? NULL                   \
                               : IS_STAGED(from, to)                                ? convert_staged         \
                                                                                    : from##_to_##to,

EACH_PAIR(DEFINE_CONVERTER)

static void convert_staged(const plane *target, const plane *source, int64_t rows, int64_t columns) {
    enum { ROOM = 256 };
    float floats[ROOM];
    int64_t width = smaller(columns, ROOM), height = width ? ROOM / width : rows;
    for (int64_t row = 0; row < rows; row += height) {
        for (int64_t column = 0; column < columns; column += width) {
            plane to = *target, from = *source;
            plane middle = {(char *)floats, MOTH_FLOAT32, width * (int64_t)sizeof(float), sizeof(float)};
            to.data += row * to.row_step + column * to.step;
            from.data += row * from.row_step + column * from.step;
            convert_rows(&middle, &from, smaller(height, rows - row), smaller(width, columns - column));
            convert_rows(&to, &middle, smaller(height, rows - row), smaller(width, columns - column));
        }
    }
}

converter converter_for(moth_dtype from, moth_dtype to) {
    static const converter converters[MOTH_FLOAT64 + 1][MOTH_FLOAT64 + 1] = {EACH_PAIR(LIST_CONVERTER)};
    return KEEPS_EVERY_DTYPE || converters[from][to] ? converters[from][to] : convert_any;
}

/* From this many bytes in a row, the C library's wider vectors are worth a call. */
enum { LONG_ROW = 64, SEED_BYTES = 512 };

/* Converts between float32 and a 16-bit float by the SIMD level's loops, if the rows suit those. */
static bool convert_narrow(const plane *target, const plane *source, int64_t rows, int64_t columns) {
    if (columns < BLOCK_LENGTH || target->step != moth_dtype_size(target->dtype) ||
        source->step != moth_dtype_size(source->dtype))
        return false;
    if (is_narrow(source->dtype) && target->dtype == MOTH_FLOAT32) {
        narrow_matrix lines = {source->data, source->row_step, narrow_format_of(source->dtype)};
        BEST_LEVEL(narrow)->widen((float *)target->data, target->row_step / target->step, lines, rows,
                                  columns);
        return true;
    }
    if (!is_narrow(target->dtype) || source->dtype != MOTH_FLOAT32)
        return false;
    for (int64_t row = 0; row < rows; row++)
        BEST_LEVEL(narrow)->round((uint16_t *)(target->data + row * target->row_step),
                                  narrow_format_of(target->dtype),
                                  (const float *)(source->data + row * source->row_step), columns);
    return true;
}

/* Fills long rows, each with one element. Past the first bytes, it copies those with the C library's vectors.
 */
static void repeat_along_rows(const plane *target, const plane *source, int64_t rows, int64_t bytes) {
    enum { MOST_AT_ONCE = 8 << 10 };
    converter_for(source->dtype, target->dtype)(target, source, rows, SEED_BYTES / target->step);
    for (int64_t row = 0; row < rows; row++) {
        char *out = target->data + row * target->row_step;
        for (int64_t done = SEED_BYTES, more; (more = smaller(smaller(done, MOST_AT_ONCE), bytes - done)) > 0;
             done += more)
            memcpy(out + done, out, (size_t)more);
    }
}

void convert_rows(const plane *target, const plane *source, int64_t rows, int64_t columns) {
    int64_t size = moth_dtype_size(target->dtype), bytes = columns * size;
    if (bytes >= LONG_ROW && target->step == size) {
        bool copies = source->dtype == target->dtype && source->step == size && target->dtype != MOTH_BOOL;
        bool is_one_value = source->step == 0 && (rows == 1 || source->row_step == 0);
        uint64_t bits = 0;
        if (is_one_value)
            convert_one(&bits, target->dtype, source->data, source->dtype);
        if (copies || (is_one_value && bits == 0)) {
            for (int64_t row = 0; row < rows; row++) {
                char *out = target->data + row * target->row_step;
                if (copies)
                    memmove(out, source->data + row * source->row_step, (size_t)bytes);
                else
                    memset(out, 0, (size_t)bytes);
            }
            return;
        }
        if (IS_FOR_SPEED && source->step == 0 && bytes / SEED_BYTES >= 4) {
            repeat_along_rows(target, source, rows, bytes);
            return;
        }
    }
    if (!convert_narrow(target, source, rows, columns))
        converter_for(source->dtype, target->dtype)(target, source, rows, columns);
}

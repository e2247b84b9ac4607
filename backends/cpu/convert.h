/* Conversions from each dtype to each other. */
#ifndef MOTH_CONVERT_H
#define MOTH_CONVERT_H

#include "moth.h"

/* Rows of elements. The steps are in bytes. */
typedef struct plane {
    char *data;
    moth_dtype dtype;
    int64_t row_step, step;
} plane;

typedef void (*converter)(const plane *target, const plane *source, int64_t rows, int64_t columns);

/* The loop for a pair of dtypes, which convert_rows may improve on. */
converter converter_for(moth_dtype from, moth_dtype to);

/* Converts, or copies. The planes are the same, or do not overlap. */
void convert_rows(const plane *target, const plane *source, int64_t rows, int64_t columns);

static inline void convert_one(void *target, moth_dtype to, const void *source, moth_dtype from) {
    converter_for(from, to)(&(plane){target, to}, &(plane){(char *)source, from}, 1, 1);
}

/* The dtype in which a value holds its number. */
static inline moth_dtype number_dtype(const moth_value *number) {
    return number->kind == MOTH_KIND_BOOL  ? MOTH_BOOL
           : number->kind == MOTH_KIND_INT ? MOTH_INT64
                                           : MOTH_FLOAT64;
}

#endif

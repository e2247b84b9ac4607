#include "dtype.h"

#include <string.h>

static const char *const names[DTYPE_COUNT] = {"bool",    "uint8",    "int8",    "int32",  "int64",
                                               "float16", "bfloat16", "float32", "float64"};

const char *moth_dtype_name(moth_dtype dtype) {
    return (unsigned)dtype < DTYPE_COUNT ? names[dtype] : "unknown";
}

int moth_dtype_size(moth_dtype dtype) {
    return (unsigned)dtype < DTYPE_COUNT ? dtype_size(dtype) : 0;
}

bool moth_dtype_is_float(moth_dtype dtype) {
    return dtype_category(dtype) == 2;
}

bool dtype_from_name(const char *name, moth_dtype *dtype) {
    for (int i = DTYPE_COUNT - 1; i >= 0; i--) {
        if (strcmp(name, names[i]) == 0) {
            *dtype = (moth_dtype)i;
            return true;
        }
    }
    return false;
}

moth_dtype dtype_promote(moth_dtype a, moth_dtype b) {
    moth_dtype low = a < b ? a : b, high = a < b ? b : a;
    if (low == MOTH_UINT8 && high == MOTH_INT8)
        return MOTH_INT32; /* PyTorch gives int16, which Moth lacks */
    if (low == MOTH_FLOAT16 && high == MOTH_BFLOAT16)
        return MOTH_FLOAT32;
    return high;
}

bool dtype_holds(moth_dtype dtype, double number) {
    switch (dtype) {
    case MOTH_UINT8:
        return number > -1 && number < 0x1p8;
    case MOTH_INT8:
        return number > -0x1p7 - 1 && number < 0x1p7;
    case MOTH_INT32:
        return number > -0x1p31 - 1 && number < 0x1p31;
    case MOTH_INT64:
        return number >= -0x1p63 && number < 0x1p63;
    default:
        return true;
    }
}

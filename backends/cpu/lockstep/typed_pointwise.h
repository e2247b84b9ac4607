/* The pointwise loops of lockstep, for one type T. */

#define ANY_OP(...)
#define SPLIT_OP(...)
#define FLOAT_OP(...)
#define TEST_OP(...)
#define MATH_OP MATH_LOOP
#define CIRCULAR_OP CIRCULAR_LOOP
#define SPECIAL_OP SPECIAL_LOOP
#define SPLIT_MATH_OP(name, operands, real, integer) MATH_LOOP(name, operands, real)
#include "common/scalar_ops.h"

static const typed_loops TYPED(all) = {
#define ANY_OP(...)
#define SPLIT_OP(...)
#define FLOAT_OP(...)
#define TEST_OP(...)
#define MATH_OP LIST_LOOP
#define CIRCULAR_OP LIST_LOOP
#define SPECIAL_OP LIST_LOOP
#define SPLIT_MATH_OP LIST_LOOP
#include "common/scalar_ops.h"
};

#undef T

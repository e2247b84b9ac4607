/* The checks by which arithmetic on an integer tensor and a Lua number raises instead of wrapping; see Note
 * [Script numbers] in arguments.h. A shape rule runs one after it has made the result, so it holds for every
 * backend, and an in-place op that fails has written nothing. */
#ifndef MOTH_OVERFLOW_H
#define MOTH_OVERFLOW_H

#include "moth.h"

typedef enum arithmetic { ADDITION, SUBTRACTION, MULTIPLICATION, FLOOR_DIVISION, POWER } arithmetic;

/* For a pointwise op whose arguments are two operands, and `alpha` if it adds or subtracts. */
moth_status check_arithmetic(moth_call *call, arithmetic kind);

/* For an op that adds its argument `number` at the positions which the op `read` reads, given the same
 * leading arguments. */
moth_status check_accumulation(moth_call *call, const moth_op *read, int number);

#endif

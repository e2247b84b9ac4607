/* Runs strided ops one after another, as a script would, on whichever device their tensors are.
 *
 * The results last until steps_end. After a failure the other steps do nothing, and give a stand-in without
 * dimensions or elements, so only the end needs a check. */
#ifndef MOTH_SPARSE_STEPS_H
#define MOTH_SPARSE_STEPS_H

#include "moth.h"

typedef struct steps {
    moth_call *call; /* whose op the errors name */
    moth_status status;
    struct step *last;
} steps;

#define TENSOR(x) ((moth_value){MOTH_KIND_TENSOR, .tensor = (x)})
#define TENSORS(items, count) ((moth_value){MOTH_KIND_TENSORS, count, .tensors = (items)})
#define INT(x) ((moth_value){MOTH_KIND_INT, .integer = (x)})
#define INTS(items, count) ((moth_value){MOTH_KIND_INTS, count, .integers = (items)})
#define BOOL(x) ((moth_value){MOTH_KIND_BOOL, .boolean = (x)})
#define DTYPE(x) ((moth_value){MOTH_KIND_DTYPE, .dtype = (x)})
#define DEVICE(x) ((moth_value){MOTH_KIND_DEVICE, .device = (x)})

/* The results of an op, given by its name. It has at most two. */
const moth_value *steps_call(steps *self, const char *op, const moth_value *args, int count);

#define CALL(self, op, ...)                                                                                  \
    steps_call(self, op, (moth_value[]){__VA_ARGS__}, sizeof(moth_value[]){__VA_ARGS__} / sizeof(moth_value))
/* As CALL, for an op that gives one tensor. */
#define RUN(self, op, ...) (CALL(self, op, __VA_ARGS__)->tensor)

/* The call's own op, on other arguments. */
moth_tensor *steps_repeat(steps *self, const moth_value *args);

/* Has the op's shape rule check the call, and gives a tensor on meta that is like the result. */
const moth_tensor *steps_infer(steps *self);

/* Records an error, unless there is one already. */
#define STEPS_FAIL(self, ...)                                                                                \
    ((self)->status = (self)->status ? (self)->status : moth_fail((self)->call, __VA_ARGS__))

/* Releases the results, and gives the first failure. */
moth_status steps_end(steps *self);
/* As steps_end, and makes `result` that of the call. */
moth_status steps_return(steps *self, moth_tensor *result);

#endif

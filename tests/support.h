/* What the C tests share. */
#ifndef MOTH_TESTS_SUPPORT_H
#define MOTH_TESTS_SUPPORT_H

#include "moth.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

#define INT(x) ((moth_value){.kind = MOTH_KIND_INT, .integer = (x)})
#define REAL(x) ((moth_value){.kind = MOTH_KIND_FLOAT, .real = (x)})
#define STRING(x) ((moth_value){.kind = MOTH_KIND_STRING, .string = (x)})
#define TENSOR(x) ((moth_value){.kind = MOTH_KIND_TENSOR, .tensor = (x)})
#define NONE ((moth_value){.kind = MOTH_KIND_NONE})
#define INTS(...)                                                                                            \
    ((moth_value){MOTH_KIND_INTS, COUNT(((int64_t[]){__VA_ARGS__})), .integers = (int64_t[]){__VA_ARGS__}})

/* A list of values and its length, as two arguments. */
#define ARGS(...) (moth_value[]){__VA_ARGS__}, COUNT(((moth_value[]){__VA_ARGS__}))

#ifdef _WIN32
#include <malloc.h>
#define allocate_aligned _aligned_malloc
#define free_aligned _aligned_free
#else
static inline void *allocate_aligned(size_t size, size_t alignment) {
    void *memory;
    return posix_memalign(&memory, alignment, size) == 0 ? memory : NULL;
}
#define free_aligned free
#endif

static inline void assert_contains(const char *text, const char *part) {
    if (!text || !strstr(text, part))
        fail_msg("expected \"%s\" in \"%s\"", part, text ? text : "nothing");
}

static inline moth_status try_op(moth_context *context, const char *name, const moth_value *args, int count,
                                 moth_value *results) {
    const moth_op *op;
    MOTH_TRY(moth_op_find(context, name, &op));
    return moth_op_call(context, op, args, count, results);
}

/* Calls an op that gives one tensor, and must succeed. */
static inline moth_tensor *run_op(moth_context *context, const char *name, const moth_value *args,
                                  int count) {
    moth_value result = {0};
    if (try_op(context, name, args, count, &result) != MOTH_OK)
        fail_msg("%s", moth_error(context));
    return result.tensor;
}

static inline void assert_op_fails(moth_context *context, const char *name, const moth_value *args, int count,
                                   const char *message) {
    moth_value results[2];
    assert_int_not_equal(try_op(context, name, args, count, results), MOTH_OK);
    assert_contains(moth_error(context), message);
}

/* Uses no assertion, so that it may run on any thread, and before main. Gives -1 on failure. */
static inline int64_t sum_to(int64_t last) {
    moth_context *context = moth_context_new();
    moth_value numbers = {0}, sum = {0};
    if (!context)
        return -1;
    moth_set_threads(context, 3);
    bool done = try_op(context, "range", ARGS(INT(1), INT(last)), &numbers) == MOTH_OK &&
                try_op(context, "sum", &numbers, 1, &sum) == MOTH_OK;
    int64_t total = done ? *(int64_t *)sum.tensor->data : -1;
    moth_tensor_release(numbers.tensor);
    moth_tensor_release(sum.tensor);
    moth_context_free(context);
    return total;
}

static inline int open_context(void **state) {
    *state = moth_context_new();
    return !*state;
}

/* Fails if the test left a tensor or a byte behind. */
static inline int close_context(void **state) {
    moth_memory left = moth_memory_used(*state);
    moth_context_free(*state);
    return left.tensors || left.bytes;
}

#define CONTEXT_TEST(test) cmocka_unit_test_setup_teardown(test, open_context, close_context)

#endif
